"""A checked experiment, from which any worker can make its device, its perception or its part of the agent."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from midstride.actors.perception.history import PerceptionConfig
from midstride.actors.perception.node import Perceiver, make_perception
from midstride.actors.pipeline.layout import Pipeline
from midstride.actors.policy import Policy, Problem, complete_policy
from midstride.config.agents.custom import check_methods
from midstride.config.experiment import (
    Experiment,
)
from midstride.config.settings import WorldSettings
from midstride.config.usercode import load
from midstride.config.usercode.imports import pin
from midstride.config.usercode.project import Project
from midstride.devices.device import AnySpace, Device
from midstride.learners.builder import AgentBuilder
from midstride.learners.learner import Learner, complete_learner
from midstride.running.first_copy import FirstCopy
from midstride.runtime.arrays import Action, Weights
from midstride.runtime.errors import BadInput, explain
from midstride.runtime.json_types import JsonObject


@dataclass(frozen=True)
class Setup:
    """All that a worker needs to make its nodes."""

    experiment: Experiment
    world: WorldSettings
    """As `WorldSettings.staged` gave it: an emulated robot's settings name the emulator's port, for one."""
    observation_space: AnySpace
    safe_action: Action
    problem: Problem
    latency_s: float = 0.0
    perceive_s: float = 0.0
    choose_s: float = 0.0
    layers_s: tuple[float, ...] = ()
    """These three are measured by the dry run. They decide which core a worker gets, and nothing else."""
    searches: bool = False
    """Whether the policy thinks for its whole period, and so needs a core to itself."""
    trial_weights: Weights | None = None
    """The untrained learner's, kept by the dry run if the agent's builder gives no example weights."""
    pipeline: Pipeline | None = None
    device_spec: JsonObject = field(default_factory=dict)
    project: Project = field(default_factory=Project)
    experiment_file: Path | None = None
    notices: tuple[str, ...] = ()
    """What preparing found that the user should know."""
    first_copy: FirstCopy | None = None
    """On the virtual clock, where the world is in this process and can go on with it."""

    def device(self) -> Device:
        pin(self.project)
        unused = self.first_copy.take() if self.first_copy else None
        return unused or self.world.device()

    def perception(self) -> Perceiver:
        pin(self.project)
        config = perception_config(self.experiment, self.problem.features is not None)
        return make_perception(config, self.observation_space, self.problem.action_space, self.safe_action)

    @property
    def moves_hardware(self) -> bool:
        """False for a robot on the virtual clock, whose agent still poses its problem as for hardware."""
        return self.problem.hardware and self.experiment.run.clock == "wall"

    @property
    def learner_is_remote(self) -> bool:
        """Whether `run.hosts` may place the learner on another host than the driver's."""
        run = self.experiment.run
        host = (run.hosts or {}).get(run.worker_of("learner"))
        return run.clock == "wall" and host is not None and bool(host.labels or host.resources)

    def builder(self) -> AgentBuilder:
        """Each call gives a new one, with the same seed."""
        pin(self.project)
        return self.experiment.agent.builder(self.problem, np.random.default_rng(self.experiment.run.seed))

    def policies(self, builder: AgentBuilder | None = None) -> tuple[Policy, Policy]:
        """The exploring policy and the greedy one, which may be the same object. By default, from a new builder."""
        builder = builder or self.builder()
        policy, greedy = builder.make_policy(greedy=False), builder.make_policy(greedy=True)
        for made in (policy, greedy):
            check_methods(made, "policy", self.experiment.agent.kind)
        return complete_policy(policy), complete_policy(greedy)

    def learner(self, builder: AgentBuilder | None = None) -> Learner:
        learner = (builder or self.builder()).make_learner()
        check_methods(learner, "learner", self.experiment.agent.kind)
        return complete_learner(learner)

    def example_weights(self) -> Weights | None:
        """Weights in the learner's shapes, if they can be had without building a learner for the purpose."""
        return self.trial_weights or self.builder().example_weights()


@contextmanager
def blaming(what: str) -> Iterator[None]:
    """Before the run begins, an exception in the user's code is bad input."""
    try:
        yield
    except BadInput:
        raise
    except Exception as error:
        raise BadInput(f"{what} failed: {explain(error)}") from error


def perception_config(experiment: Experiment, features: bool) -> PerceptionConfig:
    settings, world = experiment.perception, experiment.world
    return PerceptionConfig(
        function=load(settings.function) if settings.function else None,
        history=settings.history,
        actions=settings.actions or 0,
        applied=settings.applied,
        age_limit_s=min(world.expiry or 5 * (world.period or 0), 60.0) if settings.age else None,
        features=features,
        tilings=settings.tilings,
        tiles=settings.tiles,
        low=settings.low,
        high=settings.high,
        extend_tiles=settings.extend_tiles,
        flatten=settings.flatten,
    )
