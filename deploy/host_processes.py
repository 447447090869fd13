"""Signals, watches and cleans up a run's worker processes on each host, and holds what they share there."""

import os
import signal
import threading
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import psutil

from midstride.deploy.cluster.code_upload import CodeLocation, CodeUpload
from midstride.deploy.cluster.connect import start_actor
from midstride.deploy.processes import alive
from midstride.deploy.worker_output import CapturedOutput
from midstride.runtime.clocks.cores import Cores, Starvation, claim_cores
from midstride.runtime.durations import SECOND, Nanos
from midstride.runtime.storage.files import scratch_folder

INTERRUPT = signal.SIGUSR2
"""Ends a worker's slow call."""
_SYNC_EVERY_S = 0.25
_CLOSE_TIMEOUT_S = 1.0
_LONGEST_FREEZE_S = 86_400  # a timer cannot be set to never


@dataclass(frozen=True)
class HostResources:
    """What the workers of a run on one host share."""

    sockets: Path
    cores: Cores
    owner_pid: int
    """The process that holds these. Workers halt and end when it does."""
    code_location: CodeLocation


class Request(NamedTuple):
    """A call to a method of another host's `HostProcesses`."""

    method: Literal["adopt", "kill", "freeze", "interrupt", "close"]
    arguments: tuple[int, ...] = ()


class _Watched(NamedTuple):
    process: psutil.Process
    starvation: Starvation


class HostProcesses:
    """The workers' processes on this host. It is a plain object in the driver, and a Ray actor on each other host.

    After `open`, no call waits.
    """

    def __init__(self) -> None:
        self._stack = ExitStack()
        self._watched: dict[int, _Watched] = {}
        self._outputs: dict[int, CapturedOutput] = {}

    def open(self, upload: CodeUpload | None = None) -> HostResources:
        """Claim a control core and a folder for sockets. On another host, also unpack the user's code."""
        cores = self._stack.enter_context(claim_cores())
        folder = self._stack.enter_context(scratch_folder())
        code_location = upload.unpack(folder / "code") if upload else CodeLocation.here()
        return HostResources(folder, cores, os.getpid(), code_location)

    def adopt(self, pid: int) -> None:
        """Watch a worker's process from now on. No other process is ever signalled."""
        with suppress(psutil.NoSuchProcess):
            self._watched[pid] = _Watched(psutil.Process(pid), Starvation())
        with suppress(OSError):  # it has died already
            self._outputs[pid] = CapturedOutput(pid)

    def take_output(self) -> str:
        """What the workers have written to their standard streams since the last call."""
        text = ""
        for pid in list(self._outputs):
            gone = self.gone(pid)
            text += self._outputs[pid].take()
            if gone:
                self._outputs.pop(pid).close()
        return text

    def gone(self, pid: int) -> bool:
        return pid not in self._watched or not alive(self._watched[pid].process)

    def starved_ns(self, pid: int) -> Nanos:
        """A running total of the time that the process has waited for a core."""
        return self._watched[pid].starvation.total_ns(pid) if pid in self._watched else 0

    def kill(self, pid: int) -> None:
        self._signal(pid, psutil.Process.kill)

    def freeze(self, pid: int, duration_ns: Nanos) -> None:
        self._signal(pid, psutil.Process.suspend)
        duration_s = min(duration_ns / SECOND, _LONGEST_FREEZE_S)
        thaw = threading.Timer(duration_s, self._signal, (pid, psutil.Process.resume))
        thaw.daemon = True
        thaw.start()

    def interrupt(self, pid: int) -> None:
        self._signal(pid, lambda process: process.send_signal(INTERRUPT))

    def sync(self, requests: list[Request]) -> tuple[dict[int, Nanos], str]:
        """Carry out the driver's requests. Returns `starved_ns` of each living process by pid, and their output."""
        output = self.take_output()
        for request in requests:
            getattr(self, request.method)(*request.arguments)
        self._watched = {pid: watched for pid, watched in self._watched.items() if not self.gone(pid)}
        return {pid: self.starved_ns(pid) for pid in self._watched}, output

    def close(self) -> None:
        for pid in list(self._watched):
            self.kill(pid)
        while self._outputs:
            self._outputs.popitem()[1].close()
        self._stack.close()

    def _signal(self, pid: int, send: Callable[[psutil.Process], None]) -> None:
        with suppress(KeyError, psutil.NoSuchProcess):
            send(self._watched[pid].process)


class RemoteHostProcesses:
    """The driver's proxy for the `HostProcesses` of another host. No call waits: a thread carries them there."""

    def __init__(self, host_id: str, upload: CodeUpload) -> None:
        self._actor = start_actor(HostProcesses, host_id)
        self.resources_reference = self._actor.open.remote(upload)
        """Ray's reference to the host's `HostResources`."""
        self._requests: deque[Request] = deque()
        self._starved_ns: dict[int, Nanos] = {}
        self._gone: set[int] = set()
        self._output: deque[str] = deque(maxlen=256)
        self._closing = threading.Event()
        self._given_up = False
        self._thread = threading.Thread(target=self._keep_in_sync, name="host-processes", daemon=True)
        self._thread.start()

    @property
    def lost(self) -> bool:
        """Whether Ray has given up the actor on that host."""
        return not self._thread.is_alive()

    def adopt(self, pid: int) -> None:
        self._gone.discard(pid)
        self._requests.append(Request("adopt", (pid,)))

    def gone(self, pid: int) -> bool:
        """True only once the host has said so."""
        return pid in self._gone

    def starved_ns(self, pid: int) -> Nanos:
        return self._starved_ns.get(pid, 0)

    def kill(self, pid: int) -> None:
        self._requests.append(Request("kill", (pid,)))

    def freeze(self, pid: int, duration_ns: Nanos) -> None:
        self._requests.append(Request("freeze", (pid, duration_ns)))

    def interrupt(self, pid: int) -> None:
        self._requests.append(Request("interrupt", (pid,)))

    def take_output(self) -> str:
        return "".join(self._output.popleft() for _ in range(len(self._output)))

    def close(self) -> None:
        self._requests.append(Request("close"))
        self._closing.set()
        self._thread.join(_CLOSE_TIMEOUT_S)
        self._given_up = True
        self._thread.join()
        del self._actor  # Ray ends an actor that nothing refers to

    def _keep_in_sync(self) -> None:
        """Requests stay queued until the host has answered, so a short loss of the link loses none."""
        import ray

        while not self._given_up:
            closing = self._closing.wait(_SYNC_EVERY_S)
            if closing and not self._requests:
                return
            requests = list(self._requests.copy())  # copying is atomic, and other threads may be appending
            answer = self._actor.sync.remote(requests)
            while not ray.wait([answer], timeout=_SYNC_EVERY_S)[0]:
                if self._given_up:
                    return
            try:
                living, output = ray.get(answer)
            except ray.exceptions.ActorUnavailableError:
                continue
            except ray.exceptions.RayError:
                return
            if output:
                self._output.append(output)
            adopted = {request.arguments[0] for request in requests if request.method == "adopt"}
            self._gone |= (self._starved_ns.keys() | adopted) - living.keys()
            self._starved_ns = living
            for _ in requests:
                self._requests.popleft()
