"""`kind = "my_agent.py:make"`."""

from typing import Any

from numpy.random import Generator
from pydantic import Field

from midstride.actors.policy import Problem
from midstride.config.settings import AgentSettings, Code
from midstride.config.usercode import load
from midstride.learners.learner import Agent
from midstride.runtime.errors import BadInput

_METHODS = {"policy": ("begin_episode", "choose"), "learner": ("observe", "train", "weights", "save", "restore")}


class CustomAgentSettings(AgentSettings):
    states = "either"

    kind: Code
    options: dict[str, Any] = Field(default_factory=dict)
    """Passed to the function by name."""

    def build(self, problem: Problem, rng: Generator) -> Agent:
        agent = load(self.kind)(problem, rng, **self.options)
        if not isinstance(agent, Agent):
            raise BadInput(f"{self.kind} returned a {type(agent).__name__}. Return midstride.Agent(policy, learner).")
        for part, methods in _METHODS.items():
            if missing := [method for method in methods if not hasattr(getattr(agent, part), method)]:
                raise BadInput(f"The {part} from {self.kind} lacks {', '.join(missing)}.")
        return agent
