"""RaceCar, after Moerland et al.: drive a small car to a ball. The car is a kinematic bicycle."""

import math
from collections.abc import Sequence

import numpy as np
from gymnasium.spaces import Box, Discrete
from numpy.random import Generator

from midstride.devices.device import Device, Sample
from midstride.runtime.durations import Nanos

STEP_S = 0.5
SPEED_M_PER_S = 0.95
WHEELBASE_M = 0.325
STEERING_RAD = 0.3
NEAREST_M = 5.0
FARTHEST_M = 7.0


def racecar(
    state: Sequence[float], action: int, parameters: Sequence[float]
) -> tuple[tuple[float, float], float, bool]:
    """One step along an arc. The parameters are the distance that it covers, and the curvature when steering."""
    distance = (action // 3 - 1) * parameters[0]
    curvature = (action % 3 - 1) * parameters[1]
    cos, sin = math.cos(distance * curvature), math.sin(distance * curvature)
    ahead = state[0] - (sin / curvature if curvature else distance)
    left = state[1] - ((1 - cos) / curvature if curvature else 0.0)
    return (cos * ahead + sin * left, cos * left - sin * ahead), -math.sqrt(ahead * ahead + left * left), False


class RaceCar(Device):
    """Moves for half a second each period, by the newest command, and is rewarded with minus the ball's distance.

    The observation is the ball's place in metres, ahead and to the left. The action is 3 × throttle (back, stop,
    forward) + steering (right, straight, left).
    """

    hardware = False
    period_s = STEP_S
    safe_action = 4
    parameters = (STEP_S * SPEED_M_PER_S, math.tan(STEERING_RAD) / WHEELBASE_M)

    def __init__(self, step_limit: int = 20) -> None:
        reach_m = FARTHEST_M + step_limit * self.parameters[0]
        self.observation_space = Box(-reach_m, reach_m, (2,), np.float32)
        self.action_space = Discrete(9)
        self._step_limit = step_limit
        self._ball = (0.0, 0.0)
        self._action = self.safe_action
        self._steps = 0

    def reset(self, now: Nanos, rng: Generator) -> None:
        distance = rng.uniform(NEAREST_M, FARTHEST_M)
        bearing = rng.uniform(-math.pi, math.pi)
        self._ball = (distance * math.cos(bearing), distance * math.sin(bearing))
        self._action = self.safe_action
        self._steps = -1  # the first read gives the start, and moves nothing

    def write(self, now: Nanos, action: int) -> None:
        self._action = action

    def read(self, now: Nanos) -> Sample:
        self._steps += 1
        reward = 0.0
        if self._steps:
            self._ball, reward, _ = racecar(self._ball, self._action, self.parameters)
        return Sample(np.array(self._ball, np.float32), reward, truncated=self._steps >= self._step_limit)

    def halt(self) -> None:
        self._action = self.safe_action
