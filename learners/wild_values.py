"""An outlier filter: it keeps wild readings and rewards away from a learner, and counts them."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np

from midstride.actors.perception.reading_bounds import ENOUGH, ReadingBounds
from midstride.actors.saved_state import as_section, section
from midstride.learners.reward_bounds import RewardBounds
from midstride.learners.saved_steps import restore_steps, save_steps
from midstride.runtime.arrays import Array, Arrays
from midstride.runtime.experience import Transition

COUNTS = "wild_counts"
"""The name of the two totals in a checkpoint."""

_MOST_HELD = 1000
_SIMILAR = 30.0
"""Values within this factor of each other are evidence for each other."""
_WINDOW_STEPS = 20_000
"""Evidence for a value must have come within this many steps."""
_FAR = 1000.0
_FAR_WINDOW_STEPS = 250
"""A value that is _FAR times beyond its bound must recur within this shorter window to be believed."""
_REPEAT_WEIGHT = 0.1
"""As evidence, a reading that equals an earlier one counts this much. Real readings vary, and error codes do not."""
_REVIEW_STEPS = 50
"""This long after the last step was held, the held steps are checked against the bounds again."""


class WildReading(NamedTuple):
    sensor: int
    value: float


@dataclass
class _HeldStep:
    number: int
    step: Transition | None
    """None for a reward that was learned from at first, and then taken back."""
    readings: list[WildReading]
    """Its readings that are counted as wild."""
    reward: float | None
    """The size of its reward, if that is counted as wild."""


def _similar(one: float, other: float) -> bool:
    return abs(one) <= _SIMILAR * abs(other) and abs(other) <= _SIMILAR * abs(one)


def _nothing() -> None:
    pass


class WildValueFilter:
    """A learner calls it like this: `for sound in wild_filter.admit(step): learn(sound)`.

    A step with a value out of bounds is held back, and the next is marked as following a gap. If such values keep
    coming they are real: the bounds widen, the held steps are let through, and they no longer count as wild.

    The first values have nothing to be compared with, so they are let through. If later ones show them to be wild,
    the filter calls `forget_rewards` or `forget_readings`, and the learner undoes what is now out of bounds.
    Learners over features give no `sensors`, since a wild reading only activates some outlying tiles.
    """

    def __init__(
        self, forget_rewards: Callable[[], None], sensors: int = 0, forget_readings: Callable[[], None] = _nothing
    ) -> None:
        self.rewards = RewardBounds()
        self.readings = ReadingBounds(sensors)
        self.wild_readings = 0
        self.wild_rewards = 0
        self._has_sensors = sensors > 0
        self._forget_rewards = forget_rewards
        self._forget_readings = forget_readings
        self._held: deque[_HeldStep] = deque(maxlen=_MOST_HELD)
        self._number = 0
        self._last_admitted = 0
        self._review_at = 0

    def admit(self, step: Transition) -> Sequence[Transition]:
        """The steps to learn from now: nearly always just this one."""
        self._number += 1
        if not self._sound(step):
            return self._hold(step)
        retracted = self._add(step)
        if retracted and not self._sound(step):  # the step has shown its own first state to be wild
            return self._hold(step)
        if self._number == self._review_at:
            return [*self._release(), self._mark_gap(step, self._number)]
        return (self._mark_gap(step, self._number),)

    def cut(self) -> None:
        """Mark the next step as following a gap."""
        self._last_admitted = -1

    def new_wild_readings(self, state: Array, next_state: Array, follows: bool) -> list[WildReading]:
        """The first wild sensor of each of a step's states, unless the step before had that reading too."""
        before = self.readings.first_wild(state)
        after = self.readings.first_wild(next_state)
        found = [WildReading(before, float(state[before]))] if before >= 0 and not follows else []
        moved_into_history = 0 <= before < after and state[before] == next_state[after]
        if after >= 0 and not moved_into_history:
            found.append(WildReading(after, float(next_state[after])))
        return found

    def gauges(self) -> dict[str, float]:
        rewards = {"wild_rewards": float(self.wild_rewards)}
        return rewards | {"wild_readings": self.wild_readings} if self._has_sensors else rewards

    def save(self) -> Arrays:
        """Held steps are left out: after a restore they stay counted as wild."""
        counts = np.array([self.wild_readings, self.wild_rewards])
        saved = {"reward_bounds": self.rewards.save(), COUNTS: counts}
        return saved | {"reading_bounds": self.readings.table} if self._has_sensors else saved

    def restore(self, saved: Arrays) -> bool:
        """Returns False if the checkpoint has no bounds, as up to version 0.2. The learner then assumes some."""
        if COUNTS in saved:
            self.wild_readings, self.wild_rewards = saved[COUNTS].tolist()
        if "reward_bounds" not in saved:
            return False
        self.rewards.restore(saved["reward_bounds"])
        if self._has_sensors:
            self.readings.table[:] = saved["reading_bounds"]
        return True

    def save_transient(self) -> Arrays:
        """The held steps, which `save` leaves out."""
        entries = [(held.number, held.step is not None, len(held.readings), held.reward or 0.0) for held in self._held]
        saved = {
            "numbers": np.array([self._number, self._last_admitted, self._review_at]),
            "held": np.array(entries, float),
            "readings": np.array([reading for held in self._held for reading in held.readings], float),
        }
        return saved | as_section("steps", save_steps([held.step for held in self._held if held.step is not None]))

    def restore_transient(self, saved: Arrays) -> None:
        self._number, self._last_admitted, self._review_at = saved["numbers"].tolist()
        steps = iter(restore_steps(section("steps", saved)))
        readings = (WildReading(int(sensor), value) for sensor, value in saved["readings"].tolist())
        self._held.clear()
        for number, has_step, reading_count, reward in saved["held"].tolist():
            step = next(steps) if has_step else None
            self._held.append(_HeldStep(int(number), step, list(islice(readings, int(reading_count))), reward or None))

    def _sound(self, step: Transition) -> bool:
        return abs(step.reward) <= self.rewards.limit and self._readings_sound(step)

    def _readings_sound(self, step: Transition) -> bool:
        if not self._has_sensors:
            return True
        return self.readings.first_wild(step.next_state) < 0 and self.readings.first_wild(step.state) < 0

    def _add(self, step: Transition) -> bool:
        """Widen the bounds by a step's values. Returns whether an earlier reading turned out to be wild."""
        sizes = self.rewards.add(abs(float(step.reward))) if step.reward else None
        if sizes:
            self.wild_rewards += len(sizes)
            self._held.extend(_HeldStep(self._number, None, [], size) for size in sizes)
            self._forget_rewards()
        if not self._has_sensors:
            return False
        retracted = False if step.follows else self.readings.add(step.state)
        if self.readings.add(step.next_state):
            retracted = True
        if retracted:
            self._forget_readings()
        return retracted

    def _mark_gap(self, step: Transition, number: int) -> Transition:
        after_gap = number != self._last_admitted + 1
        self._last_admitted = number
        return step._replace(follows=False) if after_gap else step

    def _hold(self, step: Transition) -> list[Transition]:
        """Hold a step back. If its wild value has come often enough to be real, returns the steps that are released."""
        held = _HeldStep(self._number, step, [], None)
        self._held.append(held)
        self._review_at = self._number + _REVIEW_STEPS  # by then, ordinary values may have widened the bounds
        if abs(step.reward) > self.rewards.limit:
            held.reward = abs(float(step.reward))
            self.wild_rewards += 1
        if not self._readings_sound(step):
            held.readings = self.new_wild_readings(step.state, step.next_state, step.follows)
            self.wild_readings += len(held.readings)
            if not held.readings or not self._reading_recurs(held.readings[-1]):
                return []
            self.readings.confirm(step.next_state if self.readings.first_wild(step.next_state) >= 0 else step.state)
        elif held.reward is not None and self._reward_recurs(held.reward):
            self.rewards.confirm(held.reward)
        else:
            return []
        return self._release()

    def _reading_recurs(self, reading: WildReading) -> bool:
        recent = self._recent(self.readings.excess(*reading))
        values = [other.value for held in recent for other in held.readings if _similar(other.value, reading.value)]
        distinct = len(set(values))
        return distinct + _REPEAT_WEIGHT * (len(values) - distinct) >= ENOUGH

    def _reward_recurs(self, size: float) -> bool:
        recent = self._recent(size / self.rewards.limit)
        similar = [held for held in recent if held.reward is not None and _similar(held.reward, size)]
        # A reward that came with a wild reading may have been computed from it, so it is no evidence.
        evidence = [held for held in similar if held.step is None or self._readings_sound(held.step)]
        return len(evidence) >= ENOUGH

    def _recent(self, excess: float) -> list[_HeldStep]:
        """The held steps that count as evidence for a value this many times beyond its bound."""
        since = self._number - (_FAR_WINDOW_STEPS if excess > _FAR else _WINDOW_STEPS)
        return [held for held in self._held if held.number > since]

    def _release(self) -> list[Transition]:
        """Stop counting the held values that are now within bounds, and let through the steps that have no others."""
        released = []
        waiting = self._held
        self._held = deque(maxlen=_MOST_HELD)
        for held in waiting:
            still_wild = [reading for reading in held.readings if self.readings.excess(*reading) > 1]
            self.wild_readings -= len(held.readings) - len(still_wild)
            held.readings = still_wild
            if held.reward is not None and held.reward <= self.rewards.limit:
                self.wild_rewards -= 1
                held.reward = None
            if held.step and self._sound(held.step):
                self._add(held.step)
                released.append(self._mark_gap(held.step, held.number))
            elif held.step or held.reward:
                self._held.append(held)
        return released
