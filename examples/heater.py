"""A simulated hot plate as a Device. It has no episodes: the agent learns to hold a temperature as it goes."""

import math

from gymnasium.spaces import Box

from midstride import Sample

ROOM_C = 20.0
DEGREES_PER_WATT = 0.5
TIME_CONSTANT_S = 1.0


class Heater:
    observation_space = Box(0, 150, (1,))  # °C
    action_space = Box(0, 200, (1,))  # W
    safe_action = 0.0
    period_s = 0.02
    hardware = False

    def __init__(self, target_c):
        self.target_c = target_c

    def reset(self, now, rng):
        self.now = now
        self.celsius = ROOM_C
        self.watts = 0.0
        self.cost = 0.0

    def write(self, now, action):
        self.advance(now)
        self.watts = float(action[0])

    def read(self, now):
        self.advance(now)
        cost = self.cost
        self.cost = 0.0
        return Sample([self.celsius], reward=-cost)

    def halt(self):
        self.watts = 0.0

    def advance(self, now):
        """Integrate up to each write and read, so that a quicker reaction really is one."""
        seconds = (now - self.now) / 1e9
        self.now = now
        settled_c = ROOM_C + DEGREES_PER_WATT * self.watts
        self.celsius = settled_c + (self.celsius - settled_c) * math.exp(-seconds / TIME_CONSTANT_S)
        self.cost += abs(self.celsius - self.target_c) * seconds
