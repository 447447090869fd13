"""Standard output and error that never block or fail a run, whatever their reader does."""

import codecs
import io
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import TYPE_CHECKING, TextIO

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

_MOST_WAITING_BYTES = 2**24
_PIECE_BYTES = 4096  # small enough that a slow reader is seen to make progress
_PATIENCE_S = 0.05
"""How long a write waits for a reader that has kept up so far. Waiting keeps the two streams in order."""
_LAST_PATIENCE_S = 2.0
_IN_ASCII = {"µ": "u", "→": "->", "±": "+-", "°": "", "×": "x", "│": "|", "█": "#", "γ": "gamma", "λ": "lambda"}


def _spell_in_ascii(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    return "".join(_IN_ASCII.get(character, "?") for character in error.object[error.start : error.end]), error.end


codecs.register_error("midstride.ascii", _spell_in_ascii)


class _BackgroundWriter(io.RawIOBase):
    """Writes to a descriptor from a thread of its own. What the reader refuses, or leaves for too long, is dropped."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._is_terminal = os.isatty(descriptor)
        self._waiting: deque[bytes] = deque()
        self._waiting_bytes = 0
        self._progress_s = time.monotonic()
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._pid = os.getpid()

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return self._is_terminal

    def writable(self) -> bool:
        return True

    def write(self, data: "ReadableBuffer") -> int:
        contents = bytes(data)
        if os.getpid() != self._pid:  # a child that the user's code forked has no thread
            return os.write(self._descriptor, contents)
        with self._changed:
            if not self._waiting:
                self._progress_s = time.monotonic()
            if self._waiting_bytes < _MOST_WAITING_BYTES:
                self._waiting += (contents[at : at + _PIECE_BYTES] for at in range(0, len(contents), _PIECE_BYTES))
                self._waiting_bytes += len(contents)
            kept_up = self._waiting_bytes == len(contents)
            if self._thread is None:
                self._thread = threading.Thread(target=self._write_all, name="output", daemon=True)
                self._thread.start()
            if kept_up:
                self._changed.wait_for(lambda: not self._waiting, _PATIENCE_S)
        return len(contents)

    def drain(self, patience_s: float) -> None:
        """Wait until all is written, or until the reader has taken nothing for this long."""
        with self._changed:
            while self._waiting and time.monotonic() - self._progress_s < patience_s:
                self._changed.wait(_PATIENCE_S)

    def _write_all(self) -> None:
        while True:
            with self._changed:
                if not self._waiting:
                    self._thread = None
                    return
                piece = self._waiting[0]
            try:
                written = os.write(self._descriptor, piece)
            except BlockingIOError:
                written = 0
                time.sleep(_PATIENCE_S)
            except OSError:  # a closed pipe or terminal, or a full disk
                written = len(piece)
            with self._changed:
                self._waiting.popleft()
                if written < len(piece):
                    self._waiting.appendleft(piece[written:])
                if written:
                    self._waiting_bytes -= written
                    self._progress_s = time.monotonic()
                self._changed.notify_all()


def _writer_of(stream: TextIO) -> _BackgroundWriter | None:
    """The writer behind a stream that is already shielded."""
    if isinstance(stream, io.TextIOWrapper) and isinstance(stream.buffer, io.BufferedWriter):
        raw = stream.buffer.raw
        if isinstance(raw, _BackgroundWriter):
            return raw
    return None


@contextmanager
def _shielded(stream: TextIO) -> Iterator[TextIO]:
    """A stream with no descriptor, such as a notebook's, cannot stall, and is given back as it is."""
    descriptor = None
    if isinstance(stream, io.TextIOWrapper) and not _writer_of(stream):
        with suppress(OSError, ValueError):
            descriptor = stream.fileno()
            stream.flush()
    if descriptor is None:
        yield stream
        return
    writer = _BackgroundWriter(descriptor)
    shielded = io.TextIOWrapper(io.BufferedWriter(writer), stream.encoding, "midstride.ascii", line_buffering=True)
    try:
        yield shielded
    finally:
        shielded.flush()
        writer.drain(_LAST_PATIENCE_S)


@contextmanager
def shielded_output() -> Iterator[None]:
    """Within the block, printing neither raises nor waits for a stalled reader."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # the streams belong to the whole process
            stack.enter_context(redirect_stdout(stack.enter_context(_shielded(sys.stdout))))
            stack.enter_context(redirect_stderr(stack.enter_context(_shielded(sys.stderr))))
        yield


def print_result(text: object) -> None:
    """Print what a command was asked for, and wait until its reader, such as a pager, has taken all of it."""
    print(text, flush=True)
    if writer := _writer_of(sys.stdout):
        writer.drain(float("inf"))
