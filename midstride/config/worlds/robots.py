"""The `[world]` tables of the serial robots. Their drivers are imported only when one is built."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, model_validator

from midstride.config.settings import Code, Duration, PositiveDuration, Share, Table, Word, WorldSettings, folder_of
from midstride.config.usercode import load
from midstride.devices.device import DeviceFault
from midstride.devices.guard import RAMP_S
from midstride.runtime.durations import format_seconds, nanos
from midstride.runtime.errors import BadInput

if TYPE_CHECKING:
    from midstride.devices.emulators.cable import EmulatorConfig
    from midstride.devices.robots.drive import Drive
    from midstride.devices.robots.port import Port
    from midstride.devices.robots.robot import Robot

_LONGEST_WATCHDOG_S = 2.54  # a Dynamixel's
STEP_RAD = 0.15
RESET_TIMEOUT_S = 60.0


def default_watchdog_s(period_s: float) -> float:
    return max(0.1, round(3 * period_s, 9))


def _both_ways(limit: Any) -> Any:
    return (-limit, limit) if isinstance(limit, int | float) and not isinstance(limit, bool) else limit


def _ordered(limit: tuple[float, float]) -> tuple[float, float]:
    if not all(map(math.isfinite, limit)):
        raise ValueError("must be finite.")
    if limit[0] >= limit[1]:
        raise ValueError("must be a positive number, or [low, high] with low below high.")
    return limit


def _finite(seconds: float) -> float:
    if math.isinf(seconds):
        raise ValueError("must be finite.")
    return seconds


def _at_most(highest: float, complaint: str) -> AfterValidator:
    def check(limit: float) -> float:
        if limit > highest:
            raise ValueError(complaint)
        return limit

    return AfterValidator(check)


def _beside_the_file(path: str, info: ValidationInfo) -> str:
    return str(folder_of(info) / Path(path).expanduser())


Limit = Annotated[tuple[float, float], BeforeValidator(_both_ways), AfterValidator(_ordered)]
"""[low, high], or one number for both directions."""
Wait = Annotated[Duration, AfterValidator(_finite)]
Positive = Annotated[float, Field(gt=0)]
ServoId = Annotated[int, Field(ge=0, le=252)]
Baud = Annotated[int, Field(ge=1200, le=12_000_000)]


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
    """The keys that all three kinds have."""

    default_period_s: ClassVar[float]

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
    def _safe(self) -> Self:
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
        with emulate(self.setup(), record) as running:
            os.sched_setaffinity(running.process.pid, {min(os.sched_getaffinity(0))})  # control takes the highest
            yield self.model_copy(update={"port": running.port})

    def setup(self) -> "EmulatorConfig":
        """The emulated robot that fits this file."""
        from midstride.devices.emulators.cable import EmulatorConfig, EmulatorFault

        given, (ids, mode) = self.emulator, self._motors()
        ids = ids if given.ids is None else given.ids
        if strangers := [fault.id for fault in given.faults if fault.id not in (None, *ids)]:
            raise BadInput(f"[world.emulator] has a fault for id {strangers[0]}, but its ids are {ids}.")
        faults = [EmulatorFault(fault.kind, fault.at, fault.lasts, fault.id) for fault in given.faults]
        shares = given.lose, given.corrupt, given.slip
        return EmulatorConfig(
            self.kind, given.baud or self.baud, ids, mode, given.boot_time, *shares, given.seed, faults
        )

    def build(self) -> "Robot":
        robot = self.connect()
        if (needed := robot.drive.read_time() + robot.drive.command_time()) > nanos(self.period_s):
            robot.close()
            raise BadInput(
                f"At {self.baud} baud, one step's bytes take {needed / 1e6:.1f} ms, longer than the period of "
                f"{format_seconds(self.period_s)}. Lengthen `period`, or raise `baud` here and on the robot."
            )
        return robot

    def connect(self) -> "Robot":
        """Whether or not the period can hold."""
        from midstride.devices.robots.port import SerialPort

        return self.on(SerialPort(self.port, self.baud, nanos(self.reply_timeout)))

    def on(self, port: "Port") -> "Robot":
        from midstride.devices.robots.robot import Robot
        from midstride.devices.robots.task import Task

        references = (self.reward, self.observe, self.goal, self.terminated, self.reset)
        reward, observe, goal, terminated, reset = (load(reference) if reference else None for reference in references)
        assert reward is not None
        task = Task(reward, observe, goal, terminated, reset, self.goal_every, self.reset_timeout)
        return Robot(self._drive(port), task, self.period_s, self.ramp)

    def _drive(self, port: "Port") -> "Drive":
        raise NotImplementedError

    def _motors(self) -> tuple[list[int], str]:
        return [1], "position"


class ArduinoSettings(RobotSettings):
    default_period_s = 0.02

    kind: str = "arduino"
    baud: Baud = 115200
    boot_time: Wait = 4.0
    safe_state: Annotated[Literal["brake", "coast"], Word] = "brake"
    limits: dict[str, Limit] = Field(default_factory=dict)

    def _drive(self, port: "Port") -> "Drive":
        from midstride.devices.robots.arduino import Arduino

        return Arduino(port, self.limits, self.safe_state, self.watchdog_s, self.boot_time)


class ServoLimits(Table):
    speed: Positive | None = None
    current: Positive | None = None
    load: Annotated[Positive, _at_most(1, "is a share of full load from 0 to 1, not percent.")] | None = None
    temperature: Positive | None = None
    step: Annotated[Positive, _at_most(0.5, "is in radians, not degrees or counts, from 0 to 0.5.")] | None = None
    stall_current: Positive | None = None


class JointSettings(ServoLimits):
    """A joint may have limits of its own."""

    id: ServoId
    range: Limit | None = None


class ServoSettings(RobotSettings):
    baud: Baud = 1_000_000
    mode: Annotated[Literal["position", "velocity"], Word] = "position"
    safe_state: Annotated[Literal["hold", "coast"], Word] = "hold"
    joints: dict[str, JointSettings] = Field(min_length=1, max_length=32)
    limits: ServoLimits = Field(default_factory=ServoLimits)

    @model_validator(mode="after")
    def _limited(self) -> Self:
        ids = [joint.id for joint in self.joints.values()]
        for name, joint in self.joints.items():
            if not name.isidentifier() or name.startswith("_"):
                raise ValueError(f"a task could not write s.{name}. Name the joint with letters, digits and _.")
            if ids.count(joint.id) > 1:
                raise ValueError(f"two joints have id {joint.id}. Each servo needs its own.")
            if self.mode == "velocity" and joint.range:
                raise ValueError(f"in velocity mode a servo turns without end. Remove the range of {name}.")
            if joint.range and max(map(abs, joint.range)) > math.pi:
                raise ValueError(
                    f"the range of {name} cannot be reached: a servo turns from -3.14 to 3.14 rad. Give it in radians "
                    "from the servo's centre, not in degrees or counts."
                )
            if self.mode == "position" and not joint.range:
                raise ValueError(
                    f"hardware moves only with limits set. Give {name} a range = [low, high], in radians from the "
                    "servo's centre, within ±3.14."
                )
            if missing := [key for key in ("speed", "temperature") if self._limit(joint, key) is None]:
                raise ValueError(f"hardware moves only with limits set. Add {' and '.join(missing)} to [world.limits].")
        return self

    def _limit(self, joint: JointSettings, key: str) -> Any:
        return getattr(joint, key) or getattr(self.limits, key)

    def _motors(self) -> tuple[list[int], str]:
        return [joint.id for joint in self.joints.values()], self.mode

    def _drive(self, port: "Port") -> "Drive":
        from midstride.devices.robots.servos import Joint, Servos

        try:
            family = import_module(f"midstride.devices.robots.{self.kind}").FAMILY
        except ImportError as error:
            raise BadInput(
                f"{self.kind} needs the maker's SDK ({error}). Run `pip install 'midstride[servos]'`, in an "
                "environment that has no other package of that name."
            ) from None
        joints = []
        for name, joint in self.joints.items():
            limits = {key: self._limit(joint, key) for key in ServoLimits.model_fields}
            limits["step"] = limits["step"] or STEP_RAD
            joints.append(Joint(name, joint.id, joint.range, **limits))
        return Servos(port, family, joints, self.mode, self.safe_state, self.period_s, self.watchdog_s)


class FeetechSettings(ServoSettings):
    default_period_s = 0.025

    kind: str = "feetech"

    @model_validator(mode="after")
    def _has_no_watchdog(self) -> Self:
        if self.mode != "position" or self.watchdog:
            raise ValueError(
                "Feetech servos have no watchdog, so they only ever get position goals a small step away. "
                "Remove `mode` and `watchdog`."
            )
        return self


class DynamixelSettings(ServoSettings):
    default_period_s = 0.05  # two servos fit in it at the factory's baud rate

    kind: str = "dynamixel"
    baud: Baud = 57600
