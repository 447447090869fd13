"""MultiDiscrete, MultiBinary, Dict and Tuple actions, as the one Discrete or Box that an agent acts in."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from midstride.devices.device import AnySpace, SpaceValue
from midstride.runtime.arrays import Action, Array
from midstride.runtime.errors import BadInput

MOST_COMBINATIONS = 64
"""An agent has a value to learn for each combination, so beyond this it does better with a number for each choice."""
_UNBOUNDED = 1e18


def action_bounds(box: Box) -> tuple[Array, Array]:
    """Flat. A bound such as 3e38, or the largest number of the Box's dtype, is taken for infinity."""
    largest = _UNBOUNDED
    if box.dtype is not None and box.dtype.kind == "f":
        largest = min(largest, float(np.finfo(box.dtype.name).max))
    elif box.dtype is not None and box.dtype.itemsize >= 4:
        largest = min(largest, np.iinfo(box.dtype.name).max)
    low, high = box.low.ravel().astype(float), box.high.ravel().astype(float)
    return np.where(low <= -largest, -np.inf, low), np.where(high >= largest, np.inf, high)


def midpoint(low: Array, high: Array) -> Array:
    """Where a side is unbounded, the value nearest to 0."""
    bounded = np.isfinite(low) & np.isfinite(high)
    middle: Array = np.clip(np.where(bounded, low, 0) / 2 + np.where(bounded, high, 0) / 2, low, high)
    return middle


class CompositeActions:
    """An action is a row of numbers, in the space's order. Those of its discrete parts are called choices here.

    With only choices, and at most MOST_COMBINATIONS of them, the agent picks a combination by its index. Otherwise it
    gives the row itself, and each choice is rounded. Its range is half a unit wider, so that all have an equal share.
    """

    flat_space: "Box | Discrete[np.int64]"

    def __init__(self, space: AnySpace) -> None:
        self._space = space
        parts = list(_parts(space))
        if not parts:
            raise BadInput(f"The action space, {space}, is empty. Give it a Box or a Discrete.")
        bounds = [_bounds(part) for part in parts]
        sizes = [len(low) for low, _ in bounds]
        self._low = np.concatenate([low for low, _ in bounds])
        self._high = np.concatenate([high for _, high in bounds])
        self._is_choice = np.repeat([not isinstance(part, Box) for part in parts], sizes)
        self._is_whole = np.repeat([np.dtype(part.dtype).kind != "f" for part in parts], sizes)
        self._combinations: list[int] | None = None
        """The number of options of each choice, if the agent picks an index."""
        options = [int(count) for count in (self._high - self._low + 1)[self._is_choice]]
        if self._is_choice.all() and math.prod(options) <= MOST_COMBINATIONS:
            self._combinations = options
            self.flat_space = Discrete(math.prod(options))
        else:
            margin = 0.5 * self._is_whole
            self.flat_space = Box((self._low - margin).astype(np.float32), (self._high + margin).astype(np.float32))

    def default(self) -> SpaceValue:
        """The midpoint of each Box, and the first option of each choice."""
        return self._from_row(np.where(self._is_choice, self._low, midpoint(self._low, self._high)))

    def decode(self, action: Action) -> SpaceValue:
        """A member of `flat_space`, in the form and the types that the space samples."""
        if self._combinations:
            return self._from_row(self._low + np.unravel_index(action, self._combinations))
        return self._from_row(np.asarray(action, float))

    def encode(self, value: object) -> Action | None:
        """The agent's form. None for another form, a choice that does not exist, or a number that is not finite."""
        try:
            row = np.array(_numbers(self._space, value))
        except (TypeError, ValueError, LookupError):
            return None
        exists = (row == row.round()) & (self._low <= row) & (row <= self._high)
        if not (np.isfinite(row).all() and exists[self._is_choice].all()):
            return None
        if self._combinations:
            return int(np.ravel_multi_index(tuple((row - self._low).astype(int)), self._combinations))
        return row.astype(np.float32)

    def box_bounds(self) -> list[tuple[float, float]]:
        """The range of each number of the Box parts. Only these can be clipped and ramped."""
        return list(zip(self._low[~self._is_choice].tolist(), self._high[~self._is_choice].tolist(), strict=True))

    def box_numbers(self, value: SpaceValue) -> list[float]:
        numbers: list[float] = np.array(_numbers(self._space, value))[~self._is_choice].tolist()
        return numbers

    def with_box_numbers(self, value: SpaceValue, numbers: Sequence[float]) -> SpaceValue:
        """A new action, with the choices of `value`."""
        row = np.array(_numbers(self._space, value))
        row[~self._is_choice] = numbers
        return self._from_row(row)

    def with_box_bounds(self, bounds: Sequence[tuple[float, float]]) -> AnySpace:
        return _with_bounds(self._space, iter(bounds))

    def _from_row(self, row: Array) -> SpaceValue:
        clipped = np.minimum(np.maximum(np.where(self._is_whole, row.round(), row), self._low), self._high)
        return _assemble(self._space, iter(clipped.tolist()))


def _parts(space: AnySpace) -> Iterator[AnySpace]:
    if isinstance(space, Dict | Tuple):
        for part in space.values() if isinstance(space, Dict) else space:
            yield from _parts(part)
    elif isinstance(space, Box | Discrete | MultiDiscrete | MultiBinary):
        yield space
    else:
        raise BadInput(
            f"Actions of {space} are not supported. "
            "Use Box, Discrete, MultiDiscrete, MultiBinary, or a Dict or Tuple of them."
        )


def _bounds(part: AnySpace) -> tuple[Array, Array]:
    if isinstance(part, Box):
        return action_bounds(part)
    if isinstance(part, Discrete):
        return np.array([part.start], float), np.array([part.start + part.n - 1], float)
    if isinstance(part, MultiDiscrete):
        first = part.start.ravel().astype(float)
        return first, first + part.nvec.ravel() - 1
    return np.zeros(_size(part)), np.ones(_size(part))


def _size(part: AnySpace) -> int:
    return math.prod(part.shape or ())


def _numbers(space: AnySpace, value: SpaceValue) -> list[float]:
    if isinstance(space, Dict):
        return [number for key, part in space.items() for number in _numbers(part, value[key])]
    if isinstance(space, Tuple):
        return [number for part, item in zip(space, value, strict=True) for number in _numbers(part, item)]
    numbers: list[float] = np.asarray(value, float).reshape(_size(space)).tolist()
    return numbers


def _assemble(space: AnySpace, numbers: Iterator[float]) -> SpaceValue:
    if isinstance(space, Dict):
        return {key: _assemble(part, numbers) for key, part in space.items()}
    if isinstance(space, Tuple):
        return tuple(_assemble(part, numbers) for part in space)
    array = np.array([next(numbers) for _ in range(_size(space))], space.dtype)
    return array[0] if isinstance(space, Discrete) else array.reshape(space.shape or ())


def _with_bounds(space: AnySpace, bounds: Iterator[tuple[float, float]]) -> AnySpace:
    if isinstance(space, Dict):
        return Dict([(key, _with_bounds(part, bounds)) for key, part in space.items()])
    if isinstance(space, Tuple):
        return Tuple([_with_bounds(part, bounds) for part in space])
    if not isinstance(space, Box):
        return space
    low, high = np.array([next(bounds) for _ in range(_size(space))], space.dtype).T
    return Box(low.reshape(space.shape), high.reshape(space.shape), dtype=low.dtype.type)
