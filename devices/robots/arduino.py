"""The drive for a board that runs the Midstride Arduino library."""

import secrets
import struct
from collections import Counter
from collections.abc import Generator, Mapping

from midstride.devices.device import DeviceFault
from midstride.devices.guard import Channel, narrow, refuse_unknown, watched
from midstride.devices.reach import UNBOUNDED, Range, refuse_unreachable, show_limit
from midstride.devices.robots import arduino_protocol as frames
from midstride.devices.robots.drive import AGENT_GONE, ALONE, HALTED, KILLED, Lapsed, Silence, Steps
from midstride.devices.robots.port import Port, wire_time
from midstride.devices.robots.stall import StallLimit
from midstride.runtime.durations import Nanos, format_seconds, nanos
from midstride.runtime.errors import BadInput

BAUDS = (115200, 9600, 19200, 38400, 57600, 230400, 250000, 500000, 1000000)
_NEED_LIMITS = ("rad/s", "m/s", "A", "degC")
_TRIES = 5
_STALL_CURRENT = "stall_current"
_USUAL_RANGES: dict[str, Range] = {
    "A": (-40, 40),
    "V": (-400, 400),
    "degC": (-110, 110),
    "rad/s": (-1000, 1000),
    "m/s": (-30, 30),
}
"""By unit, for an input that declares no range: more than a small robot reaches."""


