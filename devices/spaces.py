"""Converts between a device's Gymnasium spaces and the agent's values. No non-finite or out-of-range action passes."""

from collections.abc import Callable
from contextlib import suppress
from math import isfinite
from operator import le

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from midstride.devices.composite_actions import CompositeActions, action_bounds, midpoint
from midstride.devices.device import AnySpace, Device, SpaceValue
from midstride.devices.usable_parts import AnyText
from midstride.runtime.arrays import Action, finite
from midstride.runtime.errors import BadInput


def observation_copier(space: AnySpace) -> Callable[[SpaceValue], SpaceValue]:
    """A function that copies a reading into its space's form, since devices reuse their buffers."""
    if isinstance(space, Dict):
        named = {key: observation_copier(part) for key, part in space.items()}
        return lambda value: {key: copy(value[key]) for key, copy in named.items()}
    if isinstance(space, Tuple):
        parts = [observation_copier(part) for part in space]
        return lambda value: tuple(copy(item) for copy, item in zip(parts, value, strict=True))
    if isinstance(space, Discrete):
        members = range(int(space.start), int(space.start + space.n))

        def copy_number(value: SpaceValue) -> int:
            number = int(value)
            if number not in members or number != value:
                raise BadInput(f"The device read {value}, which is not in its observation space, {space}.")
            return number

        return copy_number
    if isinstance(space, AnyText):
        return str
    if not isinstance(space, Box | MultiBinary | MultiDiscrete):
        raise _unsupported(space)
    shape, dtype = space.shape, np.dtype(space.dtype)
    if _is_left_out(space):
        return lambda _: np.empty(shape, dtype)

    def copy_array(value: SpaceValue) -> SpaceValue:
        array = np.array(value, dtype, order="C")
        if array.shape != shape:
            raise BadInput(
                f"The device read an array of shape {array.shape}, but its observation space has {shape}. "
                "Reshape the array, or correct the space."
            )
        return array

    def copy_whole_numbers(value: SpaceValue) -> SpaceValue:
        given = np.asarray(value)
        if given.dtype == dtype:
            return copy_array(given)
        with np.errstate(invalid="ignore"):
            array = copy_array(given)
        changed = given[array != given]
        if changed.size:
            raise BadInput(
                f"The device read {changed[0]}, which its observation space's dtype, {dtype}, cannot hold. "
                "Declare a Box with dtype=np.float32, or return whole numbers within that dtype's range."
            )
        return array

    return copy_array if dtype.kind == "f" else copy_whole_numbers


def action_copier(space: AnySpace) -> Callable[[SpaceValue], SpaceValue]:
    """A function that copies a member of an action space, into the types that the space samples."""
    if isinstance(space, Dict):
        named = {key: action_copier(part) for key, part in space.items()}
        return lambda value: {key: copy(value[key]) for key, copy in named.items()}
    if isinstance(space, Tuple):
        parts = [action_copier(part) for part in space]
        return lambda value: tuple(copy(item) for copy, item in zip(parts, value, strict=True))
    dtype = np.dtype(space.dtype)
    if isinstance(space, Discrete):
        return dtype.type
    return lambda value: np.array(value, dtype)


def numbers_of(space: AnySpace, observation: SpaceValue) -> list[float]:
    """The numbers in an observation, in the space's order. Unlike Gymnasium's `flatten`, it makes no one-hot codes."""
    if isinstance(space, Dict):
        return [number for key, part in space.items() for number in numbers_of(part, observation[key])]
    if isinstance(space, Tuple):
        return [number for part, value in zip(space, observation, strict=True) for number in numbers_of(part, value)]
    if isinstance(space, AnyText) or _is_left_out(space):
        return []
    numbers: list[float] = np.asarray(observation, float).ravel().tolist()
    return numbers


def bounds_of(space: AnySpace) -> list[tuple[float, float]]:
    """The lowest and highest value of each number that `numbers_of` gives."""
    if isinstance(space, Dict):
        return [bounds for part in space.values() for bounds in bounds_of(part)]
    if isinstance(space, Tuple):
        return [bounds for part in space for bounds in bounds_of(part)]
    if isinstance(space, AnyText):
        return []
    if isinstance(space, Box):
        lows, highs = space.low, space.high
    elif isinstance(space, Discrete):
        lows, highs = np.array(space.start), np.array(space.start + space.n - 1)
    elif isinstance(space, MultiDiscrete):
        lows, highs = space.start, space.start + space.nvec - 1
    elif isinstance(space, MultiBinary):
        lows, highs = np.zeros(space.shape), np.ones(space.shape)
    else:
        raise _unsupported(space)
    return list(zip(lows.astype(float).ravel().tolist(), highs.astype(float).ravel().tolist(), strict=True))


def _is_left_out(space: AnySpace) -> bool:
    """Whether it only keeps the place of a Tuple's item. See `usable_parts`."""
    return space.shape == (0,)


def _unsupported(space: AnySpace) -> BadInput:
    return BadInput(f"Observations of {space} are not supported. Use Box, Discrete, or a Dict or Tuple of them.")


