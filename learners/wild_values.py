"""Keeps wild readings and rewards away from a learner, and counts them."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from midstride.actors.perception.reading_bounds import ENOUGH, ReadingBounds
from midstride.learners.reward_bounds import RewardBounds
from midstride.runtime.arrays import Array, Arrays
from midstride.runtime.experience import Transition

COUNTS = "wild_counts"
"""The name of the two totals in a checkpoint."""

_MOST_HELD = 1000
_SIMILAR = 30.0
"""Values within this factor of each other are evidence for each other."""
_WINDOW_STEPS = 20_000
_FAR, _FAR_WINDOW_STEPS = 1000.0, 250
"""A value that is this many times beyond its bound must be far more frequent to be believed."""
_REPEAT_WEIGHT = 0.1
"""Of a reading that equals an earlier one. Real readings vary, and an error code such as 65535 does not."""
_REVIEW_STEPS = 50


class Reading(NamedTuple):
    sensor: int
    value: float


@dataclass
class _Held:
    number: int
    step: Transition | None
    """None for a reward that was learned from at first, and then taken back."""
    readings: list[Reading]
    reward: float | None
    """The size. These two hold only what is counted as wild."""


def _similar(one: float, other: float) -> bool:
    return abs(one) <= _SIMILAR * abs(other) and abs(other) <= _SIMILAR * abs(one)


def _nothing() -> None:
    pass


class WildValueFilter:
    """Stands before a learner, which calls `for step in screen.admit(step): learn(step)`.

    A step with a value out of bounds is held back, and the next is marked as following a gap. If such values keep
    coming they are real: the bounds widen, the held steps are let through, and they no longer count as wild.

    The first values have nothing to be compared with, so they are let through. If later ones show them to be wild,
    the screen calls `forget_rewards` or `forget_readings`, and the learner undoes what is now out of bounds.
    Learners over features give no `sensors`, since tile coding has already clamped their readings.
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
        self._held: deque[_Held] = deque(maxlen=_MOST_HELD)
        self._number = 0
        self._last_admitted = 0
        self._review_at = 0

    def admit(self, step: Transition) -> Sequence[Transition]:
        """The steps to learn from now: nearly always just this one."""
        self._number += 1
        # A step can show its own first state to be wild.
        if not self._sound(step) or (self._add(step) and not self._sound(step)):
            return self._hold(step)
        if self._number == self._review_at:
            return [*self._release(), self._joined(step, self._number)]
        return (self._joined(step, self._number),)

    def cut(self) -> None:
        """Mark the next step as following a gap."""
        self._last_admitted = -1

    def new_wild_readings(self, state: Array, next_state: Array, follows: bool) -> list[Reading]:
        """The first wild sensor of each of a step's states, unless the step before had that reading too."""
        before, after = self.readings.first_wild(state), self.readings.first_wild(next_state)
        found = [Reading(before, float(state[before]))] if before >= 0 and not follows else []
        moved_into_history = 0 <= before < after and state[before] == next_state[after]
        if after >= 0 and not moved_into_history:
            found.append(Reading(after, float(next_state[after])))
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

    def _sound(self, step: Transition) -> bool:
        return abs(step.reward) <= self.rewards.limit and (not self._has_sensors or self._readings_sound(step))

    def _readings_sound(self, step: Transition) -> bool:
        return self.readings.first_wild(step.next_state) < 0 and self.readings.first_wild(step.state) < 0

    def _add(self, step: Transition) -> bool:
        """Widen the bounds by a step's values. Returns whether an earlier reading turned out to be wild."""
        if step.reward and (sizes := self.rewards.add(abs(float(step.reward)))):
            self.wild_rewards += len(sizes)
            self._held.extend(_Held(self._number, None, [], size) for size in sizes)
            self._forget_rewards()
        if not self._has_sensors:
            return False
        retracted = not step.follows and self.readings.add(step.state)
        retracted |= self.readings.add(step.next_state)
        if retracted:
            self._forget_readings()
        return retracted

    def _joined(self, step: Transition, number: int) -> Transition:
        after_gap = number != self._last_admitted + 1
        self._last_admitted = number
        return step._replace(follows=False) if after_gap else step

    def _hold(self, step: Transition) -> list[Transition]:
        held = _Held(self._number, step, [], None)
        self._held.append(held)
        self._review_at = self._number + _REVIEW_STEPS  # by then, ordinary values may have widened the bounds
        # A reward that comes with a wild reading may have been computed from it, so it is not a second fault.
        if self._has_sensors and not self._readings_sound(step):
            held.readings = self.new_wild_readings(step.state, step.next_state, step.follows)
            self.wild_readings += len(held.readings)
            if not held.readings or not self._reading_recurs(held.readings[-1]):
                return []
            self.readings.confirm(step.next_state if self.readings.first_wild(step.next_state) >= 0 else step.state)
        else:
            held.reward = abs(float(step.reward))
            self.wild_rewards += 1
            if not self._reward_recurs(held.reward):
                return []
            self.rewards.confirm(held.reward)
        return self._release()

    def _reading_recurs(self, reading: Reading) -> bool:
        recent = self._recent(self.readings.excess(*reading))
        values = [other.value for held in recent for other in held.readings if _similar(other.value, reading.value)]
        distinct = len(set(values))
        return distinct + _REPEAT_WEIGHT * (len(values) - distinct) >= ENOUGH

    def _reward_recurs(self, size: float) -> bool:
        recent = self._recent(size / self.rewards.limit)
        return sum(held.reward is not None and _similar(held.reward, size) for held in recent) >= ENOUGH

    def _recent(self, excess: float) -> list[_Held]:
        """The held steps that count as evidence for a value this many times beyond its bound."""
        since = self._number - (_FAR_WINDOW_STEPS if excess > _FAR else _WINDOW_STEPS)
        return [held for held in self._held if held.number > since]

    def _release(self) -> list[Transition]:
        """Stop counting the held values that are now within bounds, and let through the steps that have no others."""
        released = []
        waiting, self._held = self._held, deque(maxlen=_MOST_HELD)
        for held in waiting:
            still_wild = [reading for reading in held.readings if self.readings.excess(*reading) > 1]
            self.wild_readings -= len(held.readings) - len(still_wild)
            held.readings = still_wild
            if held.reward is not None and held.reward <= self.rewards.limit:
                self.wild_rewards -= 1
                held.reward = None
            if held.step and self._sound(held.step):
                self._add(held.step)
                released.append(self._joined(held.step, held.number))
            elif held.step or held.reward:
                self._held.append(held)
        return released


class _NoFilter(WildValueFilter):
    def admit(self, step: Transition) -> Sequence[Transition]:
        return (step,)


UNSCREENED: WildValueFilter = _NoFilter(_nothing)
"""The class default of a learner's screen. Keyframes up to version 0.2 have none, and must replay as they ran."""
