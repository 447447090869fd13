"""An emulator in this process, on a clock of its own: for the virtual clock, and for tests."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from numpy.random import Generator

from midstride.devices.device import Device, DeviceFault, Sample, SpaceValue
from midstride.devices.emulators.config import EmulatorConfig
from midstride.devices.emulators.emulator import Emulator
from midstride.devices.emulators.robot import LogEvent, logging_to
from midstride.devices.emulators.twin.scene import Twin
from midstride.devices.wrappers import DeviceWrapper
from midstride.runtime.durations import MILLISECOND, Nanos


class MemoryPort:
    """A `Port` whose time passes only when it is waited for. It starts at 0, as the emulator's must."""

    name = "emulator"
    latency: Nanos = 10 * MILLISECOND

    def __init__(self, emulator: Emulator, baud: int) -> None:
        self.emulator = emulator
        self.baud = baud
        self.is_open = False
        self.time: Nanos = 0
        self._arrived = b""

    def open(self) -> None:
        self.sleep(0)
        if not self.emulator.plugged:
            raise DeviceFault("The port is not there.")
        if not self.is_open:
            self.is_open = True
            self._arrived = b""
            self.emulator.opened(self.time)

    def close(self) -> None:
        self.is_open = False

    def set_baud(self, baud: int) -> None:
        self.baud = baud

    def write(self, data: bytes) -> None:
        self._check()
        self.emulator.receive(self.time, data, self.baud)

    def read(self, deadline: Nanos) -> bytes:
        self._check()
        while not self._arrived and self.time < deadline:
            self.sleep(max(min(deadline, self.emulator.due) - self.time, 0))
        data = self._arrived
        self._arrived = b""
        return data

    def now(self) -> Nanos:
        return self.time

    def sleep(self, duration: Nanos) -> None:
        self.time += duration
        if data := self.emulator.transmit(self.time):
            self._receive(data)
        self.is_open &= self.emulator.plugged

    def _receive(self, data: bytes) -> None:
        self._arrived += data

    def _check(self) -> None:
        self.sleep(0)
        if not self.is_open:
            raise DeviceFault("The port was unplugged.")


class MemoryEmulator:
    """Like any simulator, it starts afresh for each device that is made."""

    def __init__(self, config: EmulatorConfig, log: LogEvent) -> None:
        self._config = config
        self._log = log
        self.twin: Twin | None = None
        """Of the latest start. It has run up to the device's last call."""

    def start(self, baud: int) -> MemoryPort:
        emulator = Emulator(self._config, 0, self._log)
        self.twin = emulator.twin
        return MemoryPort(emulator, baud)


@contextmanager
def emulate_in_memory(config: EmulatorConfig, record: Path | None) -> Iterator[MemoryEmulator]:
    with logging_to(record) if record else nullcontext(lambda *event: None) as log:
        yield MemoryEmulator(config, log)


class OnVirtualClock(DeviceWrapper):
    """A robot whose port is in memory. The emulator runs up to the moment of each call.

    The bytes of a call take it a little further, so a command that follows a reading waits for the line as it would.
    """

    def __init__(self, robot: Device, port: MemoryPort) -> None:
        super().__init__(robot)
        self.hardware = False
        self._port = port
        self._lead_ns: Nanos | None = None
        """How far the port's clock is ahead, since connecting took time."""

    def reset(self, now: Nanos, rng: Generator) -> None:
        self.wrapped.reset(self._catch_up(now), rng)

    def write(self, now: Nanos, action: SpaceValue) -> object:
        return self.wrapped.write(self._catch_up(now), action)

    def read(self, now: Nanos) -> Sample | None:
        return self.wrapped.read(self._catch_up(now))

    def tend(self, now: Nanos) -> str | None:
        return self.wrapped.tend(self._catch_up(now))

    def park_step(self, now: Nanos) -> bool:
        return self.wrapped.park_step(self._catch_up(now))

    def power(self) -> None:
        return None

    def _catch_up(self, now: Nanos) -> Nanos:
        """Returns `now` on the port's clock."""
        if self._lead_ns is None:
            self._lead_ns = self._port.time - now
        port_now = now + self._lead_ns
        self._port.sleep(max(port_now - self._port.time, 0))
        return port_now
