"""A worker's side of recording. The control path only appends references; they are packed between cycles.

A node is a function of the order of its handlers, their inputs, and the times that it is told. So a tape keeps those,
naming each input by its sender and number, and in full only what a replay cannot work out again.
"""

import socket
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import fields
from typing import Any

import numpy as np

from midstride.runtime.arrays import sha256
from midstride.runtime.durations import MILLISECOND, NEVER, Nanos
from midstride.runtime.messages import TOPICS, Checkpoint, Command, Envelope, Observation, Orders, Tape
from midstride.runtime.node import DRIVER, Context, Handler, Node, Plan
from midstride.runtime.recording.keyframes import Unkeepable, fixtures, freeze
from midstride.runtime.recording.packing import column, pack
from midstride.runtime.transport.codec import Codec

CALL_COLUMNS = ("node", "kind", "sender", "incarnation", "number", "sent_ns", "read_ns", "began_ns", "ended_ns", "told")
"""For a timer or a deferred call, `kind` is -1 and `number` counts those that the node asked for. `told` counts the
times given out by the end of the call."""
SEND_COLUMNS = ("kind", "number", "sent_ns", "read_ns")
KINDS = list(TOPICS)
TAG_BITS = KEYFRAME_BITS = 44
"""A callback's tag has its node's index above these bits. A message's number has its sender's keyframe above them."""
_KIND_CODES = {kind: code for code, kind in enumerate(KINDS)}
_UNTAPED = frozenset(kind for kind, topic in TOPICS.items() if topic.supervisory)
SHORTEST_NS, _LONGEST_PACKING_NS = 10 * MILLISECOND, 50 * MILLISECOND
_PIECE, _MOST_CALLS = 16, 160  # a piece takes about 10 µs


def node_names(plan: Plan) -> list[str]:
    """In the order of their indices. The first stands for the worker's own handlers."""
    return ["worker", *(name for name, placed in plan.nodes.items() if placed.worker != DRIVER)]


def sender_names(plan: Plan) -> list[str]:
    return [DRIVER, *plan.workers]


def is_source(plan: Plan, node: str) -> bool:
    """A node that meets the device cannot be run again, so its observations are kept."""
    return Observation in plan.nodes[node].outputs


def given_by(contexts: Mapping[str, Context]) -> dict[str, Any]:
    """The contexts and their parts, which a keyframe refers to by name."""
    parts = {
        f"{node}:{part.name}": getattr(context, part.name)
        for node, context in contexts.items()
        for part in fields(context)
    }
    return {name: part for name, part in parts.items() if type(part) is not int} | dict(contexts)


