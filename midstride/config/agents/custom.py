"""The `[agent]` table of a user's own agent: `kind = "my_agent.py:make"`."""

from typing import get_args

from numpy.random import Generator
from pydantic import Field

from midstride.actors.policy import Problem, StateKind
from midstride.config.settings import AgentSettings, Code
from midstride.config.usercode import load
from midstride.learners.builder import AgentBuilder, BuiltAgent
from midstride.learners.learner import REQUIRED_METHODS, Agent
from midstride.runtime.errors import BadInput


class CustomAgentSettings(AgentSettings):
    """`kind` names a function that returns an `Agent`, or a subclass of `AgentBuilder`."""

    states = "either"
    takes_dict_states = True

    kind: Code
    options: dict[str, object] = Field(default_factory=dict)
    """Passed to the function or class by name."""

    def uses_features(self, tiled: bool, tabular: bool) -> bool:
        code = load(self.kind)
        states = code.states if _is_builder_class(code) else "either"
        if states not in get_args(StateKind):
            raise BadInput(f'{self.kind} has states = {states!r}. Use "vector", "features" or "either".')
        return states == "features" or (states == "either" and tiled)

    def builder(self, problem: Problem, rng: Generator) -> AgentBuilder:
        made = load(self.kind)(problem, rng, **self.options)
        if isinstance(made, Agent):
            check_methods(made.policy, "policy", self.kind)
            check_methods(made.learner, "learner", self.kind)
            return BuiltAgent(made)
        if not _is_builder_class(type(made)):
            raise BadInput(
                f"{self.kind} returned a {type(made).__name__}. Return midstride.Agent(policy, learner). "
                "Or name a subclass of midstride.AgentBuilder."
            )
        builder: AgentBuilder = made
        return builder


def check_methods(part: object, role: str, kind: str) -> None:
    """Raises BadInput if a "policy" or a "learner" of the agent `kind` lacks a method that has no default."""
    required = ("begin_episode", "choose") if role == "policy" else REQUIRED_METHODS
    missing = [method for method in required if not hasattr(part, method)]
    if missing:
        raise BadInput(f"The {role} from {kind} lacks {', '.join(missing)}.")


def _is_builder_class(code: object) -> bool:
    return isinstance(code, type) and AgentBuilder in code.__mro__
