"""Builds a run's `Summary` from its supervisor and its store."""

from typing import cast

from midstride.devices.totals import DEVICE_COUNT
from midstride.runtime.durations import SECOND
from midstride.runtime.storage.metrics import Metrics
from midstride.runtime.storage.run_folder import FORMAT
from midstride.runtime.storage.store import Store
from midstride.runtime.storage.summary import QuantilesUs, Summary, WorkerSummary
from midstride.runtime.supervision.liveness import Host
from midstride.runtime.supervisor import Supervisor
from midstride.runtime.transport.discovery import DELAY, DELAY_ERROR


def summarise(
    supervisor: Supervisor, host: Host | None, store: Store, wall_seconds: float, last_power: str | None = None
) -> Summary:
    """`wall_seconds` is the run's total. `last_power` is known once the device is closed. Safe in any thread."""
    metrics = store.metrics
    with metrics.lock:
        counts = metrics.counts.copy()
        world = metrics.gauges.get("world", {})
        learner = metrics.gauges.get("learner", {})
        reaction_us = metrics.timings["reaction"].quantiles_us()
        notices = list(metrics.notices)
        weights_age_s = metrics.gauges.get("actor", {}).get("weights_age_s")
        links = _link_delays_us(metrics)
        if not learner and store.checkpoints.details:
            learner = store.checkpoints.details["gauges"]
    counts["wall_ns"] = round(wall_seconds * SECOND)
    for name in ("wild_readings", "wild_rewards"):  # the learner keeps these totals, in its checkpoints
        if name in learner:
            counts[name] = int(learner[name])
    device = {name.removeprefix(DEVICE_COUNT): n for name, n in counts.items() if name.startswith(DEVICE_COUNT)}
    scheduled = counts["scheduled"] - world.get("awaited", 0)  # a command still on its way is not missed
    workers = {name: _describe_worker(name, host, counts[f"restarts.{name}"]) for name in supervisor.workers}
    return {
        "format": FORMAT,
        "status": supervisor.status,
        "cause": supervisor.cause or None,
        "steps": counts["steps"],
        "episodes": counts["episodes"],
        "samples": learner.get("samples", 0),
        "updates": learner.get("updates", 0),
        "world_seconds": round(counts["world_ns"] / SECOND, 6),
        "wall_seconds": round(wall_seconds, 3),
        "on_time": min(counts["on_time"] / scheduled, 1.0) if scheduled > 0 else None,
        "missed": max(scheduled - counts["on_time"], 0),
        "reaction_us": reaction_us,
        "link_delay_us": links,
        "weights_sha256": store.checkpoints.weights_sha256,
        "best": store.best(),
        "below_best": store.below_best(),
        "weights_age_s": weights_age_s,
        "waiting": learner.get("waiting") or None,
        "halted": world.get("halted") or None,
        "needs_arming": world.get("needs_arming", False),
        "halt_number": world["halt_number"] if world.get("needs_arming") else None,
        "power": last_power or world.get("power"),
        "save_trouble": store.trouble or None,
        "workers": workers,
        "device": world.get("device", {}) | device,
        "counts": dict(sorted(counts.items())),
        "notices": notices,
    }


def _link_delays_us(metrics: Metrics) -> dict[str, QuantilesUs]:
    """For each link between hosts, the quantiles of its delay, and the largest `error` in measuring it."""
    links = {}
    for name in sorted(metrics.timings):
        if name.startswith(DELAY):
            error_us = metrics.timings[name.replace(DELAY, DELAY_ERROR)].quantiles_us()["max"]
            links[name.removeprefix(DELAY)] = metrics.timings[name].quantiles_us() | {"error": error_us}
    return links


def _describe_worker(name: str, host: Host | None, restarts: int) -> WorkerSummary:
    if host is None:
        return {"host": None, "pid": None, "restarts": restarts}
    return cast(WorkerSummary, {**host.describe(name), "restarts": restarts})
