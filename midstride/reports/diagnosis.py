"""Why nothing is being learned, or decisions are late, in plain words."""

from collections import Counter
from collections.abc import Sequence

from midstride.runtime.durations import SECOND
from midstride.runtime.storage.metrics import EpisodeRow
from midstride.runtime.storage.summary import Summary

_NOT_FINITE = {
    "readings_not_finite": "the device's readings or rewards are NaN or infinite",
    "states_not_finite": "perception gives NaN or infinity",
    "activations_not_finite": "the pipeline's layers give NaN or infinity",
    "commands_refused": "the policy's actions are NaN or infinite",
}
_CONSTANT_FOR_S = 3.0
_CONSTANT_FOR_STEPS = 10
_STARVED = "the learner is starved of CPU time. Close busy programs, or give the run more cores"


def advise_on_lateness(summary: Summary) -> str | None:
    """Advice for a run that was late while its world, at normal priority, shared a core with other programs."""
    world = summary["workers"].get("world")
    ordinary = world is not None and world.get("granted", "").endswith("nice 0")
    if not ordinary or summary["on_time"] is None or summary["on_time"] >= 0.99:
        return None
    return (
        "Some decisions were late, and the world had no real-time priority. Close busy programs, or grant it: add "
        "`YOUR_NAME - rtprio 50` to /etc/security/limits.conf, and log in again."
    )


def diagnose(now: Summary, before: Summary, episodes: Sequence[EpisodeRow], period_s: float) -> str | None:
    """Why nothing is being learned, from a summary and one a few seconds older. None if all is well or unclear."""
    if now["halted"]:
        return f"the device is halted. {now['halted'].rstrip('.')}"
    recent = counts_gained(before, now)
    if recent["rising_ns"]:
        return None
    if now["world_seconds"] - before["world_seconds"] - recent["slow_calls_ns"] / SECOND < max(1.0, 3 * period_s):
        return None
    if now["samples"] == before["samples"]:
        if recent["steps"] or not recent["scheduled"] or any(recent[count] for count in _NOT_FINITE):
            return why_no_experience(recent)
    elif now["updates"] == before["updates"]:
        return now["waiting"] or why_no_updates(recent)
    if now["steps"] >= 1000 and not now["counts"].get("reward") and not any(row.reward for row in episodes):
        return "every reward so far has been 0. Check the reward, or make it easier to find"
    if len(episodes) >= 10 and _all_alike(episodes):
        return f"all {len(episodes)} episodes were alike in length and return, so no action looks better than another"
    return None


def remark_on_constant_reward(summary: Summary, episodes: Sequence[EpisodeRow]) -> str | None:
    """If nothing so far has told one action from another. A sparse task begins like that, so it is no diagnosis."""
    counts, steps = summary["counts"], summary["steps"]
    if counts.get("reward_varied") or summary["world_seconds"] < _CONSTANT_FOR_S or steps < _CONSTANT_FOR_STEPS:
        return None
    if counts.get("readings_not_finite", 0) >= steps or _lengths_may_vary(episodes):
        return None
    return (
        f"The reward has never changed in {steps:,} steps. That is normal while a sparse reward is yet to be found. "
        "Otherwise, check how it is computed."
    )


def _lengths_may_vary(episodes: Sequence[EpisodeRow]) -> bool:
    """With a constant reward, as in CartPole, episodes' lengths can carry the signal. One episode does not tell."""
    return len(episodes) == 1 or (len(episodes) > 1 and not _all_alike(episodes))


def counts_gained(before: Summary, now: Summary) -> Counter[str]:
    gained = Counter(now["counts"])
    gained.subtract(before["counts"])
    return gained


def why_no_experience(gained: Counter[str]) -> str:
    """Why the learner took almost no transitions. `gained` is the growth of the run's counts meanwhile."""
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
    """Why the learner made no updates, though it took transitions."""
    return _STARVED if _starved(gained) else "the learner has samples, but makes no updates"


def _all_alike(episodes: Sequence[EpisodeRow]) -> bool:
    first = episodes[0]
    return all(row.steps == first.steps and row.reward == first.reward for row in reversed(episodes))


def _starved(gained: Counter[str]) -> bool:
    return gained["learner_starved_ns"] > gained["world_ns"] / 2
