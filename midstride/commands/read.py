"""`read`: a run's recording as numpy arrays."""

import warnings
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from midstride.runtime.arrays import Array, Arrays
from midstride.runtime.durations import SECOND
from midstride.runtime.errors import BadInput
from midstride.runtime.json_types import Parsed
from midstride.runtime.recording.mcap_files import RUN, TRACES, Records, missing_start
from midstride.runtime.recording.reading.records import decoded
from midstride.runtime.recording.reading.steps import StepTable, joined
from midstride.runtime.recording.trace_format import CALL_COLUMNS, unpack_table
from midstride.runtime.storage.files import Folder
from midstride.runtime.storage.run_folder import RECORDING, read_summary


@dataclass(frozen=True)
class Recording:
    """Each table is a dict of columns of equal length, oldest row first."""

    steps: dict[str, Any]
    """A row for each reading: `world_seconds`, `episode`, `observation`, `captured_seconds`, `reward` since the row
    before, `terminated`, `truncated`, `greedy`, `applied` (the action in force), `acted_by` (who gave it), `answered`,
    `decided` and `action` (the answer to this reading, a person's before the agent's; the action in force where there
    was none). A nested observation is a nest of arrays, and its capture times are a dict by the arrays' names.
    A robot's also has `raw`: each of its channels by name, whatever the agent observed, and the task's goal."""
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
    records = recorded(folder)
    missing_seconds = records.missing_seconds()
    if missing_seconds:
        warnings.warn(f"{folder}: {missing_start(missing_seconds)}", stacklevel=2)
    run: Parsed = {}
    steps = StepTable()
    metrics: list[Parsed] = []
    reactions_ns = [np.empty(0)]
    gauges: dict[str, list[tuple[float, float]]] = defaultdict(list)
    calls: dict[str, list[Arrays]] = defaultdict(list)
    for topic, world_ns, value in decoded(records):
        if topic == RUN:
            run = value
            steps.add_run(run)
        elif topic == "/metrics":
            metrics.append(value)
        elif topic == "/clock":
            steps.add_clock(run["stretch"], value["incarnation"], value["origin_ns"])
        elif topic == "/reactions":
            reactions_ns.append(value)
        elif topic.startswith("/gauges/"):
            gauges[topic.removeprefix("/gauges/")].append((world_ns / SECOND, value["value"]))
        elif topic == TRACES:
            steps.add(run["stretch"], value)
            if "calls" in value:
                _add_calls(calls, unpack_table(value["calls"], CALL_COLUMNS), run)
    names = dict.fromkeys(name for row in metrics for name in row)
    return Recording(
        steps.columns(),
        {name: np.array([row.get(name, np.nan) for row in metrics]) for name in names},
        {name: dict(zip(("world_seconds", "value"), np.array(rows).T, strict=True)) for name, rows in gauges.items()},
        np.concatenate(reactions_ns) / 1e3,
        {node: joined(parts) for node, parts in calls.items()},
        records.damaged,
        missing_seconds,
    )


def _add_calls(calls: dict[str, list[Arrays]], table: Arrays, run: Parsed) -> None:
    kinds = np.array([*run["kinds"], ""])[table["topic"]]  # a timer's topic is -1
    for node in np.unique(table["node"]).tolist():
        if node:
            rows = table["node"] == node
            columns = {"kind": kinds[rows], "began_ns": table["began_ns"][rows], "ended_ns": table["ended_ns"][rows]}
            calls[run["nodes"][node]].append(columns)
