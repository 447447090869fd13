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
Role = Literal["world", "restless", "control", "heavy", "wide", "background"]
_REAL_TIME_PRIORITY = {"world": 40, "restless": 40, "control": 20}
_IO_RANK = {"world": -1, "control": 5}  # the world's I/O thread goes second, which saves two switches a cycle
_NICENESS = {"world": 0, "restless": 0, "control": 3, "heavy": 3, "wide": 3, "background": 15}
_LONGEST_BUSY_US, _RESPITE_S = 25_000, 0.001


@dataclass(frozen=True)
class Cores:
    control: int | None
    """Shared by the world and light control workers. None if no core could be set aside."""
    others: frozenset[int]


@contextmanager
def claim_cores() -> Iterator[Cores]:
    """Set aside one of the allowed cores, which no other run on this machine then takes as its own."""
    allowed = frozenset(os.sched_getaffinity(0))
    with socket.socket(socket.AF_UNIX) as claim:
        for core in sorted(allowed, reverse=True) if len(allowed) > 1 else ():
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
    """Move every thread of a process, if it still exists."""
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
    """Give the calling thread, and those it starts, its core and priority. Says what was granted.

    A higher `rank` goes first within a role. Only the world is real-time without a core set aside: elsewhere a
    spinning policy would starve the supervisor that has to replace it. The `rank` of a pipeline's wide stages is
    how many workers they take: if those outnumber the other cores, they also use the world's, beneath it.
    A restless world has the core to itself and never sleeps; it polls `with_respite`.
    """
    on_control_core = cores.control is not None and role in _REAL_TIME_PRIORITY
    mine = {cores.control} if cores.control is not None and on_control_core else cores.others
    if role == "wide" and rank > len(mine) and cores.control is not None:
        mine = mine | {cores.control}
    os.sched_setaffinity(0, mine)
    where = f"core{'s' * (len(mine) > 1)} {','.join(map(str, sorted(mine)))}"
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
    limits = (_LONGEST_BUSY_US if hard_us == resource.RLIM_INFINITY else min(_LONGEST_BUSY_US, hard_us), hard_us)

    def rest(*_: object) -> None:
        time.sleep(_RESPITE_S)
        resource.setrlimit(resource.RLIMIT_RTTIME, limits)  # the kernel adds a second with each signal

    signal.signal(signal.SIGXCPU, rest)
    # The signal would kill a real-time child process, so children get ordinary priority.
    os.sched_setscheduler(0, os.SCHED_FIFO | os.SCHED_RESET_ON_FORK, os.sched_getparam(0))
    resource.setrlimit(resource.RLIMIT_RTTIME, limits)


def with_respite(poll: Poll) -> Poll:
    """Linux pauses a real-time thread that takes over 95% of a core. One that polls with this steps down for 8%."""
    granted, resting = (os.sched_getscheduler(0), os.sched_getparam(0)), False

    def resting_poll(timeout_s: int, events: int) -> list[tuple[int, int]]:
        nonlocal resting
        if resting != (time.monotonic_ns() % (100 * MILLISECOND) < 8 * MILLISECOND):
            resting = not resting
            os.sched_setscheduler(0, *((os.SCHED_OTHER, os.sched_param(0)) if resting else granted))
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
            self._counters, self._since_ns = counters, now
        return int(counters[1]) + now - self._since_ns
