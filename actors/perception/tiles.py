"""Tile coding: overlapping grids that turn numbers into a few active binary features."""

from collections.abc import Sequence

import numpy as np

from midstride.actors.nets.compiled import kernel
from midstride.actors.perception.reading_bounds import margin
from midstride.runtime.arrays import Array
from midstride.runtime.errors import BadInput

MAX_FEATURES = 2**22
_HASHED_CELLS = 2**15


@kernel
def _encode(
    vector: Array, groups: Array, low: Array, scale: Array, tilings: int, tiles: int, cells: int
) -> tuple[Array, int]:
    """The active features, and the index of the first wild value, or -1."""
    active = np.empty(len(groups) * tilings + 1, np.int32)
    for group in range(len(groups)):
        for tiling in range(tilings):
            cell = 0
            for position, index in enumerate(groups[group]):
                if index >= 0:
                    # Odd multiples displace the grids unevenly, which avoids diagonal artefacts.
                    offset = (tiling * (2 * position + 1) % tilings) / tilings
                    place = min(max((vector[index] - low[index]) * scale[index], 0.0), tiles - 1.0) + offset
                    cell = (cell * tiles + int(place)) % 2147483647
            slot = group * tilings + tiling
            active[slot] = slot * cells + (cell if cells != _HASHED_CELLS else (cell * 2654435761 >> 13) % cells)
    active[-1] = len(groups) * tilings * cells
    for index in range(len(vector)):
        offset, width = vector[index] - low[index], (tiles - 1) / scale[index]
        if max(-offset, offset - width) > margin(width):
            return active, index
    return active, -1


class TileCoder:
    """Tiles each group of a vector's values jointly, and adds one constant feature. Values beyond the range clamp.

    A grid with too many cells to list is hashed.
    """

    first_wild = -1
    """The index of the first value in the last vector that was far beyond its range, or -1."""

    def __init__(self, low: Array, high: Array, groups: Sequence[Sequence[int]], tilings: int, tiles: int) -> None:
        width = max(map(len, groups))
        self._cells = min(tiles**width, _HASHED_CELLS)
        self.active = len(groups) * tilings + 1
        self.features = len(groups) * tilings * self._cells + 1
        if self.features > MAX_FEATURES + 1:
            raise BadInput(
                f"Tile coding would make {self.features:,} features, over the limit of {MAX_FEATURES:,}. "
                "Lower perception.tilings, perception.tiles or perception.history."
            )
        self._groups = np.array([[*group, *[-1] * (width - len(group))] for group in groups], np.int64)
        self._low = low.astype(np.float64)
        self._scale = (tiles - 1) / np.where(high > low, high - self._low, 1.0)
        self._tilings, self._tiles = tilings, tiles

    def __call__(self, vector: Array) -> Array:
        active, self.first_wild = _encode(
            vector, self._groups, self._low, self._scale, self._tilings, self._tiles, self._cells
        )
        return active
