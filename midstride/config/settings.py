"""The building blocks of an experiment file's tables."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from numpy.random import Generator
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    ValidationInfo,
    model_validator,
)

from midstride.actors.policy import Problem
from midstride.config.spelling import key, respelled, word
from midstride.config.usercode import anchor
from midstride.devices.device import Device, close_device
from midstride.devices.sim.delay import Delayed, Lag
from midstride.devices.spaces import Actions
from midstride.learners.learner import Agent
from midstride.runtime.durations import format_seconds, nanos, parse_seconds
from midstride.runtime.errors import BadInput


def folder_of(info: ValidationInfo) -> Path:
    """Where the experiment's relative paths start."""
    return Path((info.context or {}).get("folder", Path.cwd()))


def _anchored(reference: str, info: ValidationInfo) -> str:
    return anchor(reference, folder_of(info))


def _positive(seconds: float) -> float:
    if seconds <= 0:
        raise ValueError("must be longer than 0s.")
    return seconds


Duration = Annotated[float, Field(allow_inf_nan=True), BeforeValidator(parse_seconds), PlainSerializer(format_seconds)]
"""Written with a unit, held in seconds."""
PositiveDuration = Annotated[Duration, AfterValidator(_positive)]
Lateness = Annotated[Duration, Field(le=3600)]
Bound = Annotated[float, Field(allow_inf_nan=True)]
Share = Annotated[float, Field(ge=0, le=1)]
Code = Annotated[str, AfterValidator(_anchored)]
"""`file.py:name`, relative to the experiment file, or `module:name`. Load it with `usercode.load`."""
Word = BeforeValidator(lambda typed: word(typed) if isinstance(typed, str) else typed)
"""Annotates a Literal, so that letter case does not matter."""


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _in_one_spelling(cls, given: Any) -> Any:
        return respelled(given, key) if isinstance(given, dict) else given


class WorldSettings(Table):
    """The keys of `[world]` that every kind has. Each kind adds its own, and `build`."""

    kind: str
    period: PositiveDuration | None = None
    expiry: PositiveDuration | None = None
    safe_action: int | float | list[Any] | None = None
    time_limit: PositiveDuration | None = None
    reuse_readings: bool = False
    rearm: Annotated[Literal["manual", "auto"], Word] = "manual"
    sensor_delay: Lateness = 0.0
    sensor_jitter: Lateness = 0.0
    motor_delay: Lateness = 0.0
    motor_jitter: Lateness = 0.0
    sensor_period: Lateness = 0.0
    sensor_period_jitter: Lateness = 0.0

    def build(self) -> Device:
        """Make the device, moving nothing. Raises BadInput."""
        raise NotImplementedError

    def device(self) -> Device:
        """What `build` makes, with the delays."""
        device = self.build()
        times = [(self.sensor_delay, self.sensor_jitter), (self.motor_delay, self.motor_jitter)]
        lags = [Lag(*map(nanos, pair)) for pair in [*times, (self.sensor_period, self.sensor_period_jitter)]]
        if not any(map(any, lags)):
            return device
        if device.hardware:
            close_device(device)
            raise BadInput("Only a simulated world can be delayed. Remove the sensor_ and motor_ keys from [world].")
        actions = Actions.of(device, self.safe_action)
        return Delayed(device, actions.for_device(actions.safe), *lags)

    @contextmanager
    def staged(self) -> Iterator[Self]:
        """Hold, in the driver, whatever must outlive the world's worker, and give the settings to `build` from."""
        yield self


class AgentSettings(Table):
    """The keys of `[agent]` that every kind has. Each kind adds its own, and `build`."""

    model_config = ConfigDict(ser_json_inf_nan="constants")
    states: ClassVar[Literal["vector", "features", "either"]] = "vector"
    """What perception must give this kind. See `Problem.features`."""

    kind: str
    horizon: PositiveDuration | None = None
    learn_first: bool = False
    action_range: tuple[list[Bound], list[Bound]] | None = None
    """The lowest and highest actions that the weights were trained on, where the device's limits now differ."""

    def resolved(self, period_s: float, device: Device) -> Self:
        """With the defaults that depend on the world. They are stored with the run."""
        return self.model_copy(update={"horizon": self.horizon or round(100 * period_s, 9)})

    def build(self, problem: Problem, rng: Generator) -> Agent:
        """Make the agent cheaply: each worker does. Raises BadInput if it does not fit the problem."""
        raise NotImplementedError
