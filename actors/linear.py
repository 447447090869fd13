"""Policies that are linear in binary features. A table is the case of one active feature."""

from math import exp, log, pi, sqrt
from typing import Any

import numpy as np
from gymnasium.spaces import Box
from numpy.random import Generator

from midstride.actors.nets.compiled import kernel
from midstride.runtime.arrays import Array, Weights
from midstride.runtime.experience import Choice

_ROOT_TWO_PI = sqrt(2 * pi)
_LONGEST_HOLD = 20
"""In multiples of the exploration time. The tail is heavy, and a robot must get its turn again."""


@kernel
def row_sums(table: Array, state: Array) -> Array:
    """The sum of the active features' rows."""
    sums = np.empty(table.shape[1])
    for column in range(len(sums)):
        total = 0.0
        for row in state:
            total += table[np.uint32(row), column]
        sums[column] = total
    return sums


def _values(table: Array, state: Array) -> list[float]:
    return (table[state.item()] if len(state) == 1 else row_sums(table, state)).tolist()  # type: ignore[no-any-return]


def epsilon_greedy(values: list[float], epsilon: float, rng: Generator) -> tuple[int, float, bool]:
    """An index, its probability with ties shared, and whether it was drawn at random."""
    best, draw = max(values), rng.random()
    ties = values.count(best)
    if explored := draw < epsilon:
        index = min(int(draw / epsilon * len(values)), len(values) - 1)
    elif ties == 1:
        index = values.index(best)
    else:
        index = [at for at, value in enumerate(values) if value == best][int(rng.random() * ties)]
    return index, epsilon / len(values) + (values[index] == best) * (1 - epsilon) / ties, explored


class EpsilonGreedy:
    """Reads action values from `q`, and ε from `_epsilon`.

    With `hold_periods` above 0, a random action is held for a heavy-tailed (Lomax) time of about that mean. Such
    holds start more rarely, so that ε remains the share of time spent exploring.
    """

    choose_s = 3e-6

    def __init__(self, explore: bool = True, hold_periods: float = 0.0) -> None:
        self._explore = explore
        self._hold_periods = hold_periods
        self._longest = 1 + int(_LONGEST_HOLD * hold_periods)
        self._mean_hold = 1 + float(np.sum((1 + np.arange(1, self._longest) / hold_periods) ** -2))

    def begin_episode(self) -> None:
        pass

    def choose(self, weights: Weights, state: Array, rng: Generator) -> Choice:
        epsilon = weights["_epsilon"].item() if self._explore else 0.0
        if self._longest > 1:
            epsilon /= epsilon + (1 - epsilon) * self._mean_hold
        action, probability, explored = epsilon_greedy(_values(weights["q"], state), epsilon, rng)
        if explored and self._longest > 1:
            return Choice(action, log(probability), min(1 + int(self._hold_periods * rng.pareto(2)), self._longest))
        return Choice(action, log(probability))


class SkipGreedy:
    """TempoRL: an ε-greedy action from `q`, then an ε-greedy hold for that action from `skip`.

    A row of `skip` holds, for each action in turn, the values of holding it for 1 to `max_hold` periods.
    """

    choose_s = 5e-6

    def __init__(self, max_hold: int, explore: bool = True) -> None:
        self._max_hold = max_hold
        self._explore = explore

    def begin_episode(self) -> None:
        pass

    def choose(self, weights: Weights, state: Array, rng: Generator) -> Choice:
        epsilon = weights["_epsilon"].item() if self._explore else 0.0
        action, probability, _ = epsilon_greedy(_values(weights["q"], state), epsilon, rng)
        values = _values(weights["skip"], state)[action * self._max_hold : (action + 1) * self._max_hold]
        if self._explore:
            return Choice(action, log(probability), 1 + epsilon_greedy(values, epsilon, rng)[0])
        # Equally good holds are learned through different sums, so they tie only up to rounding.
        good = max(values) - 1e-9 * abs(max(values))
        return Choice(action, log(probability), max(hold for hold, value in enumerate(values, 1) if value >= good))


class ActionScale:
    """Where a Gaussian policy's units lie in a Box: zero is the midpoint, and one is the initial σ, which is its most.

    `reach` is the distance to either bound in those units, and `log_floor` the logarithm of the least σ.
    """

    def __init__(self, space: Box, sigma: Array, min_sigma: Array) -> None:
        self.low, self.high = space.low.astype(float), space.high.astype(float)
        self.centre = (self.low + self.high) / 2
        self.sigma = sigma
        self.reach = (self.high - self.low) / 2 / sigma
        self.log_floor = np.log(min_sigma / sigma)


class Gaussian:
    """AC-S's policy. A row of `w` is the critic's weight, then a mean's and a log σ's for each part of the action.

    The noise follows n ← c·n + √(1 − c²)·ξ, for c = `correlation`, and `log_probability` is the density of the
    unclipped action given the noise before it. `extras` begins as a row of `w` does, with a 0 for the critic: it is
    that log density's gradient times σ²·√(1 − c²), which for c = 0 is AC-S's a − μ and (a − μ)² − σ². Then come the
    mean σ and the weights' `_updates`.
    """

    choose_s = 4e-6

    def __init__(self, scale: ActionScale, correlation: float = 0.0, explore: bool = True) -> None:
        columns = (scale.low, scale.high, scale.centre, scale.sigma, scale.log_floor)
        self._parts: list[Any] = np.column_stack(columns).tolist()
        self._correlation = correlation
        self._explore = explore
        self._noise: list[float] = []

    def begin_episode(self) -> None:
        self._noise = []

    def choose(self, weights: Weights, state: Array, rng: Generator) -> Choice:
        sums = _values(weights["w"], state)
        before = self._noise
        kept = self._correlation if before else 0.0
        fresh = sqrt(1 - kept * kept)
        action, noises, extras, density, sigmas = [], [], [0.0], 0.0, 0.0
        for part, (low, high, centre, unit, log_floor) in enumerate(self._parts):
            mean, log_sigma = sums[1 + 2 * part], sums[2 + 2 * part]
            sigma = 1.0 if log_sigma > 0 else exp(log_sigma if log_sigma > log_floor else log_floor)
            draw = rng.standard_normal() if self._explore else 0.0
            noise = kept * before[part] + fresh * draw if kept else draw
            value = centre + unit * (mean + sigma * noise)
            action.append(low if value < low else high if value > high else value)
            noises.append(noise)
            extras += (sigma * draw, sigma * sigma * (draw * noise - fresh))
            sigmas += sigma
            density -= 0.5 * draw * draw + log(_ROOT_TWO_PI * unit * sigma * fresh)
        self._noise = noises
        extras += (sigmas / len(noises), weights["_updates"].item())
        return Choice(np.array(action, np.float32), density, 1, 0, np.array(extras))
