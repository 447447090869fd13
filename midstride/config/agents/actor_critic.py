"""The `[agent]` table of `actor-critic`, and its builder."""

import math
from typing import Annotated

import numpy as np
from gymnasium.spaces import Box
from numpy.random import Generator
from pydantic import Field

from midstride.actors.policy import Policy, Problem
from midstride.config.agents import shared_linear as linear
from midstride.config.settings import AgentSettings, Duration, PastInState, Share
from midstride.learners.builder import AgentBuilder
from midstride.learners.learner import Learner
from midstride.runtime.arrays import Array, Weights
from midstride.runtime.errors import BadInput

Sigma = Annotated[float, Field(gt=0)] | list[Annotated[float, Field(gt=0)]]
"""One for all parts of the action, or one for each."""


class ActorCriticSettings(AgentSettings):
    states = "features"

    trace: Duration | None = None
    trace_delay: Duration = 0.0
    by_clock: bool = True
    noise_time: Duration | None = None
    boredom: linear.Bonus = 0.0
    step_size: linear.StepSize = 0.1
    critic_step_size: linear.StepSize = 1.0
    average_reward_step_size: Share = 0.0
    sigma: Sigma | None = None
    min_sigma: Sigma | None = None

    def adapt_past(self, past: PastInState) -> PastInState:
        if not self.trace_delay:
            return past
        if past.actions or past.applied:
            raise BadInput(
                "With actions in the state, the critic reports their worth at once, and a delayed trace misses it. "
                "Set perception.actions = 0 and applied = false, or remove agent.trace_delay."
            )
        return past._replace(actions=0)

    def builder(self, problem: Problem, rng: Generator) -> AgentBuilder:
        return ActorCriticBuilder(self, problem)


class ActorCriticBuilder(AgentBuilder):
    states = "features"

    def __init__(self, keys: ActorCriticSettings, problem: Problem) -> None:
        from midstride.actors.linear import ActionScale

        space = problem.action_space
        if not isinstance(space, Box) or not space.is_bounded():
            raise BadInput(
                f"actor-critic needs actions in a bounded Box, and this world has {space}. "
                'For Discrete actions use agent.kind = "sarsa" or "dqn".'
            )
        width = space.high.astype(float) - space.low
        sigma = _for_each_part("sigma", keys.sigma, np.where(width > 0, width / 4, 1.0))
        min_sigma = _for_each_part("min_sigma", keys.min_sigma, sigma / 40)
        if (min_sigma > sigma).any():
            raise BadInput(f"agent.min_sigma is above agent.sigma, which is {sigma.tolist()}. Lower it.")
        self._keys = keys
        self._problem = problem
        self._scale = ActionScale(space, sigma, min_sigma)
        self._shape = linear.table_shape(problem, 1 + 2 * len(sigma))
        self._timing = linear.timing(keys, problem)
        self._noise_periods = linear.noise_periods(keys.noise_time, problem)

    def make_policy(self, greedy: bool) -> Policy:
        from midstride.actors.linear import Gaussian

        if greedy:
            return Gaussian(self._scale, explore=False)
        return Gaussian(self._scale, math.exp(-1 / self._noise_periods) if self._noise_periods else 0.0)

    def make_learner(self) -> Learner:
        from midstride.learners.linear.actor_critic import ActorCritic
        from midstride.learners.linear.exploration import Boredom

        keys, problem = self._keys, self._problem
        w = np.zeros(self._shape)
        if keys.boredom:
            w[:, 0] = linear.unseen_value(keys.boredom, problem) / problem.state_size
        step_sizes = (keys.critic_step_size, keys.step_size, keys.average_reward_step_size)
        return ActorCritic(w, self._scale, self._timing, step_sizes, Boredom(keys.boredom, len(w), problem.period_s))

    def example_weights(self) -> Weights:
        return {"w": np.zeros(self._shape), "_updates": np.zeros(1, np.int64)}


def _for_each_part(key: str, given: float | list[float] | None, default: Array) -> Array:
    if isinstance(given, list) and len(given) != len(default):
        raise BadInput(
            f"agent.{key} has {len(given)} numbers for {len(default)} parts of the action. Give one, or all."
        )
    return default if given is None else np.full(len(default), given, float)
