"""A half-duplex servo bus, on the makers' packet handlers."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

from midstride.devices.robots.port import Port, wire_time
from midstride.runtime.durations import MICROSECOND, MILLISECOND, Nanos

GAP_NS: Nanos = MILLISECOND
"""Silence after each write. Servos miss a packet that follows one closely, and USB moves data once a millisecond."""
_RETURN_DELAY_NS: Nanos = 510 * MICROSECOND  # the longest that a servo can be set to
_MAX_BUFFER = 2048
MAX_ID = 252


class Register(NamedTuple):
    address: int
    size: int

    def within(self, block: "Register", data: bytes) -> int:
        """This register's unsigned value, out of the bytes read from a block."""
        start = self.address - block.address
        return int.from_bytes(data[start : start + self.size], "little")


def span(registers: Sequence[Register]) -> Register:
    """The smallest block that holds them all."""
    start = min(register.address for register in registers)
    end = max(register.address + register.size for register in registers)
    return Register(start, end - start)


class Reply(NamedTuple):
    servo: int
    status: int
    data: bytes


class SdkPort:
    """The port object that the makers' handlers call. Theirs polls in a busy loop; this sleeps until a deadline."""

    def __init__(self, port: Port) -> None:
        self.port = port
        self.is_using = False
        self.quiet_at: Nanos = 0
        self.sent_at: Nanos = 0
        """When the last byte written will have left."""
        self.deadline: Nanos = 0
        self.cursor = 0
        """How much of the buffer the handler has read."""
        self._buffer = b""
        self._expired = False
        self._starved = False
        """Whether the last read got fewer bytes than it asked for."""

    def clearPort(self) -> None:
        self.is_using = False  # an unplug in the middle of a call would otherwise leave the handler's lock taken
        wait_ns = self.quiet_at - self.port.now()
        if wait_ns > 0:
            self.port.sleep(wait_ns)
        self.port.read(0)
        self._buffer = b""
        self.cursor = 0
        self._expired = False

    def writePort(self, packet: list[int]) -> int:
        self.port.write(bytes(packet))
        self.sent_at = self.port.now() + wire_time(len(packet), self.port.baud)
        return len(packet)

    def readPort(self, size: int) -> bytes:
        end = self.cursor + max(size, 0)
        while len(self._buffer) < end and not self._expired:
            self._expired = self.port.now() >= self.deadline or len(self._buffer) > _MAX_BUFFER
            self._buffer += self.port.read(self.deadline)
        data = self._buffer[self.cursor : end]
        self.cursor += len(data)
        self._starved = self.cursor < end
        return data

    def setPacketTimeout(self, size: int) -> None:
        """The bus sets the deadline itself."""

    def isPacketTimeout(self) -> bool:
        return self._starved


class Packets(Protocol):
    """One maker's handler, bound to an SdkPort."""

    overhead: int
    """The bytes of a reply besides its data."""
    chained: bool
    """In a sync read, each servo waits for the one before it."""

    def ping(self, servo: int) -> None: ...

    def sync_read(self, block: Register, servos: Sequence[int]) -> None: ...

    def sync_write(self, register: Register, parameters: list[int]) -> None: ...

    def receive(self) -> Reply | int:
        """The next reply, or else the number of bytes in what turned out not to be one."""
        ...


class Bus:
    """Sync reads and writes, with retries and a count of bad replies. Servos are named by their ids."""

    def __init__(self, port: Port, packets: Callable[[SdkPort], Packets]) -> None:
        self.port = port
        self._line = SdkPort(port)
        self.packets = packets(self._line)
        self.errors = Counter[tuple[int, str]]()
        """By servo and kind."""
        self._damaged = False

    def write(self, register: Register, values: Mapping[int, int]) -> None:
        """One broadcast, which no servo answers. Negative values go as two's complement."""
        parameters: list[int] = []
        for servo, value in values.items():
            parameters += (servo, *value.to_bytes(register.size, "little", signed=value < 0))
        if parameters:
            self.packets.sync_write(register, parameters)
            self._line.quiet_at = self._line.sent_at + GAP_NS

    def read(
        self,
        block: Register,
        servos: Iterable[int],
        tries: int,
        accept: Callable[[Reply], bool] = lambda reply: True,
        counted: bool = True,
    ) -> dict[int, Reply]:
        """The replies of those servos that gave a good one in `tries` sync reads.

        `counted` is whether the others add to `errors`. Polling a halted robot that is switched off should not.
        """
        good: dict[int, Reply] = {}
        asked = list(servos)
        for _ in range(tries):
            if not asked:
                break
            self.packets.sync_read(block, asked)
            heard: set[int] = set()
            for reply in self._replies(len(asked), block.size, self.port.latency):
                if reply.servo in asked and len(reply.data) == block.size:
                    heard.add(reply.servo)
                    if accept(reply):
                        good[reply.servo] = reply
                    if reply.servo == asked[-1]:
                        break
            waiting = []
            if self.packets.chained:  # those behind a silent servo never had their turn, and go first next time
                silent_at = max((asked.index(servo) + 1 for servo in heard), default=0)
                waiting = asked[silent_at + 1 :]
            failed = [servo for servo in asked if servo not in good and servo not in waiting]
            for servo in failed:
                if counted and servo not in heard:
                    self.errors[servo, "corrupt" if self._damaged else "lost"] += 1
            asked = waiting + failed
        return good

    def scan(self, servos: Iterable[int]) -> list[int]:
        """Those that answer a ping."""
        found = set()
        for servo in servos:
            self.packets.ping(servo)
            for reply in self._replies(1, 3, self.port.latency // 2):
                found.add(reply.servo)
                break
        return sorted(found)

    def _replies(self, count: int, size: int, latency: Nanos) -> Iterator[Reply]:
        line = self._line
        each = wire_time(self.packets.overhead + size, self.port.baud) + _RETURN_DELAY_NS
        line.deadline = line.sent_at + count * each + latency
        self._damaged = False
        while reply := self.packets.receive():
            if isinstance(reply, int):  # a damaged length may have swallowed good replies, so look through it again
                self._damaged = True
                line.cursor -= reply - 1
            else:
                yield reply
