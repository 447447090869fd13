"""Joins a recording's observations and commands into one table, with a row for each reading."""

from collections import defaultdict
from typing import Any

import numpy as np

from midstride.runtime.arrays import Array, Arrays
from midstride.runtime.durations import SECOND, Nanos
from midstride.runtime.experience import AGENT, PERSON
from midstride.runtime.messages import INCARNATION_BITS, TERMINATED, TRUNCATED, Fields, Observation
from midstride.runtime.readings import SOLE_NAME, capture_time_ns, named_arrays
from midstride.runtime.recording.trace_format import BatchContents, sent_columns
from midstride.runtime.rewards import restarted

Nest = Any
"""An array, or dicts and tuples of them, whose first axes are equally long."""


def joined(parts: list[Nest], rows: Array | slice = slice(None)) -> Nest:
    """These rows of several nests, one after another."""
    if isinstance(parts[0], dict):
        return {key: joined([part[key] for part in parts], rows) for key in parts[0]}
    if isinstance(parts[0], tuple):
        return tuple(joined(list(column), rows) for column in zip(*parts, strict=True))
    return np.concatenate(parts)[rows]


def _stacked(column: Nest) -> Nest:
    """A list of nested values as a nest of arrays."""
    if isinstance(column, list) and isinstance(column[0], dict):
        return {key: _stacked([value[key] for value in column]) for key in column[0]}
    if isinstance(column, list) and isinstance(column[0], list):
        return tuple(_stacked(list(part)) for part in zip(*column, strict=True))
    return np.asarray(column)


class StepTable:
    """Give it a recording's batches and clocks in order, each with the number of its stretch."""

    def __init__(self) -> None:
        self._observations: dict[int, list[Fields]] = defaultdict(list)
        self._commands: dict[int, list[Fields]] = defaultdict(list)
        self._origins_ns: dict[tuple[int, int], Nanos] = {}
        self._raw_names: dict[int, list[str]] = defaultdict(list)

    def add_run(self, run: Fields) -> None:
        """A stretch's `/run` record, which comes before its batches."""
        self._raw_names[run["stretch"]] = [name for name, _ in run.get("device", {}).get("raw_channels", ())]

    def add_clock(self, stretch: int, incarnation: int, origin_ns: Nanos) -> None:
        """When world time was 0, on the clock of this incarnation of the world."""
        self._origins_ns[stretch, incarnation] = origin_ns

    def add(self, stretch: int, batch: BatchContents) -> None:
        for columns in sent_columns(batch, "observations").values():
            self._add_observations(self._observations[stretch], columns)
        self._commands[stretch] += sent_columns(batch, "commands").values()

    def columns(self) -> Fields:
        """As `Recording.steps`. Call it once."""
        stretches, values, episodes = [], [], 0
        for stretch, batches in self._observations.items():
            values += [batch.pop("value") for batch in batches]  # images may fill the memory, so are joined only once
            stretches.append(self._stretch_columns(stretch, joined(batches), episodes))
            episodes = int(stretches[-1]["episode"][-1])
        if not stretches:
            return {}
        columns: Fields = joined(stretches) | {"observation": joined(values)}
        if raw := self._raw_columns():
            columns["raw"] = raw
        return columns

    def _raw_columns(self) -> Arrays:
        """By channel. NaN in a stretch that lacks it, as one by an earlier release does."""
        names = dict.fromkeys(name for stretch in self._observations for name in self._raw_names[stretch])
        parts = []
        for stretch, batches in self._observations.items():
            rows = np.concatenate([batch["raw"] for batch in batches])
            known = dict(zip(self._raw_names[stretch], rows.T, strict=False))
            parts.append({name: known.get(name, np.full(len(rows), np.nan)) for name in names})
        columns: Arrays = joined(parts)
        return columns

    @staticmethod
    def _add_observations(batches: list[Fields], stored: Fields) -> None:
        """The world repeats an episode's last observation until it is acknowledged. It is kept once."""
        rows = len(stored["number"])
        columns = {name: [default] * rows for name, default in Observation._field_defaults.items()} | stored
        times = list(zip(columns.pop("captured_ns"), columns["read_ns"], strict=True))
        batch = {name: _stacked(column) for name, column in columns.items()}
        batch["captured_ns"] = {
            name: np.array([capture_time_ns(name, captured_ns, read_ns) for captured_ns, read_ns in times])
            for name in named_arrays(batch["value"])
        }
        fresh = np.diff(batch["tick_ns"], prepend=batches[-1]["tick_ns"][-1] if batches else -1) != 0
        if fresh.any():
            batches.append(batch if fresh.all() else joined([batch], fresh))

    def _stretch_columns(self, stretch: int, seen: Fields, episodes_before: int) -> Fields:
        begins = np.diff(seen["episode"], prepend=-1) != 0
        incarnations, where = np.unique(seen["episode"] >> INCARNATION_BITS, return_inverse=True)
        origins_ns = np.array([self._origins_ns.get((stretch, it), np.nan) for it in incarnations.tolist()])[where]
        captured = {name: (times_ns - origins_ns) / SECOND for name, times_ns in seen["captured_ns"].items()}
        totals, gaps = seen["reward_total"], seen["gaps"]
        anew = restarted(np.roll(totals, 1), totals, np.roll(gaps, 1), gaps)
        return {
            "world_seconds": (seen["tick_ns"] - origins_ns) / SECOND,
            "captured_seconds": captured[SOLE_NAME] if list(captured) == [SOLE_NAME] else captured,
            "episode": episodes_before + np.cumsum(begins),
            "reward": np.where(begins, 0.0, np.where(anew, totals, np.diff(totals, prepend=0))),
            "terminated": seen["ending"] == TERMINATED,
            "truncated": seen["ending"] == TRUNCATED,
            "greedy": seen["greedy"],
            "applied": seen["applied"],
            "acted_by": seen["acted_by"],
        } | self._answers(self._commands[stretch], seen)

    @staticmethod
    def _answers(batches: list[Fields], seen: Fields) -> Arrays:
        rows = {tick_ns: row for row, tick_ns in enumerate(seen["tick_ns"].tolist())}
        action = seen["applied"].copy()
        answered, decided = np.zeros((2, len(action)), bool)
        persons_last = sorted(batches, key=lambda batch: batch.get("acted_by", [AGENT])[0] == PERSON)
        for batch in persons_last:
            for tick_ns, chosen, fresh in zip(batch["tick_ns"], batch["action"], batch["decided"], strict=True):
                if chosen is not None and tick_ns in rows:
                    row = rows[tick_ns]
                    action[row] = chosen
                    answered[row] = True
                    decided[row] = fresh
        return {"answered": answered, "decided": decided, "action": action}
