"""A Gymnasium environment that shows its variables, so that a copy of it in another process can start where it is."""

import copy
from collections.abc import Collection, Iterator
from typing import NamedTuple, SupportsFloat

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete, flatten

from midstride.devices.device import SpaceValue
from midstride.devices.sim.gym import GymEnv
from midstride.devices.sim.gym_variables import Attributes, HeldValue, Place, held_values, layers_of
from midstride.runtime.arrays import Array
from midstride.runtime.errors import BadInput, explain

_TRIAL_EPISODES = 8
_TRIAL_STEPS = 40
_LARGEST_EXACT = 2**24  # states travel as float32


class _Variable(NamedTuple):
    place: Place
    form: type
    dtype: np.dtype[np.generic]
    shape: tuple[int, ...]
    span: slice
    """Its part of the state."""


class _Constant(NamedTuple):
    place: Place
    value: SpaceValue

    def differs(self, layers: list[GymEnv]) -> bool:
        present = self.place.get(layers)
        # It runs in every simulated step, so the usual cases avoid `array_equal`, which takes 10 µs.
        if type(present) is float and type(self.value) is float and present == self.value:
            return False
        if np.asarray(present).tobytes() == np.asarray(self.value).tobytes():
            return False
        return present is None or not np.array_equal(present, self.value, equal_nan=True)


class _TrialStep(NamedTuple):
    action: int | None
    """None for a reset."""
    observation: SpaceValue
    reward: SupportsFloat
    terminated: bool


class _States(Box):
    """Most made-up values of an environment's variables would be nonsense to it, so the sample is a real state."""

    def __init__(self, example: Array) -> None:
        super().__init__(-np.inf, np.inf, example.shape, np.float32)
        self._example = example

    def sample(self, mask: None = None, probability: None = None) -> Array:
        return self._example.astype(np.float32)


