"""Which core each worker runs on, and at what priority."""

import errno
import os
import resource
import signal
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from midstride.runtime.durations import MILLISECOND

Poll = Callable[[int, int], list[tuple[int, int]]]
"""`epoll.poll(timeout_s, most_events)`."""
Role = Literal["world", "restless", "control", "heavy", "wide", "background"]
"""What a worker does, which decides its core and priority.

world       keeps the period, on the control core, above all others
restless    a world that has the control core to itself, and polls instead of sleeping
control     light work between a reading and its command, on the control core
heavy       slow work on that path, on the other cores
wide        a pipeline's heavy stage, which may also use the control core
background  the learner, on the other cores, below all others
"""
_REAL_TIME_PRIORITY = {"world": 40, "restless": 40, "control": 20}
_IO_RANK = {"world": -1, "control": 5}  # the world's I/O thread goes second, which saves two switches a cycle
_NICENESS = {"world": 0, "restless": 0, "control": 3, "heavy": 3, "wide": 3, "background": 15}
_LONGEST_BUSY_US = 25_000
_YIELD_S = 0.001
_RESPITE_NS = 8 * MILLISECOND
_RESPITE_EVERY_NS = 100 * MILLISECOND


@dataclass(frozen=True)
class Cores:
    """How a run divides the cores of one host."""

    control: int | None
    """Shared by the world and light control workers. None if no core could be set aside."""
    others: frozenset[int]


@contextmanager
def claim_cores() -> Iterator[Cores]:
    """Set aside one of the allowed cores, which no other run on this machine then takes as its own."""
    allowed = frozenset(os.sched_getaffinity(0))
    candidates = sorted(allowed, reverse=True) if len(allowed) > 1 else []
    with socket.socket(socket.AF_UNIX) as claim:
        for core in candidates:
            try:
                claim.bind(f"\0midstride-core-{core}")  # an abstract name: free again however this process ends
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
            else:
                yield Cores(core, allowed - {core})
                return
        yield Cores(None, allowed)


def pin(pid: int, cores: frozenset[int]) -> None:
    """Move every thread of a process to these cores, if it still exists."""
    with suppress(FileNotFoundError, ProcessLookupError):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread.name), cores)


def take_io_role(role: Role, cores: Cores, rank: int = 0) -> str:
    """As `take_role`, for the I/O thread of a worker of this role and rank."""
    if role == "restless":
        cores = Cores(None, cores.others)
    return take_role(role, cores, rank + _IO_RANK.get(role, 0))


def take_role(role: Role, cores: Cores, rank: int = 0) -> str:
    """Give the calling thread, and those it starts, its cores and priority. Returns what was granted, in words.

    A higher `rank` goes first within a role. For a wide stage, `rank` is instead the number of wide workers: if they
    outnumber the other cores, they also use the control core, below the world.
    """
    on_control_core = cores.control is not None and role in _REAL_TIME_PRIORITY
    allowed = cores.others
    if cores.control is not None and on_control_core:
        allowed = frozenset({cores.control})
    elif cores.control is not None and role == "wide" and rank > len(cores.others):
        allowed |= {cores.control}
    os.sched_setaffinity(0, allowed)
    noun = "cores" if len(allowed) > 1 else "core"
    where = f"{noun} {','.join(map(str, sorted(allowed)))}"
    # With no control core, only the world is real-time: a spinning policy would starve the supervisor that replaces it.
    if on_control_core or role == "world":
        priority = _REAL_TIME_PRIORITY[role] + rank
        with suppress(PermissionError):
            os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(priority))
            return f"{where}, real-time priority {priority}"
    os.setpriority(os.PRIO_PROCESS, 0, max(_NICENESS[role], os.getpriority(os.PRIO_PROCESS, 0)))
    Path("/proc/self/timerslack_ns").write_text("1")
    return f"{where}, nice {os.getpriority(os.PRIO_PROCESS, 0)}"


def yield_when_stuck() -> None:
    """Make the calling main thread, if it is real-time, sleep briefly whenever it has run for long without sleeping.

    A real-time thread that spins keeps the kernel's own threads off its core for about a second. Whoever waits for
    one of those waits as long, whatever its priority: the world, or the supervisor's link to it.
    """
    if os.sched_getscheduler(0) != os.SCHED_FIFO:
        return
    hard_us = resource.getrlimit(resource.RLIMIT_RTTIME)[1]
    soft_us = _LONGEST_BUSY_US if hard_us == resource.RLIM_INFINITY else min(_LONGEST_BUSY_US, hard_us)
    limits = (soft_us, hard_us)

    def rest(*_: object) -> None:
        time.sleep(_YIELD_S)
        resource.setrlimit(resource.RLIMIT_RTTIME, limits)  # the kernel adds a second with each signal

    signal.signal(signal.SIGXCPU, rest)
    # The signal would kill a real-time child process, so children get ordinary priority.
    os.sched_setscheduler(0, os.SCHED_FIFO | os.SCHED_RESET_ON_FORK, os.sched_getparam(0))
    resource.setrlimit(resource.RLIMIT_RTTIME, limits)


def with_respite(poll: Poll) -> Poll:
    """Wrap `poll` so that the calling thread drops to ordinary priority for 8% of the time.

    Linux pauses a real-time thread that takes over 95% of a core.
    """
    policy = os.sched_getscheduler(0)
    priority = os.sched_getparam(0)
    resting = False

    def resting_poll(timeout_s: int, events: int) -> list[tuple[int, int]]:
        nonlocal resting
        should_rest = time.monotonic_ns() % _RESPITE_EVERY_NS < _RESPITE_NS
        if should_rest != resting:
            resting = should_rest
            if resting:
                os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
            else:
                os.sched_setscheduler(0, policy, priority)
        return poll(timeout_s, events)

    return resting_poll


class Starvation:
    """How long one process's main thread has been able to run, but kept waiting for a core."""

    def __init__(self) -> None:
        self._counters: list[str] = []
        self._since_ns = 0

    def total_ns(self, pid: int) -> int:
        """The kernel counts a wait only once it ends, so the present one is timed from call to call."""
        try:
            counters = Path(f"/proc/{pid}/schedstat").read_text().split()
            runnable = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] == b"R"
        except (OSError, IndexError):
            return 0
        now = time.monotonic_ns()
        if counters != self._counters or not runnable:
            self._counters = counters
            self._since_ns = now
        waited_ns = int(counters[1])
        return waited_ns + now - self._since_ns
