"""Base classes for an agent that changes part of another, such as a built-in one, and passes on the rest."""

from numpy.random import Generator

from midstride.actors.pipeline.layers import PipelinePolicy
from midstride.actors.planning.deadline import AnytimePolicy
from midstride.actors.policy import Policy, complete_policy
from midstride.learners.builder import AgentBuilder
from midstride.learners.learner import Journal, Learner, complete_learner
from midstride.runtime.arrays import Array, Arrays, Weights
from midstride.runtime.errors import BadInput
from midstride.runtime.experience import Choice, Transition


class AgentWrapper(AgentBuilder):
    """Builds the parts of `inner`. Override `make_policy` or `make_learner` to wrap them."""

    def __init__(self, inner: AgentBuilder) -> None:
        self.inner = inner
        self.latency_s = inner.latency_s
        self.pipeline = inner.pipeline

    def make_policy(self, greedy: bool) -> Policy:
        return self.inner.make_policy(greedy)

    def make_learner(self) -> Learner:
        return self.inner.make_learner()

    def example_weights(self) -> Weights | None:
        return self.inner.example_weights()


class PolicyWrapper(Policy):
    """Passes every call on to `inner`. A subclass that remembers anything should add it to `save` and `restore`."""

    def __init__(self, inner: Policy) -> None:
        if isinstance(inner, PipelinePolicy | AnytimePolicy):
            raise BadInput(
                "The policy of a pipeline or of mcts does not act through `choose`, so it cannot be wrapped. "
                "Use it as it is, and wrap only the learner."
            )
        self.inner = complete_policy(inner)
        self.choose_s = self.inner.choose_s

    def begin_episode(self) -> None:
        self.inner.begin_episode()

    def choose(self, weights: Weights, state: Array, rng: Generator) -> Choice:
        return self.inner.choose(weights, state, rng)

    def on_weights(self, weights: Weights) -> None:
        self.inner.on_weights(weights)

    def save(self) -> Arrays | None:
        return self.inner.save()

    def restore(self, saved: Arrays) -> None:
        self.inner.restore(saved)


class LearnerWrapper(Learner):
    """Passes every call on to `inner`. Override `observe`, say, to change what it learns from."""

    def __init__(self, inner: Learner) -> None:
        self.inner = complete_learner(inner)
        self.train_s = self.inner.train_s

    @property
    def updates(self) -> int | None:  # type: ignore[override]
        return self.inner.updates

    @property
    def waiting(self) -> str:  # type: ignore[override]
        return self.inner.waiting

    @property
    def replay(self) -> Journal | None:  # type: ignore[override]
        return self.inner.replay

    def observe(self, step: Transition) -> None:
        self.inner.observe(step)

    def train(self, rng: Generator) -> bool:
        return self.inner.train(rng)

    def weights(self) -> Weights:
        return self.inner.weights()

    def save(self) -> Arrays:
        return self.inner.save()

    def restore(self, saved: Arrays) -> None:
        self.inner.restore(saved)

    def gauges(self) -> dict[str, float]:
        return self.inner.gauges()

    def changes(self) -> tuple[Array, Weights] | None:
        return self.inner.changes()

    def save_transient(self) -> Arrays:
        return self.inner.save_transient()

    def restore_transient(self, saved: Arrays) -> None:
        self.inner.restore_transient(saved)
