"""`--timing-from`: a wall-clock run's delays and costs, for the virtual clock to charge."""

from pathlib import Path

import numpy as np

from midstride.config.experiment import TAIL_SHARES, RunSettings
from midstride.config.load import draft
from midstride.runtime.durations import SECOND, format_seconds
from midstride.runtime.errors import BadInput
from midstride.runtime.recording.overview import Overview
from midstride.runtime.storage.files import Damaged
from midstride.runtime.storage.store import EXPERIMENT, read_summary


def measured_costs(source: Path) -> dict[str, str | list[str]]:
    """The `[virtual]` table under which a simulation reacts and learns as fast as this run did."""
    drafted = draft(source / EXPERIMENT)
    if drafted.tables.get("run", {}).get("clock") == "virtual":
        raise BadInput(f"{source} ran on the virtual clock, so it measured nothing. Give a wall-clock run.")
    try:
        overview = Overview.read(source)
    except (OSError, Damaged):
        overview = Overview()
    medians_s = {name: (timing.quantiles_us()["p50"] or 0) / 1e6 for name, timing in overview.timings.items()}
    if not {"reaction", "in.perception", "in.actor"} <= medians_s.keys():
        raise BadInput(f"{source} holds no measured timings. Give a wall-clock run of at least a second.")
    costs_s = {"perceive": medians_s["in.perception"], "act": medians_s["in.actor"]}
    counts = read_summary(source).get("counts", {})
    if simulations := counts.get("simulations"):  # a search takes the time that it is given, so its pace counts
        costs_s["simulate"] = overview.busy_ns["actor"] / simulations / SECOND
        del costs_s["act"]
    worker_of = drafted.check("run", RunSettings).worker_of
    path = ["world", "perception", *sorted(name[3:] for name in medians_s if name.startswith("in.stage-")), "actor"]
    hops = sum(worker_of(node) != worker_of(after) for node, after in zip(path, [*path[1:], "world"], strict=True))
    if len(path) > 3:  # the reaction includes waits for a pipeline's ticks
        costs_s["link"] = float(np.median([seconds for name, seconds in medians_s.items() if name.startswith("to.")]))
    elif hops:  # the links take the rest, which includes encoding and the write to the device
        costs_s["link"] = max(medians_s["reaction"] - medians_s["in.perception"] - medians_s["in.actor"], 0) / hops
    else:
        costs_s["perceive"] = max(medians_s["reaction"] - medians_s["in.actor"], 0)
    if "count.updates" in overview.series and (updates := overview.series["count.updates"][0].sum()):
        costs_s["learn"] = overview.busy_ns["learner"] / updates / SECOND
    table: dict[str, str | list[str]] = {name: format_seconds(round(seconds, 9)) for name, seconds in costs_s.items()}
    if hops and not simulations and len(path) == 3:  # otherwise the agent's own timing makes most of the spread
        edges_ns, samples = overview.timings["reaction"].bins()
        median_ns, *tail_ns = edges_ns[np.searchsorted(np.cumsum(samples) / samples.sum(), (0.5, *TAIL_SHARES))]
        table["tail"] = [format_seconds(round(edge_ns - median_ns) / SECOND) for edge_ns in tail_ns]
    return table