class ExposedState(gymnasium.Wrapper[SpaceValue, SpaceValue, SpaceValue, SpaceValue]):
    """The observation is the flattened one, then the variables, which trial episodes on a copy find and check.

    Whole numbers and flags are always variables. A float or an array is one if it changes in the trials, or is named
    in `also`. The rest are left out as constants, and watched: if one changes after all, the copy would plan with a
    wrong value, so BadInput says what to add to `also`.

    `twin` is the copy. One that is made separately also shows up values that each instance draws for itself.
    """

    def __init__(self, env: GymEnv, also: Collection[str] = (), twin: GymEnv | None = None) -> None:
        super().__init__(env)
        if not isinstance(env.action_space, Discrete):
            raise BadInput(f"world.reveal needs discrete actions, and this world has {env.action_space}. Remove it.")
        self._first_action = int(env.action_space.start)
        self._action_count = int(env.action_space.n)
        self._also = list(also)
        self._variables: list[_Variable] = []
        self._constants: list[_Constant] = []
        self._none_at_reset: list[Place] = []
        """Such as the last action. A copy that keeps them from one simulated step to the next may be misled."""
        self.random = False
        """Whether a step's outcome was seen to vary."""
        try:
            self._twin = copy.deepcopy(env) if twin is None else twin
            self._find_variables()
            self.observation_space = _States(self._check_trials_repeat())
        except Exception as error:
            raise BadInput(
                f"{type(env.unwrapped).__name__} cannot be copied to plan with: {explain(error).rstrip('.')}. "
                'Write its step function, and set agent.model = "my_model.py:step".'
            ) from error
        self._refuse_unknown_names()

    def reset(self, *, seed: int | None = None, options: Attributes | None = None) -> tuple[Array, Attributes]:
        observation, info = self.env.reset(seed=seed, options=options)
        self._check_constants(layers_of(self.env))
        return self._state(self.env, observation).astype(np.float32), info

    def step(self, action: SpaceValue) -> tuple[Array, SupportsFloat, bool, bool, Attributes]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if not (terminated or truncated):  # nothing is planned from a last state
            self._check_constants(layers_of(self.env))
        return self._state(self.env, observation).astype(np.float32), reward, terminated, truncated, info

    def close(self) -> None:
        self._twin.close()
        super().close()

    def simulate(self, state: Array, action: int) -> tuple[Array, SupportsFloat, bool]:
        """A model's step function. It moves only the copy, which has random numbers of its own."""
        layers = layers_of(self._twin)
        for place in self._none_at_reset:
            place.set(layers, None)
        for place, form, dtype, shape, span in self._variables:
            array = state[span].astype(dtype).reshape(shape)
            place.set(layers, array if form is np.ndarray else form(array.tolist()))
        observation, reward, terminated, _, _ = self._twin.step(action + self._first_action)
        if terminated:
            for constant in self._constants:
                if constant.differs(layers):
                    constant.place.set(layers, copy.deepcopy(constant.value))
        else:
            self._check_constants(layers)
        return self._state(self._twin, observation), reward, terminated

    def _state(self, env: GymEnv, observation: SpaceValue) -> Array:
        layers = layers_of(env)
        values = [np.ravel(variable.place.get(layers)) for variable in self._variables]
        return np.concatenate([np.asarray(flatten(env.observation_space, observation)), *values], dtype=float)

    def _check_constants(self, layers: list[GymEnv]) -> None:
        changed = [str(constant.place) for constant in self._constants if constant.differs(layers)]
        if changed:
            listing = ", ".join(f'"{name}"' for name in self._also + changed)
            raise BadInput(
                f"{type(self.unwrapped).__name__}'s {', '.join(changed)} looked constant in trial episodes but is "
                f"not, so plans would use a wrong value. Set reveal_also = [{listing}] in [world]."
            )

    def _refuse_unknown_names(self) -> None:
        known = [str(variable.place) for variable in self._variables]
        known += [str(constant.place) for constant in self._constants]
        for name in self._also:
            if name not in known:
                raise BadInput(
                    f"world.reveal_also names {name!r}, which this world does not have. It has: {', '.join(known)}."
                )

    def _trials(self) -> Iterator[_TrialStep]:
        """Seeded random episodes of the copy."""
        rng = np.random.default_rng(0)
        for episode in range(_TRIAL_EPISODES):
            observation, _ = self._twin.reset(seed=episode)
            yield _TrialStep(None, observation, 0.0, False)
            for action in rng.integers(self._action_count, size=_TRIAL_STEPS).tolist():
                observation, reward, terminated, truncated, _ = self._twin.step(action + self._first_action)
                yield _TrialStep(action, observation, reward, terminated)
                if terminated or truncated:
                    break

    def _find_variables(self) -> None:
        snapshots = [held_values(self._twin) for _ in self._trials()]
        observation, _ = self._twin.reset(seed=0)
        start = len(flatten(self._twin.observation_space, observation))
        for place, (_, first) in snapshots[0].items():
            if first is None:
                self._none_at_reset.append(place)
                continue
            history = _history(place, first.shape, snapshots)
            if history is None:
                continue
            if self._is_variable(place, history):
                form = snapshots[-1][place].form if first.ndim else type(history[0].item())
                self._variables.append(
                    _Variable(place, form, history.dtype, first.shape, slice(start, start + first.size))
                )
                start += first.size
            else:
                self._constants.append(_Constant(place, copy.deepcopy(place.get(layers_of(self._twin)))))

    def _is_variable(self, place: Place, history: Array) -> bool:
        """`history` has the value at each moment of the trials, along its first axis."""
        varies = bool((history != history[0]).any()) or str(place) in self._also
        if history.dtype.kind == "f":
            return varies
        if np.abs(history).max(initial=0) > _LARGEST_EXACT:
            if varies:
                raise BadInput(f"its {place.names[-1]} holds whole numbers above {_LARGEST_EXACT:,}")
            return False
        return varies or history.ndim == 1  # a flag or a counter may change only late in an episode

    def _check_trials_repeat(self) -> Array:
        """Repeat each step of the trials, out of order and from its state alone. Returns a first state."""
        inner = self._twin.unwrapped
        steps = []
        before = None
        for action, observation, reward, terminated in self._trials():
            state = self._state(self._twin, observation)
            if action is not None and before is not None:
                steps.append((*before, action, np.append(state, (float(reward), terminated))))
            before = inner.np_random.bit_generator.state, state

        def repeats(state: Array, action: int, outcome: Array) -> bool:
            next_state, reward, terminated = self.simulate(state, action)
            return np.allclose(np.append(next_state, (float(reward), terminated)), outcome, equal_nan=True)

        for rng_state, state, action, outcome in reversed(steps):
            inner.np_random.bit_generator.state = rng_state
            if not repeats(state, action, outcome):
                raise BadInput("its steps depend on more than its np_random and its numbers and arrays of fixed size")
            self.random = self.random or not repeats(state, action, outcome)  # now with other random numbers
        _, first_state, _, _ = steps[0]
        return first_state


def _history(place: Place, shape: tuple[int, ...], snapshots: list[dict[Place, HeldValue]]) -> Array | None:
    """The value in each snapshot, stacked. None if it is ever missing, None or of another shape."""
    arrays = []
    for snapshot in snapshots:
        array = snapshot[place].array if place in snapshot else None
        if array is None or array.shape != shape:
            return None
        arrays.append(array)
    return np.array(arrays)
