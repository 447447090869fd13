"""An environment lives as it would in its author's own script."""

import uuid

import numpy as np
import pytest

from midstride.config.load import draft
from midstride.devices.sim.gym import GymDevice
from midstride.running.prepare import set_up

from support import environments as envs


def test_a_virtual_run_makes_one_copy_and_closes_it_last(tmp_path):
    envs.learn(envs.target(envs.Closing, log=str(tmp_path / "log")), steps=8)
    assert (tmp_path / "log").read_text().split() == ["made", "reset", "reset", "close"]


@pytest.mark.parametrize(
    ("kind", "calls"),
    [
        (envs.Listening, ["made"]),
        (envs.ListeningAndClosing, ["made"]),
        (envs.HeldForExit, ["made"]),
        (envs.Threaded, ["made", "reset", "close"]),
        (envs.Launching, ["made", "reset", "close"]),
        (envs.Locking, ["made", "reset", "close"]),
    ],
)
def test_the_checks_copy_is_released_before_the_world_makes_its_own(tmp_path, kind, calls):
    log = tmp_path / "log"
    with set_up(draft(envs.target(kind, address=uuid.uuid4().hex, log=str(log)))) as setup:
        assert log.read_text().split() == calls
        device = setup.device()
        device.reset(0, np.random.default_rng(0))
        device.close()


def test_an_environment_may_change_its_action():
    class Doubling(envs.Dial):
        def pay(self, action):
            action *= 2
            return float(action[0])

    device = GymDevice(Doubling)
    device.reset(0, np.random.default_rng(0))
    device.read(0)
    device.write(0, np.float32([0.5]))
    assert [device.read(0).reward for _ in range(3)] == [1, 1, 1]
