"""Deep TempoRL (Biedenkapp et al. 2021): a skip head, trained beside DQN or SAC on every part of every hold."""

import numpy as np
from gymnasium.spaces import Discrete
from numpy.random import Generator

from midstride.actors.nets.compiled import kernel
from midstride.actors.nets.network import forward_s, initialise
from midstride.actors.policy import Problem
from midstride.learners.deep.dqn import Dqn, chosen_gradient
from midstride.learners.deep.optimiser import adam, trainable
from midstride.learners.deep.replay import ELAPSED, TERMINATED, draw, new_batch, put, wrap
from midstride.learners.deep.sac import Sac
from midstride.runtime.arrays import Array, Arrays, Weights
from midstride.runtime.experience import Transition

HEAD_EVERY = 2
"""Updates of the base rule for each update of the head."""


class SkipRule:
    """An `UpdateRule` around another, whose buffer has one extra column: whether a step continues a hold.

    A hold's target is its discounted rewards plus the base rule's value where it ends, never the head's own. The head
    learns that less the same target for the hold's first step. Differences between holds are far smaller than the
    values themselves, and would otherwise drown in the errors of two networks. For the same reason arcsinh
    shrinks differences beyond one typical reward: a bad hold need only be known to be bad.

    Args:
        layout: the skip head's, from `mlp`. It reads the state and the action, and has an output for each hold.
        step_size: Adam's.
        rng: draws the head's first parameters.
    """

    def __init__(self, base: Sac | Dqn, problem: Problem, layout: Array, step_size: float, rng: Generator) -> None:
        rows = len(base.batch.returns)
        self.base = base
        self.memory = base.memory
        self.head = trainable(layout, initialise(layout, rng, head_gain=0.0), rows)
        self._holds = new_batch(rows, problem.state_size, base.batch.actions.shape[1])
        self._first_steps = new_batch(rows, problem.state_size, base.batch.actions.shape[1])
        self._chosen = np.zeros((rows, 1), np.float32)
        self._one_hot = isinstance(problem.action_space, Discrete)
        self._period_s = problem.period_s
        self._max_hold = int(layout["outputs"][-1])
        self._step_size = float(step_size)
        self.update_s = base.update_s + (3e-5 + base.update_s / 2 + 3 * forward_s(layout, rows)) / HEAD_EVERY

    def remember(self, step: Transition) -> None:
        self.base.remember(step, np.array([step.choice.held > 0]))

    def update(self, number: int, rng: Generator) -> None:
        self.base.update(number, rng)
        if (number - 1) % HEAD_EVERY == 0:
            self._sample_holds(rng)
            self._update_head(1 + (number - 1) // HEAD_EVERY)

    def _sample_holds(self, rng: Generator) -> None:
        """Fill the two batches with random parts of holds, and with their first steps. Each gets its full target."""
        buffer = self.memory.buffer
        spans = self._holds.spans
        starts, lengths = rng.random((2, len(spans)))
        draw(buffer.table, buffer.oldest, buffer.written, starts, self._max_hold, spans)
        cut_to_holds(buffer.table, lengths, self._period_s, self._max_hold, spans, self._chosen)
        self._first_steps.spans[:, 0] = spans[:, 0]
        self._first_steps.spans[:, 1] = 1
        for batch in (self._holds, self._first_steps):
            self.memory.gather(batch)
            self.base.evaluate(batch)

    def _update_head(self, number: int) -> None:
        head = self.head
        holds = self._holds
        put(holds.states, head.activations, 0)
        action_inputs = head.activations[:, holds.states.shape[1] : head.layout["inputs"][0]]
        if self._one_hot:
            action_inputs[:] = holds.actions == np.arange(action_inputs.shape[1])
        else:
            action_inputs[:] = holds.actions
        chosen_gradient(head, self._chosen, np.arcsinh(holds.returns - self._first_steps.returns))
        adam(head.parameters, head.gradient, head.moments, self._step_size, number)

    def weights(self) -> Weights:
        return self.base.weights() | {"skip": self.head.parameters}

    def arrays(self) -> Arrays:
        return self.base.arrays() | {"skip": self.head.parameters, "skip_moments": self.head.moments}


@kernel
def cut_to_holds(table: Array, uniforms: Array, period_s: float, max_hold: int, spans: Array, chosen: Array) -> None:
    """Cut each window to a random part of the hold that it starts in.

    Args:
        table: the replay buffer's. Its last column says whether a step continues a hold.
        uniforms: [rows], in [0, 1). They choose the lengths.
        spans: [rows, 2], as in a `Batch`. Changed in place.
        chosen: [rows, 1], set to the head's output for each window, which is its periods less one.
    """
    for row in range(len(spans)):
        start = spans[row, 0]
        steps = 1
        while steps < spans[row, 1] and table[wrap(table, start + steps), -1]:
            steps += 1
        # After a termination every longer hold would have ended the same way. Left alone, they would never be learned.
        longest = max_hold if table[wrap(table, start + steps - 1), TERMINATED] else steps
        length = min(2 + int(uniforms[row] * (longest - 1)), longest)
        spans[row, 1] = min(length, steps)
        elapsed_s = 0.0
        for step in range(spans[row, 1]):
            elapsed_s += table[wrap(table, start + step), ELAPSED]
        periods = max(int(elapsed_s / period_s + 0.5), 1)
        periods_after_end = length - spans[row, 1]
        chosen[row, 0] = min(periods + periods_after_end, max_hold) - 1
