"""Sensor and motor delay, with jitter, and a slow sensor, for any simulated world."""

from collections import deque
from typing import Any, NamedTuple

from numpy.random import Generator

from midstride.devices.device import Device, Sample
from midstride.runtime.durations import SECOND, Nanos


class Lag(NamedTuple):
    """A time of `least`, plus a uniform draw of up to `jitter`."""

    least: Nanos = 0
    jitter: Nanos = 0


class Delayed:
    """A device whose readings show the past and whose commands land later, in the order in which they were sent.

    The simulation runs behind by the sensor's delay, so a plant in continuous time is delayed exactly, also by less
    than a period. It is read once for each `read`, even when the `sampling` interval withholds the result, so a world
    that steps on each read keeps its pace. `safe_action` is in force until an episode's first command lands, and
    `halt` acts at once.
    """

    hardware = False

    def __init__(self, device: Device, safe_action: Any, sensor: Lag, motor: Lag, sampling: Lag) -> None:
        self.observation_space, self.action_space = device.observation_space, device.action_space
        self.delay_s = getattr(device, "delay_s", 0.0) + (sum(sensor) + sum(motor)) / SECOND
        self._device, self._safe_action = device, safe_action
        self._sensor, self._motor, self._sampling = sensor, motor, sampling
        self._commands: deque[tuple[Nanos, Any]] = deque()
        self._simulated: Nanos = 0
        self._next_sample: Nanos | None = None
        self._withheld = 0.0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._device, name)

    def _draw(self, lag: Lag) -> Nanos:
        return lag.least + int(lag.jitter * self._random()) if lag.jitter else lag.least

    def reset(self, now: Nanos, rng: Generator) -> None:
        self._random = rng.random
        self._commands.clear()
        self._simulated, self._next_sample, self._withheld = now, None, 0.0
        self._first_reading = now + self._sensor.least
        self._device.reset(now, rng)

    def write(self, now: Nanos, action: Any) -> None:
        self._commands.append((now + self._draw(self._motor), action))

    def read(self, now: Nanos) -> Sample | None:
        if now < self._first_reading:
            return None
        commands, simulated, until = self._commands, self._simulated, now - self._draw(self._sensor)
        while commands and commands[0][0] <= until:
            due, action = commands.popleft()
            if due > simulated:
                simulated = due
            self._device.write(simulated, action)
        self._simulated = until if until > simulated else simulated
        sample = self._device.read(self._simulated)
        if sample is None:
            return None
        if self._next_sample is None:
            self._next_sample = now
            self._device.write(self._simulated, self._safe_action)
        return self._thin(now, self._next_sample, sample) if any(self._sampling) else sample

    def _thin(self, now: Nanos, due: Nanos, sample: Sample) -> Sample | None:
        self._withheld += sample.reward
        if now < due and not (sample.terminated or sample.truncated):
            return None
        self._next_sample = max(now, due + self._draw(self._sampling))
        reward, self._withheld = self._withheld, 0.0
        return sample._replace(reward=reward)

    def halt(self) -> None:
        self._commands.clear()
        self._device.halt()
