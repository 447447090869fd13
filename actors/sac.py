"""SAC's policy: a Gaussian squashed by tanh into the action space (Haarnoja et al. 2018, appendix C).

The network outputs a mean for each part of the action, then a "spread" for each, which `squash` maps smoothly to a
log σ between LOG_STD_LOW and LOG_STD_HIGH. Learning sees actions in [-1, 1], whatever the device's units.
"""

import math
from collections.abc import Callable

import numpy as np
from gymnasium.spaces import Box
from numpy.random import Generator

from midstride.actors.nets.compiled import inner, kernel
from midstride.actors.nets.network import forward, forward_s, new_activations
from midstride.actors.nets.simd import at
from midstride.actors.perception.normaliser import normalise
from midstride.actors.policy import Policy
from midstride.actors.saved_state import check_version, versioned
from midstride.runtime.arrays import Action, Array, Arrays, Weights
from midstride.runtime.experience import Choice

LOG_STD_LOW = -6.0
LOG_STD_HIGH = 1.0
_STATE_VERSION = 1

# In a kernel, one Python float would turn a float32 expression into float64.
_LOW = np.float32(LOG_STD_LOW)
_RANGE = np.float32(LOG_STD_HIGH - LOG_STD_LOW)
_ODDS = np.float32(-LOG_STD_HIGH / LOG_STD_LOW)  # so that a spread of 0 gives σ = 1
_HALF = np.float32(0.5)
_ONE = np.float32(1)
_TWO = np.float32(2)
_LOG_DENSITY_OFFSET = np.float32(0.5 * math.log(2 * math.pi) + 2 * math.log(2))


class UnitScale:
    """Maps actions from the device's units into [-1, 1]. A part whose bounds are equal becomes 0."""

    def __init__(self, space: Box) -> None:
        low, high = space.low.astype(np.float64), space.high.astype(np.float64)
        self._middle = (high + low) / 2
        self._per_unit = 2 / np.where(high > low, high - low, np.inf)

    def __call__(self, action: Action) -> Array:
        return (action - self._middle) * self._per_unit


class SacPolicy(Policy):
    """Reads the weights "actor" and "normaliser".

    Args:
        layout: the network's, from `mlp`, with two outputs for each part of the action.
        space: the actions, in the device's units.
        noise_correlation: of the noise in two consecutive choices, from 0 to 1.
        greedy: act on the mean, with no noise.
    """

    def __init__(self, layout: Array, space: Box, noise_correlation: float = 0.0, greedy: bool = False) -> None:
        self.choose_s = 3e-6 + forward_s(layout)
        self._layout = layout
        self._activations = new_activations(layout, 1)
        self._bounds = np.array([space.low, space.high], np.float64)
        self._correlation = noise_correlation
        self._greedy = greedy
        self._draws = np.zeros(len(space.low), np.float32)
        self._noise = np.zeros(len(space.low), np.float32)
        self._next_correlation = 0.0
        """0 for an episode's first choice."""

    def begin_episode(self) -> None:
        self._next_correlation = 0.0

    def choose(self, weights: Weights, state: Array, rng: Generator) -> Choice:
        """The log-probability is of the action in the device's units, and not conditional on earlier noise."""
        network = (self._layout, weights["actor"], weights["normaliser"], self._activations, state)
        return self._sample(rng, _forward_and_draw, network)

    def draw(self, weights: Weights, head: Array, rng: Generator) -> Choice:
        """As `choose`, from the network's output, [2 * action parts], which a pipeline computed."""
        return self._sample(rng, _draw, (head,))

    def save(self) -> Arrays:
        return versioned(_STATE_VERSION, {"noise": self._noise, "correlation": np.array([self._next_correlation])})

    def restore(self, saved: Arrays) -> None:
        check_version(self, saved, _STATE_VERSION)
        self._noise[:] = saved["noise"]
        self._next_correlation = float(saved["correlation"][0])

    def _sample(self, rng: Generator, draw: Callable[..., float], inputs: tuple[Array, ...]) -> Choice:
        """`draw` is one of the two kernels below, and `inputs` are its arguments before `draws`."""
        if not self._greedy:
            rng.standard_normal(dtype=np.float32, out=self._draws)
        action = np.empty(len(self._noise), np.float32)
        log_density = draw(*inputs, self._draws, self._next_correlation, self._noise, self._bounds, action)
        self._next_correlation = self._correlation
        return Choice(action, 0.0 if self._greedy else log_density)


@kernel
def _forward_and_draw(
    layout: Array, parameters: Array, normaliser: Array, activations: Array, state: Array,
    draws: Array, correlation: float, noise: Array, bounds: Array, action: Array,
) -> float:  # fmt: skip
    normalise(normaliser, at(state, 0), at(activations, 0))
    forward(layout, parameters, activations)
    return _draw(activations[0, layout[-1]["writes"] :], draws, correlation, noise, bounds, action)


@kernel
def _draw(head: Array, draws: Array, correlation: float, noise: Array, bounds: Array, action: Array) -> float:
    """Advance `noise` by the standard normal `draws`, fill `action`, and return its log density.

    `head` is [2 * parts], `bounds` is [2, parts], and the other arrays are [parts].
    """
    total = 0.0
    for i in range(len(action)):
        noise[i] = correlation * noise[i] + math.sqrt(1 - correlation * correlation) * draws[i]
        unit, log_density, _, _ = squash(head[i], head[len(action) + i], noise[i])
        low, high = bounds[0, i], bounds[1, i]
        value = (high + low) / 2 + unit * (high - low) / 2
        if value > high:
            value = high
        elif value < low:
            value = low
        action[i] = value
        if high > low:
            total += float(log_density) - math.log((high - low) / 2)
    return total


@inner
def squash(mean: np.float32, spread: np.float32, noise: np.float32) -> tuple[np.float32, ...]:
    """One part of an action. Returns tanh(mean + σ·noise), its log density, σ, and d log σ / d spread."""
    share = _ONE / (_ONE + _ODDS * np.exp(-spread))
    log_std = _LOW + _RANGE * share
    std = np.exp(log_std)
    raw = mean + std * noise
    # tanh and log(1 - tanh²) from one exponential, which cannot overflow
    small = np.exp(-_TWO * abs(raw))
    action = np.copysign((_ONE - small) / (_ONE + small), raw)
    log_density = _TWO * (abs(raw) + np.log(_ONE + small)) - _HALF * noise * noise - log_std - _LOG_DENSITY_OFFSET
    return action, log_density, std, _RANGE * share * (_ONE - share)