class Tracer:
    def __init__(self, worker: str, incarnation: int, plan: Plan, now: Callable[[], Nanos]) -> None:
        assert plan.tracing
        self.calls: list[Any] = []
        """Five entries for each: the handler, its envelope or tag, when it began and ended, and `len(times)`."""
        self.times: list[Nanos] = []
        self.sent: list[Envelope] = []
        self.keyframe = 0
        self.replayable = True
        """False once only observations and commands are kept."""
        self.due_ns = 0 if plan.tracing.batch_bytes else NEVER
        """When `advance` next cuts a tape, at the latest."""
        tables = (("observations", Observation), ("commands", Command))
        self._step_kinds: list[tuple[str, Any]] = [table for table in tables if table[1] in plan.outputs(worker)]
        self.has_steps = bool(self._step_kinds)
        self._worker, self._plan, self._now = worker, plan, now
        self._header = {"worker": worker, "incarnation": incarnation, "host": socket.gethostname()}
        self._tracing, self._codec = plan.tracing, Codec()
        self._senders = {name: index for index, name in enumerate(sender_names(plan))}
        self._owners: dict[Handler, int] = {}
        self._interval_ns, self._batch, self._cut_ns = SHORTEST_NS, 0, 0
        self._packing: Iterator[Tape | None] | None = None
        self._opening: dict[str, Any] = {}
        self._inherited: list[Any] = []
        self._tagged: set[int] = set()

    def telling(self) -> Callable[[], Nanos]:
        """The clock for a node's context."""
        now, keep = self._now, self.times.append

        def tell() -> Nanos:
            keep(time_ns := now())
            return time_ns

        return tell

    def begin(
        self, nodes: Mapping[str, Node], contexts: Mapping[str, Context], restored: bool, unsent: list[Any]
    ) -> None:
        """Once the nodes are made. `unsent` is what they said meanwhile."""
        names = node_names(self._plan)
        self._owners = {
            handler: names.index(name) for name, node in nodes.items() for handler in node.handlers.values()
        }
        self._nodes = {name: node for name, node in nodes.items() if not is_source(self._plan, name)}
        self._contexts = {name: contexts[name] for name in self._nodes}
        self._tagged = {names.index(name) for name in self._nodes}
        self._fixed = fixtures(self._nodes, given_by(self._contexts))
        self._making = {"times": list(self.times), "restored": restored}
        self._opening = {"making": self._making}
        self._inherited = list(unsent) if restored else []
        self.times.clear()

    def take_keyframe(
        self, number: int, pending: Iterable[tuple[int, Handler, Any]], next_tags: Mapping[str, int]
    ) -> None:
        """It opens the next tape, so pack the present one first. `pending` are callbacks, with tag and argument."""
        self.keyframe, self._opening = number, {"making": self._making}
        callbacks = {tag: (handler, argument) for tag, handler, argument in pending if tag >> TAG_BITS in self._tagged}
        random = {name: context.rng.bit_generator.state for name, context in self._contexts.items()}
        state = {"nodes": self._nodes, "callbacks": callbacks, "tags": dict(next_tags), "random": random}
        try:
            self._opening["keyframe"] = pack(freeze(state, self._fixed, self._tracing.keyframe_bytes))
        except (Unkeepable, RecursionError) as error:
            self._opening["no_keyframe"] = str(error)

    def advance(self) -> Tape | None:
        """Pack for a small part of a period, and give the tape if that finishes one. All at once would miss ticks."""
        now_ns = self._now()
        if not self._packing:
            if now_ns < self.due_ns and len(self.calls) < 5 * _MOST_CALLS:
                return None
            self._packing = self._cut(())
        behind = now_ns - self._cut_ns > _LONGEST_PACKING_NS
        return self._pack_until(NEVER if behind else now_ns + self._tracing.period_ns // 8)

    def pack(self, checkpoints: Sequence[Checkpoint] = ()) -> list[Tape]:
        """All that has yet to be sent, if there is anything of note. `checkpoints` were made meanwhile."""
        begun = self._pack_until(NEVER)
        self._packing = self._cut(checkpoints)
        return list(filter(None, (begun, self._pack_until(NEVER))))

    def _pack_until(self, end_ns: Nanos) -> Tape | None:
        for tape in self._packing or ():
            if tape or self._now() >= end_ns:
                self._packing = None if tape else self._packing
                return tape
        self._packing = None
        return None

    def _cut(self, checkpoints: Sequence[Checkpoint]) -> Iterator[Tape | None]:
        """Take all since the last cut. What this gives works in short pieces, and ends with the tape."""
        contents, self._opening, self._cut_ns = self._opening, {}, self._now()
        taken = self.calls.copy(), self.times.copy(), self.sent.copy()
        for entries in (self.calls, self.times, self.sent):
            entries.clear()
        return self._pieces(contents, *taken, checkpoints)

    def _pieces(
        self,
        contents: dict[str, Any],
        calls: list[Any],
        times: list[Nanos],
        sent: list[Envelope],
        checkpoints: Sequence[Checkpoint],
    ) -> Iterator[Tape | None]:
        kept: list[Envelope] = []
        yield from self._pack_sent(sent, contents, kept)
        yield from self._pack_calls(calls, times, contents, kept)
        if checkpoints and self.replayable:
            contents["weights_sha256"] = [sha256(checkpoint.weights) for checkpoint in checkpoints]
        size, tape = 1, None
        if contents:
            contents["kept"] = [(_KIND_CODES[type(envelope[4])], self._codec.encode(envelope)) for envelope in kept]
            last = {} if self.replayable else {"steps_only": True}
            tape = Tape(self._worker, pack(self._header | {"batch": self._batch} | contents | last))
            self._batch, size = self._batch + 1, len(tape.contents)
            yield None
        wanted_ns = min(self._interval_ns * (self._tracing.batch_bytes or 0) // size, 2 * self._interval_ns)
        self._interval_ns = max(SHORTEST_NS, min(wanted_ns, self._plan.beat_ns))
        self.due_ns = self._cut_ns + self._interval_ns if self._tracing.batch_bytes else NEVER
        self.replayable &= self._now() < self._tracing.calls_until_ns
        yield tape

    def _pack_calls(
        self, calls: list[Any], times: list[Nanos], contents: dict[str, Any], kept: list[Envelope]
    ) -> Iterator[None]:
        owners, senders, floor = self._owners, self._senders, self.keyframe << KEYFRAME_BITS
        table = array("q")
        for piece in _consume(calls, 5 * _PIECE):
            rows: list[int] = []
            each = iter(piece)
            for handler, source, began_ns, ended_ns, told in zip(each, each, each, each, each, strict=True):
                if type(source) is int:
                    rows += (source >> TAG_BITS, -1, 0, 0, source % 2**TAG_BITS, 0, 0, began_ns, ended_ns, told)
                    continue
                sender, incarnation, number, sent_ns, message = source
                node, kind, read_ns = owners.get(handler, 0), type(message), getattr(message, "read_ns", 0)
                rows += (node, _KIND_CODES[kind], senders[sender], incarnation, number)
                rows += (sent_ns, read_ns, began_ns, ended_ns, told)
                if (number < floor or kind is Orders) and node in self._tagged:  # sent before its sender's keyframe
                    kept.append(source)
            table.fromlist(rows)
            yield
        if any(table[:: len(CALL_COLUMNS)]):
            contents |= {"calls": _table(table, CALL_COLUMNS), "times": np.array(times, np.int64)}
            yield

    def _pack_sent(self, sent: list[Envelope], contents: dict[str, Any], kept: list[Envelope]) -> Iterator[None]:
        if self._inherited:
            inherited, self._inherited = set(map(id, self._inherited)), []
            kept += [it for it in sent if id(it[4]) in inherited and type(it[4]) not in _UNTAPED]
            sent = [envelope for envelope in sent if id(envelope[4]) not in inherited]
        for name, kind in self._step_kinds:
            if envelopes := [envelope for envelope in sent if type(envelope[4]) is kind]:
                _, _, numbers, _, messages = zip(*envelopes, strict=True)
                contents[name], columns = {}, (numbers, *zip(*messages, strict=True))
                for field, values in zip(("number", *kind._fields), columns, strict=True):
                    yield
                    contents[name][field] = column(values)
        table = array("q")
        for piece in _consume(sent, 2 * _PIECE) if self.replayable else ():
            yield
            rows: list[int] = []
            for _, _, number, sent_ns, message in piece:
                if type(message) not in _UNTAPED:
                    rows += (_KIND_CODES[type(message)], number, sent_ns, getattr(message, "read_ns", 0))
            table.fromlist(rows)
        if table:
            contents["sends"] = _table(table, SEND_COLUMNS)
            yield


def _consume(entries: list[Any], size: int) -> Iterator[list[Any]]:
    """Piece by piece, since freeing thousands of messages also takes its time."""
    entries.reverse()
    while entries:
        yield entries[: -size - 1 : -1]
        del entries[-size:]


def _table(rows: "array[int]", columns: Sequence[str]) -> Any:
    """A line for each column, as differences from the value before, which compress several times better."""
    table = np.frombuffer(rows, np.int64).reshape(-1, len(columns)).T
    table[:, 1:] -= table[:, :-1]
    return table


def untable(table: Any, columns: Sequence[str]) -> dict[str, Any]:
    return dict(zip(columns, np.cumsum(table, axis=1), strict=True))
