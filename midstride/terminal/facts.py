"""The labelled figures of the live view, such as "reaction" and "on time"."""

import statistics
from collections.abc import Mapping, Sequence

from midstride.runtime.storage.metrics import EpisodeRow
from midstride.runtime.storage.summary import Summary
from midstride.terminal.curves import RewardRates

_FAULT_COUNTS = [
    "commands_expired",
    "commands_refused",
    "safe_stops",
    "readings_not_finite",
    "wild_readings",
    "wild_rewards",
    "states_not_finite",
    "weights_not_finite",
    "transitions_lost",
    "frames_refused",
    "messages_dropped",
    "saves_failed",
]


def facts(
    summary: Summary, earlier: Summary, episodes: Sequence[EpisodeRow], reward_rates: RewardRates, learning: bool
) -> dict[str, str]:
    """Texts by label, in the order shown. `earlier` is a summary from a few seconds ago, for the rate of updates."""
    counts = summary["counts"]
    ended = "1 episode" if len(episodes) == 1 else f"{len(episodes):,} episodes"
    found = {"time": f"{summary['world_seconds']:,.1f} s, {summary['steps']:,} steps, {ended}"}
    if episodes:
        last = [row.reward for row in episodes[-3:]]
        found["return"] = f"{last[-1]:.5g} (mean of last {len(last)}: {statistics.fmean(last):.5g})"
    elif reward_rates.points:
        found["reward"] = f"{reward_rates.recent_mean():.4g} per second"

    found["reaction"] = ", ".join(f"{name} {_time(summary['reaction_us'][name])}" for name in ("p50", "p99", "max"))
    if summary["on_time"] is not None:
        missed = f"{summary['missed']:,} missed, {counts.get('ticks_skipped', 0):,} ticks skipped"
        found["on time"] = f"{summary['on_time']:.2%} ({missed})"

    if learning:
        elapsed_s = summary["world_seconds"] - earlier["world_seconds"]
        rate = (summary["updates"] - earlier["updates"]) / (elapsed_s or 1)
        if not elapsed_s and summary["world_seconds"]:  # the first look
            rate = summary["updates"] / summary["world_seconds"]
        found["updates"] = "none yet"
        if summary["updates"]:
            found["updates"] = f"{summary['updates']:,} ({max(rate, 0):,.0f} per second)"
        age_s = summary["weights_age_s"]
        found["weights' age"] = _time(None if age_s is None else age_s * 1e6)

    faults = {name.replace("_", " "): counts.get(name, 0) for name in _FAULT_COUNTS}
    faults |= {f"{name} restarts": worker["restarts"] for name, worker in summary["workers"].items()}
    if any(faults.values()):
        found["faults"] = _nonzero(faults)
    if any(summary["device"].values()):
        found["device"] = _nonzero(summary["device"])
    return found


def _nonzero(counts: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {count:,.6g}" for name, count in counts.items() if count)


def _time(microseconds: float | None) -> str:
    if microseconds is None:
        return "-"
    return f"{microseconds:.0f} µs" if microseconds < 1e3 else f"{microseconds / 1e3:,.1f} ms"
