"""Whatever can be read of a run's folder, and the two verdicts on it."""

import io
import json
import math
import re
import tomllib
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from midstride.reports.charts import duration, number
from midstride.runtime.arrays import Array
from midstride.runtime.durations import SECOND, parse_seconds
from midstride.runtime.errors import BadInput
from midstride.runtime.recording.mcap_files import Records
from midstride.runtime.recording.overview import BUCKETS, Overview
from midstride.runtime.storage.files import Damaged
from midstride.runtime.storage.outliers import wild_places
from midstride.runtime.storage.store import (
    EPISODES,
    EVALUATIONS,
    EVENTS,
    EXPERIMENT,
    OVERVIEW,
    RECORDING,
    SUMMARY,
    read_summary,
)

Verdict = tuple[Literal["good", "unsure", "bad"], str, str]
"""A tone, a short answer, and the evidence."""
_ROW = re.compile(r"^(?:-?\d+\.?\d*(?:e[-+]?\d+)?,){4}-?\d+\.?\d*(?:e[-+]?\d+)?\r?$", re.MULTILINE)
_LEAST_EPISODES, _LEAST_BUCKETS, _CLEAR = 6, 16, 3.0


@dataclass
class Evidence:
    name: str
    experiment: str = ""
    tables: dict[str, Any] = field(default_factory=dict)
    summary: dict[str, Any] = field(default_factory=dict)
    episodes: Array = field(default_factory=lambda: np.empty((0, 2)))
    evaluations: Array = field(default_factory=lambda: np.empty((0, 2)))
    """Each row is the world time at an episode's end, and its return."""
    events: list[tuple[float, str]] = field(default_factory=list)
    overview: Overview = field(default_factory=Overview)
    troubles: list[str] = field(default_factory=list)
    """What could not be read."""
    unrecorded_s: float = 0.0
    """How much of the run's start the recording lacks. Infinite if all of it was dropped."""

    def setting(self, table: str, key: str) -> Any:
        values = self.tables.get(table)
        return values.get(key) if isinstance(values, dict) else None

    def seconds(self, table: str, key: str) -> float | None:
        with suppress(BadInput):
            return parse_seconds(self.setting(table, key))
        return None

    def count(self, name: str) -> float:
        return float(self.summary.get("counts", {}).get(name, 0))

    def series(self, name: str, how: Literal["sum", "mean", "max"] = "mean") -> tuple[Array, Array]:
        """World seconds and values, for the buckets that have any."""
        total, count, largest = self.overview.series.get(name, np.zeros((3, 0)))
        used = count > 0
        values = {"sum": total, "mean": total / np.maximum(count, 1), "max": largest}[how]
        return (np.flatnonzero(used) + 0.5) * self.overview.width_ns / SECOND, values[used]

    def ratio(self, above: str, below: str = "world_ns", points: int = 128) -> tuple[Array, Array]:
        """Of two counts over world time, in at most this many points. A ratio to `world_ns` is per second."""
        if f"count.{above}" not in self.overview.series or f"count.{below}" not in self.overview.series:
            return np.empty(0), np.empty(0)
        tops, bottoms = (self.overview.series[f"count.{name}"][0] for name in (above, below))
        used = int(np.flatnonzero(bottoms).max(initial=0)) + 1
        starts = np.arange(0, used, -(-used // points))
        middles = (starts + np.minimum(starts + -(-used // points), used)) / 2
        tops, bottoms = np.add.reduceat(tops[:used], starts), np.add.reduceat(bottoms[:used], starts)
        enough = bottoms > bottoms.max() / 4  # the last bucket may hold only a moment
        values = tops[enough] / bottoms[enough] * (SECOND if below == "world_ns" else 1)
        return middles[enough] * self.overview.width_ns / SECOND, values


def gather(folder: Path, name: str) -> Evidence:
    """Raises BadInput if there is nothing to show, or the format is newer."""
    if not any((folder / file).is_file() for file in (EXPERIMENT, SUMMARY, EPISODES, OVERVIEW)):
        what = "holds no run" if folder.is_dir() else "is not a folder"
        raise BadInput(f"{folder} {what}. Give the folder that `run` named.")
    run = Evidence(name)

    def attempt(file: str, read: Callable[[], Any], needed: bool = True) -> Any:
        try:
            return read()
        except BadInput:
            raise
        except FileNotFoundError:
            run.troubles += [f"{file} is missing."] * needed
        except (OSError, ValueError, TypeError, LookupError, AttributeError, Damaged):
            run.troubles.append(f"{file} is damaged.")
        return None

    run.summary = attempt(SUMMARY, lambda: _summary(folder)) or {}
    run.overview = attempt(OVERVIEW, lambda: Overview.read(folder)) or run.overview
    run.experiment = attempt(EXPERIMENT, lambda: (folder / EXPERIMENT).read_text("utf-8-sig")) or ""
    run.tables = attempt(EXPERIMENT, lambda: tomllib.loads(run.experiment)) or {}
    run.events = attempt(EVENTS, lambda: _events(folder / EVENTS), needed=False) or []
    for file, attribute in ((EPISODES, "episodes"), (EVALUATIONS, "evaluations")):
        rows = attempt(file, lambda file=file: _episodes(folder / file, run.troubles), file == EPISODES)  # type: ignore[misc]
        if rows is not None:
            setattr(run, attribute, rows)
    with suppress(OSError, BadInput):  # the report needs nothing else of the recording
        records = Records(folder / RECORDING)
        run.unrecorded_s = math.inf if run.count("recording_trims") and not records.paths else records.missing_seconds()
    return run


def split_wild(rows: Array) -> tuple[Array, Array]:
    """Rows of (time, value) without the few wild ones, which would swamp a mean or an axis, and the wild values."""
    places = sorted(wild_places(rows[:, 1]))
    return np.delete(rows, places, axis=0), rows[places, 1]


def reward_rates(run: Evidence, points: int = 128) -> Array:
    """Rows of world time and reward per second."""
    return np.column_stack(run.ratio("reward", points=points))


def _summary(folder: Path) -> dict[str, Any]:
    summary = read_summary(folder) or json.loads((folder / SUMMARY).read_bytes())  # which says what is wrong
    figures = [summary[key] for key in ("steps", "episodes", "updates", "world_seconds", "wall_seconds", "missed")]
    figures += [
        summary["on_time"] or 0,
        *summary["counts"].values(),
        *(summary["reaction_us"][p] or 0 for p in ("p50", "p99")),
    ]
    if best := summary.get("best"):
        figures += [best["world_seconds"], best["score"], len(best["measure"])]
    math.fsum([*figures, *(worker["restarts"] for worker in summary["workers"].values())])
    return summary


def _episodes(path: Path, troubles: list[str]) -> Array:
    text = path.read_text("utf-8-sig", errors="replace").partition("\n")[2].rpartition("\n")[0]
    with warnings.catch_warnings(action="ignore"):  # of a file with no rows
        try:
            rows = np.loadtxt(io.StringIO(text), delimiter=",", usecols=(1, 4), ndmin=2)
        except ValueError:
            troubles.append(f"Some lines of {path.name} are damaged, and left out.")
            rows = np.loadtxt(_ROW.findall(text), delimiter=",", usecols=(1, 4), ndmin=2)
    sound: Array = rows[np.isfinite(rows).all(axis=1)].reshape(-1, 2)
    return sound


def _events(path: Path) -> list[tuple[float, str]]:
    events = []
    for line in path.read_bytes().splitlines():
        with suppress(ValueError, LookupError, TypeError):
            event = json.loads(line)
            events.append((float(event["world_seconds"]), str(event["text"])))
    return events


def is_it_learning(run: Evidence) -> Verdict:
    """Only what came after the last change of the user's code counts: the reward may have been another before."""
    if run.summary and not run.summary["updates"]:
        waiting = run.summary.get("waiting")
        return "bad", "Not yet.", "The learner has made no updates" + (f": it is {waiting}." if waiting else ".")
    if not run.count("code_changes"):
        return _trend(run.episodes, reward_rates(run))
    rates = reward_rates(run, points=BUCKETS)
    rates = rates[rates[:, 0] > _code_changed_s(run)]
    tone, answer, evidence = _trend(run.episodes[int(run.count("episodes_at_code_change")) :], rates)
    return tone, answer, f"{evidence} Only what came after the code changed is judged."


def _code_changed_s(run: Evidence) -> float:
    """The middle of the last of the overview's buckets that may hold steps from before the change."""
    seconds, steps = run.series("count.steps", "sum")
    after = run.count("steps") - run.count("steps_at_code_change")
    earlier = seconds[np.cumsum(steps[::-1])[::-1] > after]
    return float(earlier.max(initial=0))


def _trend(episodes: Array, rates: Array) -> Verdict:
    """The last quarter is compared with openings of several lengths, since learning may be over early."""
    episodic = len(episodes) >= _LEAST_EPISODES
    values = split_wild(episodes if episodic else rates)[0][:, 1]
    if not episodic and (len(values) < _LEAST_BUCKETS or len(episodes) > 1):
        returns = ", ".join(map(number, episodes[:, 1]))
        return (
            "unsure",
            "Too soon to say.",
            f"The returns so far are {returns}." if returns else "No episode has ended.",
        )
    late = values[-(quarter := max(len(values) // 4, 3)) :]
    if np.ptp(values) == 0:
        return (
            "bad",
            "No.",
            f"The {'return' if episodic else 'reward per second'} has been {number(values[0])} throughout.",
        )
    steps = np.sort(np.diff(values) ** 2)[:-1]  # the largest may be the learning itself
    alike = min(max(1 - np.mean(np.diff(late) ** 2) / (2 * late.var()), 0), 0.9) if late.var() and quarter > 5 else 0
    variance = max(late.var(ddof=1), steps.mean() / 2, 1e-6 * values.var())
    variance *= (1 + alike) / (1 - alike)  # neighbours that are alike count for less
    scores = {
        size: (late.mean() - values[:size].mean()) / math.sqrt(variance * (1 / size + 1 / quarter))
        for size in [
            *(size for size in (1, 5, 20, 100, 1000) if size < quarter and (size > 1 or quarter <= 5)),
            quarter,
        ]
    }
    clear = _CLEAR + 12 / (len(values) - 2)  # few values say little about their own noise
    size = next((size for size in reversed(scores) if scores[size] > clear), quarter)
    before, after = number(values[:size].mean()), number(late.mean())
    if episodic:
        opening = f"{size:,} episodes" if size > 1 else "episode"
        change = f"{before} in the first {opening} to {after} in the last {quarter:,}."
    else:
        change = f"{before} at the start to {after} in the last quarter."
    what = "The mean return" if episodic else "The reward per second"
    if scores[size] > clear:
        return "good", "Yes.", f"{what} rose from {change}"
    if scores[size] < -clear:
        return "bad", "No.", f"{what} fell from {change}"
    return "unsure", "Not clearly.", f"{what} went from {change} That is within its noise."


def was_it_on_time(run: Evidence) -> Verdict:
    if (share := run.summary.get("on_time")) is None:
        return "unsure", "Not known.", "No decision has been measured."
    reaction = run.summary["reaction_us"]
    text = f"{percent(share)} of decisions were on time ({run.summary['missed']:,} missed)."
    if reaction["p50"] is not None:
        half, most = (duration(reaction[name] / 1e6) for name in ("p50", "p99"))
        text += f" Half of the commands came within {half} of their reading, and 99% within {most}."
    if causes := missed_causes(run):
        text += f" Most misses: {max(causes, key=lambda cause: causes[cause]).lower()}."
    if run.setting("run", "clock") == "virtual":
        text += " These times are modelled, on the virtual clock."
    return (
        ("good", "Yes.", text)
        if share >= 0.99
        else ("unsure", "Mostly.", text)
        if share >= 0.9
        else ("bad", "No.", text)
    )


def missed_causes(run: Evidence) -> dict[str, float]:
    causes = {
        "The world's loop was late, and skipped the tick": run.count("ticks_skipped"),
        "The command had expired when it came": run.count("commands_expired"),
        "The command was not a finite action": run.count("commands_refused"),
    }
    missed = run.summary.get("missed", 0)
    causes["The agent answered late, or not at all"] = missed - sum(causes.values())
    return {cause: count for cause, count in causes.items() if count > 0 and missed}


def percent(share: float) -> str:
    """Rounded down, so that only all is 100%."""
    return f"{math.floor(share * 1e4 + 1e-9) / 100:g}%"
