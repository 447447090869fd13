"""Checks an experiment against its real device and agent, and fills in its defaults. Nothing moves."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, chdir, contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
from gymnasium.spaces import Box, Discrete, flatdim

from midstride.actors.perception.node import make_perception
from midstride.actors.planning.deadline import AnytimePolicy
from midstride.actors.policy import ActionSpace, Problem
from midstride.config import agents, worlds
from midstride.config.agents.custom import CustomAgentSettings
from midstride.config.experiment import (
    NODES,
    Experiment,
    FaultSettings,
    PerceptionSettings,
    RunSettings,
    VirtualSettings,
)
from midstride.config.load import Draft
from midstride.config.settings import AgentSettings, PastInState, WorldSettings
from midstride.config.usercode import load
from midstride.config.usercode.imports import importing_from
from midstride.config.usercode.project import find_project
from midstride.config.usercode.watching import watching_files
from midstride.config.worlds.custom import CustomWorldSettings
from midstride.devices.device import Device
from midstride.devices.sim.delay import Delayed
from midstride.devices.spaces import Actions, observation_copier
from midstride.devices.spec import describe_device
from midstride.running.first_copy import FirstCopy
from midstride.running.setup import Setup as Setup
from midstride.running.setup import blaming, perception_config
from midstride.running.stage_groups import fit_pipeline
from midstride.running.tile_ranges import tile_ranges
from midstride.runtime.errors import BadInput

SHORTEST_PERIOD_S = 20e-6
LONGEST_PERIOD_S = 3600.0
_HORIZON_PERIODS = 100
_MOST_ACTIONS_IN_FLIGHT = 100


def check_world(draft: Draft) -> WorldSettings:
    return draft.check_kind("world", worlds.KINDS, CustomWorldSettings, "gym")


@contextmanager
def set_up(draft: Draft, stand_in: Device | None = None) -> Iterator[Setup]:
    """Check a draft, and give its `Setup`. Raises BadInput.

    While the block lasts, the user's modules can be imported, and whatever the world needs beside the driver, such as
    an emulator, is running. A `stand_in` takes the device's place, so that none need be present.
    """
    with ExitStack() as stack:
        if draft.working_folder:
            stack.enter_context(chdir(draft.working_folder))
        project = find_project(draft.tables, draft.folder, draft.import_roots)
        stack.enter_context(importing_from(project))
        with watching_files(project):
            setup = stack.enter_context(_prepared(draft, stand_in))
        yield replace(setup, project=project, experiment_file=draft.file)


@contextmanager
def _prepared(draft: Draft, stand_in: Device | None) -> Iterator[Setup]:
    world = check_world(draft)
    run = draft.check("run", RunSettings)
    perception = draft.check("perception", PerceptionSettings)
    virtual = draft.check("virtual", VirtualSettings)
    faults = tuple(draft.check("faults", FaultSettings, fault) for fault in draft.tables.get("faults", ()))
    if run.clock == "wall" and sys.platform != "linux":
        raise BadInput("The wall clock needs Linux. Use --clock virtual here.")
    if "kind" in draft.tables.get("agent", {}):  # the default kind depends on the device, and takes it as it is
        world = _check_agent(draft, default_kind="").adapt_world(world, _past_in_state(perception))
    if perception.function:
        world = world.with_text()
    with ExitStack() as stack:
        staged, first_copy = world, None
        if stand_in:
            device = stand_in
        else:
            staged = stack.enter_context((world.on_virtual_clock() if run.clock == "virtual" else world).staged())
            with blaming("Making the device"):
                first_copy = FirstCopy(staged)
            stack.callback(_release, first_copy)
            device = first_copy.device
        observation_copier(device.observation_space)  # refuses spaces that are not supported
        actions = Actions.of(device, world.safe_action)
        period_s = _period_s(world, device)
        if device.hardware:
            _check_hardware(device, run)
        agent = _check_agent(draft, default_kind="dqn" if isinstance(actions.agent_space, Discrete) else "sac")
        agent = agent.model_copy(update={"horizon": agent.horizon or round(_HORIZON_PERIODS * period_s, 9)})
        if agent.learn_first and run.worker_of("actor") != run.worker_of("learner"):
            raise BadInput(
                'agent.learn_first needs actor and learner on one worker. Set run.placement = "agent-thread".'
            )
        world = world.model_copy(update={"period": period_s})
        perception = _with_default_past(perception, agent, world, math.ceil(device.delay_s / period_s - 1e-6))
        experiment = Experiment(world, agent, perception, run, virtual, faults)
        build = partial(_without_delays, staged, first_copy)
        experiment, problem = _pose_problem(experiment, staged, device, build, actions, period_s)
        setup = Setup(
            experiment, staged, device.observation_space, actions.safe, problem, device_spec=describe_device(device)
        )
        if first_copy and run.clock == "wall":  # the world's worker makes its own
            _release(first_copy)
            first_copy = None
        setup = replace(setup, notices=tuple(device.notices), first_copy=first_copy)
        yield _with_expiry(_with_agent_facts(setup, device))


def _release(first_copy: FirstCopy) -> None:
    with blaming("Closing the device"):
        first_copy.release()


def _without_delays(staged: WorldSettings, first_copy: FirstCopy | None) -> Device:
    """An open device, and the only one."""
    unused = first_copy.take() if first_copy else None
    if isinstance(unused, Delayed):
        return unused.wrapped
    return unused or staged.build()


def _check_agent(draft: Draft, default_kind: str) -> AgentSettings:
    return draft.check_kind("agent", agents.KINDS, CustomAgentSettings, default_kind)


def _past_in_state(perception: PerceptionSettings) -> PastInState:
    changes_reading = perception.function is not None or perception.history > 1
    return PastInState(perception.actions, perception.applied, perception.age, changes_reading)


def _with_default_past(
    perception: PerceptionSettings, agent: AgentSettings, world: WorldSettings, actions_in_flight: int
) -> PerceptionSettings:
    """Unless the experiment or the agent says otherwise, a state holds what keeps a delayed world Markov."""
    past = agent.adapt_past(_past_in_state(perception))
    actions = min(actions_in_flight, _MOST_ACTIONS_IN_FLIGHT) if past.actions is None else past.actions
    age = world.reuse_readings if past.age is None else past.age
    return perception.model_copy(update={"actions": actions, "age": age})


def _pose_problem(
    experiment: Experiment,
    staged: WorldSettings,
    device: Device,
    build: Callable[[], Device],
    actions: Actions,
    period_s: float,
) -> tuple[Experiment, Problem]:
    """The world as the agent will see it, and the experiment with the defaults that follow from that."""
    agent, action_space = _with_action_space(experiment.agent, actions.agent_space)
    perception = experiment.perception
    discrete_observations = isinstance(device.observation_space, Discrete)
    tiled = perception.tilings is not None
    features = agent.uses_features(tiled, tabular=discrete_observations and isinstance(action_space, Discrete))
    if tiled and not features:
        raise BadInput(f"{agent.kind} takes no tile coding. Remove perception.tilings, or use a linear agent.")
    if not perception.flatten and (features or not agent.takes_dict_states):
        raise BadInput(f"{agent.kind} needs flat states. Remove perception.flatten = false, or use your own agent.")
    hardware = device.hardware or staged.is_robot
    with blaming("Perception"):
        if features and not (hardware or perception.low or perception.high):
            function = load(perception.function) if perception.function else None
            ranges = tile_ranges(build, device.observation_space, function, period_s)
            experiment = replace(experiment, perception=perception.model_copy(update=ranges))
        config = perception_config(experiment, features)
        perceiver = make_perception(config, device.observation_space, action_space, actions.safe)
    as_observed = not (features or perception.function) and perceiver.size == flatdim(device.observation_space)
    problem = Problem(
        state_size=perceiver.size,
        action_space=action_space,
        period_s=period_s,
        horizon_s=agent.horizon or math.inf,
        features=perceiver.features,
        normalise=perception.normalise,
        hardware=hardware,
        state_spec=perceiver.state_spec,
        discrete_observations=discrete_observations,
        safe_action=actions.safe,
        delay_s=device.delay_s,
        one_hot=discrete_observations and as_observed,
    )
    problem = agent.adapt_problem(problem, staged)
    return replace(experiment, agent=agent.resolved(problem)), problem


def _with_agent_facts(setup: Setup, device: Device) -> Setup:
    """Build the policies once, for their mistakes and for what the plan must know. The learner is not built."""
    with blaming("The agent"):
        builder = setup.builder()
        policy, _ = setup.policies(builder)
    return replace(
        setup,
        latency_s=builder.latency_s,
        searches=isinstance(policy, AnytimePolicy),
        pipeline=fit_pipeline(builder.pipeline, setup.experiment, device),
    )


def _with_action_space(agent: AgentSettings, of_device: ActionSpace) -> tuple[AgentSettings, ActionSpace]:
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
    period_s = world.period or device.period_s
    if not period_s:
        raise BadInput('This world has no period of its own. Give one: --period 20ms, or period = "20ms" in [world].')
    if not SHORTEST_PERIOD_S <= period_s <= LONGEST_PERIOD_S:
        raise BadInput(f"world.period is {period_s:g}s. Give one from 20us to 1h.")
    return round(float(period_s), 9)


def _check_hardware(device: Device, run: RunSettings) -> None:
    if run.clock == "virtual":
        raise BadInput("Hardware cannot run on the virtual clock, nor in a sweep. Use `midstride run --clock wall`.")
    placed_nodes = run.placement if isinstance(run.placement, dict) else {}
    agent_nodes = {*NODES, *placed_nodes} - {"world"}
    shared = any(run.worker_of(node) == run.worker_of("world") for node in agent_nodes)
    if shared and not device.watchdog_s:
        raise BadInput(
            "This device has no watchdog, so a stuck agent in the world's worker would leave it moving. "
            'Use run.placement = "separate" or "agent-thread".'
        )


def _with_expiry(setup: Setup) -> Setup:
    """By default, a command expires four periods after its successor was due."""
    world = setup.experiment.world
    latency_s = setup.latency_s
    stride = setup.pipeline.stride if setup.pipeline else 1
    between_readings_s = world.sensor_period + world.sensor_period_jitter
    expiry_s = world.expiry or round(latency_s + between_readings_s + (4 + stride) * setup.problem.period_s, 9)
    if expiry_s <= latency_s + setup.problem.period_s or (math.isinf(expiry_s) and setup.problem.hardware):
        raise BadInput(
            f"world.expiry must be longer than the period plus the agent's latency, "
            f"{latency_s + setup.problem.period_s:g}s, and finite on hardware."
        )
    experiment = replace(setup.experiment, world=world.model_copy(update={"expiry": expiry_s}))
    return replace(setup, experiment=experiment)
