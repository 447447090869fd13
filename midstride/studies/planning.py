"""How long to think before each step, when the total time is fixed (Moerland et al.).

An agent that answers and learns within each period meets the same states as in a world that waits for it. So a waiting
world is an ordinary run, whose time is reckoned afterwards from its counts of steps, simulations and updates.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes

from midstride.commands.sweep.results import Trial
from midstride.config.agents.planning import THINKING_SHARE, MctsSettings
from midstride.devices.sim.racecar import STEP_S
from midstride.reports.intervals import Estimate
from midstride.runtime.arrays import Array
from midstride.runtime.durations import format_seconds
from midstride.runtime.errors import RunFailed
from midstride.runtime.recording.overview import Overview
from midstride.studies.lab import Lab, curve


class Costs(NamedTuple):
    """The time that is charged for each part of the work."""

    step_s: float
    """The world's step, and all that a decision takes apart from its simulations."""
    simulation_s: float
    update_s: float


FIXED = (1, 4, 16, 64, 256, 1024)
BUDGETS: tuple[int | str, ...] = (*FIXED, "adaptive")
SCORED = 0.15
"""The last share of the time."""
OURS = Costs(step_s=25e-6, simulation_s=0.55e-6, update_s=16e-6)
"""The algorithm's own on an AMD Zen 5, with fresh trees, and without the messages between nodes."""
PAPER_SIMULATION_S = 1 / 15
PAPER_SIMULATIONS = 240_000
PAPERS = Costs(step_s=PAPER_SIMULATION_S, simulation_s=PAPER_SIMULATION_S, update_s=PAPER_SIMULATION_S)
RACECAR = {"kind": "racecar"}
PAPER = "RaceCar, paper's costs"
PUBLISHED: dict[tuple[str, int | str], str] = {(PAPER, 16): "-49.3 (best: -43.9 at 32)", (PAPER, 64): "-56.3"}
_POINTS = 20
_SPARE_STEPS = 200  # the warm-up costs less, and searches can stop early
_UNSPENT = 0.02
"""The share of its time that a run may still leave unused."""

Curves = Mapping[int | str, Sequence[tuple[Array, list[float]]]]
"""By budget, for each seed: when each episode ended, and its return."""


def conduct(lab: Lab) -> None:
    scale = lab.pick(0.02, 1, 1)
    seeds = lab.pick(2, 10, 50)
    paper_s = scale * PAPER_SIMULATIONS * PAPER_SIMULATION_S
    waiting = {  # the world, its longest episode, the total time and the costs
        "CartPole": ({"id": "CartPole-v1"}, 500, scale * 1.0, OURS),
        "MountainCar": ({"id": "MountainCar-v0"}, 200, scale * 2.0, OURS),
        "RaceCar": (RACECAR, 20, scale * 0.25, OURS),
        PAPER: (RACECAR, 20, paper_s, PAPERS),
    }
    moving = "RaceCar, moving world"
    parts = [*waiting, moving]
    panels = lab.panels(
        *((part, "seconds") for part in parts), *((part, "simulations a step") for part in parts), columns=5
    )
    for column, (part, (world, longest, total_s, costs)) in enumerate(waiting.items()):
        variants: dict[str, dict[str, object]] = {
            str(budget): {"agent.budget": budget, "run.steps": _most_steps(budget, total_s, costs) + longest}
            for budget in BUDGETS
        }
        tables = {"world": world, "agent": {"kind": "mcts"}, "run": {"recording": "off", "checkpoint_every": "1h"}}
        trials = lab.sweep(f"waiting-{column + 1}", tables, variants, seeds)
        curves = {budget: [_charged(trial, total_s, costs) for trial in trials[str(budget)]] for budget in BUDGETS}
        _compare(lab, part, curves, total_s, trials["adaptive"], panels[column :: len(parts)])

    variants = {str(budget): {"agent.budget": budget, "agent.deadline": _deadline(budget)} for budget in BUDGETS}
    tables = {"world": RACECAR, "agent": {"kind": "mcts"}, "virtual": {"simulate": format_seconds(PAPER_SIMULATION_S)}}
    world_s = paper_s * lab.pick(1, 0.25, 1)
    trials = lab.sweep("moving", tables, variants, lab.pick(2, 5, 20), duration=world_s)
    curves = {
        budget: [
            (np.array([row.world_seconds for row in trial.episodes]), trial.returns) for trial in trials[str(budget)]
        ]
        for budget in BUDGETS
    }
    _compare(lab, moving, curves, world_s, trials["adaptive"], panels[len(waiting) :: len(parts)])
    lab.figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=7, frameon=False)


