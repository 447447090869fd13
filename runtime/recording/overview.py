"""A whole run in a bounded space, for its report: series over world time, distributions, and a few cycles.

It is kept as the run goes, so it outlives the trimming of the recording, and a report costs the same at any length.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from midstride.runtime.arrays import Array
from midstride.runtime.durations import SECOND, Nanos
from midstride.runtime.errors import BadInput, check_format
from midstride.runtime.messages import Command, Observation
from midstride.runtime.node import Plan
from midstride.runtime.recording.trace import CALL_COLUMNS, KINDS, SEND_COLUMNS, node_names, sender_names, untable
from midstride.runtime.storage.files import Damaged
from midstride.runtime.storage.metrics import Histogram
from midstride.runtime.storage.store import OVERVIEW

FORMAT = 1
BUCKETS = 512
_MOST_SERIES = 200


class Overview:
    """Buckets double in width whenever the run outgrows them."""

    def __init__(self, saved: Mapping[str, Any] | None = None) -> None:
        saved = saved or {}
        self.width_ns: Nanos = int(saved.get("width_ns", SECOND // 4))
        self.series: dict[str, Array] = {}
        """For each bucket, by name: the sum of the values, their number, and the largest."""
        for name, rows in saved.get("series", {}).items():
            self._series(name)[:, : len(rows[0])] = rows
        self.timings: dict[str, Histogram] = defaultdict(Histogram)
        self.timings.update({name: Histogram(bins) for name, bins in saved.get("timings", {}).items()})
        self.holds = Counter({int(periods): int(count) for periods, count in saved.get("holds", {}).items()})
        self.busy_ns: Counter[str] = Counter(saved.get("busy_ns"))
        """By node, the time in all its recorded calls."""
        self.timeline: dict[str, Any] = dict(saved.get("timeline", {}))

    @classmethod
    def read(cls, folder: Path) -> "Overview":
        """Raises FileNotFoundError, Damaged, or BadInput for a newer format."""
        try:
            saved = json.loads((folder / OVERVIEW).read_bytes())
            check_format(folder, saved["format"], FORMAT)
            return cls(saved)
        except BadInput:
            raise
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise Damaged(f"{OVERVIEW} is damaged") from error

    def add(self, world_ns: Nanos, values: Mapping[str, float]) -> None:
        while world_ns >= self.width_ns * BUCKETS:
            self.width_ns *= 2
            for rows in self.series.values():
                left, right = rows[:, ::2], rows[:, 1::2]
                largest = np.where(left[1] * right[1], np.maximum(left[2], right[2]), left[2] + right[2])
                rows[:, : BUCKETS // 2], rows[:, BUCKETS // 2 :] = [*(left + right)[:2], largest], 0
        bucket = world_ns // self.width_ns
        for name, value in values.items():
            if name in self.series or len(self.series) < _MOST_SERIES:
                rows = self._series(name)
                total, count, largest = rows[:, bucket].tolist()
                rows[:, bucket] = total + value, count + 1, max(largest, value) if count else value

    def save(self) -> dict[str, Any]:
        used = max((np.flatnonzero(rows[1])[-1] + 1 for rows in self.series.values()), default=0)
        return {
            "format": FORMAT,
            "width_ns": self.width_ns,
            "series": {name: rows[:, :used].tolist() for name, rows in self.series.items()},
            "timings": {name: histogram.save() for name, histogram in self.timings.items()},
            "holds": self.holds,
            "busy_ns": self.busy_ns,
            "timeline": self.timeline,
        }

    def _series(self, name: str) -> Array:
        if name not in self.series:
            self.series[name] = np.zeros((3, BUCKETS))
        return self.series[name]


_LONGEST_LINK_NS = 60 * SECOND
_CYCLES, _MOST_BARS = 4, 400


class TimingAnalysis:
    """Adds what tapes show to an overview.

    A reading's `read_ns` travels with all that is computed from it, so it ties a cycle's calls together. The
    timings are named `in.NODE`, from the first call for a reading until the node's answer leaves, and `to.NODE`,
    from the sending of that call's input until the call. `in.world` follows the read, and `in.device` is the write.
    """

    def __init__(self, overview: Overview, plan: Plan, period_ns: Nanos) -> None:
        self._overview, self._plan, self._period_ns = overview, plan, period_ns
        self._nodes, self._senders = node_names(plan), sender_names(plan)
        self._makers = {
            KINDS.index(kind): index
            for index, name in enumerate(self._nodes)
            if index
            for kind in plan.nodes[name].outputs
        }
        self._world, self._command = self._makers[KINDS.index(Observation)], KINDS.index(Command)
        self._hosts: dict[str, str] = {}
        self._begun: dict[tuple[int, int], tuple[Nanos, Nanos | None]] = {}
        self._recent: dict[str, list[dict[str, Array]]] = defaultdict(list)
        self._held = 0

    def add(self, tape: dict[str, Any]) -> None:
        self._hosts[tape["worker"]] = tape["host"]
        if commands := tape.get("commands"):
            self._count_holds(commands)
        if "calls" not in tape:
            return
        calls = untable(tape["calls"], CALL_COLUMNS)
        for node, busy_ns in enumerate(np.bincount(calls["node"], calls["ended_ns"] - calls["began_ns"]).tolist()):
            if busy_ns:
                self._overview.busy_ns[self._nodes[node]] += round(busy_ns)
        recent = self._recent[tape["worker"]]
        recent.append(calls)
        while len(recent) > 1 and calls["began_ns"][0] - recent[0]["ended_ns"][-1] > self._span_ns() * 2:
            del recent[0]
        self._split(tape, calls)

    def _span_ns(self) -> Nanos:
        return self._plan.beat_ns + 8 * _CYCLES * self._period_ns

    def _count_holds(self, commands: dict[str, Any]) -> None:
        holds, held = self._overview.holds, self._held
        for decided, action in zip(commands["decided"], commands["action"], strict=True):
            if decided and held:
                holds[held] += 1
            held = 1 if decided else held + (held > 0 and action is not None)
        self._held = held

    def _split(self, tape: dict[str, Any], calls: dict[str, Array]) -> None:
        timings: dict[str, list[Nanos]] = defaultdict(list)
        begun, names, cycles = self._begun, self._nodes, calls["read_ns"] != 0
        near = [self._hosts.get(sender) == tape["host"] for sender in self._senders]  # other hosts' clocks differ
        columns = ("node", "kind", "sender", "sent_ns", "read_ns", "began_ns", "ended_ns")
        for node, kind, sender, sent_ns, read_ns, began_ns, ended_ns in zip(
            *(calls[column][cycles].tolist() for column in columns), strict=True
        ):
            link_ns = began_ns - sent_ns if near[sender] and 0 <= began_ns - sent_ns < _LONGEST_LINK_NS else None
            if node == self._world:
                timings["in.device"].append(ended_ns - began_ns)
                timings["to.device"] += [link_ns] if link_ns is not None else []
            elif kind != self._command:
                begun.setdefault((node, read_ns), (began_ns, link_ns))
        if "sends" in tape:
            sends = untable(tape["sends"], SEND_COLUMNS)
            for kind, sent_ns, read_ns in zip(
                *(sends[key].tolist() for key in ("kind", "sent_ns", "read_ns")), strict=True
            ):
                if read_ns and (node := self._makers[kind]) == self._world:
                    timings["in.world"] += [sent_ns - read_ns] if sent_ns - read_ns < self._period_ns else []
                elif read_ns and (start := begun.pop((node, read_ns), None)):
                    timings[f"in.{names[node]}"].append(sent_ns - start[0])
                    timings[f"to.{names[node]}"] += [start[1]] if start[1] is not None else []
        if len(begun) > 10_000:  # readings that a node passed over
            self._begun = dict(list(begun.items())[-1000:])
        for name, durations_ns in timings.items():
            if durations_ns:
                self._overview.timings[name].add(durations_ns)

    def draw_timeline(self) -> None:
        """The latest few cycles that the tapes of all workers on the world's host cover."""
        home = self._plan.nodes[self._nodes[self._world]].worker
        joined = {
            worker: {column: np.concatenate([calls[column] for calls in recent]) for column in CALL_COLUMNS}
            for worker, recent in self._recent.items()
            if self._hosts[worker] == self._hosts.get(home)
        }
        if home not in joined:
            return
        answers = joined[home]["read_ns"] != 0
        answers &= joined[home]["node"] == self._world
        reads_ns, arrivals_ns = joined[home]["read_ns"][answers], joined[home]["ended_ns"][answers]
        ends_ns = [calls["ended_ns"][-1] for calls in joined.values()]
        covered = np.flatnonzero(arrivals_ns + self._period_ns <= min(ends_ns))
        if len(covered) < _CYCLES:
            return
        last = covered[-1]
        start_ns = int(reads_ns[last - _CYCLES + 1]) - self._period_ns // 8
        end_ns = max(int(arrivals_ns[last]) + self._period_ns // 8, int(reads_ns[last]) + self._period_ns * 7 // 8)
        lanes: dict[int, list[Any]] = {
            node: [] for node, name in enumerate(self._nodes) if node and self._plan.nodes[name].worker in joined
        }
        for calls in joined.values():
            shown = (calls["ended_ns"] >= start_ns) & (calls["began_ns"] <= end_ns) & (calls["node"] != 0)
            for node in np.unique(calls["node"][shown]).tolist():
                rows = np.flatnonzero(shown & (calls["node"] == node))
                began, ended = calls["began_ns"][rows] - start_ns, calls["ended_ns"][rows] - start_ns
                kinds = [KINDS[kind].__name__ if kind >= 0 else "" for kind in calls["kind"][rows].tolist()]
                bars = list(zip(began.tolist(), ended.tolist(), kinds, strict=True))
                lanes[node] = bars[:_MOST_BARS]
        cycles = np.array([reads_ns, arrivals_ns]).T[last - _CYCLES + 1 : last + 1] - start_ns
        self._overview.timeline = {
            "span_ns": end_ns - start_ns,
            "cycles": cycles.tolist(),
            "lanes": [
                {"node": (name := self._nodes[node]), "worker": self._plan.nodes[name].worker, "calls": lanes[node]}
                for node in sorted(lanes)
            ],
        }
