"""A value that looks constant in the trial episodes, and is not, never gives a wrong model in silence."""

import itertools

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Discrete

from midstride import BadInput
from midstride.config.worlds.gym import GymSettings

SERIAL_NUMBERS = itertools.count(1)


class Corridor(gymnasium.Env):
    """The wage doubles at step 50, later than any trial goes. Action 1 there ends the episode instead."""

    observation_space = Discrete(1)
    action_space = Discrete(2)

    def __init__(self, own_bonus=False):
        self.bonus = float(next(SERIAL_NUMBERS)) if own_bonus else 0.0

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        self.wage = 1.0
        return 0, {}

    def step(self, action):
        reward = self.wage + self.bonus
        self.steps += 1
        if self.steps == 50:
            self.wage = 2.0
        return 0, reward, self.steps == 50 and action == 1, False, {}


gymnasium.register("Corridor-v0", Corridor)


def corridor(**keys):
    return GymSettings(kind="gym", id="Corridor-v0", reveal=True, **keys).build().env


def walk(world, steps):
    state, _ = world.reset()
    for _ in range(steps):
        state, *_ = world.step(0)
    return state.astype(float)


def test_the_world_and_the_copy_both_say_what_to_reveal():
    world = corridor()
    state = walk(world, 49)
    for step in (lambda: world.simulate(state, 0), lambda: world.step(0)):
        with pytest.raises(BadInput, match=r'wage looked constant.*reveal_also = \["wage"\]'):
            step()


def test_once_revealed_it_is_planned_with():
    state = walk(corridor(reveal_also=["wage"]), 50)
    assert corridor(reveal_also=["wage"]).simulate(state, 0)[1] == 2


def test_a_change_in_the_last_step_of_an_episode_is_harmless():
    world = corridor()
    state = walk(world, 49)
    assert world.simulate(state, 1)[2] and world.step(1)[2]
    assert world.simulate(walk(world, 3), 0)[1] == 1


def test_a_value_that_each_instance_draws_for_itself_is_no_constant():
    with pytest.raises(BadInput, match="bonus looked constant"):
        corridor(options={"own_bonus": True}).reset()
    world, elsewhere = (corridor(options={"own_bonus": True}, reveal_also=["bonus"]) for _ in range(2))
    assert np.isclose(elsewhere.simulate(walk(world, 1), 0)[1], world.step(0)[1])


def test_an_unknown_name_is_refused():
    with pytest.raises(BadInput, match=r"'wages'.*It has: .*wage"):
        corridor(reveal_also=["wages"])
