"""The parts of a report on learning, faults, the agent and the device. Each yields pieces of HTML, maybe empty."""

from collections.abc import Iterator, Sequence

import numpy as np

from midstride.reports.charts import Curve, paragraph, plot, table
from midstride.reports.evidence import Evidence, reward_rates, split_wild
from midstride.reports.formats import duration, number, percent, short_percent
from midstride.runtime.arrays import Array

_POINTS = 200
_MOST_EVENTS = 60
_LONGEST_TEXT = 400
_MOST_LINES = 8
_FAULTS = {
    "safe_stops": "Falls to the safe action",
    "halts": "Halts of the device",
    "ticks_without_reading": "Ticks with no new reading",
    "readings_not_finite": "Readings that were not finite",
    "wild_readings": "Wild readings",
    "wild_rewards": "Wild rewards",
    "states_not_finite": "States that were not finite",
    "weights_not_finite": "Weights that were not finite",
    "model_failures": "Failures of the model",
    "transitions_cut": "Transitions cut at a gap",
    "transitions_lost": "Transitions lost",
    "frames_refused": "Frames refused",
    "messages_dropped": "Messages dropped",
    "saves_failed": "Saves that failed",
    "records_lost": "Pieces of the recording lost",
}


def facts(run: Evidence) -> dict[str, str]:
    """The table below the verdicts: texts by label."""
    summary = run.summary
    period_s = run.seconds("world", "period")
    placement = run.setting("run", "placement")
    if isinstance(placement, dict):
        placement = ", ".join(f"{node} on {worker}" for node, worker in placement.items())
    known = {
        "World": run.setting("world", "id") or str(run.setting("world", "kind") or "").rpartition("/")[2],
        "Agent": str(run.setting("agent", "kind") or "").rpartition("/")[2],
        "Period": duration(period_s) if period_s else None,
        "Clock": run.setting("run", "clock"),
        "Placement": placement,
        "Seed": str(run.setting("run", "seed")) if run.tables else None,
    }
    if summary:
        status = summary.get("status")
        known |= {
            "Status": "unfinished: killed, or still going" if status in ("starting", "running") else status,
            "Length": f"{duration(summary['world_seconds'])} of world time, in {duration(summary['wall_seconds'])}",
            "Work": f"{summary['steps']:,} steps, {summary['episodes']:,} episodes, {summary['updates']:,} updates",
        }
        if best := summary.get("best"):
            known["Best checkpoint"] = (
                f"from {duration(best['world_seconds'])}: {best['measure']} {number(best['score'])}"
            )
    return {name: str(value) for name, value in known.items() if value}


