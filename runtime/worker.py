"""The one scheduler, which runs a worker's handlers one at a time. It does no I/O: a driver feeds it."""

import io
import traceback
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from heapq import heappop, heappush
from itertools import count
from typing import Any

from midstride.runtime.durations import NEVER, Nanos
from midstride.runtime.errors import NeedsRestart, explain
from midstride.runtime.experience import Transition
from midstride.runtime.faults import FaultInjector
from midstride.runtime.messages import TOPICS, Beat, Checkpoint, Envelope, Failure, Observation, Orders, Topic
from midstride.runtime.node import DRIVER, Context, Handler, Handover, Node, Plan, Transmit
from midstride.runtime.recording.trace import KEYFRAME_BITS, SHORTEST_NS, TAG_BITS, Tracer, is_source, node_names
from midstride.runtime.transport.codec import Codec, Malformed

_QUEUED_PER_ROUND = 32
_MOST_PRINTED = 2**16
_TRANSITIONS = TOPICS[Transition]
_NEWEST_WINS = frozenset(kind for kind, topic in TOPICS.items() if topic.newest_wins)


class Worker:
    """A round is: the newest message of each topic, some queued ones, the timers that are due, and one idle call.

    The idle call waits while messages are queued, for up to a beat: storing experience comes before training on it.

    Each handler's messages leave as it ends, and those for this worker are handled before anything else. For the
    recording, each call has a source: the envelope of its message, or the tag that it got when it was asked for.
    """

    def __init__(
        self,
        name: str,
        plan: Plan,
        roster: Mapping[str, int],
        now: Callable[[], Nanos],
        spend: Callable[[Nanos], None],
        transmit: Transmit,
    ) -> None:
        self.name = name
        self.stopped = False
        self.counts: dict[str, float] = defaultdict(int)
        self.codec = Codec()
        self.printed = io.StringIO()
        """Stands in for standard output in a worker's own process. It leaves with the beats."""
        self._plan, self._now, self._spend, self._transmit = plan, now, spend, transmit
        self._roster = dict(roster)
        self._incarnation = roster[name]
        self._sequence = 0
        self._heard: dict[tuple[str, type], int] = {}
        self.timings_ns: dict[str, list[Nanos]] = defaultdict(list)
        self._nodes: dict[str, Node] = {}
        self._outbox: list[Any] = []
        self._local: deque[tuple[Handler, Any, Envelope | int]] = deque()
        self._newest: dict[type, Envelope] = {}
        self._queued: deque[Envelope] = deque()
        self._timers: list[tuple[Nanos, int, Handler, int]] = []
        self._timer_order = count()
        self._idle: deque[tuple[Handler, None, int]] = deque()
        self._idle_by_ns = NEVER
        self._names = node_names(plan)
        self._tags = [index << TAG_BITS for index in range(len(self._names))]
        self._tracer = Tracer(name, self._incarnation, plan, now) if plan.tracing and name != DRIVER else None
        self._calls = self._tracer.calls if self._tracer else None
        self._sent = self._tracer.sent if self._tracer else None
        self._times = self._tracer.times if self._tracer else []
        self._advance = self._tracer.advance if self._tracer and self._tracer.due_ns < NEVER else None
        self._stopping = False
        self._handlers: dict[type, list[Handler]] = {kind: [] for kind in TOPICS}
        self._handlers[Orders].append(self._obey)  # the driver's worker obeys its own, for the roster
        self._routes = {
            kind: (self._handlers[kind], [worker for worker in plan.receivers(kind) if worker != name], topic)
            for kind, topic in TOPICS.items()
        }
        self._awaits_commands = bool(self._routes[Observation][1]) and Observation in plan.outputs(name)
        self._injector = FaultInjector(self._context("faults"), transmit)

    def start(self, handover: Handover) -> None:
        """Make the nodes. This may take long; the first beat says that it is done."""
        try:
            contexts = {name: self._context(name) for name in self._plan.on(self.name)}
            for name, placed in self._plan.on(self.name).items():
                node = self._nodes[name] = placed.make(contexts[name], handover)
                for kind in placed.inputs:
                    self._handlers[kind].append(node.handlers[kind])
            if self._tracer:
                restored = handover.saved is not None
                self._tracer.begin(self._nodes, contexts, restored, self._outbox)
                if restored and not self._incarnation:  # the checkpoint will not last
                    self._take_keyframe(0)
            if self.name != DRIVER:
                self._run(self._keep_beating, None)
        except Exception as error:
            self._fail(error)

    def receive(self, envelope: Envelope) -> None:
        sender, incarnation, sequence, _, message = envelope
        kind = type(message)
        if self._injector.cut_off:
            return
        if self._roster.get(sender) != incarnation or sequence <= self._heard.get((sender, kind), 0):
            self.counts["messages_fenced"] += 1
            return
        self._heard[sender, kind] = sequence
        if kind is Orders and message.roster.get(self.name, -1) < self._incarnation:
            return  # queued for the worker that this one replaces
        if kind in _NEWEST_WINS:
            self._newest[kind] = envelope
            return
        if len(self._queued) >= self._plan.queue_length and self.name != DRIVER:
            # Dropping only the oldest would leave no two neighbours, and so no traces.
            self.counts["queue_overflows"] += 1
            self._queued.clear()
        self._queued.append(envelope)

    def has_room(self, messages: int) -> bool:
        """Whether the queue can take this many more without overflowing."""
        return len(self._queued) + messages <= self._plan.queue_length

    def receive_frame(self, frame: bytes, topic: Topic) -> None:
        try:
            self.receive(self.codec.decode(frame, topic))
        except Malformed:
            self.counts["frames_refused"] += 1

    def work(self) -> Nanos:
        """Run one round, and return when the next is due if nothing arrives."""
        run, handlers, queued, timers = self._run, self._handlers, self._queued, self._timers
        newest = self._newest
        cycle_over = bool(newest or queued)
        try:
            if newest:
                for kind, envelope in newest.items():
                    for handler in handlers[kind]:
                        run(handler, envelope[4], envelope)
                newest.clear()
            if queued:
                # The supervisor reads all reports before its timers judge a worker, and perhaps replace it.
                for _ in range(len(queued) if self.name == DRIVER else min(len(queued), _QUEUED_PER_ROUND)):
                    envelope = queued.popleft()
                    for handler in handlers[type(envelope[4])]:
                        run(handler, envelope[4], envelope)
            now = self._now()
            while timers and timers[0][0] <= now:
                due, _, handler, tag = heappop(timers)
                run(handler, due, tag)
                cycle_over = not self._awaits_commands
            if self._idle:
                if queued and now < self._idle_by_ns:
                    self._idle_by_ns = min(self._idle_by_ns, now + self._plan.beat_ns)
                else:
                    self._idle_by_ns = NEVER
                    run(*self._idle.popleft())
            if self._advance and cycle_over and (tape := self._advance()):
                run(self._send_tapes, [tape])
        except Exception as error:
            self._fail(error)
            return NEVER
        if queued or self._idle:
            return 0
        return timers[0][0] if timers else NEVER

    def close(self) -> None:
        self.stopped = True
        while self._nodes:  # in the plan's order, which begins with the world
            self._nodes.pop(next(iter(self._nodes))).close()

    def _run(self, handler: Handler, argument: Any, source: Envelope | int = 0) -> None:
        outbox, local, now = self._outbox, self._local, self._now
        while True:
            if (calls := self._calls) is None:
                handler(argument)
            else:
                began_ns = now()
                handler(argument)
                calls += handler, source, began_ns, now(), len(self._times)
            if outbox:
                for message in outbox:
                    if type(message) is tuple:  # a deferred call, in order with the messages sent before it
                        local.append(message)
                        continue
                    handlers, workers, topic = self._routes[type(message)]
                    self._sequence += 1
                    envelope = (self.name, self._incarnation, self._sequence, now(), message)
                    if workers:
                        self._injector.transmit(workers, topic, envelope)
                    for handler in handlers:
                        local.append((handler, message, envelope))
                    if topic is _TRANSITIONS:
                        self.counts["transitions_sent"] += 1
                    if self._sent is not None:
                        self._sent.append(envelope)
                outbox.clear()
            if not local:
                return
            handler, argument, source = local.popleft()

    def _context(self, node: str) -> Context:
        placed = self._plan.nodes.get(node)
        index = self._names.index(node) if node in self._names else 0
        tags, timers, order, outbox, idle = self._tags, self._timers, self._timer_order, self._outbox, self._idle

        def at(due: Nanos, handler: Handler) -> None:
            heappush(timers, (due, next(order), handler, tags[index]))
            tags[index] += 1

        def soon(handler: Handler) -> None:
            outbox.append((handler, None, tags[index]))
            tags[index] += 1

        def when_idle(handler: Handler) -> None:
            idle.append((handler, None, tags[index]))
            tags[index] += 1

        return Context(
            now=self._tracer.telling() if self._tracer and placed and not is_source(self._plan, node) else self._now,
            rng=self._plan.rng(node, self._incarnation),
            incarnation=self._incarnation,
            send=self._send_after_tape if self._tracer and placed and placed.restores else outbox.append,
            at=at,
            soon=soon,
            idle=when_idle,
            spend=self._spend,
            beat=lambda: self._soon(self._beat),
            counts=self.counts,
            timings_ns=self.timings_ns,
        )

    def _at(self, due: Nanos, handler: Handler) -> None:
        heappush(self._timers, (due, next(self._timer_order), handler, 0))

    def _soon(self, handler: Handler, argument: Any = None) -> None:
        self._outbox.append((handler, argument, 0))

    def _keep_taping(self, _: Nanos) -> None:
        """From the order to stop, so that nothing is left unsent at the order to leave."""
        self._send_tape(None)
        self._at(self._now() + SHORTEST_NS, self._keep_taping)

    def _send_tape(self, checkpoint: Checkpoint | None) -> None:
        assert self._tracer
        self._send_tapes([*self._tracer.pack([checkpoint] if checkpoint else []), checkpoint])

    def _send_tapes(self, messages: list[Any]) -> None:
        assert self._tracer
        self._outbox += filter(None, messages)
        if not self._tracer.replayable:
            self._calls = None
            self._sent = self._sent if self._tracer.has_steps else None

    def _send_after_tape(self, message: Any) -> None:
        """The run may end as soon as a checkpoint arrives, so the calls that led to it go first."""
        if type(message) is Checkpoint:
            self._soon(self._send_tape, message)
        else:
            self._outbox.append(message)

    def _take_keyframe(self, number: int) -> None:
        assert self._tracer
        pending: list[tuple[int, Handler, Any]] = [(tag, handler, due) for due, _, handler, tag in self._timers]
        deferred = [*self._idle, *(entry for entry in self._outbox if type(entry) is tuple)]
        pending += [(tag, handler, None) for handler, _, tag in deferred]
        self._tracer.take_keyframe(number, pending, dict(zip(self._names, self._tags, strict=True)))
        self._sequence = max(self._sequence, number << KEYFRAME_BITS)

    def _obey(self, orders: Orders) -> None:
        self.stopped = orders.leave
        if orders.roster != self._roster:
            changed = {worker for worker, number in orders.roster.items() if self._roster[worker] != number}
            self._heard = {key: sequence for key, sequence in self._heard.items() if key[0] not in changed}
            self._roster = dict(orders.roster)
        for number, worker, incarnation, kind, duration_ns, amount in orders.faults:
            if worker == self.name and incarnation == self._incarnation:
                self._injector.begin(number, kind, duration_ns, amount)
        if (tracer := self._tracer) and orders.keyframe > tracer.keyframe and tracer.replayable:
            self._soon(self._send_tape)
            self._soon(self._take_keyframe, orders.keyframe)
            self._soon(self._send_tape)
        if orders.stop and not orders.leave and self.name != DRIVER:
            self._soon(self._beat)  # the run will end before the next is due, and its counts would be lost
        if tracer and orders.stop and not self._stopping:
            self._stopping = True
            self._at(self._now(), self._keep_taping)

    def _keep_beating(self, _: object) -> None:
        self._at(self._now() + self._plan.beat_ns, self._keep_beating)
        self._beat(None)
        if self._tracer and not self._now() - self._plan.beat_ns < self._tracer.due_ns < NEVER:
            self._soon(self._send_tape)

    def _beat(self, _: object) -> None:
        gauges = {name: node.gauges() for name, node in self._nodes.items()}
        printed = self.printed.getvalue()[-_MOST_PRINTED:]
        self.printed.truncate(self.printed.seek(0))
        self._outbox.append(Beat(self.name, dict(self.counts), dict(self.timings_ns), gauges, printed))
        self.counts.clear()
        self.timings_ns.clear()

    def _fail(self, error: Exception) -> None:
        if self.name == DRIVER:
            raise error
        trace = "".join(traceback.format_exception(error))
        failure = Failure(self.name, explain(error), trace, isinstance(error, NeedsRestart))
        self._outbox.clear()
        self._local.clear()
        try:
            self.close()
        finally:
            self._run(self._beat, None)
            if self._tracer:
                self._run(self._send_tape, None)
            self._run(self._outbox.append, failure)
