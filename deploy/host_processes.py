"""What a run holds on each of its hosts, and its hands on the processes there."""

import os
import threading
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from midstride.deploy.cluster.code_upload import CodeLocation, CodeUpload
from midstride.deploy.cluster.connect import on_host
from midstride.deploy.embedded import alive
from midstride.runtime.clocks.cores import Cores, Starvation, claim_cores
from midstride.runtime.durations import SECOND, Nanos
from midstride.runtime.storage.files import scratch_folder

_TEND_EVERY_S = 0.25


@dataclass(frozen=True)
class Site:
    """What the workers of a run on one host share."""

    sockets: Path
    cores: Cores
    steward_pid: int
    code_location: CodeLocation


class HostProcesses:
    """A plain object in the driver, and a Ray actor on each other host. After `open`, no call waits."""

    def __init__(self) -> None:
        self._stack = ExitStack()
        self._processes: dict[int, tuple[psutil.Process, Starvation]] = {}

    def open(self, upload: CodeUpload | None = None) -> Site:
        cores, folder = self._stack.enter_context(claim_cores()), self._stack.enter_context(scratch_folder())
        return Site(folder, cores, os.getpid(), upload.unpack(folder / "code") if upload else CodeLocation.here())

    def adopt(self, pid: int) -> None:
        with suppress(psutil.NoSuchProcess):
            self._processes[pid] = (psutil.Process(pid), Starvation())

    def gone(self, pid: int) -> bool:
        return pid not in self._processes or not alive(self._processes[pid][0])

    def starved_ns(self, pid: int) -> Nanos:
        return self._processes[pid][1].total_ns(pid) if pid in self._processes else 0

    def kill(self, pid: int) -> None:
        self._signal(pid, psutil.Process.kill)

    def freeze(self, pid: int, duration_ns: Nanos) -> None:
        self._signal(pid, psutil.Process.suspend)
        thaw = threading.Timer(min(duration_ns / SECOND, 86_400), self._signal, (pid, psutil.Process.resume))
        thaw.daemon = True
        thaw.start()

    def tend(self, calls: list[tuple[Any, ...]]) -> dict[int, Nanos]:
        """Make these calls, each a method's name and arguments. Gives `starved_ns` of each process that lives."""
        for method, *arguments in calls:
            getattr(self, method)(*arguments)
        self._processes = {pid: kept for pid, kept in self._processes.items() if not self.gone(pid)}
        return {pid: self.starved_ns(pid) for pid in self._processes}

    def close(self) -> None:
        for pid in list(self._processes):
            self.kill(pid)
        self._stack.close()

    def _signal(self, pid: int, send: Callable[[psutil.Process], None]) -> None:
        with suppress(KeyError, psutil.NoSuchProcess):
            send(self._processes[pid][0])


class RemoteHostProcesses:
    """Stands in the driver for the steward of another host. A thread carries its calls there, whenever it can."""

    def __init__(self, host_id: str, upload: CodeUpload) -> None:
        import ray

        self._ray = ray
        actor_class: Any = ray.remote(HostProcesses)
        self._actor = actor_class.options(**on_host(host_id)).remote()
        self.site = self._actor.open.remote(upload)
        """A Ray reference."""
        self._calls: deque[tuple[Any, ...]] = deque()
        self._starved_ns: dict[int, Nanos] = {}
        self._gone: set[int] = set()
        self._closing, self._closed = threading.Event(), False
        self._thread = threading.Thread(target=self._tend, name="steward", daemon=True)
        self._thread.start()

    @property
    def lost(self) -> bool:
        return not self._thread.is_alive()

    def adopt(self, pid: int) -> None:
        self._gone.discard(pid)
        self._calls.append(("adopt", pid))

    def gone(self, pid: int) -> bool:
        """Only once the host has said so."""
        return pid in self._gone

    def starved_ns(self, pid: int) -> Nanos:
        return self._starved_ns.get(pid, 0)

    def kill(self, pid: int) -> None:
        self._calls.append(("kill", pid))

    def freeze(self, pid: int, duration_ns: Nanos) -> None:
        self._calls.append(("freeze", pid, duration_ns))

    def close(self) -> None:
        self._calls.append(("close",))
        self._closing.set()
        self._thread.join(1)
        self._closed = True
        self._thread.join()
        del self._actor  # which ends it

    def _tend(self) -> None:
        ray = self._ray
        while not self._closed and (not self._closing.wait(_TEND_EVERY_S) or self._calls):
            calls = [self._calls[index] for index in range(len(self._calls))]
            answer = self._actor.tend.remote(calls)
            while not ray.wait([answer], timeout=_TEND_EVERY_S)[0]:
                if self._closed:
                    return
            try:
                living = ray.get(answer)
            except ray.exceptions.ActorUnavailableError:
                continue
            except ray.exceptions.RayError:
                return
            self._gone |= {*self._starved_ns, *(call[1] for call in calls if call[0] == "adopt")} - living.keys()
            self._starved_ns = living
            for _ in calls:
                self._calls.popleft()
