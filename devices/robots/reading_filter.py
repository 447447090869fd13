"""Range and jump checks, for replies whose checksum passes one corruption in 256."""

from math import pi

from midstride.devices.robots.family import ServoReading
from midstride.runtime.durations import SECOND, Nanos


def possible(reading: ServoReading) -> bool:
    """Whether any servo could report this."""
    position, speed, current, temperature, voltage = reading
    return -pi <= position < pi and abs(speed) < 30 and abs(current) < 14 and temperature < 130 and 2 < voltage < 30


class JumpFilter:
    """Believes one servo's reading if it is near the last believed, or if it repeats one that was just doubted.

    So a real jump costs one more read, and is never hidden from the guard.
    """

    def __init__(self, speed_limit: float) -> None:
        self._speed_limit = speed_limit
        self.believed: tuple[Nanos, ServoReading, int] | None = None
        self._doubted: tuple[Nanos, ServoReading, int] | None = None

    def believe(self, now: Nanos, reading: ServoReading, status: int) -> bool:
        if self._near(self.believed, now, reading, status) or self._near(self._doubted, now, reading, status):
            self.believed, self._doubted = (now, reading, status), None
            return True
        self._doubted = (now, reading, status)
        return False

    def _near(self, other: tuple[Nanos, ServoReading, int] | None, now: Nanos, new: ServoReading, status: int) -> bool:
        if other is None:
            return False
        then, old, old_status = other
        reach = max(self._speed_limit, abs(old.speed)) * min((now - then) / SECOND, 0.2)
        return (
            abs(new.position - old.position) <= 1.2 * reach + 0.02
            and abs(new.speed - old.speed) <= 2 * self._speed_limit + 0.3
            and abs(new.effort - old.effort) <= 1.0
            and abs(new.temperature - old.temperature) <= 2
            and abs(new.voltage - old.voltage) <= 1.5
            and status == old_status
        )
