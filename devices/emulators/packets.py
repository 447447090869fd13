"""The servo's side of a bus protocol. It is written apart from the makers' code, so that each checks the other."""

from typing import NamedTuple, Protocol

PING = 0x01
READ = 0x02
WRITE = 0x03
SYNC_READ = 0x82
SYNC_WRITE = 0x83
BROADCAST = 0xFE
_LONGEST_PACKET = 300


class Instruction(NamedTuple):
    servo: int
    code: int
    parameters: bytes


class WireFormat(Protocol):
    """One maker's packets, which begin with a header, an id and a length."""

    header: bytes
    width: int
    """Of a length or an address, in bytes."""

    def decode(self, packet: bytes) -> Instruction | None:
        """None if it is damaged."""
        ...

    def status(self, servo: int, error: int, data: bytes) -> bytes:
        """A reply."""
        ...


class InstructionParser:
    """Finds the instructions in a stream that arrives in any pieces."""

    def __init__(self, wire: WireFormat) -> None:
        self._wire = wire
        self.pending = b""

    def feed(self, data: bytes) -> list[Instruction]:
        header = self._wire.header
        length_at = len(header) + 1
        body_at = length_at + self._wire.width
        found: list[Instruction] = []
        self.pending += data
        while (start := self.pending.find(header)) >= 0:
            self.pending = self.pending[start:]
            if len(self.pending) < body_at:
                return found
            size = body_at + int.from_bytes(self.pending[length_at:body_at], "little")
            instruction = None
            if size <= _LONGEST_PACKET:
                if len(self.pending) < size:
                    return found
                instruction = self._wire.decode(self.pending[:size])
            if instruction:
                found.append(instruction)
                self.pending = self.pending[size:]
            else:
                self.pending = self.pending[1:]
        self.pending = self.pending[1 - len(header) :]  # it may end in part of a header
        return found
