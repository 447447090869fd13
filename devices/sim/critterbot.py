"""The Critterbot's acceleration task: spin up from rest to a target speed, quickly and on little current.

The motor is linear with dry friction, and is integrated exactly up to each call. Speeds, currents and commands are in
the robot's own counts. docs/results/robots.md says where each constant comes from.
"""

from math import copysign, exp, inf, log
from typing import NamedTuple

import numpy as np
from gymnasium.spaces import Box
from numpy.random import Generator

from midstride.devices.device import Device, Sample
from midstride.runtime.arrays import Array
from midstride.runtime.durations import SECOND, Nanos

MAX_COMMAND = 93.0
MAX_SPEED = 30.0
MAX_CURRENT = 120.0
CONDUCTANCE = 1.2
BACK_EMF = 2.9
"""current = CONDUCTANCE · (command − BACK_EMF · speed)."""
COSTLY_CURRENT = 30.0
COST_PER_S = 100.0
"""The cost is COST_PER_S · (1 + ½ (current / COSTLY_CURRENT)²) a second."""


class Load(NamedTuple):
    """The speed gains `gain` · (current − `friction`) a second."""

    gain: float
    friction: float


ON_FLOOR = Load(gain=3.7, friction=7.0)
SUSPENDED = Load(gain=11.1, friction=2.0)


def spin(speed: float, command: float, seconds: float, load: Load) -> tuple[float, float]:
    """The speed after `seconds` under a steady command, and the integral of the squared current."""
    gain, friction = load
    stalled = CONDUCTANCE * command
    if not speed and abs(stalled) <= friction:
        return 0.0, stalled * stalled * seconds
    rate = gain * CONDUCTANCE * BACK_EMF
    drag = copysign(friction, speed or command)
    final = (stalled - drag) / (CONDUCTANCE * BACK_EMF)
    # If it is driven through a standstill, the friction changes sign there.
    stop_s = log(1 - speed / final) / rate if final * speed < 0 else inf
    moving_s = seconds if seconds < stop_s else stop_s
    decay = exp(-rate * moving_s)
    surge = CONDUCTANCE * BACK_EMF * (final - speed)  # the current is drag + surge · exp(−rate · t)
    heat = drag * drag * moving_s + surge * (1 - decay) * (2 * drag + surge * (1 + decay) / 2) / rate
    if seconds < stop_s:
        return final + (speed - final) * decay, heat
    speed, later = spin(0.0, command, seconds - stop_s, load)
    return speed, heat + later


class Critterbot(Device):
    """Observes the wheels' speed and the size of their current. Either direction reaches the target.

    A robot that starts suspended is on the floor once `lower_at` episodes are complete.
    """

    hardware = False
    period_s = 0.01

    def __init__(
        self, target_speed: float = 15.0, noise: float = 2.0, suspended: bool = False, lower_at: int | None = None
    ) -> None:
        self.observation_space = Box(
            np.array([-MAX_SPEED, 0], np.float32), np.array([MAX_SPEED, MAX_CURRENT], np.float32)
        )
        self.action_space = Box(-MAX_COMMAND, MAX_COMMAND, (1,), np.float32)
        self._target_speed = target_speed
        self._noise = noise
        self._lower_at: float = 0
        if suspended:
            self._lower_at = inf if lower_at is None else lower_at
        self.episodes_completed(0)
        self._speed = self._command = self._cost = 0.0
        self._now: Nanos = 0

    def episodes_completed(self, count: int) -> None:
        self._load = ON_FLOOR if count >= self._lower_at else SUSPENDED

    def reset(self, now: Nanos, rng: Generator) -> None:
        self._speed = self._command = self._cost = 0.0
        self._now = now
        self._normal = rng.standard_normal

    def _advance(self, now: Nanos) -> None:
        if now > self._now:
            seconds = (now - self._now) / SECOND
            self._now = now
            self._speed, heat = spin(self._speed, self._command, seconds, self._load)
            self._cost += COST_PER_S * (seconds + 0.5 * heat / COSTLY_CURRENT**2)

    def write(self, now: Nanos, action: Array) -> None:
        self._advance(now)
        self._command = action.item()

    def read(self, now: Nanos) -> Sample:
        self._advance(now)
        cost = self._cost
        self._cost = 0.0
        speed = self._speed + self._noise * self._normal()
        current = abs(CONDUCTANCE * (self._command - BACK_EMF * self._speed) + self._noise * self._normal())
        if abs(speed) > MAX_SPEED:
            speed = copysign(MAX_SPEED, speed)
        observation = np.array((speed, current if current < MAX_CURRENT else MAX_CURRENT), np.float32)
        # The true speed decides, or a faster cycle would win just by drawing more noisy readings.
        return Sample(observation, -cost, terminated=abs(self._speed) >= self._target_speed)

    def halt(self) -> None:
        self._command = 0.0
