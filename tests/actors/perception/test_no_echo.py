"""Infinity in a reading is a range sensor with no echo."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

import midstride
from midstride.actors.perception.history import PerceptionConfig
from midstride.actors.perception.node import make_perception

INF = np.inf


def perceiver(space, **config):
    perception = make_perception(PerceptionConfig(**config), space, Discrete(2), 0)
    return perception, lambda reading: perception.perceive(reading, 0, 0.0)


def test_a_declared_range_puts_it_a_tenth_beyond_and_nan_stays_spoilt():
    _, perceive = perceiver(Box(0, 10, (3,)))
    assert perceive(np.float32([INF, -INF, 3])).tolist() == [11, -1, 3]
    assert perceive(np.float32([INF, np.nan, 3])) is None
    _, perceive = perceiver(Dict(lidar=Box(0, 10, (2,)), mode=Discrete(2)), flatten=False)
    assert perceive({"lidar": np.float32([INF, 3]), "mode": 1})["lidar"].tolist() == [11, 3]


def test_otherwise_it_lies_beyond_the_farthest_reading_whatever_glitch_comes():
    perception, perceive = perceiver(Box(0, INF, (1,)))
    readings = [INF, 900, 1500, 1100, INF, 1e9, 20, 20, 20, INF]
    assert [perceive(np.float32([value]))[0] for value in readings] == [
        -1,
        900,
        1500,
        1100,
        2048,
        1e9,
        20,
        20,
        20,
        4096,
    ]
    restored, perceive = perceiver(Box(0, INF, (1,)))
    restored.restore(perception.save())
    assert perceive(np.float32([INF]))[0] == 4096


class Corridor(gymnasium.Env):
    """Go, unless a wall echoes, in millimetres. The second sensor never has an echo. Each first reading is spoilt."""

    observation_space = Box(0, INF, (2,))
    action_space = Discrete(2)

    def look(self):
        self.wall = self.np_random.random() < 0.3
        return np.float32([self.np_random.uniform(200, 900) if self.wall else INF, INF])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.look() * np.float32([1, np.nan]), {}

    def step(self, action):
        assert action in self.action_space
        self.steps += 1
        reward = float(action != self.wall)
        return self.look(), reward, False, self.steps == 21, {}


@pytest.mark.parametrize("agent", ["dqn", "q-learning"])
def test_an_agent_learns_to_tell_no_echo_from_a_wall(agent):
    changes = {"agent.kind": agent, "agent.horizon": "20ms", "world.period": "20ms"}
    result = midstride.run(Corridor, set=changes, clock="virtual", steps=3000, out=False, quiet=True)
    assert np.mean(result.returns[-20:]) > 17  # of 20; always going gets 14
    assert not result.summary["counts"].get("wild_readings")
