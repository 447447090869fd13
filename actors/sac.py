"""SAC's policy: a Gaussian squashed by tanh into the action space.

The network's head gives the means, then the spreads. Learning sees actions in [-1, 1], whatever the device's units.
"""

import math
from collections.abc import Callable

import numpy as np
from gymnasium.spaces import Box
from numpy.random import Generator

from midstride.actors.nets.compiled import inner, kernel
from midstride.actors.nets.network import forward, forward_s, new_tape
from midstride.actors.nets.simd import at
from midstride.actors.perception.normaliser import normalise
from midstride.runtime.arrays import Action, Array, Weights
from midstride.runtime.experience import Choice

LOG_STD_LOW, LOG_STD_HIGH = -6.0, 1.0
_LOW, _RANGE = np.float32(LOG_STD_LOW), np.float32(LOG_STD_HIGH - LOG_STD_LOW)
_ODDS = np.float32(-LOG_STD_HIGH / LOG_STD_LOW)  # so that a spread of 0 is a deviation of 1
_HALF, _ONE, _TWO = np.float32(0.5), np.float32(1), np.float32(2)
_CONSTANT = np.float32(0.5 * math.log(2 * math.pi) + 2 * math.log(2))


class UnitScale:
    """Maps actions from the device's units into [-1, 1]. A part whose bounds are equal becomes 0."""

    def __init__(self, space: Box) -> None:
        low, high = space.low.astype(np.float64), space.high.astype(np.float64)
        self._middle, self._per_unit = (high + low) / 2, 2 / np.where(high > low, high - low, np.inf)

    def __call__(self, action: Action) -> Array:
        return (action - self._middle) * self._per_unit


class SacPolicy:
    """Needs the weights "actor" and "normaliser". `noise_memory` is the noise's correlation between two choices."""

    def __init__(self, layout: Array, space: Box, noise_memory: float = 0.0, greedy: bool = False) -> None:
        self._layout, self._tape = layout, new_tape(layout, 1)
        self._bounds = np.array([space.low, space.high], np.float64)
        self._memory, self._greedy = noise_memory, greedy
        self._noise, self._draws = np.zeros((2, len(space.low)), np.float32)
        self._next_memory = 0.0
        self.choose_s = 3e-6 + forward_s(layout)

    def begin_episode(self) -> None:
        self._next_memory = 0.0

    def choose(self, weights: Weights, state: Array, rng: Generator) -> Choice:
        """The log-probability is of the action in the device's units, and not conditional on earlier noise."""
        return self._chosen(rng, _choose, (self._layout, weights["actor"], weights["normaliser"], self._tape, state))

    def draw(self, weights: Weights, head: Array, rng: Generator) -> Choice:
        """As `choose`, from the output of a network that ran elsewhere."""
        return self._chosen(rng, _draw, (head,))

    def _chosen(self, rng: Generator, compute: Callable[..., float], given: tuple[Array, ...]) -> Choice:
        if not self._greedy:
            rng.standard_normal(dtype=np.float32, out=self._draws)
        action = np.empty(len(self._noise), np.float32)
        log_density = compute(*given, self._draws, self._next_memory, self._noise, self._bounds, action)
        self._next_memory = self._memory
        return Choice(action, 0.0 if self._greedy else log_density)


@kernel
def _choose(
    layout: Array, parameters: Array, normaliser: Array, tape: Array, state: Array,
    draws: Array, memory: float, noise: Array, bounds: Array, action: Array,
) -> float:  # fmt: skip
    normalise(normaliser, at(state, 0), at(tape, 0))
    forward(layout, parameters, tape)
    return _draw(tape[0, layout[-1]["writes"] :], draws, memory, noise, bounds, action)


@kernel
def _draw(head: Array, draws: Array, memory: float, noise: Array, bounds: Array, action: Array) -> float:
    total = 0.0
    for i in range(len(action)):
        noise[i] = memory * noise[i] + math.sqrt(1 - memory * memory) * draws[i]
        unit, log_density, _, _ = squash(head[i], head[len(action) + i], noise[i])
        low, high = bounds[0, i], bounds[1, i]
        value = (high + low) / 2 + unit * (high - low) / 2
        action[i] = high if value > high else low if value < low else value
        if high > low:
            total += float(log_density) - math.log((high - low) / 2)
    return total


@inner
def squash(mean: np.float32, spread: np.float32, noise: np.float32) -> tuple[np.float32, ...]:
    """One action in [-1, 1], its log-density, the Gaussian's deviation, and the log-deviation's slope by `spread`."""
    share = _ONE / (_ONE + _ODDS * np.exp(-spread))
    log_std = _LOW + _RANGE * share
    std = np.exp(log_std)
    raw = mean + std * noise
    # tanh and log(1 - tanh²) from one exponential, which cannot overflow
    small = np.exp(-_TWO * abs(raw))
    action = np.copysign((_ONE - small) / (_ONE + small), raw)
    log_density = _TWO * (abs(raw) + np.log(_ONE + small)) - _HALF * noise * noise - log_std - _CONSTANT
    return action, log_density, std, _RANGE * share * (_ONE - share)
