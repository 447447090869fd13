"""A Gymnasium environment as a device: one step for each reading, with the newest action."""

from typing import Any

import gymnasium
from numpy.random import Generator

from midstride.devices.device import Device, Sample
from midstride.runtime.durations import Nanos


class GymDevice(Device):
    hardware = False

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        self.env = env
        self.observation_space, self.action_space = env.observation_space, env.action_space
        rate = env.metadata.get("render_fps")
        self.period_s = getattr(env.unwrapped, "dt", None) or getattr(env.unwrapped, "tau", None) or (rate and 1 / rate)
        self._action: Any = None
        self._first: Sample | None = None
        self._seeded = False

    def reset(self, now: Nanos, rng: Generator) -> None:
        observation, _ = self.env.reset(seed=None if self._seeded else int(rng.integers(2**31)))
        self._first, self._seeded = Sample(observation), True

    def write(self, now: Nanos, action: Any) -> None:
        self._action = action

    def read(self, now: Nanos) -> Sample | None:
        if self._first is not None:
            first, self._first = self._first, None
            return first
        observation, reward, terminated, truncated, _ = self.env.step(self._action)
        return Sample(observation, reward, terminated, truncated)  # type: ignore[arg-type]

    def halt(self) -> None:
        pass

    def close(self) -> None:
        self.env.close()
