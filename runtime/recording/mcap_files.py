"""A recording on disk: numbered MCAP files within a size bound, each of which opens by itself at any moment."""

import io
import json
import struct
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from mcap.exceptions import EndOfFile
from mcap.records import Channel, Message
from mcap.stream_reader import StreamReader
from mcap.writer import MCAP0_MAGIC, Writer

from midstride.runtime.durations import SECOND, Nanos
from midstride.runtime.errors import BadInput, check_format
from midstride.runtime.messages import Fields
from midstride.runtime.recording.json_schema import encode_message, encode_schema
from midstride.runtime.topics import MEGABYTE

FORMAT = 3
"""`old_formats` converts 1 and 2."""
RUN = "/run"
TRACES = "/traces"
END = "/end"
_ENDING = struct.pack("<BQI", 0x0F, 4, 0) + struct.pack("<BQQQI", 0x02, 20, 0, 0, 0) + MCAP0_MAGIC
"""A Data End record, and a Footer that points to no index."""


def segment_paths(folder: Path) -> list[Path]:
    return sorted(folder.glob("[0-9]" * 6 + ".mcap"))


def missing_start(seconds: float) -> str:
    return (
        f"The recording lacks the first {seconds:,.1f} s of the run. "
        "It drops its start when it outgrows run.recording or the disk."
    )


class _Spool(io.BytesIO):
    """What the disk has not yet taken."""

    taken = 0

    def tell(self) -> int:
        return self.taken + super().tell()


class Segment:
    """One MCAP file as it is written. Only `flush` touches the disk, and it may be tried again after any failure."""

    def __init__(self, path: Path, run: Fields, world_ns: Nanos) -> None:
        self.path = path
        self._spool = _Spool()
        self._finished = False
        self._writer = Writer(self._spool, chunk_size=2**62)
        self._writer.start(library="midstride")
        self._channels: dict[str, int] = {}
        self.add(RUN, world_ns, {"format": FORMAT} | run)

    @property
    def written_bytes(self) -> int:
        return self._spool.taken

    def add(self, topic: str, world_ns: Nanos, value: Fields | bytes) -> None:
        """A dict becomes JSON. The first on a topic gives the schema, by which Foxglove knows what it can plot."""
        if topic not in self._channels:
            schema = 0
            if isinstance(value, dict):
                name = f"midstride{topic.replace('/', '.')}"
                schema = self._writer.register_schema(name, "jsonschema", encode_schema(value))
            self._channels[topic] = self._writer.register_channel(topic, "json" if schema else "msgpack", schema)
        if isinstance(value, dict):
            value = encode_message(value)
        self._writer.add_message(self._channels[topic], world_ns, value, world_ns)

    def seal(self, finished: bool = False) -> int:
        """Compress all that was added, and say how large the file will be. A finished one gets its index."""
        if self._finished:
            return self._spool.tell()
        if finished:
            self._writer.finish()  # type: ignore[no-untyped-call]
            self._finished = True
            return self._spool.tell()
        self._writer.flush()  # type: ignore[no-untyped-call,unused-ignore]
        return self._spool.tell() + len(_ENDING)

    def flush(self) -> None:
        """Write what is sealed. Raises OSError."""
        spool = self._spool
        contents = spool.getvalue()
        if not contents:
            return
        self.path.parent.mkdir(exist_ok=True)
        with self.path.open("r+b" if spool.taken else "wb") as file:
            file.seek(spool.taken)
            file.write(contents if self._finished else contents + _ENDING)
        spool.taken += len(contents)
        spool.truncate(spool.seek(0))


class Record(NamedTuple):
    topic: str
    world_ns: Nanos
    data: bytes


class Records:
    """Every message that can be read, oldest first. Each file begins with one on `/run`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.paths = segment_paths(folder)
        self.damaged: list[str] = []
        """The files that could not be read to their end, once they have been reached. A cut-off end is no damage."""

    def missing_seconds(self) -> float:
        """The world time at which it begins: 0 unless the run's start was dropped, or was not recorded."""
        first = next(iter(Records(self._folder)), None)
        return first.world_ns / SECOND if first else 0.0

    def __iter__(self) -> Iterator[Record]:
        for path in self.paths:
            try:
                yield from _read(path)
            except FileNotFoundError:  # trimmed by a run that is still going
                continue
            except BadInput:
                raise
            except Exception as error:  # the library and its decompressors raise many types
                if not isinstance(error, EndOfFile | struct.error) or _ends_properly(path):
                    self.damaged.append(path.name)


