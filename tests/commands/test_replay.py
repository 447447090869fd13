"""A replay gives the run's commands and weights, or says where it cannot."""

import json
import tracemalloc

import pytest

import midstride
from midstride import BadInput
from midstride.running.saved_runs.folders import trained
from midstride.runtime.recording.mcap_files import RecordingFiles

from support import toys
from support.processes import run_midstride
from support.recorded import EVERY_AGENT, midstride_command, record, record_agent, wanderer


def assert_complete(folder, result):
    replayed = midstride.replay(folder)
    assert replayed.ok and replayed.complete, replayed
    assert replayed.commands >= result.summary["steps"] // 2
    assert replayed.weights_match and replayed.weights_sha256 == result.summary["weights_sha256"]
    return replayed


@pytest.mark.parametrize("agent", EVERY_AGENT)
def test_each_kind_of_agent_replays_exactly(tmp_path, agent):
    result = record_agent(agent, tmp_path, steps=300)
    assert result.summary["updates"] > 0
    assert_complete(tmp_path, result)


@pytest.fixture
def small_files(monkeypatch):
    flush = RecordingFiles.flush

    def close_files_early(self, last=False):
        bound, self._bound_bytes = self._bound_bytes, 40_000
        self._older, older = {}, self._older  # and keep them all
        flush(self, last)
        self._bound_bytes, self._older = bound, older | self._older

    monkeypatch.setattr(RecordingFiles, "flush", close_files_early)
    monkeypatch.setattr("midstride.running.session._WRITE_EVERY_S", 0.0)


def trim(folder):
    paths = sorted((folder / "recording").iterdir())
    assert len(paths) >= 3
    paths[0].unlink()


@pytest.mark.parametrize("agent", EVERY_AGENT)
def test_each_kind_of_agent_replays_from_a_keyframe_alone(tmp_path, agent, small_files):
    record_agent(agent, tmp_path, steps=900)
    trim(tmp_path)
    replayed = midstride.replay(tmp_path)
    assert replayed.ok and replayed.weights_match and not replayed.complete, replayed
    assert 100 < replayed.commands < replayed.recorded_commands and "trimmed" in replayed.limits[0]
    assert len(replayed.verified_seconds) == 1 and len(replayed.limits) == 1
    if agent in ("sac", "planner"):  # another process, where compiled code has other addresses
        elsewhere = run_midstride("replay", tmp_path, "--json", cwd=tmp_path)
        assert json.loads(elsewhere.stdout)["commands"] == replayed.commands


def replay_trimmed(folder, policy, changes=None):
    record(folder, changes, wanderer(policy=policy), steps=1500)
    trim(folder)
    return midstride.replay(folder)


def test_a_policy_without_save_is_verified_from_the_next_episodes_start(tmp_path, small_files):
    saving, stateless, forgetting = (
        replay_trimmed(tmp_path / name, name) for name in ("SavingWandering", "Stateless", "Forgetting")
    )
    for replayed in (saving, stateless, forgetting):
        assert replayed.ok and replayed.weights_match, replayed
    assert len(saving.limits) == len(stateless.limits) == 1
    assert "from the next episode's start" in forgetting.limits[1]
    # An episode has 50 actions and one acknowledgement, and the run's last reading ends one.
    assert forgetting.commands % 51 == 0 and forgetting.commands > 500


def test_a_policy_without_save_that_remembers_across_episodes_is_told_why_it_differs(tmp_path, small_files):
    replayed = replay_trimmed(tmp_path, "Counting")
    assert not replayed.ok and "keeps more between episodes replays only from the run's start" in replayed.difference


@pytest.mark.parametrize(
    "changes",
    [
        {"run.placement": "agent-thread", "agent.learn_first": True},
        {"run.placement": "inline", "perception.actions": 2, "perception.history": 2, "run.evaluate_every": 2},
    ],
)
def test_a_keyframe_holds_waiting_commands_and_history(tmp_path, small_files, changes):
    replayed = replay_trimmed(tmp_path, "SavingWandering", changes)
    assert replayed.ok and replayed.weights_match and replayed.commands > 500, replayed