def _curve(name: str, episodes: Array, colour: int, dashed: bool = False) -> Curve:
    """Beyond a few hundred episodes, the means of neighbours, in a band from their 10% to their 90%."""
    episodes, _ = split_wild(episodes)
    if len(episodes) <= _POINTS:
        return Curve(name, episodes[:, 0], episodes[:, 1], colour, "dashed" if dashed else "line")
    groups = np.array_split(episodes, min(_POINTS, len(episodes) // 4))
    times, means = np.array([group.mean(axis=0) for group in groups]).T
    band = None if dashed else tuple(np.array([np.quantile(group[:, 1], [0.1, 0.9]) for group in groups]).T)
    return Curve(name, times, means, colour, "dashed" if dashed else "line", band)


def learning(runs: Sequence[Evidence]) -> Iterator[str]:
    marks = []
    if len(runs) == 1:
        (run,) = runs
        marks = [(seconds, text[:_LONGEST_TEXT]) for seconds, text in run.events[:_MOST_EVENTS] if seconds]
        lines = [_curve("exploring", run.episodes, 0), _curve("greedy", run.evaluations, 1, dashed=True)]
    else:
        lines = [_curve(run.name, run.episodes, index) for index, run in enumerate(runs)]
        lines += [_curve(f"{run.name}, greedy", run.evaluations, index, dashed=True) for index, run in enumerate(runs)]
    title = "Return by episode"
    if any(line.band for line in lines):
        title += " (mean, and 10% to 90%)"
    yield plot(title, lines, zero=False, marks=marks)

    lines = []
    for index, run in enumerate(runs):
        rates, _ = split_wild(reward_rates(run, points=64))
        lines.append(Curve(run.name, rates[:, 0], rates[:, 1], index))
    yield plot("Reward per second", lines, zero=False, marks=marks)

    for run in runs:
        yield from _wild_values(run, whose="" if len(runs) == 1 else f" of {run.name}")


def _wild_values(run: Evidence, whose: str) -> Iterator[str]:
    measures = {
        "returns": run.episodes,
        "greedy returns": run.evaluations,
        "rewards per second": reward_rates(run, points=64),
    }
    for what, rows in measures.items():
        _, wild = split_wild(rows)
        if len(wild):
            values = ", ".join(map(number, wild[:_MOST_LINES])) + ("…" if len(wild) > _MOST_LINES else "")
            yield paragraph(f"Left out of the charts and the verdict, as far from all other {what}{whose}: {values}.")


def weights(runs: Sequence[Evidence]) -> Iterator[str]:
    ages = [Curve(run.name, *run.series("weights_age_s"), index) for index, run in enumerate(runs)]
    yield plot("Age of the actor's weights", ages, y_label=duration)
    yield plot(
        "Updates per second",
        [Curve(run.name, *run.ratio("updates", points=64), index) for index, run in enumerate(runs)],
    )


def faults(run: Evidence) -> Iterator[str]:
    counts = {f"Restarts of the {name}": worker["restarts"] for name, worker in run.summary.get("workers", {}).items()}
    counts |= {label: run.count(name) for name, label in _FAULTS.items()}
    rows = [[label, f"{count:,.0f}"] for label, count in counts.items() if count]
    events = [[duration(seconds), text[:_LONGEST_TEXT]] for seconds, text in run.events]
    extra = len(events) - _MOST_EVENTS
    if extra > 0:
        events[_MOST_EVENTS // 2 : -_MOST_EVENTS // 2] = [["…", f"{extra:,} more, in events.jsonl"]]
    if rows:
        yield table(["What", "count"], rows)
    elif run.summary:
        yield paragraph("No faults and no restarts.", "plain")
    yield table(["When", "Event"], events, "events")


def agent(run: Evidence) -> Iterator[str]:
    yield plot("Exploration: σ, as a share of its first value", [Curve("", *run.series("learner.sigma"))])
    holds = run.overview.holds
    if max(holds, default=1) > 1:
        lengths, counts = np.array(sorted(holds.items())[:_POINTS]).T
        line = Curve("", lengths, counts / holds.total(), style="bars")
        yield plot("Share of decisions by hold length", [line], "periods held", number, short_percent)
    if run.count("simulations"):
        yield plot("Planning budget: simulations for each search", [Curve("", *run.ratio("simulations", "searches"))])
        if alone := run.count("policy_alone"):
            yield paragraph(f"{percent(alone / (alone + run.count('searches')))} of decisions were the policy's alone.")
    for name in run.overview.series:
        if name.startswith("learner.") and name != "learner.sigma" and not name.startswith("learner.wild_"):
            yield plot(name.removeprefix("learner."), [Curve("", *run.series(name))], zero=False)


def motors(run: Evidence) -> Iterator[str]:
    for quantity, title in (("current", "Highest current, in A"), ("temperature", "Highest temperature, in °C")):
        prefix = f"peak.{quantity}."
        names = [name for name in run.overview.series if name.startswith(prefix)]
        lines = [Curve(name.removeprefix(prefix), *run.series(name, "max"), index) for index, name in enumerate(names)]
        for first in range(0, len(lines), _MOST_LINES):
            yield plot(title, lines[first : first + _MOST_LINES], zero=quantity == "current")


def device(run: Evidence) -> Iterator[str]:
    totals = {name: total for name, total in run.summary.get("device", {}).items() if isinstance(total, int | float)}
    yield table(["Count", "total"], [[name, number(total)] for name, total in list(totals.items())[:_POINTS]])
    largest = sorted((name for name in totals if totals[name]), key=lambda name: -totals[name])[:_MOST_LINES]
    lines = [Curve(name, *run.series(f"device.{name}", "max"), index) for index, name in enumerate(largest)]
    yield plot("Running totals" if len(lines) > 1 else "".join(largest), lines)
