"""The keys that make the network of SAC or DQN a pipeline."""

from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, Literal

from numpy.random import Generator

from midstride.actors.pipeline.layout import Pipeline
from midstride.actors.policy import Problem
from midstride.config.agents.deep import DeepSettings, DqnSettings, SacSettings
from midstride.config.settings import Lateness, Word
from midstride.learners.learner import Agent
from midstride.runtime.durations import SECOND, nanos

if TYPE_CHECKING:
    from midstride.learners.deep.off_policy import Memory


class PipelineKeys(DeepSettings):
    pipeline: Annotated[Literal["instant", "sequential", "parallel", "skip"], Word] = "instant"
    layer_time: Lateness = 0.0

    def skip_inputs(self, problem: Problem) -> int:
        return problem.state_size if self.pipeline == "skip" else 0

    def memory_kind(self) -> "type[Memory]":
        from midstride.learners.deep.pipeline_replay import LaggedMemory

        return super().memory_kind() if self.pipeline == "instant" else LaggedMemory

    def pipelined(self: Any, problem: Problem, rng: Generator, network: str) -> Agent:
        from midstride.actors.pipeline.layers import PipelinePolicy

        seen = problem.state_size + len(self.hidden) * self.skip_inputs(problem)
        rule, exploring, greedy = self.parts(problem, rng, extras=2 * seen)
        layout = getattr(rule, network).layout
        pipeline = Pipeline(self.pipeline, layout, network, nanos(problem.period_s), nanos(self.layer_time))
        agent = self.agent(rule, PipelinePolicy(pipeline, exploring), PipelinePolicy(pipeline, greedy))
        return replace(agent, latency_s=pipeline.latency_ns / SECOND, pipeline=pipeline)  # type: ignore[no-any-return]


# pydantic takes an inherited default from the first base that has the key, so the agent's own class comes first.
class PipelinedSac(SacSettings, PipelineKeys):
    def build(self, problem: Problem, rng: Generator) -> Agent:
        return super().build(problem, rng) if self.pipeline == "instant" else self.pipelined(problem, rng, "actor")


class PipelinedDqn(DqnSettings, PipelineKeys):
    def build(self, problem: Problem, rng: Generator) -> Agent:
        return super().build(problem, rng) if self.pipeline == "instant" else self.pipelined(problem, rng, "values")
