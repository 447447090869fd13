"""Every kind of message that nodes exchange. `topics` says how each travels.

A message, and all that it holds, is never changed once sent: within a process it travels by reference.
Recordings store fields by name. So a new field goes last and has a default, which older recordings then take.
"""

from collections.abc import Mapping
from typing import Any, Generic, NamedTuple, Protocol, TypeVar, get_args

from midstride.runtime.arrays import Action, Array, Arrays, Weights
from midstride.runtime.durations import Nanos
from midstride.runtime.experience import AGENT, UNKNOWN, ActedBy, StateT
from midstride.runtime.readings import Captured

GOES_ON, TERMINATED, TRUNCATED = range(3)
INCARNATION_BITS = 40
"""Episodes, halts and transitions are numbered with their sender's incarnation above these bits."""

Fields = dict[str, Any]
"""Values by name as they are stored or sent: numbers, text, arrays, and lists and dicts of them."""
Message = tuple[Any, ...]
"""An instance of any kind below, or a Transition."""
Kind = type[Any]
"""The class of a message."""
MessageT = TypeVar("MessageT", bound=Message)


class _Build(Protocol):
    def __call__(self, kind: type[MessageT], fields: tuple[object, ...] | list[object], /) -> MessageT: ...


build: _Build = tuple.__new__
"""`build(kind, fields)` is `kind(*fields)` without a call into Python, for the control path. Give every field."""


class Observation(NamedTuple):
    """A reading. It is complete in itself, so earlier ones may be lost. Times are on the world's clock."""

    episode: int
    """Unique within a run, also across restarts of the world."""
    tick_ns: Nanos
    read_ns: Nanos
    """Before `tick_ns` when an old reading is reused."""
    reward_total: float
    """Since the episode began. After a huge reward it restarts, with a gap: see `rewards.restarted`."""
    ending: int
    gaps: int
    """Goes up whenever the device was not following the agent, a reading was spoilt, or a person took over or
    handed back. No transition spans a gap."""
    greedy: bool
    applied: Action
    """The action in force at the device."""
    value: Any
    """A member of the observation space: an array, a number, or dicts and tuples of them."""
    acted_by: ActedBy = UNKNOWN
    """Who gave `applied`."""
    captured_ns: Captured = None
    raw: Array | None = None
    """A robot's every channel, for the recording. The device's spec names them."""


class State(NamedTuple, Generic[StateT]):
    """An observation after perception."""

    episode: int
    tick_ns: Nanos
    read_ns: Nanos
    reward_total: float
    ending: int
    gaps: int
    greedy: bool
    value: StateT
    applied: Action | None = None
    acted_by: ActedBy = UNKNOWN


class Activation(NamedTuple):
    """A stage's output. The times are those of the newest reading behind it."""

    episode: int
    tick_ns: Nanos
    read_ns: Nanos
    seen: Array
    """The states that the layers so far have read, joined, the first layer's first."""
    value: Array


class Command(NamedTuple):
    """An action for the world, with the times of the reading that it answers.

    The agent acknowledges an episode's end by a command for the next episode with no action. A person's command
    with no action hands control back.
    """

    episode: int
    tick_ns: Nanos
    read_ns: Nanos
    action: Action | None
    decided: bool
    """False when it only renews a hold."""
    acted_by: ActedBy = AGENT


class Publication(NamedTuple):
    """Weights, whole or as the changed rows of each version after `base`."""

    lineage: int
    """The learner's incarnation. Patches fit only weights of the same lineage."""
    version: int
    base: int | None
    weights: Weights
    patches: list[tuple[int, Array, Weights]]
    """Oldest first: a version, the rows that it changed, and their new values in each table."""


class WeightsWanted(NamedTuple):
    """From an actor that has no weights, or cannot apply a patch."""


class Orders(NamedTuple):
    """The supervisor's standing orders, repeated every beat."""

    roster: dict[str, int]
    """The one incarnation of each worker that may be listened to."""
    go: bool
    stop: bool
    """Halt the device."""
    leave: bool
    """Close the nodes, and end the loop."""
    armed: int
    """The number of the last halt that the user has cleared. It clears no other."""
    save: int
    """Each new number asks for a checkpoint."""
    saved_rows: int
    """The replay buffer's rows before this one are already kept."""
    faults: list[tuple[int, str, int, str, Nanos, float]]
    """[number, worker, incarnation, kind, duration_ns, amount] of each fault being injected."""
    keyframe: int = 0
    """Each new number asks for a keyframe in the recording."""
    pause: int = 0
    """Each new number halts the device until it is armed. 0 once it has been."""


class Beat(NamedTuple):
    """Proof that a worker's loop is turning. Counts and timings are those since its last beat."""

    worker: str
    counts: dict[str, float]
    timings_ns: dict[str, list[int]]
    gauges: dict[str, Fields]


class SlowCall(NamedTuple):
    """A worker is entering a call that may keep it silent for `limit_ns`. With no name, that call has ended."""

    name: str
    limit_ns: Nanos
    interruptible: bool = False
    """Whether its node is ready for CallInterrupted."""
    worker: str = ""


class Episode(NamedTuple):
    """The world's report of an episode that has ended."""

    world_ns: Nanos
    """When it ended, since the run began."""
    steps: int
    decisions: int
    reward: float
    greedy: bool


class Notice(NamedTuple):
    """Something that the user should know."""

    text: str


class Failure(NamedTuple):
    """A handler raised, and its worker has stopped."""

    worker: str
    cause: str
    traceback: str
    restart: bool
    bad_input: bool = False


class Checkpoint(NamedTuple):
    """The learner's answer to `Orders.save`."""

    request: int
    details: Fields
    """Counters and the random state, as JSON values."""
    weights: Weights
    state: Arrays
    oldest_row: int
    first_row: int
    rows: Arrays
    """The replay buffer's rows written since `Orders.saved_rows`."""


class TraceBatch(NamedTuple):
    """The next piece of a worker's trace, packed."""

    worker: str
    contents: bytes


_NESTED_KINDS: dict[Kind, dict[str, Kind]] = {}


def nested_kinds(kind: Kind) -> dict[str, Kind]:
    """The fields that hold a named tuple of their own, such as a transition's choice, with its class."""
    if kind not in _NESTED_KINDS:
        _NESTED_KINDS[kind] = {
            name: option
            for name, declared in kind.__annotations__.items()
            for option in (declared, *get_args(declared))
            if isinstance(option, type) and issubclass(option, tuple)
        }
    return _NESTED_KINDS[kind]


def to_fields(message: Message | None) -> Fields | None:
    """The stored form of a message. None stays None."""
    if message is None:
        return None
    kind: Kind = type(message)
    fields = dict(zip(kind._fields, message, strict=True))
    for name in nested_kinds(kind):
        fields[name] = to_fields(fields[name])
    return fields


def from_fields(kind: type[MessageT], stored: Mapping[str, Any]) -> MessageT:
    """Undo `to_fields`. Missing fields take their defaults, and fields that the kind lacks are left out."""
    fields = {name: value for name, value in stored.items() if name in kind.__annotations__}
    for name, nested in nested_kinds(kind).items():
        fields[name] = from_optional_fields(nested, fields.get(name))
    return kind(**fields)


def from_optional_fields(kind: type[MessageT], stored: Mapping[str, Any] | None) -> MessageT | None:
    return None if stored is None else from_fields(kind, stored)
