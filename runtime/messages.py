"""Every message that nodes exchange, and the one table of the topics that carry them.

A message, and all that it holds, is never changed once sent: within a process it travels by reference.
"""

from typing import Any, NamedTuple

from midstride.runtime.arrays import Action, Array, Arrays, Weights
from midstride.runtime.durations import Nanos
from midstride.runtime.experience import Transition

GOES_ON, TERMINATED, TRUNCATED = range(3)
build: Any = tuple.__new__
"""`build(Kind, fields)` is `Kind(*fields)` without a call into Python, for the control path."""


class Observation(NamedTuple):
    """Complete in itself, so that any number of its predecessors may be lost. Times are on the world's clock."""

    episode: int
    """Unique within a run, also across restarts of the world."""
    tick_ns: Nanos
    read_ns: Nanos
    """Before `tick_ns` when an old reading is reused."""
    reward_total: float
    """Since the episode began. After a huge reward it restarts, with a gap: see `rewards.restarted`."""
    ending: int
    gaps: int
    """Goes up whenever the device was not following the agent, or a reading was spoilt."""
    greedy: bool
    applied: Action
    value: Any


class State(NamedTuple):
    """An observation after perception."""

    episode: int
    tick_ns: Nanos
    read_ns: Nanos
    reward_total: float
    ending: int
    gaps: int
    greedy: bool
    value: Array


class Activation(NamedTuple):
    """A stage's output. The times are those of the newest reading behind it."""

    episode: int
    tick_ns: Nanos
    read_ns: Nanos
    seen: Array
    """The states that the layers so far have read, joined, the first layer's first."""
    value: Array


class Command(NamedTuple):
    """Echoes the times of the reading behind it. With no action, it answers an ending and names the next episode."""

    episode: int
    tick_ns: Nanos
    read_ns: Nanos
    action: Action | None
    decided: bool
    """False when it only renews a hold."""


class Publication(NamedTuple):
    """Weights, whole or as the changed rows of each version after `base`."""

    lineage: int
    """The learner's incarnation. Patches fit only weights of the same lineage."""
    version: int
    base: int | None
    weights: Weights
    patches: list[Any]
    """[version, rows, values by table], oldest first."""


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
    """The replay rows before this one are already kept."""
    faults: list[Any]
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
    gauges: dict[str, Any]
    printed: str


class Episode(NamedTuple):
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
    trace: str
    restart: bool


class Checkpoint(NamedTuple):
    request: int
    details: dict[str, Any]
    """Counters and the random state, as JSON values."""
    weights: Weights
    state: Arrays
    oldest_row: int
    first_row: int
    rows: Arrays
    """The replay rows written since `Orders.saved_rows`."""


class Tape(NamedTuple):
    """A worker's next piece of the recording, packed."""

    worker: str
    contents: bytes


class Topic(NamedTuple):
    name: str
    newest_wins: bool
    """Otherwise it is a bounded queue."""
    limit_bytes: int
    supervisory: bool = False


def _numbered(kind: Any, number: int) -> Any:
    """Messages are routed, and replace each other, by type. So each stage's have a type of their own."""
    name = f"{kind.__name__}{number}"
    globals()[name] = type(name, (kind,), {"__slots__": (), "__annotations__": kind.__annotations__})
    return globals()[name]  # a name in this module lets a plan that holds the type reach another process


MOST_STAGES = 17
ACTIVATIONS: dict[int, type[Activation]] = {n: _numbered(Activation, n) for n in range(1, MOST_STAGES + 1)}
"""By the stage that sends them."""
SHARES: dict[int, type[Publication]] = {n: _numbered(Publication, n) for n in range(MOST_STAGES + 1)}
"""By the stage that the weights are for. 0 is a pipeline's actor."""

MEGABYTE = 2**20
FRAME_LIMIT_BYTES = 512 * MEGABYTE
QUEUE_LENGTH = 4096

_REPORTS = Topic("reports", False, 16 * MEGABYTE, supervisory=True)
TOPICS: dict[type, Topic] = {  # in order of urgency
    Command: Topic("commands", True, MEGABYTE),
    State: Topic("states", True, 16 * MEGABYTE),
    Observation: Topic("observations", True, 64 * MEGABYTE),
    Orders: Topic("orders", True, MEGABYTE, supervisory=True),
    Publication: Topic("weights", True, 256 * MEGABYTE),
    WeightsWanted: Topic("wanted", True, 1024),
    Transition: Topic("transitions", False, 64 * MEGABYTE),
    Beat: _REPORTS,
    Episode: _REPORTS,
    Notice: _REPORTS,
    Failure: _REPORTS,
    **dict.fromkeys((Checkpoint, Tape), Topic("checkpoints", False, FRAME_LIMIT_BYTES, supervisory=True)),
    **{kind: Topic(f"layer-{n}", True, 64 * MEGABYTE) for n, kind in ACTIVATIONS.items()},
    **{kind: Topic(f"share-{n}", True, 256 * MEGABYTE) for n, kind in SHARES.items()},
}

Envelope = tuple[str, int, int, Nanos, Any]
"""The sending worker, its incarnation, a rising sequence number, the time on its clock, and the message."""
