"""The learner that SAC and DQN share: it stores experience, keeps its statistics, and paces an update rule."""

import math
from typing import Protocol

import numpy as np
from numpy.random import Generator

from midstride.actors.compiled import unchecked
from midstride.actors.normaliser import Statistics
from midstride.actors.policy import Problem
from midstride.learners.replay import Batch, Replay, draw, gather, new_batch
from midstride.runtime.arrays import Action, Array, Arrays, Weights
from midstride.runtime.errors import BadInput
from midstride.runtime.experience import Transition

PIECE_S = 3e-4
"""`train` makes as many updates as fit in this time, by their modelled cost, and at least one."""
BACKLOG_STEPS = 10
"""Updates owed for more steps than this are forgiven."""
LARGEST_REWARD = 10.0
"""After scaling. Otherwise a rare reward would be scaled up without limit."""

_gather = unchecked(gather)


class Memory:
    """Replay, with the statistics that take the units out of its states and rewards.

    Networks learn `reward_scale * (value - baseline)`. The baseline is the constant value that best fits all
    experience, so no updates go into finding the level. If `hopeful` it is never negative: then costs make tried
    actions look worse than untried ones, which is what drives exploration before a first success.
    """

    def __init__(
        self, problem: Problem, action_size: int, capacity: int | None, extras: int = 0, hopeful: bool = False
    ) -> None:
        self.replay = Replay(problem.state_size, action_size, capacity, extras)
        self.statistics = Statistics(problem.state_size, problem.normalise)
        self.steps = 0
        self.reward_scale, self.baseline = 1.0, 0.0
        self._horizon_s, self._hopeful = float(problem.horizon_s), hopeful
        self._rewards = np.zeros(5)  # the count, the sum, the sum of squares, the largest size, the sum of 1 - γ

    def add(self, step: Transition, action: Action, extras: Array | None = None) -> None:
        self.replay.add(step, action, extras)
        self.statistics.add(step.next_state)
        count, total, squares, largest, endings = self._rewards.tolist()
        reward, ending = step.reward, 1.0 if step.terminated else -math.expm1(-step.elapsed_s / self._horizon_s)
        self._rewards[:] = (
            count + 1,
            total + reward,
            squares + reward * reward,
            max(largest, abs(reward)),
            endings + ending,
        )
        self.refresh()

    def refresh(self) -> None:
        """Call after changing `arrays`."""
        count, total, squares, largest, endings = self._rewards.tolist()
        self.baseline = total / endings if endings and (total > 0 or not self._hopeful) else 0.0
        self.steps = int(count)
        self.reward_scale = 1 / max(math.sqrt(squares / count), largest / LARGEST_REWARD) if largest else 1.0

    def new_batch(self, rows: int) -> Batch:
        states, actions = self.replay.columns["state"], self.replay.columns["action"]
        return new_batch(rows, states.stop - states.start, actions.stop - actions.start)

    def sample(self, batch: Batch, n_step: int, rng: Generator) -> None:
        """Fill the batch with windows drawn uniformly."""
        replay = self.replay
        draw(replay.table, replay.oldest, replay.written, rng.random(len(batch.spans)), n_step, batch.spans)
        self.gather(batch)

    def gather(self, batch: Batch) -> None:
        """Fill the batch with the windows that its `spans` name."""
        _gather(self.replay.table, self.statistics.normaliser, self.reward_scale, self.baseline, self._horizon_s, batch)

    def arrays(self) -> Arrays:
        statistics = self.statistics
        return {"states": statistics.moments, "normaliser": statistics.normaliser, "rewards": self._rewards}


class Rule(Protocol):
    """An off-policy update rule."""

    memory: Memory
    update_s: float
    """A fixed model of the mean time of `update`."""

    def remember(self, step: Transition) -> None: ...

    def update(self, number: int, rng: Generator) -> None:
        """Make update `number`, counted from 1. Replay is not empty."""
        ...

    def weights(self) -> Weights:
        """What the policies need, apart from the normaliser."""
        ...

    def arrays(self) -> Arrays:
        """The arrays themselves that a checkpoint must hold, apart from the memory's."""
        ...


class ReplayLearner:
    """A `Learner` that owes `updates_per_step` updates for each step after the first `warmup`."""

    def __init__(self, rule: Rule, updates_per_step: float, warmup: int) -> None:
        self.rule, self.replay, self.train_s = rule, rule.memory.replay, rule.update_s
        self.updates = 0
        self._per_step, self._warmup = updates_per_step, warmup
        self._piece = max(1, int(PIECE_S / rule.update_s))
        self._owed = 0.0

    @property
    def waiting(self) -> str:
        steps = self.rule.memory.steps
        return f"collecting experience: {steps} of {self._warmup} steps (agent.warmup)" if steps < self._warmup else ""

    def observe(self, step: Transition) -> None:
        self.rule.remember(step)
        if self.rule.memory.steps >= self._warmup:
            self._owed = min(self._owed + self._per_step, 1 + BACKLOG_STEPS * self._per_step)

    def train(self, rng: Generator) -> bool:
        if not len(self.replay):
            return False
        for _ in range(min(self._piece, int(self._owed))):
            self.updates += 1
            self._owed -= 1
            self.rule.update(self.updates, rng)
        return self._owed >= 1

    def weights(self) -> Weights:
        return {**self.rule.weights(), "normaliser": self.rule.memory.statistics.normaliser}

    def save(self) -> Arrays:
        return {**self.rule.arrays(), **self.rule.memory.arrays(), "progress": np.array([self.updates, self._owed])}

    def restore(self, saved: Arrays) -> None:
        own = self.save()
        if any(name not in saved or saved[name].shape != array.shape for name, array in own.items()):
            raise BadInput("The checkpoint is of another network. Keep the run's agent.hidden, perception and world.")
        for name, array in own.items():
            array[...] = saved[name]
        self.updates, self._owed = int(saved["progress"][0]), float(saved["progress"][1])
        self.rule.memory.refresh()
