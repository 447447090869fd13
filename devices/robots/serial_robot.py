"""A `RobotInterface` as a bare Device, with no guard and no task."""

from collections.abc import Mapping
from contextlib import suppress

import numpy as np
from gymnasium.spaces import Box
from numpy.random import Generator

from midstride.devices.device import Device, DeviceFault, Sample
from midstride.devices.guard.channels import InputLimits
from midstride.devices.robots.interface import RestToRest, RobotInterface, Steps, WatchdogTripped
from midstride.runtime.arrays import Array
from midstride.runtime.durations import MILLISECOND, Nanos
from midstride.runtime.errors import BadInput


class SerialRobot(Device):
    """Observes the interface's inputs, and takes its outputs as the action. Only `Robot` uses one, behind a guard.

    Making one opens the port and takes a first reading. The first `reset`, and each after a halt, connects anew and
    switches the power on, over several reads. An arm that has a rest then rises from it.
    """

    hardware = True

    def __init__(self, interface: RobotInterface) -> None:
        self._interface = interface
        self.first_reading = _first_reading(interface)
        self.watchdog_s = interface.watchdog_s
        self.observation_space = Box(-np.inf, np.inf, (len(interface.inputs),), np.float64)
        self.action_space = Box(-np.inf, np.inf, (len(interface.outputs),), np.float64)
        self._rest = [output.rest for output in interface.outputs]
        self.safe_action = np.array(self._rest)
        self.armed = False
        self._starting: Steps | None = None
        self._arm = interface if isinstance(interface, RestToRest) else None
        self._moving: Steps | None = None
        """Its rise, which follows `_starting`, or its way to rest."""
        self._periods_moved = 0
        self._parking = False
        self._watchdog_trips = 0

    @property
    def ready(self) -> bool:
        """Whether it is powered, and takes commands."""
        return self.armed and self._starting is None and self._moving is None

    @property
    def rising(self) -> bool:
        return self._moving is not None and self._periods_moved > 0

    @property
    def holding(self) -> bool:
        """Whether it has a rest to park in, and torque."""
        return self._arm is not None and self._arm.holding

    def reset(self, now: Nanos, rng: Generator) -> None:
        if not self.armed:
            self._interface.port.open()
            self.armed = True
            self._starting = self._power_up()
            self._moving = self._arm.rise() if self._arm else None
            self._periods_moved = 0
        elif self.ready:
            self._interface.command(self._rest)

    def write(self, now: Nanos, action: Array) -> None:
        if self.ready:
            self._interface.command(action.tolist())

    def read(self, now: Nanos) -> Sample | None:
        """Raises WatchdogTripped if the hardware stopped itself. The next reads then start it again, at rest."""
        if self._starting is not None or self._moving is not None:
            self._continue()
            return None
        try:
            values = self._interface.read()
        except WatchdogTripped:
            self._watchdog_trips += 1
            self._starting = self._interface.engage()
            raise
        return None if values is None else Sample(np.array(values))

    def park_step(self, now: Nanos) -> bool:
        if self._arm is None or not self.armed:
            return True
        if not self._parking:
            self._parking = True
            self._moving = self._arm.park()
        self._continue()
        return self.ready

    def halt(self) -> None:
        was_armed = self.armed
        self.armed = False
        self._starting = self._moving = None
        self._parking = False
        port = self._interface.port
        try:
            self._interface.halt()
        except DeviceFault:
            if port.is_open:
                raise
            if was_armed:
                outcome = self._interface.guarantees().host_lost
                raise DeviceFault(f"The stop could not be sent to {port.name}: {outcome}.") from None

    def close(self) -> None:
        if self.armed:
            with suppress(DeviceFault):
                self.halt()
        self._interface.close()

    def tend(self, now: Nanos) -> str | None:
        return None if self.armed else self._interface.tend(now)

    @property
    def needs_tending(self) -> bool:
        return self._interface.needs_tending

    def power(self) -> str:
        return self._interface.power()

    def counts(self) -> Mapping[str, float]:
        counts = dict(self._interface.errors)
        if self._watchdog_trips:
            counts["watchdog stops"] = self._watchdog_trips
        return counts

    def _continue(self) -> None:
        if self._starting is not None:
            self._starting = _after_one_step(self._starting)
        elif self._moving is not None:
            self._moving = _after_one_step(self._moving)
            self._periods_moved += 1

    def _power_up(self) -> Steps:
        yield from self._interface.connect()
        while (values := self._interface.read()) is None:
            yield
        InputLimits(self._interface.inputs).check(values)  # a robot outside its limits gets no torque
        yield from self._interface.engage()


def _after_one_step(steps: Steps) -> Steps | None:
    """None if that was the last."""
    for _ in steps:
        return steps
    return None


def _first_reading(interface: RobotInterface) -> list[float]:
    """Open the port, connect and read. Raises BadInput, with advice, if the expected robot is not there."""
    try:
        interface.port.open()
        try:
            for _ in interface.connect():
                interface.port.sleep(MILLISECOND)
            return wait_for_reading(interface)
        except DeviceFault as fault:
            raise DeviceFault(f"{fault} {interface.search()}".rstrip()) from None
    except DeviceFault as fault:
        raise BadInput(str(fault)) from None


def wait_for_reading(interface: RobotInterface) -> list[float]:
    """Read until a good reply comes. The interface raises DeviceFault if none does in time."""
    while True:
        values = interface.read()
        if values is not None:
            return values
