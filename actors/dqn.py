"""DQN's policy: the action of highest value, or a random one, which may be kept for a heavy-tailed time."""

import math

from numpy.random import Generator

from midstride.actors.nets.compiled import inner, kernel
from midstride.actors.nets.network import forward, forward_s, new_tape
from midstride.actors.nets.simd import Pointer, at
from midstride.actors.perception.normaliser import normalise
from midstride.runtime.arrays import Array, Weights
from midstride.runtime.experience import Choice

_TAIL, _LONGEST = 1.5, 30.0
"""A random action lasts a Pareto time of this exponent, cut off at this many times the shortest."""
_MEAN = (_TAIL - _LONGEST ** (1 - _TAIL)) / (_TAIL - 1)


class DqnPolicy:
    """Needs the weights "values", "normaliser" and "epsilon", which is the share of the time to act at random.

    A random action is kept for `noise_periods` choices on average, or for one if that is more.
    """

    def __init__(self, layout: Array, noise_periods: float = 0.0, greedy: bool = False) -> None:
        self._layout, self._tape = layout, new_tape(layout, 1)
        self._actions = int(layout["outputs"][-1])
        self._periods, self._greedy = max(noise_periods, 1.0), greedy
        self._random, self._left = 0, 0
        self.choose_s = 2e-6 + forward_s(layout)

    def begin_episode(self) -> None:
        self._left = 0

    def choose(self, weights: Weights, state: Array, rng: Generator) -> Choice:
        """The log-probability is not conditional on a random action being under way."""
        best = _best(self._layout, weights["values"], weights["normaliser"], self._tape, state)
        return self._explore(weights, best, rng)

    def draw(self, weights: Weights, head: Array, rng: Generator) -> Choice:
        """As `choose`, from the output of a network that ran elsewhere."""
        return self._explore(weights, int(head.argmax()), rng)

    def _explore(self, weights: Weights, best: int, rng: Generator) -> Choice:
        if self._greedy:
            return Choice(best)
        epsilon = weights["epsilon"].item()
        # Longer random spells start more rarely, so that they still fill ε of the time.
        if not self._left and rng.random() * (epsilon + self._periods * (1 - epsilon)) < epsilon:
            self._random, self._left = int(rng.random() * self._actions), self._spell(rng)
        action = self._random if self._left else best
        self._left = max(self._left - 1, 0)
        return Choice(action, math.log(max(epsilon / self._actions + (1 - epsilon) * (action == best), 1e-300)))

    def _spell(self, rng: Generator) -> int:
        pareto = min((1 - rng.random()) ** (-1 / _TAIL), _LONGEST)
        return 1 + int((self._periods - 1) * pareto / _MEAN + rng.random())


@kernel
def _best(layout: Array, parameters: Array, normaliser: Array, tape: Array, state: Array) -> int:
    normalise(normaliser, at(state, 0), at(tape, 0))
    forward(layout, parameters, tape)
    return argmax(at(tape, layout[-1]["writes"]), layout[-1]["outputs"])


@inner
def argmax(values: Pointer, count: int) -> int:
    best = 0
    for i in range(1, count):
        if values[i] > values[best]:
            best = i
    return best
