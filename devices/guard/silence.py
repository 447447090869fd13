"""Halts hardware that nobody has heard from for seconds, so that it does not start again by surprise."""

from midstride.devices.device import DeviceFault
from midstride.runtime.durations import SECOND, Nanos, nanos

SILENCE_S = 2.0
"""By default. After this long, someone may believe that the robot is off, and reach in."""


class SilenceWatch:
    """Raises DeviceFault if the host has stopped reading the device, or the device has stopped giving readings.

    Each `read` of the device calls `before_read` and `after_read`. A reset may give no reading for as long as it likes.
    """

    def __init__(self, period_s: float, silence_s: float = SILENCE_S) -> None:
        self._longest_ns = nanos(silence_s + period_s)
        self._read_ns: Nanos | None = None
        """When the device was last read."""
        self._heard_ns: Nanos | None = None
        """When it last gave a usable reading. None while halted or resetting."""
        self._misses = 0
        self._usual_misses = 0
        """The longest run of empty reads that has ended, since a sensor may be slower than the period."""

    @property
    def resetting(self) -> bool:
        return self._heard_ns is None

    def reset(self, now: Nanos) -> None:
        self._read_ns = now
        # If the time limit ended the episode in the middle of a silence, that silence goes on.
        if self._misses <= self._usual_misses:
            self._heard_ns = None
            self._misses = 0

    def halt(self) -> None:
        self._read_ns = self._heard_ns = None
        self._misses = 0

    def excuse(self, duration_ns: Nanos) -> None:
        """The device spent this long inside a call, resetting."""
        if self._read_ns is not None:
            self._read_ns += duration_ns

    def before_read(self, now: Nanos) -> None:
        before = self._read_ns
        self._read_ns = now
        if before is not None and now - before > self._longest_ns:
            raise DeviceFault(
                f"The host stood still for {(now - before) / SECOND:.1f} s, or the device kept it waiting."
            )

    def after_read(self, now: Nanos, heard: bool) -> None:
        """`heard` is whether the read gave a usable reading."""
        if self._heard_ns is not None and now - self._heard_ns > self._longest_ns and (self._misses or not heard):
            raise DeviceFault(
                f"The device gave no finite reading for {(now - self._heard_ns) / SECOND:.1f} s. Check its power and "
                "its cable. If your own device is that slow by design, raise `silence` in [world]."
            )
        if heard:
            self._heard_ns = now
            if self._misses:
                self._usual_misses = max(self._usual_misses, self._misses)
                self._misses = 0
        elif self._heard_ns is not None:
            self._misses += 1
