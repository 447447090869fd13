"""The promises at a 10 ms period with 50 ms expiry, on the virtual clock, where a new process takes one second."""

from itertools import pairwise

import numpy as np
import pytest

import midstride
from midstride import RunFailed
from midstride.running.saved_runs.folders import trained
from midstride.runtime.storage.run_folder import read_episodes
from midstride.runtime.supervisor import CRASH_LOOP

from support import chaos
from support.chaos import MS, fault

AT = "3005ms"  # between two ticks, and a second after the first checkpoint
ENDS = ["kill", "freeze", "spin"]


def play(*faults, changes=None, **options):
    """The log, and when the faults at AT began."""
    log = chaos.play(list(faults), changes, **options)
    assert not log.broken
    return log, log.calls[0][0] + 3005 * MS


def restarts(log):
    return {name: worker["restarts"] for name, worker in log.result.summary["workers"].items() if worker["restarts"]}


@pytest.mark.parametrize("kind", ENDS)
@pytest.mark.parametrize("node", ["perception", "actor"])
@pytest.mark.parametrize("placement", ["separate", "agent-thread"])
def test_without_its_agent_the_device_is_safe_in_70_ms_and_acts_on_trained_weights_in_3_s(kind, node, placement):
    log, began = play(fault(kind, node, AT), changes={"run.placement": placement})
    safe, back, *_ = [write for write in log.writes if write.at_ns > began]
    assert safe.reading < 0 <= back.reading
    assert safe.at_ns - began == 45 * MS  # the last reading was 5 ms before the fault
    assert back.at_ns - began < (1100 if kind == "kill" else 3100 if placement == "agent-thread" else 2100) * MS
    assert back.at_ns - began < 3000 * MS
    assert back.trained >= (199 if placement == "agent-thread" else 299)
    assert sum(restarts(log).values()) == 1


@pytest.mark.parametrize("kind", ENDS)
def test_without_its_learner_acting_goes_on_and_learning_resumes_from_the_checkpoint_in_5_s(kind):
    log, began = play(fault(kind, "learner", AT, duration="10s"))
    at_ns, _, seen = next(row for row in log.learned if row[0] > began)
    assert at_ns - began < (1100 if kind == "kill" else 3100) * MS
    assert seen == pytest.approx(200, abs=6)
    assert log.result.summary["on_time"] == 1
    versions = [command.trained for command in log.commands()]
    assert versions == sorted(versions)
    assert versions[-1] > 500
    assert restarts(log) == {"learner": 1}


def test_a_learner_killed_before_its_first_checkpoint_does_not_replace_trained_weights():
    log, _ = play(fault("kill", "learner", "1500ms"))
    versions = [command.trained for command in log.commands()]
    assert versions == sorted(versions)
    assert versions[-1] > 700


@pytest.mark.parametrize("node", ["world", "perception", "actor", "learner"])
def test_a_pause_of_200_ms_brings_no_burst_and_no_restart(node):
    log, began = play(fault("freeze", node, AT, duration="200ms"), duration=5)
    assert not restarts(log)
    assert min(after.at_ns - before.at_ns for before, after in pairwise(log.readings)) >= 5 * MS
    assert sum(began < command.at_ns < began + 210 * MS for command in log.commands()) <= (
        21 if node == "learner" else 2
    )
    assert log.result.summary["counts"].get("ticks_skipped", 0) == (19 if node == "world" else 0)


@pytest.mark.parametrize("placement", ["separate", "inline"])
def test_a_killed_world_restarts_halted_and_begins_a_new_episode_in_5_s(placement):
    log, began = play(fault("kill", "world", AT), changes={"run.placement": placement})
    (halted_ns, _, first), (_, _, second), *_ = [call for call in log.calls if call[0] > began]
    safe, back, *_ = [write for write in log.writes if write.at_ns > began]
    assert (first, second) == ("halt", "reset")
    assert halted_ns < safe.at_ns <= back.at_ns < began + 1200 * MS
    assert safe.reading < 0
    assert log.readings[back.reading].episode != log.readings[0].episode
    assert back.trained >= 299


def test_a_world_that_dies_as_the_run_fails_is_restarted_to_halt_its_device(monkeypatch):
    def weights(self):
        if self.seen[0] > 310:
            raise ZeroDivisionError("a bug")
        return {"seen": self.seen, "trained": self.trained}

    monkeypatch.setattr(chaos.Scribe, "weights", weights)
    monkeypatch.setattr(chaos.Marker, "choose", lambda *_: midstride.Choice([-1, 0, 0]))
    with pytest.raises(RunFailed, match="The learner stopped: ZeroDivisionError: a bug"):
        chaos.play([fault("partition", "world", "3050ms", duration="1ms"), fault("spin", "world", "3100ms")])
    (_, old, _), *_, (_, new, last) = chaos.log.calls
    assert last == "halt"
    assert any(device is not old and call == "halt" for _, device, call in chaos.log.calls), new


