"""`midstride park`: folds an arm that a run left holding, and releases its torque."""

import time
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from threading import Event

import numpy as np

from midstride.config.load import draft
from midstride.config.worlds.so101 import So101Settings
from midstride.devices.device import DeviceFault
from midstride.devices.guard.silence import SilenceWatch
from midstride.devices.robots.serial_robot import SerialRobot
from midstride.running.ending.signals import stopping_on_signals
from midstride.running.launch import Arming, insist_on_arming
from midstride.running.prepare import check_world
from midstride.runtime.errors import BadInput, RunFailed
from midstride.runtime.storage.run_folder import EXPERIMENT

_CANNOT_FOLD = "The ranges in [world.joints] do not let the arm fold."


def park(target: str | Path, *, set: Mapping[str, object] | None = None, arm: Arming = False) -> str:
    """`target` is an experiment file or a run's folder. Returns a sentence on the arm's torque.

    An arm without torque is left alone. Raises BadInput, or RunFailed if it was halted on its way.
    """
    path = Path(target).expanduser()
    world = check_world(draft(path / EXPERIMENT if path.is_dir() else target, set or {}))
    if not isinstance(world, So101Settings):
        raise BadInput(f"Only an so101 has a rest to park in, and this world is {world.kind}.")
    with world.staged() as staged, closing(staged.connect_bare()) as robot:
        try:
            robot.halt()  # which also puts back what a killed run has left in the servos
            if not robot.holding:
                return robot.power()
            insist_on_arming(arm)
            problem = _fold(robot, world.period_s)
            robot.halt()
        except DeviceFault as fault:
            raise RunFailed(f"{fault} {robot.power()}") from None
        if problem or robot.holding:
            raise RunFailed(f"{problem or _CANNOT_FOLD} {robot.power()}")
        return robot.power()


def _fold(robot: SerialRobot, period_s: float) -> str:
    """Returns why it stopped short, if it did."""
    stopped = Event()
    silence = SilenceWatch(period_s)
    with stopping_on_signals(stopped.set):
        try:
            robot.reset(time.monotonic_ns(), np.random.default_rng())
            while not robot.park_step(time.monotonic_ns()):
                if stopped.wait(period_s):
                    return "Parking was interrupted."
                silence.before_read(time.monotonic_ns())
        except DeviceFault as fault:
            return str(fault)
    return ""