def test_a_keyframe_of_another_version_is_named_and_not_loaded(tmp_path, small_files, monkeypatch):
    assert replay_trimmed(tmp_path, "SavingWandering").ok
    monkeypatch.setattr("midstride.actors.node.ActorNode.state_version", 2)
    replayed = midstride.replay(tmp_path)
    assert not replayed.ok and "The actor's keyframe cannot be loaded: another release" in str(replayed)


@pytest.mark.parametrize(
    "changes",
    [
        {"run.placement": "inline"},
        {"run.placement": "agent-thread", "agent.learn_first": True},
        {"perception.actions": 2, "perception.history": 2, "run.evaluate_every": 2},
        {
            "faults": [
                {"kind": kind, "node": "actor", "at": "0.5s", "amount": amount}
                for kind, amount in (("loss", 0.3), ("delay", "12ms"))
            ]
        },
    ],
    ids=["inline", "learn-first", "history", "bad-links"],
)
def test_any_placement_and_bad_links_replay_exactly(tmp_path, changes):
    assert_complete(tmp_path, record(tmp_path, changes, wanderer(), steps=300))


def test_nested_observations_replay(tmp_path):
    assert_complete(tmp_path, record(tmp_path, None, toys.tables(toys.Nested), steps=50))


def test_a_replay_makes_no_device(tmp_path, monkeypatch):
    result = record(tmp_path, steps=50)
    monkeypatch.delattr(toys, "Counter")
    assert_complete(tmp_path, result)


def test_the_first_command_that_differs_is_named(tmp_path):
    record(tmp_path, None, wanderer(unseeded_at=31), steps=100)
    outcome = midstride_command("replay", tmp_path, "--json")
    replayed = json.loads(outcome.stdout)
    assert outcome.exit_code == 1 and replayed["commands"] == 30
    assert replayed["difference"].startswith("At 0.300 s of world time, command 31 had the action")


def test_weights_that_differ_are_named_though_no_command_does(tmp_path):
    record(tmp_path, None, wanderer(unseeded_learner=True), steps=100)
    replayed = midstride.replay(tmp_path)
    assert not replayed.ok and "checkpoint 1 had the weights" in replayed.difference


def test_a_summary_with_other_weights_fails(tmp_path):
    summary = record(tmp_path, steps=50).summary
    (tmp_path / "summary.json").write_text(json.dumps(summary | {"weights_sha256": "0" * 64}))
    replayed = midstride.replay(tmp_path)
    assert not replayed.ok and replayed.weights_match is False


@pytest.mark.parametrize("agent", ["sac", "pipeline", "planner", "tiles"])
def test_a_resumed_run_replays_across_its_stretches(tmp_path, agent):
    record_agent(agent, tmp_path, steps=150)
    assert assert_complete(tmp_path, midstride.resume(tmp_path, steps=150, quiet=True)).commands >= 298


def test_a_run_resumed_with_an_emptied_replay_buffer_replays(tmp_path):
    task, folder = tmp_path / "task.py", tmp_path / "run"
    task.write_text("def see(observation):\n    return observation\n")
    record_agent("sac", folder, {"perception.function": f"{task}:see"}, steps=150)
    task.write_text("def see(observation):\n    return 2 * observation\n")
    result = midstride.resume(folder, steps=150, code="new", quiet=True)
    assert len(trained(folder, pytest.fail).restore().rows["reward"]) == 150
    assert_complete(folder, result)


def test_a_run_resumed_from_an_earlier_checkpoint_replays(tmp_path):
    record_agent("sac", tmp_path, steps=150)
    before = midstride.resume(tmp_path, steps=1200, quiet=True).summary
    result = midstride.resume(tmp_path, steps=150, checkpoint="10s", quiet=True)
    assert result.summary["updates"] < before["updates"]
    assert_complete(tmp_path, result)


