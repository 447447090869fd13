"""The `[agent]` table of `dqn`, and its builder."""

from dataclasses import replace
from typing import TYPE_CHECKING, Self

import numpy as np
from gymnasium.spaces import Discrete
from numpy.random import Generator

from midstride.actors.policy import Policy, Problem
from midstride.config.agents import shared_deep as deep
from midstride.config.settings import AgentSettings, Duration, Lateness, Share
from midstride.learners.builder import AgentBuilder
from midstride.learners.learner import Learner
from midstride.runtime.arrays import Weights
from midstride.runtime.errors import BadInput

if TYPE_CHECKING:
    from midstride.learners.deep.dqn import Dqn
    from midstride.learners.deep.q_table import QTable


class DqnSettings(AgentSettings):
    kind: str = "dqn"
    hidden: deep.Widths = (64, 64)
    layer_norm: bool = True
    batch: deep.BatchSize = 100
    step_size: Share = 1e-3
    updates_per_step: deep.UpdatesPerStep = 4
    warmup: deep.Warmup = 100
    replay_size: deep.ReplaySize | None = None
    target_rate: deep.TargetRate = 0.02
    n_step: deep.Steps = 3
    noise_time: Duration | None = None
    pipeline: deep.PipelineVariant = "instant"
    layer_time: Lateness = 0.0
    epsilon: Share = 0.05
    epsilon_steps: deep.DecaySteps = 1000
    table: bool = False

    def resolved(self, problem: Problem) -> Self:
        # A window charges an action with the mistakes that followed it. Between discrete states each is a whole move,
        # and they drown the differences between actions.
        keys = self.with_default("n_step", 1) if problem.discrete_observations else self
        # One-hot states have nothing in common. Shared weights only spread one state's costs to untried actions.
        if problem.one_hot and "hidden" not in self.model_fields_set and self.pipeline == "instant":
            keys = keys.with_default("table", True)
        return keys.with_default("hidden", ()) if keys.table else keys

    def builder(self, problem: Problem, rng: Generator) -> "DqnBuilder":
        return DqnBuilder(self, problem, rng)

    def pipelined_as(self, variant: str) -> Self:
        return self.model_copy(update={"pipeline": variant})


class DqnBuilder(AgentBuilder):
    states = "vector"

    def __init__(self, keys: DqnSettings, problem: Problem, rng: Generator) -> None:
        space = problem.action_space
        if not isinstance(space, Discrete):
            raise BadInput(f'dqn needs discrete actions, and this world has {space}. Use agent.kind = "sac".')
        if keys.table and (keys.hidden or keys.pipeline != "instant" or not problem.one_hot):
            raise BadInput(
                "agent.table needs a state that is just a Discrete observation, no hidden layers and no pipeline."
            )
        self.keys = keys
        self._problem = replace(problem, normalise=False) if keys.table else problem
        self._rng = rng
        skip = deep.skip_inputs(keys.pipeline, problem)
        deep.check_network(keys, problem, 1, int(space.n), skip)
        self._noise_periods = deep.noise_periods(keys.noise_time, problem)

        from midstride.actors.nets.network import mlp

        self._layout = mlp(problem.state_size, keys.hidden, int(space.n), layer_norm=keys.layer_norm, skip=skip)
        self.pipeline = deep.plan_pipeline(keys.pipeline, keys.layer_time, problem, self._layout, "values")
        self.latency_s = deep.latency_of(self.pipeline)

    def make_policy(self, greedy: bool) -> Policy:
        from midstride.actors.dqn import DqnPolicy

        return deep.policy_for(self.pipeline, DqnPolicy(self._layout, self._noise_periods, greedy))

    def make_learner(self) -> Learner:
        rule = self._make_table() if self.keys.table else self.make_rule()
        return deep.replay_learner(rule, self.keys, self._problem)

    def _make_table(self) -> "QTable":
        from midstride.learners.deep.dqn import EpsilonDecay
        from midstride.learners.deep.q_table import QTable

        keys = self.keys
        memory = deep.memory_for(self.pipeline, keys, self._problem, 1, 0)
        epsilon = EpsilonDecay(keys.epsilon, keys.epsilon_steps)
        return QTable(memory, self._layout, batch=keys.batch, n_step=keys.n_step, epsilon=epsilon)

    def make_rule(self, extras: int = 0) -> "Dqn":
        """The update rule. Each row of its replay buffer has room for `extras` more floats."""
        from midstride.learners.deep.dqn import Dqn, EpsilonDecay

        keys = self.keys
        return Dqn(
            deep.memory_for(self.pipeline, keys, self._problem, 1, extras),
            self._layout,
            self._rng,
            batch=keys.batch,
            n_step=keys.n_step,
            step_size=keys.step_size,
            target_rate=keys.target_rate,
            epsilon=EpsilonDecay(keys.epsilon, keys.epsilon_steps),
        )

    def example_weights(self) -> Weights:
        return deep.blank_weights(self._problem, values=self._layout) | {"epsilon": np.ones(1)}
