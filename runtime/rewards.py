"""Running totals of reward in which one huge value does not round away the ordinary ones after it."""

from math import inf
from typing import Any

Rewards = Any
"""A number, or an array of them."""
LARGE = 2.0**26
"""A total below this holds each reward to about 1e-8."""
_SWAMPING = 2.0**29
"""A reward this many times smaller than a total keeps fewer bits in it than a float32 has."""
_FEW = 10


def swamps(total: Rewards, reward: Rewards) -> Rewards:
    """Whether a running total is too large to hold this reward. For numbers, or arrays of them.

    The world then restarts `Observation.reward_total` from that reward, and marks a gap.
    """
    return (abs(total) > LARGE) & (reward != 0) & (abs(reward) < abs(total) / _SWAMPING)


def restarted(total_before: Rewards, total: Rewards, gaps_before: Rewards, gaps: Rewards) -> Rewards:
    """Whether `reward_total` restarted between two neighbouring observations. If so, it is itself the reward."""
    return (gaps != gaps_before) & swamps(total_before, total)


class HugeRewards:
    """Tells which rewards to leave out of a run's total: those far above all others, as long as they are rare."""

    def __init__(self) -> None:
        self._limit = LARGE
        self._ordinary = self._huge = 0
        self._smallest_huge = inf

    def is_huge(self, reward: float) -> bool:
        if abs(reward) <= self._limit:
            if reward:
                self._ordinary += 1
            return False
        self._huge += 1
        self._smallest_huge = min(self._smallest_huge, abs(reward))
        if self._huge > _FEW and 4 * self._huge > self._ordinary:  # so this is the task's own scale
            self._limit = self._smallest_huge * LARGE
            self._huge = 0
            self._smallest_huge = inf
        return True
