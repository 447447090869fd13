"""Observations whose parts are all discrete, and their rows in a table."""

from collections.abc import Iterable
from math import prod
from typing import Any

import numpy as np
from gymnasium.spaces import Dict, Discrete, MultiBinary, MultiDiscrete, Space, Tuple

from midstride.runtime.arrays import Array
from midstride.runtime.errors import BadInput

MAX_TABLE_ROWS = 2**22

Ranges = list[tuple[int, int]]
"""For each part of a discrete value: its first value, and its number of values."""


def discrete_ranges(space: Space[Any]) -> Ranges | None:
    """None if any part is continuous."""
    if isinstance(space, Discrete):
        return [(int(space.start), int(space.n))]
    if isinstance(space, MultiDiscrete):
        return list(zip(space.start.ravel().tolist(), space.nvec.ravel().tolist(), strict=True))
    if isinstance(space, MultiBinary):
        return [(0, 2)] * prod(space.shape)
    if not isinstance(space, Dict | Tuple):
        return None
    ranges: Ranges = []
    for part in space.values() if isinstance(space, Dict) else space:
        own = discrete_ranges(part)
        if own is None:
            return None
        ranges += own
    return ranges


def discrete_parts(value: Any) -> Any:
    """The numbers in a discrete value, as a sequence in the order of `discrete_ranges`."""
    if type(value) is int:
        return (value,)
    if isinstance(value, np.ndarray):
        return value.ravel()
    parts = value.values() if isinstance(value, dict) else value
    return [number for part in parts for number in discrete_parts(part)]


def is_outside(value: object, ranges: Ranges) -> bool:
    parts = zip(discrete_parts(value), ranges, strict=True)
    return any(not first <= number < first + count for number, (first, count) in parts)


class TableIndex:
    """Gives each combination of discrete values its own row."""

    def __init__(self, ranges: Ranges) -> None:
        self.rows = prod(count for _, count in ranges)
        if self.rows > MAX_TABLE_ROWS:
            raise BadInput(f"A table would need over {MAX_TABLE_ROWS:,} rows. Set perception.tilings to use tiles.")
        self._ranges = ranges

    def encode(self, numbers: Iterable[float]) -> Array:
        """The row's number, as an int32 array of shape [1]."""
        row = 0
        for number, (first, count) in zip(numbers, self._ranges, strict=True):
            row = row * count + int(number) - first
        return np.array((row,), np.int32)
