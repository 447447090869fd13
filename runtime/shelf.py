"""The files of a recording, kept within their bound."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from midstride.runtime.durations import Nanos
from midstride.runtime.messages import MEGABYTE
from midstride.runtime.segments import TAPES, Segment, segment_paths

SHARE = 4
"""A file is closed at this fraction of the bound, apart from its keyframes, which may take as much again."""
_LEAST_BYTES = 250_000
"""With less room than this on the disk, nothing is recorded."""


class Shelf:
    """With a bound of 0 it keeps nothing. What raises OSError may be called again."""

    def __init__(
        self,
        folder: Path,
        bound_bytes: int,
        about: dict[str, Any],
        room_bytes: Callable[[], int],
        dropped: Callable[[bool], None],
    ) -> None:
        """`room_bytes` says how much more of the disk it may take, and so may lower the bound.

        `dropped` is called whenever the oldest part is given up, with whether that was for the disk's sake.
        """
        self.filled = 0
        """How many files have been closed for their size. The next should begin with keyframes."""
        self._possible_bytes = sys.maxsize
        self._folder = folder
        self._bound_bytes = bound_bytes
        self._room_bytes = room_bytes
        self._dropped = dropped
        self._older = {path: path.stat().st_size for path in segment_paths(folder)}
        self._number = max((int(path.stem) for path in self._older), default=0)
        self.stretch = self._number + 1
        self._about = about | {"stretch": self.stretch}
        self._segment: Segment | None = None
        self._closing: list[Segment] = []
        self._size = self._unsealed_bytes = self._keyframe_bytes = 0

    @property
    def allowed_bytes(self) -> int:
        """The bound, or less while the disk is short of room."""
        return min(self._bound_bytes, self._possible_bytes)

    def add(self, topic: str, world_ns: Nanos, value: dict[str, Any] | bytes) -> None:
        if not self.allowed_bytes:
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
        if self._unsealed_bytes > min(MEGABYTE, self.allowed_bytes // SHARE**2):
            self.flush()

    def flush(self, last: bool = False) -> None:
        """Older files go before the newest grows, so the bound holds at every moment. Raises OSError."""
        if not self._bound_bytes:
            return
        self._fit_to_disk()
        if segment := self._segment:
            self._size, self._unsealed_bytes = segment.seal(), 0
            full = self._size - min(self._keyframe_bytes, self.allowed_bytes // 2) >= self.allowed_bytes // SHARE
            if full or last:
                self._older[segment.path] = segment.seal(finished=True)
                self._closing.append(segment)
                self._segment, self._size, self._keyframe_bytes = None, 0, 0
                self.filled += full
        writing = self._writing()
        for path in sorted(self._older.keys() - {segment.path for segment in writing}):
            if self._size + sum(self._older.values()) > self.allowed_bytes:
                self._remove(path, for_disk=self.allowed_bytes < self._bound_bytes)
        for segment in writing:
            segment.flush()
        self._closing.clear()

    def remove_oldest(self) -> bool:
        """Give one file back to a full disk, even the one being written. Says whether there was any."""
        if not self._older and self._segment:
            self._older[self._segment.path] = self._size
            self._segment, self._size, self._keyframe_bytes = None, 0, 0
            self.filled += 1
        if not self._older:
            return False
        self._remove(min(self._older), for_disk=True)
        return True

    def _writing(self) -> list[Segment]:
        return [*self._closing, *filter(None, [self._segment])]

    def _remove(self, path: Path, for_disk: bool) -> None:
        path.unlink(missing_ok=True)
        del self._older[path]
        self._closing = [segment for segment in self._closing if segment.path != path]
        self._dropped(for_disk)

    def _fit_to_disk(self) -> None:
        on_disk = self._older | {segment.path: segment.written_bytes for segment in self._writing()}
        possible_bytes = sum(on_disk.values()) + self._room_bytes()
        if possible_bytes >= _LEAST_BYTES:
            self.filled += not self.allowed_bytes  # it begins anew
            self._possible_bytes = possible_bytes
        elif self.allowed_bytes:
            self._possible_bytes = 0
            self._dropped(True)
            while self.remove_oldest():
                pass
