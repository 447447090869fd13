"""An emulated Arduino that runs the MotorEncoder sketch."""

import struct
from collections import deque
from math import floor, inf, isfinite, tau
from random import Random

from midstride.devices.emulators.motor import STEP_NS, Motor, MotorModel
from midstride.devices.emulators.robot import LogEvent
from midstride.devices.robots import arduino_protocol as protocol
from midstride.runtime.durations import MICROSECOND, MILLISECOND, SECOND, Nanos

_MOTOR_ID = 1
# A small geared motor: at 12 V it stalls at 2 A, and gets near 30 rad/s with a time constant of 0.1 s.
_MOTOR = MotorModel(
    nm_per_a=0.4,
    volts_per_rad_s=0.4,
    ohms=6.0,
    friction_nm=0.032,
    damping_nm_s=0.0,
    inertia_kg_m2=0.08 / 30,
    degrees_per_w=10.0,
)
_RADIANS_PER_COUNT = tau / 1200
_SPEED_WINDOW_STEPS = 10
_REPLY_DELAY_NS: Nanos = 100 * MICROSECOND
_INPUTS = [(b"position rad", -inf, inf), (b"speed rad/s", -30.0, 30.0), (b"current A", 0.0, 4.0)]
_OUTPUTS = [(b"duty ", -1.0, 1.0)]


class EmulatedArduino:
    """Like an Uno, it resets when the port is opened. It prints garbage for `boot_ns` while it starts."""

    def __init__(self, now: Nanos, log: LogEvent, rng: Random, boot_ns: Nanos) -> None:
        self._motor = Motor(_MOTOR, volts=12.0)
        self.motors = {_MOTOR_ID: self._motor}
        self.silent: set[int] = set()
        self._now = now
        self._log = log
        self._rng = rng
        self._boot_ns = boot_ns
        self.channels = _INPUTS + _OUTPUTS
        """Label, low and high, as the sketch declares them."""
        self.reboot(now, None)

    def reboot(self, now: Nanos, motor_id: int | None) -> None:
        self._log(now, "reboot", _MOTOR_ID, None)
        self._awake_at_ns = now + self._boot_ns
        self._decoder = protocol.Decoder()
        self._boot_id = 0
        self._armed = False
        self._safe_state = "coast"
        self.duty: float | None = None
        self._lease_ns: Nanos = 0
        self._renewed_ns: Nanos = 0
        self._zero_rad = self._motor.position
        self._counts = deque([0], maxlen=_SPEED_WINDOW_STEPS + 1)
        self.clock_offset_us = 0

    def opened(self, now: Nanos) -> None:
        self.reboot(now, None)

    def advance(self, now: Nanos) -> bytes:
        garbage = b""
        while self._now + STEP_NS <= now:
            self._now += STEP_NS
            if self._armed and self._now - self._renewed_ns >= self._lease_ns:
                self._halt(self._now, "watchdog")
            self._motor.drive(self.duty, STEP_NS / SECOND)
            self._motor.turn(STEP_NS / SECOND)
            self._counts.append(floor((self._motor.position - self._zero_rad) / _RADIANS_PER_COUNT))
            if self._now < self._awake_at_ns:
                garbage += self._rng.randbytes(1)
        return garbage

    def receive(self, began: Nanos, now: Nanos, data: bytes) -> list[tuple[Nanos, bytes]]:
        if now < self._awake_at_ns or self.silent:
            return []
        replies = []
        for frame in self._decoder.feed(data):
            if answer := self._answer(now, frame.kind, frame.body):
                kind, body = answer
                replies.append((_REPLY_DELAY_NS, protocol.encode(kind, frame.sequence, body)))
        return replies

    def _answer(self, now: Nanos, kind: int, body: bytes) -> tuple[int, bytes] | None:
        """Act on a frame. Returns the kind and body of the reply, if there is one."""
        match kind, len(body):
            case protocol.HELLO, protocol.HELLO_BODY.size:
                self._boot_id = self._boot_id or protocol.HELLO_BODY.unpack(body)[0]
                head = protocol.BOARD_HEAD.pack(protocol.VERSION, self._boot_id, len(_INPUTS), len(_OUTPUTS))
                return protocol.BOARD, head + b"motor"
            case protocol.DESCRIBE, 1 if body[0] < len(self.channels):
                label, low, high = self.channels[body[0]]
                return protocol.CHANNEL, protocol.CHANNEL_HEAD.pack(body[0], low, high, 0) + label
            case protocol.COMMAND, 4:
                self._command(now, *struct.unpack("<f", body))
            case protocol.ARM, protocol.ARM_BODY.size:
                self._arm(now, *protocol.ARM_BODY.unpack(body))
                return protocol.STATE, self._state(now)
            case protocol.HALT, 0:
                self._halt(now, "halt")
                return protocol.STATE, self._state(now)
            case protocol.READ, 0:
                return protocol.STATE, self._state(now)
        return None

    def _command(self, now: Nanos, duty: float) -> None:
        if self._armed and isfinite(duty):
            self.duty = min(max(duty, -1.0), 1.0)
            self._renewed_ns = now
            self._log(now, "command", _MOTOR_ID, self.duty)

    def _arm(self, now: Nanos, boot_id: int, lease_ms: int, safe_state: int) -> None:
        if boot_id and boot_id == self._boot_id and lease_ms and safe_state < len(protocol.STOPS):
            self._armed = True
            self._safe_state = protocol.STOPS[safe_state]
            self.duty = 0.0
            self._lease_ns = lease_ms * MILLISECOND
            self._renewed_ns = now
            self._log(now, "torque", _MOTOR_ID, True)

    def _halt(self, now: Nanos, cause: str) -> None:
        self._armed = False
        self.duty = 0.0 if self._safe_state == "brake" else None
        self._log(now, cause, _MOTOR_ID, self._safe_state)

    def _state(self, now: Nanos) -> bytes:
        micros = ((now - self._awake_at_ns) // MICROSECOND + self.clock_offset_us) % 2**32
        speed = (self._counts[-1] - self._counts[0]) * _RADIANS_PER_COUNT * SECOND / (_SPEED_WINDOW_STEPS * STEP_NS)
        inputs = struct.pack("<3f", self._counts[-1] * _RADIANS_PER_COUNT, speed, abs(self._motor.current))
        return protocol.STATE_HEAD.pack(self._boot_id, micros, self._armed) + inputs
