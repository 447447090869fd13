"""Checks an experiment against its real device and agent, and fills in its defaults. Nothing moves."""

import math
import sys
from collections.abc import Iterator
from contextlib import ExitStack, chdir, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete, Space

from midstride.actors.perception.history import Perception, PerceptionConfig
from midstride.actors.pipeline.layout import Pipeline
from midstride.actors.policy import Policy, Problem, complete_policy
from midstride.config import agents, worlds
from midstride.config.agents import planning
from midstride.config.agents.custom import CustomAgentSettings
from midstride.config.experiment import (
    NODES,
    Experiment,
    FaultSettings,
    PerceptionSettings,
    RunSettings,
    VirtualSettings,
)
from midstride.config.imports import importing_from, pin
from midstride.config.load import Draft
from midstride.config.project import Project, find_project, watching_files
from midstride.config.settings import AgentSettings, WorldSettings
from midstride.config.usercode import load
from midstride.config.worlds.custom import CustomWorldSettings
from midstride.devices.device import Device, close_device
from midstride.devices.spaces import Actions, observation_copier
from midstride.devices.spec import describe_device
from midstride.learners.learner import Agent, Learner, complete_learner
from midstride.running.stage_groups import grouped
from midstride.running.tile_ranges import tile_ranges
from midstride.runtime.arrays import Action
from midstride.runtime.errors import BadInput, explain

PERIODS_S = (20e-6, 3600.0)


@dataclass(frozen=True)
class Setup:
    """All that a worker needs to make its nodes."""

    experiment: Experiment
    world: WorldSettings
    """As staged, so perhaps not as written."""
    observation_space: Space[Any]
    safe_action: Action
    problem: Problem
    latency_s: float = 0.0
    perceive_s: float = 0.0
    choose_s: float = 0.0
    layers_s: tuple[float, ...] = ()
    """As measured here. They decide which core a worker gets, and nothing else."""
    pipeline: Pipeline | None = None
    device_spec: dict[str, Any] = field(default_factory=dict)
    """Of the device."""
    project: Project = field(default_factory=Project)
    experiment_file: Path | None = None

    def device(self) -> Device:
        pin(self.project)
        return self.world.device()

    def perception(self) -> Perception:
        pin(self.project)
        recipe = _recipe(self.experiment, self.problem.features is not None)
        return Perception(recipe, self.observation_space, self.problem.action_space, self.safe_action)

    @property
    def searches(self) -> bool:
        """Whether the policy thinks for its whole period, and so needs a core to itself."""
        return self.experiment.agent.kind == "mcts"

    def policies(self) -> tuple[Policy, Policy]:
        """The exploring policy and the greedy one, which may be the same object."""
        agent = self.agent()
        policy = complete_policy(agent.policy)
        return policy, complete_policy(agent.greedy) if agent.greedy else policy

    def learner(self) -> Learner:
        return complete_learner(self.agent().learner)

    def agent(self) -> Agent:
        pin(self.project)
        return self.experiment.agent.build(self.problem, np.random.default_rng(self.experiment.run.seed))


@contextmanager
def blaming(what: str) -> Iterator[None]:
    """Before the run begins, an exception in the user's code is bad input."""
    try:
        yield
    except BadInput:
        raise
    except Exception as error:
        raise BadInput(f"{what} failed: {explain(error)}") from error


def check_world(draft: Draft) -> WorldSettings:
    return draft.check_kind("world", worlds.KINDS, CustomWorldSettings, "gym")


@contextmanager
def set_up(draft: Draft, stand_in: Device | None = None) -> Iterator[Setup]:
    """The block holds the user's modules, and whatever the world needs beside the driver, such as an emulator."""
    with ExitStack() as stack:
        if draft.working_folder:
            stack.enter_context(chdir(draft.working_folder))
        project = find_project(draft.tables, draft.folder, draft.import_roots)
        stack.enter_context(importing_from(project))
        with watching_files(project):
            setup = stack.enter_context(_checked(draft, stand_in))
        yield replace(setup, project=project, experiment_file=draft.file)


