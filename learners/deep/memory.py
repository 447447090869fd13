"""What an off-policy learner remembers: its replay buffer, and the statistics of its states and rewards."""

import math

import numpy as np
from numpy.random import Generator

from midstride.actors.nets.compiled import unchecked
from midstride.actors.perception.normaliser import Statistics
from midstride.actors.policy import Problem
from midstride.actors.saved_state import as_section, section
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
from midstride.learners.wild_values import WildValueFilter
from midstride.runtime.arrays import Action, Array, Arrays
from midstride.runtime.experience import Transition

LARGEST_REWARD = 10.0
"""After scaling. Otherwise a rare reward would be scaled up without limit."""

_gather = unchecked(gather)


class ReplayMemory:
    """A replay buffer, with the statistics that take the units out of its states and rewards.

    Networks learn `reward_scale * (value - baseline)`. The baseline is the constant value that best fits all
    experience, so no updates go into finding the level.

    Args:
        action_size: the floats in a stored action.
        capacity: the buffer's, in steps, or None for its default.
        extras: the floats that the update rule stores with each step.
        optimistic: keep the baseline from going below 0. Costs then make tried actions look worse than untried
            ones, which drives exploration before a first success.
    """

    def __init__(
        self, problem: Problem, action_size: int, capacity: int | None, extras: int = 0, optimistic: bool = False
    ) -> None:
        self.buffer = ReplayBuffer(problem.state_size, action_size, capacity, extras)
        self.statistics = Statistics(problem.state_size, problem.normalise)
        self.wild_filter = WildValueFilter(self.forget_rewards, problem.state_size, self.forget_readings)
        self.horizon_s = float(problem.horizon_s)
        self.steps = 0
        self.reward_scale = 1.0
        self.baseline = 0.0
        self.reward_changes = 0
        """How many steps ended an episode by termination, or had a different reward from the step before."""
        self._last_reward = 0.0
        self._optimistic = optimistic
        self._normalises = problem.normalise
        self._rewards = np.zeros(5)
        """Their count, their sum, their sum of squares, their largest size, and the sum of 1 - γ."""
        self._erased_before = 0
        """Rows before this number may have been erased after a checkpoint took them."""

    def add(self, step: Transition, action: Action, extras: Array | None = None) -> None:
        """Store a step, with its action as the update rule is to see it."""
        self.buffer.add(step, action, extras)
        self.statistics.add(step.next_state)
        count, total, squares, largest, endings = self._rewards.tolist()
        reward = step.reward
        if step.terminated or (count and reward != self._last_reward):
            self.reward_changes += 1
        self._last_reward = reward
        ending = 1.0 if step.terminated else -math.expm1(-step.elapsed_s / self.horizon_s)
        self._rewards[:] = (
            count + 1,
            total + reward,
            squares + reward * reward,
            max(largest, abs(reward)),
            endings + ending,
        )
        self.refresh()

    def refresh(self) -> None:
        """Work out `steps`, `baseline` and `reward_scale` from the rewards' statistics."""
        count, total, squares, largest, endings = self._rewards.tolist()
        self.baseline = total / endings if endings and (total > 0 or not self._optimistic) else 0.0
        self.steps = int(count)
        self.reward_scale = 1 / max(math.sqrt(squares / count), largest / LARGEST_REWARD) if largest else 1.0

    def forget_rewards(self) -> None:
        """Take the rewards that are now out of bounds out of the buffer and the statistics."""
        self._erased_before = self.buffer.written
        rows = self.buffer.table[self._erase_wild_rows(), : FOLLOWS + 1].astype(float)
        rewards = rows[:, REWARD]
        endings = np.where(rows[:, TERMINATED], 1.0, -np.expm1(-rows[:, ELAPSED] / self.horizon_s))
        weight = self.steps / max(len(rows), 1)  # the rows that are left stand for all steps so far
        largest = np.abs(rewards).max(initial=0)
        self._rewards[1:] = weight * rewards.sum(), weight * (rewards @ rewards), largest, weight * endings.sum()
        self.refresh()

    def forget_readings(self) -> None:
        """Take the readings that are now out of bounds out of the buffer and the statistics, and count them."""
        buffer = self.buffer
        columns = buffer.columns
        self._erased_before = buffer.written
        places = self._places(buffer.written)
        for row in buffer.table[places[self._has_wild_reading(places)]]:
            found = self.wild_filter.new_wild_readings(
                row[columns["state"]], row[columns["next_state"]], bool(row[FOLLOWS])
            )
            self.wild_filter.wild_readings += len(found)
        sensors = self.wild_filter.readings.retracted()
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
        """The places in the buffer's table of the rows before number `stop`."""
        return np.arange(self.buffer.oldest, stop) % len(self.buffer.table)

    def _readings(self, column: str, places: Array, sensors: Array) -> Array:
        readings: Array = self.buffer.table[np.ix_(places, self.buffer.columns[column].start + sensors)]
        return readings

    def _has_wild_reading(self, places: Array) -> Array:
        bounds = self.wild_filter.readings
        wild = np.zeros(len(places), bool)
        sensors = bounds.retracted()
        for column in ("state", "next_state"):
            states = self._readings(column, places, sensors)
            wild |= ((states < bounds.least[sensors]) | (states > bounds.most[sensors])).any(1)
        return wild

    def _erase_wild_rows(self) -> Array:
        """Overwrite each wild row with a copy of the last sound one, joined to neither neighbour.

        Returns the places of the sound rows.
        """
        table = self.buffer.table
        places = self._places(self._erased_before)
        wild = self._has_wild_reading(places) | (
            np.abs(table[places, REWARD], dtype=float) > self.wild_filter.rewards.limit
        )
        erased: Array = places[wild]
        sound: Array = places[~wild]
        if len(sound):
            sound_rows_before = np.cumsum(~wild)[wild]
            table[erased] = table[sound[np.maximum(sound_rows_before - 1, 0)]]
            table[erased, FOLLOWS] = table[(erased + 1) % len(table), FOLLOWS] = 0
            if wild[-1] and self._erased_before == self.buffer.written:
                self.wild_filter.cut()
        else:
            self.buffer.oldest = max(self.buffer.oldest, self._erased_before)
        return sound

    def save(self) -> Arrays:
        """What a checkpoint holds besides `arrays`."""
        changes = np.array([self.reward_changes, self._last_reward])
        return self.wild_filter.save() | {"erased_before": np.array([self._erased_before]), "reward_changes": changes}

    def restore(self, saved: Arrays) -> None:
        """Call it once the buffer and `arrays` are loaded. What a checkpoint lacks is judged from its experience."""
        self.refresh()
        changes, self._last_reward = saved.get("reward_changes", np.array([self.steps, 0.0])).tolist()
        self.reward_changes = int(changes)
        buffer = self.buffer
        if self.wild_filter.restore(saved):
            self._erased_before = min(int(saved["erased_before"][0]), buffer.written)
            self._erase_wild_rows()
            return
        count, _, squares, largest, _ = self._rewards.tolist()
        self.wild_filter.rewards.assume(math.sqrt(squares / max(count, 1)), largest)
        if len(buffer):
            states = buffer.table[self._places(buffer.written), buffer.columns["next_state"]]
            self.wild_filter.readings.assume(states.min(0), states.max(0))

    def save_transient(self) -> Arrays:
        buffer = self.buffer
        position = np.array([buffer.oldest, buffer.written, buffer.unbroken, self._erased_before], np.int64)
        return {"position": position} | as_section("wild", self.wild_filter.save_transient())

    def restore_transient(self, saved: Arrays) -> None:
        self.buffer.oldest, self.buffer.written, unbroken, self._erased_before = saved["position"].tolist()
        self.buffer.unbroken = bool(unbroken)
        self.wild_filter.restore_transient(section("wild", saved))

    def new_batch(self, rows: int) -> Batch:
        states, actions = self.buffer.columns["state"], self.buffer.columns["action"]
        return new_batch(rows, states.stop - states.start, actions.stop - actions.start)

    def sample(self, batch: Batch, n_step: int, rng: Generator) -> None:
        """Fill the batch with windows drawn uniformly."""
        buffer = self.buffer
        draw(buffer.table, buffer.oldest, buffer.written, rng.random(len(batch.spans)), n_step, batch.spans)
        self.gather(batch)

    def gather(self, batch: Batch) -> None:
        """Fill the batch with the windows that its `spans` name."""
        _gather(self.buffer.table, self.statistics.normaliser, self.reward_scale, self.baseline, self.horizon_s, batch)

    def arrays(self) -> Arrays:
        """The arrays, not copies, that a checkpoint must hold. Call `restore` after writing to them."""
        statistics = self.statistics
        return {"states": statistics.moments, "normaliser": statistics.normaliser, "rewards": self._rewards}
