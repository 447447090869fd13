"""The `[agent]` table of TempoRL, which is tabular over features, and otherwise a skip head on DQN or SAC."""

from typing import TYPE_CHECKING, Any, TypeVar

from gymnasium.spaces import Box, flatdim
from numpy.random import Generator
from pydantic import Field, ValidationError, create_model

from midstride.actors.policy import Problem
from midstride.config.agents.deep import DqnSettings, SacSettings
from midstride.config.agents.linear import EpsilonKeys, StepSize
from midstride.config.settings import AgentSettings, Share, Table
from midstride.learners.learner import Agent
from midstride.runtime.errors import BadInput

Keys = TypeVar("Keys", bound=Table)


class _Tabular(EpsilonKeys):
    step_size: StepSize = 0.5


class _Head(Table):
    decision_cost: float = Field(0.1, ge=0)
    hold_epsilon: Share = 0.2


# A run's experiment.toml holds only those of a form's keys that were given. So stored runs depend on these defaults.
class _OnSac(_Head, SacSettings):
    step_size: Share = 5e-4


class _OnDqn(_Head, DqnSettings):
    pass


# The form is known only once the world is. So each form's keys are taken here, unset, and get its defaults later.
_FORM_KEYS: dict[str, Any] = {
    name: (field.rebuild_annotation() | None, None)
    for form in (_Tabular, _OnDqn, _OnSac)
    for name, field in form.model_fields.items()
    if name not in AgentSettings.model_fields
}
if TYPE_CHECKING:
    _AnyForm = AgentSettings
else:
    _AnyForm = create_model("_AnyForm", __base__=AgentSettings, **_FORM_KEYS)


class TemporlSettings(_AnyForm):
    states = "either"

    kind: str = "temporl"
    max_hold: int = Field(7, ge=1, le=1000)

    def build(self, problem: Problem, rng: Generator) -> Agent:
        if problem.features is not None:
            from midstride.actors.linear import SkipGreedy
            from midstride.learners.linear.temporl import SkipLearner

            keys = self._form(_Tabular, "over a table or tiles")
            learner = SkipLearner(problem, self.max_hold, keys.step_size, keys.schedule())
            return Agent(SkipGreedy(self.max_hold), learner, SkipGreedy(self.max_hold, explore=False))

        from midstride.actors.nets.network import mlp
        from midstride.actors.temporl import SkipPolicy
        from midstride.learners.deep.temporl import SkipRule

        space = problem.action_space
        deep = self._form(_OnSac, "on SAC") if isinstance(space, Box) else self._form(_OnDqn, "on DQN")
        base, exploring, greedy = deep.parts(problem, rng, extras=1)
        layout = mlp(problem.state_size + flatdim(space), deep.hidden, self.max_hold)
        return deep.agent(
            SkipRule(base, problem, layout, deep.step_size, rng),
            SkipPolicy(exploring, layout, problem, deep.decision_cost, deep.hold_epsilon),
            SkipPolicy(greedy, layout, problem, deep.decision_cost, 0.0),
        )

    def _form(self, form: type[Keys], name: str) -> Keys:
        given = self.model_dump(include=set(_FORM_KEYS), exclude_none=True)
        if foreign := sorted(given.keys() - form.model_fields.keys()):
            raise BadInput(f"agent.{foreign[0]} does not apply to temporl {name}, which this world gets. Remove it.")
        try:
            return form.model_validate(given)
        except ValidationError as error:
            fault = error.errors()[0]
            where = ".".join(["agent", *map(str, fault["loc"])])
            raise BadInput(f"{where}: {fault['msg'].removeprefix('Value error, ')}") from None
