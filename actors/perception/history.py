"""From observations to states: the user's function, history, and tile coding or a table index."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Space, Tuple

from midstride.runtime.arrays import Action, Array, finite
from midstride.runtime.durations import SECOND, Nanos
from midstride.runtime.errors import BadInput
from midstride.runtime.messages import Command, Observation, State, build
from midstride.runtime.node import Context, Handler

if TYPE_CHECKING:
    from midstride.actors.perception.tiles import TileCoder

MAX_STATE_SIZE = 2**20
MAX_TABLE_ROWS = 2**22


@dataclass(frozen=True)
class PerceptionConfig:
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


def _counts(space: Space[Any]) -> list[tuple[int, int]] | None:
    """The first value and number of values of each part of a discrete space; None if any part is continuous."""
    if isinstance(space, Discrete):
        return [(int(space.start), int(space.n))]
    if isinstance(space, MultiDiscrete):
        return list(zip(space.start.ravel().tolist(), space.nvec.ravel().tolist(), strict=True))
    if isinstance(space, MultiBinary):
        return [(0, 2)] * prod(space.shape)
    if isinstance(space, Dict | Tuple):
        parts = [_counts(part) for part in (space.values() if isinstance(space, Dict) else space)]
        return None if None in parts else [count for part in parts for count in part or ()]
    return None


def _numbers(value: Any) -> Any:
    """The parts of a discrete value, in `_counts`' order."""
    if type(value) is int:
        return (value,)
    if isinstance(value, np.ndarray):
        return value.ravel()
    return [number for part in (value.values() if isinstance(value, dict) else value) for number in _numbers(part)]


class Perception:
    """A state is [observations, newest first; chosen actions, newest first; the applied action; the age].

    In vectors and tiles, discrete values are one-hot. An episode starts with its first observation repeated, and
    with the safe action.
    """

    wild = False
    """Whether the last reading was far beyond the tiles' range, or outside its discrete space."""
    _tiles: "TileCoder | None" = None
    _discrete: list[tuple[int, int]] | None = None

    def __init__(
        self, recipe: PerceptionConfig, observations: Space[Any], actions: "Box | Discrete[Any]", safe: Action
    ) -> None:
        self._recipe, self._observations, self._safe = recipe, observations, safe
        counts = None if recipe.function else _counts(observations)
        if not isinstance(observations, Discrete):  # the world has checked that
            self._discrete = counts
        acts = recipe.actions + recipe.applied
        self._table = bool(
            recipe.features
            and counts
            and recipe.tilings is None
            and recipe.age_limit_s is None
            and (isinstance(actions, Discrete) or not acts)
        )
        self._flatten = self._flattener()
        self._one_hot = np.eye(actions.n, dtype=np.float32) if acts and isinstance(actions, Discrete) else None
        if self._table:
            self._seen, self._act, self._one_hot = len(counts or ()), 1, None
        else:
            self._seen, self._act = len(self._flatten(_example(observations))), spaces.flatdim(actions)
        self._actions_at = self._seen * recipe.history
        self._applied_at = self._actions_at + self._act * recipe.actions
        self.size = self._applied_at + self._act * recipe.applied + (recipe.age_limit_s is not None)
        if not 0 < self.size <= MAX_STATE_SIZE:
            raise BadInput(
                f"A state would hold {self.size:,} values; it needs 1 to {MAX_STATE_SIZE:,}. "
                "Change perception.function or perception.history."
            )
        self._plain = self.size == self._seen
        self._vector = np.zeros(self.size, np.float32)
        self._fresh = True
        self.features: int | None = None
        self._encode: Callable[[Any], Array] | None = None
        if self._table:
            self._index((counts or []) * recipe.history + (_counts(actions) or []) * acts)
        elif recipe.features:
            self._tile(actions)

    def begin_episode(self) -> None:
        self._fresh = True

    def chosen(self, action: Action) -> None:
        vector, start, width = self._vector, self._actions_at, self._act
        if finite(action):
            vector[start + width : self._applied_at] = vector[start : self._applied_at - width]
            vector[start : start + width] = self._action(action)

    def perceive(self, observation: Any, applied: Action, age_s: float) -> Array | None:
        """A new array, or None if the reading is outside its discrete space or the user's function gave NaN."""
        if self._discrete:
            parts = zip(_numbers(observation), self._discrete, strict=True)
            self.wild = any(not first <= number < first + count for number, (first, count) in parts)
            if self.wild:
                return None
        seen, recipe = self._flatten(observation), self._recipe
        if len(seen) != self._seen:
            raise BadInput(f"perception.function gave {len(seen)} values after {self._seen}. It must keep one length.")
        if not self._table and not finite(seen):
            self.wild = False
            return None
        if self._plain:
            return self._features(self._encode, seen) if self._encode else seen
        vector, width = self._vector, self._seen
        if self._fresh:
            self._fresh = False
            vector[: self._actions_at].reshape(recipe.history, -1)[:] = seen
            if recipe.actions:
                vector[self._actions_at : self._applied_at].reshape(recipe.actions, -1)[:] = self._action(self._safe)
        vector[width : self._actions_at] = vector[: self._actions_at - width]
        vector[:width] = seen
        if recipe.applied:
            vector[self._applied_at : self._applied_at + self._act] = self._action(applied)
        if recipe.age_limit_s is not None:
            vector[-1] = age_s
        return self._features(self._encode, vector) if self._encode else vector.copy()

    def _features(self, encode: Callable[[Any], Array], vector: Array) -> Array:
        active = encode(vector)
        if self._tiles:
            self.wild = 0 <= self._tiles.first_wild < self._seen
        return active

    def _action(self, action: Action) -> Any:
        return action if self._one_hot is None else self._one_hot[action]

    def _flattener(self) -> Callable[[Any], Any]:
        function, space = self._recipe.function, self._observations
        if self._table:
            return _numbers
        if function:
            return lambda observation: np.array(function(observation), np.float32).ravel()
        if isinstance(space, Box):
            ready = space.dtype == np.float32 and len(space.shape) == 1
            return (lambda observation: observation) if ready else lambda value: value.astype(np.float32).ravel()
        return lambda observation: np.asarray(spaces.flatten(space, observation), np.float32)

    def _index(self, counts: list[tuple[int, int]]) -> None:
        self.size, self.features = 1, prod(count for _, count in counts)
        if self.features > MAX_TABLE_ROWS:
            raise BadInput(f"A table would need over {MAX_TABLE_ROWS:,} rows. Set perception.tilings to use tiles.")

        def index(numbers: Any) -> Array:
            row = 0
            for number, (first, count) in zip(numbers, counts, strict=True):
                row = row * count + int(number) - first
            return np.array((row,), np.int32)

        self._encode = index

    def _tile(self, actions: "Box | Discrete[Any]") -> None:
        from midstride.actors.perception.tiles import TileCoder  # numba takes long to import

        recipe, seen, act = self._recipe, self._seen, self._act
        bounds = []
        for side in ("low", "high"):
            given = getattr(recipe, side)
            if given is None and not recipe.function:
                given = getattr(spaces.flatten_space(self._observations), side)
            if given is None or len(given) != seen or not (np.abs(np.array(given, float)) < 1e30).all():
                raise BadInput(
                    f"Tile coding needs a finite range for each of the {seen} observed values. "
                    f"Set perception.low and perception.high to lists of {seen} numbers."
                )
            acted = np.tile(getattr(spaces.flatten_space(actions), side), recipe.actions + recipe.applied)
            age = [] if recipe.age_limit_s is None else [recipe.age_limit_s * (side == "high")]
            bounds.append(np.concatenate([np.tile(given, recipe.history), acted, age]))
        if (bounds[0] > bounds[1]).any():
            raise BadInput("perception.low is above perception.high. Swap them.")
        # Each moment is tiled jointly: its observation, and the action chosen just before it.
        groups = []
        for lag in range(max(recipe.history, recipe.actions)):
            observed = min(lag, recipe.history - 1) * seen
            acted_at = self._actions_at + lag * act
            groups.append(
                [*range(observed, observed + seen), *range(acted_at, acted_at + act * (lag < recipe.actions))]
            )
        groups[0] += range(self._applied_at, self.size)
        self._encode = self._tiles = coder = TileCoder(bounds[0], bounds[1], groups, recipe.tilings or 10, recipe.tiles)
        self.size, self.features = coder.active, coder.features


