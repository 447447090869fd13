"""The settings of the agents that learn over a table or tiles."""

import math
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import numpy as np
from gymnasium.spaces import Box
from numpy.random import Generator
from pydantic import Field, model_validator

from midstride.actors.policy import Problem
from midstride.config.settings import AgentSettings, Duration, PositiveDuration, Share, Table, Word
from midstride.learners.learner import Agent
from midstride.runtime.arrays import Array
from midstride.runtime.errors import BadInput

if TYPE_CHECKING:
    from midstride.learners.linear.discounts import Timing
    from midstride.learners.linear.exploration import Schedule

StepSize = Annotated[float, Field(gt=0, le=1)]
Spread = Annotated[float, Field(gt=0)] | list[Annotated[float, Field(gt=0)]]

_DEFAULT_LAMBDA = 0.7
_HARDWARE_EXPLORATION_S = 0.1
_MOST_PERIODS = 10_000


class EpsilonKeys(Table):
    """ε, and optionally a straight line from it to `final_epsilon`."""

    epsilon: Share = 0.1
    final_epsilon: Share | None = None
    epsilon_episodes: Annotated[int, Field(gt=0)] | None = None
    epsilon_time: PositiveDuration | None = None

    @model_validator(mode="after")
    def _whole_schedule(self) -> Self:
        lengths = (self.epsilon_episodes is not None) + (self.epsilon_time is not None)
        if lengths != (self.final_epsilon is not None):
            raise ValueError("a schedule needs final_epsilon, and one of epsilon_episodes and epsilon_time.")
        return self

    def schedule(self) -> "Schedule":
        from midstride.learners.linear.exploration import Schedule

        length = self.epsilon_time or self.epsilon_episodes or 1.0
        return Schedule(self.epsilon, self.final_epsilon, length, in_seconds=self.epsilon_time is not None)


class TraceKeys(Table):
    """The replacements for waiting."""

    trace: Duration | None = None
    trace_delay: Duration = 0.0
    by_clock: bool = True
    noise_time: Duration | None = None
    boredom: Annotated[float, Field(ge=0)] = 0.0

    def timing(self, problem: Problem) -> "Timing":
        from midstride.learners.linear.discounts import Timing

        _periods("trace_delay", self.trace_delay, problem)
        trace_s = -problem.period_s / math.log(_DEFAULT_LAMBDA) if self.trace is None else self.trace
        return Timing(problem.period_s, problem.horizon_s, trace_s, self.trace_delay, self.by_clock)

    def novelty(self, problem: Problem) -> float:
        """What the bonus makes an unseen state worth. Values start this much higher, or seen states would look best."""
        return self.boredom * min(problem.horizon_s / problem.period_s, _MOST_PERIODS)


def _periods(key: str, seconds: float, problem: Problem) -> float:
    if seconds > _MOST_PERIODS * problem.period_s:
        raise BadInput(f"agent.{key} is longer than {_MOST_PERIODS:,} periods. Shorten it.")
    return seconds / problem.period_s


def _exploration_periods(seconds: float | None, problem: Problem) -> float:
    default = _HARDWARE_EXPLORATION_S if problem.hardware else 0.0
    return _periods("noise_time", default if seconds is None else seconds, problem)


class TdSettings(TraceKeys, EpsilonKeys, AgentSettings):
    """`sarsa`, `expected-sarsa` and `q-learning`."""

    states = "features"

    step_size: StepSize = 0.3
    initial_value: float = 0.0
    target_epsilon: Share | None = None

    @model_validator(mode="after")
    def _target_is_free(self) -> Self:
        if self.target_epsilon is not None and self.kind != "expected-sarsa":
            raise ValueError(f'{self.kind} has a fixed target policy. For target_epsilon use kind = "expected-sarsa".')
        return self

    def build(self, problem: Problem, rng: Generator) -> Agent:
        from midstride.actors.linear import EpsilonGreedy
        from midstride.learners.linear.exploration import Boredom
        from midstride.learners.linear.tables import action_values
        from midstride.learners.linear.td import TemporalDifference

        q = action_values(problem, self.kind, self.initial_value + self.novelty(problem))
        learner = TemporalDifference(
            q,
            self.timing(problem),
            self.step_size,
            self.schedule(),
            Boredom(self.boredom, len(q), problem.period_s),
            sampled=self.kind == "sarsa",
            target_epsilon=0.0 if self.kind == "q-learning" else self.target_epsilon,
        )
        policy = EpsilonGreedy(hold_periods=_exploration_periods(self.noise_time, problem))
        return Agent(policy, learner, EpsilonGreedy(explore=False))


