"""From observations to states that are dicts of typed arrays, for `perception.flatten = false`."""

from collections import deque
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Space, Tuple

from midstride.actors.perception.history import PerceptionConfig, example_observation
from midstride.actors.perception.no_echo import NoEcho, Range
from midstride.runtime.arrays import Action, Array, Arrays, finite
from midstride.runtime.durations import SECOND, Nanos
from midstride.runtime.errors import BadInput
from midstride.runtime.messages import Fields
from midstride.runtime.readings import Captured, capture_time_ns, named_arrays

StateSpec = dict[str, tuple[tuple[int, ...], str]]
"""The shape and the dtype's name of each array."""


def _spec_of(arrays: Arrays) -> StateSpec:
    return {name: (array.shape, array.dtype.name) for name, array in arrays.items()}


def _as_array(action: Action) -> Array:
    return np.asarray(action, np.int64 if isinstance(action, int) else np.float32)


def _declared_range(space: Space[Any] | None, name: str) -> Range:
    """Of the array with this name in a reading of the space."""
    low, high = (named_arrays(_bounds(space, side)).get(name) for side in ("low", "high"))
    return low, high


def _bounds(space: Space[Any] | None, side: str) -> object:
    """Nested as a reading is."""
    if isinstance(space, Dict):
        return {key: _bounds(part, side) for key, part in space.items()}
    if isinstance(space, Tuple):
        return [_bounds(part, side) for part in space]
    return getattr(space, side) if isinstance(space, Box) else np.nan


class DictPerception:
    """A state holds each array of the reading under its name, in its own dtype. The settings add to that:

    history     each array gets a first axis of that length, newest first
    actions     "actions": that many chosen actions, newest first
    applied     "applied": the action in force
    age         "NAME.age_s" for each array: the seconds since it was captured
    """

    features = None
    wild = False

    def __init__(self, config: PerceptionConfig, observations: Space[Any], safe: Action) -> None:
        self._config = config
        self._safe = safe
        self._readings: deque[Arrays] = deque(maxlen=config.history)
        self._actions: deque[Action] = deque(maxlen=config.actions)
        example = self._arrays(example_observation(observations))
        self._reading_spec = _spec_of(example)
        for name, array in example.items():
            if array.dtype.kind not in "biuf":
                raise BadInput(f"perception.function gave {name!r} as {array.dtype}. Give numeric arrays.")
        declaring = None if config.function else observations
        self._no_echo = {
            name: NoEcho(array.size, partial(_declared_range, declaring, name))
            for name, array in example.items()
            if array.dtype.kind == "f"
        }
        state = self._state(example, safe, dict.fromkeys(example, 0.0))
        self.state_spec = _spec_of(state)
        self.size = sum(array.size for array in state.values())
        self.begin_episode()

    def begin_episode(self) -> None:
        self._readings.clear()

    def chosen(self, action: Action) -> None:
        if finite(action):
            self._actions.appendleft(action)

    def perceive(
        self, observation: object, applied: Action, age_s: float, tick_ns: Nanos = 0, captured_ns: Captured = None
    ) -> Arrays | None:
        arrays = self._arrays(observation)
        if self._config.function and _spec_of(arrays) != self._reading_spec:
            raise BadInput(
                f"perception.function gave {_spec_of(arrays)} after {self._reading_spec}. "
                "It must keep its names, shapes and dtypes."
            )
        for name, no_echo in self._no_echo.items():
            if no_echo.seen or not finite(arrays[name]):
                filled = no_echo.fill(arrays[name])
                if filled is None:
                    return None
                arrays[name] = filled
        read_ns = tick_ns - round(age_s * SECOND)
        ages_s = {name: max(tick_ns - capture_time_ns(name, captured_ns, read_ns), 0) / SECOND for name in arrays}
        return self._state(arrays, applied, ages_s)

    def save(self) -> Fields:
        no_echo = {name: part.save() for name, part in self._no_echo.items()}
        return {"readings": list(self._readings), "actions": list(self._actions), "no_echo": no_echo}

    def restore(self, saved: Fields) -> None:
        self._readings = deque(saved["readings"], self._config.history)
        self._actions = deque(saved["actions"], self._config.actions)
        for name, part in self._no_echo.items():
            part.restore(saved.get("no_echo", {}).get(name))

    def _arrays(self, observation: object) -> Arrays:
        if self._config.function is None:
            return named_arrays(observation)
        made = self._config.function(observation)
        # Copied, since the function may reuse its buffers. A list of numbers is one array, as in a flat state.
        if isinstance(made, Mapping):
            return {str(name): np.array(value) for name, value in made.items()}
        return named_arrays(np.array(made))

    def _state(self, arrays: Arrays, applied: Action, ages_s: dict[str, float]) -> Arrays:
        config = self._config
        if not self._readings:  # an episode starts with its first reading repeated, and with the safe action
            self._readings.extend([arrays] * config.history)
            self._actions.extend([self._safe] * config.actions)
        self._readings.appendleft(arrays)
        if config.history > 1:
            arrays = {name: np.stack([reading[name] for reading in self._readings]) for name in arrays}
        added: Arrays = {}
        if config.actions:
            added["actions"] = np.stack([_as_array(action) for action in self._actions])
        if config.applied:
            added["applied"] = _as_array(applied)
        if config.age_limit_s is not None:
            added |= {f"{name}.age_s": np.array(age_s, np.float32) for name, age_s in ages_s.items()}
        for name in added.keys() & arrays.keys():
            raise BadInput(f"The observation has a key {name!r}, which [perception] adds to the state. Rename it.")
        return arrays | added
