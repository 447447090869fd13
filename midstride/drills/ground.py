"""The drill's hold on its subject: it starts it, orders it about, and waits for what the record shows."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import psutil

from midstride.deploy.processes import alive, with_descendants
from midstride.drills.notes import Kind, Pipes
from midstride.drills.record import DrillLog
from midstride.runtime.durations import SECOND, Nanos
from midstride.runtime.faults import Fault

Found = TypeVar("Found")
START_S = 150.0
"""Also the longest wait for a device's own reset."""
_LOOK_EVERY_S, _STOP_S = 0.01, 30.0


class Broken(Exception):
    """A promise was broken so that this run cannot be drilled further."""


class DrillRun:
    def __init__(self, folder: Path) -> None:
        self.pipes, self.record = Pipes(folder), DrillLog()
        self.summary: dict[str, Any] = {}
        self.out = folder
        """The present run's folder."""
        self.witnessed = False
        """Whether a run is under way, and keeps a record."""
        self.may_halt = self.may_end = self.given_up = False
        self._folder, self._runs, self._heard = folder, 0, b""
        self._process: subprocess.Popen[bytes] | None = None

    def start(self, resume: bool = False) -> None:
        self.stop()
        if not resume:
            self._runs += 1
            self.out, self.record = self._folder / f"run-{self._runs}", DrillLog()
        command = [sys.executable, "-P", "-m", "midstride.drills.subject", str(self._folder), str(self.out)]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(str(Path(entry).resolve()) for entry in sys.path)}
        self._process = subprocess.Popen(command, 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
        assert self._process.stdout
        os.set_blocking(self._process.stdout.fileno(), False)
        self.summary, self._heard, self.witnessed = {}, b"", not resume
        self.may_halt = self.may_end = self.given_up = False
        self.wait(lambda: self.summary.get("status") == "running", START_S, "the run did not start")

    def stop(self) -> None:
        """End the run in good order if it can, and leave none of its processes."""
        if self._process is None:
            return
        with self._process as process:
            assert process.stdin
            assert process.stdout
            everything = self.processes()
            process.stdout.close()
            process.stdin.close()
            try:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_STOP_S)
            finally:
                kill(everything)
        self._process, self.witnessed = None, False
        self.pipes.take()

    def close(self) -> None:
        try:
            self.stop()
        finally:
            self.pipes.close()

    def processes(self) -> list[psutil.Process]:
        """The driver first."""
        running = self._process is not None and self._process.poll() is None
        return with_descendants([psutil.Process(self._process.pid)]) if self._process and running else []

    def count(self, name: str) -> float:
        return float(self.summary["counts"].get(name, 0))

    def order(self, order: Any) -> None:
        assert self._process
        assert self._process.stdin
        with suppress(BrokenPipeError):  # the next wait says that the run has ended
            self._process.stdin.write(json.dumps(order).encode() + b"\n")

    def inject(self, fault: Fault) -> Nanos:
        """When it began."""
        asked_ns = time.monotonic_ns()
        self.order(fault)
        return self.wait(lambda: self.record.first(asked_ns, Kind.INJECTED), 10, "the supervisor did not answer").at_ns

    def wait(self, look: Callable[[], Found | None], limit_s: float, otherwise: str) -> Found:
        if found := self.look_for(look, limit_s):
            return found
        raise Broken(otherwise)

    def look_for(self, look: Callable[[], Found | None], limit_s: float) -> Found | None:
        deadline_s = time.monotonic() + limit_s
        while True:
            self._listen()
            if (found := look()) or time.monotonic() > deadline_s:
                return found
            time.sleep(_LOOK_EVERY_S)

    def idle(self, duration_ns: Nanos) -> None:
        self.look_for(lambda: None, duration_ns / SECOND)

    def _listen(self) -> None:
        assert self._process
        assert self._process.stdout
        ended = self._process.poll() is not None
        self.record.add(self.pipes.take())
        *lines, self._heard = (self._heard + (self._process.stdout.read() or b"")).split(b"\n")
        for line in lines[-2:]:
            self.summary |= json.loads(line)
        if ended and not self.may_end:
            raise Broken(f"the run ended: {self.summary.get('cause') or f'exit status {self._process.returncode}'}")
        if self.summary.get("needs_arming") and not self.may_halt:
            raise Broken(f"the device halted for a cause of its own: {self.summary['halted']}")


def kill(processes: list[psutil.Process]) -> None:
    for process in filter(alive, processes):
        with suppress(psutil.NoSuchProcess):
            process.kill()
