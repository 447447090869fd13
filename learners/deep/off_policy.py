"""The learner that SAC and DQN share: it stores experience, keeps its statistics, and paces an update rule."""

import math
from typing import Protocol

import numpy as np
from numpy.random import Generator

from midstride.actors.nets.compiled import unchecked
from midstride.actors.perception.normaliser import Statistics
from midstride.actors.policy import Problem
from midstride.learners.deep.replay import (
    ELAPSED,
    FOLLOWS,
    REWARD,
    TERMINATED,
    Batch,
    ReplayBuffer,
    draw,
    gather,
    new_batch,
)
from midstride.learners.wild_values import UNSCREENED, WildValueFilter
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

    screen = UNSCREENED
    _erased_before = 0
    """Rows before this number may have been erased after a checkpoint took them."""
    _normalises = True

    def __init__(
        self, problem: Problem, action_size: int, capacity: int | None, extras: int = 0, hopeful: bool = False
    ) -> None:
        self.replay = ReplayBuffer(problem.state_size, action_size, capacity, extras)
        self.statistics = Statistics(problem.state_size, problem.normalise)
        self.steps = 0
        self.reward_scale, self.baseline = 1.0, 0.0
        self._horizon_s, self._hopeful = float(problem.horizon_s), hopeful
        self._rewards = np.zeros(5)  # the count, the sum, the sum of squares, the largest size, the sum of 1 - γ
        self._normalises = problem.normalise
        self.screen = WildValueFilter(self.forget_rewards, problem.state_size, self.forget_readings)

    @property
    def horizon_s(self) -> float:
        return self._horizon_s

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

    def forget_rewards(self) -> None:
        """Take the rewards that are now out of bounds out of replay and the statistics."""
        self._erased_before = self.replay.written
        rows = self.replay.table[self._erase_wild_rows(), : FOLLOWS + 1].astype(float)
        rewards = rows[:, REWARD]
        endings = np.where(rows[:, TERMINATED], 1.0, -np.expm1(-rows[:, ELAPSED] / self._horizon_s))
        weight = self.steps / max(len(rows), 1)  # the rows that are left stand for all steps so far
        largest = np.abs(rewards).max(initial=0)
        self._rewards[1:] = weight * rewards.sum(), weight * (rewards @ rewards), largest, weight * endings.sum()
        self.refresh()

    def forget_readings(self) -> None:
        """Take the readings that are now out of bounds out of replay and the statistics, and count them."""
        replay, columns = self.replay, self.replay.columns
        self._erased_before = replay.written
        places = self._places(replay.written)
        for row in replay.table[places[self._has_wild_reading(places)]]:
            found = self.screen.new_wild_readings(row[columns["state"]], row[columns["next_state"]], bool(row[FOLLOWS]))
            self.screen.wild_readings += len(found)
        sensors = self.screen.readings.retracted()
        states = self._readings("next_state", self._erase_wild_rows(), sensors)
        fresh = Statistics(len(sensors), self._normalises)
        if len(states) > 1:
            earlier = states[:-1]
            fresh.moments[0] = len(earlier)
            fresh.moments[1] = earlier.mean(0, dtype=float)
            fresh.moments[2] = len(earlier) * earlier.var(0, dtype=float)
        if len(states):
            fresh.add(states[-1])  # which also works out the normaliser
        self.statistics.moments[:, sensors] = fresh.moments
        self.statistics.normaliser[:, sensors] = fresh.normaliser

    def _places(self, stop: int) -> Array:
        """In the table, of the rows before number `stop`."""
        return np.arange(self.replay.oldest, stop) % len(self.replay.table)

    def _readings(self, column: str, places: Array, sensors: Array) -> Array:
        readings: Array = self.replay.table[np.ix_(places, self.replay.columns[column].start + sensors)]
        return readings

    def _has_wild_reading(self, places: Array) -> Array:
        bounds, wild = self.screen.readings, np.zeros(len(places), bool)
        sensors = bounds.retracted()
        for column in ("state", "next_state"):
            states = self._readings(column, places, sensors)
            wild |= ((states < bounds.least[sensors]) | (states > bounds.most[sensors])).any(1)
        return wild

    def _erase_wild_rows(self) -> Array:
        """Overwrite each with a copy of the last sound row, in no window. Returns the places of the sound rows."""
        table, places = self.replay.table, self._places(self._erased_before)
        wild = self._has_wild_reading(places) | (np.abs(table[places, REWARD], dtype=float) > self.screen.rewards.limit)
        erased: Array = places[wild]
        sound: Array = places[~wild]
        if len(sound):
            table[erased] = table[sound[np.maximum(np.cumsum(~wild)[wild] - 1, 0)]]
            table[erased, FOLLOWS] = table[(erased + 1) % len(table), FOLLOWS] = 0
            if wild[-1] and self._erased_before == self.replay.written:
                self.screen.cut()
        else:
            self.replay.oldest = max(self.replay.oldest, self._erased_before)
        return sound

    def save_screen(self) -> Arrays:
        return self.screen.save() | {"erased_before": np.array([self._erased_before])}

    def restore_screen(self, saved: Arrays) -> None:
        """Replay is already loaded. Where the checkpoint has no bounds, they are those of its experience."""
        replay = self.replay
        if self.screen.restore(saved):
            self._erased_before = min(int(saved["erased_before"][0]), replay.written)
            self._erase_wild_rows()
            return
        count, _, squares, largest, _ = self._rewards.tolist()
        self.screen.rewards.assume(math.sqrt(squares / max(count, 1)), largest)
        if len(replay):
            states = replay.table[self._places(replay.written), replay.columns["next_state"]]
            self.screen.readings.assume(states.min(0), states.max(0))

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
        steps = self._collected()
        return f"collecting experience: {steps} of {self._warmup} steps (agent.warmup)" if steps < self._warmup else ""

    def _collected(self) -> int:
        """A learner that was restored without its replay warms up again, or it would overfit the first few rows."""
        rows = len(self.replay)
        return self.rule.memory.steps if rows == len(self.replay.table) else rows

    def observe(self, step: Transition) -> None:
        for sound in self.rule.memory.screen.admit(step):
            self.rule.remember(sound)
            if self._collected() >= self._warmup:
                self._owed = min(self._owed + self._per_step, 1 + BACKLOG_STEPS * self._per_step)

    def train(self, rng: Generator) -> bool:
        if not len(self.replay) or self._collected() < self._warmup:
            return False
        for _ in range(min(self._piece, int(self._owed))):
            self.updates += 1
            self._owed -= 1
            self.rule.update(self.updates, rng)
        return self._owed >= 1

    def gauges(self) -> dict[str, float]:
        return self.rule.memory.screen.gauges()

    def weights(self) -> Weights:
        return {**self.rule.weights(), "normaliser": self.rule.memory.statistics.normaliser}

    def save(self) -> Arrays:
        return self._arrays() | self.rule.memory.save_screen()

    def _arrays(self) -> Arrays:
        return {**self.rule.arrays(), **self.rule.memory.arrays(), "progress": np.array([self.updates, self._owed])}

    def restore(self, saved: Arrays) -> None:
        own = self._arrays()
        if any(name not in saved or saved[name].shape != array.shape for name, array in own.items()):
            raise BadInput("The checkpoint is of another network. Keep the run's agent.hidden, perception and world.")
        for name, array in own.items():
            array[...] = saved[name]
        self.updates, self._owed = int(saved["progress"][0]), float(saved["progress"][1])
        self.rule.memory.refresh()
        self.rule.memory.restore_screen(saved)