@pytest.mark.parametrize("node", ["world", "perception", "actor", "learner"])
def test_a_crash_leaves_a_gap_that_is_named_and_the_rest_is_verified(tmp_path, node, monkeypatch):
    monkeypatch.setattr("midstride.running.session._WRITE_EVERY_S", 0.0)
    record(tmp_path, {"faults": [{"kind": "kill", "node": node, "at": "2.13s"}]}, wanderer(), duration=8)
    replayed = midstride.replay(tmp_path)
    assert replayed.ok and replayed.weights_match and not replayed.complete, replayed
    assert f"The {node} was replaced" in str(replayed)
    assert replayed.verified_seconds[0][0] < 0.5 and 1.5 < replayed.verified_seconds[0][1] < 3.5
    assert replayed.verified_seconds[-1][1] > 7.5


def test_the_disk_bound_holds_throughout_and_the_rest_replays(tmp_path, monkeypatch):
    monkeypatch.setattr("midstride.running.session._LOOK_EVERY_S", 0.0)
    monkeypatch.setattr("midstride.running.session._WRITE_EVERY_S", 0.0)
    sizes = []

    def weigh(_):
        sizes.append(sum(path.stat().st_size for path in tmp_path.glob("recording/*")))

    record(tmp_path, {"run.recording": "1MB"}, wanderer("support.recorded:Noisy"), steps=3000, watch=weigh)
    assert 700_000 < max(sizes) <= 1_000_000
    replayed = midstride.replay(tmp_path)
    assert replayed.ok and replayed.weights_match and not replayed.complete
    assert replayed.commands > 300 and replayed.verified_seconds[0][0] > 15


def test_an_agent_whose_save_raises_replays_from_the_start_and_says_when_it_cannot(tmp_path, monkeypatch):
    monkeypatch.setattr("midstride.running.session._WRITE_EVERY_S", 0.0)
    target = wanderer("support.recorded:Noisy", policy="FailingToSave")
    assert_complete(tmp_path / "whole", record(tmp_path / "whole", None, target, steps=100))
    result = record(tmp_path / "cut", {"run.recording": "1MB"}, target, steps=6000)
    replayed = midstride.replay(tmp_path / "cut")
    assert not replayed.ok and "Nothing could be verified" in str(replayed)
    assert "saving its state raised NotImplementedError: not yet" in str(replayed)
    assert result.summary["status"] == "finished"


def test_a_long_virtual_run_says_how_to_make_it_replayable(tmp_path):
    toys.play(None, wanderer(), steps=2500, out=tmp_path)
    replayed = midstride.replay(tmp_path)
    assert replayed.ok and 1800 < replayed.commands < 2500 and "run.replayable" in str(replayed)


def test_damage_fails_and_a_cut_off_end_does_not(tmp_path, monkeypatch):
    monkeypatch.setattr("midstride.running.session._WRITE_EVERY_S", 0.0)
    record(tmp_path, None, wanderer(), steps=1000)
    path = tmp_path / "recording" / "000001.mcap"
    whole = path.read_bytes()
    middle = len(whole) // 2
    path.write_bytes(
        whole[:middle] + bytes(byte ^ 0xFF for byte in whole[middle : middle + 999]) + whole[middle + 999 :]
    )
    damaged = midstride.replay(tmp_path)
    assert not damaged.ok and damaged.commands > 200 and "000001.mcap is damaged" in str(damaged)
    path.write_bytes(whole[:middle])
    cut = midstride.replay(tmp_path)
    assert cut.ok and not cut.complete and cut.commands > 200 and "killed" in str(cut)


def test_a_folder_with_no_recording_is_refused(tmp_path):
    with pytest.raises(BadInput, match="has no recording"):
        midstride.replay(tmp_path)
    toys.play({"run.recording": "off"}, steps=20, out=tmp_path)
    with pytest.raises(BadInput, match="has no recording"):
        midstride.replay(tmp_path)
    assert "Is it learning?" in (tmp_path / "report.html").read_text()


def test_steps_that_cannot_be_replayed_are_not_held_in_memory(tmp_path):
    toys.play(None, wanderer("support.recorded:Noisy"), steps=12_000, out=tmp_path)  # 12 MB of readings
    tracemalloc.start()
    replayed = midstride.replay(tmp_path)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert replayed.ok and replayed.recorded_commands > 12_000 and peak_bytes < 12e6