def _example(space: Space[Any]) -> Any:
    space.seed(0)
    return space.sample()


class PerceptionNode:
    """The node. It takes commands too if the state holds chosen actions."""

    outputs = (State,)

    def __init__(self, context: Context, perception: Perception, cost_ns: Nanos) -> None:
        self.handlers: dict[type, Handler] = {Observation: self._on_observation, Command: self._on_command}
        self._context, self._perception, self._cost_ns = context, perception, cost_ns
        self._episode = -1
        self._last: State | None = None

    def gauges(self) -> dict[str, Any]:
        return {}

    def close(self) -> None:
        pass

    def _on_command(self, command: Command) -> None:
        if command.action is not None and command.episode == self._episode:
            self._perception.chosen(command.action)

    def _on_observation(self, observation: Observation) -> None:
        episode, tick_ns, read_ns, reward_total, ending, gaps, greedy, applied, value = observation
        if episode != self._episode:
            self._episode, self._last = episode, None
            self._perception.begin_episode()
        elif self._last and self._last.ending:
            self._context.send(self._last)
            return
        self._context.spend(self._cost_ns)
        state = self._perception.perceive(value, applied, (tick_ns - read_ns) / SECOND if tick_ns > read_ns else 0.0)
        if self._perception.wild:
            self._context.counts["wild_readings"] += 1
        elif state is None:
            self._context.counts["states_not_finite"] += 1
        if state is None:
            if ending:  # the ending must still be answered, but nothing may be learned from it
                self._context.send(State(episode, tick_ns, read_ns, reward_total, ending, -1, greedy, np.empty(0)))
            return
        self._last = last = build(State, (episode, tick_ns, read_ns, reward_total, ending, gaps, greedy, state))
        self._context.send(last)
