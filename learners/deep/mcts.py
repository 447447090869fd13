"""Learning from search, as in AlphaZero (Silver et al. 2018).

The network's policy is fitted to the root's visit counts. Its value is fitted to the root's value, not to the
episode's return, so a task with no resets learns too.
"""

import math

import numpy as np
from numpy.random import Generator

from midstride.actors.nets.compiled import kernel
from midstride.actors.nets.network import PARAMETERS, backward, forward, forward_s, initialise, size
from midstride.actors.planning import search
from midstride.learners.deep.memory import LARGEST_REWARD, ReplayMemory
from midstride.learners.deep.optimiser import TrainableNetwork, adam, trainable
from midstride.learners.deep.replay import put
from midstride.runtime.arrays import Array, Arrays, Weights
from midstride.runtime.experience import Transition

REWARDS_PER_UNIT = 10.0
"""The value output counts in this many typical rewards, so that its errors weigh about as much as the policy's."""
_LARGEST_TARGET = 1e4
"""In typical rewards from the baseline, beyond what the largest reward in every period would add up to."""
_LONGEST_HORIZON_PERIODS = 1e4


class SearchMemory(ReplayMemory):
    """Stores a search's targets in place of the action: [actions + 1], or zeros where there was no search."""

    _last_plausible = True

    def forget_rewards(self) -> None:
        """The stored searches valued their leaves by the wild rewards' scale, so they go too."""
        super().forget_rewards()
        self.buffer.oldest = self.buffer.written

    def check_value(self, value: float, period_s: float) -> bool:
        """Whether a search's value is one to learn from. The model may have given a wild reward, which is counted."""
        periods = min(self.horizon_s / period_s, _LONGEST_HORIZON_PERIODS)
        error = abs(value - self.baseline)
        plausible = error * self.reward_scale <= _LARGEST_TARGET + LARGEST_REWARD * periods
        # One wild value lingers in the kept subtree, as does one that has just emptied the buffer. It counts once.
        is_new = not plausible and self._last_plausible and len(self.buffer) > 0
        if is_new and error > self.wild_filter.rewards.limit:
            self.wild_filter.wild_rewards += 1
        self._last_plausible = plausible
        return plausible

    def save_transient(self) -> Arrays:
        return super().save_transient() | {"last_plausible": np.array([self._last_plausible])}

    def restore_transient(self, saved: Arrays) -> None:
        super().restore_transient(saved)
        self._last_plausible = bool(saved["last_plausible"][0])


class MctsRule:
    """An `UpdateRule` that learns from the `extras` of `MctsPolicy`'s choices.

    Args:
        layout: the network's, from `mlp`. Its outputs are a logit for each action, and then the value.
        rng: draws the first parameters.
        batch: searches in each update.
        step_size: Adam's.
        exploration, exploration_steps: PUCT's c starts at 1. Its excess over `exploration` falls by a factor of e in
            that many steps.
        curiosity: while every step has cost the same and no episode has terminated, there is nothing to learn. So the
            search is sent to unusual states: ordinary ones lose up to this many steps' cost.
    """

    def __init__(
        self, memory: SearchMemory, layout: Array, rng: Generator, *,
        period_s: float, batch: int, step_size: float, exploration: float, exploration_steps: int, curiosity: float,
    ) -> None:  # fmt: skip
        self.memory: ReplayMemory = memory
        self.network = trainable(layout, initialise(layout, rng, head_gain=0.01), batch)
        self.update_s = 8e-6 + 3 * forward_s(layout, batch) + size(layout) * 4e-10
        self._check_value = memory.check_value
        self._batch = memory.new_batch(batch)
        self._period_s = period_s
        self._step_size = float(step_size)
        self._exploration = exploration
        self._exploration_steps = exploration_steps
        self._curiosity = curiosity
        self._monotony = np.zeros(2)
        """The first reward, and 1 for as long as all experience fits one constant value."""

    def remember(self, step: Transition) -> None:
        if not self.memory.steps or abs(self._monotony[0]) > self.memory.wild_filter.rewards.limit:
            self._monotony[:] = step.reward, 1
        if self._monotony[1] and self._breaks_monotony(step):
            self._monotony[1] = 0
        extras = step.choice.extras
        if extras is None or not self._check_value(float(extras[-1]), self._period_s):
            self.memory.add(step, 0)
        else:
            root_state, targets = extras[: len(step.state)], extras[len(step.state) :]
            self.memory.add(step._replace(state=root_state), targets)

    def _breaks_monotony(self, step: Transition) -> bool:
        first = self._monotony[0]
        if step.terminated and first:
            return True
        periods = max(round(step.elapsed_s / self._period_s), 1)  # a lost reading's reward comes with the next
        return not min(first, periods * first) <= step.reward <= max(first, periods * first)

    def update(self, number: int, rng: Generator) -> None:
        memory = self.memory
        network = self.network
        batch = self._batch
        memory.sample(batch, 1, rng)
        search_gradient(network, batch.states, batch.actions, memory.reward_scale / REWARDS_PER_UNIT, memory.baseline)
        adam(network.parameters, network.gradient, network.moments, self._step_size, number)

    def weights(self) -> Weights:
        memory = self.memory
        excess = math.exp(-memory.steps / self._exploration_steps) if self._exploration_steps else 0.0
        typical_reward = 1 / memory.reward_scale
        first_reward, monotonous = self._monotony.tolist()
        scales = np.zeros(search.SCALES)
        scales[search.UNIT] = REWARDS_PER_UNIT * typical_reward
        scales[search.BASELINE] = memory.baseline
        scales[search.EXPLORATION] = self._exploration + (1 - self._exploration) * excess
        scales[search.REWARD] = typical_reward
        scales[search.FAMILIARITY] = monotonous * self._curiosity * max(-first_reward, 0)
        scales[search.UNINFORMED] = monotonous if first_reward == 0 else 0
        return {"network": self.network.parameters, "scales": scales}

    def arrays(self) -> Arrays:
        return {"network": self.network.parameters, "network_moments": self.network.moments, "monotony": self._monotony}


@kernel
def search_gradient(network: TrainableNetwork, states: Array, targets: Array, scale: float, baseline: float) -> None:
    """Set `network.gradient` to that of the mean of the policy's cross-entropy plus ½(value - scaled target)².

    Args:
        states: [rows, state size], normalised.
        targets: [rows, actions + 1]: shares of the visits, then the root's value. A row of zeros has no loss.
        scale, baseline: the value output learns `scale * (target - baseline)`.
    """
    layout, activations, deltas = network.layout, network.activations, network.deltas
    put(states, activations, 0)
    forward(layout, network.parameters, activations)
    head = layout[-1]["writes"]
    actions = targets.shape[1] - 1
    for row in range(len(activations)):
        largest = activations[row, head]
        total = 0.0
        weight = 0.0
        for i in range(actions):
            largest = max(largest, activations[row, head + i])
            weight += targets[row, i] / len(activations)
        for i in range(actions):
            # The floor keeps a hopeless action's gradient from becoming a denormal float, which is slow.
            deltas[row, head + i] = math.exp(max(activations[row, head + i] - largest, np.float32(-20)))
            total += deltas[row, head + i]
        for i in range(actions):
            deltas[row, head + i] = weight * (deltas[row, head + i] / total - targets[row, i])
        error = activations[row, head + actions] - scale * (targets[row, actions] - baseline)
        deltas[row, head + actions] = weight * error
    backward(layout, network.parameters, activations, deltas, network.gradient, PARAMETERS)