def test_a_world_that_hears_no_supervisor_halts_by_itself_after_3_s():
    cut_off = fault("partition", "world", AT, duration="4s")
    log, began = play(cut_off, changes={"run.patience": "1min"})
    halted_ns = next(at_ns for at_ns, _, call in log.calls if call == "halt")
    assert 2700 * MS < halted_ns - began <= 3020 * MS
    assert log.commands()[-1].at_ns > began + 6000 * MS


def test_diverged_weights_never_reach_the_actor_and_the_learner_starts_from_its_checkpoint():
    log, _ = play(changes={"agent.options.diverges_at": 300})
    assert restarts(log) == {"learner": 1}
    assert log.result.summary["on_time"] == 1
    assert np.isfinite(log.result.weights["seen"]).all()
    assert any("non-finite" in notice for notice in log.result.summary["notices"])


def test_finite_weights_that_give_no_finite_action_give_way_to_the_restored_learners(monkeypatch):
    """They yield no experience, so the restored learner could never overtake them."""
    choose, train = chaos.Marker.choose, chaos.Scribe.train

    def overflowing(self, weights, state, rng):
        return midstride.Choice([np.nan] * 3) if weights["seen"][0] > 1e30 else choose(self, weights, state, rng)

    def exploding(self, rng):
        self.seen[0] = 1e38 if len(chaos.log.learned) == 290 else self.seen[0]
        return train(self, rng)

    monkeypatch.setattr(chaos.Marker, "choose", overflowing)
    monkeypatch.setattr(chaos.Scribe, "train", exploding)
    log, began = play(fault("kill", "learner", AT))
    assert log.result.summary["counts"]["commands_refused"] > 50
    assert log.commands()[-1].at_ns > began + 6000 * MS


def test_a_reward_too_large_for_replay_is_refused(monkeypatch):
    read = chaos.NumberingDevice.read

    def generous(self, now):
        sample = read(self, now)
        return sample._replace(reward=1e300) if self.step == self.length else sample

    monkeypatch.setattr(chaos.NumberingDevice, "read", generous)
    log, _ = play(duration=1, shortest=20, longest=20)
    assert log.result.summary["counts"]["transitions_not_finite"] >= 3
    assert np.isfinite(log.learner.replay.table).all()


def test_a_crash_loop_ends_the_run_with_its_cause_a_halted_device_and_a_checkpoint(tmp_path):
    kills = [fault("kill", "actor", f"{2 * number + 1}s") for number in range(CRASH_LOOP)]
    with pytest.raises(RunFailed, match=f"The actor failed {CRASH_LOOP} times in a row. It last died"):
        chaos.play(kills, duration=60, out=tmp_path)
    assert chaos.log.calls[-1][2] == "halt"
    assert trained(tmp_path, pytest.fail).weights["seen"] == chaos.log.learner.seen


def test_deaths_far_apart_are_no_crash_loop():
    kills = [fault("kill", "actor", f"{12 * number + 1}s") for number in range(CRASH_LOOP + 1)]
    log, _ = play(*kills, changes={"world.period": "40ms"}, duration=65)
    assert restarts(log) == {"actor": CRASH_LOOP + 1}


def test_a_disk_that_is_full_for_the_whole_run_leaves_control_alone_and_loses_no_episode(tmp_path):
    log, _ = play(fault("disk-full", at="100ms", duration="8s"), out=tmp_path, shortest=20, longest=30)
    summary = log.result.summary
    assert summary["on_time"] == 1
    assert summary["counts"]["saves_failed"] > 0
    assert [row.reward for row in read_episodes(tmp_path / "episodes.csv")] == log.returns
    assert "No space left" in (tmp_path / "events.jsonl").read_text()


def test_replay_too_large_for_one_message_is_saved_in_pieces(monkeypatch):
    monkeypatch.setattr("midstride.learners.node._MOST_ROW_BYTES", 500)
    log, _ = play(changes={"run.checkpoint_every": "1h"}, duration=3)
    saved = log.saved.rows["state"]
    held = log.learner.replay
    assert np.array_equal(saved, held.rows(held.oldest, held.written)["state"])


def test_endless_faults_leave_the_event_heap_and_the_queues_bounded():
    endless = [
        fault("spin", "learner", "1s"),
        fault("freeze", "perception", "20s"),
        fault("delay", "world", amount="inf"),
    ]
    log, _ = play(*endless, changes={"run.patience": "1h", "world.period": "20ms"}, duration=30)
    assert log.host.most_events < 100
    assert log.host.most_queued <= chaos.QUEUE_LENGTH
    assert max(len(process.worker._timers) for process in log.host._processes.values()) < 20
