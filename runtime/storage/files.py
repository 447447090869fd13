"""Files, locks and scratch folders that a kill or a full disk never leaves half made, or behind."""

import errno
import fcntl
import os
import shutil
import sys
import tempfile
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

Folder = str | os.PathLike[str]
_SCRATCH = Path("/tmp")  # socket paths hold 107 bytes, which rules out a long TMPDIR
_OWNED = ".owned"
_LINES_PER_WRITE = 20_000


class Damaged(Exception):
    """A stored file that cannot be read whole."""


def disk_is_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


def disk_bytes(folder: Path) -> tuple[int, int]:
    """The size of a folder's disk, and how much of it is free. Both are unlimited where the disk does not say."""
    with suppress(OSError):
        if (usage := shutil.disk_usage(folder)).total:
            return usage.total, usage.free
    return sys.maxsize, sys.maxsize


def sweep_scratch() -> None:
    """Remove the scratch folders of this user's processes that were killed."""
    for mark in _SCRATCH.glob(f"midstride-*/{_OWNED}"):
        with suppress(OSError), locked(mark.parent):
            if mark.parent.lstat().st_uid == os.getuid():
                shutil.rmtree(mark.parent)  # which refuses a link


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A private folder with a short path. It is removed when the block ends, or by a later sweep after a kill."""
    sweep_scratch()
    with ExitStack() as stack:
        folder = Path(tempfile.mkdtemp(prefix="midstride-", dir=_SCRATCH))
        stack.enter_context(locked(folder))
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        (folder / _OWNED).touch()  # only now can others tell whether its owner lives
        yield folder


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Lock a folder until the block or the process ends. Raises BlockingIOError if another holds it."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[BinaryIO]:
    """A file that takes the path's place atomically, once whole. If `durable`, it also survives a power cut."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
        partial.replace(path)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise
    if durable:
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            with suppress(OSError):  # the file is in place, and some file systems cannot sync a folder
                os.fsync(folder)
        finally:
            os.close(folder)


def replace(path: Path, contents: bytes, durable: bool = True) -> None:
    """Write a whole file, as `replacing` does."""
    with replacing(path, durable) as file:
        file.write(contents)


class LineLog:
    """A text file that grows by whole lines, which wait in memory while the disk refuses them.

    One thread may `add` while another calls `flush`. With no path, the lines are dropped.
    """

    def __init__(self, path: Path | None, header: str | None = None) -> None:
        self._path = path
        self._header = f"{header}\n" if header else ""
        self._waiting: deque[str] = deque()
        self._whole_bytes = path.read_bytes().rfind(b"\n") + 1 if path and path.exists() else 0
        """The length of the file up to its last line end."""

    def add(self, line: str) -> None:
        if self._path:
            self._waiting.append(f"{line}\n")

    def flush(self, even_if_empty: bool = False) -> None:
        """Write all waiting lines. With `even_if_empty`, a file that has none is made too. Raises OSError."""
        if self._path is None:
            return
        if even_if_empty and not self._whole_bytes and not self._waiting:
            self._append(self._path, [])
        while self._waiting:
            lines = [self._waiting[index] for index in range(min(len(self._waiting), _LINES_PER_WRITE))]
            self._append(self._path, lines)
            for _ in lines:
                self._waiting.popleft()

    def _append(self, path: Path, lines: list[str]) -> None:
        with path.open("ab") as file:
            self._whole_bytes = min(self._whole_bytes, file.tell())  # the user may have removed it
            header = "" if self._whole_bytes else self._header
            data = (header + "".join(lines)).encode()
            file.truncate(self._whole_bytes)  # a kill or a full disk may have left half a line
            file.write(data)
        self._whole_bytes += len(data)
