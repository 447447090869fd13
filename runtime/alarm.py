"""A timer that a loop can wait on beside its sockets, to the nanosecond.

A timeout on the wait itself would set and cancel the processor's timer around every message, which on a virtual
machine costs about 10 µs of each reaction. This one stays set, and repeats by itself.
"""

import ctypes
import os
import sys
import time

from midstride.runtime.durations import NEVER, SECOND, Nanos

_ABSOLUTE = 1


class Alarm:
    """Linux's timerfd, which `os` offers only from Python 3.13."""

    def __init__(self, period_ns: Nanos) -> None:
        """Once it has rung, it is due again after `period_ns`. With 0 it rings once."""
        library = ctypes.CDLL(None, use_errno=True)
        self.descriptor: int = library.timerfd_create(time.CLOCK_MONOTONIC, os.O_CLOEXEC)
        if self.descriptor < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self.due_ns = NEVER
        self._period_ns, self._set = period_ns, library.timerfd_settime
        self._times = (ctypes.c_long * 4)(*divmod(period_ns, SECOND))

    def set(self, due_ns: Nanos) -> None:
        self.due_ns = due_ns
        self._times[2], self._times[3] = divmod(due_ns, SECOND)
        self._set(self.descriptor, _ABSOLUTE, self._times, None)

    def hear(self) -> None:
        """Call it when the descriptor is readable."""
        self.due_ns += self._period_ns * int.from_bytes(os.read(self.descriptor, 8), sys.byteorder)

    def close(self) -> None:
        os.close(self.descriptor)
