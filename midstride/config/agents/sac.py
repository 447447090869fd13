"""The `[agent]` table of `sac`, and its builder."""

import math
from typing import TYPE_CHECKING, Self

import numpy as np
from gymnasium.spaces import Box
from numpy.random import Generator

from midstride.actors.policy import Policy, Problem
from midstride.config.agents import shared_deep as deep
from midstride.config.settings import AgentSettings, Duration, Lateness, Share
from midstride.learners.builder import AgentBuilder
from midstride.learners.learner import Learner
from midstride.runtime.arrays import Weights
from midstride.runtime.errors import BadInput

if TYPE_CHECKING:
    from midstride.learners.deep.sac import Sac


class SacSettings(AgentSettings):
    kind: str = "sac"
    hidden: deep.Widths = (64, 64)
    layer_norm: bool = True
    batch: deep.BatchSize = 100
    step_size: Share = 1e-3
    updates_per_step: deep.UpdatesPerStep = 20
    warmup: deep.Warmup = 100
    replay_size: deep.ReplaySize | None = None
    target_rate: deep.TargetRate = 0.02
    n_step: deep.Steps = 1
    noise_time: Duration | None = None
    pipeline: deep.PipelineVariant = "instant"
    layer_time: Lateness = 0.0
    actor_every: deep.Steps = 2
    temperature: deep.Temperature = 0.1
    entropy: deep.Entropy = -1.0
    curiosity: deep.Curiosity | None = None

    def resolved(self, problem: Problem) -> Self:
        # The more parts an action has, the more of the critics' errors a narrow policy finds. But noise wears motors.
        parts = 1 if problem.hardware else math.prod(problem.action_space.shape or ())
        return self.with_default("entropy", self.entropy * 2 / max(parts, 2))

    def builder(self, problem: Problem, rng: Generator) -> "SacBuilder":
        return SacBuilder(self, problem, rng)

    def pipelined_as(self, variant: str) -> Self:
        return self.model_copy(update={"pipeline": variant})


class SacBuilder(AgentBuilder):
    states = "vector"

    def __init__(self, keys: SacSettings, problem: Problem, rng: Generator) -> None:
        space = problem.action_space
        if not isinstance(space, Box):
            raise BadInput(f'sac needs continuous actions, and this world has {space}. Use agent.kind = "dqn".')
        if not (np.isfinite(space.low).all() and np.isfinite(space.high).all()):
            raise BadInput(
                f"sac needs bounded actions, and this world has {space}, where a bound such as 3e38 counts as "
                "infinite. Give its Box finite limits: the range that the actions really have."
            )
        self.keys = keys
        self._problem = problem
        self._rng = rng
        self._space = space
        self._parts = len(space.low)
        self._noise_periods = deep.noise_periods(keys.noise_time, problem)
        skip = deep.skip_inputs(keys.pipeline, problem)
        deep.check_network(keys, problem, self._parts, 2 * self._parts, skip)

        from midstride.actors.nets.network import mlp

        self._actor = mlp(problem.state_size, keys.hidden, 2 * self._parts, skip=skip)
        self._critic = mlp(problem.state_size + self._parts, keys.hidden, 1, layer_norm=keys.layer_norm)
        self.pipeline = deep.plan_pipeline(keys.pipeline, keys.layer_time, problem, self._actor, "actor")
        self.latency_s = deep.latency_of(self.pipeline)

    def make_policy(self, greedy: bool) -> Policy:
        from midstride.actors.sac import SacPolicy

        correlation = math.exp(-1 / self._noise_periods) if self._noise_periods and not greedy else 0.0
        return deep.policy_for(self.pipeline, SacPolicy(self._actor, self._space, correlation, greedy))

    def make_learner(self) -> Learner:
        return deep.replay_learner(self.make_rule(), self.keys, self._problem)

    def make_rule(self, extras: int = 0) -> "Sac":
        """The update rule. Each row of its replay buffer has room for `extras` more floats."""
        from midstride.learners.deep.sac import Sac

        keys = self.keys
        curiosity = deep.curiosity(keys.curiosity, self._problem)
        return Sac(
            deep.memory_for(self.pipeline, keys, self._problem, self._parts, extras),
            self._space,
            self._actor,
            self._critic,
            self._rng,
            batch=keys.batch,
            n_step=keys.n_step,
            step_size=keys.step_size,
            target_rate=keys.target_rate,
            actor_every=keys.actor_every,
            temperature=keys.temperature,
            entropy=keys.entropy,
            curiosity=curiosity,
        )

    def example_weights(self) -> Weights:
        return deep.blank_weights(self._problem, actor=self._actor)
