"""Layers that take one tick each: pipelining and temporal skip connections (Anokhin et al., ICLR 2025)."""

import numpy as np

from midstride.commands.sweep.results import Trial
from midstride.runtime.arrays import Array
from midstride.runtime.json_types import Tables
from midstride.studies.lab import Lab, curve

PIPELINES = ("sequential", "parallel", "skip")
PUBLISHED = {
    "HalfCheetah-v4": (0.246, 0.574, 0.685),
    "Walker2d-v4": (0.651, 0.888, 0.807),
    "Ant-v4": (0.516, 0.974, 0.828),
    "Hopper-v4": (0.456, 0.998, 1.309),
}
"""Each pipeline's return, as a share of an instant agent's."""
FRAME = {"HalfCheetah-v4": "50ms", "Walker2d-v4": "8ms", "Ant-v4": "50ms", "Hopper-v4": "8ms", "Pendulum-v1": "50ms"}
LAYERS = 3
BINS = 10
LAST_BINS = 2
SMALL = {"hidden": [64, 64], "batch": 64, "step_size": 1e-3, "target_rate": 0.01, "warmup": 3000}
PAPER = {"hidden": [256, 256], "batch": 256, "step_size": 3e-4, "target_rate": 0.005, "warmup": 10_000}


def conduct(lab: Lab) -> None:
    tasks = lab.pick(["Pendulum-v1"], [*PUBLISHED], [*PUBLISHED])
    frames = lab.pick(6000, 100_000, 1_000_000)
    agent = lab.pick(SMALL | {"warmup": 300}, SMALL, PAPER)
    variants = {f"{task} {name}": _setting(task, name, agent) for task in tasks for name in ("instant", *PIPELINES)}
    trials = lab.sweep("runs", {"world": {"id": tasks[0]}}, variants, lab.pick(2, 3, 5), steps=frames)
    curves = {name: np.array([learning_curve(trial, frames) for trial in runs]) for name, runs in trials.items()}

    ratios: dict[str, dict[str, Array]] = {name: {} for name in PIPELINES}
    panels = lab.panels(*((f"{task}: return", "frames") for task in tasks), columns=2)
    for task, axes in zip(tasks, panels, strict=True):
        finals = {}
        for name in ("instant", *PIPELINES):
            runs = curves[f"{task} {name}"]
            curve(axes, name, runs, np.arange(1, BINS + 1) * frames / BINS)
            finals[name] = runs[:, -LAST_BINS:].mean(1)
            lab.row(f"{task}, {name}: return", finals[name])
        # Pendulum's returns are all below 0, so there the ratio is of the gains since the start.
        start = curves[f"{task} instant"][:, 0].mean() if lab.quick else 0.0
        for name, published in zip(PIPELINES, PUBLISHED.get(task, ("", "", "")), strict=True):
            ratios[name][task] = ratio_samples(finals[name] - start, finals["instant"] - start)
            lab.row(f"{task}, {name} ÷ instant", ratios[name][task], str(published))
    _judge(lab, tasks, ratios)


def _judge(lab: Lab, tasks: list[str], ratios: dict[str, dict[str, Array]]) -> None:
    """`ratios` are by pipeline and task, with a sample for each seed."""
    overall = {name: np.mean(list(by_task.values()), axis=0) for name, by_task in ratios.items()}
    for name, published in zip(PIPELINES, np.mean(list(PUBLISHED.values()), axis=0), strict=True):
        lab.row(f"all tasks, {name} ÷ instant", overall[name], "" if lab.quick else f"{published:.3f}")
    gain = lab.row("all tasks, parallel less sequential", overall["parallel"] - overall["sequential"], "above 0")
    lab.finding("Over all tasks, parallel is above sequential, with the 95% interval above 0", gain.low > 0)
    for task in tasks:
        above = ratios["parallel"][task].mean() > ratios["sequential"][task].mean()
        lab.finding(f"On {task}, parallel's mean is above sequential's", above)
    best = max(PIPELINES, key=lambda name: ratios[name][tasks[0]].mean())
    lab.finding(f"On {tasks[0]}, skip has the best mean of the three", best == "skip")


def _setting(task: str, name: str, agent: Tables) -> Tables:
    """Every variant makes one update a tick, though `sequential` decides only on one tick in three."""
    ticks = LAYERS if name == "sequential" else 1
    keys: Tables = agent | {"pipeline": name, "layer_time": FRAME[task], "updates_per_step": ticks}
    keys["warmup"] //= ticks
    keys["entropy"] = -1.0  # the usual SAC's, for any number of joints
    return {"world.id": task, "run.checkpoint_every": "1h"} | {f"agent.{key}": value for key, value in keys.items()}


def learning_curve(trial: Trial, frames: int) -> Array:
    """The mean return of the training episodes that ended in each tenth of the frames."""
    bins = np.minimum((np.cumsum([row.steps for row in trial.episodes]) - 1) * BINS // frames, BINS - 1)
    return np.bincount(bins, trial.returns, BINS) / np.bincount(bins, minlength=BINS)


def ratio_samples(above: Array, below: Array) -> Array:
    """One for each seed. Their mean is the ratio of the means; their spread holds both errors (the delta method)."""
    ratio = above.mean() / below.mean()
    return np.asarray(ratio + (above - ratio * below) / below.mean())
