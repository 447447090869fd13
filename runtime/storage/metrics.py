"""All that the workers have reported, added up: counts, gauges, episodes, and distributions of durations."""

import struct
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple, overload

import numpy as np

from midstride.runtime.arrays import Array
from midstride.runtime.durations import MICROSECOND, SECOND, Nanos
from midstride.runtime.json_types import Parsed
from midstride.runtime.messages import Beat, Episode

_BINS_PER_E = 200  # half a percent wide
_BINS = 44 * _BINS_PER_E  # e**44 exceeds every 64-bit count of nanoseconds


class Histogram:
    """A distribution of durations, in bins of equal width on a log scale."""

    def __init__(self, saved: Parsed | None = None) -> None:
        self._counts = np.zeros(_BINS, np.int64)
        self._max_ns = 0
        if saved:
            self._counts[saved["bins"]] = saved["counts"]
            self._max_ns = saved["max_ns"]

    def add(self, durations_ns: Sequence[Nanos]) -> None:
        np.add.at(self._counts, (np.log(np.maximum(durations_ns, 1)) * _BINS_PER_E).astype(np.intp), 1)
        self._max_ns = max(self._max_ns, *durations_ns)

    def quantiles_us(self) -> dict[str, float | None]:
        """Quantiles by name. Each is the upper edge of its bin, so never too low. None while there are no samples."""
        running = np.cumsum(self._counts)
        quantiles: dict[str, float | None] = {}
        for name, share in (("p50", 0.5), ("p99", 0.99), ("p999", 0.999), ("max", 1.0)):
            edge_ns = float(np.exp((np.searchsorted(running, share * running[-1]) + 1) / _BINS_PER_E))
            quantiles[name] = round(min(edge_ns, self._max_ns) / MICROSECOND, 1) if running[-1] else None
        return quantiles

    def bins(self) -> tuple[Array, Array]:
        """The upper edge in nanoseconds, and the count, of each bin that has samples."""
        used = np.flatnonzero(self._counts)
        return np.exp((used + 1) / _BINS_PER_E), self._counts[used]

    def save(self) -> Parsed:
        bins = np.flatnonzero(self._counts)
        return {"bins": bins.tolist(), "counts": self._counts[bins].tolist(), "max_ns": self._max_ns}


_PACKED = struct.Struct("<qdqqd")


class EpisodeRow(NamedTuple):
    """A row of `episodes.csv`, where `reward` is headed `return`."""

    episode: int
    """From 1. For an evaluation between episodes, that of the episode before it."""
    world_seconds: float
    """When it ended."""
    steps: int
    decisions: int
    reward: float


class Interval(NamedTuple):
    """What the world did in some span of its time."""

    seconds: float = 0.0
    steps: int = 0
    reward: float = 0.0


class Episodes(Sequence[EpisodeRow]):
    """A list of rows, packed into 40 bytes each. A run may have millions, which would slow the garbage collector."""

    def __init__(self, rows: Iterable[EpisodeRow] = ()) -> None:
        self._packed = bytearray()
        for row in rows:
            self.append(row)

    def append(self, row: EpisodeRow) -> None:
        self._packed += _PACKED.pack(*row)

    def __len__(self) -> int:
        return len(self._packed) // _PACKED.size

    @overload
    def __getitem__(self, index: int) -> EpisodeRow: ...
    @overload
    def __getitem__(self, index: slice) -> list[EpisodeRow]: ...
    def __getitem__(self, index: int | slice) -> EpisodeRow | list[EpisodeRow]:
        if isinstance(index, slice):
            return [self[number] for number in range(len(self))[index]]
        start = range(len(self))[index] * _PACKED.size
        return EpisodeRow(*_PACKED.unpack(self._packed[start : start + _PACKED.size]))


class Metrics:
    """A run's totals. The supervisor writes them. Other threads read them while holding `lock`."""

    def __init__(self, saved: Parsed | None = None) -> None:
        saved = saved or {}
        self.lock = threading.RLock()
        self.counts: Counter[str] = Counter(saved.get("counts"))
        self.gauges: dict[str, Parsed] = defaultdict(dict)
        """The latest values that each node has reported, by the node's name."""
        self.timings: dict[str, Histogram] = defaultdict(Histogram)
        self.timings.update({name: Histogram(bins) for name, bins in saved.get("timings", {}).items()})
        self.notices: deque[str] = deque(maxlen=20)
        self.printed: deque[str] = deque(maxlen=256)
        """What the user's code has printed in workers, until it is shown."""
        self._interval = Interval()

    @property
    def world_seconds(self) -> float:
        return self.counts["world_ns"] / SECOND

    def add(self, beat: Beat) -> None:
        with self.lock:
            self.counts.update(beat.counts)
            self.gauges.update(beat.gauges)
            counts = beat.counts
            if "world_ns" in counts:
                seconds, steps, reward = self._interval
                self._interval = Interval(
                    seconds + counts["world_ns"] / SECOND,
                    steps + int(counts.get("steps", 0)),
                    reward + counts.get("reward", 0.0),
                )
            for name, durations_ns in beat.timings_ns.items():
                self.timings[name].add(durations_ns)

    def take_interval(self) -> Interval:
        """What the world has done since the last call.

        A difference of totals would not do: one huge reward takes away all their precision.
        """
        with self.lock:
            interval = self._interval
            self._interval = Interval()
        return interval

    def add_episode(self, episode: Episode) -> EpisodeRow:
        with self.lock:
            if not episode.greedy:
                self.counts["episodes"] += 1
            number = self.counts["episodes"]
        return EpisodeRow(number, round(episode.world_ns / SECOND, 6), episode.steps, episode.decisions, episode.reward)

    def count(self, name: str) -> None:
        with self.lock:
            self.counts[name] += 1

    def save(self) -> Parsed:
        with self.lock:
            timings = {name: histogram.save() for name, histogram in self.timings.items()}
            return {"counts": dict(self.counts), "timings": timings}
