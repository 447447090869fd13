"""The parts of a report. Each gives pieces of HTML, of which the empty ones are left out."""

from collections.abc import Iterator, Sequence

import numpy as np

from midstride.reports.charts import Curve, Markup, duration, lanes, number, paragraph, plot, shares, swatch, table
from midstride.reports.evidence import Evidence, missed_causes, percent, reward_rates, split_wild
from midstride.runtime.arrays import Array
from midstride.runtime.durations import SECOND
from midstride.runtime.storage.metrics import Histogram

_POINTS, _MOST_EVENTS, _LONGEST_TEXT, _MOST_LINES = 200, 60, 400, 8
_GREY = 7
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
    summary, period_s = run.summary, run.seconds("world", "period")
    placement = run.setting("run", "placement")
    known = {
        "World": run.setting("world", "id") or str(run.setting("world", "kind") or "").rpartition("/")[2],
        "Agent": str(run.setting("agent", "kind") or "").rpartition("/")[2],
        "Period": period_s and duration(period_s),
        "Clock": run.setting("run", "clock"),
        "Placement": ", ".join(f"{node} on {at}" for node, at in placement.items())
        if isinstance(placement, dict)
        else placement,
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
    episodes = split_wild(episodes)[0]
    if len(episodes) <= _POINTS:
        return Curve(name, episodes[:, 0], episodes[:, 1], colour, "dashed" if dashed else "line")
    groups = np.array_split(episodes, min(_POINTS, len(episodes) // 4))
    times, means = np.array([group.mean(axis=0) for group in groups]).T
    band = None if dashed else tuple(np.array([np.quantile(group[:, 1], [0.1, 0.9]) for group in groups]).T)
    return Curve(name, times, means, colour, "dashed" if dashed else "line", band)


def learning(runs: Sequence[Evidence]) -> Iterator[str]:
    alone = len(runs) == 1
    marks = [(seconds, text[:_LONGEST_TEXT]) for seconds, text in runs[0].events[:_MOST_EVENTS] if alone and seconds]
    lines = [_curve("exploring" if alone else run.name, run.episodes, index) for index, run in enumerate(runs)]
    banded = any(line.band for line in lines)
    lines += [
        _curve("greedy" if alone else f"{run.name}, greedy", run.evaluations, index + alone, dashed=True)
        for index, run in enumerate(runs)
    ]
    title = "Return by episode" + " (mean, and 10% to 90%)" * banded
    yield plot(title, lines, zero=False, marks=marks)
    rates = [split_wild(reward_rates(run, points=64))[0] for run in runs]
    lines = [Curve(run.name, rates[index][:, 0], rates[index][:, 1], index) for index, run in enumerate(runs)]
    yield plot("Reward per second", lines, zero=False, marks=marks)
    for run in runs:
        for what, rows in (
            ("returns", run.episodes),
            ("greedy returns", run.evaluations),
            ("rewards per second", reward_rates(run, points=64)),
        ):
            if len(wild := split_wild(rows)[1]):
                values = ", ".join(map(number, wild[:_MOST_LINES])) + ("…" if len(wild) > _MOST_LINES else "")
                whose = "" if alone else f" of {run.name}"
                yield paragraph(
                    f"Left out of the charts and the verdict, as far from all other {what}{whose}: {values}."
                )


def _distribution(name: str, histogram: Histogram, colour: int) -> Curve:
    """The share of samples that took longer than each time."""
    durations_ns, counts = histogram.bins()
    longer = np.cumsum(counts[::-1])[::-1] / counts.sum()
    ends_s, shown = np.r_[durations_ns[:1] * 0.99, durations_ns].repeat(2)[1:-1] / SECOND, longer.repeat(2)
    keep = np.unique(np.r_[np.linspace(0, len(shown) - 1, 2 * _POINTS).astype(int), np.arange(len(shown))[-60:]])
    return Curve(name, ends_s[keep], shown[keep], colour)


def reaction(runs: Sequence[Evidence]) -> Iterator[str]:
    lines = [
        _distribution(run.name, run.overview.timings["reaction"], index)
        for index, run in enumerate(runs)
        if "reaction" in run.overview.timings
    ]
    deadlines = {period_s for run in runs if (period_s := run.seconds("world", "period"))}
    marks = [(period_s, "one period") for period_s in deadlines]
    title = "Share of commands that took at least this long"
    yield plot(title, lines, "reaction time", y_label=lambda share: f"{share * 100:.3g}%", log="xy", marks=marks)
    lines = []
    for index, run in enumerate(runs):
        for name, how, label in (("reaction_p50_us", "mean", "median"), ("reaction_max_us", "max", "slowest")):
            if len(runs) == 1 or how == "mean":
                seconds, values_us = run.series(name, how)  # type: ignore[arg-type]
                label, colour = (label, int(how == "max")) if len(runs) == 1 else (run.name, index)
                lines.append(Curve(label, seconds, np.maximum(values_us, 0.1) / 1e6, colour))
    yield plot(
        "Reaction over the run" if len(runs) == 1 else "Median reaction over the run", lines, y_label=duration, log="y"
    )


def stages(run: Evidence) -> Iterator[str]:
    timings = run.overview.timings
    others = sorted(
        {name[3:] for name in timings if name.startswith("in.")} - {"world", "perception", "actor", "device"}
    )
    parts = [("in.world", "world, after the read", 0)]
    for index, node in enumerate(["perception", *others, "actor"]):
        parts += [(f"to.{node}", f"link to {node}", _GREY), (f"in.{node}", node, 1 + index % 5)]
    parts += [("to.device", "link to world", _GREY), ("in.device", "write to the device", 6)]
    measured = [(label, colour, timings[name].quantiles_us()) for name, label, colour in parts if name in timings]
    if not measured or "reaction" not in timings:
        return
    rows: list[list[str]] = [
        [Markup(swatch(colour, label)), *_quantiles(quantiles)] for label, colour, quantiles in measured
    ]
    rows.append(["Whole reaction", *_quantiles(timings["reaction"].quantiles_us())])
    bar = shares([(label, quantiles["p50"] or 0, colour) for label, colour, quantiles in measured])
    yield f"<div>{bar}{table(['Stage', 'median', '99%', 'slowest'], rows)}</div>"


def _quantiles(quantiles_us: dict[str, float | None]) -> list[str]:
    return [duration((quantiles_us[name] or 0) / 1e6) for name in ("p50", "p99", "max")]


def timeline(run: Evidence) -> Iterator[str]:
    if not (drawn := run.overview.timeline):
        return
    order = {"world": 0, "perception": 1, "actor": 3, "learner": 4, "dealer": 5}
    cycles = drawn["cycles"]

    def rows(origin_ns: int) -> list[tuple[str, list[tuple[float, float, int, str]]]]:
        def bar(start_ns: int, end_ns: int, colour: int, what: str) -> tuple[float, float, int, str]:
            note = f"{what}: {duration((end_ns - start_ns) / SECOND)}"
            return (start_ns - origin_ns) / SECOND, (end_ns - origin_ns) / SECOND, colour, note

        return [("reaction", [bar(start, end, 2, "from reading to command") for start, end in cycles])] + [
            (
                lane["node"],
                [bar(start, end, 0 if kind else 1, kind or "timer or idle work") for start, end, kind in lane["calls"]],
            )
            for lane in sorted(drawn["lanes"], key=lambda lane: order.get(lane["node"], 2))
        ]

    keys = "".join(
        swatch(*key) for key in ((0, "handling a message"), (1, "a timer, or idle work"), (2, "reading to command"))
    )
    figure = lanes(f"{len(cycles)} cycles", rows(0), drawn["span_ns"] / SECOND)
    yield f'<div>{figure}<div class="legend">{keys}</div></div>'
    start_ns, end_ns = cycles[-2]
    if 0 < (length_ns := end_ns - start_ns) < drawn["span_ns"] / 12:
        yield lanes("One of them, close up", rows(start_ns - length_ns // 4), length_ns * 1.6 / SECOND)


def missed(run: Evidence) -> Iterator[str]:
    if run.summary.get("on_time") is None:
        return
    if not (causes := missed_causes(run)):
        yield paragraph(f"None of {run.count('scheduled'):,.0f} decisions was missed.", "plain")
        return
    scheduled = max(run.count("scheduled"), 1)
    yield table(
        ["Cause", "ticks", "share"],
        [[cause, f"{count:,.0f}", f"{count / scheduled:.2%}"] for cause, count in causes.items()],
    )
    seconds, on_time = run.ratio("on_time", "scheduled")
    line = Curve("", seconds, 1 - np.clip(on_time, 0, 1), 1, "area")
    yield plot("Share missed", [line], y_label=lambda share: f"{share * 100:.3g}%")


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
    if (extra := len(events) - _MOST_EVENTS) > 0:
        events[_MOST_EVENTS // 2 : -_MOST_EVENTS // 2] = [["…", f"{extra:,} more, in events.jsonl"]]
    yield table(["What", "count"], rows) or (paragraph("No faults and no restarts.", "plain") if run.summary else "")
    yield table(["When", "Event"], events, "events")


def agent(run: Evidence) -> Iterator[str]:
    yield plot("Exploration: σ, as a share of its first value", [Curve("", *run.series("learner.sigma"))])
    if max(holds := run.overview.holds, default=1) > 1:
        lengths, counts = np.array(sorted(holds.items())[:_POINTS]).T
        line = Curve("", lengths, counts / holds.total(), style="bars")
        yield plot(
            "Share of decisions by hold length", [line], "periods held", number, lambda share: f"{share * 100:.3g}%"
        )
    if run.count("simulations"):
        yield plot("Planning budget: simulations for each search", [Curve("", *run.ratio("simulations", "searches"))])
        if alone := run.count("policy_alone"):
            yield paragraph(f"{percent(alone / (alone + run.count('searches')))} of decisions were the policy's alone.")
    for name in run.overview.series:
        if name.startswith("learner.") and name != "learner.sigma" and not name.startswith("learner.wild_"):
            yield plot(name.removeprefix("learner."), [Curve("", *run.series(name))], zero=False)


def device(run: Evidence) -> Iterator[str]:
    totals = {name: total for name, total in run.summary.get("device", {}).items() if isinstance(total, int | float)}
    yield table(["Count", "total"], [[name, number(total)] for name, total in list(totals.items())[:_POINTS]])
    largest = sorted((name for name in totals if totals[name]), key=lambda name: -totals[name])[:_MOST_LINES]
    lines = [Curve(name, *run.series(f"device.{name}", "max"), index) for index, name in enumerate(largest)]
    yield plot("Running totals" if len(lines) > 1 else "".join(largest), lines)
