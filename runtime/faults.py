"""Fault injection: the kinds of fault, and those that a worker inflicts on its own links."""

from typing import Any, Literal, NamedTuple

import numpy as np

from midstride.runtime.durations import NEVER, Nanos
from midstride.runtime.messages import Envelope, Topic
from midstride.runtime.node import Context, Transmit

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


def poisoned(value: Any) -> Any:
    """A copy with NaN in every float."""
    if isinstance(value, np.ndarray):
        return np.full_like(value, np.nan) if value.dtype.kind == "f" else value
    if isinstance(value, dict):
        return {key: poisoned(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))(map(poisoned, value))
    return np.nan if isinstance(value, float | np.floating) else value


class FaultInjector:
    """Stands between a worker and its driver while a fault lasts. Only a partition touches the supervisor's links."""

    def __init__(self, context: Context, transmit: Transmit) -> None:
        self.transmit = transmit
        self.cut_off = False
        self._context, self._faithfully = context, transmit
        self._begun: set[int] = set()
        self._active: dict[int, tuple[str, float]] = {}
        self._held: list[tuple[list[str], Topic, Envelope]] = []

    def begin(self, number: int, kind: FaultKind, duration_ns: Nanos, amount: float) -> None:
        if number in self._begun:
            return
        self._begun.add(number)
        end_ns = self._context.now() + duration_ns
        if kind == "spin":
            self._context.idle(lambda _: self._spin(end_ns))
            return
        self._active[number] = (kind, amount)
        self._context.at(end_ns, lambda _: self._end(number))
        self._rewire()

    def _spin(self, end_ns: Nanos) -> None:
        self._context.spend(max(0, end_ns - self._context.now()))
        while self._context.now() < end_ns:
            pass

    def _end(self, number: int) -> None:
        del self._active[number]
        self._rewire()
        held, self._held = self._held, []
        for workers, topic, envelope in held:  # as TCP does once a link heals
            self._unfaithfully(workers, topic, envelope)

    def _rewire(self) -> None:
        self.cut_off = any(kind == "partition" for kind, _ in self._active.values())
        self.transmit = self._unfaithfully if self._active else self._faithfully

    def _unfaithfully(self, workers: list[str], topic: Topic, envelope: Any) -> None:
        if self.cut_off:
            self._held.append((workers, topic, envelope))
            return
        rng, copies, delay_ns = self._context.rng, 1, 0
        for kind, amount in () if topic.supervisory else self._active.values():
            if kind == "delay":
                delay_ns += round(amount)
            elif kind == "duplicate":
                copies *= 1 + round(amount)
            elif rng.random() >= amount:
                continue
            elif kind == "loss":
                copies = 0
            elif kind == "nan":
                envelope = (*envelope[:-1], poisoned(envelope[-1]))
            elif kind == "garbage":
                oversized = topic.limit_bytes <= 2**20 and rng.random() < 0.1
                self._faithfully(workers, topic, bytes(topic.limit_bytes + 1) if oversized else rng.bytes(40))
                copies = 0

        def release(_: object) -> None:
            for _ in range(copies):
                self._faithfully(workers, topic, envelope)

        if delay_ns >= NEVER:
            return
        if delay_ns:
            self._context.at(self._context.now() + delay_ns, release)
        else:
            release(None)
