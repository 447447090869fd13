"""What a node is, what it is given, and the plan that places nodes on workers."""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from numpy.random import Generator, default_rng

from midstride.runtime.durations import MILLISECOND, Nanos
from midstride.runtime.messages import (
    QUEUE_LENGTH,
    Beat,
    Checkpoint,
    Envelope,
    Episode,
    Failure,
    Notice,
    Orders,
    Tape,
    Topic,
)
from midstride.runtime.storage.checkpoints import Saved

Handler = Callable[[Any], None]
Transmit = Callable[[list[str], Topic, Envelope | bytes], None]
"""A driver's way to send an envelope, or a raw frame, to workers. It never waits."""
DRIVER = "driver"
"""The worker that runs the supervisor."""
REPORTS = (Beat, Episode, Notice, Failure, Checkpoint)


@dataclass(frozen=True, slots=True)
class Context:
    """All that a node may touch. It is the same on both clocks."""

    now: Callable[[], Nanos]
    rng: Generator
    incarnation: int
    send: Callable[[Any], None]
    """The message leaves, for every node that takes its type, when the handler ends."""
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


class Node(Protocol):
    """A set of handlers. It owns no loop, socket, thread or clock."""

    @property
    def handlers(self) -> Mapping[type, Handler]:
        """By the type of message."""
        ...

    def gauges(self) -> dict[str, Any]:
        """Present values, read at each beat. The run starts once no node's "ready" is False."""
        ...

    def close(self) -> None:
        """Called last, also after an exception, whenever the process is still able."""
        ...


@dataclass(frozen=True)
class Handover:
    """What a new incarnation is told of the run so far."""

    counts: Mapping[str, float] = field(default_factory=dict)
    saved: Saved | None = None


@dataclass(frozen=True)
class NodeSpec:
    """A node before it is made."""

    worker: str
    inputs: tuple[type, ...]
    outputs: tuple[type, ...]
    make: Callable[[Context, Handover], Node]
    patience_ns: Nanos
    """How long its worker may be silent before it is replaced."""
    restores: bool = False
    """Whether it makes checkpoints, and starts from the last one."""


@dataclass(frozen=True)
class Tracing:
    """How the workers record."""

    period_ns: Nanos
    batch_bytes: int | None
    """A worker sends its tape about as often as it reaches this size. None: with each beat."""
    keyframe_bytes: int
    """The largest that is made."""
    calls_until_ns: Nanos
    """On the workers' clock. Later tapes hold only observations and commands."""


@dataclass(frozen=True)
class Plan:
    nodes: Mapping[str, NodeSpec]
    seed: tuple[int, ...]
    beat_ns: Nanos = 250 * MILLISECOND
    warm_up: Callable[[], object] = bool
    """Loads what any node would, and touches no device. A spare process calls it, to stand in quickly."""
    queue_length: int = QUEUE_LENGTH
    """The most transitions that wait in any one place."""
    tracing: Tracing | None = None

    def rng(self, node: str, incarnation: int) -> Generator:
        return default_rng([*self.seed, zlib.crc32(node.encode()), incarnation])

    @property
    def workers(self) -> list[str]:
        return list(dict.fromkeys(node.worker for node in self.nodes.values() if node.worker != DRIVER))

    def on(self, worker: str) -> dict[str, NodeSpec]:
        return {name: node for name, node in self.nodes.items() if node.worker == worker}

    def outputs(self, worker: str) -> list[type]:
        """The types of message that this worker sends."""
        return [
            Beat,
            *[Tape] * bool(self.tracing),
            *(kind for node in self.on(worker).values() for kind in node.outputs),
        ]

    def receivers(self, kind: type) -> list[str]:
        """The workers that take this type of message."""
        if kind is Orders:
            return self.workers
        if kind in REPORTS or kind is Tape:
            return [DRIVER]
        return list(dict.fromkeys(node.worker for node in self.nodes.values() if kind in node.inputs))
