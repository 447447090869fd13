"""`read`: a run's recording as numpy arrays."""

import json
import warnings
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from midstride.runtime.arrays import Array, Arrays
from midstride.runtime.durations import SECOND
from midstride.runtime.errors import BadInput
from midstride.runtime.messages import TERMINATED, TRUNCATED
from midstride.runtime.recording.mcap_files import RUN, TAPES, Records, missing_start
from midstride.runtime.recording.packing import unpack
from midstride.runtime.recording.trace import CALL_COLUMNS, untable
from midstride.runtime.rewards import restarted
from midstride.runtime.storage.files import Folder
from midstride.runtime.storage.store import RECORDING, read_summary

_INCARNATION_BITS = 40
"""An episode's number has the world's incarnation above these."""


@dataclass(frozen=True)
class Recording:
    """Each table is a dict of columns of equal length, oldest row first."""

    steps: dict[str, Any]
    """A row for each reading: `world_seconds`, `episode`, `observation`, `reward` since the row before, `terminated`,
    `truncated`, `greedy`, `applied` (the action in force), `answered`, `decided` and `action` (the one computed from
    this reading; the action in force where none was). A nested observation is a nest of arrays."""
    metrics: Arrays
    """A row for each beat of the world, as on `/metrics`. What was not known is NaN."""
    gauges: dict[str, Arrays]
    """By name, such as `learner.sigma`: `world_seconds` and `value`."""
    reactions_us: Array
    """Of every command that reached the world."""
    calls: dict[str, Arrays]
    """By node, a row for each call: `began_ns` and `ended_ns` on its host's clock, and the `kind` of its input."""
    damaged: list[str]
    """The files that could be read only in part."""
    missing_seconds: float = 0.0
    """How much world time is missing at the start. A recording drops its start to fit its bound, or the disk."""


def recorded(folder: Folder) -> Records:
    path = Path(folder).expanduser()
    records = Records(path / RECORDING)
    if not records.paths and read_summary(path).get("counts", {}).get("recording_trims"):
        raise BadInput(f"{path} has no recording left: it was dropped to leave room for checkpoints on a full disk.")
    if not records.paths:
        raise BadInput(f"{path} has no recording. Give the folder of a run that has begun, with run.recording on.")
    return records


def read(folder: Folder) -> Recording:
    """All that is left of the recording, also of a run that was killed or is still going."""
    records, run = recorded(folder), {}
    if missing_seconds := records.missing_seconds():
        warnings.warn(f"{folder}: {missing_start(missing_seconds)}", stacklevel=2)
    metrics, reactions_ns = [], [np.empty(0)]
    gauges: dict[str, list[tuple[float, float]]] = defaultdict(list)
    calls: dict[str, list[Arrays]] = defaultdict(list)
    observations: dict[int, list[Any]] = defaultdict(list)
    commands: dict[int, list[Any]] = defaultdict(list)
    origins_ns: dict[tuple[int, int], int] = {}
    for topic, world_ns, data in records:
        if topic == RUN:
            run = json.loads(data)
        elif topic == "/metrics":
            metrics.append(json.loads(data))
        elif topic == "/clock":
            clock = json.loads(data)
            origins_ns[run["stretch"], clock["incarnation"]] = clock["origin_ns"]
        elif topic == "/reactions":
            reactions_ns.append(unpack(data))
        elif topic.startswith("/gauges/"):
            gauges[topic.removeprefix("/gauges/")].append((world_ns / SECOND, json.loads(data)["value"]))
        elif topic == TAPES:
            tape = unpack(data)
            if "observations" in tape:
                _add_observations(observations[run["stretch"]], tape["observations"])
            if "commands" in tape:
                commands[run["stretch"]].append(tape["commands"])
            if "calls" in tape:
                _add_calls(calls, untable(tape["calls"], CALL_COLUMNS), run)
    names = dict.fromkeys(name for row in metrics for name in row)
    return Recording(
        _steps(observations, commands, origins_ns),
        {name: np.array([row.get(name, np.nan) for row in metrics]) for name in names},
        {name: dict(zip(("world_seconds", "value"), np.array(rows).T, strict=True)) for name, rows in gauges.items()},
        np.concatenate(reactions_ns) / 1e3,
        {node: _joined(parts) for node, parts in calls.items()},
        records.damaged,
        missing_seconds,
    )


