"""The one scheduler, which runs a worker's handlers one at a time. It does no I/O: a clock's loop feeds it."""

import traceback
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from heapq import heappop, heappush
from itertools import count

from midstride.runtime.durations import NEVER, Nanos
from midstride.runtime.errors import BadInput, NeedsRestart, explain
from midstride.runtime.faults import FaultInjector
from midstride.runtime.messages import Beat, Failure, Message, Orders, SlowCall
from midstride.runtime.node import DRIVER, Context, Handler, Handover, Node, Plan, Transmit
from midstride.runtime.recording.trace import OWN_TAG, Scheduling, Tracer, first_tag
from midstride.runtime.routing import Inbox, Route, Router
from midstride.runtime.slow_calls import Announce, unannounced
from midstride.runtime.topics import TOPICS, Envelope, Topic
from midstride.runtime.transport.codec import Codec, Malformed

_QUEUED_PER_ROUND = 32
_TRANSITIONS = TOPICS["transitions"]
_REPORTS = TOPICS["reports"]

_Call = tuple[Handler, object, Envelope | int]
"""A handler, its argument, and its source: the message's envelope, or the tag that the call got when asked for."""


class Worker:
    """A round is: each sender's newest message of each topic, some queued ones, the timers due, and one idle call.

    The idle call waits while messages are queued, for up to a beat: storing experience comes before training on it.
    Each handler's messages leave as it ends, and those for this worker are handled before anything else.
    """

    def __init__(
        self,
        name: str,
        plan: Plan,
        roster: Mapping[str, int],
        now: Callable[[], Nanos],
        spend: Callable[[Nanos], None],
        transmit: Transmit,
        make_tracer: Callable[[Scheduling], Tracer] = lambda _: Tracer(),
    ) -> None:
        self.name = name
        self.plan = plan
        self.now = now
        self.incarnation = roster[name]
        self.sequence = 0
        """The number of the last message sent."""
        self.answered_ns = -NEVER
        """When it last sent a command, or a layer's output."""
        self.next_tags: dict[str, int] = {}
        """By node, the tag of the next call that it asks for."""
        self.stopped = False
        self.counts: dict[str, float] = defaultdict(int)
        self.timings_ns: dict[str, list[Nanos]] = defaultdict(list)
        self.slow_call: Announce = unannounced
        """For its nodes' contexts. A loop that runs in real time sets it before `start`."""
        self.codec = Codec()
        self.inbox = Inbox(name, roster, plan.queue_length, self.counts)
        self.receive = self.inbox.receive
        self._spend = spend
        self._nodes: dict[str, Node] = {}
        self._router = Router(name, plan)
        self._handlers = self._router.handlers
        self._router.subscribe("orders", {Orders: self._obey})  # the driver's worker obeys its own, for the roster
        self._outbox: list[tuple[Route | None, Message]] = []
        """What the running handler has sent. With no route, it is a call from `soon`."""
        self._local: deque[_Call] = deque()
        self._timers: list[tuple[Nanos, int, Handler, int]] = []
        self._timer_order = count()
        self._idle: deque[tuple[Handler, None, int]] = deque()
        self._idle_by_ns = NEVER
        self._awaits_commands = any(topic.name == "observations" for _, topic in plan.outlets(name))
        self._own = self._context("faults")
        self._injector = FaultInjector(self._own, transmit, self.inbox)
        self._tracer = make_tracer(self)

    def start(self, handover: Handover) -> None:
        """Make the nodes. This may take long; the first beat says that it is done."""
        try:
            for name, spec in self.plan.on(self.name).items():
                context = self._tracer.adapt(name, self._context(name))
                self._nodes[name] = spec.make(context, handover)
                for topic in spec.inputs:
                    self._router.subscribe(topic, self._nodes[name].handlers)
            self._tracer.on_start(self._nodes, restored=handover.saved is not None)
            if self.name != DRIVER:
                self._run(self._keep_beating, None)
        except (Exception, SystemExit) as error:
            self._fail(error)

    def receive_frame(self, frame: bytes, topic: Topic) -> None:
        try:
            self.receive(self.codec.decode(frame, topic))
        except Malformed:
            self.counts["frames_refused"] += 1

    def work(self) -> Nanos:
        """Run one round, and return when the next is due if nothing arrives."""
        newest, queued, timers = self.inbox.newest, self.inbox.queued, self._timers
        cycle_over = False
        try:
            if newest:
                cycle_over = True
                for topic, envelope in newest.items():
                    message = envelope[5]
                    for handler in self._handlers[topic][type(message)]:
                        self._run(handler, message, envelope)
                newest.clear()
            if queued:
                cycle_over = True
                self._handle_queued()
            now = self.now()
            while timers and timers[0][0] <= now:
                due, _, handler, tag = heappop(timers)
                self._run(handler, due, tag)
                cycle_over = not self._awaits_commands
            if self._idle:
                if queued and now < self._idle_by_ns:
                    self._idle_by_ns = min(self._idle_by_ns, now + self.plan.beat_ns)
                else:
                    self._idle_by_ns = NEVER
                    self._run(*self._idle.popleft())
            if cycle_over and self._tracer.works_between_cycles and self._tracer.between_cycles():
                self._run(_do_nothing, None)  # which sends what the tracer has left in the outbox
        except (Exception, SystemExit) as error:
            self._fail(error)
            return NEVER
        if queued or self._idle:
            return 0
        return timers[0][0] if timers else NEVER

    def close(self) -> None:
        self.stopped = True
        for name in list(self._nodes):  # in the plan's order, which begins with the world
            self._nodes.pop(name).close()

    def report_now(self, call: SlowCall) -> None:
        """Send it from within a handler, whose own messages wait for its end."""
        self.sequence += 1
        envelope = (self.name, self.incarnation, self.sequence, self.now(), _REPORTS, call)
        self._injector.transmit([DRIVER], _REPORTS, envelope)

    def own_context(self) -> Context:
        """For calls and reports that belong to the worker, and to none of its nodes."""
        return self._own

    def pending_calls(self) -> list[tuple[int, Handler, Nanos | None]]:
        """The tag and handler of each call that was asked for and not yet made, and a timer's time."""
        pending: list[tuple[int, Handler, Nanos | None]] = [(tag, call, due) for due, _, call, tag in self._timers]
        deferred = [*self._idle, *(call for route, call in self._outbox if route is None)]
        return pending + [(tag, handler, None) for handler, _, tag in deferred if isinstance(tag, int)]

    def unsent(self) -> list[Message]:
        return [message for route, message in self._outbox if route is not None]

    def _handle_queued(self) -> None:
        queued, handlers = self.inbox.queued, self._handlers
        # The supervisor reads all reports before its timers judge a worker, and perhaps replace it.
        for _ in range(len(queued) if self.name == DRIVER else min(len(queued), _QUEUED_PER_ROUND)):
            envelope = queued.popleft()
            for handler in handlers[envelope[4].name][type(envelope[5])]:
                self._run(handler, envelope[5], envelope)

    def _run(self, handler: Handler, argument: object, source: Envelope | int = OWN_TAG) -> None:
        """Make one call, send its messages, and go on with the calls that those cause within this worker."""
        outbox, local, now, tracer = self._outbox, self._local, self.now, self._tracer
        while True:
            calls = tracer.calls
            if calls is None:
                handler(argument)
            else:
                began_ns = now()
                handler(argument)
                calls += handler, source, began_ns, now(), len(tracer.times)
            if outbox:
                for route, message in outbox:
                    if route is None:
                        local.append(message)
                        continue
                    topic, handlers, workers, is_answer = route
                    self.sequence += 1
                    envelope = (self.name, self.incarnation, self.sequence, now(), topic, message)
                    if workers:
                        self._injector.transmit(workers, topic, envelope)
                    for handler in handlers:
                        local.append((handler, message, envelope))
                    if is_answer:
                        self.answered_ns = envelope[3]
                    elif topic is _TRANSITIONS:
                        self.counts["transitions_sent"] += 1
                    if tracer.sent is not None:
                        tracer.sent.append(envelope)
                outbox.clear()
            if not local:
                return
            handler, argument, source = local.popleft()

    def _context(self, node: str) -> Context:
        by_kind, by_topic = self._router.routes_from(node)
        timers, order, outbox, idle = self._timers, self._timer_order, self._outbox, self._idle
        tags = self.next_tags
        tags[node] = first_tag(self.plan, node)

        def at(due: Nanos, handler: Handler) -> None:
            heappush(timers, (due, next(order), handler, tags[node]))
            tags[node] += 1

        def soon(handler: Handler) -> None:
            outbox.append((None, (handler, None, tags[node])))
            tags[node] += 1

        def when_idle(handler: Handler) -> None:
            idle.append((handler, None, tags[node]))
            tags[node] += 1

        return Context(
            now=self.now,
            rng=self.plan.rng(node, self.incarnation),
            incarnation=self.incarnation,
            send=lambda message: outbox.append((by_kind[type(message)], message)),
            send_on=lambda topic, message: outbox.append((by_topic[topic], message)),
            at=at,
            soon=soon,
            idle=when_idle,
            spend=self._spend,
            beat=lambda: self._own.soon(self._beat),
            counts=self.counts,
            timings_ns=self.timings_ns,
            slow_call=self.slow_call,
        )

    def _obey(self, orders: Orders) -> None:
        self.stopped = orders.leave
        self.inbox.set_roster(orders.roster)
        for number, worker, incarnation, kind, duration_ns, amount in orders.faults:
            if worker == self.name and incarnation == self.incarnation:
                self._injector.begin(number, kind, duration_ns, amount)
        self._tracer.on_orders(orders)
        if orders.stop and not orders.leave and self.name != DRIVER:
            self._own.soon(self._beat)  # the run will end before the next is due, and its counts would be lost

    def _keep_beating(self, _: object) -> None:
        self._own.at(self.now() + self.plan.beat_ns, self._keep_beating)
        self._beat(None)
        self._tracer.on_beat()

    def _beat(self, _: object) -> None:
        gauges = {name: node.gauges() for name, node in self._nodes.items()}
        self._own.send(Beat(self.name, dict(self.counts), dict(self.timings_ns), gauges))
        self.counts.clear()
        self.timings_ns.clear()

    def _fail(self, error: Exception | SystemExit) -> None:
        if self.name == DRIVER:
            raise error
        details = "".join(traceback.format_exception(error))
        failure = Failure(
            self.name, explain(error), details, isinstance(error, NeedsRestart), isinstance(error, BadInput)
        )
        self._outbox.clear()
        self._local.clear()
        try:
            self.close()
        finally:
            self._run(self._beat, None)
            self._run(self._tracer.flush, None)
            self._run(self._own.send, failure)


def _do_nothing(_: object) -> None:
    pass
