"""A Gymnasium environment as a device: one step for each reading, with the newest action."""

from typing import TypeAlias

import gymnasium
from numpy.random import Generator

from midstride.devices.device import Device, Sample, SpaceValue
from midstride.runtime.durations import Nanos

GymEnv: TypeAlias = gymnasium.Env[SpaceValue, SpaceValue]


class GymDevice(Device):
    hardware = False

    def __init__(self, env: GymEnv) -> None:
        self.env = env
        self.observation_space = env.observation_space
        self.action_space = env.action_space
        self.period_s = _step_time_s(env)
        self._action: SpaceValue = None
        self._first_sample: Sample | None = None
        self._seeded = False

    def reset(self, now: Nanos, rng: Generator) -> None:
        observation, _ = self.env.reset(seed=None if self._seeded else int(rng.integers(2**31)))
        self._seeded = True
        self._first_sample = Sample(observation)

    def write(self, now: Nanos, action: SpaceValue) -> None:
        self._action = action

    def read(self, now: Nanos) -> Sample | None:
        if self._first_sample is not None:
            sample = self._first_sample
            self._first_sample = None
            return sample
        observation, reward, terminated, truncated, _ = self.env.step(self._action)
        return Sample(observation, reward, terminated, truncated)  # type: ignore[arg-type]

    def halt(self) -> None:
        """An environment moves only when it is read."""

    def close(self) -> None:
        self.env.close()


def _step_time_s(env: GymEnv) -> float | None:
    """Gymnasium has no standard name for it: MuJoCo's and most others have `dt`, and CartPole has `tau`."""
    for name in ("dt", "tau"):
        step_s: float | None = getattr(env.unwrapped, name, None)
        if step_s:
            return step_s
    rate_hz = env.metadata.get("render_fps")
    return 1 / rate_hz if rate_hz else None
