"""DQN's policy: ε-greedy over a network's action values, with random actions that may last several periods."""

import math

import numpy as np
from numpy.random import Generator

from midstride.actors.nets.compiled import inner, kernel
from midstride.actors.nets.network import forward, forward_s, new_activations
from midstride.actors.nets.simd import Pointer, at
from midstride.actors.perception.normaliser import normalise
from midstride.actors.policy import Policy
from midstride.actors.saved_state import check_version, versioned
from midstride.runtime.arrays import Array, Arrays, Weights
from midstride.runtime.experience import Choice

_STATE_VERSION = 1
_PARETO_EXPONENT = 1.5
_PARETO_CUTOFF = 30.0
"""A random action lasts a Pareto-distributed time, cut off at this many times the shortest."""
_PARETO_MEAN = (_PARETO_EXPONENT - _PARETO_CUTOFF ** (1 - _PARETO_EXPONENT)) / (_PARETO_EXPONENT - 1)


class DqnPolicy(Policy):
    """Reads the weights "values", "normaliser" and "epsilon", which is the share of the time to act at random.

    Random actions last a heavy-tailed time, as in εz-greedy (Dabney, Ostrovski and Barreto 2021).

    Args:
        layout: the network's, from `mlp`, with one output for each action.
        noise_periods: the mean number of choices for which a random action is kept. It is at least 1.
        greedy: never act at random.
    """

    def __init__(self, layout: Array, noise_periods: float = 0.0, greedy: bool = False) -> None:
        self.choose_s = 2e-6 + forward_s(layout)
        self._layout = layout
        self._activations = new_activations(layout, 1)
        self._actions = int(layout["outputs"][-1])
        self._noise_periods = max(noise_periods, 1.0)
        self._greedy = greedy
        self._random_action = 0
        self._random_choices_left = 0

    def begin_episode(self) -> None:
        self._random_choices_left = 0

    def choose(self, weights: Weights, state: Array, rng: Generator) -> Choice:
        """The log-probability is not conditional on a random action being under way."""
        best = _best_action(self._layout, weights["values"], weights["normaliser"], self._activations, state)
        return self._explore(weights, best, rng)

    def draw(self, weights: Weights, head: Array, rng: Generator) -> Choice:
        """As `choose`, from the action values, [actions], that a pipeline computed."""
        return self._explore(weights, int(head.argmax()), rng)

    def save(self) -> Arrays:
        return versioned(_STATE_VERSION, {"random": np.array([self._random_action, self._random_choices_left])})

    def restore(self, saved: Arrays) -> None:
        check_version(self, saved, _STATE_VERSION)
        self._random_action, self._random_choices_left = saved["random"].tolist()

    def _explore(self, weights: Weights, best: int, rng: Generator) -> Choice:
        if self._greedy:
            return Choice(best)
        epsilon = weights["epsilon"].item()
        # Random actions that last longer start more rarely, so that they still fill ε of the time.
        if not self._random_choices_left and rng.random() * (epsilon + self._noise_periods * (1 - epsilon)) < epsilon:
            self._random_action = int(rng.random() * self._actions)
            self._random_choices_left = self._draw_duration(rng)
        action = best
        if self._random_choices_left:
            action = self._random_action
            self._random_choices_left -= 1
        probability = epsilon / self._actions
        if action == best:
            probability += 1 - epsilon
        return Choice(action, math.log(max(probability, 1e-300)))

    def _draw_duration(self, rng: Generator) -> int:
        """The number of choices for which to keep a random action."""
        pareto = min((1 - rng.random()) ** (-1 / _PARETO_EXPONENT), _PARETO_CUTOFF)
        return 1 + int((self._noise_periods - 1) * pareto / _PARETO_MEAN + rng.random())


@kernel
def _best_action(layout: Array, parameters: Array, normaliser: Array, activations: Array, state: Array) -> int:
    normalise(normaliser, at(state, 0), at(activations, 0))
    forward(layout, parameters, activations)
    return argmax(at(activations, layout[-1]["writes"]), layout[-1]["outputs"])


@inner
def argmax(values: Pointer, count: int) -> int:
    best = 0
    for i in range(1, count):
        if values[i] > values[best]:
            best = i
    return best
