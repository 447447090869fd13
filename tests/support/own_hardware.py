"""A user's own hardware class, which keeps a record of its calls."""

import numpy as np
from gymnasium.spaces import Box

from midstride import Sample
from midstride.devices.guard.from_spaces import guarded
from midstride.devices.wrappers import UserDevice


class Motor:
    observation_space, channels = Box(-10, 10, (2,)), ("angle", "heat")
    action_space, safe_action = Box(-2, 2, (1,)), 0
    period_s, hardware = 0.002, True

    def __init__(self):
        self.reading, self.written, self.resets, self.halts = np.zeros(2, np.float32), [], 0, 0

    def reset(self, now, rng):
        self.resets += 1

    def write(self, now, action):
        self.written.append(np.ravel(action)[0])

    def read(self, now):
        return Sample(self.reading)

    def halt(self):
        self.halts += 1


def guard(device, **limits):
    return guarded(UserDevice(device), limits, None, 0.025, None)


def variant(**changes):
    return type("Variant", (Motor,), changes)