def _add_calls(calls: dict[str, list[Arrays]], table: Arrays, run: dict[str, Any]) -> None:
    kinds = np.array([*run["kinds"], ""])[table["kind"]]
    for node in np.unique(table["node"]).tolist():
        if node:
            rows = table["node"] == node
            columns = {"kind": kinds[rows], "began_ns": table["began_ns"][rows], "ended_ns": table["ended_ns"][rows]}
            calls[run["nodes"][node]].append(columns)


def _add_observations(batches: list[Any], columns: dict[str, Any]) -> None:
    """An ending is repeated until it is answered, and is kept once."""
    batch = {name: _stacked(column) for name, column in columns.items()}
    fresh = np.diff(batch["tick_ns"], prepend=batches[-1]["tick_ns"][-1] if batches else -1) != 0
    if fresh.any():
        batches.append(batch if fresh.all() else _joined([batch], fresh))


def _stacked(column: Any) -> Any:
    """A list of nested values as a nest of arrays."""
    if isinstance(column, list) and isinstance(first := column[0], dict):
        return {key: _stacked([value[key] for value in column]) for key in first}
    if isinstance(column, list) and isinstance(first, list):
        return tuple(_stacked(list(part)) for part in zip(*column, strict=True))
    return np.asarray(column)


def _joined(parts: list[Any], rows: Any = slice(None)) -> Any:
    """These rows of several nests of arrays, one after another."""
    if isinstance(parts[0], dict):
        return {key: _joined([part[key] for part in parts], rows) for key in parts[0]}
    if isinstance(parts[0], tuple):
        return tuple(_joined(list(column), rows) for column in zip(*parts, strict=True))
    return np.concatenate(parts)[rows]


def _steps(
    observations: dict[int, list[Any]], commands: dict[int, list[Any]], origins_ns: dict[tuple[int, int], int]
) -> dict[str, Any]:
    stretches, values, episodes = [], [], 0
    for stretch, batches in observations.items():
        values += [batch.pop("value") for batch in batches]  # images may fill the memory, so they are joined only once
        seen = _joined(batches)
        begins = np.diff(seen["episode"], prepend=-1) != 0
        incarnations, where = np.unique(seen["episode"] >> _INCARNATION_BITS, return_inverse=True)
        origins = np.array([origins_ns.get((stretch, number), np.nan) for number in incarnations.tolist()])
        action, answered, decided = seen["applied"].copy(), *np.zeros((2, len(begins)), bool)
        rows = dict(zip(seen["tick_ns"].tolist(), range(len(begins)), strict=True))
        for batch in commands[stretch]:
            for tick_ns, chosen, fresh in zip(batch["tick_ns"], batch["action"], batch["decided"], strict=True):
                if chosen is not None and (row := rows.get(tick_ns)) is not None:
                    action[row], answered[row], decided[row] = chosen, True, fresh
        totals, gaps = seen["reward_total"], seen["gaps"]
        anew = restarted(np.roll(totals, 1), totals, np.roll(gaps, 1), gaps)
        reward = np.where(begins, 0.0, np.where(anew, totals, np.diff(totals, prepend=0)))
        stretches.append(
            {
                "world_seconds": (seen["tick_ns"] - origins[where]) / SECOND,
                "episode": episodes + np.cumsum(begins),
                "reward": reward,
                "terminated": seen["ending"] == TERMINATED,
                "truncated": seen["ending"] == TRUNCATED,
                "greedy": seen["greedy"],
                "applied": seen["applied"],
                "answered": answered,
                "decided": decided,
                "action": action,
            }
        )
        episodes += int(begins.sum())
    return _joined(stretches) | {"observation": _joined(values)} if stretches else {}
