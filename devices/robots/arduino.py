"""The `RobotInterface` for a board that runs the Midstride Arduino library."""

import secrets
import struct
from collections import Counter
from collections.abc import Generator, Mapping
from typing import NamedTuple

from midstride.devices.device import DeviceFault
from midstride.devices.guard.channels import Channel
from midstride.devices.guard.reach import Range
from midstride.devices.guard.stall import StallLimit
from midstride.devices.robots import arduino_protocol as protocol
from midstride.devices.robots.arduino_limits import BoardLimits
from midstride.devices.robots.interface import ReplyTimeout, Steps, StopGuarantees, WatchdogTripped
from midstride.devices.robots.port import Port, wire_time
from midstride.runtime.durations import MILLISECOND, Nanos, format_seconds, nanos

BAUDS = (115200, 9600, 19200, 38400, 57600, 230400, 250000, 500000, 1000000)
_TRIES = 5
_BOOTLOADER_BAUD = 115200
_LEAVE_BOOTLOADER = bytes.fromhex("1b 01 0001 0e 11 04")
"""STK500v2's CMD_LEAVE_PROGMODE_ISP, with which every upload to a Mega 2560 ends (Atmel's AVR068)."""
_USB_DELAY_NS: Nanos = 3 * MILLISECOND


class BoardDescription(NamedTuple):
    """As the sketch declares it."""

    name: str
    inputs: list[Channel]
    outputs: list[Channel]


class _BoardState(NamedTuple):
    boot_id: int
    micros: int
    armed: bool
    inputs: list[float]


