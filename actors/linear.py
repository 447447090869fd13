"""Policies that are linear in binary features. A table is the case of one active feature."""

from math import exp, log, pi, sqrt

import numpy as np
from gymnasium.spaces import Box
from numpy.random import Generator

from midstride.actors.nets.compiled import kernel
from midstride.actors.policy import Policy
from midstride.actors.saved_state import check_version, versioned
from midstride.runtime.arrays import Array, Arrays, Weights
from midstride.runtime.experience import Choice

_STATE_VERSION = 1
_ROOT_TWO_PI = sqrt(2 * pi)
_LONGEST_HOLD = 20
"""In multiples of the mean hold. Without a limit, a heavy-tailed hold could keep one random action for ever."""


@kernel
def row_sums(table: Array, state: Array) -> Array:
    """The sum, [columns], of the rows of `table`, [features, columns], that `state` lists as active."""
    sums = np.empty(table.shape[1])
    for column in range(len(sums)):
        total = 0.0
        for row in state:
            total += table[np.uint32(row), column]
        sums[column] = total
    return sums


def _values(table: Array, state: Array) -> list[float]:
    """`row_sums` as a list, which for a few actions is quicker to work on than an array."""
    sums = table[state.item()] if len(state) == 1 else row_sums(table, state)
    values: list[float] = sums.tolist()
    return values


def epsilon_greedy(values: list[float], epsilon: float, rng: Generator) -> tuple[int, float, bool]:
    """Draw an index ε-greedily, breaking ties at random.

    Returns the index, its probability, and whether it was drawn to explore.
    """
    best = max(values)
    ties = values.count(best)
    draw = rng.random()
    explored = draw < epsilon
    if explored:
        index = min(int(draw / epsilon * len(values)), len(values) - 1)
    elif ties == 1:
        index = values.index(best)
    else:
        tied = [index for index, value in enumerate(values) if value == best]
        index = tied[int(rng.random() * ties)]
    probability = epsilon / len(values)
    if values[index] == best:
        probability += (1 - epsilon) / ties
    return index, probability, explored


class EpsilonGreedy(Policy):
    """Reads action values from the weight "q", [features, actions], and ε from "_epsilon".

    With `hold_periods` above 0, a random action is held for a heavy-tailed (Lomax) time of about that mean. Such
    holds start more rarely, so that ε remains the share of time spent exploring.
    """

    choose_s = 3e-6

    def __init__(self, explore: bool = True, hold_periods: float = 0.0) -> None:
        self._explore = explore
        self._hold_periods = hold_periods
        self._longest = 1 + int(_LONGEST_HOLD * hold_periods)
        self._mean_hold = 1 + float(np.sum((1 + np.arange(1, self._longest) / hold_periods) ** -2))

    def choose(self, weights: Weights, state: Array, rng: Generator) -> Choice:
        epsilon = weights["_epsilon"].item() if self._explore else 0.0
        if self._longest > 1:
            epsilon /= epsilon + (1 - epsilon) * self._mean_hold
        action, probability, explored = epsilon_greedy(_values(weights["q"], state), epsilon, rng)
        if explored and self._longest > 1:
            hold = min(1 + int(self._hold_periods * rng.pareto(2)), self._longest)
            return Choice(action, log(probability), hold)
        return Choice(action, log(probability))

    def save(self) -> Arrays:
        return {}


class SkipGreedy(Policy):
    """Tabular TempoRL's policy: an ε-greedy action from the weight "q", then an ε-greedy hold for it from "skip".

    A row of "skip" holds, for each action in turn, the values of holding it for 1 to `max_hold` periods.
    """

    choose_s = 5e-6

    def __init__(self, max_hold: int, explore: bool = True) -> None:
        self._max_hold = max_hold
        self._explore = explore

    def choose(self, weights: Weights, state: Array, rng: Generator) -> Choice:
        epsilon = weights["_epsilon"].item() if self._explore else 0.0
        action, probability, _ = epsilon_greedy(_values(weights["q"], state), epsilon, rng)
        values = _values(weights["skip"], state)[action * self._max_hold : (action + 1) * self._max_hold]
        if self._explore:
            index, _, _ = epsilon_greedy(values, epsilon, rng)
            return Choice(action, log(probability), 1 + index)
        # Take the longest of the best holds. They are learned through different sums, so they tie only up to rounding.
        good = max(values) - 1e-9 * abs(max(values))
        return Choice(action, log(probability), max(hold for hold, value in enumerate(values, 1) if value >= good))

    def save(self) -> Arrays:
        return {}


