"""A worker's side of recording: when to send a batch of its trace, and its keyframes."""

import json
import socket
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import cast

from numpy.random import Generator

from midstride.runtime.arrays import sha256
from midstride.runtime.durations import MILLISECOND, NEVER, Nanos
from midstride.runtime.errors import explain
from midstride.runtime.messages import Checkpoint, Fields, Message, MessageT, Orders, TraceBatch, to_fields
from midstride.runtime.node import DRIVER, Context, Node, ReplayableNode, StateTooLarge, Tracing, UnsavedState
from midstride.runtime.recording.trace import TAG_BITS, Scheduling, Tracer, first_tag
from midstride.runtime.recording.trace_format import KEYFRAME_BITS, Making, SavedNode
from midstride.runtime.recording.trace_tables import ENTRIES_PER_CALL, TablePacker
from midstride.runtime.topics import Envelope
from midstride.runtime.transport.packing import pack

_SHORTEST_INTERVAL_NS = 10 * MILLISECOND
_LONGEST_PACKING_NS = 50 * MILLISECOND
_MOST_CALLS = 160


def tracer_for(worker: Scheduling) -> Tracer:
    if worker.plan.tracing is None or worker.name == DRIVER:
        return Tracer()
    return TraceWriter(worker, worker.plan.tracing)


class _UnsavedStateWriter(UnsavedState):
    def __init__(self, note: Callable[[Fields], None]) -> None:
        self._note = note

    def result(self, computed: MessageT) -> MessageT:
        self._note({"result": to_fields(computed)})
        return computed

    def was_reset(self, rng: Generator) -> None:
        self._note({"random": json.dumps(rng.bit_generator.state)})