class ArduinoInterface:
    """The last input is `board_time`: the board's own clock, in seconds.

    `safe_state` is "brake" or "coast". The board goes to it by itself when `lease_s` passes without a command.
    """

    needs_tending = False

    def __init__(self, port: Port, limits: Mapping[str, Range], safe_state: str, lease_s: float, boot_s: float) -> None:
        self.port = port
        self.watchdog_s: float | None = lease_s
        self.inputs: list[Channel] = []
        self.outputs: list[Channel] = []
        self.stall_limits: list[StallLimit] = []
        self.unchecked_limits: list[str] = []
        self.errors = Counter[str]()
        self._limits = limits
        self._safe_state = safe_state
        self._lease_ms = round(lease_s * 1000)
        self._boot_s = boot_s
        self._description: BoardDescription | None = None
        self._decoder = protocol.Decoder()
        self._timeout = ReplyTimeout()
        self._sequence = 0
        self._boot_id = 0
        self._board_us = 0
        self._engaged = False
        self._board_armed: bool | None = None
        """As the board last reported it. None if it has not answered since."""

    def connect(self) -> Steps:
        self._timeout = ReplyTimeout()
        deadline = self.port.now() + nanos(self._boot_s)
        while (board := self._hello()) is None:  # opening the port resets many boards, which then print anything
            if self.port.now() > deadline:
                raise DeviceFault(
                    f"No board answered on {self.port.name} at {self.port.baud} baud within "
                    f"{format_seconds(self._boot_s)}."
                )
            yield
            self._leave_bootloader()
        version, self._boot_id, input_count, output_count = protocol.BOARD_HEAD.unpack_from(board)
        if version != protocol.VERSION:
            raise DeviceFault(
                f"The board speaks protocol {version}, not {protocol.VERSION}. "
                "Upload the sketch again, with the library that `midstride init arduino` writes."
            )
        channels = []
        for index in range(input_count + output_count):
            channels.append((yield from self._describe(index)))
        name = board[protocol.BOARD_HEAD.size :].decode(errors="replace")
        description = BoardDescription(name, channels[:input_count], channels[input_count:])
        if self._description is None:
            self._adopt(description)
        elif description != self._description:
            raise DeviceFault(
                f"The board on {self.port.name} ({name}) does not have the name and channels that this run "
                "began with. Plug the first one in again."
            )
        self._board_us = 0

    def engage(self) -> Steps:
        self._engaged = True
        body = protocol.ARM_BODY.pack(self._boot_id, self._lease_ms, protocol.STOPS.index(self._safe_state))
        for _ in range(_TRIES):
            state = self._state(protocol.ARM, body)
            if state and state.armed:
                return
            yield
        raise DeviceFault("The board did not arm. It may have rebooted: check its power and its cable.")

    def read(self) -> list[float] | None:
        damaged = self._decoder.damaged
        state = self._state(protocol.READ)
        if self._timeout.expired(self.port.now(), state is not None):
            raise DeviceFault("The board stopped answering. It may be rebooting: check its power and its cable.")
        if state is None:
            self.errors["replies corrupt" if self._decoder.damaged > damaged else "replies lost"] += 1
            return None
        if state.boot_id != self._boot_id:
            raise DeviceFault("The board rebooted. Motors that share its power supply can cause that.")
        if self._engaged and not state.armed:
            raise WatchdogTripped
        self._board_us += (state.micros - self._board_us) % 2**32  # the board's counter wraps
        return [*state.inputs, self._board_us / 1e6]

    def command(self, values: list[float]) -> None:
        self._send(protocol.COMMAND, self._command_body.pack(*values))

    def command_time(self) -> Nanos:
        return wire_time(protocol.OVERHEAD + self._command_body.size, self.port.baud)

    def read_time(self) -> Nanos:
        return wire_time(2 * protocol.OVERHEAD + self._state_body.size, self.port.baud)

    def halt(self) -> None:
        engaged = self._engaged
        self._engaged = False
        self._board_armed = None
        for _ in range(3):
            state = self._state(protocol.HALT)
            if state and not state.armed:
                return
        if engaged:
            raise DeviceFault(f"The board did not confirm the stop. Its lease ends within {self._lease_ms} ms.")

    def tend(self, now: Nanos) -> None:
        """A halted board drives nothing."""

    def power(self) -> str:
        if self._board_armed is None:
            return (
                "Whether torque is on is unknown, since the board does not answer. Its firmware switches the drive "
                f"off {self._lease_ms} ms after the last command."
            )
        if self._board_armed:
            return "Torque is on: the board is armed."
        return "Torque is off: the board confirmed that it drives nothing."

    def close(self) -> None:
        self.port.close()

    def search(self) -> str:
        given = self.port.baud
        try:
            for baud in dict.fromkeys((given, *BAUDS)):
                self.port.set_baud(baud)
                if self._hello() or self._hello():  # the first may be lost to garbage from another rate
                    return "" if baud == given else f"It answers at {baud} baud: set baud = {baud}."
        finally:
            self.port.set_baud(given)
        return (
            "Upload a sketch that uses the Midstride library (`midstride init arduino` writes one), and set `baud` to "
            "its Serial.begin rate. If it starts slowly, raise `boot_time`."
        )

    def guarantees(self) -> StopGuarantees:
        lease = f"the firmware {self._safe_state}s after {self._lease_ms} ms, provided that its loop() still runs"
        return StopGuarantees(
            agent_late="outputs go to rest when the command expires",
            halted=f"the firmware {self._safe_state}s, and confirms it",
            processes_killed=lease,
            host_lost=lease,
        )

    def _adopt(self, board: BoardDescription) -> None:
        limits = BoardLimits(board.inputs, board.outputs, self._limits)
        self.inputs = [*limits.inputs, Channel("board_time", "s")]
        self.outputs = limits.outputs
        self.stall_limits = limits.stall_limits
        self.unchecked_limits = limits.unchecked
        self._state_body = struct.Struct(f"{protocol.STATE_HEAD.format}{len(board.inputs)}f")
        self._command_body = struct.Struct(f"<{len(board.outputs)}f")
        self._description = board

    def _leave_bootloader(self) -> None:
        """A Mega 2560's bootloader stays for as long as any bytes keep coming. A sketch drops these as noise.

        Keeping silent after opening the port would not do: the board may also have rebooted in the middle of a run.
        """
        baud = self.port.baud
        if baud == _BOOTLOADER_BAUD:
            self.port.write(_LEAVE_BOOTLOADER)
            return
        self.port.set_baud(_BOOTLOADER_BAUD)
        try:
            self.port.write(_LEAVE_BOOTLOADER)
            self.port.sleep(_USB_DELAY_NS)
        finally:
            if self.port.is_open:
                self.port.set_baud(baud)
            self.port.baud = baud  # an unplugged port is opened again at this rate

    def _hello(self) -> bytes | None:
        body = self._ask(protocol.HELLO, protocol.HELLO_BODY.pack(secrets.randbits(32) | 1), protocol.BOARD)
        return body if body and len(body) >= protocol.BOARD_HEAD.size else None

    def _describe(self, index: int) -> Generator[None, None, Channel]:
        for _ in range(_TRIES):
            yield
            body = self._ask(protocol.DESCRIBE, bytes([index]), protocol.CHANNEL)
            if body and len(body) > protocol.CHANNEL_HEAD.size and body[0] == index:
                name, _space, unit = body[protocol.CHANNEL_HEAD.size :].decode(errors="replace").partition(" ")
                _index, low, high, rest = protocol.CHANNEL_HEAD.unpack_from(body)
                return Channel(name, unit, low, high, rest)
        raise DeviceFault(f"The board did not describe its channel {index}. Check the cable.")

    def _state(self, kind: int, body: bytes = b"") -> _BoardState | None:
        """Send a request that the board answers with its state."""
        reply = self._ask(kind, body, protocol.STATE)
        if not reply or len(reply) != self._state_body.size:
            return None
        boot_id, micros, armed, *inputs = self._state_body.unpack(reply)
        self._board_armed = bool(armed)
        return _BoardState(boot_id, micros, bool(armed), inputs)

    def _send(self, kind: int, body: bytes) -> None:
        self._sequence = (self._sequence + 1) & 0xFF
        self.port.write(protocol.encode(kind, self._sequence, body))

    def _ask(self, kind: int, body: bytes, expected: int) -> bytes | None:
        self._send(kind, body)
        deadline = self.port.now() + wire_time(protocol.MAX_FRAME + 32, self.port.baud) + self.port.latency
        late = False
        while not late:
            late = self.port.now() >= deadline  # one more look, in case it is the host that was slow
            for frame in self._decoder.feed(self.port.read(deadline)):
                if frame.sequence == self._sequence and frame.kind == expected:
                    return frame.body
        return None
