"""Key types, checks and parts that the agents over a table or tiles share."""

import math
from typing import TYPE_CHECKING, Annotated, Protocol

import numpy as np
from gymnasium.spaces import Discrete
from pydantic import Field

from midstride.actors.policy import Problem
from midstride.runtime.arrays import Array
from midstride.runtime.errors import BadInput

if TYPE_CHECKING:
    from midstride.learners.linear.discounts import Timing
    from midstride.learners.linear.exploration import EpsilonSchedule

MOST_WEIGHTS = 8_000_000
"""In one table. The actor holds a copy, and each checkpoint writes one."""
_DEFAULT_LAMBDA = 0.7  # for one period
_HARDWARE_NOISE_S = 0.1
_MOST_PERIODS = 10_000

StepSize = Annotated[float, Field(gt=0, le=1)]
Episodes = Annotated[int, Field(gt=0)]
Bonus = Annotated[float, Field(ge=0)]


class EpsilonKeys(Protocol):
    """ε, and optionally a straight line from it to `final_epsilon`."""

    epsilon: float
    final_epsilon: float | None
    epsilon_episodes: int | None
    epsilon_time: float | None


class TraceKeys(Protocol):
    """The keys of eligibility traces, with times in seconds."""

    trace: float | None
    trace_delay: float
    by_clock: bool


def check_epsilon_schedule(keys: EpsilonKeys) -> None:
    """For a pydantic validator, so it raises ValueError."""
    lengths = [length for length in (keys.epsilon_episodes, keys.epsilon_time) if length is not None]
    if len(lengths) != (0 if keys.final_epsilon is None else 1):
        raise ValueError("a schedule needs final_epsilon, and one of epsilon_episodes and epsilon_time.")


def epsilon_schedule(keys: EpsilonKeys) -> "EpsilonSchedule":
    from midstride.learners.linear.exploration import EpsilonSchedule

    length = keys.epsilon_time or keys.epsilon_episodes or 1.0
    return EpsilonSchedule(keys.epsilon, keys.final_epsilon, length, in_seconds=keys.epsilon_time is not None)


def timing(keys: TraceKeys, problem: Problem) -> "Timing":
    from midstride.learners.linear.discounts import Timing

    _in_periods("trace_delay", keys.trace_delay, problem)
    trace_s = -problem.period_s / math.log(_DEFAULT_LAMBDA) if keys.trace is None else keys.trace
    return Timing(problem.period_s, problem.horizon_s, trace_s, keys.trace_delay, keys.by_clock)


def unseen_value(bonus: float, problem: Problem) -> float:
    """What the count bonus makes an unseen state worth. Values start this much higher, or seen ones would look best."""
    return bonus * min(problem.horizon_s / problem.period_s, _MOST_PERIODS)


def noise_periods(noise_time_s: float | None, problem: Problem) -> float:
    """For how many periods exploration keeps its direction."""
    if noise_time_s is None:
        noise_time_s = _HARDWARE_NOISE_S if problem.hardware else 0.0
    return _in_periods("noise_time", noise_time_s, problem)


def table_shape(problem: Problem, columns: int) -> tuple[int, int]:
    """A row for each feature. Raises BadInput if that is too large."""
    if problem.features is None:
        raise BadInput('An agent over a table or tiles needs features. Give your builder class states = "features".')
    if problem.features * columns > MOST_WEIGHTS:
        raise BadInput(
            f"{problem.features:,} features with {columns:,} weights each are more than a table's {MOST_WEIGHTS:,}. "
            'Use fewer tiles, tilings or frames in [perception], or a network: agent.kind = "dqn" or "sac".'
        )
    return problem.features, columns


def action_values_shape(problem: Problem, agent: str) -> tuple[int, int]:
    """A column for each action. `agent` is the name to use in a refusal."""
    if not isinstance(problem.action_space, Discrete):
        raise BadInput(
            f"{agent} needs Discrete actions, and this world has {problem.action_space}. "
            'Use agent.kind = "actor-critic" or "sac".'
        )
    return table_shape(problem, int(problem.action_space.n))


def new_table(shape: tuple[int, int], problem: Problem, initial_value: float) -> Array:
    """A table in which the rows of any state sum to `initial_value`."""
    table = np.zeros(shape)
    if initial_value:  # otherwise its memory stays untouched until it is used
        table += initial_value / problem.state_size
    return table


def _in_periods(key: str, seconds: float, problem: Problem) -> float:
    if seconds > _MOST_PERIODS * problem.period_s:
        raise BadInput(f"agent.{key} is longer than {_MOST_PERIODS:,} periods. Shorten it.")
    return seconds / problem.period_s
