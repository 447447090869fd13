"""The wall clock's loop, and a worker that runs on it, linked to the others by ZeroMQ."""

import ctypes
import os
import select
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from time import monotonic_ns
from typing import Protocol

from midstride.runtime.clocks.cores import Poll, with_respite
from midstride.runtime.durations import MICROSECOND, NEVER, SECOND, Nanos
from midstride.runtime.messages import Publication
from midstride.runtime.node import Plan
from midstride.runtime.recording.trace_writer import tracer_for
from midstride.runtime.topics import TOPICS, Envelope, Topic
from midstride.runtime.transport.discovery import LISTINGS, Attachment, Member
from midstride.runtime.transport.sockets import Inlet, Links
from midstride.runtime.worker import Worker

_ABSOLUTE = 1
_SPIN_NS = 60 * MICROSECOND
_EVENTS_PER_WAIT = 16
_TRANSITIONS = TOPICS["transitions"]
_GATHER_NS = 900 * MICROSECOND
"""Above 1 kHz, transitions leave a few at a time, or with the next beat: waking another core is costly."""
_QUICK_WEIGHTS_BYTES = 2**19
"""Smaller weights load in a small part of a millisecond."""

Receive = Callable[[bytes, Topic], None]


class Alarm:
    """Linux's timerfd, which `os` offers only from Python 3.13."""

    def __init__(self, period_ns: Nanos) -> None:
        """Once it has rung, it is due again after `period_ns`. With 0 it rings once."""
        library = ctypes.CDLL(None, use_errno=True)
        self.descriptor: int = library.timerfd_create(time.CLOCK_MONOTONIC, os.O_CLOEXEC)
        if self.descriptor < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self.due_ns = NEVER
        self._period_ns = period_ns
        self._set_time = library.timerfd_settime
        self._times = (ctypes.c_long * 4)(*divmod(period_ns, SECOND))

    def set(self, due_ns: Nanos) -> None:
        self.due_ns = due_ns
        self._times[2], self._times[3] = divmod(due_ns, SECOND)
        self._set_time(self.descriptor, _ABSOLUTE, self._times, None)

    def hear(self) -> None:
        """Call it when the descriptor is readable."""
        self.due_ns += self._period_ns * int.from_bytes(os.read(self.descriptor, 8), sys.byteorder)

    def close(self) -> None:
        os.close(self.descriptor)


class Scheduler(Protocol):
    """What the loop runs, such as a Worker."""

    @property
    def stopped(self) -> bool: ...

    def work(self) -> Nanos:
        """Do what is due, and say when more will be."""
        ...


class Input(Protocol):
    """A source of work for a scheduler."""

    @property
    def descriptor(self) -> int:
        """Becomes readable when something arrives."""
        ...

    def take(self) -> None:
        """Hand what has arrived to the scheduler, without waiting."""
        ...

    def has_more(self) -> bool:
        """Asked after each `take`, since a ZeroMQ descriptor signals only a change."""
        ...


