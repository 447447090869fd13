"""What a new run takes from an earlier one: `--init-from` its agent, and `--timing-from` its delays and costs."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np

from midstride.devices.portraits import StandIn
from midstride.experiment import TAIL_SHARES, RunSettings
from midstride.folders import read_portrait
from midstride.preparation import Setup
from midstride.runtime.checkpoints import Saved
from midstride.runtime.durations import SECOND, format_seconds
from midstride.runtime.errors import BadInput
from midstride.runtime.files import Damaged
from midstride.runtime.messages import Checkpoint
from midstride.runtime.overview import Overview
from midstride.runtime.store import EXPERIMENT, read_summary
from midstride.spelling import word
from midstride.targets import Draft, draft

KEPT_ROWS = 10_000
"""Of the earlier replay. With none, the first few new samples would be overfitted; with all, they would be drowned."""
_MEANING = {
    "perception": ("normalise", "history", "actions", "applied", "age", "tilings", "tiles", "low", "high"),
    "agent": ("layer_norm",),
}
"""Keys that change what weights mean, and may leave their shapes alone."""


def with_agent_of(drafted: Draft, source: Path) -> Draft:
    """The source's `[agent]` and `[perception]` are the defaults, since its weights mean nothing without them."""
    earlier = draft(source / EXPERIMENT).tables
    tables = {name: earlier.get(name, {}) | drafted.tables.get(name, {}) for name in ("agent", "perception")}
    kind, earlier_kind = str(tables["agent"]["kind"]), earlier["agent"]["kind"]
    if word(kind) != earlier_kind and not (":" in kind and ":" in earlier_kind):
        raise BadInput(f"{source} trained {earlier_kind}, and this experiment has {kind}. Remove agent.kind.")
    return keeping_meaning(replace(drafted, tables=drafted.tables | tables), source)


def keeping_meaning(drafted: Draft, source: Path) -> Draft:
    """The same draft, unless it would read the source's weights in another way."""
    earlier = draft(source / EXPERIMENT).tables
    for table, keys in _MEANING.items():
        for key in keys:
            if drafted.tables.get(table, {}).get(key) != earlier.get(table, {}).get(key):
                raise BadInput(f"{table}.{key} differs from that of {source}, whose weights depend on it. Remove it.")
    return drafted


def first_checkpoint(setup: Setup, source: Path, saved: Saved) -> Checkpoint:
    """The source's learner, with the newest of its replay, and this run's own random numbers."""
    then, now = (portrait["action_space"] for portrait in (read_portrait(source), setup.portrait))
    if any(np.ravel(then.get(key)).tolist() != np.ravel(now.get(key)).tolist() for key in ("kind", "n", "shape")):
        raise BadInput(f"The actions of this world do not match those of {source}. Start from a run with the same.")
    tiled = setup.problem.features is not None and setup.experiment.perception.low is None
    if tiled and StandIn(read_portrait(source)).observation_space != setup.observation_space:
        raise BadInput(
            f"The features of {source} cover its own observation space, and this world has another. "
            "Set perception.low and perception.high for both, and train anew."
        )
    rows, first = {}, 0
    if saved.rows:
        newest = saved.rows[-1][1]
        rows = {name: np.concatenate([run[name] for _, run in saved.rows])[-KEPT_ROWS:].copy() for name in newest}
        first = saved.rows[-1][0] + len(next(iter(newest.values()))) - len(next(iter(rows.values())))
    random = json.dumps(np.random.default_rng(setup.experiment.run.seed).bit_generator.state)
    details = saved.details | {"gauges": saved.details["gauges"] | {"samples": 0}, "random": random}
    return Checkpoint(0, details, saved.weights, saved.state, first, first, rows)


def measured_costs(source: Path) -> dict[str, str | list[str]]:
    """The `[virtual]` table under which a simulation reacts and learns as fast as this run did."""
    if draft(source / EXPERIMENT).tables.get("run", {}).get("clock") == "virtual":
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
    worker_of = draft(source / EXPERIMENT).check("run", RunSettings).worker_of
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
