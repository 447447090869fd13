"""Whether a run that has come to its end did what it was started for."""

from collections import Counter

from midstride.config.agents.custom import CustomAgentSettings
from midstride.reports.diagnosis import counts_gained, why_no_experience, why_no_updates
from midstride.running.setup import Setup
from midstride.runtime.storage.summary import Summary

_FEWEST_DUE = 10
"""Fewer steps or updates than this may be missing because a run is short."""
_LONGEST_BATCH = 10_000
"""Samples that a learner which sets no pace may collect for its first update, if no episode ends."""


def failure(setup: Setup, before: Summary, now: Summary, fault: str, stopped: bool, learning: bool) -> str | None:
    """The cause, if the run failed. `before` and `now` are its summaries at the start of this session and at the end.

    `fault` is what the device is still halted for. `stopped` means by the user.
    """
    if fault:
        return f"The run ended with the device still halted: {fault}"
    gained = counts_gained(before, now)
    if not gained["steps"]:
        return None if stopped else f"The run took no step: {_why_no_step(gained)}."
    agent_keys = dict(setup.experiment.agent)  # not every agent has a pace or a warm-up
    updates_per_step = agent_keys.get("updates_per_step")
    if not learning or updates_per_step == 0:
        return None
    if gained["first_updates_lost"] and not gained["first_updates"]:
        return "The run made no update: the learner never finished its first."
    if gained[f"restarts.{setup.experiment.run.worker_of('learner')}"] > 1 and not now["updates"]:
        return "The run made no update: the learner was replaced again and again before its first."
    if now["samples"] == before["samples"]:
        due = gained["steps"] - setup.latency_s / setup.problem.period_s
        return f"The run learned nothing: {why_no_experience(gained)}." if due >= _FEWEST_DUE else None
    if now["updates"]:
        return None
    cause = _failure_to_update(now, gained, agent_keys.get("warmup") or 0, updates_per_step)
    if cause and isinstance(setup.experiment.agent, CustomAgentSettings):
        cause += " If it updates rarely, have it set `waiting` until then."
    return cause


def _failure_to_update(now: Summary, gained: Counter[str], warmup: int, updates_per_step: float | None) -> str | None:
    """For a run whose learner took samples, but has made no update. None if none was due yet."""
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
        return "the device's readings are NaN"
    if gained["halts"]:
        return "the device was halted"
    if gained["rising_ns"]:
        return "the arm was still rising to its start. Run for longer"
    return "the device gave no readings, or was still resetting. Check the device, or run for longer"