class ActionScale:
    """The units of a Gaussian policy's actions: 0 is the Box's midpoint, and 1 is the initial and largest σ.

    `sigma` and `min_sigma` are [action parts], in the device's units. In the policy's units, `reach` is the distance
    to either bound, and `log_floor` is the logarithm of the least σ.
    """

    def __init__(self, space: Box, sigma: Array, min_sigma: Array) -> None:
        self.low = space.low.astype(float)
        self.high = space.high.astype(float)
        self.centre = (self.low + self.high) / 2
        self.sigma = sigma
        self.reach = (self.high - self.low) / 2 / sigma
        self.log_floor = np.log(min_sigma / sigma)


class Gaussian(Policy):
    """The actor-critic's policy (Degris, Pilarski and Sutton 2012): a Gaussian whose mean and log σ are linear.

    A row of the weight "w" is the critic's weight, then a mean's and a log σ's for each part of the action.

    The noise follows n ← c·n + √(1 − c²)·ξ, for c = `correlation` and a standard normal ξ. A choice's
    `log_probability` is the density of the unclipped action, given the noise before it. Its `extras` are:

    - the score, laid out as a row of "w", with 0 for the critic. It is the log density's gradient times
      σ²·√(1 − c²), which for c = 0 is the paper's a − μ and (a − μ)² − σ²;
    - the mean σ;
    - the weights' "_updates", from which the learner tells how old they were.
    """

    choose_s = 4e-6

    def __init__(self, scale: ActionScale, correlation: float = 0.0, explore: bool = True) -> None:
        columns = (scale.low, scale.high, scale.centre, scale.sigma, scale.log_floor)
        self._parts: list[list[float]] = np.column_stack(columns).tolist()
        self._correlation = correlation
        self._explore = explore
        self._noise: list[float] = []
        """Of each part in the last choice. It is empty at an episode's start."""

    def begin_episode(self) -> None:
        self._noise = []

    def choose(self, weights: Weights, state: Array, rng: Generator) -> Choice:
        # Plain floats, and comparisons in place of min and max: for a few parts, calls would take most of the time.
        sums = _values(weights["w"], state)
        last_noise = self._noise
        kept = self._correlation if last_noise else 0.0
        fresh = sqrt(1 - kept * kept)
        action = []
        noises = []
        extras = [0.0]
        log_density = 0.0
        sigma_sum = 0.0
        for part, (low, high, centre, unit, log_floor) in enumerate(self._parts):
            mean = sums[1 + 2 * part]
            log_sigma = sums[2 + 2 * part]
            if log_sigma > 0:
                log_sigma = 0.0
            elif not log_sigma > log_floor:
                log_sigma = log_floor
            sigma = exp(log_sigma)
            draw = rng.standard_normal() if self._explore else 0.0
            noise = kept * last_noise[part] + fresh * draw if kept else draw
            value = centre + unit * (mean + sigma * noise)
            if value < low:
                value = low
            elif value > high:
                value = high
            action.append(value)
            noises.append(noise)
            extras += (sigma * draw, sigma * sigma * (draw * noise - fresh))
            sigma_sum += sigma
            log_density -= 0.5 * draw * draw + log(_ROOT_TWO_PI * unit * sigma * fresh)
        self._noise = noises
        extras += (sigma_sum / len(noises), weights["_updates"].item())
        return Choice(np.array(action, np.float32), log_density, 1, 0, np.array(extras))

    def save(self) -> Arrays:
        return versioned(_STATE_VERSION, {"noise": np.array(self._noise)})

    def restore(self, saved: Arrays) -> None:
        check_version(self, saved, _STATE_VERSION)
        self._noise = saved["noise"].tolist()
