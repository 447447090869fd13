"""Soft actor-critic, with twin critics and a learned temperature (Haarnoja et al. 2018, arXiv:1812.05905)."""

import math

import numpy as np
from gymnasium.spaces import Box
from numpy.random import Generator

from midstride.actors.nets.compiled import inner, kernel, unchecked
from midstride.actors.nets.matmul import copy
from midstride.actors.nets.network import (
    INPUTS,
    PARAMETERS,
    backward,
    forward,
    forward_s,
    initialise,
    last_inputs,
    size,
    zeros,
)
from midstride.actors.nets.simd import at
from midstride.actors.sac import UnitScale, squash
from midstride.learners.deep.curiosity import Curiosity
from midstride.learners.deep.memory import ReplayMemory
from midstride.learners.deep.optimiser import TrainableNetwork, adam, checkpoint_arrays, polyak_update, trainable
from midstride.learners.deep.replay import Batch, feed, put
from midstride.runtime.arrays import Array, Arrays, Weights
from midstride.runtime.experience import Transition

_LOG_TEMPERATURE_LIMIT = 20.0


class Sac:
    """An `UpdateRule` for continuous actions.

    Args:
        space: the actions, in the device's units. They are stored within [-1, 1].
        actor, critic: the networks' layouts, from `mlp`. A critic reads the state and then the action.
        rng: draws the first parameters.
        batch: windows in each update.
        n_step: the most steps in a window.
        step_size: Adam's, for the networks and the temperature.
        target_rate: the share of the way that the target critics move in each update.
        actor_every: each update trains the critics, and one in this many trains the actor and the temperature too.
        temperature: α's first value.
        entropy: the target for the policy's entropy, for each part of the action.
        curiosity: the weight of a bonus for unusual states, while the reward has seldom changed.
    """

    def __init__(
        self, memory: ReplayMemory, space: Box, actor: Array, critic: Array, rng: Generator, *,
        batch: int, n_step: int, step_size: float, target_rate: float,
        actor_every: int, temperature: float, entropy: float, curiosity: float,
    ) -> None:  # fmt: skip
        actions = len(space.low)
        self.memory = memory
        self.actor = trainable(actor, initialise(actor, rng, head_gain=0.0), batch)
        self.critics = (
            trainable(critic, initialise(critic, rng), batch),
            trainable(critic, initialise(critic, rng), batch),
        )
        self.temperature = zeros(4, 1)
        """Rows: its logarithm, the gradient of that, and Adam's moments."""
        self.temperature[0] = math.log(temperature)
        self.batch = memory.new_batch(batch)
        self._noise = zeros(2, batch, actions)
        """Standard normal draws: for the next states' actions, and for the actor's update."""
        self._draws = zeros(4, batch, actions)
        self._n_step = n_step
        self._actor_every = actor_every
        self._step_size = float(step_size)
        self._target_rate = float(target_rate)
        self._target_entropy = float(entropy * actions)
        self._scale = UnitScale(space)
        self._curiosity = Curiosity(curiosity, batch)

        draw_s = batch * (actions * 2e-8 + int(actor["inputs"][0]) * 1e-9)
        critics_s = 8 * forward_s(critic, batch) + forward_s(actor, batch) + size(critic) * 1e-9 + draw_s
        actor_s = 4 * forward_s(critic, batch) + 3 * forward_s(actor, batch) + size(actor) * 5e-10 + draw_s
        self.update_s = 1e-5 + critics_s + actor_s / actor_every

    def remember(self, step: Transition, extras: Array | None = None) -> None:
        self.memory.add(step, self._scale(step.choice.action), extras)

    def evaluate(self, batch: Batch) -> None:
        """Add the discounted value of acting greedily in the next states to `batch.returns`."""
        alpha = np.exp(self.temperature[0, 0])
        self._noise[0] = 0
        feed(batch.next_seen, self.actor.layout, self.actor.activations)
        bootstrap(self.actor, *self.critics, alpha, batch, self._noise[0], self._draws)
        # Soft values hold an entropy term for each step. Without it, windows of different lengths would not compare.
        batch.returns[:] += alpha * self._target_entropy * (batch.spans[:, 1] - 1)

    def update(self, number: int, rng: Generator) -> None:
        self.memory.sample(self.batch, self._n_step, rng)
        self._curiosity.add_bonus(self.batch, self.memory.reward_changes)
        actor_number = 0 if number % self._actor_every else number // self._actor_every
        rng.standard_normal(dtype=np.float32, out=self._noise if actor_number else self._noise[0])
        _update(
            self.actor, *self.critics, self.temperature, self.batch, self._noise, self._draws,
            number, actor_number, self._step_size, self._target_rate, self._target_entropy,
        )  # fmt: skip

    def weights(self) -> Weights:
        return {"actor": self.actor.parameters}

    def arrays(self) -> Arrays:
        actor = {"actor": self.actor.parameters, "actor_moments": self.actor.moments, "temperature": self.temperature}
        return actor | checkpoint_arrays("critic_1", self.critics[0]) | checkpoint_arrays("critic_2", self.critics[1])


