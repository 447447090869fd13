"""An emulator behind a pty, in a process of its own, so that it outlives a killed host as hardware would."""

import json
import os
import select
import shutil
import subprocess
import sys
import tempfile
import termios
import time
import tty
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from midstride.devices.emulators.cable import Emulator, EmulatorConfig, EmulatorFault
from midstride.runtime.durations import MILLISECOND, NEVER, SECOND, Nanos
from midstride.runtime.errors import RunFailed

_LINGER: Nanos = 3 * SECOND
"""How long it outlives a killed driver, so that the stop can still be sent and recorded."""
_BAUDS = {getattr(termios, name): int(name[1:]) for name in dir(termios) if name[0] == "B" and name[1:].isdigit()}


class Running:
    def __init__(self, process: "subprocess.Popen[bytes]", port: Path) -> None:
        self.process = process
        self.port = str(port)
        """A link that follows the pty through replugs, as those in /dev/serial/by-id do."""

    def inject(self, fault: EmulatorFault) -> None:
        assert self.process.stdin
        self.process.stdin.write(json.dumps(fault).encode() + b"\n")


@contextmanager
def emulate(setup: EmulatorConfig, record: Path | None = None) -> Iterator[Running]:
    """`record` gets a JSON line for all that the robot applies: [monotonic ns, what, motor, value]."""
    folder = Path(tempfile.mkdtemp(prefix="midstride-"))
    port = folder / f"{setup.kind}-emulator"
    command = [sys.executable, "-P", "-m", __name__, json.dumps(setup), str(port), str(record or os.devnull)]
    # Its own session keeps Ctrl-C from ending it before the robot is halted.
    with subprocess.Popen(command, 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True) as process:
        try:
            assert process.stdout
            if not process.stdout.readline():
                raise RunFailed("The emulator did not start.")
            yield Running(process, port)
        finally:
            process.kill()
            shutil.rmtree(folder, ignore_errors=True)


class _Socket:
    """The pty. It has another number after each replug."""

    def __init__(self, link: Path) -> None:
        self._link = link
        self.fd: int | None = None
        self._name = ""
        self.attended = False

    def plug(self) -> None:
        self.fd, far = os.openpty()
        if self._name == os.ttyname(far):
            taken = self.fd, far
            self.fd, far = os.openpty()
            for fd in taken:
                os.close(fd)
        self._name = os.ttyname(far)
        tty.setraw(far)
        os.close(far)
        os.set_blocking(self.fd, False)
        self._link.symlink_to(self._name)

    def unplug(self) -> None:
        self._link.unlink(missing_ok=True)
        if self.fd is not None:
            os.close(self.fd)
        self.fd, self.attended = None, False

    def read(self) -> bytes:
        """Also learns whether a host has the port open: if none does, reading fails."""
        if self.fd is None:
            return b""
        self.attended = True
        try:
            return os.read(self.fd, 4096)
        except OSError as error:
            self.attended = isinstance(error, BlockingIOError)
            return b""

    def write(self, data: bytes) -> None:
        if data and self.attended and self.fd is not None:
            with suppress(OSError):  # a host that does not read loses bytes, as with a real adapter
                os.write(self.fd, data)

    def baud(self, expected: int) -> int:
        """The host's. termios cannot tell apart the rates that it has no name for."""
        assert self.fd is not None
        unnamed = 2 * expected if expected in _BAUDS.values() else expected
        return int(_BAUDS.get(termios.tcgetattr(self.fd)[5], unnamed))


def _serve(setup: EmulatorConfig, socket: _Socket, record: IO[str]) -> None:
    def note(*entry: Any) -> None:
        record.write(json.dumps(entry) + "\n")

    emulator = Emulator(setup, time.monotonic_ns(), note)
    socket.plug()
    print("ready", flush=True)
    ends, orders = NEVER, b""
    while (now := time.monotonic_ns()) < ends:
        socket.write(emulator.transmit(now))
        if emulator.plugged != (socket.fd is not None):
            socket.plug() if emulator.plugged else socket.unplug()
        watched = [0] * (ends == NEVER) + ([socket.fd] if socket.attended and socket.fd is not None else [])
        wait = min(emulator.due - time.monotonic_ns(), (5 if socket.attended else 2) * MILLISECOND)
        if 0 in select.select(watched, [], [], max(wait, 0) / SECOND)[0]:
            if not (order := os.read(0, 4096)):
                ends = now + _LINGER
            *lines, orders = (orders + order).split(b"\n")
            for line in lines:
                emulator.inject(time.monotonic_ns(), EmulatorFault(*json.loads(line)))
        attended, data, now = socket.attended, socket.read(), time.monotonic_ns()
        if socket.attended and not attended:
            emulator.opened(now)
        if data:
            emulator.receive(now, data, socket.baud(setup.baud))


def _main(setup_json: str, link: str, record: str) -> None:
    setup = EmulatorConfig(*json.loads(setup_json))
    socket = _Socket(Path(link))
    try:
        with Path(record).open("a", buffering=1) as lines:
            _serve(setup._replace(faults=[EmulatorFault(*fault) for fault in setup.faults]), socket, lines)
    finally:
        socket.unplug()
        Path(link).parent.rmdir()


if __name__ == "__main__":
    _main(*sys.argv[1:])
