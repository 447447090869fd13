"""A robot behind a Gymnasium id."""

import socket
import uuid
from itertools import pairwise

import gymnasium
import numpy as np
import pytest

import midstride
from midstride.config.load import draft
from midstride.config.worlds.limits import tighter_limits
from midstride.devices.device import DeviceFault
from midstride.devices.sim.gym_hardware import GymHardware
from midstride.running.prepare import check_world, set_up

from support import environments as envs
from support.processes import wait_for

RNG = np.random.default_rng(0)
HARDWARE = {"world.hardware": True, "world.safe_action": 0.25, "world.limits.action": 0.5}


@pytest.mark.parametrize(
    ("changes", "keys", "message"),
    [
        (HARDWARE, {}, "add --arm"),
        (HARDWARE, {"arm": True, "clock": "virtual"}, "virtual clock"),
        ({"world.hardware": True, "world.safe_action": 0}, {"arm": True}, "only with limits"),
        ({"world.hardware": True, "world.limits.action": 1}, {"arm": True}, "declare its safe action"),
        (HARDWARE | {"world.safe_action": 3}, {"arm": True}, "not in the action space"),
        (HARDWARE | {"agent.kind": "mcts"}, {"arm": True}, "copies of hardware"),
        (HARDWARE | {"agent.kind": "actor-critic", "perception.function": "numpy:ravel"}, {"arm": True}, "low"),
    ],
)
def test_nothing_moves_in_a_refused_run(tmp_path, changes, keys, message):
    log = tmp_path / "log"
    log.touch()
    with pytest.raises(midstride.BadInput, match=message):
        midstride.run(envs.target(envs.Winch, log=str(log)), steps=5, out=False, quiet=True, set=changes, **keys)
    assert set(log.read_text().split()) <= {"made"}


@pytest.mark.parametrize("kind", [envs.Threaded, envs.Launching])
def test_the_check_releases_hardware_with_no_reset_and_no_close(tmp_path, kind):
    address, log = uuid.uuid4().hex, tmp_path / "log"

    def is_free():
        with socket.socket(socket.AF_UNIX) as link:
            try:
                link.bind(f"\0{address}")
            except OSError:
                return False
            return True

    with set_up(draft(envs.target(kind, address=address, log=str(log)), HARDWARE)) as setup:
        wait_for(is_free, 20)
        assert setup.problem.hardware
        assert setup.problem.action_space.high.tolist() == [0.5]
    assert log.read_text().split() == ["made"]


def test_actions_are_ramped_and_clipped_and_a_limit_halts(tmp_path):
    log = tmp_path / "log"
    changes = HARDWARE | {"world.safe_action": 0, "world.limits.0": 2.5, "world.ramp": "40ms"}
    device = check_world(draft(envs.target(envs.Winch, log=str(log)), changes)).device()
    device.reset(0, RNG)
    device.read(0)
    for _ in range(2):
        device.write(0, np.float32([2]))
        device.read(0)
    with pytest.raises(DeviceFault, match="reads 3"):
        device.read(0)
    device.halt()
    device.halt()
    device.close()
    assert log.read_text().splitlines() == ["made", "reset", "step 0.25", "step 0.5", "step 0.5", "step 0", "close"]


def test_a_new_copy_is_halted_through_its_wrappers_with_no_reset(tmp_path):
    def make():
        env = gymnasium.make("Winch-v0", max_episode_steps=9, log=tmp_path / "log", disable_env_checker=True)
        return gymnasium.wrappers.TransformAction(env, lambda action: 2 * action, env.action_space)

    device = GymHardware(make, safe_action=0.5)
    device.halt()
    device.close()
    assert (tmp_path / "log").read_text().splitlines() == ["made", "step 1"]


def test_a_stop_that_cannot_be_delivered_is_a_fault_unless_the_environment_has_halt(tmp_path):
    class Fussy(envs.Dial):
        def step(self, action):
            raise RuntimeError("reset first")

    class Stoppable(Fussy):
        def halt(self):
            self.note("halt")

    device = GymHardware(Fussy, safe_action=0)
    with pytest.raises(DeviceFault, match=r"reset first.*halt\(\)"):
        device.halt()
    assert "may still be moving" in device.power()
    GymHardware(lambda: Stoppable(tmp_path / "log"), safe_action=0).halt()
    assert (tmp_path / "log").read_text().split() == ["made", "halt"]


def test_only_the_box_of_a_dict_action_is_limited():
    safe = {"arm": [0, 0], "grip": 0}
    changes = HARDWARE | {"world.safe_action": safe, "world.ramp": "40ms"}
    device = check_world(draft(envs.target(envs.Gripper), changes)).device()
    assert device.action_space["arm"].low.tolist() == [-0.5, -0.5]
    device.reset(0, RNG)
    applied = device.write(0, {"arm": np.array([1, -0.1]), "grip": 2})
    assert (applied["arm"].tolist(), applied["grip"]) == ([0.25, -0.1], 2)


def test_a_stored_run_becomes_hardware_if_its_experiment_file_has():
    present = {"hardware": True, "safe_action": 0, "limits": {"action": 1}, "ramp": "1s"}
    merged, _ = tighter_limits({"kind": "gym", "hardware": False}, present)
    assert merged == {"kind": "gym", "hardware": True, "safe_action": 0, "limits": {"action": [-1, 1]}, "ramp": "1s"}
    assert tighter_limits(merged, {"hardware": False})[0] == merged


def test_the_safe_action_comes_before_each_reset_and_the_end(tmp_path):
    log = tmp_path / "log"
    changes = HARDWARE | {"world.time_limit": "60ms"}
    midstride.run(envs.target(envs.Winch, log=str(log)), steps=40, out=False, quiet=True, set=changes, arm=True)
    lines = log.read_text().splitlines()
    before = [earlier for earlier, line in pairwise(lines) if line in ("reset", "close")]
    assert before[0] == "made"
    assert set(before[1:]) == {"step 0.25"}
    assert (lines.count("close"), lines[-1]) == (1, "close")
    speeds = {float(line.split()[1]) for line in lines if line.startswith("step")}
    assert len(speeds) > 1
    assert max(map(abs, speeds)) <= 0.5
