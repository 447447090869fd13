"""A whole run in a bounded space, for its report: series over world time, distributions, and a few cycles.

It is kept as the run goes, so it outlives the trimming of the recording, and a report costs the same at any length.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from midstride.runtime.arrays import Array
from midstride.runtime.durations import SECOND, Nanos
from midstride.runtime.errors import BadInput, check_format
from midstride.runtime.json_types import Parsed
from midstride.runtime.storage.files import Damaged
from midstride.runtime.storage.metrics import Histogram
from midstride.runtime.storage.run_folder import OVERVIEW

FORMAT = 1
BUCKETS = 512
_MOST_SERIES = 200


class Overview:
    """Buckets double in width whenever the run outgrows them."""

    def __init__(self, saved: Parsed | None = None) -> None:
        saved = saved or {}
        self.width_ns: Nanos = int(saved.get("width_ns", SECOND // 4))
        self.series: dict[str, Array] = {}
        """For each bucket, by name: the sum of the values, their number, and the largest."""
        for name, rows in saved.get("series", {}).items():
            self._series(name)[:, : len(rows[0])] = rows
        self.timings: dict[str, Histogram] = defaultdict(Histogram)
        self.timings.update({name: Histogram(bins) for name, bins in saved.get("timings", {}).items()})
        self.holds = Counter({int(periods): int(count) for periods, count in saved.get("holds", {}).items()})
        self.busy_ns: Counter[str] = Counter(saved.get("busy_ns"))
        """By node, the time in all its recorded calls."""
        self.timeline: Parsed = dict(saved.get("timeline", {}))

    @classmethod
    def read(cls, folder: Path) -> "Overview":
        """Raises FileNotFoundError, Damaged, or BadInput for a newer format."""
        try:
            saved = json.loads((folder / OVERVIEW).read_bytes())
            check_format(folder, saved["format"], FORMAT)
            return cls(saved)
        except BadInput:
            raise
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise Damaged(f"{OVERVIEW} is damaged") from error

    def add(self, world_ns: Nanos, values: Mapping[str, float]) -> None:
        while world_ns >= self.width_ns * BUCKETS:
            self._merge_neighbours()
        bucket = world_ns // self.width_ns
        for name, value in values.items():
            if name in self.series or len(self.series) < _MOST_SERIES:
                rows = self._series(name)
                total, count, largest = rows[:, bucket].tolist()
                rows[:, bucket] = total + value, count + 1, max(largest, value) if count else value

    def save(self) -> dict[str, object]:
        used = max((np.flatnonzero(rows[1])[-1] + 1 for rows in self.series.values()), default=0)
        return {
            "format": FORMAT,
            "width_ns": self.width_ns,
            "series": {name: rows[:, :used].tolist() for name, rows in self.series.items()},
            "timings": {name: histogram.save() for name, histogram in self.timings.items()},
            "holds": self.holds,
            "busy_ns": self.busy_ns,
            "timeline": self.timeline,
        }

    def _merge_neighbours(self) -> None:
        self.width_ns *= 2
        for rows in self.series.values():
            left, right = rows[:, ::2], rows[:, 1::2]
            merged = left + right
            both_used = (left[1] > 0) & (right[1] > 0)
            merged[2, both_used] = np.maximum(left[2], right[2])[both_used]
            rows[:, : BUCKETS // 2] = merged
            rows[:, BUCKETS // 2 :] = 0

    def _series(self, name: str) -> Array:
        if name not in self.series:
            self.series[name] = np.zeros((3, BUCKETS))
        return self.series[name]
