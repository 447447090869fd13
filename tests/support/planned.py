"""Small worlds and models for the tests of planning."""

import random
from types import SimpleNamespace

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

steps_taken = []


class Line(gymnasium.Env):
    """Walk to 7 and stay there. Actions are left, stay and right."""

    dt = 0.01

    def __init__(self):
        self.observation_space, self.action_space = Box(-50, 50, (1,)), Discrete(3)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.x = 0.0
        return np.float32([self.x]), {}

    def step(self, action):
        steps_taken.append((self.x, action))
        (self.x,), reward, _ = line([self.x], action)
        return np.float32([self.x]), reward, False, False, {}


def line(state, action):
    x = state[0] + action - 1
    return (x,), -abs(x - 7.0), False


class InPython:
    def __init__(self, fails=None):
        self.fails = fails

    def __call__(self, state, action):
        # Only beyond the reach of the trial before the run.
        if self.fails and steps_taken and steps_taken[-1][0] == 3:
            return self.fails(state, action)
        return line(state, action)


def raising(state, action):
    raise ValueError("off the map")


def not_a_number(state, action):
    return (np.nan,), 0.0, False


def too_long(state, action):
    return (0.0, 0.0), 0.0, False


def two_values(state, action):
    return state, 0.0


slow_line, raises_later, nan_later = InPython(), InPython(raising), InPython(not_a_number)


class Vault(gymnasium.Env):
    """The key is to the left and the prize to the right. Nothing is observed. Actions are 5, 6."""

    dt = 0.01

    def __init__(self, memory=None):
        self.observation_space, self.action_space, self.memory = Discrete(1), Discrete(2, start=5), memory

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.hero, self.visited = SimpleNamespace(place=0, bag={"key": False}), set()
        return 0, {}

    def step(self, action):
        hero = self.hero
        hero.place = min(max(hero.place + (-1, 1)[action - 5], -2), 1)
        hero.bag["key"] |= hero.place == -2
        reward = {None: -1, "set": -len(self.visited), "global": -random.random()}[self.memory]
        self.visited.add(hero.place)
        return 0, reward, hero.bag["key"] and hero.place == 1, False, {}


gymnasium.register("Line-v0", Line, max_episode_steps=30)
gymnasium.register("Vault-v0", Vault, max_episode_steps=30)
