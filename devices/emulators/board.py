"""A board that runs the MotorEncoder sketch."""

import struct
from collections import deque
from math import floor, isfinite, tau
from random import Random

from midstride.devices.emulators.motor import STEP, Motor, Note
from midstride.devices.robots import arduino_protocol as frames
from midstride.runtime.durations import MICROSECOND, MILLISECOND, SECOND, Nanos

_RADIANS_PER_COUNT = tau / 1200
_SPEED_WINDOW_STEPS = 10
_INF = float("inf")
_CHANNELS = [
    (b"position rad", -_INF, _INF),
    (b"speed rad/s", -30.0, 30.0),
    (b"current A", 0.0, 4.0),
    (b"duty ", -1.0, 1.0),
]


class Board:
    """Like an Uno, it resets when the port is opened. It prints garbage for `boot` while it starts."""

    def __init__(self, now: Nanos, note: Note, rng: Random, boot: Nanos) -> None:
        self._motor = Motor(top_speed=30.0, stall_current=2.0, time_constant_s=0.1, friction=0.04)
        self.motors, self.silent = {1: self._motor}, set[int]()
        self._now, self._note, self._rng, self._boot = now, note, rng, boot
        self.channels = list(_CHANNELS)
        """Label, low and high, as the sketch declares them."""
        self.duty: float | None = None
        self.reboot(now, None)

    def reboot(self, now: Nanos, motor: int | None) -> None:
        self._note(now, "reboot", 1, None)
        self._awake_at, self._decoder = now + self._boot, frames.Decoder()
        self._boot_id, self._armed, self._stop, self.duty = 0, False, "coast", None
        self._lease = self._renewed = 0
        self._zero = self._motor.position
        self._counts = deque([0], maxlen=_SPEED_WINDOW_STEPS + 1)
        self.clock_offset_us = 0

    def opened(self, now: Nanos) -> None:
        self.reboot(now, None)

    def advance(self, now: Nanos) -> bytes:
        garbage = b""
        while self._now + STEP <= now:
            self._now += STEP
            if self._armed and self._now - self._renewed >= self._lease:
                self._halt(self._now, "watchdog")
            self._motor.step(self.duty)
            self._counts.append(floor((self._motor.position - self._zero) / _RADIANS_PER_COUNT))
            if self._now < self._awake_at:
                garbage += self._rng.randbytes(1)
        return garbage

    def hear(self, began: Nanos, now: Nanos, data: bytes) -> list[tuple[Nanos, bytes]]:
        if now < self._awake_at or self.silent:
            return []
        replies = [(frame, self._answer(now, frame.kind, frame.body)) for frame in self._decoder.feed(data)]
        return [(100 * MICROSECOND, frames.encode(r[0], frame.sequence, r[1])) for frame, r in replies if r]

    def _answer(self, now: Nanos, kind: int, body: bytes) -> tuple[int, bytes] | None:
        match kind, len(body):
            case frames.HELLO, frames.HELLO_BODY.size:
                self._boot_id = self._boot_id or frames.HELLO_BODY.unpack(body)[0]
                return frames.BOARD, frames.BOARD_HEAD.pack(frames.VERSION, self._boot_id, 3, 1) + b"motor"
            case frames.DESCRIBE, 1 if body[0] < len(self.channels):
                label, low, high = self.channels[body[0]]
                return frames.CHANNEL, frames.CHANNEL_HEAD.pack(body[0], low, high, 0) + label
            case frames.COMMAND, 4:
                if self._armed and isfinite(duty := struct.unpack("<f", body)[0]):
                    self.duty, self._renewed = min(max(duty, -1.0), 1.0), now
                    self._note(now, "command", 1, self.duty)
                return None
            case frames.ARM, frames.ARM_BODY.size:
                boot_id, lease_ms, stop = frames.ARM_BODY.unpack(body)
                if boot_id == self._boot_id != 0 and lease_ms and stop < len(frames.STOPS):
                    self._armed, self._stop, self.duty = True, frames.STOPS[stop], 0.0
                    self._lease, self._renewed = lease_ms * MILLISECOND, now
                    self._note(now, "torque", 1, True)
            case frames.HALT, 0:
                self._halt(now, "halt")
            case frames.READ, 0:
                pass
            case _:
                return None
        micros = ((now - self._awake_at) // MICROSECOND + self.clock_offset_us) % 2**32
        speed = (self._counts[-1] - self._counts[0]) * _RADIANS_PER_COUNT * SECOND / (_SPEED_WINDOW_STEPS * STEP)
        inputs = struct.pack("<3f", self._counts[-1] * _RADIANS_PER_COUNT, speed, abs(self._motor.current))
        return frames.STATE, frames.STATE_HEAD.pack(self._boot_id, micros, self._armed) + inputs

    def _halt(self, now: Nanos, cause: str) -> None:
        self._armed, self.duty = False, 0.0 if self._stop == "brake" else None
        self._note(now, cause, 1, self._stop)
