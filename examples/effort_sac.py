"""A built-in agent as part of your own: SAC that learns from rewards with a cost for effort."""

import numpy as np

import midstride


class EffortCost(midstride.LearnerWrapper):
    """Shapes each reward before the learner sees it. The run still reports the world's own rewards."""

    def __init__(self, inner, cost_per_s):
        super().__init__(inner)
        self.cost_per_s = cost_per_s

    def observe(self, step):
        effort = float(np.square(step.choice.action).sum())
        self.inner.observe(step._replace(reward=step.reward - self.cost_per_s * effort * step.elapsed_s))


class EffortSac(midstride.AgentWrapper):
    def __init__(self, problem, rng, cost_per_s, **sac_keys):
        super().__init__(midstride.builtin_agent("sac", problem, rng, **sac_keys))
        self.cost_per_s = cost_per_s

    def make_learner(self):
        return EffortCost(self.inner.make_learner(), self.cost_per_s)
