"""The `[agent]` table of `sarsa`, `expected-sarsa` and `q-learning`, and their builder."""

from typing import Self

import numpy as np
from numpy.random import Generator
from pydantic import model_validator

from midstride.actors.policy import Policy, Problem
from midstride.config.agents import shared_linear as linear
from midstride.config.settings import AgentSettings, Duration, PastInState, PositiveDuration, Share
from midstride.learners.builder import AgentBuilder
from midstride.learners.learner import Learner
from midstride.runtime.arrays import Weights


class TdSettings(AgentSettings):
    states = "features"

    epsilon: Share = 0.1
    final_epsilon: Share | None = None
    epsilon_episodes: linear.Episodes | None = None
    epsilon_time: PositiveDuration | None = None
    trace: Duration | None = None
    trace_delay: Duration = 0.0
    by_clock: bool = True
    noise_time: Duration | None = None
    boredom: linear.Bonus = 0.0
    step_size: linear.StepSize = 0.3
    initial_value: float = 0.0
    target_epsilon: Share | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        linear.check_epsilon_schedule(self)
        if self.target_epsilon is not None and self.kind != "expected-sarsa":
            raise ValueError(f'{self.kind} has a fixed target policy. For target_epsilon use kind = "expected-sarsa".')
        return self

    def adapt_past(self, past: PastInState) -> PastInState:
        # An eligibility trace that is shaped to the delay stands in for the actions in flight.
        return past._replace(actions=past.actions or 0) if self.trace_delay else past

    def builder(self, problem: Problem, rng: Generator) -> AgentBuilder:
        return TdBuilder(self, problem)


class TdBuilder(AgentBuilder):
    states = "features"

    def __init__(self, keys: TdSettings, problem: Problem) -> None:
        self._keys = keys
        self._problem = problem
        self._shape = linear.action_values_shape(problem, keys.kind)
        self._timing = linear.timing(keys, problem)
        self._hold_periods = linear.noise_periods(keys.noise_time, problem)

    def make_policy(self, greedy: bool) -> Policy:
        from midstride.actors.linear import EpsilonGreedy

        return EpsilonGreedy(explore=False) if greedy else EpsilonGreedy(hold_periods=self._hold_periods)

    def make_learner(self) -> Learner:
        from midstride.learners.linear.exploration import Boredom
        from midstride.learners.linear.td import TemporalDifference

        keys, problem = self._keys, self._problem
        q = linear.new_table(self._shape, problem, keys.initial_value + linear.unseen_value(keys.boredom, problem))
        return TemporalDifference(
            q,
            self._timing,
            keys.step_size,
            linear.epsilon_schedule(keys),
            Boredom(keys.boredom, len(q), problem.period_s),
            sampled=keys.kind == "sarsa",
            target_epsilon=0.0 if keys.kind == "q-learning" else keys.target_epsilon,
        )

    def example_weights(self) -> Weights:
        return {"q": np.zeros(self._shape), "_epsilon": np.ones(1)}
