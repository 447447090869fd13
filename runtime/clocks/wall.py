"""The wall driver: one worker's loop on the real clock, linked to the others by ZeroMQ."""

import ctypes
import os
import select
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from time import monotonic_ns

from midstride.runtime.clocks.cores import Poll, with_respite
from midstride.runtime.durations import MICROSECOND, NEVER, SECOND, Nanos
from midstride.runtime.experience import Transition
from midstride.runtime.messages import TOPICS, Envelope, Topic
from midstride.runtime.node import Plan
from midstride.runtime.transport.discovery import LISTINGS, Attachment, Member
from midstride.runtime.transport.sockets import Inlet, Links
from midstride.runtime.worker import Worker

_ABSOLUTE = 1


class Alarm:
    """Linux's timerfd, which `os` offers only from Python 3.13."""

    def __init__(self, period_ns: Nanos) -> None:
        """Once it has rung, it is due again after `period_ns`. With 0 it rings once."""
        library = ctypes.CDLL(None, use_errno=True)
        self.descriptor: int = library.timerfd_create(time.CLOCK_MONOTONIC, os.O_CLOEXEC)
        if self.descriptor < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self.due_ns = NEVER
        self._period_ns, self._set = period_ns, library.timerfd_settime
        self._times = (ctypes.c_long * 4)(*divmod(period_ns, SECOND))

    def set(self, due_ns: Nanos) -> None:
        self.due_ns = due_ns
        self._times[2], self._times[3] = divmod(due_ns, SECOND)
        self._set(self.descriptor, _ABSOLUTE, self._times, None)

    def hear(self) -> None:
        """Call it when the descriptor is readable."""
        self.due_ns += self._period_ns * int.from_bytes(os.read(self.descriptor, 8), sys.byteorder)

    def close(self) -> None:
        os.close(self.descriptor)


_SPIN_NS = 60 * MICROSECOND
_TRANSITIONS, _GATHER_NS = TOPICS[Transition], 900 * MICROSECOND
"""Above 1 kHz, transitions leave a few at a time, or with the next beat: waking another core is costly."""
_EVENTS = 16  # from one wait


class WallLoop:
    def __init__(
        self, name: str, plan: Plan, roster: Mapping[str, int], sockets: Path, attachment: Attachment | None = None
    ) -> None:
        """With no `attachment`, all the run's workers have their sockets in this one folder."""
        self._attachment, self._incarnation = attachment, roster[name]
        self._name, self._plan, self._sockets = name, plan, sockets
        self._early: list[tuple[list[str], Topic, Envelope | bytes]] | None = []
        self._gathered: list[tuple[list[str], Topic, bytes]] = []
        self._gather_until_ns = 0
        self.worker = Worker(name, plan, roster, monotonic_ns, _spend_nothing, self._transmit)

    def link(self) -> None:
        """Open the sockets, whose I/O thread takes the caller's core and priority. Call it before `serve`."""
        name, plan = self._name, self._plan
        inputs = dict.fromkeys(topic for kind, topic in TOPICS.items() if name in plan.receivers(kind))
        outputs = {(worker, TOPICS[kind]) for kind in plan.outputs(name) for worker in plan.receivers(kind)}
        outside = [output for output in outputs if output[0] != name]
        if self._attachment:
            self._links = Links(self._sockets, name, [*inputs, LISTINGS], (), plan.queue_length)
            member = Member(self.worker, self._incarnation, plan, self._links, self._sockets, outside, self._attachment)
            self._receive = member.receive
        else:
            self._links = Links(self._sockets, name, inputs, outside, plan.queue_length)
            self._receive = self.worker.receive_frame
        early, self._early = self._early or [], None
        for waiting in early:
            self._transmit(*waiting)

    def serve(self, period_ns: Nanos = 0, lifelines: Sequence[int] = (), restless: bool = False) -> None:
        """Run until the worker stops, or one of the `lifelines` descriptors becomes readable.

        A worker that keeps a period polls the last moments before each timer away, since a sleep ends late. A
        `restless` one polls all the time.
        """
        with ExitStack() as stack:
            stack.callback(self.worker.close)
            alarm, waiting = stack.enter_context(closing(Alarm(period_ns))), stack.enter_context(select.epoll())
            for descriptor in (*lifelines, alarm.descriptor, *(inlet.descriptor for inlet in self._links.inlets)):
                waiting.register(descriptor, select.EPOLLIN)
            if restless:
                self._turn(with_respite(waiting.poll), alarm, NEVER)
            else:
                self._turn(waiting.poll, alarm, min(_SPIN_NS, period_ns // 8))

    def close(self, linger_ms: int = 0) -> None:
        """After `serve`. A newest-wins message that has not been read yet is lost when its sender hangs up."""
        if self._early is None:
            self._links.close(linger_ms)

    def _turn(self, wait: Poll, alarm: Alarm, spin_ns: Nanos) -> None:
        worker, work, receive = self.worker, self.worker.work, self._receive
        inlets = {inlet.descriptor: inlet for inlet in self._links.inlets}
        taken = list(self._links.inlets)
        while not worker.stopped:
            wake_ns = work() - spin_ns
            if worker.stopped:
                return
            if taken:
                taken = list(filter(Inlet.has_more, taken))
            sleeps = not taken and wake_ns > monotonic_ns()
            if sleeps and wake_ns != alarm.due_ns:
                alarm.set(wake_ns)
            for descriptor, _ in wait(-sleeps, _EVENTS):
                if inlet := inlets.get(descriptor):
                    if inlet not in taken:
                        taken.append(inlet)
                elif descriptor == alarm.descriptor:
                    alarm.hear()
                else:
                    return
            for inlet in taken:
                # Transitions that would overflow the worker's queue wait in ZeroMQ's.
                if inlet.topic is not _TRANSITIONS or worker.has_room(inlet.frames_per_take):
                    inlet.take(receive)

    def _transmit(self, workers: list[str], topic: Topic, envelope: Envelope | bytes) -> None:
        if self._early is not None:
            self._early.append((workers, topic, envelope))
            return
        frame = envelope if isinstance(envelope, bytes) else self.worker.codec.encode(envelope)
        if topic is _TRANSITIONS:
            if (now_ns := monotonic_ns()) < self._gather_until_ns:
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
