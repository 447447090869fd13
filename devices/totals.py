"""The running totals that the world's node keeps: an episode's reward, and the device's counts and peaks."""

from collections.abc import Mapping, Sequence
from math import isfinite
from numbers import Real

import numpy as np

from midstride.devices.control import Control
from midstride.runtime.arrays import Array
from midstride.runtime.rewards import LARGE, HugeRewards, swamps

DEVICE_COUNT = "device."
"""Begins the name of each of the device's own totals among the run's counts."""
_PEAK_QUANTITIES = {"A": "current", "degC": "temperature"}


class Rewards:
    """Adds each reward to the episode's total and to the run's `counts`."""

    def __init__(self, counts: dict[str, float], control: Control) -> None:
        self.total = 0.0
        """What observations carry. It restarts, with a gap, when it is too large to hold a reward."""
        self._before_restarts = 0.0
        self._counts = counts
        self._control = control
        self._is_huge = HugeRewards().is_huge
        self._only_reward: float | None = None
        self._varies = False

    def begin_episode(self) -> None:
        self.total = self._before_restarts = 0.0

    def episode_return(self) -> float:
        return self._before_restarts + self.total

    def add(self, reward: float) -> bool:
        """False, with nothing added, if the total would not be finite."""
        if not isfinite(self.total + reward):
            return False
        if abs(self.total) > LARGE and swamps(self.total, reward):
            self._before_restarts += self.total
            self.total = 0.0
            self._control.gaps += 1
        self.total += reward
        if not self._varies and reward != self._only_reward:
            self._note_new_reward(reward)
        if self._is_huge(reward):
            self._counts["huge_rewards"] += 1
        else:
            self._counts["reward"] += reward
        return True

    def _note_new_reward(self, reward: float) -> None:
        if self._only_reward is not None:
            self._varies = True
            self._counts["reward_varied"] += 1
        self._only_reward = reward


class DeviceCounts:
    """A device's totals start at 0 each time it is made, so the run's `counts` get their growth."""

    def __init__(self, counts: dict[str, float]) -> None:
        self.latest: dict[str, float] = {}
        self._counts = counts

    def update(self, totals: Mapping[str, float]) -> None:
        totals = dict(totals)
        for name, total in totals.items():
            if isinstance(total, Real):
                self._counts[f"{DEVICE_COUNT}{name}"] += total - self.latest.get(name, 0)
        self.latest = self.latest | totals


class Peaks:
    """The largest current and temperature in each raw channel since they were last taken, for the report."""

    def __init__(self, raw_channels: Sequence[tuple[str, str]]) -> None:
        self.readings: list[Array] = []
        self._names = {
            column: f"{_PEAK_QUANTITIES[unit]}.{name.removesuffix(f'.{_PEAK_QUANTITIES[unit]}')}"
            for column, (name, unit) in enumerate(raw_channels)
            if unit in _PEAK_QUANTITIES
        }

    def take(self) -> dict[str, float]:
        """By names such as "current.elbow". A current counts in either direction."""
        if not self.readings:
            return {}
        highest, lowest = np.fmax.reduce(self.readings).tolist(), np.fmin.reduce(self.readings).tolist()
        self.readings = []
        return {
            name: max(highest[column], -lowest[column]) if name.startswith("current.") else highest[column]
            for column, name in self._names.items()
        }
