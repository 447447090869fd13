"""The folders in tests/released were written by version 0.1.0, and must never be written anew.

`sac` ran on the wall clock, `dqn` has a block of replay, and `sarsa` has tiles. Each `expected.json` holds what that
version gave: the exported policy's actions, and the return of one greedy episode.
"""

import json
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest

import midstride
from midstride.folders import trained

STEPS = {"sac": 220, "dqn": 800, "sarsa": 420}


@pytest.fixture(params=STEPS)
def folder(request, tmp_path):
    return shutil.copytree(Path(__file__).parents[1] / "released/0.1.0" / request.param, tmp_path / request.param)


def stored(folder, name):
    return json.loads((folder / f"{name}.json").read_text())


def test_it_resumes_with_its_counters_and_its_whole_replay(folder):
    before = stored(folder, "summary")
    after = midstride.resume(folder, steps=50, clock="virtual", quiet=True).summary
    assert (after["steps"], after["samples"]) == (STEPS[folder.name] + 50, before["samples"] + 50)
    assert after["updates"] > before["updates"]
    assert after["notices"] == []
    rows = len(trained(folder, pytest.fail).restore().rows.get("state", ()))
    assert rows == (0 if folder.name == "sarsa" else after["samples"])


def test_it_evaluates_as_it_did(folder):
    result = midstride.eval(folder, episodes=1, clock="virtual", quiet=True)
    assert result.mean_return == pytest.approx(stored(folder, "expected")["return"], rel=1e-3)


def test_its_export_and_a_new_one_act_as_it_did(folder):
    expected = stored(folder, "expected")
    for path in (folder / "policy.npz", midstride.export(folder, out=folder / "anew.npz")):
        policy = midstride.load_policy(path)
        policy.reset()
        actions = [policy(observation) for observation in expected["observations"]]
        np.testing.assert_allclose(actions, expected["actions"], atol=1e-5)


def test_its_report_and_recording_are_whole(folder):
    page = midstride.report(folder).read_text()
    assert "Reaction time by stage" in page
    assert "damaged" not in page
    recording = midstride.read(folder)
    assert recording.damaged == []
    assert len(recording.steps["reward"]) >= STEPS[folder.name]
    assert recording.steps["reward"].sum() == pytest.approx(stored(folder, "summary")["counts"]["reward"])


def test_it_replays(folder):
    """A network's sums differ in their last bits between processors. The warm-up's random actions do not."""
    replay = midstride.replay(folder)
    if warmup := tomllib.loads((folder / "experiment.toml").read_text())["agent"].get("warmup"):
        assert replay.commands >= warmup, replay
    else:
        assert replay.complete, replay
