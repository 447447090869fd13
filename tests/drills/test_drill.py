"""`drill`, and through it each kind of fault in real processes.

How long recovery takes depends on the machine's load, so only the promises that are not about time are asserted.
"""

import json
import re
import time

import pytest

import midstride
from midstride import BadInput
from midstride.drills.event_log import DrillLog
from midstride.drills.events import Event, EventKind

from support import toys
from support.processes import run_midstride

MS = 1_000_000
TIMED = re.compile("took longer|on time|still stood|within 1 s")
TOY = {
    "world": {"kind": "support.toys:Counter", "options": {"length": 300}},
    "agent": {"kind": "support.toys:echo"},
    "run": {"checkpoint_every": "300ms"},
}


def untimed(broken):
    return [text for text in broken if not TIMED.search(text)]


def command(at_ms, reading_ms):
    return Event(EventKind.COMMANDED, at_ms * MS, reading_ns=reading_ms * MS)


def read(at_ms):
    return Event(EventKind.READ, at_ms * MS, is_step=True)


@pytest.mark.parametrize(
    ("events", "violation"),
    [
        ([read(10), command(11, 10), read(20), command(60, 20), Event(EventKind.SAFE, 70 * MS), read(500)], None),
        ([read(10), command(62, 10)], "52 ms after its reading, when it had expired"),
        ([read(10), command(11, 10), read(81)], "still stood 71 ms"),
        ([read(10), command(11, 10), Event(EventKind.SAFE, 90 * MS)], "still stood 80 ms"),
        ([read(10), read(12), read(14), read(16)], "4 readings came within one period"),
        ([command(40 + n, 10 * n) for n in range(4)], "4 commands came within one period"),
        ([Event(EventKind.NOT_FINITE, 1)], "not finite"),
    ],
)
def test_the_log_shows_each_violation(events, violation):
    log = DrillLog()
    log.add(events)
    found = log.violations(10 * MS, 50 * MS, 70 * MS)
    assert len(found) == bool(violation)
    assert all(violation in text for text in found)


def test_an_unknown_fault_and_unarmed_hardware_are_refused(tmp_path):
    with pytest.raises(BadInput, match=r"There is no drill 'melt'\. Give a fault \(kill, "):
        midstride.drill(TOY, faults=["melt"])
    with pytest.raises(BadInput, match="--arm"):
        midstride.drill(midstride.init("feetech", tmp_path, emulator=True)[0])


def test_the_command_prints_only_json_and_its_status_follows_the_promises(tmp_path):
    target = tmp_path / "toy.toml"
    target.write_text(
        '[world]\nkind = "support.toys:Counter"\noptions.length = 100000\n[agent]\nkind = "support.toys:echo"\n'
    )
    arguments = ["drill", target, "--json", "--fault", "kill:actor", "--set", "run.checkpoint_every=200ms"]
    done = run_midstride(*arguments, cwd=tmp_path)
    report = json.loads(done.stdout)
    (row,) = report["faults"]
    assert done.returncode == (not report["ok"]) == (not row["ok"])
    assert (row["fault"], row["worker"], untimed(row["broken"])) == ("kill", "actor", [])
    assert min(row["safe_ms"], row["recover_s"], row["samples_lost"]) > 0
    assert [report["promises"][name] for name in ("safe_ms", "acting_ms", "learning_ms")] == [70, 3000, 5000]
    assert list(tmp_path.iterdir()) == [target]


@pytest.fixture(scope="module")
def outcomes():
    return {f"{outcome.fault} {outcome.worker}".strip(): outcome for outcome in midstride.drill(TOY).outcomes}


ROWS = {
    "learner lost": ("kill learner", "freeze learner", "spin learner"),
    "agent lost": tuple(f"{kind} {node}" for kind in ("kill", "freeze", "spin") for node in ("perception", "actor")),
    "paused": ("pause world", "pause perception", "pause actor", "pause learner"),
    "world killed": ("kill world",),
    "driver or raylet killed": ("kill driver", "kill raylet"),
    "disk": ("disk-full", "disk-stall"),
    "not finite": ("nan world", "nan actor", "nan learner"),
    "links": ("garbage actor", "delay actor", "loss actor", "duplicate actor", "partition actor"),
}


@pytest.mark.slow
@pytest.mark.parametrize("row", ROWS)
def test_real_processes_end_safe_and_learning_again(outcomes, row):
    for name in ROWS[row]:
        assert not untimed(outcomes[name].broken), name
        assert outcomes[name].samples_lost >= 0
        assert outcomes[name].recover_s is not None or name == "nan world"
        assert outcomes[name].safe_ms is not None or row not in (
            "agent lost",
            "world killed",
            "driver or raylet killed",
        )


class Sluggish(toys.Listener):
    def restore(self, saved):
        time.sleep(5)


def slow_to_restore(problem, rng):
    return midstride.Agent(toys.Echo(0.1, 1), Sluggish())


@pytest.mark.slow
def test_a_broken_promise_fails_the_drill():
    result = midstride.drill(TOY, faults=["kill:learner"], set={"agent.kind": f"{__file__}:slow_to_restore"})
    assert not result.ok
    assert "learning took longer than 5 s to resume" in str(result)


@pytest.mark.slow
def test_hardware_waits_for_the_drill_to_re_arm_it(tmp_path):
    target = midstride.init("feetech", tmp_path, emulator=True)[0]
    (outcome,) = midstride.drill(target, faults=["kill:world"], set={"agent.warmup": 0}, arm=True).outcomes
    assert not untimed(outcome.broken)


@pytest.mark.slow
def test_the_stages_of_a_pipeline_are_drilled():
    changes = {"agent.layer_time": "20ms", "agent.updates_per_step": 1}
    outcomes = midstride.drill("pendulum-pipeline", faults=["stage-1"], period="20ms", set=changes).outcomes
    assert [outcome.fault for outcome in outcomes] == ["kill", "freeze", "spin", "pause", "loss", "nan"]
    assert not [text for outcome in outcomes for text in untimed(outcome.broken)]
