"""Finds the few values of a series, such as returns, that a glitch has made."""

from collections.abc import Sequence

import numpy as np

from midstride.runtime.arrays import Array

_WILD_RATIO = 10.0


def wild_places(values: Sequence[float] | Array, even_among_zeros: bool = False) -> set[int]:
    """The indices of the wild values: those over ten times as far from the median as every other value, and as 0.

    At most a third of a short series is wild, and 1% of a long one. A value among nothing but zeros may be a first
    success, so it counts only if `even_among_zeros`, and only while it is the only one.
    """
    if len(values) < 2:
        return set()
    array = np.asarray(values, float)
    middle = float(np.sort(array)[(len(array) - 1) // 2])
    distances = np.abs(array - middle)
    most = max(min(len(array) // 3, 5), len(array) // 100, 1)
    farthest = np.argsort(-distances)[: most + 1].tolist()
    for count in range(most, 0, -1):
        usual = max(float(distances[farthest[count]]), abs(middle))
        stands_out = distances[farthest[count - 1]] > _WILD_RATIO * usual
        may_be_wild = usual > 0 or (even_among_zeros and count == 1)
        if stands_out and may_be_wild:
            return set(farthest[:count])
    return set()
