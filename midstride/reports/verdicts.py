"""The two answers at the top of a report: is it learning, and was it on time?"""

import math
from typing import Literal, NamedTuple

import numpy as np

from midstride.reports.evidence import Evidence, reward_rates, split_wild
from midstride.reports.formats import duration, number, percent
from midstride.runtime.arrays import Array
from midstride.runtime.recording.overview import BUCKETS

_LEAST_EPISODES = 6
_LEAST_BUCKETS = 16
_CLEAR_STANDARD_ERRORS = 3.0
_FEW_VALUES = 5


class Verdict(NamedTuple):
    tone: Literal["good", "unsure", "bad"]
    answer: str
    """A word or a few."""
    evidence: str


def is_it_learning(run: Evidence) -> Verdict:
    """Only what came after the last change of the user's code counts: the reward may have been another before."""
    if run.summary and not run.summary["updates"]:
        waiting = run.summary.get("waiting")
        return Verdict(
            "bad", "Not yet.", "The learner has made no updates" + (f": it is {waiting}." if waiting else ".")
        )
    if not run.count("code_changes"):
        return _trend(run.episodes, reward_rates(run))
    rates = reward_rates(run, points=BUCKETS)
    rates = rates[rates[:, 0] > _code_changed_s(run)]
    tone, answer, evidence = _trend(run.episodes[int(run.count("episodes_at_code_change")) :], rates)
    return Verdict(tone, answer, f"{evidence} Only what came after the code changed is judged.")


def _code_changed_s(run: Evidence) -> float:
    """The middle of the last of the overview's buckets that may hold steps from before the change."""
    seconds, steps = run.series("count.steps", "sum")
    after = run.count("steps") - run.count("steps_at_code_change")
    earlier = seconds[np.cumsum(steps[::-1])[::-1] > after]
    return float(earlier.max(initial=0))


def _trend(episodes: Array, rates: Array) -> Verdict:
    """Compare the last quarter with the opening: by returns, or by reward per second if episodes hardly ever end.

    Both arguments are rows of (world time, value).
    """
    episodic = len(episodes) >= _LEAST_EPISODES
    rows, _ = split_wild(episodes if episodic else rates)
    values = rows[:, 1]
    if not episodic and (len(values) < _LEAST_BUCKETS or len(episodes) > 1):
        returns = ", ".join(map(number, episodes[:, 1]))
        so_far = f"The returns so far are {returns}." if returns else "No episode has ended."
        return Verdict("unsure", "Too soon to say.", so_far)
    if np.ptp(values) == 0:
        measure = "return" if episodic else "reward per second"
        return Verdict("bad", "No.", f"The {measure} has been {number(values[0])} throughout.")

    quarter = max(len(values) // 4, 3)
    rises = _rises(values, quarter)
    clear = _CLEAR_STANDARD_ERRORS + 12 / (len(values) - 2)  # few values say little about their own noise
    opening = max((size for size, rise in rises.items() if rise > clear), default=quarter)

    before = number(values[:opening].mean())
    after = number(values[-quarter:].mean())
    if episodic:
        what = "The mean return"
        first = f"{opening:,} episodes" if opening > 1 else "episode"
        change = f"{before} in the first {first} to {after} in the last {quarter:,}."
    else:
        what = "The reward per second"
        change = f"{before} at the start to {after} in the last quarter."
    if rises[opening] > clear:
        return Verdict("good", "Yes.", f"{what} rose from {change}")
    if rises[opening] < -clear:
        return Verdict("bad", "No.", f"{what} fell from {change}")
    return Verdict("unsure", "Not clearly.", f"{what} went from {change} That is within its noise.")


def _rises(values: Array, quarter: int) -> dict[int, float]:
    """By length of opening, how many standard errors the mean of the last `quarter` values lies above the opening's.

    Several lengths are tried, since learning may be over early.
    """
    late = values[-quarter:]
    variance = _noise_variance(values, late)
    lengths = (1,) if quarter <= _FEW_VALUES else (5, 20, 100, 1000)
    openings = [size for size in lengths if size < quarter] + [quarter]
    return {
        size: (late.mean() - values[:size].mean()) / math.sqrt(variance * (1 / size + 1 / quarter)) for size in openings
    }


def _noise_variance(values: Array, late: Array) -> float:
    """Of one value about the trend, enlarged as for an AR(1) process: neighbours that are alike count for less."""
    squared_steps = np.sort(np.diff(values) ** 2)[:-1]  # the largest may be the learning itself
    variance = max(late.var(ddof=1), squared_steps.mean() / 2, 1e-6 * values.var())
    correlation = 0.0
    if late.var() and len(late) > _FEW_VALUES:
        correlation = np.clip(1 - np.mean(np.diff(late) ** 2) / (2 * late.var()), 0, 0.9)
    return float(variance * (1 + correlation) / (1 - correlation))


def was_it_on_time(run: Evidence) -> Verdict:
    share = run.summary.get("on_time")
    if share is None:
        return Verdict("unsure", "Not known.", "No decision has been measured.")
    reaction = run.summary["reaction_us"]
    text = f"{percent(share)} of decisions were on time ({run.summary['missed']:,} missed)."
    if reaction["p50"] is not None:
        half, most = (duration(reaction[name] / 1e6) for name in ("p50", "p99"))
        text += f" Half of the commands came within {half} of their reading, and 99% within {most}."
    if causes := missed_causes(run):
        text += f" Most misses: {max(causes, key=lambda cause: causes[cause]).lower()}."
    if run.setting("run", "clock") == "virtual":
        text += " These times are modelled, on the virtual clock."
    if share >= 0.99:
        return Verdict("good", "Yes.", text)
    if share >= 0.9:
        return Verdict("unsure", "Mostly.", text)
    return Verdict("bad", "No.", text)


def missed_causes(run: Evidence) -> dict[str, float]:
    causes = {
        "The world's loop was late, and skipped the tick": run.count("ticks_skipped"),
        "The command had expired when it came": run.count("commands_expired"),
        "The command was not a finite action": run.count("commands_refused"),
    }
    missed = run.summary.get("missed", 0)
    causes["The agent answered late, or not at all"] = missed - sum(causes.values())
    return {cause: count for cause, count in causes.items() if count > 0 and missed}
