"""Why nothing is being learned, or decisions are late, in plain words."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from midstride.runtime.storage.metrics import EpisodeRow

_NOT_FINITE = {
    "readings_not_finite": "the device's readings or rewards are NaN or infinite",
    "states_not_finite": "perception gives NaN or infinity",
    "activations_not_finite": "the pipeline's layers give NaN or infinity",
    "commands_refused": "the policy's actions are NaN or infinite",
}
_STARVED = "the learner is starved of CPU time. Close busy programs, or give the run more cores"


def advise_on_lateness(summary: dict[str, Any]) -> str | None:
    """For the end of a run. An ordinary user's world competes with every other program for its core."""
    ordinary = summary["workers"].get("world", {}).get("granted", "").endswith("nice 0")
    if not ordinary or summary["on_time"] is None or summary["on_time"] >= 0.99:
        return None
    return (
        "Some decisions were late, and the world had no real-time priority. Close busy programs, or grant it: add "
        "`YOUR_NAME - rtprio 50` to /etc/security/limits.conf, and log in again."
    )


def diagnose(
    now: dict[str, Any], before: dict[str, Any], episodes: Sequence[EpisodeRow], period_s: float
) -> str | None:
    """Compare a summary with one from a few seconds earlier. None if all is well, or it is too soon to say."""
    if now["halted"]:
        return f"the device is halted. {now['halted'].rstrip('.')}"
    if now["world_seconds"] - before["world_seconds"] < max(1.0, 3 * period_s):
        return None
    recent = Counter(now["counts"])
    recent.subtract(before["counts"])
    if now["samples"] == before["samples"]:
        if recent["steps"] or not recent["scheduled"] or any(recent[count] for count in _NOT_FINITE):
            return why_no_experience(recent)
    elif now["updates"] == before["updates"]:
        return now["waiting"] or why_no_updates(recent)
    if now["steps"] >= 1000 and not now["counts"].get("reward") and not any(row.reward for row in episodes):
        return "every reward so far has been 0. Check the reward, or make it easier to find"
    if len(episodes) >= 10 and all(row[2::2] == episodes[0][2::2] for row in reversed(episodes)):
        return f"all {len(episodes)} episodes were alike in length and return, so no action looks better than another"
    return None


def why_no_experience(gained: Counter[str]) -> str:
    """From the growth of the run's counts over a time in which the learner took next to no transitions."""
    if gained["transitions_sent"] and _starved(gained):
        return _STARVED
    for count, reason in _NOT_FINITE.items():
        if gained[count]:
            return reason
    if gained["transitions_not_finite"]:
        return "its transitions hold NaN, infinity or rewards beyond 3e38"
    if gained["transitions_sent"] > gained["transitions_cut"]:
        return "the learner does not take the experience sent to it: one of its calls is slow, or its link is down"
    if gained["commands_expired"] or gained["transitions_cut"]:
        return "commands expire before the next reading. Lengthen world.period or world.expiry"
    if not gained["scheduled"]:
        return "the device gives no readings, or is still resetting"
    return "no experience reaches the learner" if gained["on_time"] else "the agent sends no commands"


def why_no_updates(gained: Counter[str]) -> str:
    """The same, for a time in which it took transitions."""
    return _STARVED if _starved(gained) else "the learner has samples, but makes no updates"


def _starved(gained: Counter[str]) -> bool:
    return gained["learner_starved_ns"] > gained["world_ns"] / 2
