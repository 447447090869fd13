"""`doctor`'s answer to whether a network should be pipelined on this machine, and how."""

import math
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from midstride.actors.pipeline.layout import stage_name
from midstride.config.agents.pipelines import PipelineKeys
from midstride.running.prepare import Setup
from midstride.running.stage_groups import time_layers
from midstride.runtime.durations import SECOND
from midstride.runtime.errors import BadInput
from midstride.runtime.transport.latency_probe import link_ns

WORTHWHILE = 1.25
"""A pipeline must act this many times as often as one worker."""
NEARLY = 1.1
"""A thin layer joins a wide one rather than take a worker, if the two take no more than this times the slowest."""


class Advice(NamedTuple):
    variant: str
    placement: dict[str, str]
    text: str


def measure(setup: Setup) -> dict[str, Any] | None:
    """The figures, and the advice that follows from them. None for an agent that cannot be pipelined."""
    agent = setup.experiment.agent
    if not isinstance(agent, PipelineKeys):
        return None
    layers_s = {}
    for variant in ("skip", "parallel"):
        with suppress(BadInput):  # skip connections from a wide state can make a network too large
            built = agent.model_copy(update={"pipeline": variant}).build(setup.problem, np.random.default_rng(0))
            assert built.pipeline
            layers_s[variant] = time_layers(built.pipeline, repeats=20)
    link_s = link_ns(max(agent.hidden, default=1)) / SECOND
    advice = advise(layers_s, agent.layer_time, link_s, setup.problem.period_s, len(os.sched_getaffinity(0)))
    layers_us = [round(layer_s * 1e6, 1) for layer_s in layers_s.get(advice.variant, layers_s["parallel"])]
    return {"layers_us": layers_us, "link_us": round(link_s * 1e6, 1), **advice._asdict()}


def advise(
    layers_s: Mapping[str, Sequence[float]], stand_in_s: float, link_s: float, period_s: float, cores: int
) -> Advice:
    """`layers_s` is by variant. A stand-in for slower hardware needs no cores."""
    times = {variant: [max(layer_s, stand_in_s) for layer_s in layers] for variant, layers in layers_s.items()}
    plain = times["parallel"]
    groups = {variant: _groups(it, period_s, len(it) if stand_in_s else cores) for variant, it in times.items()}
    # A message costs its two ends about as much time as it takes, but a stand-in's time is all that it takes.
    every_s = {it: max(period_s, max(map(sum, groups[it])) + (0 if stand_in_s else link_s)) for it in times}
    variant = min(times, key=lambda it: every_s[it] * (1 if it == "skip" else WORTHWHILE))
    if max(plain) < link_s:
        reason = "your layers are faster than a message"
    elif sum(plain) <= period_s:
        reason = f"all layers together take {_ms(sum(plain))}, which is within one period"
    elif sum(plain) < WORTHWHILE * every_s[variant]:
        reason = f"one worker acts every {_ms(sum(plain))}, and a pipeline would need {_ms(every_s[variant])}"
    else:
        workers = [f"layers-{number}" for number, group in enumerate(groups[variant], 1) for _ in group]
        placement = {stage_name(number): worker for number, worker in enumerate(workers, 1)}
        table = ", ".join(f'{stage} = "{worker}"' for stage, worker in placement.items())
        apart = len(groups[variant]) == len(workers)
        where = "each stage on its own worker" if apart else f"run.placement = {{ {table} }}"
        gain = f"it can act every {_ms(every_s[variant])}, and one worker every {_ms(sum(plain))}"
        return Advice(variant, {} if apart else placement, f'use agent.pipeline = "{variant}" with {where}: {gain}')
    if not stand_in_s:
        return Advice("instant", {}, f"do not pipeline: {reason}. Leave out agent.pipeline")
    together = {stage_name(number + 1): "actor" for number in range(len(plain))}
    return Advice("sequential", together, f'do not pipeline: {reason}. Use "sequential", with all stages on the actor')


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
