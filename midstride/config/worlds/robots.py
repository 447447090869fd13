"""The `[world]` keys that all serial robots have. Their interfaces are imported only when one is built."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Self

from pydantic import Field, PrivateAttr, model_validator

from midstride.config.settings import Code, PositiveDuration, WorldSettings
from midstride.config.usercode import load
from midstride.config.worlds.emulator import EmulatorSettings
from midstride.config.worlds.fields import Baud, Wait
from midstride.devices.device import Device, DeviceFault
from midstride.devices.guard.ramp import RAMP_S
from midstride.runtime.durations import format_seconds, nanos
from midstride.runtime.errors import BadInput

if TYPE_CHECKING:
    from midstride.devices.emulators.config import EmulatorConfig
    from midstride.devices.emulators.in_memory import MemoryEmulator
    from midstride.devices.emulators.twin.calibration import ServoCalibration
    from midstride.devices.emulators.twin.scene import Twin
    from midstride.devices.robots.interface import RobotInterface
    from midstride.devices.robots.port import Port
    from midstride.devices.robots.robot import Robot

_LONGEST_WATCHDOG_S = 2.54  # a Dynamixel's
RESET_TIMEOUT_S = 60.0


def default_watchdog_s(period_s: float) -> float:
    return max(0.1, round(3 * period_s, 9))


class RobotSettings(WorldSettings):
    """A subclass gives `default_period_s` and `_interface`."""

    is_robot: ClassVar[bool] = True

    port: str = "auto"
    baud: Baud
    reward: Code
    observe: Code | None = None
    goal: Code | None = None
    goal_every: PositiveDuration = math.inf
    terminated: Code | None = None
    reset: Code | None = None
    reset_timeout: PositiveDuration = RESET_TIMEOUT_S
    ramp: Wait = RAMP_S
    watchdog: PositiveDuration | None = None
    reply_timeout: PositiveDuration = 0.01
    emulator: EmulatorSettings = Field(default_factory=EmulatorSettings)
    _in_memory: bool = PrivateAttr(default=False)
    _memory_emulator: "MemoryEmulator | None" = PrivateAttr(default=None)

    @model_validator(mode="after")
    def _check_safety(self) -> Self:
        if self.safe_action is not None:
            raise ValueError("a robot's safe action is to rest. Remove `safe_action`; `safe_state` says how it stops.")
        if self.reuse_readings:
            raise ValueError("a robot's commands must expire when its readings stop. Remove `reuse_readings`.")
        if self.period_s > 0.8:
            raise ValueError("a robot must be watched more often than that. Use a period of at most 800ms.")
        if not 2.5 * self.period_s <= self.watchdog_s <= _LONGEST_WATCHDOG_S:
            shortest = format_seconds(2.5 * self.period_s)
            raise ValueError(f"at this period, `watchdog` must be from {shortest} to {_LONGEST_WATCHDOG_S}s.")
        if self.reply_timeout > 0.1:
            raise ValueError("`reply_timeout` can be at most 100ms, since the guard waits for it too.")
        return self

    @classmethod
    def family_of(cls, kind: str) -> str:
        """The kind of hardware that a kind of world is made of."""
        return kind

    @property
    def default_period_s(self) -> float:
        raise NotImplementedError

    @property
    def emulated(self) -> bool:
        return self.port.strip().lower() == "emulator"

    @property
    def period_s(self) -> float:
        return self.period or self.default_period_s

    @property
    def watchdog_s(self) -> float:
        return self.watchdog or default_watchdog_s(self.period_s)

    def on_virtual_clock(self) -> Self:
        if not self.emulated:
            raise BadInput(
                'Hardware cannot run on the virtual clock, nor in a sweep. Use --clock wall, or port = "emulator".'
            )
        settings = self.model_copy()
        settings._in_memory = True
        return settings

    @contextmanager
    def staged(self) -> Iterator[Self]:
        """Starts the emulator; or pins down a real port's identity, so that a restarted worker finds it too."""
        if not self.emulated:
            from midstride.devices.robots.port import identify

            try:
                port = identify(self.port)
            except DeviceFault as fault:
                raise BadInput(str(fault)) from None
            yield self.model_copy(update={"port": port})
            return
        from midstride.devices.emulators.in_memory import emulate_in_memory
        from midstride.devices.emulators.process import emulate

        record = Path(self.emulator.record) if self.emulator.record else None
        if record and not os.access(record if record.exists() else record.parent, os.W_OK):
            raise BadInput(f"Cannot write the emulator's record to {record}. Choose a folder that exists.")
        if self._in_memory:
            staged = self.model_copy()
            with emulate_in_memory(self.emulator_config(), record) as staged._memory_emulator:
                yield staged
            return
        with emulate(self.emulator_config(), record) as emulator:
            lowest_core = min(os.sched_getaffinity(0))  # the control path takes the highest
            os.sched_setaffinity(emulator.process.pid, {lowest_core})
            yield self.model_copy(update={"port": emulator.port})

    def emulator_config(self) -> "EmulatorConfig":
        """The emulated robot that fits this file."""
        ids, mode = self._emulated_motors()
        return self.emulator.config(
            self.family_of(self.kind), self.baud, ids, mode, self._twin_by_default(), self._emulated_calibration()
        )

    def twin(self) -> "Twin | None":
        """Of staged settings: the twin behind their port, if that is what is there."""
        from midstride.devices.emulators.twin.remote import find_twin

        return self._memory_emulator.twin if self._memory_emulator else find_twin(self.port)

    def build(self) -> Device:
        from midstride.devices.emulators.in_memory import OnVirtualClock
        from midstride.devices.emulators.twin.episodes import WithTwinEpisodes

        port = self._memory_emulator.start(self.baud) if self._memory_emulator else None
        robot = self._connect_at_period(port)
        device = OnVirtualClock(robot, port) if port else robot
        twin = self.twin()
        return WithTwinEpisodes(device, twin) if twin else device

    def _connect_at_period(self, port: "Port | None") -> "Robot":
        robot = self.connect(port)
        step_ns = robot.interface.read_time() + robot.interface.command_time()
        if step_ns > nanos(self.period_s):
            robot.close()
            raise BadInput(
                f"At {self.baud} baud, one step's bytes take {step_ns / 1e6:.1f} ms, longer than the period of "
                f"{format_seconds(self.period_s)}. Lengthen `period`, or raise `baud` here and on the robot."
            )
        return robot

    def connect(self, port: "Port | None" = None) -> "Robot":
        """As `build`, but whether or not the period can hold. `port` takes the place of the serial port."""
        from midstride.devices.robots.port import SerialPort
        from midstride.devices.robots.robot import Robot
        from midstride.devices.robots.task import Task

        task = Task(
            reward=load(self.reward),
            observe=load(self.observe) if self.observe else None,
            goal=load(self.goal) if self.goal else None,
            terminated=load(self.terminated) if self.terminated else None,
            reset=load(self.reset) if self.reset else None,
            goal_every_s=self.goal_every,
            reset_timeout_s=self.reset_timeout,
        )
        if port is None:
            port = SerialPort(self.port, self.baud, nanos(self.reply_timeout))
        return Robot(self._interface(port), task, self.period_s, self.ramp)

    def _interface(self, port: "Port") -> "RobotInterface":
        raise NotImplementedError

    def _emulated_motors(self) -> tuple[list[int], str]:
        """Their ids, and their mode."""
        return [1], "position"

    def _twin_by_default(self) -> bool:
        return False

    def _emulated_calibration(self) -> "dict[int, ServoCalibration] | None":
        """The twin's, by id. None leaves it its own."""
        return None
