"""Deep TempoRL: a skip head, trained beside DQN or SAC on every part of every hold."""

import numpy as np
from gymnasium.spaces import Discrete
from numpy.random import Generator

from midstride.actors.nets.compiled import kernel
from midstride.actors.nets.network import forward_s, initialise
from midstride.actors.policy import Problem
from midstride.learners.deep.dqn import Dqn, chosen_gradient
from midstride.learners.deep.optimiser import adam, trainee
from midstride.learners.deep.replay import ELAPSED, TERMINATED, draw, new_batch, put, wrap
from midstride.learners.deep.sac import Sac
from midstride.runtime.arrays import Array, Arrays, Weights
from midstride.runtime.experience import Transition

EVERY = 2
"""Updates of the base rule for each update of the head."""


class SkipRule:
    """A `Rule` around another, whose replay has one extra column: whether a step goes on with a hold.

    A hold's target is its discounted rewards plus the base rule's value where it ends, never the head's own. The head
    learns that less the same target for the hold's first step. Differences between holds are far smaller than the
    values themselves, and would otherwise drown in the errors of two networks. For the same reason arcsinh
    shrinks differences beyond one typical reward: a bad hold need only be known to be bad.
    """

    def __init__(self, base: Sac | Dqn, problem: Problem, layout: Array, step_size: float, rng: Generator) -> None:
        rows = len(base.batch.returns)
        self.base, self.memory = base, base.memory
        self.head = trainee(layout, initialise(layout, rng, head_gain=0.0), rows)
        self._whole, self._first = (new_batch(rows, problem.state_size, base.batch.actions.shape[1]) for _ in range(2))
        self._chosen = np.zeros((rows, 1), np.float32)
        self._one_hot = isinstance(problem.action_space, Discrete)
        self._period_s, self._max_hold, self._step_size = problem.period_s, int(layout["outputs"][-1]), float(step_size)
        self.update_s = base.update_s + (3e-5 + base.update_s / 2 + 3 * forward_s(layout, rows)) / EVERY

    def remember(self, step: Transition) -> None:
        self.base.remember(step, np.array([step.choice.held > 0]))

    def update(self, number: int, rng: Generator) -> None:
        self.base.update(number, rng)
        if (number - 1) % EVERY:
            return
        head, whole, first, replay = self.head, self._whole, self._first, self.memory.replay
        starts, lengths = rng.random((2, len(self._chosen)))
        draw(replay.table, replay.oldest, replay.written, starts, self._max_hold, whole.spans)
        cut_to_holds(replay.table, lengths, self._period_s, self._max_hold, whole.spans, self._chosen)
        first.spans[:, 0], first.spans[:, 1] = whole.spans[:, 0], 1
        for batch in (whole, first):
            self.memory.gather(batch)
            self.base.evaluate(batch)
        put(whole.states, head.tape, 0)
        actions = head.tape[:, whole.states.shape[1] : head.layout["inputs"][0]]
        actions[:] = whole.actions == np.arange(actions.shape[1]) if self._one_hot else whole.actions
        chosen_gradient(head, self._chosen, np.arcsinh(whole.returns - first.returns))
        adam(head.parameters, head.gradient, head.moments, self._step_size, 1 + (number - 1) // EVERY)

    def weights(self) -> Weights:
        return self.base.weights() | {"skip": self.head.parameters}

    def arrays(self) -> Arrays:
        return self.base.arrays() | {"skip": self.head.parameters, "skip_moments": self.head.moments}


@kernel
def cut_to_holds(table: Array, uniforms: Array, period_s: float, max_hold: int, spans: Array, chosen: Array) -> None:
    """Cut each window to a random part of the hold that it starts in, and set `chosen` to its periods less one."""
    for row in range(len(spans)):
        start, steps = spans[row, 0], 1
        while steps < spans[row, 1] and table[wrap(table, start + steps), -1]:
            steps += 1
        # After a termination every longer hold would have ended the same way. Left alone, they would never be learned.
        longest = max_hold if table[wrap(table, start + steps - 1), TERMINATED] else steps
        length = min(2 + int(uniforms[row] * (longest - 1)), longest)
        spans[row, 1], elapsed_s = min(length, steps), 0.0
        for step in range(spans[row, 1]):
            elapsed_s += table[wrap(table, start + step), ELAPSED]
        chosen[row, 0] = min(max(int(elapsed_s / period_s + 0.5), 1) + length - spans[row, 1], max_hold) - 1