class Arduino:
    """The last input is `board_time`: the board's own clock, in seconds."""

    needs_tending = False

    def __init__(self, port: Port, limits: Mapping[str, Range], stop: str, lease_s: float, boot_s: float) -> None:
        self.port = port
        self.watchdog_s: float | None = lease_s
        self.inputs: list[Channel] = []
        self.outputs: list[Channel] = []
        self.stall_limits: list[StallLimit] = []
        self.unchecked_limits: list[str] = []
        self.errors = Counter[str]()
        self._limits, self._stop, self._lease_ms, self._boot_s = limits, stop, round(lease_s * 1000), boot_s
        self._description: tuple[str, list[Channel], list[Channel]] | None = None
        self._decoder, self._silence = frames.Decoder(), Silence()
        self._sequence = self._boot = self._board_us = 0
        self._engaged = False
        self._board_armed: bool | None = None
        """As the board last reported it. None if it has not answered since."""

    def connect(self) -> Steps:
        self._silence = Silence()
        deadline = self.port.now() + nanos(self._boot_s)
        while (board := self._hello()) is None:  # opening the port resets many boards, which then print anything
            if self.port.now() > deadline:
                raise DeviceFault(
                    f"No board answered on {self.port.name} at {self.port.baud} baud within "
                    f"{format_seconds(self._boot_s)}."
                )
            yield
        version, self._boot, inputs, outputs = frames.BOARD_HEAD.unpack_from(board)
        if version != frames.VERSION:
            raise DeviceFault(
                f"The board speaks protocol {version}, not {frames.VERSION}. "
                "Upload the sketch again, with the library that `midstride init arduino` writes."
            )
        channels = []
        for index in range(inputs + outputs):
            channels.append((yield from self._describe(index)))
        description = (board[frames.BOARD_HEAD.size :].decode(errors="replace"), channels[:inputs], channels[inputs:])
        if self._description is None:
            self._adopt(*description[1:])
            self._description = description
        elif description != self._description:
            raise DeviceFault(
                f"The board on {self.port.name} ({description[0]}) does not have the name and channels that this run "
                "began with. Plug the first one in again."
            )
        self._board_us = 0

    def engage(self) -> Steps:
        self._engaged = True
        body = frames.ARM_BODY.pack(self._boot, self._lease_ms, frames.STOPS.index(self._stop))
        for _ in range(_TRIES):
            if (state := self._state(frames.ARM, body)) and state[2]:
                return
            yield
        raise DeviceFault("The board did not arm. It may have rebooted: check its power and its cable.")

    def read(self) -> list[float] | None:
        damaged = self._decoder.damaged
        state = self._state(frames.READ)
        if self._silence.too_long(self.port.now(), state is not None):
            raise DeviceFault("The board stopped answering. It may be rebooting: check its power and its cable.")
        if state is None:
            self.errors["replies corrupt" if self._decoder.damaged > damaged else "replies lost"] += 1
            return None
        boot, micros, armed, *values = state
        if boot != self._boot:
            raise DeviceFault("The board rebooted. Motors that share its power supply can cause that.")
        if self._engaged and not armed:
            raise Lapsed
        self._board_us += (int(micros) - self._board_us) % 2**32
        return [*values, self._board_us / 1e6]

    def command(self, values: list[float]) -> None:
        self._send(frames.COMMAND, self._command_body.pack(*values))

    def command_time(self) -> Nanos:
        return wire_time(frames.OVERHEAD + self._command_body.size, self.port.baud)

    def read_time(self) -> Nanos:
        return wire_time(2 * frames.OVERHEAD + self._state_body.size, self.port.baud)

    def halt(self) -> None:
        engaged, self._engaged = self._engaged, False
        self._board_armed = None
        for _ in range(3):
            if (state := self._state(frames.HALT)) and not state[2]:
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
                if self._hello() or self._hello():
                    return "" if baud == given else f"It answers at {baud} baud: set baud = {baud}."
        finally:
            self.port.set_baud(given)
        return (
            "Upload a sketch that uses the Midstride library (`midstride init arduino` writes one), and set `baud` to "
            "its Serial.begin rate. If it starts slowly, raise `boot_time`."
        )

    def guarantees(self) -> dict[str, str]:
        lease = f"the firmware {self._stop}s after {self._lease_ms} ms, provided that its loop() still runs"
        return {
            AGENT_GONE: "outputs go to rest when the command expires",
            HALTED: f"the firmware {self._stop}s, and confirms it",
            KILLED: lease,
            ALONE: lease,
        }

    def _adopt(self, inputs: list[Channel], outputs: list[Channel]) -> None:
        if not outputs:
            raise BadInput("The sketch declares no output, so there is nothing to learn. Add one with host.output().")
        names = [channel.name for channel in inputs + outputs]
        refuse_unknown(self._limits, list(dict.fromkeys([*names, _STALL_CURRENT])))
        needed = outputs + [channel for channel in inputs if channel.unit in _NEED_LIMITS]
        if missing := [f"{c.name} ({c.unit})" if c.unit else c.name for c in needed if c.name not in self._limits]:
            raise BadInput(
                f"Hardware moves only with limits set. In [world.limits], give [low, high] for: {', '.join(missing)}."
            )
        for channel in inputs + outputs:
            if channel.name in self._limits:
                self._check_reach(channel.name, channel)
        self.inputs = [*watched(inputs, self._limits), Channel("board_time", "s")]
        if _STALL_CURRENT in self._limits and _STALL_CURRENT not in names:
            self.stall_limits = self._pair_motors(inputs)
        self.outputs = narrow(outputs, self._limits)
        self._state_body = struct.Struct(f"{frames.STATE_HEAD.format}{len(inputs)}f")
        self._command_body = struct.Struct(f"<{len(outputs)}f")

    def _check_reach(self, key: str, channel: Channel) -> None:
        """Of the limit under `key`, which is on this channel."""
        reach, advice = (channel.low, channel.high), "If the robot does reach further, widen that range in the sketch."
        if reach == UNBOUNDED:
            self.unchecked_limits.append(key)
            reach = _USUAL_RANGES.get(channel.unit, UNBOUNDED)
            advice = (
                "That range is assumed. If the robot does reach further, declare its own in the sketch, as "
                "host.input(name, unit, &value, low, high), with the library that `midstride init arduino` writes."
            )
        refuse_unreachable(key, self._limits[key], reach, channel.unit, advice)

    def _pair_motors(self, inputs: list[Channel]) -> list[StallLimit]:
        """The first current goes with the first speed, and so on."""
        currents = [index for index, channel in enumerate(inputs) if channel.unit == "A"]
        speeds = [index for index, channel in enumerate(inputs) if channel.unit in ("rad/s", "m/s")]
        if not currents or len(currents) != len(speeds):
            raise BadInput(
                "`stall_current` needs one input in A and one in rad/s or m/s for each motor, but the sketch has "
                f"{len(currents)} and {len(speeds)}. Declare them, or remove that limit."
            )
        limit = self._limits[_STALL_CURRENT]
        if limit[0] not in (0, -limit[1]):
            raise BadInput(f"`stall_current` is {show_limit(limit)}. Give one positive number, in amperes.")
        for index in currents:
            self._check_reach(_STALL_CURRENT, inputs[index])
        return [StallLimit(current, speed, limit[1]) for current, speed in zip(currents, speeds, strict=True)]

    def _hello(self) -> bytes | None:
        body = self._ask(frames.HELLO, frames.HELLO_BODY.pack(secrets.randbits(32) | 1), frames.BOARD)
        return body if body and len(body) >= frames.BOARD_HEAD.size else None

    def _describe(self, index: int) -> Generator[None, None, Channel]:
        for _ in range(_TRIES):
            yield
            body = self._ask(frames.DESCRIBE, bytes([index]), frames.CHANNEL)
            if body and len(body) > frames.CHANNEL_HEAD.size and body[0] == index:
                name, _space, unit = body[frames.CHANNEL_HEAD.size :].decode(errors="replace").partition(" ")
                return Channel(name, unit, *frames.CHANNEL_HEAD.unpack_from(body)[1:])
        raise DeviceFault(f"The board did not describe its channel {index}. Check the cable.")

    def _state(self, kind: int, body: bytes = b"") -> tuple[float, ...] | None:
        reply = self._ask(kind, body, frames.STATE)
        if not reply or len(reply) != self._state_body.size:
            return None
        state = self._state_body.unpack(reply)
        self._board_armed = bool(state[2])
        return state

    def _send(self, kind: int, body: bytes) -> None:
        self._sequence = (self._sequence + 1) & 0xFF
        self.port.write(frames.encode(kind, self._sequence, body))

    def _ask(self, kind: int, body: bytes, expected: int) -> bytes | None:
        self._send(kind, body)
        deadline = self.port.now() + wire_time(frames.MAX_FRAME + 32, self.port.baud) + self.port.latency
        late = False
        while not late:
            late = self.port.now() >= deadline  # one more look, in case it is the host that was slow
            for frame in self._decoder.feed(self.port.read(deadline)):
                if frame.sequence == self._sequence and frame.kind == expected:
                    return frame.body
        return None
