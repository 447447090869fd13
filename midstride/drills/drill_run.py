"""Starts the run that is drilled, gives it orders, and waits for its events and summaries."""

import json
import os
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Literal, TypeVar

import psutil

from midstride.deploy.processes import environment_with_python_path, kill, module_command, with_descendants
from midstride.drills.event_log import DrillLog
from midstride.drills.events import DrillPipes, EventKind
from midstride.runtime.durations import SECOND, Nanos
from midstride.runtime.faults import Fault
from midstride.runtime.json_types import Parsed

Found = TypeVar("Found")
START_S = 150.0
"""The longest wait for a run to start, and for a device's own reset."""
_POLL_S = 0.01
_STOP_TIMEOUT_S = 30.0


class RunBroken(Exception):
    """A promise was broken so badly that this run cannot be drilled further."""


class DrillRun:
    """The drill's handle on its run. After `stop`, `start` begins another."""

    def __init__(self, folder: Path) -> None:
        """`folder` is the drill's scratch folder, which holds the experiment."""
        self.pipes = DrillPipes(folder)
        self.log = DrillLog()
        self.summary: Parsed = {}
        """The newest from `run_process`."""
        self.out = folder
        """The present run's folder."""
        self.probed = False
        """Whether a run is under way, and sends events. A resumed run sends none."""
        self.halt_expected = False
        self.end_expected = False
        self.given_up = False
        self._folder = folder
        self._runs = 0
        self._partial_line = b""
        self._process: subprocess.Popen[bytes] | None = None

    def start(self, resume: bool = False) -> None:
        """Start a new run, or resume the last, and wait until it is running."""
        self.stop()
        if not resume:
            self._runs += 1
            self.out = self._folder / f"run-{self._runs}"
            self.log = DrillLog()
        self._process = subprocess.Popen(
            module_command("midstride.drills.run_process", self._folder, self.out),
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment_with_python_path(),
        )
        assert self._process.stdout
        os.set_blocking(self._process.stdout.fileno(), False)
        self.summary = {}
        self._partial_line = b""
        self.probed = not resume
        self.halt_expected = False
        self.end_expected = False
        self.given_up = False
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
                    process.wait(_STOP_TIMEOUT_S)
            finally:
                kill(everything)
        self._process = None
        self.probed = False
        self.pipes.take_events()  # so that the next run's log has none of this one's

    def close(self) -> None:
        try:
            self.stop()
        finally:
            self.pipes.close()

    def processes(self) -> list[psutil.Process]:
        """All of the run's processes, the driver first."""
        if self._process is None or self._process.poll() is not None:
            return []
        return with_descendants([psutil.Process(self._process.pid)])

    def count(self, name: str) -> float:
        return float(self.summary["counts"].get(name, 0))

    def restarts(self) -> dict[str, int]:
        """By worker."""
        return {name: worker["restarts"] for name, worker in self.summary["workers"].items()}

    def order(self, order: Fault | Literal["arm"]) -> None:
        assert self._process
        assert self._process.stdin
        with suppress(BrokenPipeError):  # the next wait says that the run has ended
            self._process.stdin.write(json.dumps(order).encode() + b"\n")

    def inject(self, fault: Fault) -> Nanos:
        """Inject a fault, and return when it began."""
        asked_ns = time.monotonic_ns()
        self.order(fault)
        injected = self.wait(lambda: self.log.first(asked_ns, EventKind.INJECTED), 10, "the supervisor did not answer")
        return injected.at_ns

    def wait(self, condition: Callable[[], Found | None], timeout_s: float, otherwise: str) -> Found:
        """As `poll`, but raises RunBroken with the phrase `otherwise` when the time is up."""
        if found := self.poll(condition, timeout_s):
            return found
        raise RunBroken(otherwise)

    def poll(self, condition: Callable[[], Found | None], timeout_s: float) -> Found | None:
        """Follow the run until `condition` gives a true value or the time is up, and return its last value."""
        deadline_s = time.monotonic() + timeout_s
        while True:
            self._receive()
            found = condition()
            if found or time.monotonic() > deadline_s:
                return found
            time.sleep(_POLL_S)

    def sleep(self, duration_ns: Nanos) -> None:
        """Follow the run for this long."""
        self.poll(lambda: None, duration_ns / SECOND)

    def _receive(self) -> None:
        """Take the new events and summaries. Raises RunBroken if the run has ended or halted unexpectedly."""
        assert self._process
        assert self._process.stdout
        ended = self._process.poll() is not None
        self.log.add(self.pipes.take_events())
        *lines, self._partial_line = (self._partial_line + (self._process.stdout.read() or b"")).split(b"\n")
        for line in lines[-2:]:  # the last may hold only the cause of a failure
            self.summary |= json.loads(line)
        if ended and not self.end_expected:
            cause = self.summary.get("cause") or f"exit status {self._process.returncode}"
            raise RunBroken(f"the run ended: {cause}")
        if self.summary.get("needs_arming") and not self.halt_expected:
            raise RunBroken(f"the device halted for a cause of its own: {self.summary['halted']}")
