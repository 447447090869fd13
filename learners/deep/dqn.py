"""Double DQN with n-step targets and a trailing target network."""

import math

import numpy as np
from numpy.random import Generator

from midstride.actors.dqn import argmax
from midstride.actors.nets.compiled import kernel, unchecked
from midstride.actors.nets.network import PARAMETERS, backward, forward, forward_s, initialise, size
from midstride.actors.nets.simd import at
from midstride.learners.deep.off_policy import Memory
from midstride.learners.deep.optimiser import TrainableNetwork, adam, lasting, trail, trainee
from midstride.learners.deep.replay import Batch, feed
from midstride.runtime.arrays import Array, Arrays, Weights
from midstride.runtime.experience import Transition


class Dqn:
    """A `Rule`. ε starts at 1, and its excess over `epsilon` falls by a factor of e every `epsilon_steps` steps."""

    def __init__(
        self, memory: Memory, layout: Array, rng: Generator, *,
        batch: int, n_step: int, step_size: float, target_rate: float, epsilon: float, epsilon_steps: int,
    ) -> None:  # fmt: skip
        self.memory = memory
        self.values = trainee(layout, initialise(layout, rng), batch)
        self.batch = memory.new_batch(batch)
        self._n_step, self._rates = n_step, (float(step_size), float(target_rate))
        self._epsilon, self._epsilon_steps = epsilon, epsilon_steps
        self.update_s = 8e-6 + 5 * forward_s(layout, batch) + size(layout) * 5e-10 + self.batch.states.size * 1e-9

    def remember(self, step: Transition, extras: Array | None = None) -> None:
        self.memory.add(step, step.choice.action, extras)

    def evaluate(self, batch: Batch) -> None:
        """Add the discounted value of acting greedily in the next states to `batch.returns`."""
        bootstrap(self.values, batch)

    def update(self, number: int, rng: Generator) -> None:
        self.memory.sample(self.batch, self._n_step, rng)
        _update(self.values, self.batch, number, *self._rates)

    def weights(self) -> Weights:
        excess = math.exp(-self.memory.steps / self._epsilon_steps) if self._epsilon_steps else 0.0
        return {"values": self.values.parameters, "epsilon": np.array([self._epsilon + (1 - self._epsilon) * excess])}

    def arrays(self) -> Arrays:
        return lasting("values", self.values)


@unchecked
@kernel
def _update(values: TrainableNetwork, batch: Batch, number: int, step_size: float, target_rate: float) -> None:
    bootstrap(values, batch)
    feed(batch.seen, values.layout, values.tape)
    chosen_gradient(values, batch.actions, batch.returns)
    adam(values.parameters, values.gradient, values.moments, step_size, number)
    trail(values.target, values.parameters, target_rate)


@kernel
def bootstrap(values: TrainableNetwork, batch: Batch) -> None:
    """Add to `batch.returns` the discounted value, by the target network, of the action that the network prefers."""
    layout, online, trailing = values.layout, values.tape, values.deltas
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
    """Of the mean of ½(output[chosen] - target)². The tape holds the inputs, and `chosen` is float32 [rows, 1]."""
    layout, tape, deltas = values.layout, values.tape, values.deltas
    forward(layout, values.parameters, tape)
    head = layout[-1]["writes"]
    for row in range(len(tape)):
        for i in range(layout[-1]["outputs"]):
            deltas[row, head + i] = 0
        column = head + int(chosen[row, 0])
        deltas[row, column] = (tape[row, column] - targets[row]) / np.float32(len(tape))
    backward(layout, values.parameters, tape, deltas, values.gradient, PARAMETERS)
