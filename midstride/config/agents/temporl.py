"""The `[agent]` table of `temporl`, and its builders.

It has three forms: tabular over features, and otherwise a skip head on SAC or on DQN. Only the world tells which, so
the keys of all three are taken unset. A stored experiment.toml holds only those that were given, so stored runs depend
on each form's defaults: those below, and SAC's and DQN's own.
"""

from typing import Annotated, Self, TypeVar

import numpy as np
from gymnasium.spaces import Box, flatdim
from numpy.random import Generator
from pydantic import Field, ValidationError, model_validator

from midstride.actors.policy import Policy, Problem
from midstride.config.agents import shared_deep as deep
from midstride.config.agents import shared_linear as linear
from midstride.config.agents.dqn import DqnBuilder, DqnSettings
from midstride.config.agents.sac import SacBuilder, SacSettings
from midstride.config.settings import (
    AgentSettings,
    Duration,
    PositiveDuration,
    Share,
    Table,
)
from midstride.learners.builder import AgentBuilder
from midstride.learners.learner import Learner
from midstride.runtime.arrays import Weights
from midstride.runtime.errors import BadInput

Keys = TypeVar("Keys", bound=Table)

_DECISION_COST = 0.1
_HOLD_EPSILON = 0.2
_SAC_STEP_SIZE = 5e-4
_HEAD_KEYS = ("decision_cost", "hold_epsilon")


class TemporlSettings(AgentSettings):
    states = "either"

    kind: str = "temporl"
    step_size: Share | None = None

    # Tabular. The form on DQN has `epsilon` too.
    epsilon: Share | None = None
    final_epsilon: Share | None = None
    epsilon_episodes: linear.Episodes | None = None
    epsilon_time: PositiveDuration | None = None

    # On SAC or DQN
    hidden: deep.Widths | None = None
    layer_norm: bool | None = None
    batch: deep.BatchSize | None = None
    updates_per_step: deep.UpdatesPerStep | None = None
    warmup: deep.Warmup | None = None
    replay_size: deep.ReplaySize | None = None
    target_rate: deep.TargetRate | None = None
    n_step: deep.Steps | None = None
    noise_time: Duration | None = None
    decision_cost: Annotated[float, Field(ge=0)] | None = None
    hold_epsilon: Share | None = None

    # On DQN
    epsilon_steps: deep.DecaySteps | None = None

    # On SAC
    actor_every: deep.Steps | None = None
    temperature: deep.Temperature | None = None
    entropy: deep.Entropy | None = None

    max_hold: int = Field(7, ge=1, le=1000)

    def builder(self, problem: Problem, rng: Generator) -> AgentBuilder:
        if problem.features is not None:
            return TabularTemporlBuilder(self._keys_of(TabularKeys, "over a table or tiles"), self.max_hold, problem)
        if isinstance(problem.action_space, Box):
            sac = self._keys_of(SacSettings, "on SAC", _HEAD_KEYS).with_default("step_size", _SAC_STEP_SIZE)
            sac = sac.with_default("curiosity", 0.0)  # the skip head compares holds by their rewards alone
            return DeepTemporlBuilder(self, sac.builder(problem, rng), problem, rng)
        dqn = self._keys_of(DqnSettings, "on DQN", _HEAD_KEYS)
        return DeepTemporlBuilder(self, dqn.builder(problem, rng), problem, rng)

    def _keys_of(self, form: type[Keys], name: str, also_allowed: tuple[str, ...] = ()) -> Keys:
        """The keys that were given, with the form's defaults for the rest. Raises BadInput for another form's."""
        given = self.model_dump(exclude={*AgentSettings.model_fields, "max_hold", *also_allowed}, exclude_none=True)
        foreign = sorted(given.keys() - form.model_fields.keys())
        if foreign:
            raise BadInput(f"agent.{foreign[0]} does not apply to temporl {name}, which this world gets. Remove it.")
        try:
            return form.model_validate(given)
        except ValidationError as error:
            fault = error.errors()[0]
            where = ".".join(["agent", *map(str, fault["loc"])])
            raise BadInput(f"{where}: {fault['msg'].removeprefix('Value error, ')}") from None


class TabularKeys(Table):
    epsilon: Share = 0.1
    final_epsilon: Share | None = None
    epsilon_episodes: linear.Episodes | None = None
    epsilon_time: PositiveDuration | None = None
    step_size: linear.StepSize = 0.5

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        linear.check_epsilon_schedule(self)
        return self


class TabularTemporlBuilder(AgentBuilder):
    states = "features"

    def __init__(self, keys: TabularKeys, max_hold: int, problem: Problem) -> None:
        self.keys = keys
        self._problem = problem
        self._max_hold = max_hold
        self._q_shape = linear.action_values_shape(problem, "temporl over a table or tiles")
        self._skip_shape = linear.table_shape(problem, self._q_shape[1] * max_hold)

    def make_policy(self, greedy: bool) -> Policy:
        from midstride.actors.linear import SkipGreedy

        return SkipGreedy(self._max_hold, explore=not greedy)

    def make_learner(self) -> Learner:
        from midstride.learners.linear.temporl import SkipLearner

        q, skip = np.zeros(self._q_shape), np.zeros(self._skip_shape)
        return SkipLearner(q, skip, self._problem, self.keys.step_size, linear.epsilon_schedule(self.keys))

    def example_weights(self) -> Weights:
        return {"q": np.zeros(self._q_shape), "skip": np.zeros(self._skip_shape), "_epsilon": np.ones(1)}


class DeepTemporlBuilder(AgentBuilder):
    """Adds a skip head to the parts that `base` builds."""

    states = "vector"

    def __init__(self, keys: TemporlSettings, base: SacBuilder | DqnBuilder, problem: Problem, rng: Generator) -> None:
        from midstride.actors.nets.network import mlp

        self.base = base
        self.decision_cost = _DECISION_COST if keys.decision_cost is None else keys.decision_cost
        self.hold_epsilon = _HOLD_EPSILON if keys.hold_epsilon is None else keys.hold_epsilon
        self._problem = problem
        self._rng = rng
        self._layout = mlp(problem.state_size + flatdim(problem.action_space), base.keys.hidden, keys.max_hold)

    def make_policy(self, greedy: bool) -> Policy:
        from midstride.actors.temporl import SkipPolicy

        epsilon = 0.0 if greedy else self.hold_epsilon
        return SkipPolicy(self.base.make_policy(greedy), self._layout, self._problem, self.decision_cost, epsilon)

    def make_learner(self) -> Learner:
        from midstride.learners.deep.temporl import SkipRule

        keys = self.base.keys
        rule = SkipRule(self.base.make_rule(extras=1), self._problem, self._layout, keys.step_size, self._rng)
        return deep.replay_learner(rule, keys, self._problem)

    def example_weights(self) -> Weights:
        return self.base.example_weights() | deep.blank_weights(self._problem, skip=self._layout)
