"""`--timing-from`: a wall-clock run's delays and costs, for the virtual clock to charge."""

from itertools import pairwise
from pathlib import Path

import numpy as np

from midstride.config.experiment import TAIL_SHARES, RunSettings
from midstride.config.load import draft
from midstride.runtime.durations import SECOND, format_seconds
from midstride.runtime.errors import BadInput
from midstride.runtime.json_types import Tables
from midstride.runtime.recording.overview import Overview
from midstride.runtime.storage.files import Damaged
from midstride.runtime.storage.run_folder import EXPERIMENT, read_summary


def with_measured_costs(changes: Tables, source: Path) -> Tables:
    """A run's changes by dotted key, with the virtual clock and the costs measured in `source` as their defaults."""
    costs = {f"virtual.{name}": cost for name, cost in measured_costs(source).items()}
    changes = {"run.clock": "virtual"} | costs | changes
    if str(changes["run.clock"]).strip().lower() != "virtual":
        raise BadInput("--timing-from sets the costs of a simulation. Use it with --clock virtual.")
    return changes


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

    costs_s = {"perceive": medians_s["in.perception"]}
    simulations = read_summary(source).get("counts", {}).get("simulations")
    if simulations:  # a search uses all the time that it is given, so only its pace tells anything
        costs_s["simulate"] = overview.busy_ns["actor"] / simulations / SECOND
    else:
        costs_s["act"] = medians_s["in.actor"]

    stages = sorted(name.removeprefix("in.") for name in medians_s if name.startswith("in.stage-"))
    hops = _count_hops(drafted.check("run", RunSettings), stages)
    if stages:  # the reaction includes waits for a pipeline's ticks
        costs_s["link"] = float(np.median([seconds for name, seconds in medians_s.items() if name.startswith("to.")]))
    elif hops:  # the links take the rest, which includes encoding and the write to the device
        costs_s["link"] = max(medians_s["reaction"] - medians_s["in.perception"] - medians_s["in.actor"], 0) / hops
    else:
        costs_s["perceive"] = max(medians_s["reaction"] - medians_s["in.actor"], 0)

    updates = overview.series["count.updates"][0].sum() if "count.updates" in overview.series else 0
    if updates:
        costs_s["learn"] = overview.busy_ns["learner"] / updates / SECOND

    table: dict[str, str | list[str]] = {name: format_seconds(round(seconds, 9)) for name, seconds in costs_s.items()}
    if hops and not simulations and not stages:  # otherwise the agent's own timing makes most of the spread
        table["tail"] = _reaction_tail(overview)
    return table


def _count_hops(run: RunSettings, stages: list[str]) -> int:
    """How often the way from a reading to its command crosses from one worker to another."""
    workers = [run.worker_of(node) for node in ("world", "perception", *stages, "actor", "world")]
    return sum(sender != receiver for sender, receiver in pairwise(workers))


def _reaction_tail(overview: Overview) -> list[str]:
    """How much later than the median command came the one at each of TAIL_SHARES."""
    edges_ns, samples = overview.timings["reaction"].bins()
    cumulative_shares = np.cumsum(samples) / samples.sum()
    median_ns, *tail_ns = edges_ns[np.searchsorted(cumulative_shares, (0.5, *TAIL_SHARES))]
    return [format_seconds(round(edge_ns - median_ns) / SECOND) for edge_ns in tail_ns]
