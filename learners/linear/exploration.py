"""The parts of exploration that a learner owns, so that they are checkpointed: ε's schedule, and a count bonus."""

from dataclasses import dataclass, field
from math import sqrt

import numpy as np

from midstride.actors.nets.compiled import kernel
from midstride.runtime.arrays import Array
from midstride.runtime.experience import Transition


@dataclass
class EpsilonSchedule:
    """ε, moving in a straight line from `start` to `end` over `length` episodes, or seconds of world time."""

    start: float
    end: float | None = None
    length: float = 1.0
    in_seconds: bool = False
    progress: float = 0.0
    value: float = field(init=False)
    published: Array = field(init=False)
    """`value` as the weight `_epsilon`. Replaced, never written to."""

    def __post_init__(self) -> None:
        self.seek(self.progress)

    def seek(self, progress: float) -> None:
        self.progress = progress
        end = self.start if self.end is None else self.end
        self.value = end + (self.start - end) * max(0.0, 1 - progress / self.length)
        self.published = np.array([self.value])

    def advance(self, step: Transition) -> None:
        if self.end is not None and (self.in_seconds or step.next_choice is None):
            self.seek(self.progress + (step.elapsed_s if self.in_seconds else 1))


@kernel
def target_probability(values: Array, action: int, epsilon: float) -> float:
    """The probability of `action` under the ε-greedy policy for `values`, [actions], with ties shared."""
    best = values.max()
    ties = 0
    for value in values:
        if value == best:
            ties += 1
    return epsilon / len(values) + ((1 - epsilon) / ties if values[action] == best else 0.0)


@kernel
def expected_value(values: Array, epsilon: float) -> float:
    """The mean of `values`, [actions], under the ε-greedy policy."""
    expected: float = (1 - epsilon) * values.max() + epsilon * values.mean()
    return expected


class Boredom:
    """A count-based exploration bonus, as in MBIE-EB (Strehl and Littman 2008).

    Each period earns `bonus`/√N, where N counts the periods spent in the state's least visited feature.
    """

    def __init__(self, bonus: float, features: int, period_s: float) -> None:
        self._bonus = bonus
        self._period_s = period_s
        self.visits = np.zeros(features if bonus else 0)

    def reward(self, step: Transition) -> float:
        """Count the visit to the next state, and return the step's reward with the bonus."""
        if not self._bonus or step.elapsed_s <= 0:
            return step.reward
        periods = step.elapsed_s / self._period_s
        self.visits[step.next_state] += periods
        return step.reward + self._bonus * periods / sqrt(max(1.0, self.visits.take(step.next_state).min()))

    def restore(self, visits: Array) -> None:
        if len(visits) == len(self.visits):  # the bonus may have been switched on or off since
            self.visits[:] = visits
