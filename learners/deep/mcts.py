"""Learning from search: the policy is fitted to the root's visit counts, and the value to the root's value."""

import math

import numpy as np
from numpy.random import Generator

from midstride.actors.nets.compiled import kernel
from midstride.actors.nets.network import PARAMETERS, backward, forward, forward_s, initialise, size
from midstride.learners.deep.off_policy import LARGEST_REWARD, Memory
from midstride.learners.deep.optimiser import TrainableNetwork, adam, trainee
from midstride.learners.deep.replay import put
from midstride.runtime.arrays import Array, Arrays, Weights
from midstride.runtime.experience import Transition

REWARDS_PER_UNIT = 10.0
"""The value output counts in this many typical rewards, so that its errors weigh about as much as the policy's."""
_LARGEST_TARGET = 1e4
"""In typical rewards from the baseline, beyond what the largest reward in every period would add up to."""
_LONGEST_HORIZON_PERIODS = 1e4


class SearchMemory(Memory):
    def forget_rewards(self) -> None:
        """The stored searches valued their leaves by the wild rewards' scale, so they go too."""
        super().forget_rewards()
        self.replay.oldest = self.replay.written


class MctsRule:
    """A `Rule`. Replay's action holds a search's targets, or zeros where there was no search.

    PUCT's c starts at 1, and its excess over `exploration` falls by a factor of e every `exploration_steps` steps.
    While every step has cost the same and no episode has terminated, there is nothing to learn, so the search is sent
    to unusual states: ordinary ones lose up to `curiosity` steps' cost.
    """

    _last_plausible = True

    def __init__(
        self, memory: Memory, layout: Array, rng: Generator, *,
        period_s: float, batch: int, step_size: float, exploration: float, exploration_steps: int, curiosity: float,
    ) -> None:  # fmt: skip
        self.memory, self._curiosity, self._period_s = memory, curiosity, period_s
        self.network = trainee(layout, initialise(layout, rng, head_gain=0.01), batch)
        self._batch = memory.new_batch(batch)
        self._step_size, self._exploration, self._exploration_steps = float(step_size), exploration, exploration_steps
        self._monotony = np.zeros(2)
        """The first reward, and 1 for as long as all experience fits one constant value."""
        self.update_s = 8e-6 + 3 * forward_s(layout, batch) + size(layout) * 4e-10

    def remember(self, step: Transition) -> None:
        if not self.memory.steps or abs(self._monotony[0]) > self.memory.screen.rewards.limit:
            self._monotony[:] = step.reward, 1
        if self._monotony[1]:
            self._watch_rewards(step)
        extras = step.choice.extras
        if extras is None or not self._plausible(float(extras[-1])):
            self.memory.add(step, 0)
        else:
            self.memory.add(step._replace(state=extras[: len(step.state)]), extras[len(step.state) :])

    def _plausible(self, value: float) -> bool:
        """Whether a search's value is one to learn from. The model may have given a wild reward, which is counted."""
        memory = self.memory
        periods = min(memory.horizon_s / self._period_s, _LONGEST_HORIZON_PERIODS)
        error = abs(value - memory.baseline)
        plausible = error * memory.reward_scale <= _LARGEST_TARGET + LARGEST_REWARD * periods
        # One wild value lingers in the kept subtree, as does one that has just emptied replay. It counts once.
        if not plausible and self._last_plausible and len(memory.replay):
            memory.screen.wild_rewards += error > memory.screen.rewards.limit
        self._last_plausible = plausible
        return plausible

    def _watch_rewards(self, step: Transition) -> None:
        first = self._monotony[0]
        periods = max(round(step.elapsed_s / self._period_s), 1)  # a lost reading's reward comes with the next
        if (step.terminated and first) or not min(first, periods * first) <= step.reward <= max(first, periods * first):
            self._monotony[1] = 0

    def update(self, number: int, rng: Generator) -> None:
        memory, network, batch = self.memory, self.network, self._batch
        memory.sample(batch, 1, rng)
        search_gradient(network, batch.states, batch.actions, memory.reward_scale / REWARDS_PER_UNIT, memory.baseline)
        adam(network.parameters, network.gradient, network.moments, self._step_size, number)

    def weights(self) -> Weights:
        memory = self.memory
        excess = math.exp(-memory.steps / self._exploration_steps) if self._exploration_steps else 0.0
        exploration, reward = self._exploration + (1 - self._exploration) * excess, 1 / memory.reward_scale
        first, flat = self._monotony.tolist()
        familiarity, lost = flat * self._curiosity * max(-first, 0), flat * (first == 0)
        scales = np.array([REWARDS_PER_UNIT * reward, memory.baseline, exploration, reward, familiarity, lost])
        return {"network": self.network.parameters, "scales": scales}

    def arrays(self) -> Arrays:
        return {"network": self.network.parameters, "network_moments": self.network.moments, "monotony": self._monotony}


@kernel
def search_gradient(network: TrainableNetwork, states: Array, targets: Array, scale: float, baseline: float) -> None:
    """Of the mean over the rows of the policy's cross-entropy plus ½(value - scale × (target - baseline))².

    `targets` is [rows, actions + 1]: shares that add up to 1, then a value. A row of zeros has no loss.
    """
    layout, tape, deltas = network.layout, network.tape, network.deltas
    put(states, tape, 0)
    forward(layout, network.parameters, tape)
    head, actions = layout[-1]["writes"], targets.shape[1] - 1
    for row in range(len(tape)):
        largest, total, weight = tape[row, head], 0.0, 0.0
        for i in range(actions):
            largest = max(largest, tape[row, head + i])
            weight += targets[row, i] / len(tape)
        for i in range(actions):
            # The floor keeps a hopeless action's gradient from becoming a denormal float, which is slow.
            deltas[row, head + i] = math.exp(max(tape[row, head + i] - largest, np.float32(-20)))
            total += deltas[row, head + i]
        for i in range(actions):
            deltas[row, head + i] = weight * (deltas[row, head + i] / total - targets[row, i])
        deltas[row, head + actions] = weight * (tape[row, head + actions] - scale * (targets[row, actions] - baseline))
    backward(layout, network.parameters, tape, deltas, network.gradient, PARAMETERS)
