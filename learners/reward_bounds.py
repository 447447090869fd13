"""An outlier bound for rewards, learned from the rewards so far. A reward of a size beyond it is called wild."""

from math import inf
from statistics import median_low

import numpy as np

from midstride.actors.perception.reading_bounds import ENOUGH
from midstride.runtime.arrays import Array

_NEVER_WILD = 100.0
"""Tasks often pay a goal up to this much beside costs that are all but zero."""
_TIMES_USUAL = 1e4
_TIMES_LARGEST = 30.0
_MOST_PULL = 100.0
"""In the mean size, a reward counts as at most this many usual ones, so that a rare prize does not become usual."""
_OPENING = 32
"""Until this many rewards other than zero have come, the first of them may turn out to be wild."""


def _limit(usual: float, largest: float) -> float:
    return max(_NEVER_WILD, _TIMES_USUAL * usual, _TIMES_LARGEST * largest) if largest else inf


class RewardBounds:
    """Keeps `limit`, from the usual and the largest size of the rewards so far.

    Zeros say nothing about the size of rewards. After nothing but zeros, `limit` is infinite.
    """

    def __init__(self) -> None:
        self.limit = inf
        self._count = 0
        self._usual = 0.0
        self._largest = 0.0
        self._opening: list[float] = []

    def add(self, size: float) -> list[float]:
        """Take a reward of this size, above 0, as real. Returns the earlier sizes that it shows to be wild."""
        wild: list[float] = []
        if self._count < _OPENING:
            wild = self._add_to_opening(size)
        else:
            self._count += 1
            self._usual += (min(size, _MOST_PULL * self._usual) - self._usual) / self._count
            self._largest = max(self._largest, size)
        self.limit = _limit(self._usual, self._largest)
        return wild

    def _add_to_opening(self, size: float) -> list[float]:
        """Keep the first sizes in order, and drop the largest few if they lie beyond the limit that the rest give."""
        sizes = sorted([*self._opening, size])
        kept = max(len(sizes) - ENOUGH + 1, sizes.index(size) + 1)
        while kept < len(sizes) and sizes[kept] <= _limit(median_low(sizes[:kept]), sizes[kept - 1]):
            kept += 1
        self._opening = sizes[:kept]
        self._count = kept
        self._usual = median_low(self._opening)
        self._largest = self._opening[-1]
        return sizes[kept:]

    def confirm(self, size: float) -> None:
        """Take a size that is beyond the limit as real for good."""
        self.restore(np.array([max(self._count, _OPENING), self._usual, size]))

    def assume(self, usual: float, largest: float) -> None:
        """Take these sizes as real, where the rewards behind them are not known one by one."""
        if largest:
            self.restore(np.array([_OPENING, usual, largest]))

    def save(self) -> Array:
        return np.array([self._count, self._usual, self._largest, *self._opening])

    def restore(self, saved: Array) -> None:
        count, self._usual, self._largest, *self._opening = saved.tolist()
        self._count = int(count)
        self.limit = _limit(self._usual, self._largest)
