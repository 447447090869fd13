"""The `[world]` keys that all serial robots have. Their interfaces are imported only when one is built."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import AfterValidator, Field, ValidationInfo, model_validator

from midstride.config.settings import Code, PositiveDuration, Share, Table, Word, WorldSettings, folder_of
from midstride.config.usercode import load
from midstride.config.worlds.fields import Baud, ServoId, Wait
from midstride.devices.device import DeviceFault
from midstride.devices.guard.ramp import RAMP_S
from midstride.runtime.durations import format_seconds, nanos
from midstride.runtime.errors import BadInput

if TYPE_CHECKING:
    from midstride.devices.emulators.emulator import EmulatorConfig
    from midstride.devices.robots.interface import RobotInterface
    from midstride.devices.robots.port import Port
    from midstride.devices.robots.robot import Robot

_LONGEST_WATCHDOG_S = 2.54  # a Dynamixel's
RESET_TIMEOUT_S = 60.0


def default_watchdog_s(period_s: float) -> float:
    return max(0.1, round(3 * period_s, 9))


def _beside_the_file(path: str, info: ValidationInfo) -> str:
    return str(folder_of(info) / Path(path).expanduser())


class EmulatorFaultSettings(Table):
    kind: Annotated[Literal["unplug", "reboot", "silence", "jam", "push", "overheat"], Word]
    at: Wait
    lasts: PositiveDuration = math.inf
    id: ServoId | None = None


class EmulatorSettings(Table):
    """Used only when `port = "emulator"`."""

    baud: Baud | None = None
    ids: list[ServoId] | None = None
    boot_time: Wait = 0.3
    lose: Share = 0.0
    corrupt: Share = 0.0
    slip: Share = 0.0
    seed: int = 0
    faults: list[EmulatorFaultSettings] = Field(default_factory=list)
    record: Annotated[str, AfterValidator(_beside_the_file)] | None = None


class RobotSettings(WorldSettings):
    """A subclass gives `default_period_s` and `_interface`."""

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
        from midstride.devices.emulators.process import emulate

        record = Path(self.emulator.record) if self.emulator.record else None
        if record and not os.access(record if record.exists() else record.parent, os.W_OK):
            raise BadInput(f"Cannot write the emulator's record to {record}. Choose a folder that exists.")
        with emulate(self.emulator_config(), record) as emulator:
            lowest_core = min(os.sched_getaffinity(0))  # the control path takes the highest
            os.sched_setaffinity(emulator.process.pid, {lowest_core})
            yield self.model_copy(update={"port": emulator.port})

    def emulator_config(self) -> "EmulatorConfig":
        """The emulated robot that fits this file."""
        from midstride.devices.emulators.emulator import EmulatorConfig, EmulatorFault

        given = self.emulator
        ids, mode = self._emulated_motors()
        if given.ids is not None:
            ids = given.ids
        for fault in given.faults:
            if fault.id is not None and fault.id not in ids:
                raise BadInput(f"[world.emulator] has a fault for id {fault.id}, but its ids are {ids}.")
        return EmulatorConfig(
            kind=self.kind,
            baud=given.baud or self.baud,
            ids=ids,
            mode=mode,
            boot_s=given.boot_time,
            lose=given.lose,
            corrupt=given.corrupt,
            slip=given.slip,
            seed=given.seed,
            faults=[EmulatorFault(fault.kind, fault.at, fault.lasts, fault.id) for fault in given.faults],
        )

    def build(self) -> "Robot":
        robot = self.connect()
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