def run_on_wall_clock(
    scheduler: Scheduler,
    inputs: Sequence[Input],
    period_ns: Nanos = 0,
    lifelines: Sequence[int] = (),
    restless: bool = False,
) -> None:
    """Run until the scheduler stops, or one of the `lifelines` descriptors becomes readable.

    With a period, the loop polls through the last moments before each timer, since a sleep ends late. A `restless`
    loop polls all the time.
    """
    with closing(Alarm(period_ns)) as alarm, select.epoll() as waiting:
        for descriptor in (*lifelines, alarm.descriptor, *(source.descriptor for source in inputs)):
            waiting.register(descriptor, select.EPOLLIN)
        if restless:
            _turn(scheduler, inputs, with_respite(waiting.poll), alarm, NEVER)
        else:
            _turn(scheduler, inputs, waiting.poll, alarm, min(_SPIN_NS, period_ns // 8))


def _turn(scheduler: Scheduler, inputs: Sequence[Input], wait: Poll, alarm: Alarm, spin_ns: Nanos) -> None:
    work = scheduler.work
    by_descriptor = {source.descriptor: source for source in inputs}
    ready = list(inputs)
    while not scheduler.stopped:
        wake_ns = work() - spin_ns
        if scheduler.stopped:
            return
        if ready:
            ready = [source for source in ready if source.has_more()]
        sleeps = not ready and wake_ns > monotonic_ns()
        if sleeps and wake_ns != alarm.due_ns:
            alarm.set(wake_ns)
        for descriptor, _ in wait(-1 if sleeps else 0, _EVENTS_PER_WAIT):
            if descriptor in by_descriptor:
                if by_descriptor[descriptor] not in ready:
                    ready.append(by_descriptor[descriptor])
            elif descriptor == alarm.descriptor:
                alarm.hear()
            else:
                return
        for source in ready:
            source.take()


class _SocketInput:
    def __init__(self, inlet: Inlet, take: Callable[[], None]) -> None:
        self.descriptor = inlet.descriptor
        self.has_more = inlet.has_more
        self.take = take


class WeightsLoader:
    """Runs a worker, and keeps the decoding and loading of new weights off its reaction path.

    Weights wait until the input that came with them is answered. Large ones wait for the worker's next answer,
    after which it has the rest of the period to itself. A worker that has not answered for a beat takes them at once.
    """

    def __init__(self, worker: Worker, receive: Receive) -> None:
        self.stopped = worker.stopped
        self._worker = worker
        self._receive = receive
        self._frames: dict[Topic, bytes] = {}

    def hold(self, frame: bytes, topic: Topic) -> None:
        self._frames[topic] = frame

    def work(self) -> Nanos:
        worker = self._worker
        answered_ns = worker.answered_ns
        due_ns = worker.work()
        if self._frames and not worker.stopped:
            at_rest_ns = answered_ns + worker.plan.beat_ns
            quick = sum(map(len, self._frames.values())) < _QUICK_WEIGHTS_BYTES
            if quick or worker.answered_ns != answered_ns or worker.now() >= at_rest_ns:
                for topic, frame in self._frames.items():
                    self._receive(frame, topic)
                self._frames.clear()
                due_ns = worker.work()
            else:
                due_ns = min(due_ns, at_rest_ns)
        self.stopped = worker.stopped
        return due_ns


class WallLoop:
    """One worker with its sockets."""

    def __init__(
        self, name: str, plan: Plan, roster: Mapping[str, int], sockets: Path, attachment: Attachment | None = None
    ) -> None:
        """With no `attachment`, all the run's workers have their sockets in this one folder."""
        self._attachment = attachment
        self._sockets = sockets
        self._early: list[tuple[list[str], Topic, Envelope | bytes]] | None = []
        """What was sent before the sockets were open. None once they are."""
        self._gathered: list[tuple[list[str], Topic, bytes]] = []
        self._gather_until_ns = 0
        self.worker = Worker(name, plan, roster, monotonic_ns, _spend_nothing, self._transmit, tracer_for)

    def link(self) -> None:
        """Open the sockets, whose I/O thread takes the caller's core and priority. Call it before `serve`."""
        worker, plan = self.worker, self.worker.plan
        inlets, outlets = plan.inlets(worker.name), plan.outlets(worker.name)
        self._receive: Receive
        if self._attachment:
            self._links = Links(self._sockets, worker.name, [*inlets, LISTINGS], (), plan.queue_length)
            member = Member(worker, worker.incarnation, plan, self._links, self._sockets, outlets, self._attachment)
            self._receive = member.receive
        else:
            self._links = Links(self._sockets, worker.name, inlets, outlets, plan.queue_length)
            self._receive = worker.receive_frame
        early = self._early or []
        self._early = None
        for waiting in early:
            self._transmit(*waiting)

    def serve(self, period_ns: Nanos = 0, lifelines: Sequence[int] = (), restless: bool = False) -> None:
        """As `run_on_wall_clock`. The worker is closed at the end."""
        scheduler: Scheduler = self.worker
        loader = WeightsLoader(self.worker, self._receive)
        inputs = []
        for inlet in self._links.inlets:
            if Publication in inlet.topic.kinds:
                scheduler = loader
                inputs.append(_SocketInput(inlet, partial(inlet.take, loader.hold)))
            elif inlet.topic is _TRANSITIONS:
                inputs.append(_SocketInput(inlet, partial(self._take_transitions, inlet)))
            else:
                inputs.append(_SocketInput(inlet, partial(inlet.take, self._receive)))
        with closing(self.worker):
            run_on_wall_clock(scheduler, inputs, period_ns, lifelines, restless)

    def close(self, linger_ms: int = 0) -> None:
        """After `serve`. A newest-wins message that has not been read yet is lost when its sender hangs up."""
        if self._early is None:
            self._links.close(linger_ms)

    def _take_transitions(self, inlet: Inlet) -> None:
        """Those that would overflow the worker's queue wait in ZeroMQ's."""
        if self.worker.inbox.has_room(inlet.frames_per_take):
            inlet.take(self._receive)

    def _transmit(self, workers: list[str], topic: Topic, envelope: Envelope | bytes) -> None:
        if self._early is not None:
            self._early.append((workers, topic, envelope))
            return
        frame = envelope if isinstance(envelope, bytes) else self.worker.codec.encode(envelope)
        if topic is _TRANSITIONS:
            now_ns = monotonic_ns()
            if now_ns < self._gather_until_ns:
                self._gathered.append((workers, topic, frame))
                return
            self._gather_until_ns = now_ns + _GATHER_NS
        if self._gathered and not topic.newest_wins:
            for waiting in self._gathered:
                self._send(*waiting)
            self._gathered.clear()
        self._send(workers, topic, frame)

    def _send(self, workers: list[str], topic: Topic, frame: bytes) -> None:
        for worker in workers:
            if not self._links.send(worker, topic, frame):
                self.worker.counts["messages_dropped"] += 1


def _spend_nothing(_: Nanos) -> None:
    pass
