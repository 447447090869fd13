"""The folders in tests/released were written by the versions that they are named for, and must never be written anew.

Of 0.1.0, `sac` ran on the wall clock, `dqn` has a block of replay, and `sarsa` has tiles. Of 0.2.0, `resumed` and
`table` were resumed, and `robot` and `own` lie in their projects, which have since moved. Each `expected.json` holds
what that version gave: the exported policy's actions, and the return of one greedy episode.
"""

import json
import shutil
import tomllib
from functools import cache
from hashlib import sha256
from pathlib import Path

import numba
import numpy as np
import pytest

import midstride
from midstride.running.saved_runs.folders import trained

RELEASED = Path(__file__).parents[1] / "released"
STEPS = {
    "0.1.0/sac": 220,
    "0.1.0/dqn": 800,
    "0.1.0/sarsa": 420,
    "0.2.0/wall": 220,
    "0.2.0/resumed": 350,
    "0.2.0/table": 350,
    "0.2.0/planner": 150,
    "0.2.0/pipeline": 220,
    "0.2.0/own/run": 300,
    "0.2.0/robot/run": 200,
}
SIMULATED = [name for name in STEPS if "robot" not in name]
every_run, simulated_runs = (pytest.mark.parametrize("name", names) for names in (STEPS, SIMULATED))


@pytest.fixture
def folder(name, tmp_path):
    shutil.copytree(RELEASED / name.removesuffix("/run"), tmp_path / name.removesuffix("/run"))
    return tmp_path / name


def stored(folder, name):
    return json.loads((folder / f"{name}.json").read_text())


@simulated_runs
def test_it_resumes_with_its_counters_and_its_whole_replay(name, folder):
    before, rows = stored(folder, "summary"), trained(folder, pytest.fail).restore().rows
    after = midstride.resume(folder, steps=50, clock="virtual", quiet=True).summary
    assert after["steps"] == STEPS[name] + 50
    assert after["samples"] == pytest.approx(before["samples"] + 50, abs=3 if "pipeline" in name else 0)
    assert after["updates"] > before["updates"]
    assert len(after["notices"]) == ("own" in name)  # which names the code that it runs
    later = trained(folder, pytest.fail).restore().rows
    assert len(later.get("state", ())) == (after["samples"] if rows else 0)
    for column, values in rows.items():
        np.testing.assert_array_equal(later[column][: len(values)], values)


@pytest.mark.parametrize("name", ["0.2.0/robot/run"])
def test_a_robot_resumes_within_the_limits_that_its_file_has_now(folder):
    file = folder.parent / "robot.toml"
    file.write_text(file.read_text().replace("duty = 0.8", "duty = 0.1"))
    summary = midstride.resume(folder, steps=50, arm=True, quiet=True).summary
    assert summary["steps"] == 250 and any("duty" in notice for notice in summary["notices"])
    applied = np.abs(midstride.read(folder).steps["applied"])
    assert applied[:200].max() > 0.5 and applied[-45:].max() == pytest.approx(0.1)
    assert (folder / "code/task.py").read_text() == (folder.parent / "task.py").read_text()


@simulated_runs
def test_it_evaluates_as_it_did(folder):
    result = midstride.eval(folder, episodes=1, clock="virtual", quiet=True)
    assert result.mean_return == pytest.approx(stored(folder, "expected")["return"], rel=1e-3)


@every_run
def test_its_export_and_a_new_one_act_as_it_did(folder):
    expected = stored(folder, "expected")
    for path in (folder / "policy.npz", midstride.export(folder, out=folder / "anew.npz")):
        policy = midstride.load_policy(path)
        policy.reset()
        actions = [policy(observation) for observation in expected["observations"]]
        np.testing.assert_allclose(actions, expected["actions"], atol=1e-5)


@every_run
def test_its_report_and_recording_are_whole(name, folder):
    page = midstride.report(folder).read_text()
    assert "Reaction time by stage" in page
    assert "damaged" not in page
    recording = midstride.read(folder)
    assert recording.damaged == []
    assert len(recording.steps["reward"]) >= STEPS[name]
    assert recording.steps["reward"].sum() == pytest.approx(stored(folder, "summary")["counts"]["reward"])


VERIFIED = {
    "0.1.0/sac": 222,
    "0.1.0/dqn": 808,
    "0.1.0/sarsa": 423,
    "0.2.0/wall": 222,
    "0.2.0/resumed": 210,
    "0.2.0/table": 201,
    "0.2.0/planner": 158,
    "0.2.0/pipeline": 217,
    "0.2.0/own/run": 310,
    "0.2.0/robot/run": 202,
}
"""The commands that a replay verifies: all, or for the two that were resumed, all of the first stretch."""
RESUMED = ("0.2.0/resumed", "0.2.0/table")
EXACT_ANYWHERE = ("0.1.0/sarsa", "0.2.0/table")
"""Tiles and tables. The other agents' sums and exponentials may differ in their last bits between processors."""
RECORDING_PROCESSOR = "2625f4b8cd755837"


@numba.njit(fastmath=True)
def reordered_sum(values):
    total = np.float32(0)
    for value in values:
        total += value * value + np.float32(0.1)
    return total


@cache
def arithmetic_here():
    """A hash of results that depend on vector width, fused multiply-add and the maths libraries. No code of ours."""
    values = np.random.default_rng(0).normal(size=(64, 1000)).astype(np.float32)
    sums = np.array([reordered_sum(row) for row in values])
    parts = (sums, np.exp(values), np.tanh(values), np.exp(values.astype(float)), values[:, :64] @ values[0, :64])
    return sha256(b"".join(part.tobytes() for part in parts)).hexdigest()[:16]


@every_run
def test_it_replays_from_its_start_until_an_old_keyframe(name, folder):
    replay = midstride.replay(folder)
    if name not in EXACT_ANYWHERE and arithmetic_here() != RECORDING_PROCESSOR:
        warmup = tomllib.loads((folder / "experiment.toml").read_text())["agent"].get("warmup", 0)
        assert replay.commands >= warmup, replay  # those actions are random draws
        pytest.skip("this processor's arithmetic differs from that of the one which made the run")
    assert replay.ok and replay.commands == VERIFIED[name], replay
    assert replay.complete == (name not in RESUMED)
    if name in RESUMED:
        (limit,) = replay.limits
        assert "midstride 0.2.0 stored it in a form that only that release can load" in limit


@pytest.mark.parametrize("name", ["0.2.0/table"])
def test_without_its_start_it_reads_and_says_why_it_cannot_replay(folder):
    (folder / "recording" / "000001.mcap").unlink()
    with pytest.warns(UserWarning, match="lacks the first"):
        steps = midstride.read(folder).steps
    assert len(steps["reward"]) >= 150 and set(steps["acted_by"]) == {"unknown"}
    replay = midstride.replay(folder)
    assert not replay.ok and replay.difference is None
    assert "trimmed" in str(replay) and "only that release can load" in str(replay)


@pytest.mark.parametrize("name", ["0.2.0/table"])
def test_with_a_changed_agent_the_replay_differs_and_names_the_release(folder, monkeypatch):
    monkeypatch.setattr("midstride.actors.choices.index", lambda action: (action + 1) % 4)
    replay = midstride.replay(folder)
    assert not replay.ok and "command 1 had the action" in replay.difference
    assert "Midstride 0.2.0 made this run. If its agent has changed, replay it with that." in replay.difference
