"""Small problems and transitions for the agents that learn over features."""

import math

import numpy as np
from gymnasium.spaces import Box, Discrete

from midstride.actors.policy import Problem
from midstride.config.agents import KINDS
from midstride.runtime.experience import Choice, Transition

HALVING = 1 / math.log(2)
"""The horizon, or trace time, that halves in one second."""


def problem(actions=2, features=6, active=1, horizon_s=HALVING, **more):
    space = Discrete(actions) if isinstance(actions, int) else Box(*np.array(actions, np.float32))
    return Problem(active, space, 1.0, horizon_s, features, **more)


def agent(kind, task=None, **keys):
    return KINDS[kind](kind=kind, **keys).build(task or problem(), np.random.default_rng(0))


def active(state):
    return np.array(state, np.int32, ndmin=1)


def step(state, choice, reward, next_state, next_choice, *, seconds=1.0, terminated=False, follows=True):
    """A choice may be given as its action alone."""
    choice, next_choice = (Choice(it) if isinstance(it, int) else it for it in (choice, next_choice))
    return Transition(
        active(state), choice, float(reward), seconds, active(next_state), next_choice, terminated, follows
    )