@unchecked
@kernel
def _update(
    actor: TrainableNetwork, one: TrainableNetwork, two: TrainableNetwork,
    temperature: Array, batch: Batch, noise: Array, draws: Array,
    number: int, actor_number: int, step_size: float, target_rate: float, entropy: float,
) -> None:  # fmt: skip
    """One update. `number` counts the critics' updates, and `actor_number` the actor's, or is 0 to skip the actor."""
    alpha = np.exp(temperature[0, 0])
    feed(batch.next_seen, actor.layout, actor.activations)
    bootstrap(actor, one, two, alpha, batch, noise[0], draws)
    for critic in (one, two):
        critic_gradient(critic, batch)
        adam(critic.parameters, critic.gradient, critic.moments, step_size, number)
        polyak_update(critic.target, critic.parameters, target_rate)
    if actor_number:
        feed(batch.seen, actor.layout, actor.activations)
        temperature[1, 0] = actor_gradient(actor, one, two, alpha, batch.states, noise[1], draws) - entropy
        adam(actor.parameters, actor.gradient, actor.moments, step_size, actor_number)
        adam(temperature[0], temperature[1], temperature[2:], step_size, actor_number)
        # An entropy that cannot be met would otherwise drive the temperature to infinity or into denormal floats.
        if abs(temperature[0, 0]) > _LOG_TEMPERATURE_LIMIT:
            temperature[0, 0] = math.copysign(_LOG_TEMPERATURE_LIMIT, temperature[0, 0])


ACTION, LOG_DENSITY, STD, LOG_STD_SLOPE = range(4)
"""The planes of `draws`, which is scratch space of shape [4, rows, actions]."""


@inner
def _act(actor: TrainableNetwork, states: Array, noise: Array, draws: Array, one: Array, two: Array) -> None:
    """Draw an action for each row, and put the state and the action into `one` and `two`, the critics' activations."""
    activations = actor.activations
    head = actor.layout[-1]["writes"]
    rows, actions = noise.shape
    forward(actor.layout, actor.parameters, activations)
    for row in range(rows):
        for i in range(actions):
            drawn = squash(activations[row, head + i], activations[row, head + actions + i], noise[row, i])
            draws[ACTION, row, i], draws[LOG_DENSITY, row, i], draws[STD, row, i], draws[LOG_STD_SLOPE, row, i] = drawn
            one[row, states.shape[1] + i] = two[row, states.shape[1] + i] = drawn[ACTION]
    put(states, one, 0)
    put(states, two, 0)


@kernel
def bootstrap(
    actor: TrainableNetwork,
    one: TrainableNetwork,
    two: TrainableNetwork,
    alpha: float,
    batch: Batch,
    noise: Array,
    draws: Array,
) -> None:
    """Add γ·(min Q_target(s', a') - α log π(a'|s')) to `batch.returns`, [rows], for a' drawn from the actor.

    Args:
        actor: its activations must hold its inputs for the next states.
        one, two: the critics.
        alpha: the temperature.
        noise: [rows, actions], standard normal.
        draws: [4, rows, actions], scratch space.
    """
    _act(actor, batch.next_states, noise, draws, one.activations, two.activations)
    forward(one.layout, one.target, one.activations)
    forward(two.layout, two.target, two.activations)
    q = one.layout[-1]["writes"]
    for row in range(len(noise)):
        value = min(one.activations[row, q], two.activations[row, q])
        for i in range(noise.shape[1]):
            value -= alpha * draws[LOG_DENSITY, row, i]
        batch.returns[row] += batch.discounts[row] * value


