"""Means with 95% confidence intervals."""

from functools import cache
from math import cos, pi, sin, sqrt, tan
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from midstride.runtime.arrays import Array


@cache
def _student(freedom: int) -> float:
    """The t within which 95% of Student's distribution lies, for these degrees of freedom.

    The distribution's integral is a finite series in the angle atan(t / √freedom), which is found by bisection.
    """
    odd = freedom % 2
    powers = np.arange(odd, freedom - 1, 2)
    factors = np.cumprod(np.where(powers > 1, (powers - 1) / np.maximum(powers, 1), 1))
    low, high = 0.0, pi / 2
    angle = high / 2
    while low < angle < high:
        series = sin(angle) * np.sum(factors * cos(angle) ** powers)
        within = (angle + series) * 2 / pi if odd else series
        if within < 0.95:
            low = angle
        else:
            high = angle
        angle = (low + high) / 2
    return sqrt(freedom) * tan(angle)


def half_width(samples: ArrayLike) -> Array:
    """Half the width of Student's 95% interval for the mean along the first axis. It needs two samples."""
    values = np.asarray(samples, float)
    return np.asarray(_student(len(values) - 1) * values.std(0, ddof=1) / np.sqrt(len(values)))


class Estimate(NamedTuple):
    """A mean with its 95% interval. A single sample has no interval, and its bounds are the mean."""

    mean: float
    low: float
    high: float
    samples: int

    @classmethod
    def of(cls, samples: ArrayLike) -> "Estimate":
        values = np.array(samples, float, ndmin=1)
        mean = float(values.mean())
        half = float(half_width(values)) if len(values) > 1 else 0.0
        return cls(mean, mean - half, mean + half, len(values))

    def above(self, other: "Estimate") -> bool:
        """Whether the intervals are apart, with this one the higher."""
        return min(self.samples, other.samples) > 1 and self.low > other.high

    def __str__(self) -> str:
        half = self.high - self.mean
        if half <= 1e-9 * abs(self.mean):
            return f"{self.mean:.4g}" + (" ± 0" if self.samples > 1 else "")
        decimals = int(1 - np.floor(np.log10(half)))
        if not -5 <= decimals <= 6:
            return f"{self.mean:.4g} ± {half:.2g}"
        return f"{self.mean:.{max(decimals, 0)}f} ± {half:.{max(decimals, 0)}f}"
