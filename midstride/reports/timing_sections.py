"""The parts of a report on reaction time and missed ticks. Each yields pieces of HTML, which may be empty."""

from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np

from midstride.reports.charts import Curve, LaneBar, Markup, lanes, paragraph, plot, shares, swatch, table
from midstride.reports.evidence import Evidence
from midstride.reports.formats import duration, short_percent
from midstride.reports.verdicts import missed_causes
from midstride.runtime.durations import SECOND
from midstride.runtime.storage.metrics import Histogram
from midstride.runtime.storage.summary import QuantilesUs

_EVEN_POINTS = 400
_TAIL_POINTS = 60
_GREY = 7
_MESSAGE_COLOUR = 0
_TIMER_COLOUR = 1
_REACTION_COLOUR = 2
_LANE_ORDER = {"world": 0, "perception": 1, "actor": 3, "learner": 4, "dealer": 5}
_STAGES_ORDER = 2


def reaction(runs: Sequence[Evidence]) -> Iterator[str]:
    distributions = [
        _distribution(run.name, run.overview.timings["reaction"], index)
        for index, run in enumerate(runs)
        if "reaction" in run.overview.timings
    ]
    periods_s = {run.seconds("world", "period") for run in runs}
    marks = [(period_s, "one period") for period_s in periods_s if period_s]
    title = "Share of commands that took at least this long"
    yield plot(title, distributions, "reaction time", y_label=short_percent, log="xy", marks=marks)

    if len(runs) == 1:
        title = "Reaction over the run"
        curves = [
            _over_the_run("median", runs[0], "reaction_p50_us", "mean", colour=0),
            _over_the_run("slowest", runs[0], "reaction_max_us", "max", colour=1),
        ]
    else:
        title = "Median reaction over the run"
        curves = [_over_the_run(run.name, run, "reaction_p50_us", "mean", index) for index, run in enumerate(runs)]
    yield plot(title, curves, y_label=duration, log="y")


def _distribution(name: str, histogram: Histogram, colour: int) -> Curve:
    """The share of samples that took longer than each time, as a staircase. The tail keeps all of its steps."""
    durations_ns, counts = histogram.bins()
    shares_longer = np.cumsum(counts[::-1])[::-1] / counts.sum()
    corners_s = np.r_[durations_ns[:1] * 0.99, durations_ns].repeat(2)[1:-1] / SECOND
    heights = shares_longer.repeat(2)
    evenly = np.linspace(0, len(heights) - 1, _EVEN_POINTS).astype(int)
    kept = np.union1d(evenly, np.arange(len(heights))[-_TAIL_POINTS:])
    return Curve(name, corners_s[kept], heights[kept], colour)


def _over_the_run(label: str, run: Evidence, series: str, how: Literal["mean", "max"], colour: int) -> Curve:
    seconds, values_us = run.series(series, how)
    return Curve(label, seconds, np.maximum(values_us, 0.1) / 1e6, colour)  # a logarithmic axis has no 0


def stages(run: Evidence) -> Iterator[str]:
    """Where the time goes between a reading and its command."""
    timings = run.overview.timings
    timed_nodes = {name.removeprefix("in.") for name in timings if name.startswith("in.")}
    pipeline_stages = sorted(timed_nodes - {"world", "perception", "actor", "device"})
    parts = [("in.world", "world, after the read", 0)]
    for index, node in enumerate(["perception", *pipeline_stages, "actor"]):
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


def _quantiles(quantiles_us: QuantilesUs) -> list[str]:
    return [duration((quantiles_us[name] or 0) / 1e6) for name in ("p50", "p99", "max")]


def timeline(run: Evidence) -> Iterator[str]:
    """What each node did during a few cycles."""
    if not run.overview.timeline:
        return
    cycles = run.overview.timeline["cycles"]
    span_ns = run.overview.timeline["span_ns"]
    keys = (
        swatch(_MESSAGE_COLOUR, "handling a message")
        + swatch(_TIMER_COLOUR, "a timer, or idle work")
        + swatch(_REACTION_COLOUR, "reading to command")
    )
    figure = lanes(f"{len(cycles)} cycles", _lane_rows(run, origin_ns=0), span_ns / SECOND)
    yield f'<div>{figure}<div class="legend">{keys}</div></div>'

    start_ns, end_ns = cycles[-2]
    length_ns = end_ns - start_ns
    if 0 < length_ns < span_ns / 12:  # too short to be made out above
        rows = _lane_rows(run, origin_ns=start_ns - length_ns // 4)
        yield lanes("One of them, close up", rows, length_ns * 1.6 / SECOND)


def _lane_rows(run: Evidence, origin_ns: int) -> list[tuple[str, list[LaneBar]]]:
    def bar(start_ns: int, end_ns: int, colour: int, what: str) -> LaneBar:
        note = f"{what}: {duration((end_ns - start_ns) / SECOND)}"
        return LaneBar((start_ns - origin_ns) / SECOND, (end_ns - origin_ns) / SECOND, colour, note)

    drawn = run.overview.timeline
    reactions = [bar(start, end, _REACTION_COLOUR, "from reading to command") for start, end in drawn["cycles"]]
    rows = [("reaction", reactions)]
    for lane in sorted(drawn["lanes"], key=lambda lane: _LANE_ORDER.get(lane["node"], _STAGES_ORDER)):
        bars = [
            bar(start, end, _MESSAGE_COLOUR if message else _TIMER_COLOUR, message or "timer or idle work")
            for start, end, message in lane["calls"]
        ]
        rows.append((lane["node"], bars))
    return rows


def missed(run: Evidence) -> Iterator[str]:
    if run.summary.get("on_time") is None:
        return
    causes = missed_causes(run)
    if not causes:
        yield paragraph(f"None of {run.count('scheduled'):,.0f} decisions was missed.", "plain")
        return
    scheduled = max(run.count("scheduled"), 1)
    yield table(
        ["Cause", "ticks", "share"],
        [[cause, f"{count:,.0f}", f"{count / scheduled:.2%}"] for cause, count in causes.items()],
    )
    seconds, on_time = run.ratio("on_time", "scheduled")
    line = Curve("", seconds, 1 - np.clip(on_time, 0, 1), 1, "area")
    yield plot("Share missed", [line], y_label=short_percent)
