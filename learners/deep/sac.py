"""Soft actor-critic: twin critics, a squashed Gaussian actor and a learned temperature."""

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
from midstride.learners.deep.off_policy import Memory
from midstride.learners.deep.optimiser import TrainableNetwork, adam, lasting, trail, trainee
from midstride.learners.deep.replay import Batch, feed, put
from midstride.runtime.arrays import Array, Arrays, Weights
from midstride.runtime.experience import Transition

_LOG_TEMPERATURE_LIMIT = 20.0


class Sac:
    """A `Rule`. Each update trains the critics, and one in `actor_every` trains the actor and the temperature too."""

    def __init__(
        self, memory: Memory, space: Box, actor: Array, critic: Array, rng: Generator, *,
        batch: int, n_step: int, step_size: float, target_rate: float,
        actor_every: int, temperature: float, entropy: float,
    ) -> None:  # fmt: skip
        actions = len(space.low)
        self.memory = memory
        self.actor = trainee(actor, initialise(actor, rng, head_gain=0.0), batch)
        self.critics = trainee(critic, initialise(critic, rng), batch), trainee(critic, initialise(critic, rng), batch)
        self.temperature = zeros(4, 1)
        """Rows: its logarithm, the gradient of that, and Adam's moments."""
        self.temperature[0] = math.log(temperature)
        self.batch = memory.new_batch(batch)
        self._noise, self._draws = zeros(2, batch, actions), zeros(4, batch, actions)
        self._n_step, self._actor_every = n_step, actor_every
        self._rates = float(step_size), float(target_rate), float(entropy * actions)
        self._scale = UnitScale(space)

        draw_s = batch * (actions * 2e-8 + int(actor["inputs"][0]) * 1e-9)
        critics_s = 8 * forward_s(critic, batch) + forward_s(actor, batch) + size(critic) * 1e-9 + draw_s
        actor_s = 4 * forward_s(critic, batch) + 3 * forward_s(actor, batch) + size(actor) * 5e-10 + draw_s
        self.update_s = 1e-5 + critics_s + actor_s / actor_every

    def remember(self, step: Transition, extras: Array | None = None) -> None:
        self.memory.add(step, self._scale(step.choice.action), extras)

    def evaluate(self, batch: Batch) -> None:
        """Add the discounted value of acting greedily in the next states to `batch.returns`."""
        alpha, self._noise[0] = np.exp(self.temperature[0, 0]), 0
        feed(batch.next_seen, self.actor.layout, self.actor.tape)
        bootstrap(self.actor, *self.critics, alpha, batch, self._noise[0], self._draws)
        # Soft values hold an entropy term for each step. Without it, windows of different lengths would not compare.
        batch.returns[:] += alpha * self._rates[2] * (batch.spans[:, 1] - 1)

    def update(self, number: int, rng: Generator) -> None:
        self.memory.sample(self.batch, self._n_step, rng)
        actor_number = 0 if number % self._actor_every else number // self._actor_every
        rng.standard_normal(dtype=np.float32, out=self._noise if actor_number else self._noise[0])
        _update(
            self.actor, *self.critics, self.temperature, self.batch, self._noise, self._draws,
            number, actor_number, *self._rates,
        )  # fmt: skip

    def weights(self) -> Weights:
        return {"actor": self.actor.parameters}

    def arrays(self) -> Arrays:
        actor = {"actor": self.actor.parameters, "actor_moments": self.actor.moments, "temperature": self.temperature}
        return actor | lasting("critic_1", self.critics[0]) | lasting("critic_2", self.critics[1])


