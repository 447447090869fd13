"""Normalises states in any units to zero mean and unit variance.

The learner keeps `Statistics`, and publishes its `normaliser` among the weights. Both sides apply it by `normalise`.
"""

import numpy as np

from midstride.actors.nets.compiled import inner, kernel
from midstride.actors.nets.simd import Pointer
from midstride.runtime.arrays import Array

LIMIT = 10.0
"""Normalised values are clipped to this many deviations, so that a sensor which wakes up late does no harm."""
_RESOLUTION = 2e-7  # of float32, relative: a smaller deviation is rounding


class Statistics:
    """The mean and variance of every state so far. If not `enabled`, the normaliser changes nothing."""

    def __init__(self, size: int, enabled: bool = True) -> None:
        self._enabled = enabled
        self.moments = np.zeros((3, size))
        """Rows: the count, the mean and the sum of squared deviations."""
        self.normaliser = np.zeros((3, size), np.float32)
        """Rows: the mean, the scale and the limit. The scale of a sensor that has never changed is 0."""
        if not enabled:
            self.normaliser[1] = 1
            self.normaliser[2] = np.finfo(np.float32).max  # weights must be finite

    def add(self, state: Array) -> None:
        if self._enabled:
            _add(self.moments, self.normaliser, state)


@kernel
def _add(moments: Array, normaliser: Array, state: Array) -> None:
    """Welford's (1962) running mean and variance. `moments` and `normaliser` are [3, state size]."""
    for i in range(moments.shape[1]):
        count = moments[0, i] + 1
        step = state[i] - moments[1, i]
        mean = moments[1, i] + step / count
        moments[0, i] = count
        moments[1, i] = mean
        moments[2, i] += step * (state[i] - mean)
        deviation = np.sqrt(moments[2, i] / count)
        normaliser[0, i] = mean
        normaliser[1, i] = 1 / deviation if deviation > _RESOLUTION * abs(mean) + 1e-30 else 0
        normaliser[2, i] = LIMIT


@inner
def normalise(normaliser: Array, state: Pointer, into: Pointer) -> None:
    """Write the normalised and clipped state to `into`. NaN stays NaN."""
    for i in range(normaliser.shape[1]):
        value = (state[i] - normaliser[0, i]) * normaliser[1, i]
        limit = normaliser[2, i]
        if value > limit:
            value = limit
        elif value < -limit:
            value = -limit
        into[i] = value
