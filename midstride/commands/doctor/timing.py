"""Times a call that is made once a period, as the world would make it."""

import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from midstride.runtime.durations import SECOND, Nanos


class TimedCall(NamedTuple):
    late_ns: Nanos
    """How long after its tick the call began."""
    duration_ns: Nanos


def paced(call: Callable[[], object], period_ns: Nanos, ticks: int) -> Iterator[TimedCall]:
    """A call that overruns skips ticks."""
    due = time.monotonic_ns()
    for _ in range(ticks):
        now = time.monotonic_ns()
        due += period_ns * max((now - due) // period_ns + 1, 1)
        time.sleep((due - now) / SECOND)
        began = time.monotonic_ns()
        call()
        yield TimedCall(began - due, time.monotonic_ns() - began)


def percentiles_us(durations_ns: list[Nanos]) -> dict[str, float]:
    """The median and the 99th percentile, as "p50" and "p99"."""
    return {f"p{rank}": round(float(np.percentile(durations_ns, rank)) / 1e3, 1) for rank in (50, 99)}
