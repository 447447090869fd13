"""Tile coding (Sutton and Barto 2018, section 9.5.4): overlapping grids that turn numbers into binary features."""

import math
from collections.abc import Sequence

import numpy as np

from midstride.actors.nets.compiled import inner, kernel
from midstride.actors.perception.reading_bounds import margin
from midstride.runtime.arrays import Array
from midstride.runtime.errors import BadInput

MAX_FEATURES = 2**22
_HASHED_CELLS = 2**15
"""A grid with at least this many cells is hashed into this many."""
_MOST_OUTER_CELLS = 2**10
_PRIME = 2147483647
_GOLDEN = 2654435761  # 2³² divided by the golden ratio, for multiplicative hashing


class TileCoder:
    """Tiles each group of a vector's values jointly, and adds one constant feature.

    Args:
        low, high: [vector size], the range that the grids cover.
        groups: for each group, the indices of its values in the vector.
        tilings: the number of grids for each group. One feature of each grid is active.
        tiles: the number of cells along each side of a grid.
        extend: whether the grids go on outside the range. If so, cells more than one tile outside are hashed into a
            block of features after the constant one, and grow wider with their distance. If not, values are clamped.
    """

    def __init__(
        self, low: Array, high: Array, groups: Sequence[Sequence[int]], tilings: int, tiles: int, extend: bool = False
    ) -> None:
        width = max(map(len, groups))
        grids = len(groups) * tilings
        self._cells = min(tiles**width, _HASHED_CELLS)
        self._outer_cells = min(4 * self._cells, _MOST_OUTER_CELLS) if extend else 0
        if grids * self._cells > MAX_FEATURES:
            raise BadInput(
                f"Tile coding would make {grids * self._cells + 1:,} features, over the limit of {MAX_FEATURES:,}. "
                "Lower perception.tilings, perception.tiles or perception.history."
            )
        self.active = grids + 1
        self.features = grids * (self._cells + self._outer_cells) + 1
        self.first_wild = -1
        """The index of the first value in the last vector that was far beyond its range, or -1."""
        self._groups = np.full((len(groups), width), -1, np.int64)
        for number, group in enumerate(groups):
            self._groups[number, : len(group)] = group
        self._low = low.astype(np.float64)
        self._scale = (tiles - 1) / np.where(high > low, high - self._low, 1.0)
        self._tilings = tilings
        self._tiles = tiles

    def __call__(self, vector: Array) -> Array:
        """The indices of the active features, int32 [active]."""
        active, self.first_wild = _encode(
            vector, self._groups, self._low, self._scale, self._tilings, self._tiles, self._cells, self._outer_cells
        )
        return active


@kernel
def _encode(
    vector: Array, groups: Array, low: Array, scale: Array, tilings: int, tiles: int, cells: int, outer_cells: int
) -> tuple[Array, int]:
    """The active features, and the index of the first wild value, or -1. Rows of `groups` are padded with -1."""
    constant = len(groups) * tilings * cells
    active = np.empty(len(groups) * tilings + 1, np.int32)
    for group in range(len(groups)):
        outside = outer_cells > 0 and _is_outside(vector, groups[group], low, scale, tiles)
        for tiling in range(tilings):
            grid = group * tilings + tiling
            if outside:
                cell = _outer_cell(vector, groups[group], low, scale, tiling, tilings, tiles)
                active[grid] = constant + 1 + grid * outer_cells + cell % outer_cells
                continue
            cell = 0
            for position, index in enumerate(groups[group]):
                if index >= 0:
                    place = min(max((vector[index] - low[index]) * scale[index], 0.0), tiles - 1.0)
                    cell = (cell * tiles + int(place + _offset(tiling, tilings, position))) % _PRIME
            if cells == _HASHED_CELLS:
                cell = (cell * _GOLDEN >> 13) % cells
            active[grid] = grid * cells + cell
    active[-1] = constant
    for index in range(len(vector)):
        above_low = vector[index] - low[index]
        width = (tiles - 1) / scale[index]
        if max(-above_low, above_low - width) > margin(width):
            return active, index
    return active, -1


@inner
def _offset(tiling: int, tilings: int, position: int) -> float:
    """A grid's displacement along one side, in tiles. Odd multiples avoid artefacts along the diagonal."""
    return (tiling * (2 * position + 1) % tilings) / tilings


@inner
def _is_outside(vector: Array, group: Array, low: Array, scale: Array, tiles: int) -> bool:
    """Whether any of a group's values is more than one tile outside its range."""
    for index in group:
        if index >= 0:
            place = (vector[index] - low[index]) * scale[index]
            if place < -1 or place > tiles:
                return True
    return False


@inner
def _outer_cell(vector: Array, group: Array, low: Array, scale: Array, tiling: int, tilings: int, tiles: int) -> int:
    """A hash of the cell in a grid that goes on outside the range, on a log scale, so that any growth fits."""
    last = tiles - 1.0
    cell = 0
    for position, index in enumerate(group):
        if index >= 0:
            place = (vector[index] - low[index]) * scale[index]
            if place < 0:
                place = -last * math.log1p(-place / last)
            elif place > last:
                place = last + last * math.log1p((place - last) / last)
            cell = (cell + math.floor(place + _offset(tiling, tilings, position))) * _GOLDEN % _PRIME
    return cell
