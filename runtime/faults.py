"""Fault injection: the kinds of fault, and how a worker applies them to the messages that it sends."""

from typing import Literal, NamedTuple

import numpy as np

from midstride.runtime.durations import NEVER, Nanos
from midstride.runtime.messages import build
from midstride.runtime.node import Context, Transmit
from midstride.runtime.routing import Inbox
from midstride.runtime.topics import MEGABYTE, Envelope, Topic

FaultKind = Literal[
    "kill", "freeze", "spin", "delay", "loss", "duplicate", "partition", "nan", "garbage", "disk-full", "disk-stall"
]


class Fault(NamedTuple):
    kind: FaultKind
    worker: str
    at_ns: Nanos
    """After the world starts."""
    duration_ns: Nanos
    amount: float
    """delay: nanoseconds. duplicate: copies. loss, nan, garbage: the share of messages."""


def poisoned(value: object) -> object:
    """A copy with NaN in every float."""
    if isinstance(value, np.ndarray):
        return np.full_like(value, np.nan) if value.dtype.kind == "f" else value
    if isinstance(value, dict):
        return {key: poisoned(item) for key, item in value.items()}
    if isinstance(value, list):
        return [poisoned(item) for item in value]
    if isinstance(value, tuple):
        return build(type(value), [poisoned(item) for item in value])
    return np.nan if isinstance(value, float | np.floating) else value


class FaultInjector:
    """Stands between a worker and its links while a fault lasts. Only a partition touches the supervisor's links."""

    def __init__(self, context: Context, transmit: Transmit, inbox: Inbox) -> None:
        self.transmit = transmit
        """What the worker calls. With no fault it is the real one, so it costs nothing."""
        self._inbox = inbox
        self._context = context
        self._real_transmit = transmit
        self._begun: set[int] = set()
        self._active: dict[int, tuple[str, float]] = {}
        self._held: list[tuple[list[str], Topic, Envelope]] = []

    def begin(self, number: int, kind: str, duration_ns: Nanos, amount: float) -> None:
        """Orders repeat, so each `number` begins only once."""
        if number in self._begun:
            return
        self._begun.add(number)
        end_ns = self._context.now() + duration_ns
        if kind == "spin":
            self._context.idle(lambda _: self._spin(end_ns))
            return
        self._active[number] = (kind, amount)
        self._context.at(end_ns, lambda _: self._end(number))
        self._choose_transmit()

    def _spin(self, end_ns: Nanos) -> None:
        self._context.spend(max(0, end_ns - self._context.now()))
        while self._context.now() < end_ns:
            pass

    def _end(self, number: int) -> None:
        del self._active[number]
        self._choose_transmit()
        held = self._held
        self._held = []
        for workers, topic, envelope in held:  # as TCP does once a link heals
            self._transmit_with_faults(workers, topic, envelope)

    def _choose_transmit(self) -> None:
        self._inbox.partitioned = any(kind == "partition" for kind, _ in self._active.values())
        self.transmit = self._transmit_with_faults if self._active else self._real_transmit

    def _transmit_with_faults(self, workers: list[str], topic: Topic, envelope: Envelope | bytes) -> None:
        assert not isinstance(envelope, bytes)
        if self._inbox.partitioned:
            self._held.append((workers, topic, envelope))
        elif topic.supervisory:
            self._real_transmit(workers, topic, envelope)
        else:
            self._apply_faults(workers, topic, envelope)

    def _apply_faults(self, workers: list[str], topic: Topic, envelope: Envelope) -> None:
        copies = 1
        delay_ns = 0
        for kind, amount in self._active.values():
            if kind == "delay":
                delay_ns += round(amount)
            elif kind == "duplicate":
                copies *= 1 + round(amount)
            elif self._context.rng.random() >= amount:
                continue
            elif kind == "loss":
                copies = 0
            elif kind == "nan":
                envelope = (*envelope[:-1], poisoned(envelope[-1]))  # type: ignore[assignment]
            elif kind == "garbage":
                self._real_transmit(workers, topic, self._garbage(topic))
                copies = 0

        def release(_: object) -> None:
            for _ in range(copies):
                self._real_transmit(workers, topic, envelope)

        if not delay_ns:
            release(None)
        elif delay_ns < NEVER:
            self._context.at(self._context.now() + delay_ns, release)

    def _garbage(self, topic: Topic) -> bytes:
        """Random bytes, or now and then a frame over the topic's limit."""
        rng = self._context.rng
        if topic.limit_bytes <= MEGABYTE and rng.random() < 0.1:
            return bytes(topic.limit_bytes + 1)
        return rng.bytes(40)