def _ends_properly(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - len(MCAP0_MAGIC), 0))
        return file.read() == MCAP0_MAGIC and path.stat().st_size > len(MCAP0_MAGIC)


def _read(path: Path) -> Iterator[Record]:
    topics = {}
    with path.open("rb") as file:
        for record in StreamReader(file, validate_crcs=True, record_size_limit=2**30).records:
            if isinstance(record, Channel):
                topics[record.id] = record.topic
            elif isinstance(record, Message):
                topic = topics[record.channel_id]
                if topic == RUN:
                    check_format(path, json.loads(record.data).get("format"), FORMAT)
                yield Record(topic, record.log_time, record.data)


SHARE = 4
"""A file is closed at this fraction of the bound, apart from its keyframes, which may take as much again."""
_LEAST_BYTES = 250_000
"""With less room than this on the disk, nothing is recorded."""


class RecordingFiles:
    """Writes a recording's files, and removes the oldest. With a bound of 0 it keeps nothing.

    What raises OSError may be called again.
    """

    def __init__(
        self,
        folder: Path,
        bound_bytes: int,
        about: Fields,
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

    def add(self, topic: str, world_ns: Nanos, value: Fields | bytes) -> None:
        if not self.allowed_bytes:
            return
        if self._segment is None:
            self._number += 1
            self._segment = Segment(self._folder / f"{self._number:06}.mcap", self._about, world_ns)
        self._segment.add(topic, world_ns, value)
        self._unsealed_bytes += len(value) if isinstance(value, bytes) else 100

    def add_keyframe(self, world_ns: Nanos, batch: bytes) -> None:
        """Raises OSError."""
        self.flush()
        before = self._size
        self._keyframe_bytes += len(batch)  # so that the flush below does not close the file
        self.add(TRACES, world_ns, batch)
        self.flush()
        self._keyframe_bytes += self._size - before - len(batch)

    def flush_if_much_waits(self) -> None:
        if self._unsealed_bytes > min(MEGABYTE, self.allowed_bytes // SHARE**2):
            self.flush()

    def flush(self, last: bool = False) -> None:
        """Older files go before the newest grows, so the bound holds at every moment. Raises OSError."""
        if not self._bound_bytes:
            return
        self._fit_to_disk()
        if self._segment:
            self._seal(self._segment, last)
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
            self._leave_segment()
            self.filled += 1
        if not self._older:
            return False
        self._remove(min(self._older), for_disk=True)
        return True

    def _seal(self, segment: Segment, last: bool) -> None:
        self._size = segment.seal()
        self._unsealed_bytes = 0
        full = self._size - min(self._keyframe_bytes, self.allowed_bytes // 2) >= self.allowed_bytes // SHARE
        if full or last:
            self._older[segment.path] = segment.seal(finished=True)
            self._closing.append(segment)
            self._leave_segment()
        if full:
            self.filled += 1

    def _leave_segment(self) -> None:
        self._segment = None
        self._size = self._keyframe_bytes = 0

    def _writing(self) -> list[Segment]:
        return [*self._closing, self._segment] if self._segment else list(self._closing)

    def _remove(self, path: Path, for_disk: bool) -> None:
        path.unlink(missing_ok=True)
        del self._older[path]
        self._closing = [segment for segment in self._closing if segment.path != path]
        self._dropped(for_disk)

    def _fit_to_disk(self) -> None:
        on_disk = self._older | {segment.path: segment.written_bytes for segment in self._writing()}
        possible_bytes = sum(on_disk.values()) + self._room_bytes()
        if possible_bytes >= _LEAST_BYTES:
            if not self.allowed_bytes:  # it begins anew
                self.filled += 1
            self._possible_bytes = possible_bytes
        elif self.allowed_bytes:
            self._possible_bytes = 0
            self._dropped(True)
            while self.remove_oldest():
                pass
