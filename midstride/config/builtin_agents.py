"""`midstride.builtin_agent`: the built-in agents as parts for an agent of your own."""

from numpy.random import Generator

from midstride.actors.policy import Problem
from midstride.config.agents import KINDS
from midstride.config.agents.custom import CustomAgentSettings
from midstride.config.load import draft
from midstride.config.settings import AgentSettings
from midstride.learners.builder import AgentBuilder
from midstride.runtime.errors import BadInput


def builtin_agent(kind: str, problem: Problem, rng: Generator, **keys: object) -> AgentBuilder:
    """The builder of a built-in agent, with the defaults that a run on this problem would give it.

    Its `make_policy(greedy)` and `make_learner()` give the parts. The agents over a table or tiles need features, so
    give your own builder class `states = "features"`. "mcts" needs a `model`. With that agent or a `trace_delay`, set
    `perception.actions = 0` in a delayed world, as a run of the built-in agent would by itself.

    Args:
        kind: as `agent.kind`, such as "sac".
        problem, rng: those that your own agent was given.
        keys: that kind's keys of `[agent]`, written as in an experiment: `step_size=3e-4, noise_time="200ms"`.

    Raises:
        BadInput: for an unknown kind or key, or an agent that does not fit the problem.
    """
    for key in keys:
        if key in AgentSettings.model_fields:
            raise BadInput(f"{key} belongs to the whole run, and not to builtin_agent. Set agent.{key} instead.")
    if problem.state_spec is not None:
        raise BadInput(f"{kind} needs flat states. Remove perception.flatten = false.")
    settings = draft({"agent": {"kind": kind, **keys}}).check_kind("agent", KINDS, CustomAgentSettings, kind)
    return settings.resolved(problem).builder(problem, rng)
