"""Devices whose readings say which step of which episode they are, so that a network's inputs can be traced."""

import numpy as np
from gymnasium.spaces import Box, Discrete

from support import toys


class Marked(toys.Counter):
    observation_space = Box(-1e6, 1e6, (3,))
    episode = 0

    def reset(self, now, rng):
        super().reset(now, rng)
        self.episode, self.rng = self.episode + 1, rng

    def read(self, now):
        return super().read(now)._replace(observation=np.float32([self.step, self.episode, self.rng.random()]))


class MarkedChoices(Marked):
    action_space, safe_action = Discrete(3), 0

    def write(self, now, action):
        super().write(now, [action])