class MonteCarloSettings(EpsilonKeys, AgentSettings):
    """`monte-carlo`. It is off-policy if it has `sampling` or `target_epsilon`."""

    states = "features"

    step_size: Share = 0.05
    initial_value: float = 0.0
    target_epsilon: Share | None = None
    sampling: Annotated[Literal["weighted", "ordinary"], Word] | None = None
    noise_time: Duration | None = None

    def build(self, problem: Problem, rng: Generator) -> Agent:
        from midstride.actors.linear import EpsilonGreedy
        from midstride.learners.linear.discounts import Timing
        from midstride.learners.linear.monte_carlo import MonteCarlo
        from midstride.learners.linear.tables import action_values

        off_policy = self.sampling is not None or self.target_epsilon is not None
        if off_policy and self.noise_time:
            raise BadInput(
                "Importance sampling needs every action to be possible at every step, and a held one is not. "
                "Remove agent.noise_time, or use q-learning."
            )
        learner = MonteCarlo(
            action_values(problem, self.kind, self.initial_value),
            Timing(problem.period_s, problem.horizon_s),
            self.step_size,
            self.schedule(),
            target_epsilon=(self.target_epsilon or 0.0) if off_policy else None,
            weighted=self.sampling != "ordinary",
        )
        policy = EpsilonGreedy(hold_periods=0 if off_policy else _exploration_periods(self.noise_time, problem))
        return Agent(policy, learner, EpsilonGreedy(explore=False))


class ActorCriticSettings(TraceKeys, AgentSettings):
    """`actor-critic`."""

    states = "features"

    step_size: StepSize = 0.1
    critic_step_size: StepSize = 1.0
    average_reward_step_size: Share = 0.0
    sigma: Spread | None = None
    min_sigma: Spread | None = None

    def build(self, problem: Problem, rng: Generator) -> Agent:
        from midstride.actors.linear import ActionScale, Gaussian
        from midstride.learners.linear.actor_critic import ActorCritic
        from midstride.learners.linear.exploration import Boredom
        from midstride.learners.linear.tables import zeros

        space = problem.action_space
        if not isinstance(space, Box) or not space.is_bounded():
            raise BadInput(
                f"actor-critic needs actions in a bounded Box, and this world has {space}. "
                'For Discrete actions use agent.kind = "sarsa" or "dqn".'
            )
        width = space.high.astype(float) - space.low
        sigma = _each("sigma", self.sigma, np.where(width > 0, width / 4, 1.0))
        min_sigma = _each("min_sigma", self.min_sigma, sigma / 40)
        if (min_sigma > sigma).any():
            raise BadInput(f"agent.min_sigma is above agent.sigma, which is {sigma.tolist()}. Lower it.")
        scale = ActionScale(space, sigma, min_sigma)
        w = zeros(problem, 1 + 2 * len(sigma))
        if self.boredom:
            w[:, 0] = self.novelty(problem) / problem.state_size
        step_sizes = (self.critic_step_size, self.step_size, self.average_reward_step_size)
        learner = ActorCritic(
            w, scale, self.timing(problem), step_sizes, Boredom(self.boredom, len(w), problem.period_s)
        )
        periods = _exploration_periods(self.noise_time, problem)
        return Agent(
            Gaussian(scale, math.exp(-1 / periods) if periods else 0.0), learner, Gaussian(scale, explore=False)
        )


def _each(key: str, given: Any, default: Array) -> Array:
    if isinstance(given, list) and len(given) != len(default):
        raise BadInput(
            f"agent.{key} has {len(given)} numbers for {len(default)} parts of the action. Give one, or all."
        )
    return default if given is None else np.full(len(default), given, float)