class TraceWriter(Tracer):
    """The control path only appends references. They are packed between cycles, a little at a time."""

    def __init__(self, worker: Scheduling, tracing: Tracing) -> None:
        super().__init__()
        self._calls: list[object] = []
        self._sent: list[Envelope] = []
        self.calls = self._calls
        self.sent = self._sent
        self.works_between_cycles = tracing.batch_bytes is not None
        self._worker = worker
        self._tracing = tracing
        self._now = worker.now
        self._own = worker.own_context()
        self._header = {"worker": worker.name, "incarnation": worker.incarnation, "host": socket.gethostname()}
        self._tables = TablePacker(worker.name, worker.plan)
        self._nodes: dict[str, ReplayableNode] = {}
        self._rngs: dict[str, Generator] = {}
        self._unsaved: list[tuple[int, Fields]] = []
        self._making: Making = {"times": [], "restored": False}
        self._opening: Fields = {}
        """What the next batch begins with."""
        self._packing: Iterator[TraceBatch | None] | None = None
        self._batch = self._keyframe = self._cut_ns = 0
        self._interval_ns = _SHORTEST_INTERVAL_NS
        self._due_ns = 0 if self.works_between_cycles else NEVER
        """When the next batch is cut, at the latest."""
        self._stopping = False

    def adapt(self, node: str, context: Context) -> Context:
        spec = self._worker.plan.nodes[node]
        if spec.restores:
            context = replace(context, send=self._sending_trace_first(context.send))
        if spec.replayable:
            self._rngs[node] = context.rng
            context = replace(context, now=self._noting_clock(), unsaved=_UnsavedStateWriter(self._note_unsaved))
        return context

    def on_start(self, nodes: Mapping[str, Node], restored: bool) -> None:
        self._nodes = {name: cast(ReplayableNode, nodes[name]) for name in self._rngs}
        self._tables.on_start(nodes, self._worker.unsent() if restored else [])
        self._making = {"times": list(self.times), "restored": restored}
        self._opening = {"making": self._making}
        self.times.clear()
        if restored and not self._worker.incarnation:  # a resumed run, whose checkpoint will not be kept
            self._take_keyframe()

    def on_orders(self, orders: Orders) -> None:
        if orders.keyframe > self._keyframe and self.calls is not None:
            self._own.soon(self.flush)
            self._own.soon(lambda _: self._begin_keyframe(orders.keyframe))
            self._own.soon(self.flush)
        if orders.stop and not self._stopping:
            self._stopping = True
            self._own.at(self._now(), self._keep_flushing)

    def on_beat(self) -> None:
        keeping_up = self._now() - self._worker.plan.beat_ns < self._due_ns < NEVER
        if not keeping_up:
            self._own.soon(self.flush)

    def between_cycles(self) -> bool:
        """Pack for a small part of a period. All at once would miss ticks."""
        now_ns = self._now()
        if not self._packing:
            if now_ns < self._due_ns and len(self._calls) < ENTRIES_PER_CALL * _MOST_CALLS:
                return False
            self._cut(None)
        behind = now_ns - self._cut_ns > _LONGEST_PACKING_NS
        return self._pack_until(NEVER if behind else now_ns + self._tracing.period_ns // 8)

    def flush(self, _: object, checkpoint: Checkpoint | None = None) -> None:
        self._pack_until(NEVER)
        self._cut(checkpoint)
        self._pack_until(NEVER)
        if checkpoint:
            self._own.send(checkpoint)

    def _keep_flushing(self, _: Nanos) -> None:
        """From the order to stop, so that nothing is left unsent at the order to leave."""
        self.flush(None)
        self._own.at(self._now() + _SHORTEST_INTERVAL_NS, self._keep_flushing)

    def _noting_clock(self) -> Callable[[], Nanos]:
        now, keep = self._now, self.times.append

        def tell() -> Nanos:
            time_ns = now()
            keep(time_ns)
            return time_ns

        return tell

    def _sending_trace_first(self, send: Callable[[Message], None]) -> Callable[[Message], None]:
        """The run may end as soon as a checkpoint arrives, so the calls that led to it go first."""

        def send_in_order(message: Message) -> None:
            if isinstance(message, Checkpoint):
                self._own.soon(lambda _: self.flush(None, message))
            else:
                send(message)

        return send_in_order

    def _note_unsaved(self, note: Fields) -> None:
        if self.calls is not None:
            self._unsaved.append((len(self._calls) // ENTRIES_PER_CALL, note))

    def _begin_keyframe(self, number: int) -> None:
        self._keyframe = number
        self._tables.first_number = number << KEYFRAME_BITS
        self._worker.sequence = max(self._worker.sequence, self._tables.first_number)
        self._take_keyframe()

    def _take_keyframe(self) -> None:
        self._opening = {"making": self._making}
        try:
            keyframe = pack({name: self._save(name, node) for name, node in self._nodes.items()})
            if len(keyframe) > self._tracing.keyframe_bytes:
                raise StateTooLarge
            self._opening["keyframe"] = keyframe
        except StateTooLarge:
            self._opening["no_keyframe"] = "its state is too large"
        except Exception as error:  # the user's `save` is not worth the run
            self._opening["no_keyframe"] = f"saving its state raised {explain(error)}"

    def _save(self, name: str, node: ReplayableNode) -> SavedNode:
        base = first_tag(self._worker.plan, name)
        names = {handler: callback for callback, handler in node.callbacks.items()}
        own = [call for call in self._worker.pending_calls() if call[0] >> TAG_BITS == base >> TAG_BITS]
        return {
            "version": node.state_version,
            "state": node.save(self._tracing.keyframe_bytes),
            "random": json.dumps(self._rngs[name].bit_generator.state),
            "next_call": self._worker.next_tags[name] - base,
            "pending": [(tag - base, names[handler], due_ns) for tag, handler, due_ns in own],
        }

    def _cut(self, checkpoint: Checkpoint | None) -> None:
        """Take all since the last cut as the next batch, yet to be packed."""
        contents = self._opening
        self._opening = {}
        self._cut_ns = self._now()
        if self._unsaved:
            contents["unsaved"] = self._unsaved
            self._unsaved = []
        if checkpoint and self.calls is not None:
            contents["weights_sha256"] = [sha256(checkpoint.weights)]
        calls = self.calls.copy() if self.calls is not None else None
        tables = self._tables.pack(calls, self.times.copy(), self._sent.copy(), contents)
        self._packing = self._finish_batch(tables, contents)
        self._calls.clear()
        self._sent.clear()
        self.times.clear()

    def _finish_batch(self, tables: Iterator[None], contents: Fields) -> Iterator[TraceBatch | None]:
        """Works in short pieces. The last gives the batch, if there is anything of note."""
        yield from tables
        batch = None
        if contents:
            if self.calls is None:
                contents["steps_only"] = True
            batch = TraceBatch(self._worker.name, pack(self._header | {"batch": self._batch} | contents))
            self._batch += 1
            yield None
        self._plan_next_cut(len(batch.contents) if batch else 1)
        yield batch

    def _plan_next_cut(self, size_bytes: int) -> None:
        if self._tracing.batch_bytes:
            wanted_ns = min(self._interval_ns * self._tracing.batch_bytes // size_bytes, 2 * self._interval_ns)
            self._interval_ns = max(_SHORTEST_INTERVAL_NS, min(wanted_ns, self._worker.plan.beat_ns))
            self._due_ns = self._cut_ns + self._interval_ns
        if self._now() >= self._tracing.calls_until_ns:
            self.calls = None
            if not self._tables.records_whole_messages:
                self.sent = None

    def _pack_until(self, end_ns: Nanos) -> bool:
        """Go on with the batch that was cut. Says whether it was finished and sent."""
        for batch in self._packing or ():
            if batch:
                self._packing = None
                self._own.send(batch)
                return True
            if self._now() >= end_ns:
                return False
        self._packing = None
        return False
