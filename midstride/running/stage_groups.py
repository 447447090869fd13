"""Fits a pipeline to the workers that its stages are placed on, and refuses what cannot work."""

import math
import statistics
import time
from dataclasses import replace
from itertools import groupby

from midstride.actors.pipeline.layout import Pipeline, stage_name
from midstride.config.experiment import NODES, Experiment
from midstride.devices.device import Device
from midstride.devices.sim.gym import GymDevice
from midstride.devices.wrappers import innermost
from midstride.runtime.durations import SECOND, format_seconds, nanos
from midstride.runtime.errors import BadInput


def stage_names(pipeline: Pipeline | None) -> list[str]:
    return [stage_name(number + 1) for number in range(pipeline.depth if pipeline else 0)]


def fit_pipeline(pipeline: Pipeline | None, experiment: Experiment, device: Device) -> Pipeline | None:
    """The pipeline, slowed to the pace that this placement allows. Raises BadInput."""
    run = experiment.run
    stages = stage_names(pipeline)
    placed = run.placement if isinstance(run.placement, dict) else {}
    for node in [*placed, *(fault.node for fault in experiment.faults if fault.node)]:
        if node not in (*NODES, *stages):
            have = f"has {len(stages)} stages, one for each layer" if pipeline else "is not pipelined"
            raise BadInput(
                f"There is no node {node}: this agent {have}. Remove it from run.placement and [[faults]], "
                f"or {'add layers to agent.hidden' if pipeline else 'set agent.pipeline'}."
            )
    if pipeline is None:
        return None
    if experiment.agent.learn_first:
        raise BadInput("agent.learn_first does not apply to a pipeline, whose stages wait for no learner. Remove it.")
    groups = [(worker, len(list(members))) for worker, members in groupby(stages, run.worker_of)]
    workers = [worker for worker, _ in groups]
    for worker in workers:
        if workers.count(worker) > 1:
            names = ", ".join(stage for stage in stages if run.worker_of(stage) == worker)
            raise BadInput(
                f"run.placement puts {names} on the worker {worker!r}, where one reading's layer would have to wait "
                "for another's. Group only neighbouring stages."
            )
    pipeline = replace(pipeline, largest_group=max(size for _, size in groups))
    _check_times(pipeline, experiment, device)
    return pipeline


def time_layers(pipeline: Pipeline, repeats: int = 3) -> tuple[float, ...]:
    """Each layer's processor time here, in seconds. Waiting for a core does not count."""
    from midstride.actors.pipeline.layers import Layer

    def least_s(layer: Layer) -> float:
        given = layer.made_up()
        times = []
        for _ in range(repeats):
            start = time.thread_time()
            layer(*given)
            times.append(time.thread_time() - start)
        return min(times)

    return tuple(least_s(Layer(pipeline, number + 1)) for number in range(pipeline.depth))


def check_speed(pipeline: Pipeline, experiment: Experiment, layers_s: tuple[float, ...]) -> None:
    """On the wall clock, the real computation must fit in the times that the experiment promises."""
    if experiment.run.clock != "wall":
        return
    slowest_ns = nanos(max(layers_s))
    expiry_ns = nanos(experiment.world.expiry or math.inf)
    if 0 < pipeline.layer_ns < slowest_ns:
        raise BadInput(
            f"agent.layer_time is {_format_ns(pipeline.layer_ns)}, but layer {layers_s.index(max(layers_s)) + 1} takes "
            f"{slowest_ns / 1e6:.2g}ms on this machine. It can only slow a layer down. Raise it, or remove it."
        )
    real = replace(pipeline, layer_ns=nanos(statistics.fmean(layers_s)))
    if not pipeline.layer_ns and real.needed_ns > expiry_ns:
        raise BadInput(
            f"These layers take {sum(layers_s) * 1e3:.2g}ms on this machine, so commands would expire after "
            f"{_format_ns(expiry_ns)}, before the next arrives. Raise world.expiry, or make agent.hidden smaller."
        )


def _check_times(pipeline: Pipeline, experiment: Experiment, device: Device) -> None:
    world = experiment.world
    episode_ns = min(nanos(world.time_limit or math.inf), _episode_steps(device) * pipeline.period_ns)
    fill_ns = pipeline.depth * pipeline.layer_ns
    if fill_ns >= episode_ns:
        raise BadInput(
            f"With agent.layer_time = {_format_ns(pipeline.layer_ns)}, a reading takes {_format_ns(fill_ns)} to pass "
            f"{pipeline.depth} layers, and an episode lasts {_format_ns(episode_ns)}. The agent would never act. "
            "Shorten agent.layer_time."
        )
    if world.expiry and nanos(world.expiry) <= pipeline.needed_ns:
        raise BadInput(
            f"world.expiry must be longer than {_format_ns(pipeline.needed_ns)}: this pipeline's commands take "
            f"{_format_ns(pipeline.latency_ns)}, and each must last until the next. Raise it, or leave it out."
        )


def _episode_steps(device: Device) -> float:
    """A Gymnasium environment's own limit, or infinity."""
    inner = innermost(device)
    return inner.episode_steps if isinstance(inner, GymDevice) else math.inf


def _format_ns(duration_ns: float) -> str:
    return format_seconds(duration_ns / SECOND)
