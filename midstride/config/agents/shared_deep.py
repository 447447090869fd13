"""Key types, checks and parts that the agents with networks share. Defaults stand in each agent's own file."""

import math
import os
from itertools import pairwise
from typing import TYPE_CHECKING, Annotated, Literal, Protocol, TypeVar

import numpy as np
from gymnasium.spaces import Discrete
from pydantic import BeforeValidator, Field

from midstride.actors.pipeline.layout import Pipeline
from midstride.actors.policy import Policy, Problem
from midstride.config.settings import Word
from midstride.learners.learner import Learner
from midstride.runtime.arrays import Array, Weights
from midstride.runtime.durations import SECOND, nanos
from midstride.runtime.errors import BadInput

if TYPE_CHECKING:
    from midstride.actors.pipeline.layers import Drawing
    from midstride.learners.deep.memory import ReplayMemory
    from midstride.learners.deep.off_policy import UpdateRule

HARDWARE_NOISE_S = 0.2
HARDWARE_NOISE_PERIODS = 4
"""On hardware, `noise_time` defaults to the longer of these two."""
MOST_PARAMETERS = 4_000_000
MOST_ACTIVATIONS = 50_000_000

Widths = Annotated[
    tuple[Annotated[int, Field(ge=1, le=4096)], ...],
    BeforeValidator(lambda widths: (widths,) if isinstance(widths, int) else widths),
    Field(max_length=16),
]
Steps = Annotated[int, Field(ge=1, le=1000)]
BatchSize = Annotated[int, Field(ge=1, le=16_384)]
UpdatesPerStep = Annotated[float, Field(ge=0, le=1000)]
Warmup = Annotated[int, Field(ge=0, le=10**9)]
ReplaySize = Annotated[int, Field(ge=1)]
TargetRate = Annotated[float, Field(gt=0, le=1)]
Temperature = Annotated[float, Field(ge=1e-8, le=1e4)]
Entropy = Annotated[float, Field(ge=-4, lt=math.log(2))]
Curiosity = Annotated[float, Field(ge=0, le=100)]
DecaySteps = Annotated[int, Field(ge=0)]
PipelineVariant = Annotated[Literal["instant", "sequential", "parallel", "skip"], Word]

Memory = TypeVar("Memory", bound="ReplayMemory")


class NetworkKeys(Protocol):
    """The keys of every agent that trains a network from a replay buffer."""

    kind: str
    hidden: tuple[int, ...]
    batch: int
    updates_per_step: float
    warmup: int
    replay_size: int | None


def check_network(keys: NetworkKeys, problem: Problem, action_size: int, outputs: int, skip: int = 0) -> None:
    """Refuse states and sizes that cannot work.

    Args:
        action_size: the floats in a stored action.
        outputs: of the widest head.
        skip: the extra inputs of each layer after the first.
    """
    if problem.features is not None:
        raise BadInput(f"{keys.kind} needs a vector state, not tiles or a table. Remove them from [perception].")
    widths = [problem.state_size + action_size, *keys.hidden, outputs]
    parameters = sum(before * after for before, after in pairwise(widths)) + skip * sum(widths[2:])
    if parameters > MOST_PARAMETERS:
        raise BadInput(
            f"A network of widths {widths} has {parameters:,} weights, and the limit is {MOST_PARAMETERS:,}. "
            "Lower agent.hidden, or reduce the observation in [perception]."
        )
    if keys.batch * sum(widths) > MOST_ACTIVATIONS:
        raise BadInput(f"For these widths, agent.batch can be at most {MOST_ACTIVATIONS // sum(widths):,}.")


def noise_periods(noise_time_s: float | None, problem: Problem) -> float:
    """For how many periods exploration keeps its direction."""
    if noise_time_s is None:
        return max(HARDWARE_NOISE_S / problem.period_s, HARDWARE_NOISE_PERIODS) if problem.hardware else 0.0
    if math.isinf(noise_time_s):
        raise BadInput('agent.noise_time must be finite. Try "200ms".')
    return noise_time_s / problem.period_s


def curiosity(given: float | None, problem: Problem) -> float:
    """The weight of a bonus for unusual states. On hardware those lie near the limits, so there is none by default."""
    if given is not None:
        return given
    return 0.0 if problem.hardware else 1.0


def new_memory(kind: type[Memory], keys: NetworkKeys, problem: Problem, action_size: int, extras: int = 0) -> Memory:
    """Allocate the replay buffer, unless it is too large for this host. A row has `extras` more floats."""
    host_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    fits = host_bytes // (4 * (2 * problem.state_size + action_size + extras + 4))
    if (keys.replay_size or 0) > fits:
        raise BadInput(f"agent.replay_size is more than this machine's memory, which holds {fits:,} steps.")
    optimistic = isinstance(problem.action_space, Discrete)  # SAC's entropy term keeps it exploring
    return kind(problem, action_size, keys.replay_size, extras, optimistic)


def replay_learner(rule: "UpdateRule", keys: NetworkKeys, problem: Problem) -> Learner:
    from midstride.learners.deep.off_policy import ReplayLearner

    return ReplayLearner(rule, keys.updates_per_step, 0 if problem.dry_run else keys.warmup)


def blank_weights(problem: Problem, **layouts: Array) -> Weights:
    """Zeros for the normaliser, and for the parameters of each named network."""
    weights = {name: np.zeros(layout["stop"][-1], np.float32) for name, layout in layouts.items()}
    return weights | {"normaliser": np.zeros((3, problem.state_size), np.float32)}


def skip_inputs(variant: str, problem: Problem) -> int:
    """The extra inputs of each layer after the first."""
    return problem.state_size if variant == "skip" else 0


def plan_pipeline(
    variant: PipelineVariant, layer_time_s: float, problem: Problem, layout: Array, network: str
) -> Pipeline | None:
    """None if the layers run together. `network` is the name of the policy's parameters among the weights."""
    if variant == "instant":
        return None
    return Pipeline(variant, layout, network, nanos(problem.period_s), nanos(layer_time_s))


def latency_of(pipeline: Pipeline | None) -> float:
    return pipeline.latency_ns / SECOND if pipeline else 0.0


def policy_for(pipeline: Pipeline | None, policy: "Drawing") -> Policy:
    """The policy as it is, or as the last step of the pipeline."""
    from midstride.actors.pipeline.layers import PipelinePolicy

    return PipelinePolicy(pipeline, policy) if pipeline else policy


def memory_for(
    pipeline: Pipeline | None, keys: NetworkKeys, problem: Problem, action_size: int, extras: int
) -> "ReplayMemory":
    """For a pipeline, a row's extras are the states behind its choice, and those behind the next."""
    from midstride.learners.deep.memory import ReplayMemory
    from midstride.learners.deep.pipeline_replay import LaggedMemory

    if pipeline is None:
        return new_memory(ReplayMemory, keys, problem, action_size, extras)
    states_read = pipeline.depth if pipeline.variant == "skip" else 1
    return new_memory(LaggedMemory, keys, problem, action_size, 2 * states_read * problem.state_size)
