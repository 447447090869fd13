"""Reads what a report needs from a run's folder, and notes any file that is missing or damaged."""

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
from typing import Literal, TypeVar

import numpy as np

from midstride.runtime.arrays import Array
from midstride.runtime.durations import SECOND, parse_seconds
from midstride.runtime.errors import BadInput
from midstride.runtime.json_types import Parsed, Tables
from midstride.runtime.recording.mcap_files import Records
from midstride.runtime.recording.overview import Overview
from midstride.runtime.storage.files import Damaged
from midstride.runtime.storage.outliers import wild_places
from midstride.runtime.storage.run_folder import (
    EPISODES,
    EVALUATIONS,
    EVENTS,
    EXPERIMENT,
    OVERVIEW,
    RECORDING,
    SUMMARY,
    read_summary,
)

Contents = TypeVar("Contents")
_ROW = re.compile(r"^(?:-?\d+\.?\d*(?:e[-+]?\d+)?,){4}-?\d+\.?\d*(?:e[-+]?\d+)?\r?$", re.MULTILINE)
"""A whole line of episodes.csv: five numbers."""


@dataclass
class Evidence:
    """One run, as far as its folder could be read. What could not is left empty."""

    name: str
    experiment: str = ""
    tables: Tables = field(default_factory=dict)
    summary: Parsed = field(default_factory=dict)
    episodes: Array = field(default_factory=lambda: np.empty((0, 2)))
    evaluations: Array = field(default_factory=lambda: np.empty((0, 2)))
    """Each row is the world time at an episode's end, and its return."""
    events: list[tuple[float, str]] = field(default_factory=list)
    overview: Overview = field(default_factory=Overview)
    troubles: list[str] = field(default_factory=list)
    """What could not be read."""
    unrecorded_s: float = 0.0
    """How much of the run's start the recording lacks. Infinite if all of it was dropped."""

    def setting(self, table: str, key: str) -> object:
        values = self.tables.get(table)
        return values.get(key) if isinstance(values, dict) else None

    def seconds(self, table: str, key: str) -> float | None:
        value = self.setting(table, key)
        if isinstance(value, str):
            with suppress(BadInput):
                return parse_seconds(value)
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
        """World seconds, and the ratio of two counts then, in at most `points`. A ratio to `world_ns` is per second."""
        if f"count.{above}" not in self.overview.series or f"count.{below}" not in self.overview.series:
            return np.empty(0), np.empty(0)
        tops, bottoms = (self.overview.series[f"count.{name}"][0] for name in (above, below))
        used = int(np.flatnonzero(bottoms).max(initial=0)) + 1
        buckets_per_point = math.ceil(used / points)
        starts = np.arange(0, used, buckets_per_point)
        middles = (starts + np.minimum(starts + buckets_per_point, used)) / 2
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

    def attempt(file: str, read: Callable[[Path], Contents], default: Contents, needed: bool = True) -> Contents:
        try:
            return read(folder / file)
        except BadInput:
            raise
        except FileNotFoundError:
            if needed:
                run.troubles.append(f"{file} is missing.")
        except (OSError, ValueError, TypeError, LookupError, AttributeError, Damaged):
            run.troubles.append(f"{file} is damaged.")
        return default

    run.summary = attempt(SUMMARY, _summary, run.summary)
    run.overview = attempt(OVERVIEW, lambda _: Overview.read(folder), run.overview)
    run.experiment = attempt(EXPERIMENT, lambda path: path.read_text("utf-8-sig"), run.experiment)
    run.tables = attempt(EXPERIMENT, lambda _: tomllib.loads(run.experiment), run.tables)
    run.events = attempt(EVENTS, _events, run.events, needed=False)
    run.episodes = attempt(EPISODES, lambda path: _episodes(path, run.troubles), run.episodes)
    run.evaluations = attempt(EVALUATIONS, lambda path: _episodes(path, run.troubles), run.evaluations, needed=False)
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


def _summary(path: Path) -> Parsed:
    """Raises if the file is missing, or if any figure that the report uses is missing or no number."""
    summary: Parsed = read_summary(path.parent) or json.loads(path.read_bytes())  # the second raises the reason
    figures = [summary[key] for key in ("steps", "episodes", "updates", "world_seconds", "wall_seconds", "missed")]
    figures += [
        summary["on_time"] or 0,
        *summary["counts"].values(),
        *(summary["reaction_us"][p] or 0 for p in ("p50", "p99")),
    ]
    if best := summary.get("best"):
        figures += [best["world_seconds"], best["score"], len(best["measure"])]
    figures += [worker["restarts"] for worker in summary["workers"].values()]
    if not all(isinstance(figure, int | float) for figure in figures):
        raise TypeError("a figure is no number")
    return summary


def _episodes(path: Path, troubles: list[str]) -> Array:
    """Rows of world time and return."""
    below_header = path.read_text("utf-8-sig", errors="replace").partition("\n")[2]
    text = below_header.rpartition("\n")[0]  # a kill may have left half a line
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