class Actions:
    """Converts the agent's actions into the device's, and back.

    The agent's action is a flat float32 array for a Box of any shape and type, and an index from 0 for a Discrete.
    `CompositeActions` makes one of those two out of any other space.
    """

    agent_space: "Box | Discrete[np.int64]"
    safe: Action
    """The safe action, as the agent would give it."""

    def __init__(self, space: AnySpace, safe_action: SpaceValue, hardware: bool) -> None:
        if safe_action is None and hardware:
            raise BadInput("Hardware must declare its safe action. Set `safe_action` on the device or in [world].")
        self._composite: CompositeActions | None = None
        if not isinstance(space, Box | Discrete):
            self._composite = composite = CompositeActions(space)
            encoded = composite.encode(composite.default() if safe_action is None else safe_action)
            if encoded is None or encoded not in composite.flat_space:
                raise BadInput(
                    f"The safe action {safe_action} is not in the action space, {space}. "
                    "Write a table for a Dict, and a list for a Tuple or an array."
                )
            space, safe_action = composite.flat_space, encoded
        self._space = space
        self._discrete = isinstance(space, Discrete)
        if isinstance(space, Discrete):
            self._set_up_discrete(space, safe_action)
        else:
            self._set_up_box(space, safe_action)

    @classmethod
    def of(cls, device: Device, safe_action: SpaceValue) -> "Actions":
        """`safe_action` is the experiment's. None leaves it to the device."""
        if safe_action is None:
            safe_action = device.safe_action
        return cls(device.action_space, safe_action, device.hardware)

    def for_device(self, action: object) -> SpaceValue:
        """The agent's action, clipped into the device's space. None for what is not an action at all."""
        clipped = self._clipped(action)
        if self._composite is None or clipped is None:
            return clipped
        return self._composite.decode(clipped)

    def as_applied(self, action: Action, given: SpaceValue) -> Action:
        """The agent's form of what `for_device` made of its action. The device may have changed `given` since."""
        if isinstance(action, int) or (self._composite is None and action.tobytes() == given.tobytes()):
            return action
        applied = self.from_user(self.for_device(action))
        assert applied is not None
        return applied

    def from_user(self, value: SpaceValue) -> Action | None:
        """The agent's form of an action in the device's form, not clipped. None for what is not a finite action."""
        if self._composite:
            return self._composite.encode(value)
        with suppress(TypeError, ValueError):
            if self._discrete:
                number = np.asarray(value).item()
                return int(number) - self._start if number in range(self._start, self._start + self._size) else None
            flat = np.array(value, np.float32).reshape(self._space.shape or ()).ravel()
            return flat if finite(flat) else None
        return None

    def from_device(self, value: object) -> Action | None:
        """The agent's form of an action that the device says it applied. None for what is not an action."""
        if self._composite:
            return self._composite.encode(value) if isinstance(value, dict | tuple | np.ndarray) else None
        if self._discrete:
            if not isinstance(value, np.integer):  # a plain int may be the byte count from a serial port's `write`
                return None
            index = int(value) - self._start
            return index if 0 <= index < self._size else None
        if not isinstance(value, np.ndarray) or value.shape != self._space.shape or value.dtype.kind not in "fiu":
            return None
        action = value.astype(np.float32).ravel()
        return action if isfinite(sum(action.tolist())) else None

    def _clipped(self, action: object) -> SpaceValue:
        if self._discrete:
            return action + self._start if type(action) is int and 0 <= action < self._size else None
        if type(action) is not np.ndarray or action.shape != (self._size,):
            return None
        if self._same_form:  # the usual case, without the cost of a ufunc; NaN fails both comparisons
            values = action.tolist()
            if all(map(le, self._low_list, values)) and all(map(le, values, self._high_list)):
                return action.copy()
        if not finite(action):
            return None
        clipped = np.minimum(np.maximum(action.round() if self._integer else action, self._low), self._high)
        return clipped.astype(self._space.dtype, copy=False).reshape(self._space.shape)

    def _set_up_discrete(self, space: "Discrete[np.int64]", safe_action: SpaceValue) -> None:
        self._start = int(space.start)
        self._size = int(space.n)
        self.agent_space = Discrete(self._size)
        if safe_action is None:
            safe_action = self._start
        if np.ndim(safe_action) or safe_action not in range(self._start, self._start + self._size):
            raise BadInput(f"The safe action {safe_action} is not in the action space, {space}.")
        self.safe = int(safe_action) - self._start

    def _set_up_box(self, space: Box, safe_action: SpaceValue) -> None:
        self._low = space.low.ravel()
        self._high = space.high.ravel()
        self._size = self._low.size
        self._integer = not np.issubdtype(space.dtype, np.floating)
        self._same_form = space.dtype == np.float32 and len(space.shape) == 1
        largest = float(np.finfo(np.float32).max)  # so that an infinite action is outside an unbounded Box too
        self._low_list = np.clip(self._low.astype(float), -largest, largest).tolist()
        self._high_list = np.clip(self._high.astype(float), -largest, largest).tolist()
        low, high = action_bounds(space)
        self.agent_space = Box(low.astype(np.float32), high.astype(np.float32))
        if safe_action is None:
            safe_action = midpoint(low, high).reshape(space.shape)
        try:
            self.safe = np.broadcast_to(np.array(safe_action, np.float32), space.shape).flatten()
        except (ValueError, TypeError):
            raise BadInput(f"The safe action {safe_action} does not have the action's shape, {space.shape}.") from None
        if self.safe not in self.agent_space or not finite(self.safe):
            raise BadInput(f"The safe action {safe_action} is not in the action space, {space}.")
