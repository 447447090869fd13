"""Q-learning (Watkins 1989) from replayed experience (Lin 1992), with one value for each state and action."""

import numpy as np
from numpy.random import Generator

from midstride.actors.nets.network import size, zeros
from midstride.learners.deep.dqn import EpsilonDecay
from midstride.learners.deep.memory import LARGEST_REWARD, ReplayMemory
from midstride.runtime.arrays import Array, Arrays, Weights
from midstride.runtime.experience import Transition


class QTable:
    """An `UpdateRule` for one-hot states. Its weights are those of a network of one layer, which DQN's policy reads.

    A sample moves its value by its share of all the samples of that state and action. So one try is enough where the
    world is deterministic, and noise averages out where it is not. Values start at ten typical rewards, so that
    untried actions look good.

    Args:
        layout: from `mlp`, with no hidden layer.
        batch: windows in each update.
        n_step: the most steps in a window.
    """

    def __init__(self, memory: ReplayMemory, layout: Array, *, batch: int, n_step: int, epsilon: EpsilonDecay) -> None:
        states, actions = int(layout["inputs"][0]), int(layout["outputs"][0])
        self.memory = memory
        self._batch = memory.new_batch(batch)
        self._n_step = n_step
        self._epsilon = epsilon
        self._parameters = zeros(size(layout))
        self._values = self._parameters[: states * actions].reshape(states, actions)
        self._values[:] = LARGEST_REWARD
        self._tries = np.zeros((states, actions))
        self.update_s = 4e-5 + batch * states * 1e-9

    def remember(self, step: Transition) -> None:
        self.memory.add(step, step.choice.action)
        self._tries[step.state.argmax(), step.choice.action] += 1

    def update(self, number: int, rng: Generator) -> None:
        batch, values = self._batch, self._values
        self.memory.sample(batch, self._n_step, rng)
        targets = batch.returns + batch.discounts * values[batch.next_states.argmax(1)].max(1)
        cells = batch.states.argmax(1) * values.shape[1] + batch.actions[:, 0].astype(int)
        _, which, draws = np.unique(cells, return_inverse=True, return_counts=True)
        still_in_replay = self._tries.take(cells) * len(self.memory.buffer) / self.memory.steps
        np.add.at(values.ravel(), cells, (targets - values.take(cells)) / np.maximum(still_in_replay, draws[which]))

    def weights(self) -> Weights:
        return {"values": self._parameters, "epsilon": self._epsilon.after(self.memory.steps)}

    def arrays(self) -> Arrays:
        return {"values": self._parameters, "tries": self._tries}
