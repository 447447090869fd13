"""The files of a recording, kept within their bound."""

from pathlib import Path
from typing import Any

from midstride.runtime.durations import Nanos
from midstride.runtime.messages import MEGABYTE
from midstride.runtime.segments import TAPES, Segment, segment_paths

SHARE = 4
"""A file is closed at this fraction of the bound, apart from its keyframes, which may take as much again."""


class Shelf:
    """With a bound of 0 it keeps nothing. What raises OSError may be called again."""

    def __init__(self, folder: Path, bound_bytes: int, about: dict[str, Any]) -> None:
        self.filled = 0
        """How many files have been closed for their size. The next should begin with keyframes."""
        self._folder, self._bound_bytes = folder, bound_bytes
        self._older = {path: path.stat().st_size for path in segment_paths(folder)}
        self._number = max((int(path.stem) for path in self._older), default=0)
        self.stretch = self._number + 1
        self._about = about | {"stretch": self.stretch}
        self._segment: Segment | None = None
        self._closing: list[Segment] = []
        self._size = self._unsealed_bytes = self._keyframe_bytes = 0

    def add(self, topic: str, world_ns: Nanos, value: dict[str, Any] | bytes) -> None:
        if not self._bound_bytes:
            return
        if self._segment is None:
            self._number += 1
            self._segment = Segment(self._folder / f"{self._number:06}.mcap", self._about, world_ns)
        self._segment.add(topic, world_ns, value)
        self._unsealed_bytes += len(value) if isinstance(value, bytes) else 100

    def add_keyframe(self, world_ns: Nanos, tape: bytes) -> None:
        """Raises OSError."""
        self.flush()
        before = self._size
        self._keyframe_bytes += len(tape)  # so that the flush below does not close the file
        self.add(TAPES, world_ns, tape)
        self.flush()
        self._keyframe_bytes += self._size - before - len(tape)

    def flush_if_much_waits(self) -> None:
        if self._unsealed_bytes > min(MEGABYTE, self._bound_bytes // SHARE**2):
            self.flush()

    def flush(self, last: bool = False) -> None:
        """Older files go before the newest grows, so the bound holds at every moment. Raises OSError."""
        if segment := self._segment:
            self._size, self._unsealed_bytes = segment.seal(), 0
            full = self._size - min(self._keyframe_bytes, self._bound_bytes // 2) >= self._bound_bytes // SHARE
            if full or last:
                self._older[segment.path] = segment.seal(finished=True)
                self._closing.append(segment)
                self._segment, self._size, self._keyframe_bytes = None, 0, 0
                self.filled += full
        writing = [*self._closing, *filter(None, [self._segment])]
        for path in sorted(self._older.keys() - {segment.path for segment in writing}):
            if self._bound_bytes and self._size + sum(self._older.values()) > self._bound_bytes:
                path.unlink(missing_ok=True)
                del self._older[path]
        for segment in writing:
            segment.flush()
        self._closing.clear()
