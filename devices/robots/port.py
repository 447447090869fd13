"""Serial ports: found by identity, opened for one owner, and never waited on without a bound."""

import errno
import grp
import os
import select
import termios
import time
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import serial
from serial.tools import list_ports

from midstride.devices.device import DeviceFault
from midstride.runtime.durations import MILLISECOND, SECOND, Nanos

_GONE = (OSError, termios.error)  # SerialException is an OSError; termios.error is not


class Port(Protocol):
    """A serial line and its clock. A port that fails closes itself and raises DeviceFault."""

    name: str
    baud: int
    latency: Nanos
    """How long a reply may take beyond its time on the wire."""

    @property
    def is_open(self) -> bool: ...

    def open(self) -> None:
        """Does nothing if the port is open and well."""
        ...

    def close(self) -> None: ...

    def set_baud(self, baud: int) -> None: ...

    def write(self, data: bytes) -> None:
        """Queue the bytes, without waiting for them to leave."""
        ...

    def read(self, deadline: Nanos) -> bytes:
        """Whatever has arrived, waiting until the deadline for the first byte."""
        ...

    def now(self) -> Nanos: ...

    def sleep(self, duration: Nanos) -> None: ...


def wire_time(size: int, baud: int) -> Nanos:
    """With a start bit and a stop bit to each byte."""
    return size * 10 * SECOND // baud


def adapters() -> dict[str, str]:
    """Each USB serial adapter's path and identity. One with no serial number is known by the socket that it is in."""
    identities = {}
    for found in list_ports.comports():
        if found.vid is not None:
            which = f":{found.serial_number}" if found.serial_number else f"@{found.location}"
            identities[found.device] = f"usb:{found.vid:04x}:{found.pid:04x}{which}"
    return identities


def identify(name: str) -> str:
    """A name for the same port that outlasts a replug, if there is one."""
    path = _locate(name)
    present = adapters()
    identity = present.get(os.path.realpath(path))
    return identity if identity and list(present.values()).count(identity) == 1 else path


def _locate(name: str) -> str:
    if name != "auto" and not name.startswith("usb:") and Path(name).exists():
        return name
    present = adapters()
    matches = [path for path, identity in present.items() if name in ("auto", identity)]
    if len(matches) == 1:
        return matches[0]
    listing = "; ".join(f'"{identity}" at {path}' for path, identity in present.items())
    if matches:
        raise DeviceFault(f'port = "{name}" fits several adapters. Set `port` to one of: {listing}.')
    problem = "There is no USB serial adapter" if name == "auto" else f"The port {name} is not there"
    socket = " into the same USB socket" if "@" in name else ""
    other = f"set `port` to one of: {listing}" if present else 'set port = "emulator" to try without hardware'
    raise DeviceFault(f"{problem}. Plug the robot in{socket} with a data cable, or {other}.")


def holders(path: str) -> list[str]:
    """The other processes that have a port open, as far as this user may see. Most programs take no lock."""
    target = os.path.realpath(path)
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        if process.name == str(os.getpid()):
            continue
        with suppress(OSError):
            if any(str(fd.readlink()) == target for fd in (process / "fd").iterdir()):
                found.append(f"{(process / 'comm').read_text().strip()} (pid {process.name})")
    return found


def latency_timer(path: str) -> Path:
    """Where Linux keeps an FTDI adapter's timer, in milliseconds. Other adapters have no such file."""
    return Path("/sys/bus/usb-serial/devices", Path(path).resolve().name, "latency_timer")


def _busy(path: str, users: list[str]) -> DeviceFault:
    return DeviceFault(
        f"{path} is in use by {', '.join(users) or 'another program'}. Close the serial monitor or the other run."
    )


def _refusal(path: str, error: BaseException) -> DeviceFault:
    code = getattr(error, "errno", None)
    if code in (errno.EBUSY, errno.EAGAIN):
        return _busy(path, holders(path))
    if code in (errno.EACCES, errno.EPERM):
        group = "dialout"
        with suppress(KeyError, OSError):
            group = grp.getgrgid(Path(path).stat().st_gid).gr_name
        fix = f"`sudo chmod a+rw {path}`" if group == "root" else f"`sudo usermod -aG {group} $USER`, then log in again"
        return DeviceFault(f"You have no permission to open {path}. Run {fix}.")
    return DeviceFault(f"Cannot use {path} as a serial port: {error}. Check `port` and `baud`.")


class SerialPort:
    """`name` is a path, an identity from `adapters`, or "auto" for the only adapter there is."""

    def __init__(self, name: str, baud: int, latency: Nanos) -> None:
        self.name = name
        self.baud = baud
        self.latency = latency
        self.path = ""
        self._reply_timeout_ns = latency
        self._serial: serial.Serial | None = None
        self._fd = -1

    @property
    def is_open(self) -> bool:
        return self._serial is not None

    def open(self) -> None:
        if self._serial is not None:
            with suppress(DeviceFault):
                self.read(0)
                return
        first = not self.path
        self.path = _locate(self.name)
        if first and (users := holders(self.path)):  # too slow to repeat on the control path
            raise _busy(self.path, users)
        try:
            self._serial = serial.Serial(self.path, self.baud, timeout=0, exclusive=True)
        except (*_GONE, ValueError) as error:
            raise _refusal(self.path, error) from error
        self._fd = self._serial.fileno()
        if first:
            self.name = identify(self.path)
        with suppress(ValueError, NotImplementedError):  # ptys and many adapters have no such mode
            self._serial.set_low_latency_mode(True)
        timer = latency_timer(self.path)
        self.latency = self._reply_timeout_ns + (int(timer.read_text()) * MILLISECOND if timer.exists() else 0)

    def close(self) -> None:
        if self._serial is not None:
            with suppress(*_GONE):
                self._serial.close()
        self._serial = None
        self._fd = -1

    def set_baud(self, baud: int) -> None:
        assert self._serial is not None
        try:
            self._serial.baudrate = self.baud = baud
        except (*_GONE, ValueError) as error:
            raise _refusal(self.path, error) from error

    # pyserial's own write spins on a full buffer, and its read reconfigures the port for each new timeout.
    def write(self, data: bytes) -> None:
        try:
            whole = os.write(self._fd, data) == len(data)
        except OSError:
            whole = False
        if not whole:
            raise self._lost()

    def read(self, deadline: Nanos) -> bytes:
        timeout_s = max(deadline - time.monotonic_ns(), 0) / SECOND
        try:
            readable, _, _ = select.select([self._fd], [], [], timeout_s)
            if not readable:
                return b""
            if data := os.read(self._fd, 4096):
                return data
        except BlockingIOError:
            return b""
        except (OSError, ValueError):
            pass
        raise self._lost()  # a port that is readable and gives nothing has been unplugged

    def now(self) -> Nanos:
        return time.monotonic_ns()

    def sleep(self, duration: Nanos) -> None:
        time.sleep(duration / SECOND)

    def _lost(self) -> DeviceFault:
        self.close()
        return DeviceFault(f"{self.name} was unplugged, or takes no more data. Plug it in again.")
