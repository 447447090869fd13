"""The virtual clock's loop: every worker in one process, on an event heap. It is deterministic for a seed."""

import os
import socket
from collections.abc import Callable, Mapping
from heapq import heappop, heappush
from itertools import count
from typing import Any

from midstride.runtime.durations import MICROSECOND, NEVER, SECOND, Nanos
from midstride.runtime.messages import Command
from midstride.runtime.node import DRIVER, Handover, Plan
from midstride.runtime.recording.trace_writer import tracer_for
from midstride.runtime.topics import Envelope, Topic
from midstride.runtime.worker import Worker

LINK_NS = 30 * MICROSECOND
RESTART_NS = SECOND


class _Process:
    """One incarnation of a worker. While it computes, its own time runs ahead of the heap's."""

    __slots__ = ("died_ns", "now_ns", "wake_ns", "worker")
    worker: Worker

    def __init__(self, now_ns: Nanos) -> None:
        self.now_ns = now_ns
        self.wake_ns = self.died_ns = NEVER

    def now(self) -> Nanos:
        return self.now_ns

    def spend(self, duration_ns: Nanos) -> None:
        self.now_ns += duration_ns


class VirtualHost:
    """Runs the workers and carries their messages. It is also the supervisor's `Host`."""

    def __init__(self, link_ns: Nanos = LINK_NS, tail_ns: Callable[[], Nanos] | None = None) -> None:
        """`tail_ns` draws how much longer than `link_ns` a command takes."""
        self._tail_ns = tail_ns
        self.now_ns: Nanos = 0
        self._link_ns = link_ns
        self._processes: dict[str, _Process] = {}
        self._events: list[tuple[Nanos, int, str, _Process | None, Any]] = []
        """(time, order, worker, sender, payload). From a sender, the payload is an envelope or (frame, topic).
        Without one it is a function to call, or None to wake the worker."""
        self._order = count()

    def boot(self, plan: Plan, roster: Mapping[str, int]) -> None:
        """Start the driver's worker, whose supervisor starts the rest."""
        self._plan = plan
        self._spawn(DRIVER, roster, Handover())

    def advance(self, events: int) -> None:
        """Handle this many events, or fewer if the run ends. It is one function since it sets a simulation's speed."""
        heap, processes, order = self._events, self._processes, self._order
        for _ in range(events):
            now, _, name, sender, payload = heappop(heap)
            self.now_ns = now
            if sender is None and payload is not None:
                payload()
                continue
            process = processes.get(name)
            if process is None or process.died_ns <= now:
                continue
            worker = process.worker
            if sender is None:
                if process.wake_ns != now:
                    continue
                process.wake_ns = NEVER
            elif sender.died_ns < now - self._link_ns:
                continue  # from a handler that never ended
            elif len(payload) == 2:
                worker.receive_frame(*payload)
            else:
                worker.receive(payload)
            if process.now_ns > now:  # still busy
                due = process.now_ns
            else:
                process.now_ns = now
                due = worker.work()
                if due < process.now_ns:
                    due = process.now_ns
                if worker.stopped:
                    process.died_ns = process.now_ns
                    if name == DRIVER:
                        return
            if due < process.wake_ns:
                process.wake_ns = due
                heappush(heap, (due, next(order), name, None, None))

    def start(self, worker: str, roster: Mapping[str, int], handover: Callable[[], Handover]) -> None:
        delay_ns = RESTART_NS if worker in self._processes else 0
        self.kill(worker)
        self._processes.pop(worker, None)

        def spawn() -> None:
            self._spawn(worker, roster, handover())

        heappush(self._events, (self.now_ns + delay_ns, next(self._order), worker, None, spawn))

    def death(self, worker: str) -> str | None:
        process = self._processes.get(worker)
        return "died" if process and process.died_ns + self._link_ns < self.now_ns else None

    def starved_ns(self, worker: str) -> Nanos:
        return 0

    def describe(self, worker: str) -> dict[str, str | int]:
        return {"host": socket.gethostname(), "pid": os.getpid()}

    def kill(self, worker: str) -> None:
        if process := self._processes.get(worker):
            process.died_ns = min(process.died_ns, self.now_ns)

    def freeze(self, worker: str, duration_ns: Nanos) -> None:
        if process := self._processes.get(worker):
            process.now_ns = max(process.now_ns, self.now_ns + duration_ns)

    def interrupt(self, worker: str) -> None:
        """No call is announced as slow on this clock."""

    def close(self) -> None:
        for process in self._processes.values():
            if process.died_ns == NEVER or process.worker.stopped:
                process.worker.close()

    def _spawn(self, name: str, roster: Mapping[str, int], handover: Handover) -> None:
        process = self._processes[name] = _Process(self.now_ns)
        heap, order, link_ns, tail_ns = self._events, self._order, self._link_ns, self._tail_ns

        def transmit(workers: list[str], topic: Topic, envelope: Envelope | bytes) -> None:
            payload = (envelope, topic) if type(envelope) is bytes else envelope
            delay_ns = link_ns + tail_ns() if tail_ns and Command in topic.kinds else link_ns
            for worker in workers:
                heappush(heap, (process.now_ns + delay_ns, next(order), worker, process, payload))

        process.worker = Worker(name, self._plan, roster, process.now, process.spend, transmit, tracer_for)
        process.worker.start(handover)
        if process.worker.stopped:
            process.died_ns = process.now_ns
        process.wake_ns = self.now_ns
        heappush(heap, (self.now_ns, next(order), name, None, None))
