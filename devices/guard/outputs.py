"""The numbers of an action that the guard clips and ramps: all of a Box, or the Box parts of a Dict or Tuple."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from gymnasium.spaces import Box

from midstride.devices.composite_actions import CompositeActions
from midstride.devices.device import AnySpace, SpaceValue
from midstride.devices.guard.channels import Channel, action_box
from midstride.devices.guard.reach import Range
from midstride.devices.spaces import bounds_of


class Outputs(Protocol):
    def bounds(self) -> list[Range]:
        """The declared range of each number."""
        ...

    def numbers(self, action: SpaceValue) -> list[float]: ...

    def action(self, numbers: list[float], wanted: SpaceValue) -> SpaceValue:
        """A new action with these numbers, and otherwise like `wanted`."""
        ...

    def space(self, limited: Sequence[Channel]) -> AnySpace:
        """The action space within the channels' ranges."""
        ...


def outputs_of(space: AnySpace) -> Outputs:
    return _BoxOutputs(space) if isinstance(space, Box) else _CompositeOutputs(space)


class _BoxOutputs:
    def __init__(self, space: Box) -> None:
        self._space = space
        self._shape = space.shape
        self._dtype = space.dtype

    def bounds(self) -> list[Range]:
        return bounds_of(self._space)

    def numbers(self, action: SpaceValue) -> list[float]:
        numbers: list[float] = np.ravel(action).tolist()
        return numbers

    def action(self, numbers: list[float], wanted: SpaceValue) -> SpaceValue:
        return np.array(numbers, self._dtype).reshape(self._shape)

    def space(self, limited: Sequence[Channel]) -> AnySpace:
        return action_box(limited, self._shape)


class _CompositeOutputs:
    """A choice has nothing between its options, so it passes as it is. A Discrete has no numbers at all."""

    def __init__(self, space: AnySpace) -> None:
        self._composite = CompositeActions(space)

    def bounds(self) -> list[Range]:
        return self._composite.box_bounds()

    def numbers(self, action: SpaceValue) -> list[float]:
        return self._composite.box_numbers(action)

    def action(self, numbers: list[float], wanted: SpaceValue) -> SpaceValue:
        return self._composite.with_box_numbers(wanted, numbers)

    def space(self, limited: Sequence[Channel]) -> AnySpace:
        return self._composite.with_box_bounds([(channel.low, channel.high) for channel in limited])
