"""DQN (Mnih et al. 2015), with Double DQN's targets (van Hasselt, Guez and Silver 2016) over n steps."""

import math
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from midstride.actors.dqn import argmax
from midstride.actors.nets.compiled import kernel, unchecked
from midstride.actors.nets.network import PARAMETERS, backward, forward, forward_s, initialise, size
from midstride.actors.nets.simd import at
from midstride.learners.deep.memory import ReplayMemory
from midstride.learners.deep.optimiser import TrainableNetwork, adam, checkpoint_arrays, polyak_update, trainable
from midstride.learners.deep.replay import Batch, feed
from midstride.runtime.arrays import Array, Arrays, Weights
from midstride.runtime.experience import Transition


class EpsilonDecay(NamedTuple):
    """ε starts at 1. Its excess over `final` falls by a factor of e in so many `steps`."""

    final: float
    steps: int

    def after(self, steps: int) -> Array:
        excess = math.exp(-steps / self.steps) if self.steps else 0.0
        return np.array([self.final + (1 - self.final) * excess])


class Dqn:
    """An `UpdateRule` for discrete actions.

    Args:
        layout: the network's, from `mlp`, with one output for each action.
        rng: draws the first parameters.
        batch: windows in each update.
        n_step: the most steps in a window.
        step_size: Adam's.
        target_rate: the share of the way that the target network moves in each update.
    """

    def __init__(
        self, memory: ReplayMemory, layout: Array, rng: Generator, *,
        batch: int, n_step: int, step_size: float, target_rate: float, epsilon: EpsilonDecay,
    ) -> None:  # fmt: skip
        self.memory = memory
        self.values = trainable(layout, initialise(layout, rng), batch)
        self.batch = memory.new_batch(batch)
        self._n_step = n_step
        self._step_size = float(step_size)
        self._target_rate = float(target_rate)
        self._epsilon = epsilon
        self.update_s = 8e-6 + 5 * forward_s(layout, batch) + size(layout) * 5e-10 + self.batch.states.size * 1e-9

    def remember(self, step: Transition, extras: Array | None = None) -> None:
        self.memory.add(step, step.choice.action, extras)

    def evaluate(self, batch: Batch) -> None:
        """Add the discounted value of acting greedily in the next states to `batch.returns`."""
        bootstrap(self.values, batch)

    def update(self, number: int, rng: Generator) -> None:
        self.memory.sample(self.batch, self._n_step, rng)
        _update(self.values, self.batch, number, self._step_size, self._target_rate)

    def weights(self) -> Weights:
        return {"values": self.values.parameters, "epsilon": self._epsilon.after(self.memory.steps)}

    def arrays(self) -> Arrays:
        return checkpoint_arrays("values", self.values)


@unchecked
@kernel
def _update(values: TrainableNetwork, batch: Batch, number: int, step_size: float, target_rate: float) -> None:
    bootstrap(values, batch)
    feed(batch.seen, values.layout, values.activations)
    chosen_gradient(values, batch.actions, batch.returns)
    adam(values.parameters, values.gradient, values.moments, step_size, number)
    polyak_update(values.target, values.parameters, target_rate)


@kernel
def bootstrap(values: TrainableNetwork, batch: Batch) -> None:
    """Add γ·Q_target(s', argmax Q(s', ·)) to `batch.returns`, [rows]: Double DQN's target."""
    layout = values.layout
    online = values.activations
    trailing = values.deltas  # not needed until the backward pass, so the target network borrows it
    feed(batch.next_seen, layout, online)
    feed(batch.next_seen, layout, trailing)
    forward(layout, values.parameters, online)
    forward(layout, values.target, trailing)
    head = layout[-1]["writes"]
    for row in range(len(online)):
        best = argmax(at(online, row * online.shape[1] + head), layout[-1]["outputs"])
        batch.returns[row] += batch.discounts[row] * trailing[row, head + best]


@kernel
def chosen_gradient(values: TrainableNetwork, chosen: Array, targets: Array) -> None:
    """Set `values.gradient` to that of the mean of ½(output[chosen] - target)².

    Args:
        values: its activations must hold the inputs.
        chosen: float32 [rows, 1], the index of the output to train.
        targets: [rows].
    """
    layout, activations, deltas = values.layout, values.activations, values.deltas
    forward(layout, values.parameters, activations)
    head = layout[-1]["writes"]
    for row in range(len(activations)):
        for i in range(layout[-1]["outputs"]):
            deltas[row, head + i] = 0
        column = head + int(chosen[row, 0])
        deltas[row, column] = (activations[row, column] - targets[row]) / np.float32(len(activations))
    backward(layout, values.parameters, activations, deltas, values.gradient, PARAMETERS)
