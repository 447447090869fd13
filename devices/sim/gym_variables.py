"""Finds, reads and writes the numbers that a Gymnasium environment holds, directly or in plain objects and dicts."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import ModuleType
from typing import NamedTuple, TypeAlias

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Space
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, RecordEpisodeStatistics, TimeLimit

from midstride.devices.device import SpaceValue
from midstride.devices.sim.gym import GymEnv
from midstride.runtime.arrays import Array

PASSIVE_WRAPPERS = (OrderEnforcing, PassiveEnvChecker, RecordEpisodeStatistics, TimeLimit)
"""Those that change no observation, action, reward or termination."""
_DEEPEST = 3
_SKIPPED = ("env", "metadata", "_np_random", "_np_random_seed")

Attributes: TypeAlias = dict[str, SpaceValue]


class Place(NamedTuple):
    """Where a value is kept."""

    layer: int
    """An index into `layers_of`."""
    names: tuple[str, ...]
    """The attributes or keys that lead to it."""

    def __str__(self) -> str:
        return ".".join(self.names)

    def get(self, layers: list[GymEnv]) -> SpaceValue:
        return self._holder(layers)[self.names[-1]]

    def set(self, layers: list[GymEnv], value: object) -> None:
        self._holder(layers)[self.names[-1]] = value

    def _holder(self, layers: list[GymEnv]) -> Attributes:
        holder = vars(layers[self.layer])
        for name in self.names[:-1]:
            holder = holder[name] if isinstance(holder[name], dict) else vars(holder[name])
        return holder


class HeldValue(NamedTuple):
    form: type
    """The type that the environment keeps it as, such as float or list."""
    array: Array | None
    """A copy of it. None if the value is None."""


def layers_of(env: GymEnv) -> list[GymEnv]:
    """The wrappers that are not passive, outermost first, and then the environment itself."""
    layers: list[GymEnv] = []
    while isinstance(env, gymnasium.Wrapper):
        if type(env) not in PASSIVE_WRAPPERS:
            layers.append(env)
        env = env.env
    return [*layers, env]


def held_values(env: GymEnv) -> dict[Place, HeldValue]:
    """Every number, array or list of numbers, and None that the environment holds now."""
    return {
        Place(index, names): value
        for index, layer in enumerate(layers_of(env))
        for names, value in _search(vars(layer), ())
    }


def _search(holder: Mapping[str, object], above: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], HeldValue]]:
    for name, value in holder.items():
        if not isinstance(name, str) or name in _SKIPPED:
            continue
        names = (*above, name)
        if value is None:
            yield names, HeldValue(type(value), None)
        elif isinstance(value, int | float | np.generic | np.ndarray | list | tuple):
            with suppress(ValueError):  # a ragged list
                array = np.array(value)
                if array.dtype.kind in "biuf":
                    yield names, HeldValue(type(value), array)
        elif len(names) < _DEEPEST and not (isinstance(value, Space | EnvSpec | ModuleType) or callable(value)):
            yield from _search(value if isinstance(value, dict) else getattr(value, "__dict__", {}), names)
