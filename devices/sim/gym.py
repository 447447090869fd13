"""A Gymnasium environment as a device: one step for each reading, with the newest action."""

import gc
import math
import weakref
from collections.abc import Callable

from numpy.random import Generator

from midstride.devices.device import Device, Sample, SpaceValue
from midstride.devices.device import GymEnv as GymEnv
from midstride.devices.sim.gym_mistakes import check_result, check_spaces, refuse_old_api, reward_of
from midstride.devices.sim.gym_period import UnclearPeriod, step_length_s
from midstride.devices.spaces import Actions, action_copier, observation_copier
from midstride.devices.usable_parts import usable_parts
from midstride.runtime.durations import Nanos
from midstride.runtime.errors import BadInput

_CHECKED_STEPS = 5
"""A full check would slow the control path, so later steps get one only if their result cannot be used."""


class GymDevice(Device):
    """The environment gets a copy of each action, in the types that its space samples, and may keep or change it.

    Args:
        make: gives the environment. The device must be its only holder, so that `close` can release it.
        keep_text: whether readings hold the observation's text, for a perception function.
    """

    hardware = False

    def __init__(self, make: Callable[[], GymEnv], keep_text: bool = False) -> None:
        self.env = make()
        """Until `close`."""
        self._was_reset = False
        self.unclear_period: UnclearPeriod | None = None
        """The question for the user, if the environment's figures disagree."""
        try:
            check_spaces(self.env)
            self.observation_space, self.notices = usable_parts(self.env.observation_space, keep_text)
            self.action_space = self.env.action_space
            actions = Actions(self.action_space, None, hardware=False)
            self.period_s = self._own_period_s()
        except BaseException:
            self.close()
            raise
        spec = self.env.spec
        self.episode_steps: float = spec.max_episode_steps if spec and spec.max_episode_steps else math.inf
        """The environment's own limit."""
        self._copy_observation = observation_copier(self.observation_space)
        self._copy_action = action_copier(self.action_space)
        self._action: SpaceValue = actions.for_device(actions.safe)
        self._first_sample: Sample | None = None
        self._steps_to_check = _CHECKED_STEPS

    def reset(self, now: Nanos, rng: Generator) -> None:
        try:
            result = self.env.reset(seed=None if self._was_reset else int(rng.integers(2**31)))
        except (TypeError, ValueError) as error:
            refuse_old_api(self.env, "reset", error)
            raise
        self._was_reset = True
        check_result(self.env, "reset", result, self.observation_space)
        self._first_sample = Sample(result[0])

    def write(self, now: Nanos, action: SpaceValue) -> None:
        self._action = action

    def read(self, now: Nanos) -> Sample | None:
        if self._first_sample is not None:
            sample = self._first_sample
            self._first_sample = None
            return sample
        env = self.env
        try:
            result = env.step(self._copy_action(self._action))
        except (TypeError, ValueError) as error:
            refuse_old_api(env, "step", error)
            raise
        if self._steps_to_check or type(result) is not tuple or len(result) != 5:
            self._steps_to_check = max(self._steps_to_check - 1, 0)
            check_result(env, "step", result, self.observation_space)
        observation, reward, terminated, truncated, _ = result
        try:
            observation = self._copy_observation(observation)
        except (BadInput, LookupError, TypeError, ValueError):
            check_result(env, "step", result, self.observation_space)
            raise
        if not isinstance(reward, float):
            reward = reward_of(env, reward)
        return Sample(observation, reward, terminated, truncated)

    def halt(self) -> None:
        """A simulator moves only when it is read."""

    def close(self) -> None:
        """Calls the environment's `close` only if it was reset. Collecting it closes its sockets and files too."""
        if not hasattr(self, "env"):
            return
        reference = weakref.ref(self.env.unwrapped)
        try:
            if self._was_reset:
                self.env.close()
        finally:
            del self.env
        if reference() is not None:  # it may be in a reference cycle
            gc.collect()

    def _own_period_s(self) -> float | None:
        try:
            return step_length_s(self.env)
        except UnclearPeriod as question:
            self.unclear_period = UnclearPeriod(str(question))  # without the traceback, which holds the environment
            return None
