"""Whether a run that has come to its end did what it was started for."""

from collections import Counter
from typing import Any

from midstride.reports.diagnosis import why_no_experience, why_no_updates
from midstride.running.prepare import Setup

_FEWEST_DUE = 10
"""Fewer steps or updates than this may be missing because a run is short."""
_LONGEST_BATCH = 10_000
"""Samples that a learner which sets no pace may collect for its first update, if no episode ends."""


def failure(
    setup: Setup, before: dict[str, Any], now: dict[str, Any], fault: str, stopped: bool, learning: bool
) -> str | None:
    """The cause, if the run failed. `before` and `now` are its summaries at the start of this stretch and at the end.

    `fault` is what the device is still halted for. `stopped` means by the user.
    """
    if fault:
        return f"The run ended with the device still halted: {fault}"
    gained = Counter(now["counts"])
    gained.subtract(before["counts"])
    if not gained["steps"]:
        return None if stopped else f"The run took no step: {_why_no_step(gained)}."
    agent = setup.experiment.agent
    updates_per_step = getattr(agent, "updates_per_step", None)
    if not learning or updates_per_step == 0:
        return None
    if now["samples"] == before["samples"]:
        due = gained["steps"] - setup.latency_s / setup.problem.period_s
        return f"The run learned nothing: {why_no_experience(gained)}." if due >= _FEWEST_DUE else None
    if now["updates"]:
        return None
    warmup = getattr(agent, "warmup", 0) or 0
    spoilt = gained["transitions_cut"] + gained["readings_not_finite"] + gained["states_not_finite"]
    if spoilt > gained["transitions_sent"] and now["steps"] >= warmup + _FEWEST_DUE:  # or warm-up would be over
        return f"The run made no update: {why_no_experience(gained)}."
    if now["waiting"]:
        return None
    if updates_per_step is None:
        overdue = now["samples"] >= (_FEWEST_DUE if now["episodes"] else _LONGEST_BATCH)
    else:
        overdue = (now["samples"] - warmup) * updates_per_step >= _FEWEST_DUE
    return f"The run made no update: {why_no_updates(gained)}." if overdue else None


def _why_no_step(gained: Counter[str]) -> str:
    if gained["readings_not_finite"]:
        return "the device's readings are NaN or infinite"
    if gained["halts"]:
        return "the device was halted"
    return "the device gave no readings, or was still resetting. Check the device, or run for longer"
