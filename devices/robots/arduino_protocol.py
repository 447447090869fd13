"""The Arduino protocol's bytes, for both ends. docs/reference/arduino-protocol.md is its reference."""

from binascii import crc_hqx
from struct import Struct
from typing import NamedTuple

VERSION = 1
MAX_FRAME = 64
"""Bytes before COBS."""
OVERHEAD = 7
"""The bytes on the wire besides the body."""

HELLO, DESCRIBE, READ, ARM, COMMAND, HALT = b"HDRACX"
BOARD, CHANNEL, STATE = b"bcs"
STOPS = ("coast", "brake")

HELLO_BODY = Struct("<I")  # a boot id, which the board adopts if it has none
ARM_BODY = Struct("<IHB")  # boot id, lease in ms, index into STOPS
BOARD_HEAD = Struct("<BIBB")  # version, boot id, inputs, outputs; then the name
CHANNEL_HEAD = Struct("<Bfff")  # index, low, high, rest; then the name, a space, the unit
STATE_HEAD = Struct("<IIB")  # boot id, microseconds, armed; then a float for each input


class Frame(NamedTuple):
    kind: int
    sequence: int
    body: bytes


def encode(kind: int, sequence: int, body: bytes = b"") -> bytes:
    """With a CRC, in COBS, and with a zero on both sides, so that damage to one frame never reaches the next."""
    plain = bytes((kind, sequence)) + body
    plain += crc_hqx(plain, 0xFFFF).to_bytes(2, "little")
    return b"\0" + b"".join([bytes((len(run) + 1,)) + run for run in plain.split(b"\0")]) + b"\0"


def _decode(stuffed: bytes) -> Frame | None:
    if not 5 <= len(stuffed) <= MAX_FRAME + 1:
        return None
    plain = bytearray(stuffed)
    at = 0
    while at < len(stuffed):  # in COBS, each zero is replaced by the distance to the next
        plain[at] = 0
        at += stuffed[at]
    if at != len(stuffed) or crc_hqx(plain[1:-2], 0xFFFF) != int.from_bytes(plain[-2:], "little"):
        return None
    return Frame(plain[1], plain[2], bytes(plain[3:-2]))


class Decoder:
    """Takes a stream in any pieces. Its memory is bounded, whatever it is fed."""

    def __init__(self) -> None:
        self._rest = b""
        self.damaged = 0

    def feed(self, data: bytes) -> list[Frame]:
        *whole, rest = (self._rest + data).split(b"\0")
        self._rest = rest[: MAX_FRAME + 2]
        frames = [_decode(stuffed) for stuffed in whole if stuffed]
        self.damaged += frames.count(None)
        return [frame for frame in frames if frame is not None]
