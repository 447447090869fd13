"""A worker's standard output and error: one real file, which never blocks its writer, and which its host reads.

So output arrives also from C code and child processes, during a long call, and after a crash.
"""

import codecs
import fcntl
import os
import sys
import tempfile
from contextlib import suppress

_IN_MEMORY = "/dev/shm"
_MOST_BYTES = 2**16  # in one take; of a flood, only the end is shown
_EMPTY_AT_BYTES = 2**20


def capture_output() -> None:
    """Send this process's standard streams to a new file with no name."""
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    with tempfile.TemporaryFile(dir=_IN_MEMORY if os.access(_IN_MEMORY, os.W_OK) else None) as file:
        fcntl.fcntl(file, fcntl.F_SETFL, os.O_APPEND)  # so that the reader can empty it
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.stdout, sys.stderr = (
        open(descriptor, "w", buffering=1, encoding="utf-8", errors="backslashreplace", closefd=False)  # noqa: SIM115
        for descriptor in (1, 2)
    )


class CapturedOutput:
    """Reads the output of a process on this host that has called `capture_output`, also after its death."""

    def __init__(self, pid: int) -> None:
        self._descriptor = os.open(f"/proc/{pid}/fd/1", os.O_RDWR)
        self._offset = 0
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode

    def take(self) -> str:
        """What was written since the last call."""
        size = os.fstat(self._descriptor).st_size
        if size < self._offset:  # a writer emptied it, as `open("/dev/stdout", "w")` does
            self._offset = 0
        start = max(self._offset, size - _MOST_BYTES)
        data = os.pread(self._descriptor, size - start, start)
        self._offset = size
        if size > _EMPTY_AT_BYTES:
            with suppress(OSError):
                os.ftruncate(self._descriptor, 0)
                self._offset = 0
        return self._decode(data)

    def close(self) -> None:
        os.close(self._descriptor)
