"""Calls that may rightly take long, such as a reset. A worker announces each, so that it is not taken for frozen."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

from midstride.runtime.durations import SECOND, Nanos, nanos
from midstride.runtime.messages import SlowCall

SLOW_CALL_NS = 120 * SECOND
"""How long a reset, a first step or a first update may take, unless `run.patience` is set."""
CLOSE_NS = 60 * SECOND
"""The same for a device's `close`."""

Announce = Callable[[SlowCall], AbstractContextManager[None]]


class CallInterrupted(BaseException):
    """Raised inside a slow call that the user will not wait for. As with KeyboardInterrupt, few handlers catch it."""


def unannounced(call: SlowCall) -> AbstractContextManager[None]:
    """For a loop in which no supervisor watches real time."""
    return nullcontext()


class Announcer:
    """Tells the supervisor when a slow call begins and when it ends."""

    def __init__(self, send_now: Callable[[SlowCall], None], worker: str) -> None:
        self._send_now = send_now
        self._worker = worker
        self._interruptible = False

    @contextmanager
    def __call__(self, call: SlowCall) -> Iterator[None]:
        self._send_now(call._replace(worker=self._worker))
        try:
            with _ordinary_priority():
                try:
                    self._interruptible = call.interruptible
                    yield
                finally:
                    self._interruptible = False
        finally:
            self._send_now(SlowCall("", 0, worker=self._worker))

    def interrupt(self, *_: object) -> None:
        """A signal handler. It does nothing if the call has ended meanwhile."""
        if self._interruptible:
            self._interruptible = False
            raise CallInterrupted


@contextmanager
def _ordinary_priority() -> Iterator[None]:
    """A real-time thread that computes would starve its core, and with it the thread that sends the announcement."""
    policy, priority = os.sched_getscheduler(0), os.sched_getparam(0)
    if not priority.sched_priority:
        yield
        return
    os.sched_setscheduler(0, os.SCHED_OTHER | (policy & os.SCHED_RESET_ON_FORK), os.sched_param(0))
    try:
        yield
    finally:
        with suppress(PermissionError):
            os.sched_setscheduler(0, policy, priority)


def limit_ns(default_ns: Nanos, patience_s: float | None) -> Nanos:
    """`run.patience` overrides each default."""
    return default_ns if patience_s is None else nanos(patience_s)
