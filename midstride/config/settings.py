"""The building blocks of an experiment file's tables, and the base classes of `[world]` and `[agent]`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, ClassVar, Literal, NamedTuple, Self

from numpy.random import Generator
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    PlainSerializer,
    ValidationInfo,
    model_validator,
)

from midstride.actors.policy import Problem, StateKind
from midstride.config.spelling import key, respelled, word
from midstride.config.usercode import anchor
from midstride.devices.device import Device
from midstride.devices.sim.delay import Delayed, Lag
from midstride.devices.spaces import Actions
from midstride.learners.builder import AgentBuilder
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
    """One table of an experiment file. It is frozen, and refuses unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _in_one_spelling(cls, given: object) -> object:
        return respelled(given, key) if isinstance(given, dict) else given


class WorldSettings(Table):
    """The keys of `[world]` that every kind has. Each kind adds its own, and `build`."""

    is_robot: ClassVar[bool] = False
    """If so, agents keep their defaults for hardware when it is simulated, so that what they learn carries over."""

    kind: str
    period: PositiveDuration | None = None
    expiry: PositiveDuration | None = None
    safe_action: int | float | list[JsonValue] | dict[str, JsonValue] | None = None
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

    def load_code(self) -> None:
        """Import the user's code that `build` needs, so that a later `build` is prompt."""

    def with_text(self) -> Self:
        """These settings, for a perception function: readings keep any text that the observation has."""
        return self

    def device(self) -> Device:
        """What `build` makes, with the delays."""
        device = self.build()
        lags = [
            Lag(nanos(self.sensor_delay), nanos(self.sensor_jitter)),
            Lag(nanos(self.motor_delay), nanos(self.motor_jitter)),
            Lag(nanos(self.sensor_period), nanos(self.sensor_period_jitter)),
        ]
        if all(lag == Lag(0, 0) for lag in lags):
            return device
        if device.hardware:
            device.close()
            raise BadInput("Only a simulated world can be delayed. Remove the sensor_ and motor_ keys from [world].")
        actions = Actions.of(device, self.safe_action)
        return Delayed(device, actions.for_device(actions.safe), *lags)

    def on_virtual_clock(self) -> Self:
        """These settings, for a world that runs in this process and keeps the virtual clock's time."""
        return self

    @contextmanager
    def staged(self) -> Iterator[Self]:
        """Hold, in the driver, whatever must outlive the world's worker, and give the settings to `build` from."""
        yield self


class PastInState(NamedTuple):
    """What `[perception]` adds to a reading. `actions` and `age` are None where the experiment leaves them out."""

    actions: int | None
    applied: bool
    age: bool | None
    changes_reading: bool
    """Whether it also has a function, or a history of readings."""


class AgentSettings(Table):
    """The keys of `[agent]` that every kind has. Each kind adds its own keys, and `builder`.

    The other methods let a kind shape the run. Preparation calls them in the order in which they stand here.
    """

    model_config = ConfigDict(ser_json_inf_nan="constants")
    states: ClassVar[StateKind] = "vector"
    """What perception must give this kind."""
    takes_dict_states: ClassVar[bool] = False
    """Whether it allows `perception.flatten = false`."""

    kind: str
    horizon: PositiveDuration | None = None
    learn_first: bool = False
    action_range: tuple[list[Bound], list[Bound]] | None = None
    """The lowest and highest actions that the weights were trained on, where the device's limits now differ."""

    def adapt_world(self, world: WorldSettings, past: PastInState) -> WorldSettings:
        """The world's settings, changed as this agent needs. It is called before the device is made."""
        return world

    def adapt_past(self, past: PastInState) -> PastInState:
        """Fill in this agent's defaults, or raise BadInput. What stays None gets the default that suits the world."""
        return past

    def uses_features(self, tiled: bool, tabular: bool) -> bool:
        """Whether states are to be binary features, and not vectors.

        Args:
            tiled: the experiment sets `perception.tilings`.
            tabular: the world's observations and actions are both Discrete.
        """
        return self.states == "features" or (self.states == "either" and (tiled or tabular))

    def adapt_problem(self, problem: Problem, world: WorldSettings) -> Problem:
        """The problem, with whatever else `builder` needs to know of the world."""
        return problem

    def resolved(self, problem: Problem) -> Self:
        """With the defaults that depend on the problem. They are stored with the run."""
        return self

    def builder(self, problem: Problem, rng: Generator) -> AgentBuilder:
        """Every process calls this, so it allocates nothing large. Raises BadInput if the agent does not fit."""
        raise NotImplementedError

    def pipelined_as(self, variant: str) -> Self | None:
        """These settings with that `pipeline`, or None for a kind that cannot be pipelined."""
        return None

    def build(self, problem: Problem, rng: Generator) -> Agent:
        """Every part at once, for use within one process."""
        builder = self.builder(problem, rng)
        policy, greedy = builder.make_policy(greedy=False), builder.make_policy(greedy=True)
        return Agent(policy, builder.make_learner(), greedy, builder.latency_s, builder.pipeline)

    def with_default(self, key: str, value: object) -> Self:
        """These settings with `key` set to `value`, unless the experiment gave that key."""
        return self if key in self.model_fields_set else self.model_copy(update={key: value})
