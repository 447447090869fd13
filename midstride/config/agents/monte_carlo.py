"""The `[agent]` table of `monte-carlo`, and its builder."""

from typing import Annotated, Literal, Self

import numpy as np
from numpy.random import Generator
from pydantic import model_validator

from midstride.actors.policy import Policy, Problem
from midstride.config.agents import shared_linear as linear
from midstride.config.settings import AgentSettings, Duration, PositiveDuration, Share, Word
from midstride.learners.builder import AgentBuilder
from midstride.learners.learner import Learner
from midstride.runtime.arrays import Weights
from midstride.runtime.errors import BadInput


class MonteCarloSettings(AgentSettings):
    states = "features"

    epsilon: Share = 0.1
    final_epsilon: Share | None = None
    epsilon_episodes: linear.Episodes | None = None
    epsilon_time: PositiveDuration | None = None
    step_size: Share = 0.05
    initial_value: float = 0.0
    target_epsilon: Share | None = None
    sampling: Annotated[Literal["weighted", "ordinary"], Word] | None = None
    noise_time: Duration | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        linear.check_epsilon_schedule(self)
        return self

    def builder(self, problem: Problem, rng: Generator) -> AgentBuilder:
        return MonteCarloBuilder(self, problem)


class MonteCarloBuilder(AgentBuilder):
    states = "features"

    def __init__(self, keys: MonteCarloSettings, problem: Problem) -> None:
        self._keys = keys
        self._problem = problem
        self._off_policy = keys.sampling is not None or keys.target_epsilon is not None
        if self._off_policy and keys.noise_time:
            raise BadInput(
                "Importance sampling needs every action to be possible at every step, and a held one is not. "
                "Remove agent.noise_time, or use q-learning."
            )
        self._shape = linear.action_values_shape(problem, keys.kind)
        self._hold_periods = 0.0 if self._off_policy else linear.noise_periods(keys.noise_time, problem)

    def make_policy(self, greedy: bool) -> Policy:
        from midstride.actors.linear import EpsilonGreedy

        return EpsilonGreedy(explore=False) if greedy else EpsilonGreedy(hold_periods=self._hold_periods)

    def make_learner(self) -> Learner:
        from midstride.learners.linear.discounts import Timing
        from midstride.learners.linear.monte_carlo import MonteCarlo

        keys, problem = self._keys, self._problem
        return MonteCarlo(
            linear.new_table(self._shape, problem, keys.initial_value),
            Timing(problem.period_s, problem.horizon_s),
            keys.step_size,
            linear.epsilon_schedule(keys),
            target_epsilon=(keys.target_epsilon or 0.0) if self._off_policy else None,
            weighted=keys.sampling != "ordinary",
        )

    def example_weights(self) -> Weights:
        return {"q": np.zeros(self._shape), "_epsilon": np.ones(1)}
