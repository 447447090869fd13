"""What a node is, what it is given, and the plan that places nodes on workers and joins them by topics."""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from numpy.random import Generator, default_rng

from midstride.runtime.durations import MILLISECOND, Nanos
from midstride.runtime.messages import Fields, Message, MessageT
from midstride.runtime.slow_calls import Announce, unannounced
from midstride.runtime.storage.checkpoints import Saved
from midstride.runtime.topics import QUEUE_LENGTH, TOPICS, Envelope, Topic, instance, topic_named

Handler = Callable[[Any], None]
"""It gets a message, or for a timer the time that was asked for."""
Transmit = Callable[[list[str], Topic, Envelope | bytes], None]
"""A loop's way to send an envelope, or a raw frame, to workers. It never waits."""
DRIVER = "driver"
"""The worker in the process that started the run. It holds the supervisor."""


class UnsavedState:
    """Lets a replay get past state that a keyframe lacks. This one is for a run that is not recorded."""

    def result(self, computed: MessageT) -> MessageT:
        """Pass each result that depends on that state through this. A replay gives back the run's own."""
        return computed

    def was_reset(self, rng: Generator) -> None:
        """From here on nothing depends on it. A replay puts `rng` where it was in the run."""


@dataclass(frozen=True, slots=True)
class Context:
    """All that a node may touch. It is the same on both clocks."""

    now: Callable[[], Nanos]
    rng: Generator
    incarnation: int
    send: Callable[[Message], None]
    """When the handler ends, the message leaves on the node's output that carries its kind."""
    send_on: Callable[[str, Message], None]
    """The same, naming the topic, for a node with several outputs of one kind."""
    at: Callable[[Nanos, Handler], None]
    """Call the handler with the given time, once it has come."""
    soon: Callable[[Handler], None]
    """Call the handler after this one's messages have left and been handled within the worker."""
    idle: Callable[[Handler], None]
    """Call the handler after waiting input and timers."""
    spend: Callable[[Nanos], None]
    """Declare work done. It passes time on the virtual clock only."""
    beat: Callable[[], None]
    """Report to the supervisor now, without waiting for the next beat."""
    counts: dict[str, float]
    """Add to these by name. They start at 0, and the supervisor keeps the totals."""
    timings_ns: dict[str, list[Nanos]]
    """Append to these by name. The supervisor keeps their distributions."""
    unsaved: UnsavedState = field(default_factory=UnsavedState)
    slow_call: Announce = unannounced
    """Make a call that may rightly outlast the worker's patience inside `with slow_call(...)`."""


class Node(Protocol):
    """A set of handlers. It owns no loop, socket, thread or clock."""

    @property
    def handlers(self) -> Mapping[type, Handler]:
        """By kind of message. Each gets that kind from all of the node's input topics."""
        ...

    def gauges(self) -> Fields:
        """Present values, read at each beat. The run starts once no node's "ready" is False."""
        ...

    def close(self) -> None:
        """Called last, also after an exception, whenever the process is still able."""
        ...


class StateTooLarge(Exception):
    """A node's state does not fit in a keyframe."""


class ReplayableNode(Node, Protocol):
    """A node whose outputs follow from its inputs, its `rng` and the times that it is told.

    A keyframe holds what `save` gives, the state of `rng`, and the node's pending timers by their names. To start
    from one, a replay makes the node anew, calls `restore`, and sets those timers again.
    """

    state_version: int
    """Raise it when `restore` can no longer take what an earlier `save` gave."""

    @property
    def callbacks(self) -> Mapping[str, Handler]:
        """By name, every handler that it gives to `at`, `soon` or `idle`."""
        ...

    def save(self, limit_bytes: int) -> Fields:
        """It may share arrays with the node. Raises StateTooLarge rather than copy far more than the limit."""
        ...

    def restore(self, saved: Fields) -> None: ...


@dataclass(frozen=True)
class Handover:
    """What a new incarnation is told of the run so far."""

    counts: Mapping[str, float] = field(default_factory=dict)
    saved: Saved | None = None


@dataclass(frozen=True)
class NodeSpec:
    """A node before it is made."""

    worker: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    """Names of topics. Any node may also send reports."""
    make: Callable[[Context, Handover], Node]
    patience_ns: Nanos
    """How long its worker may be silent before it is replaced."""
    restores: bool = False
    """Whether it makes checkpoints, and starts from the last one."""
    replayable: bool = False
    """Whether it is a ReplayableNode. One that meets a device or a person is not: a replay uses what it sent."""


@dataclass(frozen=True)
class Tracing:
    """How the workers record their traces."""

    period_ns: Nanos
    batch_bytes: int | None
    """A worker sends a batch about as often as one reaches this size. None: with each beat."""
    keyframe_bytes: int
    """The largest that is made."""
    calls_until_ns: Nanos
    """On the workers' clock. Later batches hold only observations and commands."""


def _nothing() -> None:
    pass


@dataclass(frozen=True)
class Plan:
    """A run's nodes by name, and the routes between them."""

    nodes: Mapping[str, NodeSpec]
    seed: tuple[int, ...]
    beat_ns: Nanos = 250 * MILLISECOND
    warm_up: Callable[[], object] = _nothing
    """Loads what any node would, and touches no device. A spare process calls it, to stand in quickly."""
    queue_length: int = QUEUE_LENGTH
    """The most transitions that wait in any one place."""
    tracing: Tracing | None = None
    """None if the run is not recorded."""

    def rng(self, node: str, incarnation: int) -> Generator:
        return default_rng([*self.seed, zlib.crc32(node.encode()), incarnation])

    @property
    def workers(self) -> list[str]:
        """All but the driver's."""
        return list(dict.fromkeys(node.worker for node in self.nodes.values() if node.worker != DRIVER))

    def on(self, worker: str) -> dict[str, NodeSpec]:
        return {name: node for name, node in self.nodes.items() if node.worker == worker}

    def senders(self, topic: str) -> list[str]:
        """The nodes that send it."""
        return [name for name, node in self.nodes.items() if topic in node.outputs]

    def receivers(self, topic: str) -> list[str]:
        """The workers that take it."""
        if topic == "orders":
            return self.workers
        if topic_named(topic).supervisory:
            return [DRIVER]
        return list(dict.fromkeys(node.worker for node in self.nodes.values() if topic in node.inputs))

    def sent_by(self, node: str, topic: str) -> Topic:
        """The topic as this node sends it. With several senders each has an instance, so none replaces another's."""
        if topic_named(topic).newest_wins and len(self.senders(topic)) > 1:
            return topic_named(instance(topic, node))
        return topic_named(topic)

    def arriving(self, topic: str) -> list[Topic]:
        """The topic as each of its senders sends it."""
        as_sent = dict.fromkeys(self.sent_by(node, topic) for node in self.senders(topic))
        return list(as_sent) or [topic_named(topic)]

    def inlets(self, worker: str) -> list[Topic]:
        """What this worker takes."""
        names = dict.fromkeys([*TOPICS, *(name for node in self.on(worker).values() for name in node.inputs)])
        return [topic for name in names if worker in self.receivers(name) for topic in self.arriving(name)]

    def outlets(self, worker: str) -> list[tuple[str, Topic]]:
        """What this worker sends to others, with each receiver."""
        outlets = [(DRIVER, TOPICS["reports"]), (DRIVER, TOPICS["checkpoints"])]
        for name, node in self.on(worker).items():
            for topic in node.outputs:
                outlets += [(receiver, self.sent_by(name, topic)) for receiver in self.receivers(topic)]
        return [(receiver, topic) for receiver, topic in dict.fromkeys(outlets) if receiver != worker]