@unchecked
@kernel
def _update(
    actor: TrainableNetwork, one: TrainableNetwork, two: TrainableNetwork,
    temperature: Array, batch: Batch, noise: Array, draws: Array,
    number: int, actor_number: int, step_size: float, target_rate: float, entropy: float,
) -> None:  # fmt: skip
    alpha = np.exp(temperature[0, 0])
    feed(batch.next_seen, actor.layout, actor.tape)
    bootstrap(actor, one, two, alpha, batch, noise[0], draws)
    for critic in (one, two):
        critic_gradient(critic, batch)
        adam(critic.parameters, critic.gradient, critic.moments, step_size, number)
        trail(critic.target, critic.parameters, target_rate)
    if actor_number:
        feed(batch.seen, actor.layout, actor.tape)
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
    """Draw an action for each row of the actor's tape, and put it after the state in the critics' tapes."""
    tape, head, (rows, actions) = actor.tape, actor.layout[-1]["writes"], noise.shape
    forward(actor.layout, actor.parameters, tape)
    for row in range(rows):
        for i in range(actions):
            drawn = squash(tape[row, head + i], tape[row, head + actions + i], noise[row, i])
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
    """Add the discounted soft value of the next states to `batch.returns`. The actor's tape holds its inputs there."""
    _act(actor, batch.next_states, noise, draws, one.tape, two.tape)
    forward(one.layout, one.target, one.tape)
    forward(two.layout, two.target, two.tape)
    q = one.layout[-1]["writes"]
    for row in range(len(noise)):
        value = min(one.tape[row, q], two.tape[row, q])
        for i in range(noise.shape[1]):
            value -= alpha * draws[LOG_DENSITY, row, i]
        batch.returns[row] += batch.discounts[row] * value


@kernel
def critic_gradient(critic: TrainableNetwork, batch: Batch) -> None:
    """Of the mean of ½(Q(s, a) - returns)²."""
    layout, tape, rows = critic.layout, critic.tape, len(batch.returns)
    put(batch.states, tape, 0)
    put(batch.actions, tape, batch.states.shape[1])
    forward(layout, critic.parameters, tape)
    q = layout[-1]["writes"]
    for row in range(rows):
        critic.deltas[row, q] = (tape[row, q] - batch.returns[row]) / np.float32(rows)
    backward(layout, critic.parameters, tape, critic.deltas, critic.gradient, PARAMETERS)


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
    """Of the mean of α log π(a) - min Q(s, a). The actor's tape holds its inputs. Returns the policy's entropy."""
    _act(actor, states, noise, draws, one.tape, two.tape)
    forward(one.layout, one.parameters, one.tape)
    forward(two.layout, two.parameters, two.tape)
    q, head, (rows, actions) = one.layout[-1]["writes"], actor.layout[-1]["writes"], noise.shape
    # Only the lower critic has a slope, so each carries back just those rows, which move to the top of its tape.
    ones = 0
    for row in range(rows):
        if one.tape[row, q] <= two.tape[row, q]:
            _move_up(one, row, ones)
            ones += 1
        else:
            _move_up(two, row, row - ones)
    by_action = last_inputs(one.layout, max(actions, 2))  # `matmul` would sum a lone column in another order
    for critic, count in ((one, ones), (two, rows - ones)):
        backward(by_action, critic.parameters, critic.tape[:count], critic.deltas[:count], critic.gradient, INPUTS)
    entropy, ones, stride = 0.0, 0, one.deltas.shape[1]
    for row in range(rows):
        if one.tape[row, q] <= two.tape[row, q]:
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
    backward(actor.layout, actor.parameters, actor.tape, actor.deltas, actor.gradient, PARAMETERS)
    return entropy / len(noise)


@inner
def _move_up(critic: TrainableNetwork, row: int, place: int) -> None:
    """Make a row's hidden layers those of an earlier place, ready for `backward`. Its input and its value stay."""
    tape, stride, head = critic.tape, critic.tape.shape[1], critic.layout[-1]
    begins = critic.layout[0]["normed"] or critic.layout[0]["writes"]
    if place < row:
        copy(head["writes"] - begins, at(tape, row * stride + begins), at(tape, place * stride + begins))
    critic.deltas[place, head["writes"]] = 1