@kernel
def critic_gradient(critic: TrainableNetwork, batch: Batch) -> None:
    """Set `critic.gradient` to that of the mean of ½(Q(s, a) - returns)²."""
    layout, activations = critic.layout, critic.activations
    rows = len(batch.returns)
    put(batch.states, activations, 0)
    put(batch.actions, activations, batch.states.shape[1])
    forward(layout, critic.parameters, activations)
    q = layout[-1]["writes"]
    for row in range(rows):
        critic.deltas[row, q] = (activations[row, q] - batch.returns[row]) / np.float32(rows)
    backward(layout, critic.parameters, activations, critic.deltas, critic.gradient, PARAMETERS)


@kernel
def actor_gradient(
    actor: TrainableNetwork,
    one: TrainableNetwork,
    two: TrainableNetwork,
    alpha: float,
    states: Array,
    noise: Array,
    draws: Array,
) -> float:
    """Set `actor.gradient` to that of the mean of α log π(a|s) - min Q(s, a), and return the policy's entropy.

    The actor's activations must hold its inputs, and `states` is [rows, state size]. The other arguments are as for
    `bootstrap`. The critics' gradients are overwritten.
    """
    _act(actor, states, noise, draws, one.activations, two.activations)
    forward(one.layout, one.parameters, one.activations)
    forward(two.layout, two.parameters, two.activations)
    q = one.layout[-1]["writes"]
    head = actor.layout[-1]["writes"]
    rows, actions = noise.shape
    # Only the lower critic has a slope, so each carries back just those rows, which are first moved to its top.
    ones = 0  # rows so far in which critic one is the lower
    for row in range(rows):
        if one.activations[row, q] <= two.activations[row, q]:
            _move_up(one, row, ones)
            ones += 1
        else:
            _move_up(two, row, row - ones)
    by_action = last_inputs(one.layout, max(actions, 2))  # `matmul` would sum a lone column in another order
    for critic, count in ((one, ones), (two, rows - ones)):
        backward(
            by_action, critic.parameters, critic.activations[:count], critic.deltas[:count], critic.gradient, INPUTS
        )
    entropy = 0.0
    ones = 0
    stride = one.deltas.shape[1]
    for row in range(rows):
        if one.activations[row, q] <= two.activations[row, q]:
            slopes = at(one.deltas, ones * stride + states.shape[1])
            ones += 1
        else:
            slopes = at(two.deltas, (row - ones) * stride + states.shape[1])
        for i in range(actions):
            action = draws[ACTION, row, i]
            by_raw = 2 * alpha * action - slopes[i] * (1 - action * action)
            by_log_std = by_raw * draws[STD, row, i] * noise[row, i] - alpha
            actor.deltas[row, head + i] = by_raw / rows
            actor.deltas[row, head + actions + i] = by_log_std * draws[LOG_STD_SLOPE, row, i] / rows
            entropy -= draws[LOG_DENSITY, row, i]
    backward(actor.layout, actor.parameters, actor.activations, actor.deltas, actor.gradient, PARAMETERS)
    return entropy / len(noise)


@inner
def _move_up(critic: TrainableNetwork, row: int, place: int) -> None:
    """Make a row's hidden layers those of an earlier place, ready for `backward`. Its input and its value stay."""
    activations = critic.activations
    stride = activations.shape[1]
    head = critic.layout[-1]
    begins = critic.layout[0]["normed"] or critic.layout[0]["writes"]
    if place < row:
        copy(head["writes"] - begins, at(activations, row * stride + begins), at(activations, place * stride + begins))
    critic.deltas[place, head["writes"]] = 1
