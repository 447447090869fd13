"""Works out from the workers' traces where a cycle's time goes, for the report."""

from collections import defaultdict

import numpy as np

from midstride.runtime.arrays import Array, Arrays
from midstride.runtime.durations import SECOND, Nanos
from midstride.runtime.experience import AGENT
from midstride.runtime.messages import Fields
from midstride.runtime.node import Plan
from midstride.runtime.recording.overview import Overview
from midstride.runtime.recording.trace_format import (
    CALL_COLUMNS,
    NO_TOPIC,
    SEND_COLUMNS,
    BatchContents,
    Names,
    sent_columns,
    unpack_table,
)

_LONGEST_LINK_NS = 60 * SECOND
_CYCLES_DRAWN = 4
_MOST_BARS = 400

_Timings = dict[str, list[Nanos]]


class TimingAnalysis:
    """Adds what traces show to an overview.

    A reading's `read_ns` travels with all that is computed from it, so it ties a cycle's calls together. The
    timings are named `in.NODE`, from the first call for a reading until the node's answer leaves, and `to.NODE`,
    from the sending of that call's input until the call. `in.world` follows the read, and `in.device` is the write.
    """

    def __init__(self, overview: Overview, plan: Plan, period_ns: Nanos) -> None:
        self._overview = overview
        self._plan = plan
        self._period_ns = period_ns
        self._names = names = Names.of(plan)
        self._makers: dict[str, dict[int, int]] = defaultdict(dict)
        """By worker and topic, the first node that sends it."""
        for index, node in enumerate(names.nodes[1:], 1):
            for topic in plan.nodes[node].outputs:
                self._makers[plan.nodes[node].worker].setdefault(names.topics.index(topic), index)
        self._world = names.nodes.index("world")
        self._commands = names.topics.index("commands")
        self._hosts: dict[str, str] = {}
        self._begun: dict[tuple[int, Nanos], tuple[Nanos, Nanos | None]] = {}
        """By node and reading: when its first call began, and how long that call's input had travelled."""
        self._recent: dict[str, list[Arrays]] = defaultdict(list)
        self._held = 0

    def add(self, batch: BatchContents) -> None:
        self._hosts[batch["worker"]] = batch["host"]
        for commands in sent_columns(batch, "commands").values():
            if commands["acted_by"][0] == AGENT:
                self._count_holds(commands)
        if "calls" not in batch:
            return
        calls = unpack_table(batch["calls"], CALL_COLUMNS)
        for node, busy_ns in enumerate(np.bincount(calls["node"], calls["ended_ns"] - calls["began_ns"]).tolist()):
            if busy_ns:
                self._overview.busy_ns[self._names.nodes[node]] += round(busy_ns)
        self._remember(batch["worker"], calls)
        timings: _Timings = defaultdict(list)
        self._time_inputs(batch, calls, timings)
        if "sends" in batch:
            self._time_outputs(batch, timings)
        for name, durations_ns in timings.items():
            self._overview.timings[name].add(durations_ns)

    def draw_timeline(self) -> None:
        """The latest few cycles that the traces of all workers on the world's host cover."""
        home = self._plan.nodes["world"].worker
        by_worker = {
            worker: {column: np.concatenate([calls[column] for calls in recent]) for column in CALL_COLUMNS}
            for worker, recent in self._recent.items()
            if self._hosts[worker] == self._hosts.get(home)
        }
        if home not in by_worker:
            return
        commands = (by_worker[home]["read_ns"] != 0) & (by_worker[home]["node"] == self._world)
        cycles: Array = np.array([by_worker[home]["read_ns"][commands], by_worker[home]["ended_ns"][commands]]).T
        covered_ns = min(calls["ended_ns"][-1] for calls in by_worker.values())
        cycles = cycles[cycles[:, 1] + self._period_ns <= covered_ns][-_CYCLES_DRAWN:]
        if len(cycles) < _CYCLES_DRAWN:
            return
        last_read_ns, last_arrival_ns = cycles[-1].tolist()
        start_ns = int(cycles[0, 0]) - self._period_ns // 8
        end_ns = max(last_arrival_ns + self._period_ns // 8, last_read_ns + self._period_ns * 7 // 8)
        lanes = []
        for index, node in enumerate(self._names.nodes[1:], 1):
            worker = self._plan.nodes[node].worker
            if worker in by_worker:
                bars = self._bars(by_worker[worker], index, start_ns, end_ns)
                lanes.append({"node": node, "worker": worker, "calls": bars})
        self._overview.timeline = {"span_ns": end_ns - start_ns, "cycles": (cycles - start_ns).tolist(), "lanes": lanes}

    def _bars(self, calls: Arrays, node: int, start_ns: Nanos, end_ns: Nanos) -> list[tuple[Nanos, Nanos, str]]:
        shown = (calls["node"] == node) & (calls["ended_ns"] >= start_ns) & (calls["began_ns"] <= end_ns)
        columns = [calls[column][shown][:_MOST_BARS].tolist() for column in ("began_ns", "ended_ns", "topic")]
        return [
            (began_ns - start_ns, ended_ns - start_ns, "" if topic == NO_TOPIC else self._names.kinds[topic])
            for began_ns, ended_ns, topic in zip(*columns, strict=True)
        ]

    def _remember(self, worker: str, calls: Arrays) -> None:
        kept_ns = 2 * (self._plan.beat_ns + 8 * _CYCLES_DRAWN * self._period_ns)
        recent = self._recent[worker]
        recent.append(calls)
        while len(recent) > 1 and calls["began_ns"][0] - recent[0]["ended_ns"][-1] > kept_ns:
            del recent[0]

    def _count_holds(self, commands: Fields) -> None:
        holds, held = self._overview.holds, self._held
        for decided, action in zip(commands["decided"], commands["action"], strict=True):
            if decided:
                if held:
                    holds[held] += 1
                held = 1
            elif held and action is not None:
                held += 1
        self._held = held

    def _time_inputs(self, batch: BatchContents, calls: Arrays, timings: _Timings) -> None:
        same_clock = [self._hosts.get(sender) == batch["host"] for sender in self._names.senders]
        in_cycle = calls["read_ns"] != 0
        names = ("node", "topic", "sender", "sent_ns", "read_ns", "began_ns", "ended_ns")
        columns = [calls[name][in_cycle].tolist() for name in names]
        for node, topic, sender, sent_ns, read_ns, began_ns, ended_ns in zip(*columns, strict=True):
            link_ns = began_ns - sent_ns if same_clock[sender] and 0 <= began_ns - sent_ns < _LONGEST_LINK_NS else None
            if node == self._world:
                timings["in.device"].append(ended_ns - began_ns)
                if link_ns is not None:
                    timings["to.device"].append(link_ns)
            elif topic != self._commands:
                self._begun.setdefault((node, read_ns), (began_ns, link_ns))

    def _time_outputs(self, batch: BatchContents, timings: _Timings) -> None:
        sends, makers = unpack_table(batch["sends"], SEND_COLUMNS), self._makers[batch["worker"]]
        in_cycle = sends["read_ns"] != 0
        columns = [sends[name][in_cycle].tolist() for name in ("topic", "sent_ns", "read_ns")]
        for topic, sent_ns, read_ns in zip(*columns, strict=True):
            node = makers[topic]
            if node == self._world:
                if sent_ns - read_ns < self._period_ns:  # otherwise the reading was reused
                    timings["in.world"].append(sent_ns - read_ns)
            elif (node, read_ns) in self._begun:
                began_ns, link_ns = self._begun.pop((node, read_ns))
                timings[f"in.{self._names.nodes[node]}"].append(sent_ns - began_ns)
                if link_ns is not None:
                    timings[f"to.{self._names.nodes[node]}"].append(link_ns)
        if len(self._begun) > 10_000:  # readings that a node passed over
            self._begun = dict(list(self._begun.items())[-1000:])
