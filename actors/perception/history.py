"""From observations to flat states: the user's function, history, and tile coding or a table index."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces
from gymnasium.spaces import Box, Discrete, Space

from midstride.actors.perception.discrete import TableIndex, discrete_parts, discrete_ranges, is_outside
from midstride.actors.perception.no_echo import NoEcho, Range
from midstride.runtime.arrays import Action, Array, finite
from midstride.runtime.durations import Nanos
from midstride.runtime.errors import BadInput
from midstride.runtime.messages import Fields
from midstride.runtime.readings import Captured

if TYPE_CHECKING:
    from midstride.actors.perception.tiles import TileCoder

MAX_STATE_SIZE = 2**20
_DEFAULT_TILINGS = 10


@dataclass(frozen=True)
class PerceptionConfig:
    """The `[perception]` table, with its defaults filled in."""

    function: Callable[[Any], Any] | None = None
    history: int = 1
    """Observations in a state, the newest included."""
    actions: int = 0
    """Chosen actions in a state."""
    applied: bool = False
    """Whether the action in force at the device is in the state."""
    age_limit_s: float | None = None
    """If set, the reading's age in seconds is in the state. Tiles cover ages up to this."""
    features: bool = False
    tilings: int | None = None
    """None gives a table where all is discrete, and 10 tilings elsewhere."""
    tiles: int = 10
    low: Sequence[float] | None = None
    high: Sequence[float] | None = None
    extend_tiles: bool = False
    flatten: bool = True


def example_observation(space: Space[Any]) -> object:
    space.seed(0)
    return space.sample()


