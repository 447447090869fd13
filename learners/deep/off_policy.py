"""The learner that all agents with a replay buffer share. It stores experience, and paces an update rule."""

from typing import Protocol

import numpy as np
from numpy.random import Generator

from midstride.actors.saved_state import check_version, versioned
from midstride.learners.deep.memory import ReplayMemory
from midstride.learners.deep.replay import ReplayBuffer
from midstride.learners.learner import Learner
from midstride.runtime.arrays import Arrays, Weights
from midstride.runtime.errors import BadInput
from midstride.runtime.experience import Transition

PIECE_S = 3e-4
"""`train` makes as many updates as fit in this time, by their modelled cost, and at least one."""
BACKLOG_STEPS = 10
"""Updates owed for more steps than this are dropped."""
_TRANSIENT_VERSION = 1


class UpdateRule(Protocol):
    """An off-policy algorithm: what it stores of a step, and how it updates its networks."""

    memory: ReplayMemory
    update_s: float
    """The time that the virtual clock charges for one `update`."""

    def remember(self, step: Transition) -> None:
        """Add a step to `memory`."""
        ...

    def update(self, number: int, rng: Generator) -> None:
        """Make update `number`, counted from 1. The replay buffer is not empty."""
        ...

    def weights(self) -> Weights:
        """What the policies need, apart from the normaliser."""
        ...

    def arrays(self) -> Arrays:
        """The arrays, not copies, that a checkpoint must hold, apart from the memory's."""
        ...


class ReplayLearner(Learner):
    """Makes `updates_per_step` updates for each step after the first `warmup`, as far as time allows."""

    def __init__(self, rule: UpdateRule, updates_per_step: float, warmup: int) -> None:
        self.rule = rule
        self.train_s = rule.update_s
        self.replay: ReplayBuffer = rule.memory.buffer
        self._memory = rule.memory
        self.updates: int = 0
        self._updates_per_step = updates_per_step
        self._warmup = warmup
        self._updates_per_piece = max(1, int(PIECE_S / rule.update_s))
        self._owed = 0.0

    @property
    def waiting(self) -> str:  # type: ignore[override]
        steps = self._collected()
        return f"collecting experience: {steps} of {self._warmup} steps (agent.warmup)" if steps < self._warmup else ""

    def observe(self, step: Transition) -> None:
        for sound in self._memory.wild_filter.admit(step):
            self.rule.remember(sound)
            if self._collected() >= self._warmup:
                self._owed = min(self._owed + self._updates_per_step, 1 + BACKLOG_STEPS * self._updates_per_step)

    def train(self, rng: Generator) -> bool:
        if not len(self._memory.buffer) or self._collected() < self._warmup:
            return False
        for _ in range(min(self._updates_per_piece, int(self._owed))):
            self.updates += 1
            self._owed -= 1
            self.rule.update(self.updates, rng)
        return self._owed >= 1

    def gauges(self) -> dict[str, float]:
        return self._memory.wild_filter.gauges()

    def weights(self) -> Weights:
        return {**self.rule.weights(), "normaliser": self._memory.statistics.normaliser}

    def save(self) -> Arrays:
        return self._arrays() | self._memory.save()

    def restore(self, saved: Arrays) -> None:
        own = self._arrays()
        if any(name not in saved or saved[name].shape != array.shape for name, array in own.items()):
            raise BadInput("The checkpoint is of another network. Keep the run's agent.hidden, perception and world.")
        for name, array in own.items():
            array[...] = saved[name]
        self.updates = int(saved["progress"][0])
        self._owed = float(saved["progress"][1])
        self._memory.restore(saved)

    def save_transient(self) -> Arrays:
        return versioned(_TRANSIENT_VERSION, self._memory.save_transient())

    def restore_transient(self, saved: Arrays) -> None:
        check_version(self, saved, _TRANSIENT_VERSION)
        self._memory.restore_transient(saved)

    def _arrays(self) -> Arrays:
        return {**self.rule.arrays(), **self._memory.arrays(), "progress": np.array([self.updates, self._owed])}

    def _collected(self) -> int:
        """The steps that count towards the warm-up.

        A learner that was restored without its replay buffer warms up again, or it would overfit the first few rows.
        """
        buffer = self._memory.buffer
        return self._memory.steps if len(buffer) == len(buffer.table) else len(buffer)
