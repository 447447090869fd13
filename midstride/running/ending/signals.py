"""What the terminal's signals do to a run: Ctrl-C and its like stop it, and Ctrl-Z halts hardware first."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from queue import SimpleQueue

SignalHandler = Callable[[int, object], None]
_SUSPENDING = (signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)
_HALT_TIMEOUT_S = 2.0


@contextmanager
def _handling(handlers: Mapping[signal.Signals, SignalHandler]) -> Iterator[None]:
    """Use these handlers within the block. It does nothing in other threads than the main, where Python forbids it."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _not_ignored(*numbers: signal.Signals) -> list[signal.Signals]:
    """A signal that the process was started to ignore, as by `nohup`, stays ignored."""
    return [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]


@contextmanager
def stopping_on_signals(stop: Callable[[], None]) -> Iterator[None]:
    """Within the block, Ctrl-C and its like call `stop`. The third raises KeyboardInterrupt, to give up on that."""
    received = 0

    def handle(number: int, _: object) -> None:
        nonlocal received
        if number != signal.SIGHUP:  # a closing terminal sends several, and none is a sign of impatience
            received += 1
        stop()
        if received >= 3:
            raise KeyboardInterrupt

    numbers = [signal.SIGINT, signal.SIGTERM, *_not_ignored(signal.SIGHUP, signal.SIGQUIT)]
    with _handling(dict.fromkeys(numbers, handle)):
        yield


class _Suspender:
    """Puts off a suspension until the device has been halted.

    The handler must not wait for the halt: the code that it interrupted may hold a lock that the supervisor needs. So a
    thread waits, and then sends the signal again.
    """

    def __init__(self, pause: Callable[[], None], pending: Callable[[], bool]) -> None:
        self._pause = pause
        self._pending = pending
        self._wanted = False
        self._halted = False
        self.signals: SimpleQueue[int | None] = SimpleQueue()
        """Those to send again. None ends the thread."""

    def on_suspend(self, number: int, _: object) -> None:
        if self._halted:
            self._wanted = self._halted = False
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)  # returns at `fg` or `bg`
            signal.signal(number, self.on_suspend)
        elif not self._wanted:
            self._wanted = True
            self._pause()
            self.signals.put(number)

    def on_continue(self, _number: int, _: object) -> None:
        """A parent such as `make` stops at once, so `fg` can come before this process has stopped."""
        self._wanted = self._halted = False

    def resend_once_halted(self) -> None:
        while (number := self.signals.get()) is not None:
            deadline_s = time.monotonic() + _HALT_TIMEOUT_S
            while self._pending() and time.monotonic() < deadline_s:
                time.sleep(0.005)
            if self._wanted:
                self._halted = True
                os.kill(os.getpid(), number)


@contextmanager
def pausing_before_suspension(pause: Callable[[], None], pending: Callable[[], bool]) -> Iterator[None]:
    """Ctrl-Z calls `pause`, and suspends the process only once that is no longer `pending`."""
    suspender = _Suspender(pause, pending)
    handlers: dict[signal.Signals, SignalHandler] = dict.fromkeys(_not_ignored(*_SUSPENDING), suspender.on_suspend)
    threading.Thread(target=suspender.resend_once_halted, name="suspender", daemon=True).start()
    try:
        with _handling(handlers | {signal.SIGCONT: suspender.on_continue}):
            yield
    finally:
        suspender.signals.put(None)
