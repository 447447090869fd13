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

from pydantic import TypeAdapter

from midstride.devices.emulators.config import EmulatorConfig, EmulatorFault
from midstride.devices.emulators.emulator import Emulator
from midstride.devices.emulators.robot import LogEvent, logging_to
from midstride.devices.emulators.twin.remote import TwinServer, find_twin
from midstride.devices.emulators.twin.scene import Twin
from midstride.runtime.durations import MILLISECOND, NEVER, SECOND, Nanos
from midstride.runtime.errors import BadInput, RunFailed

_STDIN = 0
_READY = "ready"
_LINGER_NS: Nanos = 3 * SECOND
"""How long it outlives a killed driver, so that the stop can still be sent and recorded."""
_BAUDS = {getattr(termios, name): int(name[1:]) for name in dir(termios) if name[0] == "B" and name[1:].isdigit()}


class EmulatorProcess:
    def __init__(self, process: "subprocess.Popen[bytes]", port: Path) -> None:
        self.process = process
        self.port = str(port)
        """A link that follows the pty through replugs, as those in /dev/serial/by-id do."""

    def twin(self) -> Twin | None:
        return find_twin(self.port)

    def inject(self, fault: EmulatorFault) -> None:
        assert self.process.stdin
        self.process.stdin.write(json.dumps(fault).encode() + b"\n")


@contextmanager
def emulate(config: EmulatorConfig, record: Path | None = None) -> Iterator[EmulatorProcess]:
    """`record` is as for `logging_to`, with monotonic times. Raises BadInput."""
    folder = Path(tempfile.mkdtemp(prefix="midstride-"))
    port = folder / f"{config.kind}-emulator"
    command = [sys.executable, "-P", "-m", __name__, json.dumps(config), str(port), str(record or os.devnull)]
    # Its own session keeps Ctrl-C from ending it before the robot is halted.
    with subprocess.Popen(
        command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
    ) as process:
        try:
            assert process.stdout
            answer = process.stdout.readline().decode().strip()
            if not answer:
                raise RunFailed("The emulator did not start.")
            if answer != _READY:
                raise BadInput(answer)
            yield EmulatorProcess(process, port)
        finally:
            process.kill()
            shutil.rmtree(folder, ignore_errors=True)


class _Pty:
    """The emulator's serial port, behind a symbolic link. It has another number after each replug."""

    def __init__(self, link: Path) -> None:
        self.link = link
        self.fd: int | None = None
        self._name = ""
        self.opened_by_host = False

    def plug(self) -> None:
        self.fd, far = os.openpty()
        if self._name == os.ttyname(far):  # hold on to this one, to be given another
            taken = (self.fd, far)
            self.fd, far = os.openpty()
            for fd in taken:
                os.close(fd)
        self._name = os.ttyname(far)
        tty.setraw(far)
        os.close(far)
        os.set_blocking(self.fd, False)
        self.link.symlink_to(self._name)

    def unplug(self) -> None:
        self.link.unlink(missing_ok=True)
        if self.fd is not None:
            os.close(self.fd)
        self.fd = None
        self.opened_by_host = False

    def read(self) -> bytes:
        """Also learns whether a host has the port open: if none does, reading fails."""
        if self.fd is None:
            return b""
        self.opened_by_host = True
        try:
            return os.read(self.fd, 4096)
        except OSError as error:
            self.opened_by_host = isinstance(error, BlockingIOError)
            return b""

    def write(self, data: bytes) -> None:
        if data and self.opened_by_host and self.fd is not None:
            with suppress(OSError):  # a host that does not read loses bytes, as with a real adapter
                os.write(self.fd, data)

    def baud(self, expected: int) -> int:
        """The rate that the host has set.

        termios has no name for some rates. Such a rate is taken as right if the `expected` one has no name either.
        """
        assert self.fd is not None
        speed = termios.tcgetattr(self.fd)[5]
        if speed in _BAUDS:
            return _BAUDS[speed]
        return 2 * expected if expected in _BAUDS.values() else expected


class _Server:
    """The emulator's process. Faults to inject arrive as JSON lines on its standard input."""

    def __init__(self, config: EmulatorConfig, pty: _Pty, log: LogEvent) -> None:
        self._baud = config.baud
        self._pty = pty
        self._emulator = Emulator(config, time.monotonic_ns(), log)
        twin = self._emulator.twin
        self._twin_server = TwinServer(twin, str(pty.link)) if twin else None
        self._ends_ns = NEVER
        """Set once the standard input closes."""
        self._partial_line = b""

    def run(self) -> None:
        emulator, pty = self._emulator, self._pty
        pty.plug()
        print(_READY, flush=True)
        while (now := time.monotonic_ns()) < self._ends_ns:
            pty.write(emulator.transmit(now))
            if emulator.plugged and pty.fd is None:
                pty.plug()
            elif not emulator.plugged and pty.fd is not None:
                pty.unplug()
            readable = self._wait()
            if _STDIN in readable:
                self._read_faults()
            self._read_host()
            if self._twin_server and self._twin_server.fileno() in readable:
                self._twin_server.answer()

    def _wait(self) -> list[int]:
        """Until there is input, or a reply is due. Returns the files that have input."""
        watched = [self._twin_server.fileno()] if self._twin_server else []
        if self._ends_ns == NEVER:
            watched.append(_STDIN)
        longest_ns = 2 * MILLISECOND  # only polling tells when a host opens the port
        if self._pty.opened_by_host and self._pty.fd is not None:
            watched.append(self._pty.fd)
            longest_ns = 5 * MILLISECOND
        wait_ns = min(self._emulator.due - time.monotonic_ns(), longest_ns)
        readable, _, _ = select.select(watched, [], [], max(wait_ns, 0) / SECOND)
        return readable

    def _read_faults(self) -> None:
        data = os.read(_STDIN, 4096)
        if not data:
            self._ends_ns = time.monotonic_ns() + _LINGER_NS
        *lines, self._partial_line = (self._partial_line + data).split(b"\n")
        for line in lines:
            self._emulator.inject(time.monotonic_ns(), EmulatorFault(*json.loads(line)))

    def _read_host(self) -> None:
        was_open = self._pty.opened_by_host
        data = self._pty.read()
        now = time.monotonic_ns()
        if self._pty.opened_by_host and not was_open:
            self._emulator.opened(now)
        if data:
            self._emulator.receive(now, data, self._pty.baud(self._baud))


def _main(config_json: str, link: str, record: str) -> None:
    config = TypeAdapter(EmulatorConfig).validate_python(json.loads(config_json))
    pty = _Pty(Path(link))
    try:
        with logging_to(Path(record)) as log:
            _Server(config, pty, log).run()
    except BadInput as error:
        print(error, flush=True)
    finally:
        pty.unplug()
        shutil.rmtree(pty.link.parent, ignore_errors=True)


if __name__ == "__main__":
    _main(*sys.argv[1:])
