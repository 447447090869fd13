"""A sample of the readings and actions as JSON, for Foxglove to plot. The traces hold them all, and exactly."""

import re
from bisect import bisect_left
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from midstride.runtime.durations import MILLISECOND, Nanos
from midstride.runtime.messages import INCARNATION_BITS, Fields
from midstride.runtime.readings import named_arrays
from midstride.runtime.recording.trace_format import BatchContents, sent_columns

READINGS = "/readings"
ACTIONS = "/actions"
_SHORTEST_INTERVAL_NS = 20 * MILLISECOND
_DENSE_VIRTUAL_SAMPLES = 500
_SPARSE_VIRTUAL_PERIODS = 100
"""After its first samples, a virtual run keeps one step in this many. To write a sample costs as much as a step."""
_LARGEST_ARRAY = 64
_MOST_NUMBERS = 256
_MOST_WAITING = 2000


class _Sample(NamedTuple):
    incarnation: int
    tick_ns: Nanos
    reading: Fields
    action: Fields


class PlotChannels:
    """Give it each batch and each of the world's clocks, then `take` the messages whose world time is known."""

    def __init__(self, period_ns: Nanos, virtual: bool) -> None:
        self._period_ns = period_ns
        self._virtual = virtual
        self._samples = 0
        self._next_tick_ns: dict[int, Nanos] = {}
        self._origins_ns: dict[int, Nanos] = {}
        """Both are by the world's incarnation, which has a clock of its own."""
        self._waiting: deque[_Sample] = deque(maxlen=_MOST_WAITING)

    def add_clock(self, incarnation: int, origin_ns: Nanos) -> None:
        self._origins_ns[incarnation] = origin_ns

    def add(self, batch: BatchContents) -> None:
        for columns in sent_columns(batch, "observations").values():
            incarnation = columns["episode"][0] >> INCARNATION_BITS
            ticks_ns = columns["tick_ns"]
            row = bisect_left(ticks_ns, self._next_tick_ns.get(incarnation, ticks_ns[0]))
            while row < len(ticks_ns):
                reading = _small_arrays(columns["value"][row])
                action = _small_arrays({"applied": columns["applied"][row]})
                self._waiting.append(_Sample(incarnation, ticks_ns[row], reading, action))
                self._samples += 1
                self._next_tick_ns[incarnation] = ticks_ns[row] + self._interval_ns()
                row = bisect_left(ticks_ns, self._next_tick_ns[incarnation], row + 1)

    def take(self) -> Iterator[tuple[str, Nanos, Fields]]:
        """Each message's topic, world time and fields."""
        newest = max(self._origins_ns, default=-1)
        while self._waiting and self._waiting[0].incarnation <= newest:
            sample = self._waiting.popleft()
            if sample.incarnation not in self._origins_ns:  # it died before its first beat
                continue
            world_ns = max(sample.tick_ns - self._origins_ns[sample.incarnation], 0)
            for topic, fields in ((READINGS, sample.reading), (ACTIONS, sample.action)):
                if fields:
                    yield topic, world_ns, fields

    def _interval_ns(self) -> Nanos:
        if self._virtual and self._samples >= _DENSE_VIRTUAL_SAMPLES:
            return max(_SPARSE_VIRTUAL_PERIODS * self._period_ns, _SHORTEST_INTERVAL_NS)
        return _SHORTEST_INTERVAL_NS


def _small_arrays(value: object) -> Fields:
    """Each small array as a flat list, by a name that Foxglove's message paths can hold."""
    fields: Fields = {}
    room = _MOST_NUMBERS
    for name, array in named_arrays(value).items():
        if array.dtype.kind in "biuf" and 0 < array.size <= min(_LARGEST_ARRAY, room):
            room -= array.size
            numbers = [float(f"{number:.7g}") for number in array.ravel().tolist()]
            fields[re.sub(r"\W", "_", name, flags=re.ASCII)] = numbers if array.ndim else numbers[0]
    return fields
