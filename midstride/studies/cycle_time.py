"""AC-S on the simulated Critterbot at cycle times of 10 ms and 250 ms (Degris, Pilarski and Sutton 2012)."""

from matplotlib.axes import Axes

from midstride.reports.intervals import Estimate
from midstride.runtime.arrays import Array
from midstride.studies.critterbot import MEASURES, measures
from midstride.studies.lab import Lab, curve

FAST = "10 ms"
SLOW = "250 ms"
VARIANTS: dict[str, dict[str, str]] = {
    FAST: {},
    SLOW: {"world.period": "250ms", "agent.horizon": "25s", "agent.trace": "700ms"},  # the paper's γ and λ per step
    "250 ms, γ and λ by the clock": {"world.period": "250ms"},
}


def conduct(lab: Lab) -> None:
    episodes = lab.pick(200, 800, 800)
    last = episodes // 8
    trials = lab.sweep("virtual", "critterbot", VARIANTS, lab.pick(3, 6, 6), episodes=episodes)
    found = {name: measures(runs, 0.01 if name == FAST else 0.25) for name, runs in trials.items()}
    panels = dict(zip(MEASURES, lab.panels(*((measure, "episode") for measure in MEASURES)), strict=True))
    ends = {}
    for measure, axes in panels.items():
        ends[measure] = _compare(lab, axes, measure, {name: found[name][measure] for name in VARIANTS}, last)
    if lab.wall and not lab.quick:
        _confirm_on_wall_clock(lab, panels["return"], ends["return"], episodes, last)


def _compare(lab: Lab, axes: Axes, measure: str, values: dict[str, Array], last: int) -> dict[str, Estimate]:
    """Each variant's mean over the `last` episodes. Its `values` have the shape (runs, episodes)."""
    ends = {}
    for name, runs in values.items():
        published = "the better" if name == FAST else ""
        ends[name] = lab.row(f"{name}: {measure}, last {last} episodes", runs[:, -last:].mean(1), published)
        curve(axes, name, runs)
    if measure == "return":
        better = ends[FAST].above(ends[SLOW])
        axes.set_ylim(2.5 * ends[SLOW].mean, 0)
    else:  # the others are costs
        better = ends[SLOW].above(ends[FAST])
        axes.set_ylim(0, 2.5 * ends[SLOW].mean)
    lab.finding(f"10 ms beats 250 ms on {measure.split()[0].rstrip(',')}", better)
    return ends


def _confirm_on_wall_clock(lab: Lab, axes: Axes, virtual: dict[str, Estimate], episodes: int, last: int) -> None:
    fast, slow = virtual[FAST], virtual[SLOW]
    (trial,) = lab.sweep("wall", "critterbot", {FAST: {}}, 1, episodes=episodes, clock="wall")[FAST]
    curve(axes, "10 ms, wall clock", [trial.returns])
    real = lab.row("10 ms, wall clock: return", sum(trial.returns[-last:]) / last, f"{fast.mean:.1f}, as virtual")
    lab.row("10 ms, wall clock: share of decisions on time", trial.summary["on_time"] or 0)
    agrees = abs(real.mean / fast.mean - 1) < 0.1 and real.mean > slow.high
    lab.finding("A run on the wall clock comes within 10% of the virtual ones, and beats 250 ms", agrees)
