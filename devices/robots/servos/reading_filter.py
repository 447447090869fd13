"""Range and jump checks, for replies whose checksum passes one corruption in 256."""

from math import pi
from typing import NamedTuple

from midstride.devices.robots.servos.family import ServoReading
from midstride.runtime.durations import SECOND, Nanos


def possible(reading: ServoReading) -> bool:
    """Whether any servo could report this."""
    position, speed, current, temperature, voltage = reading
    within_a_turn = abs(position) < 3 * pi  # of the seam, past which some servos count on
    return within_a_turn and abs(speed) < 30 and abs(current) < 14 and temperature < 130 and 2 < voltage < 30


class _TimedReading(NamedTuple):
    time_ns: Nanos
    reading: ServoReading
    status: int


class JumpFilter:
    """Believes one servo's reading if it is near the last believed, or if it repeats one that was just doubted.

    So a real jump costs one more read, and is never hidden from the guard.
    """

    def __init__(self, speed_limit: float) -> None:
        self._speed_limit = speed_limit
        self.believed: _TimedReading | None = None
        self._doubted: _TimedReading | None = None

    def believe(self, now: Nanos, reading: ServoReading, status: int) -> bool:
        new = _TimedReading(now, reading, status)
        if self._near(self.believed, new) or self._near(self._doubted, new):
            self.believed = new
            self._doubted = None
            return True
        self._doubted = new
        return False

    def _near(self, earlier: _TimedReading | None, later: _TimedReading) -> bool:
        if earlier is None or earlier.status != later.status:
            return False
        old, new = earlier.reading, later.reading
        elapsed_s = min((later.time_ns - earlier.time_ns) / SECOND, 0.2)
        travel_rad = max(self._speed_limit, abs(old.speed)) * elapsed_s
        return (
            abs(new.position - old.position) <= 1.2 * travel_rad + 0.02
            and abs(new.speed - old.speed) <= 2 * self._speed_limit + 0.3
            and abs(new.effort - old.effort) <= 1.0
            and abs(new.temperature - old.temperature) <= 2
            and abs(new.voltage - old.voltage) <= 1.5
        )
