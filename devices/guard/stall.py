"""Finds a jammed motor by its current and its speed together.

A limit on current alone cannot: a free motor that reverses draws as much, for a moment, as a jammed one does for good.
"""

from collections.abc import Sequence
from typing import NamedTuple

from midstride.devices.device import DeviceFault
from midstride.devices.guard.channels import Channel

STALL_S = 0.3
_STANDING_SHARE = 0.05  # of the speed limit
_RECOVERY = 0.2  # periods forgiven for each one at low current, so that pushing to and fro does not hide a jam


class StallLimit(NamedTuple):
    """For one motor."""

    current: int
    speed: int
    """Indices into the robot's inputs."""
    amperes: float


class StallWatch:
    """Raises DeviceFault once a motor has stood still under current for STALL_S."""

    def __init__(self, limits: Sequence[StallLimit], inputs: Sequence[Channel], period_s: float) -> None:
        self._limits = limits
        self._inputs = inputs
        speeds = [inputs[limit.speed] for limit in limits]
        self._still_below = [_STANDING_SHARE * max(-speed.low, speed.high) for speed in speeds]
        self._most_periods = max(round(STALL_S / period_s), 2)
        self.clear()

    def clear(self) -> None:
        self._periods = [0.0] * len(self._limits)

    def check(self, values: Sequence[float]) -> None:
        """Call once a period, with a number for each input."""
        for motor, (current, speed, amperes) in enumerate(self._limits):
            if abs(values[speed]) > self._still_below[motor]:
                self._periods[motor] = 0.0
            elif abs(values[current]) > amperes:
                self._periods[motor] += 1
                if self._periods[motor] >= self._most_periods:
                    raise DeviceFault(
                        f"The motor is jammed: it stands still while {self._inputs[current].name} reads "
                        f"{values[current]:.3g} A, above its `stall_current` of {amperes:g}. "
                        "Free it, or raise that limit if it is meant to hold such a load."
                    )
            else:
                self._periods[motor] = max(self._periods[motor] - _RECOVERY, 0.0)
