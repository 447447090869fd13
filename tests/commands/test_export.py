"""`export`, `--init-from`, `--timing-from` and `eval --video`."""

import json
import shutil
import subprocess
import sys
import zipfile
from itertools import pairwise

import gymnasium
import imageio_ffmpeg
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import midstride
from midstride import BadInput
from midstride.devices.sim.gym import GymDevice
from midstride.devices.spec import SpecDevice, describe_device

from support import toys
from support.recorded import AGENTS, midstride_command, record_agent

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
        log.append((None if device._first else device._action, (sample := read(device, now)).observation))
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


@pytest.mark.parametrize(
    "space",
    [
        Box(-np.inf, np.array([[0.1, np.inf]], np.float32)),
        Box(0, 255, (4, 4, 3), np.uint8),
        Box(-1, 1, (), np.float64),
        Dict([("z", Discrete(3, start=-1)), ("a", Tuple([MultiBinary([2, 2]), MultiDiscrete([2, 5], start=[1, 0])]))]),
    ],
    ids=str,
)
def test_a_portrait_keeps_any_space(space):
    device = toys.Counter()
    device.observation_space = space
    rebuilt = SpecDevice(json.loads(json.dumps(describe_device(device), allow_nan=False))).observation_space
    assert rebuilt == space and str(rebuilt) == str(space)


def test_a_run_starts_as_the_trained_agent_and_counts_from_nothing(tmp_path):
    trained = record_agent("sac", tmp_path / "simulator", steps=300)
    frozen = {"agent.updates_per_step": 0, "world.options.g": 3.0}
    started = toys.play(
        frozen, "Pendulum-v1", steps=30, init_from=tmp_path / "simulator", out=tmp_path / "robot", seed=5
    )
    assert started.experiment.agent.hidden == (16,) and started.summary["steps"] == 30
    np.testing.assert_array_equal(started.weights["actor"], trained.weights["actor"])
    assert midstride.replay(tmp_path / "robot").complete
    learning = toys.play(None, "Pendulum-v1", steps=30, init_from=tmp_path / "simulator")
    assert learning.summary["updates"] >= trained.summary["updates"] + 29  # no second warm-up
    assert midstride.resume(tmp_path / "robot", steps=10, quiet=True).summary["steps"] == 40


@pytest.mark.parametrize(
    ("target", "changes", "complaint"),
    [
        ("Pendulum-v1", {"agent.hidden": 8}, "do not fit"),
        ("Pendulum-v1", {"agent.kind": "actor-critic"}, "trained sac"),
        ("Pendulum-v1", {"perception.history": 2}, "perception.history differs"),
        ("MountainCarContinuous-v0", {}, "do not fit"),
    ],
)
def test_an_agent_that_does_not_fit_is_refused_before_a_folder_is_made(tmp_path, target, changes, complaint):
    record_agent("sac", tmp_path / "first", steps=20)
    with pytest.raises(BadInput, match=complaint):
        toys.play(changes, target, steps=5, init_from=tmp_path / "first", out=tmp_path / "second")
    assert not (tmp_path / "second").exists()


def test_timing_is_recovered_from_a_run_whose_costs_are_known(tmp_path):
    costs = {"link": 400e-6, "perceive": 50e-6, "act": 2e-3, "learn": 3e-3}
    changes = {f"virtual.{name}": f"{seconds}s" for name, seconds in costs.items()}
    toys.play(changes, steps=500, out=tmp_path)
    with pytest.raises(BadInput, match="measured nothing"):
        toys.play(steps=5, timing_from=tmp_path)
    experiment = tmp_path / "experiment.toml"
    experiment.write_text(experiment.read_text().replace('"virtual"', '"wall"'))
    recovered = toys.play(steps=5, timing_from=tmp_path).experiment.virtual
    assert {name: getattr(recovered, name) for name in costs} == pytest.approx(costs, rel=0.02)
    with pytest.raises(BadInput, match="--clock virtual"):
        toys.play(steps=5, timing_from=tmp_path, clock="wall")


def test_a_tail_of_late_commands_is_recovered_too(tmp_path):
    first = toys.play({"virtual.tail": ["1ms", "2ms", "4ms", "5ms", "6ms"]}, steps=3000, out=tmp_path).summary
    assert first["reaction_us"]["p99"] == pytest.approx(4105, rel=0.1)
    experiment = tmp_path / "experiment.toml"
    experiment.write_text(experiment.read_text().replace('"virtual"', '"wall"'))
    second = toys.play(steps=3000, timing_from=tmp_path, seed=1).summary
    assert second["reaction_us"]["p99"] == pytest.approx(first["reaction_us"]["p99"], rel=0.1)


def test_a_video_has_a_frame_for_each_reading(tmp_path):
    record_agent("sac", tmp_path, steps=20)
    assert midstride_command("eval", tmp_path, "--video", "--steps", 30).exit_code == 0
    reader = imageio_ffmpeg.read_frames(str(tmp_path / "eval.mp4"))
    details, frames = next(reader), [np.frombuffer(frame, np.uint8) for frame in reader]
    assert (details["fps"], details["size"], len(frames)) == (20, (500, 500), 31)
    assert np.abs(frames[0].astype(int) - frames[-1]).mean() > 0.1
    with pytest.raises(BadInput, match="Cannot write"):
        midstride.eval(tmp_path, video=tmp_path / "nowhere" / "film.mp4")
    with pytest.raises(BadInput, match="virtual clock"):
        midstride.eval(tmp_path, video=True, clock="wall")


def test_only_a_gymnasium_world_that_renders_is_filmed(tmp_path, monkeypatch):
    toys.play(steps=20, out=tmp_path / "toy")
    with pytest.raises(BadInput, match="Only a Gymnasium world"):
        midstride.eval(tmp_path / "toy", video=True)
    record_agent("sac", tmp_path / "blind", steps=20)
    monkeypatch.setattr(type(gymnasium.make("Pendulum-v1").unwrapped), "render", lambda self: None)
    with pytest.raises(BadInput, match="cannot be rendered"):
        midstride.eval(tmp_path / "blind", video=True, quiet=True)
    assert not (tmp_path / "blind" / "eval.mp4").exists()