def _deadline(budget: int | str) -> str | None:
    """As many periods as a fixed budget needs. The adaptive one keeps its default, and so answers within one."""
    slot_s = THINKING_SHARE * STEP_S
    if isinstance(budget, str):
        return None
    return format_seconds(slot_s * math.ceil(budget / (slot_s // PAPER_SIMULATION_S)))


def _most_steps(budget: int | str, total_s: float, costs: Costs) -> int:
    least = MctsSettings.model_validate({}).least if isinstance(budget, str) else budget
    return math.ceil(total_s / (costs.step_s + least * costs.simulation_s + costs.update_s)) + _SPARE_STEPS


def _charged(trial: Trial, total_s: float, costs: Costs) -> tuple[Array, list[float]]:
    ends_s = charged_ends_s(trial, costs)
    if ends_s[-1] < (1 - _UNSPENT) * total_s:
        raise RunFailed(f"{trial.folder} is too short: it used {ends_s[-1]:.3g} s of {total_s:.3g} s.")
    return ends_s, trial.returns


def charged_ends_s(trial: Trial, costs: Costs) -> Array:
    """The time charged when each episode ended. The overview counts simulations by stretches of 100 steps or more."""
    series = Overview.read(trial.folder).series
    summary = trial.summary
    steps = np.cumsum([row.steps for row in trial.episodes])
    searches, made = (np.cumsum([0, *series[f"count.{name}"][0]]) for name in ("searches", "simulations"))
    simulations = np.interp(steps, searches, made)
    updates = np.maximum(steps - (summary["steps"] - summary["updates"]), 0)
    return np.asarray(steps * costs.step_s + simulations * costs.simulation_s + updates * costs.update_s)


def mean_return(ends_s: Array, returns: Sequence[float], start_s: float, stop_s: float) -> float:
    """The mean return of the episodes under way at any time between the two."""
    first, last = np.minimum(np.searchsorted(ends_s, (start_s, stop_s)), len(returns) - 1)
    return float(np.mean(returns[first : last + 1]))


def _compare(lab: Lab, part: str, curves: Curves, total_s: float, adapting: list[Trial], panels: list[Axes]) -> None:
    """`adapting` are the adaptive budget's runs."""
    learning, scoring = panels
    times_s = np.linspace(0, total_s, _POINTS + 1)
    scores = {}
    for budget, runs in curves.items():
        finals = [mean_return(*run, (1 - SCORED) * total_s, total_s) for run in runs]
        scores[budget] = lab.row(f"{part}, budget {budget}: score", finals, PUBLISHED.get((part, budget), ""))
        means = [[mean_return(*run, *times_s[at : at + 2]) for at in range(_POINTS)] for run in runs]
        curve(learning, f"budget {budget}", means, times_s[1:])
    spent = [trial.summary["counts"]["simulations"] / trial.summary["counts"]["searches"] for trial in adapting]
    adaptive = scores["adaptive"]
    used = lab.row(f"{part}, budget adaptive: simulations a step", spent)
    _plot(scoring, "fixed", FIXED, [scores[budget] for budget in FIXED])
    _plot(scoring, "adaptive", [used.mean], [adaptive])
    learning.legend().remove()  # the figure has one for all
    learning.locator_params("x", nbins=4)
    learning.set_ylabel("return")
    scoring.set_ylabel(f"return in the last {SCORED:.0%}")

    best = max(FIXED, key=lambda budget: scores[budget].mean)
    level = ", ".join(str(budget) for budget in FIXED if not scores[best].above(scores[budget]))
    lab.finding(
        f"{part}: the best budget, {best}, is clearly above both extremes (intervals overlap for {level})",
        scores[best].above(scores[FIXED[0]]) and scores[best].above(scores[FIXED[-1]]),
    )
    lab.finding(f"{part}: adaptive is within the best budget's interval, or above", adaptive.mean >= scores[best].low)


def _plot(axes: Axes, label: str, budgets: Sequence[float], scores: list[Estimate]) -> None:
    half_widths = [score.high - score.mean for score in scores]
    axes.errorbar(budgets, [score.mean for score in scores], half_widths, fmt="o-", label=label)
    axes.set_xscale("log")
    axes.set_xticks(FIXED, map(str, FIXED))
    axes.minorticks_off()
    axes.legend(fontsize=8, frameon=False)
