"""A Gymnasium environment that shows its variables, so that a copy of it in another process can start where it is.

Its variables are the numbers, arrays and lists of numbers that it holds, directly or in plain objects and dicts.
"""

import copy
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Box, Discrete, Space, flatten

from midstride.devices.sim.models import BYSTANDERS
from midstride.runtime.arrays import Array
from midstride.runtime.errors import BadInput, explain

Place = tuple[Any, ...]
"""The number of a layer, counted from the outermost wrapper, and then the names that lead to a value."""
_EPISODES, _STEPS, _DEPTH = 8, 40, 3
_EXACT = 2**24  # states travel as float32


class _Variable(NamedTuple):
    place: Place
    form: type
    dtype: Any
    shape: tuple[int, ...]
    span: slice


class _States(Box):
    """Most made-up values of an environment's variables would be nonsense to it, so the sample is a real state."""

    def __init__(self, example: Array) -> None:
        super().__init__(-np.inf, np.inf, example.shape, np.float32)
        self._example = example

    def sample(self, *_: Any, **__: Any) -> Array:
        return self._example.astype(np.float32)


class ExposedState(gymnasium.Wrapper[Any, Any, Any, Any]):
    """The observation is the flattened one, then the variables. They are found and checked by trials on a copy."""

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        super().__init__(env)
        if not isinstance(env.action_space, Discrete):
            raise BadInput(f"world.reveal needs discrete actions, and this world has {env.action_space}. Remove it.")
        self._first_action = int(env.action_space.start)
        self.random = False
        """Whether a step's outcome was seen to vary."""
        try:
            self._twin = copy.deepcopy(env)
            self._find_variables()
            self.observation_space = _States(self._check())
        except Exception as error:
            raise BadInput(
                f"{type(env.unwrapped).__name__} cannot be copied to plan with: {explain(error).rstrip('.')}. "
                'Write its step function, and set agent.model = "my_model.py:step".'
            ) from error

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        observation, details = self.env.reset(**options)
        return self._state(self.env, observation).astype(np.float32), details

    def step(self, action: Any) -> Any:
        observation, *rest = self.env.step(action)
        return self._state(self.env, observation).astype(np.float32), *rest

    def simulate(self, state: Array, action: int) -> tuple[Array, Any, bool]:
        """A model's step function. It moves only the copy, which has random numbers of its own."""
        layers = _layers(self._twin)
        for place in self._unset:
            _holder(layers, place)[place[-1]] = None
        for place, form, dtype, shape, span in self._variables:
            array = state[span].astype(dtype).reshape(shape)
            _holder(layers, place)[place[-1]] = array if form is np.ndarray else form(array.tolist())
        observation, reward, terminated, *_ = self._twin.step(action + self._first_action)
        return self._state(self._twin, observation), reward, terminated

    def _state(self, env: gymnasium.Env[Any, Any], observation: Any) -> Array:
        layers = _layers(env)
        values: list[Any] = [np.ravel(_holder(layers, it.place)[it.place[-1]]) for it in self._variables]
        return np.concatenate([np.asarray(flatten(env.observation_space, observation)), *values], dtype=float)

    def _roam(self) -> Iterator[tuple[int | None, Any, Any, bool]]:
        """Seeded random episodes of the copy: the action, or None for a reset, and what came of it."""
        twin, rng = self._twin, np.random.default_rng(0)
        for episode in range(_EPISODES):
            yield None, twin.reset(seed=episode)[0], 0.0, False
            for action in rng.integers(self.env.action_space.n, size=_STEPS).tolist():  # type: ignore[attr-defined]
                observation, reward, terminated, truncated, _ = twin.step(action + self._first_action)
                yield action, observation, reward, terminated
                if terminated or truncated:
                    break

    def _find_variables(self) -> None:
        moments = [dict(_numbers(dict(enumerate(_layers(self._twin))), ())) for _ in self._roam()]
        start = len(flatten(self._twin.observation_space, self._twin.reset(seed=0)[0]))
        self._variables: list[_Variable] = []
        self._unset = [place for place, (_, first) in moments[0].items() if first is None]
        """Such as the last action. A copy that keeps them from one trial to the next may be misled."""
        for place, (_, first) in moments[0].items():
            forms, values = zip(*(moment.get(place, (None, None)) for moment in moments), strict=True)
            if any(value is None or value.shape != first.shape for value in values):
                continue
            seen = np.array(values)
            whole, changes = seen.dtype.kind != "f", bool((seen != first).any())
            if whole and np.abs(seen).max(initial=0) > _EXACT:
                if changes:
                    raise BadInput(f"its {place[-1]} holds whole numbers above {_EXACT:,}")
            elif changes or (whole and not first.ndim):  # a flag or a counter may change only late in an episode
                form = forms[-1] if first.ndim else type(seen[0].item())
                self._variables.append(
                    _Variable(place, form, seen.dtype, first.shape, slice(start, start + first.size))
                )
                start += first.size

    def _check(self) -> Array:
        """Repeat each step of the trials, out of order and from its state alone. Returns a first state."""
        inner, steps, before = self._twin.unwrapped, [], None
        for action, observation, reward, terminated in self._roam():
            state = self._state(self._twin, observation)
            if action is not None and before:
                steps.append((*before, action, np.append(state, (reward, terminated))))
            before = inner.np_random.bit_generator.state, state

        def repeats(state: Array, action: int, outcome: Array) -> bool:
            return np.allclose(np.hstack(self.simulate(state, action)), outcome, equal_nan=True)

        for random, *step in reversed(steps):
            inner.np_random.bit_generator.state = random
            if not repeats(*step):
                raise BadInput("its steps depend on more than its np_random and its numbers and arrays of fixed size")
            self.random = self.random or not repeats(*step)
        return steps[0][1]


def _layers(env: Any) -> list[Any]:
    layers = []
    while isinstance(env, gymnasium.Wrapper):
        layers += [env] * (type(env) not in BYSTANDERS)
        env = env.env
    return [*layers, env]


def _holder(layers: list[Any], place: Place) -> dict[Any, Any]:
    holder: dict[Any, Any] = vars(layers[place[0]])
    for name in place[1:-1]:
        holder = holder[name] if isinstance(holder[name], dict) else vars(holder[name])
    return holder


def _numbers(holder: dict[Any, Any], above: Place) -> Iterator[tuple[Place, tuple[type, Any]]]:
    """Where each number or None is, with its type and a copy as an array."""
    for name, value in holder.items():
        place = (*above, name)
        if above and (not isinstance(name, str) or name in ("env", "metadata", "_np_random", "_np_random_seed")):
            continue
        if value is None:
            yield place, (type(value), None)
        elif isinstance(value, int | float | np.generic | np.ndarray | list | tuple):
            with suppress(ValueError):  # a ragged list
                if (array := np.array(value)).dtype.kind in "biuf":
                    yield place, (type(value), array)
        elif len(place) <= _DEPTH and not (isinstance(value, Space | EnvSpec | type(np)) or callable(value)):
            yield from _numbers(value if isinstance(value, dict) else getattr(value, "__dict__", {}), place)
