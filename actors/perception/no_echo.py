"""Infinity in a reading, as from a range sensor with no echo, becomes a number beyond the sensor's real readings."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from midstride.runtime.arrays import Array
from midstride.runtime.messages import Fields

Range = tuple[ArrayLike | None, ArrayLike | None]
"""Each sensor's declared low and high bound, if there are any."""
_UNBOUNDED = 1e30
_BEYOND = 0.1  # as a share of the declared range
_IN_A_ROW = 3  # a distance counts once this many readings in a row have reached it, so a glitch does not
_UNKNOWN_FAR, _UNKNOWN_NEAR = -1.0, -2.0  # no distance is negative


class NoEcho:
    """Gives each of a flat reading's sensors a stand-in for infinity, and one for minus infinity.

    With a declared bound it lies a tenth of the range beyond that. With none, it is twice the sensor's farthest
    reading, rounded up to a power of two so that it soon stops changing.
    """

    def __init__(self, size: int, declared_range: Callable[[], Range]) -> None:
        self.seen = False
        """Whether there has been an infinity. From then on, every reading must pass through `fill`."""
        self._size = size
        self._declared_range = declared_range
        self._recent = np.empty((_IN_A_ROW, 0))
        """The sizes of each sensor's last finite readings, newest first. Infinite where there have been too few."""
        self._farthest = self._above = self._below = np.empty(0)

    def fill(self, reading: Array) -> Array | None:
        """The float array with its infinities replaced, or None if it holds NaN."""
        values = reading.ravel()
        if np.isnan(values).any():
            return None
        if not self.seen:
            self._begin()
        real = np.isfinite(values)
        recent = self._recent
        recent[1:] = np.where(real, recent[:-1], recent[1:])
        recent[0] = np.where(real, np.abs(values), recent[0])
        reached = recent.min(axis=0)
        self._farthest = np.where(np.isfinite(recent[-1]), np.maximum(self._farthest, reached), 0.0)
        if real.all():
            return reading
        known = np.isfinite(reached)
        farthest = np.maximum(self._farthest, np.where(known, reached, 0.0))
        beyond = 2 * np.exp2(np.ceil(np.log2(np.where(farthest > 0, farthest, 0.5))))
        beyond = np.minimum(beyond, np.finfo(reading.dtype).max)
        above = np.where(np.isnan(self._above), np.where(known, beyond, _UNKNOWN_FAR), self._above)
        below = np.where(np.isnan(self._below), np.where(known, -beyond, _UNKNOWN_NEAR), self._below)
        filled: Array = np.where(real, values, np.where(values > 0, above, below))
        return filled.astype(reading.dtype).reshape(reading.shape)

    def save(self) -> Fields | None:
        return {"recent": self._recent, "farthest": self._farthest} if self.seen else None

    def restore(self, saved: Fields | None) -> None:
        self.seen = False
        if saved:
            self._begin()
            self._recent[:] = saved["recent"]
            self._farthest[:] = saved["farthest"]

    def _begin(self) -> None:
        """Most sensors never read infinity, so nothing is kept for them until one does."""
        self.seen = True
        self._recent = np.full((_IN_A_ROW, self._size), np.inf)
        self._farthest = np.zeros(self._size)
        low, high = map(self._declared, self._declared_range())
        room = np.where(high > low, _BEYOND * (high - low), 1.0)
        self._above = high + room
        self._below = low - room

    def _declared(self, bound: ArrayLike | None) -> Array:
        """NaN for each sensor that has none."""
        if bound is None or np.size(bound) != self._size:
            return np.full(self._size, np.nan)
        values = np.asarray(bound, float).ravel()
        return np.where(np.abs(values) < _UNBOUNDED, values, np.nan)
