"""Weight tables with a row for each binary feature."""

import numpy as np
from gymnasium.spaces import Discrete

from midstride.actors.policy import Problem
from midstride.learners.wild_values import WildValueFilter
from midstride.runtime.arrays import Array, Arrays
from midstride.runtime.errors import BadInput

MOST_WEIGHTS = 8_000_000
"""Each worker holds a copy, and each checkpoint writes one."""
_REWARDS_PER_VALUE = 10.0


def zeros(problem: Problem, columns: int) -> Array:
    assert problem.features is not None
    if problem.features * columns > MOST_WEIGHTS:
        raise BadInput(
            f"{problem.features:,} features with {columns:,} weights each are more than a table's {MOST_WEIGHTS:,}. "
            'Use fewer tiles, tilings or frames in [perception], or a network: agent.kind = "dqn" or "sac".'
        )
    return np.zeros((problem.features, columns))


def reset(table: Array, initial_row: Array, changed: Array) -> None:
    """Put every row back as it began, and add those that differed to the row set `changed`."""
    rows = np.flatnonzero((table != initial_row).any(1))
    table[rows] = initial_row
    rows = rows[changed[1, rows] == 0]
    places = int(changed[0, -1]) + np.arange(len(rows))
    changed[0, places] = rows
    changed[1, rows] = places + 1
    changed[0, -1] += len(rows)


def restore_screen(screen: WildValueFilter, saved: Arrays, values: Array, initial: Array) -> None:
    """Where the checkpoint has no bounds, the learned values tell roughly how large rewards are."""
    if not screen.restore(saved):
        largest = float(np.abs(values - initial).max())
        screen.rewards.assume(largest / _REWARDS_PER_VALUE, largest)


def action_values(problem: Problem, agent: str, initial_value: float = 0.0) -> Array:
    """A column for each action, in which the rows of any state sum to `initial_value`."""
    if not isinstance(problem.action_space, Discrete):
        raise BadInput(
            f"{agent} needs Discrete actions, and this world has {problem.action_space}. "
            'Use agent.kind = "actor-critic" or "sac".'
        )
    table = zeros(problem, int(problem.action_space.n))
    if initial_value:
        table += initial_value / problem.state_size
    return table