class Perception:
    """A state is [observations, newest first; chosen actions, newest first; the applied action; the age].

    In vectors and tiles, discrete values are one-hot. An episode starts with its first observation repeated, and
    with the safe action.
    """

    state_spec = None
    """Only dict states have one."""

    def __init__(
        self, config: PerceptionConfig, observations: Space[Any], actions: "Box | Discrete[Any]", safe: Action
    ) -> None:
        self.wild = False
        """Whether the last reading was far beyond the tiles' range, or outside its discrete space."""
        self._config = config
        self._observations = observations
        self._safe = safe
        ranges = None if config.function else discrete_ranges(observations)
        self._ranges_to_check = None if isinstance(observations, Discrete) else ranges  # the world checks a Discrete
        self._actions_held = config.actions + (1 if config.applied else 0)
        countable = bool(ranges) and (isinstance(actions, Discrete) or not self._actions_held)
        self._is_table = config.features and countable and config.tilings is None and config.age_limit_s is None
        self._flatten = self._flattener()
        self._one_hot: Array | None = None
        if self._is_table:
            self._observation_size = len(ranges or ())
            self._action_size = 1
        else:
            self._observation_size = len(self._flatten(example_observation(observations)))
            self._action_size = spaces.flatdim(actions)
            if self._actions_held and isinstance(actions, Discrete):
                self._one_hot = np.eye(actions.n, dtype=np.float32)
        self._lay_out_vector()
        self._no_echo = NoEcho(self._observation_size, self._declared_range)
        self.features: int | None = None
        """The number of binary features, if a state is the indices of the active ones."""
        self._encode: Callable[[Array], Array] | None = None
        self._tiles: TileCoder | None = None
        if self._is_table:
            table = TableIndex((ranges or []) * config.history + (discrete_ranges(actions) or []) * self._actions_held)
            self._encode = table.encode
            self.size = 1
            self.features = table.rows
        elif config.features:
            self._encode = self._tiles = self._tile_coder(actions)
            self.size = self._tiles.active
            self.features = self._tiles.features

    def begin_episode(self) -> None:
        self._fresh = True

    def chosen(self, action: Action) -> None:
        """Take note of a command on its way to the world."""
        vector, start, width = self._vector, self._actions_at, self._action_size
        if finite(action):
            vector[start + width : self._applied_at] = vector[start : self._applied_at - width]
            vector[start : start + width] = self._action_values(action)

    def perceive(
        self, observation: object, applied: Action, age_s: float, tick_ns: Nanos = 0, captured_ns: Captured = None
    ) -> Array | None:
        """A new array of shape [size], or None for a reading outside its discrete space or a NaN from the function."""
        if self._ranges_to_check:
            self.wild = is_outside(observation, self._ranges_to_check)
            if self.wild:
                return None
        seen = self._flatten(observation)
        if len(seen) != self._observation_size:
            raise BadInput(
                f"perception.function gave {len(seen)} values after {self._observation_size}. It must keep one length."
            )
        if not self._is_table and (self._no_echo.seen or not finite(seen)):
            filled = self._no_echo.fill(seen)
            if filled is None:
                self.wild = False
                return None
            seen = filled
        vector = seen if self._observation_only else self._shift_in(seen, applied, age_s)
        if self._encode is None:
            return seen if self._observation_only else vector.copy()
        active = self._encode(vector)
        if self._tiles:
            self.wild = 0 <= self._tiles.first_wild < self._observation_size
        return active

    def save(self) -> Fields:
        return {"vector": self._vector, "fresh": self._fresh, "no_echo": self._no_echo.save()}

    def restore(self, saved: Fields) -> None:
        self._vector[:] = saved["vector"]
        self._fresh = saved["fresh"]
        self._no_echo.restore(saved.get("no_echo"))

    def _declared_range(self) -> Range:
        """Of the observed values: the settings', or else the space's."""
        config = self._config
        box = None if config.function else _flat_box(self._observations)
        low = config.low if config.low is not None or box is None else box.low
        high = config.high if config.high is not None or box is None else box.high
        return low, high

    def _lay_out_vector(self) -> None:
        config = self._config
        self._actions_at = self._observation_size * config.history
        self._applied_at = self._actions_at + self._action_size * config.actions
        self.size = self._actions_at + self._action_size * self._actions_held
        if config.age_limit_s is not None:
            self.size += 1
        if not 0 < self.size <= MAX_STATE_SIZE:
            raise BadInput(
                f"A state would hold {self.size:,} values; it needs 1 to {MAX_STATE_SIZE:,}. "
                "Change perception.function or perception.history."
            )
        self._observation_only = self.size == self._observation_size
        self._vector = np.zeros(self.size, np.float32)
        self._fresh = True

    def _shift_in(self, seen: Array, applied: Action, age_s: float) -> Array:
        config, vector, width = self._config, self._vector, self._observation_size
        if self._fresh:
            self._fresh = False
            vector[: self._actions_at].reshape(config.history, -1)[:] = seen
            if config.actions:
                chosen = vector[self._actions_at : self._applied_at].reshape(config.actions, -1)
                chosen[:] = self._action_values(self._safe)
        vector[width : self._actions_at] = vector[: self._actions_at - width]
        vector[:width] = seen
        if config.applied:
            vector[self._applied_at : self._applied_at + self._action_size] = self._action_values(applied)
        if config.age_limit_s is not None:
            vector[-1] = age_s
        return vector

    def _action_values(self, action: Action) -> Action:
        return action if self._one_hot is None else self._one_hot[action]

    def _flattener(self) -> Callable[[Any], Array]:
        function, space = self._config.function, self._observations
        if self._is_table:
            return discrete_parts
        if function:
            return lambda observation: np.array(function(observation), np.float32).ravel()
        if not isinstance(space, Box):
            return lambda observation: np.asarray(spaces.flatten(space, observation), np.float32)
        if space.dtype == np.float32 and len(space.shape) == 1:
            return lambda observation: observation
        return lambda observation: observation.astype(np.float32).ravel()

    def _tile_coder(self, actions: "Box | Discrete[Any]") -> "TileCoder":
        from midstride.actors.perception.tiles import TileCoder  # numba takes long to import

        config = self._config
        observed = None if config.function else _flat_box(self._observations)
        acted = _flat_box(actions)
        low = self._bound(config.low, observed.low if observed else None, acted.low, 0.0)
        high = self._bound(config.high, observed.high if observed else None, acted.high, config.age_limit_s or 0.0)
        if (low > high).any():
            raise BadInput("perception.low is above perception.high. Swap them.")
        tilings = config.tilings or _DEFAULT_TILINGS
        return TileCoder(low, high, self._tile_groups(), tilings, config.tiles, config.extend_tiles)

    def _bound(self, given: Sequence[float] | None, of_space: Array | None, of_actions: Array, age_s: float) -> Array:
        """One side of the whole vector's range."""
        config, size = self._config, self._observation_size
        bound = of_space if given is None else np.array(given, float)
        if bound is None or len(bound) != size or not (np.abs(bound.astype(float)) < 1e30).all():
            raise BadInput(
                f"Tile coding needs a finite range for each of the {size} observed values. "
                f"Set perception.low and perception.high to lists of {size} numbers."
            )
        age = [] if config.age_limit_s is None else [age_s]
        return np.concatenate([np.tile(bound, config.history), np.tile(of_actions, self._actions_held), age])

    def _tile_groups(self) -> list[list[int]]:
        """The places in the vector that are tiled jointly: each observation, with the action chosen just before it."""
        config, groups = self._config, []
        for lag in range(max(config.history, config.actions)):
            observed_at = min(lag, config.history - 1) * self._observation_size
            group = list(range(observed_at, observed_at + self._observation_size))
            if lag < config.actions:
                acted_at = self._actions_at + lag * self._action_size
                group += range(acted_at, acted_at + self._action_size)
            groups.append(group)
        groups[0] += range(self._applied_at, self.size)
        return groups


def _flat_box(space: Space[Any]) -> Box:
    flat = spaces.flatten_space(space)
    assert isinstance(flat, Box)
    return flat
