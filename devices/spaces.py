"""The border between a device's spaces and the agent: nothing non-finite or out of range crosses it."""

from collections.abc import Callable
from math import isfinite
from operator import le
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Space, Tuple

from midstride.devices.device import Device
from midstride.runtime.arrays import Action, finite
from midstride.runtime.errors import BadInput


def observation_copier(space: Space[Any]) -> Callable[[Any], Any]:
    """A function that copies a reading into its space's form, since devices reuse their buffers."""
    if isinstance(space, Dict):
        named = {key: observation_copier(part) for key, part in space.items()}
        return lambda value: {key: copy(value[key]) for key, copy in named.items()}
    if isinstance(space, Tuple):
        parts = [observation_copier(part) for part in space]
        return lambda value: tuple(copy(item) for copy, item in zip(parts, value, strict=True))
    if isinstance(space, Discrete):
        members = range(int(space.start), int(space.start + space.n))

        def copy_number(value: Any) -> int:
            if (number := int(value)) not in members:
                raise BadInput(f"The device read {value}, which is not in its observation space, {space}.")
            return number

        return copy_number
    if not isinstance(space, Box | MultiBinary | MultiDiscrete):
        raise BadInput(f"Observations of {space} are not supported. Use Box, Discrete, or a Dict or Tuple of them.")
    shape, dtype = space.shape, space.dtype

    def copy_array(value: Any) -> Any:
        array = np.array(value, dtype, order="C")
        if array.shape != shape:
            raise BadInput(f"The device read an array of shape {array.shape}, but its observation space has {shape}.")
        return array

    return copy_array


class Actions:
    """Turns the agent's actions into the device's."""

    def __init__(self, space: Space[Any], safe_action: Any, hardware: bool) -> None:
        if not isinstance(space, Box | Discrete):
            raise BadInput(f"Actions of {space} are not supported. Use a Box or a Discrete.")
        if safe_action is None and hardware:
            raise BadInput("Hardware must declare its safe action. Set `safe_action` on the device or in [world].")
        self._space, self._discrete = space, isinstance(space, Discrete)
        self.agent_space: Box | Discrete[Any]
        self.safe: Action
        """As the agent would give it."""
        if isinstance(space, Discrete):
            self.agent_space = Discrete(int(space.n))
            self._start, self._size = int(space.start), int(space.n)
            safe_action = self._start if safe_action is None else safe_action
            if np.ndim(safe_action) or safe_action not in range(self._start, self._start + self._size):
                raise BadInput(f"The safe action {safe_action} is not in the action space, {space}.")
            self.safe = int(safe_action) - self._start
            return
        self._low, self._high = space.low.ravel(), space.high.ravel()
        self._whole, self._size = not np.issubdtype(space.dtype, np.floating), self._low.size
        largest = float(np.finfo(np.float32).max)
        self._lows, self._highs = (
            np.clip(side.astype(float), -largest, largest).tolist() for side in (self._low, self._high)
        )
        self._as_given = space.dtype == np.float32 and len(space.shape) == 1
        self.agent_space = Box(self._low.astype(np.float32), self._high.astype(np.float32))
        if safe_action is None:
            bounded = np.isfinite(self._low) & np.isfinite(self._high)
            middle = np.where(bounded, self._low, 0) / 2 + np.where(bounded, self._high, 0) / 2
            safe_action = np.clip(middle, self._low, self._high).reshape(space.shape)
        try:
            self.safe = np.broadcast_to(np.array(safe_action, np.float32), space.shape).flatten()
        except (ValueError, TypeError):
            raise BadInput(f"The safe action {safe_action} does not have the action's shape, {space.shape}.") from None
        if self.safe not in self.agent_space or not finite(self.safe):
            raise BadInput(f"The safe action {safe_action} is not in the action space, {space}.")

    @classmethod
    def of(cls, device: Device, safe_action: Any) -> "Actions":
        """`safe_action` is the experiment's. None leaves it to the device."""
        safe_action = getattr(device, "safe_action", None) if safe_action is None else safe_action
        return cls(device.action_space, safe_action, device.hardware)

    def for_device(self, action: Any) -> Any:
        """Clipped into the device's space. None for what is not an action at all."""
        space = self._space
        if self._discrete:
            return action + self._start if type(action) is int and 0 <= action < self._size else None
        if type(action) is not np.ndarray or action.shape != (self._size,):
            return None
        if self._as_given:  # the usual case, without the cost of a ufunc; NaN fails both comparisons
            values = action.tolist()
            if all(map(le, self._lows, values)) and all(map(le, values, self._highs)):
                return action.copy()
        if not finite(action):
            return None
        clipped = np.minimum(np.maximum(action.round() if self._whole else action, self._low), self._high)
        return clipped.astype(space.dtype, copy=False).reshape(space.shape)

    def from_device(self, value: object) -> Action | None:
        """The agent's form of an action that the device says it applied. None for what is not an action."""
        if self._discrete:  # a plain int may be the byte count that a serial port's `write` returned
            if isinstance(value, np.integer) and 0 <= (index := int(value) - self._start) < self._size:
                return index
            return None
        if not isinstance(value, np.ndarray) or value.shape != self._space.shape or value.dtype.kind not in "fiu":
            return None
        action = value.astype(np.float32).ravel()
        return action if isfinite(sum(action.tolist())) else None
