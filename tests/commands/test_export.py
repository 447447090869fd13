"""`export` and `load_policy`."""

import shutil
import subprocess
import sys
import zipfile
from itertools import pairwise

import numpy as np
import pytest

import midstride
from midstride import BadInput
from midstride.devices.sim.gym import GymDevice

from support import toys
from support.recorded import AGENTS, midstride_command

CASES = {name: AGENTS[name] for name in ("sac", "pipeline", "planner")} | {
    "history": (
        "Pendulum-v1",
        AGENTS["sac"][1] | {"perception.history": 3, "perception.actions": 2, "perception.applied": True},
    ),
    "tiles": ("mountain-car", {}),
    "holds": ("CartPole-v1", {"agent.kind": "temporl", "agent.updates_per_step": 1, "agent.hidden": 16}),
}


@pytest.mark.parametrize("case", CASES)
def test_an_exported_policy_gives_the_actions_of_eval(tmp_path, monkeypatch, case):
    target, changes = CASES[case]
    toys.play(changes, target, steps=250, out=tmp_path / "run")
    path = midstride.export(tmp_path / "run", out=tmp_path / "mine.npz")
    log, read = [], GymDevice.read

    def logged_read(device, now):
        log.append((None if device._first_sample else device._action, (sample := read(device, now)).observation))
        return sample

    monkeypatch.setattr(GymDevice, "read", logged_read)
    midstride.eval(tmp_path / "run", episodes=2, quiet=True)
    shutil.rmtree(tmp_path / "run")
    policy, compared = midstride.load_policy(path), []
    for (before, observation), (action, _) in pairwise(log):
        if before is None:
            policy.reset()
        if action is not None:
            compared.append(policy(observation))
            np.testing.assert_array_equal(compared[-1], action)
            assert compared[-1] in policy.action_space
    assert len(compared) > 15


def test_an_export_carries_the_users_code_and_loads_without_ray(tmp_path):
    (work := tmp_path / "work").mkdir()
    (work / "lenses.py").write_text("GAIN = 3\n")
    (work / "eyes.py").write_text("from lenses import GAIN\n\ndef see(observation):\n    return observation * GAIN\n")
    toys.play({"perception.function": f"{work}/eyes.py:see"}, steps=20, out=work / "run")
    assert midstride_command("export", work / "run", "--out", tmp_path).stdout.strip() == str(tmp_path / "policy.npz")
    shutil.rmtree(work)
    script = f"""
import sys, midstride
policy = midstride.load_policy({str(tmp_path / "policy.npz")!r})
print(round(float(policy([2.0])[0]), 5), policy([float("nan")])[0], "ray" in sys.modules)
"""
    tests = toys.__file__.rpartition("/support")[0]
    printed = subprocess.run([sys.executable, "-c", script], cwd=tests, capture_output=True, text=True)
    assert printed.stdout.split() == ["-0.6", "-0.5", "False"], printed.stderr


def test_what_is_not_a_policy_is_refused(tmp_path):
    toys.play(steps=20, out=tmp_path)
    path = midstride.export(tmp_path)
    with pytest.raises(BadInput, match="not an observation"):
        midstride.load_policy(path)([1.0, 2.0])
    with pytest.raises(BadInput, match="not an exported policy"):
        midstride.load_policy(next(tmp_path.glob("checkpoints/*.npz")))
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(BadInput, match="damaged"):
        midstride.load_policy(path)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("details.json", '{"format": 3}')
    with pytest.raises(BadInput, match="Upgrade"):
        midstride.load_policy(path)
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.raises(BadInput, match="no checkpoint"):
        midstride.export(tmp_path)
