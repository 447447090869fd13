"""Builds an agent's policies and its learner apart, so that each exists only in the worker that runs it."""

from typing import ClassVar, Protocol

from midstride.actors.pipeline.layout import Pipeline
from midstride.actors.policy import Policy, StateKind, complete_policy
from midstride.learners.learner import Agent, Learner, complete_learner
from midstride.runtime.arrays import Weights


class AgentBuilder(Protocol):
    """Makes the parts of an agent, after Acme's builder (Hoffman et al. 2020). A run uses it like this:

        builder = MyBuilder(problem, rng, **options)    # in every process, so keep it cheap, and check options here
        policy = builder.make_policy(greedy=False)      # where the actor runs
        greedy = builder.make_policy(greedy=True)
        learner = builder.make_learner()                # only on the learner's host

    Inherit from it, and write the two `make_` methods. The other members have defaults.
    """

    states: ClassVar[StateKind] = "either"
    """What perception must give this agent."""
    latency_s: float = 0.0
    """How much longer than one period a decision takes by design."""
    pipeline: Pipeline | None = None
    """Set by SAC and DQN when their layers are to run as stages."""

    def make_policy(self, greedy: bool) -> Policy:
        """A new policy. The greedy one acts in evaluations, and the other explores."""
        ...

    def make_learner(self) -> Learner:
        """A new, untrained learner."""
        ...

    def example_weights(self) -> Weights | None:
        """Weights of the names, shapes and types that the learner publishes, made without building it.

        With them, the policy is tried before anything moves, and a checkpoint is checked to fit, even when no learner
        runs on this host.
        """
        return None


class BuiltAgent(AgentBuilder):
    """Hands out the parts of an `Agent`, which were built together."""

    def __init__(self, agent: Agent) -> None:
        self.latency_s = agent.latency_s
        self.pipeline = agent.pipeline
        self._policy = complete_policy(agent.policy)
        self._greedy = self._policy
        if agent.greedy is not None and agent.greedy is not agent.policy:
            self._greedy = complete_policy(agent.greedy)
        self._learner = complete_learner(agent.learner)

    def make_policy(self, greedy: bool) -> Policy:
        return self._greedy if greedy else self._policy

    def make_learner(self) -> Learner:
        return self._learner

    def example_weights(self) -> Weights:
        return self._learner.weights()
