"""Worlds of any size that cost almost nothing themselves, for benchmarks/wide.py."""

import numpy as np
from gymnasium.spaces import Box, Discrete

from midstride import Sample

EPISODE_STEPS = 200
_DRAWN = 1009


class Noise:
    """Each reading is one of a thousand random ones, scaled afresh, so a recording of them does not compress."""

    hardware = False
    period_s = 0.01

    def __init__(self, values=3, actions=1, discrete=False):
        self.observation_space = Box(-1, 1, (values,))
        self.action_space = Discrete(actions) if discrete else Box(-1, 1, (actions,))
        self._readings = np.random.default_rng(0).uniform(-1, 1, (_DRAWN, values)).astype(np.float32)
        self._reads = self._step = 0
        self._pushed = 0.0

    def reset(self, now, rng):
        self._step = -1

    def write(self, now, action):
        self._pushed = action if isinstance(action, int) else action.item(0)

    def read(self, now):
        self._reads += 1
        self._step += 1
        reading = self._readings[self._reads % _DRAWN] * (0.5 + self._reads * 0.618034 % 0.5)
        return Sample(self.shown(reading), -abs(self._pushed - reading.item(0)), False, self._step == EPISODE_STEPS)

    def shown(self, reading):
        return reading

    def halt(self):
        pass


class MovingSquare(Noise):
    """An 84x84 colour image: a bright square that moves over a sensor's noise."""

    def __init__(self, actions=1, discrete=False):
        super().__init__(2, actions, discrete)
        self.observation_space = Box(0, 255, (84, 84, 3), np.uint8)
        self._frames = np.random.default_rng(0).integers(0, 16, (251, 84, 84, 3), np.uint8)

    def shown(self, reading):
        image = self._frames[self._reads % len(self._frames)].copy()
        row, column = (36 + 36 * reading).astype(int)
        image[row : row + 12, column : column + 12] += 200
        return image


def shrink(image):
    """A user's perception function: 49 values."""
    return image[6::12, 6::12, 0] / 255


def step(state, action):
    """A planner's model."""
    return state * 0.9, -abs(action - state[0]), False
