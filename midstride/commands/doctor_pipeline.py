"""`doctor`'s answer to whether a network should be pipelined on this machine, and how."""

import math
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple, TypedDict

import numpy as np

from midstride.actors.pipeline.layout import stage_name
from midstride.running.prepare import Setup
from midstride.running.stage_groups import time_layers
from midstride.runtime.durations import SECOND
from midstride.runtime.errors import BadInput
from midstride.runtime.transport.latency_probe import link_ns

WORTHWHILE = 1.25
"""A pipeline must act this many times as often as one worker."""
NEARLY = 1.1
"""A thin layer joins a wide one rather than take a worker, if the two take no more than this times the slowest."""


class PipelineAdvice(NamedTuple):
    variant: str
    placement: dict[str, str]
    text: str


class PipelineFindings(TypedDict):
    """The measured times, and the fields of the `PipelineAdvice` that follows from them."""

    layers_us: list[float]
    link_us: float
    variant: str
    placement: dict[str, str]
    text: str


def measure(setup: Setup) -> PipelineFindings | None:
    """Time the agent's layers and a message on this machine. None for an agent that cannot be pipelined."""
    pipelines = {}
    for variant in ("skip", "parallel"):
        settings = setup.experiment.agent.pipelined_as(variant)
        if settings is None:
            return None
        with suppress(BadInput):  # skip connections from a wide state can make a network too large
            pipeline = settings.builder(setup.problem, np.random.default_rng(0)).pipeline
            assert pipeline
            pipelines[variant] = pipeline
    layers_s = {variant: time_layers(pipeline, repeats=20) for variant, pipeline in pipelines.items()}
    plain = pipelines["parallel"]
    link_s = link_ns(int(plain.layout["outputs"][:-1].max(initial=1))) / SECOND
    advice = advise(layers_s, plain.layer_ns / SECOND, link_s, setup.problem.period_s, len(os.sched_getaffinity(0)))
    return PipelineFindings(
        layers_us=[round(layer_s * 1e6, 1) for layer_s in layers_s.get(advice.variant, layers_s["parallel"])],
        link_us=round(link_s * 1e6, 1),
        variant=advice.variant,
        placement=advice.placement,
        text=advice.text,
    )


def advise(
    layers_s: Mapping[str, Sequence[float]], stand_in_s: float, link_s: float, period_s: float, cores: int
) -> PipelineAdvice:
    """Whether and how to pipeline.

    Args:
        layers_s: each layer's measured time, for "parallel" and perhaps for "skip".
        stand_in_s: `agent.layer_time`, or 0. It stands in for slower hardware, so it needs no cores.
        link_s: the time of one message.
    """
    times = {variant: [max(layer_s, stand_in_s) for layer_s in layers] for variant, layers in layers_s.items()}
    plain = times["parallel"]
    together_s = sum(plain)
    most_workers = len(plain) if stand_in_s else cores
    # A message costs its two ends about as much time as it takes, but a stand-in's time is all that it takes.
    overhead_s = 0 if stand_in_s else link_s
    groups = {variant: _groups(layers, period_s, most_workers) for variant, layers in times.items()}
    every_s = {variant: max(period_s, max(map(sum, groups[variant])) + overhead_s) for variant in times}
    # Skip connections react sooner, so they win unless they are much slower.
    variant = min(times, key=lambda variant: every_s[variant] * (1 if variant == "skip" else WORTHWHILE))
    if max(plain) < link_s:
        reason = "your layers are faster than a message"
    elif together_s <= period_s:
        reason = f"all layers together take {_ms(together_s)}, which is within one period"
    elif together_s < WORTHWHILE * every_s[variant]:
        reason = f"one worker acts every {_ms(together_s)}, and a pipeline would need {_ms(every_s[variant])}"
    else:
        gain = f"it can act every {_ms(every_s[variant])}, and one worker every {_ms(together_s)}"
        return _advise_pipeline(variant, groups[variant], gain)
    if not stand_in_s:
        return PipelineAdvice("instant", {}, f"do not pipeline: {reason}. Leave out agent.pipeline")
    on_actor = {stage_name(number + 1): "actor" for number in range(len(plain))}
    text = f'do not pipeline: {reason}. Use "sequential", with all stages on the actor'
    return PipelineAdvice("sequential", on_actor, text)


def _advise_pipeline(variant: str, groups: Sequence[Sequence[float]], gain: str) -> PipelineAdvice:
    workers = [f"layers-{number}" for number, group in enumerate(groups, 1) for _ in group]
    if len(workers) == len(groups):
        placement = {}
        where = "each stage on its own worker"
    else:
        placement = {stage_name(number): worker for number, worker in enumerate(workers, 1)}
        table = ", ".join(f'{stage} = "{worker}"' for stage, worker in placement.items())
        where = f"run.placement = {{ {table} }}"
    return PipelineAdvice(variant, placement, f'use agent.pipeline = "{variant}" with {where}: {gain}')


def _groups(layers_s: Sequence[float], period_s: float, most: int) -> list[list[float]]:
    """The fewest groups of neighbours, and at most `most`, that keep the best pace. One period is fast enough."""
    sums = (math.fsum(layers_s[first:stop]) for stop in range(len(layers_s) + 1) for first in range(stop))
    for limit_s in sorted({max(total, period_s, NEARLY * max(layers_s)) for total in sums}):
        groups: list[list[float]] = [[]]
        for layer_s in layers_s:
            if math.fsum([*groups[-1], layer_s]) > limit_s * (1 + 1e-9):
                groups.append([])
            groups[-1].append(layer_s)
        if len(groups) <= most:
            break
    return groups


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:.3g} ms"