@contextmanager
def _checked(draft: Draft, stand_in: Device | None) -> Iterator[Setup]:
    world, run = check_world(draft), draft.check("run", RunSettings)
    perception, virtual = draft.check("perception", PerceptionSettings), draft.check("virtual", VirtualSettings)
    faults = tuple(draft.check("faults", FaultSettings, fault) for fault in draft.tables.get("faults", ()))
    if run.clock == "wall" and sys.platform != "linux":
        raise BadInput("The wall clock needs Linux. Use --clock virtual here.")
    world, perception = planning.suited(draft, world, perception)
    with nullcontext(world) if stand_in else world.staged() as staged:
        with blaming("Making the device"):
            device = stand_in or staged.device()
            close_device(device)
        observation_copier(device.observation_space)
        actions = Actions.of(device, world.safe_action)
        period_s = _period_s(world, device)
        if device.hardware:
            _check_hardware(device, run)

        default_kind = "dqn" if isinstance(actions.agent_space, Discrete) else "sac"
        agent = draft.check_kind("agent", agents.KINDS, CustomAgentSettings, default_kind)
        agent, action_space = _with_action_space(agent.resolved(period_s, device), actions.agent_space)
        if agent.learn_first and run.worker_of("actor") != run.worker_of("learner"):
            raise BadInput(
                'agent.learn_first needs actor and learner on one worker. Set run.placement = "agent-thread".'
            )
        in_flight = min(math.ceil(getattr(device, "delay_s", 0.0) / period_s - 1e-6), 100)
        # A trace shaped to the delay stands in for the actions in flight.
        defaults = {"actions": 0 if getattr(agent, "trace_delay", 0) else in_flight, "age": world.reuse_readings}
        perception = perception.model_copy(
            update={key: value for key, value in defaults.items() if getattr(perception, key) is None}
        )
        fed_late = agent.kind == "actor-critic" and bool(getattr(agent, "trace_delay", False))
        if fed_late and (perception.actions or perception.applied):
            raise BadInput(
                "With actions in the state, the critic reports their worth at once, and a delayed trace misses it. "
                "Set perception.actions = 0 and applied = false, or remove agent.trace_delay."
            )
        world = world.model_copy(update={"period": period_s})
        experiment = Experiment(world, agent, perception, run, virtual, faults)

        countable = isinstance(device.observation_space, Discrete) and isinstance(actions.agent_space, Discrete)
        features = agent.states == "features" or (
            agent.states == "either" and (perception.tilings is not None or (countable and agent.kind in agents.KINDS))
        )
        if perception.tilings is not None and not features:
            raise BadInput(f"{agent.kind} takes no tile coding. Remove perception.tilings, or use a linear agent.")
        with blaming("Perception"):
            if features and not (device.hardware or perception.low or perception.high):
                function = load(perception.function) if perception.function else None
                ranges = tile_ranges(staged.build, device.observation_space, function, period_s)
                experiment = replace(experiment, perception=perception.model_copy(update=ranges))
            eyes = Perception(_recipe(experiment, features), device.observation_space, action_space, actions.safe)
        problem = Problem(
            eyes.size,
            action_space,
            period_s,
            agent.horizon or math.inf,
            eyes.features,
            perception.normalise,
            device.hardware,
        )
        if isinstance(agent, planning.MctsSettings):
            problem = planning.posed(problem, staged, device, actions.safe)
        setup = Setup(
            experiment, staged, device.observation_space, actions.safe, problem, device_spec=describe_device(device)
        )
        with blaming("The agent"):
            built = setup.agent()
        setup = _with_expiry(replace(setup, pipeline=grouped(built.pipeline, experiment, device)), built.latency_s)
        del built  # its networks and replay would be held for the whole run
        yield setup


def _with_action_space(
    agent: AgentSettings, of_device: "Box | Discrete[Any]"
) -> "tuple[AgentSettings, Box | Discrete[Any]]":
    """A policy scales its output to the space that it was trained on. So it keeps that, and the world clips."""
    if agent.action_range is None:
        return agent, of_device
    low, high = (np.array(bound, np.float32) for bound in agent.action_range)
    if not (isinstance(of_device, Box) and low.shape == high.shape == of_device.shape and (low <= high).all()):
        raise BadInput(
            f"The agent was trained on actions from {low} to {high} (agent.action_range), which do not fit this "
            f"world's, {of_device}. Start from a run with the same actions."
        )
    if np.array_equal(low, of_device.low) and np.array_equal(high, of_device.high):
        return agent.model_copy(update={"action_range": None}), of_device
    return agent, Box(low, high)


def _period_s(world: WorldSettings, device: Device) -> float:
    period_s = world.period or getattr(device, "period_s", None)
    if not period_s:
        raise BadInput('This world has no period of its own. Give one: --period 20ms, or period = "20ms" in [world].')
    if not PERIODS_S[0] <= period_s <= PERIODS_S[1]:
        raise BadInput(f"world.period is {period_s:g}s. Give one from 20us to 1h.")
    return round(float(period_s), 9)


def _check_hardware(device: Device, run: RunSettings) -> None:
    if run.clock == "virtual":
        raise BadInput("Hardware cannot run on the virtual clock, nor in a sweep. Use `midstride run --clock wall`.")
    agent_nodes = {*NODES, *(run.placement if isinstance(run.placement, dict) else ())} - {"world"}
    shared = any(run.worker_of(node) == run.worker_of("world") for node in agent_nodes)
    if shared and not getattr(device, "watchdog_s", None):
        raise BadInput(
            "This device has no watchdog, so a stuck agent in the world's worker would leave it moving. "
            'Use run.placement = "separate" or "agent-thread".'
        )


def _with_expiry(setup: Setup, latency_s: float) -> Setup:
    world, stride = setup.experiment.world, setup.pipeline.stride if setup.pipeline else 1
    between_readings_s = world.sensor_period + world.sensor_period_jitter
    expiry_s = world.expiry or round(latency_s + between_readings_s + (4 + stride) * setup.problem.period_s, 9)
    if expiry_s <= latency_s + setup.problem.period_s or (math.isinf(expiry_s) and setup.problem.hardware):
        raise BadInput(
            f"world.expiry must be longer than the period plus the agent's latency, "
            f"{latency_s + setup.problem.period_s:g}s, and finite on hardware."
        )
    experiment = replace(setup.experiment, world=world.model_copy(update={"expiry": expiry_s}))
    return replace(setup, experiment=experiment, latency_s=latency_s)


def _recipe(experiment: Experiment, features: bool) -> PerceptionConfig:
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
    )
