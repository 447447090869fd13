"""Adds sensor and motor delay, with jitter, and a slow sensor to any simulated world."""

from collections import deque
from typing import NamedTuple

from numpy.random import Generator

from midstride.devices.device import Device, Sample, SpaceValue
from midstride.devices.wrappers import DeviceWrapper
from midstride.runtime.durations import SECOND, Nanos


class Lag(NamedTuple):
    """A time of `least`, plus a uniform draw of up to `jitter`."""

    least: Nanos = 0
    jitter: Nanos = 0

    @property
    def longest(self) -> Nanos:
        return self.least + self.jitter


class Delayed(DeviceWrapper):
    """A device whose readings show the past and whose commands land later, in the order in which they were sent.

    The simulation runs behind by the sensor's delay, so a plant in continuous time is delayed exactly, also by less
    than a period. It is read once for each `read`, even when the `sampling` interval withholds the result, so a world
    that steps on each read keeps its pace. `safe_action` is in force until an episode's first command lands, and
    `halt` acts at once.
    """

    def __init__(self, device: Device, safe_action: SpaceValue, sensor: Lag, motor: Lag, sampling: Lag) -> None:
        super().__init__(device)
        self.delay_s = device.delay_s + (sensor.longest + motor.longest) / SECOND
        self._first_action = safe_action
        self._sensor = sensor
        self._motor = motor
        self._sampling = sampling
        self._slow_sensor = sampling.longest > 0
        self._commands: deque[tuple[Nanos, SpaceValue]] = deque()
        """Those in flight, each with the time at which it lands."""
        self._simulated_ns: Nanos = 0
        self._first_reading_ns: Nanos = 0
        self._next_sample_ns: Nanos | None = None
        self._withheld_reward = 0.0

    def reset(self, now: Nanos, rng: Generator) -> None:
        self._random = rng.random
        self._commands.clear()
        self._simulated_ns = now
        self._first_reading_ns = now + self._sensor.least
        self._next_sample_ns = None
        self._withheld_reward = 0.0
        self.wrapped.reset(now, rng)

    def write(self, now: Nanos, action: SpaceValue) -> None:
        self._commands.append((now + self._draw(self._motor), action))

    def read(self, now: Nanos) -> Sample | None:
        if now < self._first_reading_ns:
            return None
        self._simulate_until(now - self._draw(self._sensor))
        sample = self.wrapped.read(self._simulated_ns)
        if sample is None:
            return None
        if self._next_sample_ns is None:
            self._next_sample_ns = now
            self.wrapped.write(self._simulated_ns, self._first_action)
        observation, reward, terminated, truncated, applied, captured_ns, raw = sample
        if self._slow_sensor:
            self._withheld_reward += reward
            if now < self._next_sample_ns and not (terminated or truncated):
                return None
            self._next_sample_ns = max(now, self._next_sample_ns + self._draw(self._sampling))
            reward = self._withheld_reward
            self._withheld_reward = 0.0
        if captured_ns is None:
            captured_ns = self._simulated_ns
        return Sample(observation, reward, terminated, truncated, applied, captured_ns, raw)

    def halt(self) -> None:
        self._commands.clear()
        self.wrapped.halt()

    def _draw(self, lag: Lag) -> Nanos:
        return lag.least + int(lag.jitter * self._random()) if lag.jitter else lag.least

    def _simulate_until(self, until_ns: Nanos) -> None:
        """Deliver the commands that land by then. Jitter never turns the simulation's time back."""
        commands = self._commands
        while commands and commands[0][0] <= until_ns:
            lands_ns, action = commands.popleft()
            if lands_ns > self._simulated_ns:
                self._simulated_ns = lands_ns
            self.wrapped.write(self._simulated_ns, action)
        if until_ns > self._simulated_ns:
            self._simulated_ns = until_ns
