"""Asks the user whether hardware may move. Anything typed before a question is discarded, so it cannot answer."""

import errno
import os
import select
import sys
import termios
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

ARMING_WORD = "arm"
_TERMINAL_ERRORS = (OSError, ValueError, termios.error)  # of a terminal or a stream that was closed


def confirm_motion() -> bool:
    """Ask whether it is clear to move, and wait for the answer. False with no terminal to ask on."""
    with suppress(*_TERMINAL_ERRORS):
        if sys.stdin is not None and sys.stdin.isatty():
            termios.tcflush(sys.stdin.fileno(), termios.TCIFLUSH)
            print("This will move hardware. Is it clear to move? [y/N]: ", end="", file=sys.stderr, flush=True)
            return _read_line(sys.stdin.fileno()) in ("y", "yes")
    return False


class Keyboard:
    """The terminal's input during a run. No call waits or raises."""

    def attended(self) -> bool:
        """Whether this process may read the terminal. A background job that tried would be suspended."""
        with suppress(*_TERMINAL_ERRORS):
            if sys.stdin is not None and sys.stdin.isatty():
                try:
                    return os.tcgetpgrp(sys.stdin.fileno()) == os.getpgrp()
                except OSError as error:
                    return error.errno == errno.ENOTTY  # not the controlling terminal, so it has no job control
        return False

    def discard_typed(self) -> None:
        """Drop all that was typed so far, even an unfinished line."""
        with suppress(*_TERMINAL_ERRORS):
            termios.tcflush(sys.stdin.fileno(), termios.TCIFLUSH)

    def line(self) -> str | None:
        """The next whole line, trimmed and in lower case, if one has been typed."""
        with suppress(*_TERMINAL_ERRORS):
            if select.select([sys.stdin], [], [], 0)[0]:
                return _read_line(sys.stdin.fileno())
        return None


class ArmingPrompt:
    """Asks the user to re-arm a halted device: once for each halt, and again after any answer but ARMING_WORD."""

    def __init__(self, say: Callable[[str], None], folder: Path | None) -> None:
        self._say = say
        self._folder = folder
        self._keyboard = Keyboard()
        self._asked: tuple[int, bool] | None = None
        """The halt that was asked about, and whether the terminal could be read then."""

    def answered(self, halt_number: int) -> bool:
        """Call it again and again while the device waits. True when the user has cleared this halt."""
        attended = self._keyboard.attended()
        if self._asked != (halt_number, attended):
            self._asked = (halt_number, attended)
            self._ask("The run is waiting to be armed, and takes no steps until then.", attended)
        elif attended and (line := self._keyboard.line()) is not None:
            if line == ARMING_WORD:
                return True
            self._ask("It stays halted.", attended)
        return False

    def _ask(self, opening: str, attended: bool) -> None:
        ways = []
        if attended:
            self._keyboard.discard_typed()
            ways.append(f"type `{ARMING_WORD}` and press Enter")
        if self._folder:
            ways.append(f"run `midstride arm {self._folder}`")
        self._say(f"{opening} To let it move again, {' or '.join(ways) or 'stop it and start anew'}.")


def _read_line(descriptor: int) -> str | None:
    """Not through `sys.stdin`, whose buffer may hold what was typed earlier. None at the end of input."""
    typed = os.read(descriptor, 4096)
    return typed.decode(errors="replace").strip().lower() if typed.endswith((b"\n", b"\r")) else None
