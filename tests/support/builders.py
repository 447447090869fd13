"""Agents of a user's that are built apart, or that wrap a built-in one."""

import os

import numpy as np

import midstride

from support import toys

made = []
"""The role of each part that `Apart` has built in this process."""


class Apart(midstride.AgentBuilder):
    def __init__(self, problem, rng, example=None):
        self.example = example

    def make_policy(self, greedy):
        made.append("policy")
        return toys.Echo(-0.1 if greedy else 0.1, 1)

    def make_learner(self):
        assert "HOST_WITHOUT_GPU" not in os.environ
        made.append("learner")
        return toys.Listener()

    def example_weights(self):
        return {"seen": np.zeros(self.example)} if self.example else None


class Wrapped(midstride.AgentWrapper):
    """Changes nothing."""

    def __init__(self, problem, rng, kind, **keys):
        super().__init__(midstride.builtin_agent(kind, problem, rng, **keys))

    def make_policy(self, greedy):
        return midstride.PolicyWrapper(self.inner.make_policy(greedy))

    def make_learner(self):
        return midstride.LearnerWrapper(self.inner.make_learner())


class WrappedTable(Wrapped):
    states = "features"
