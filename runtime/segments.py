"""A recording on disk: numbered MCAP files, each of which opens by itself at any moment."""

import io
import json
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from mcap.exceptions import EndOfFile
from mcap.records import Channel, Message
from mcap.stream_reader import StreamReader
from mcap.writer import MCAP0_MAGIC, Writer

from midstride.runtime.durations import SECOND, Nanos
from midstride.runtime.errors import BadInput, check_format

FORMAT = 2
"""1 had no msgpack extension 2, and is read by the same code."""
RUN, TAPES, END = "/run", "/tapes", "/end"
_ENDING = struct.pack("<BQI", 0x0F, 4, 0) + struct.pack("<BQQQI", 0x02, 20, 0, 0, 0) + MCAP0_MAGIC
"""A Data End record, and a Footer that points to no index."""
_JSON_TYPES = {str: "string", list: "array", dict: "object", bool: "boolean"}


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
    """Only `flush` touches the disk, and it may be tried again after any failure."""

    def __init__(self, path: Path, run: dict[str, Any], world_ns: Nanos) -> None:
        self.path, self._spool, self._finished = path, _Spool(), False
        self._writer = Writer(self._spool, chunk_size=2**62)
        self._writer.start(library="midstride")
        self._channels: dict[str, int] = {}
        self.add(RUN, world_ns, {"format": FORMAT} | run)

    @property
    def written_bytes(self) -> int:
        return self._spool.taken

    def add(self, topic: str, world_ns: Nanos, value: dict[str, Any] | bytes) -> None:
        """A dict becomes JSON. The first on a topic gives the schema, by which Foxglove knows what it can plot."""
        if topic not in self._channels:
            schema = 0
            if isinstance(value, dict):
                fields = {name: {"type": _JSON_TYPES.get(type(item), "number")} for name, item in value.items()}
                for field in fields.values():
                    field |= {"items": {"type": "string"}} if field["type"] == "array" else {}  # type: ignore[dict-item]
                described = json.dumps({"type": "object", "properties": fields}).encode()
                schema = self._writer.register_schema(f"midstride{topic.replace('/', '.')}", "jsonschema", described)
            self._channels[topic] = self._writer.register_channel(topic, "json" if schema else "msgpack", schema)
        if isinstance(value, dict):
            value = json.dumps({name: item for name, item in value.items() if item is not None}).encode()
        self._writer.add_message(self._channels[topic], world_ns, value, world_ns)

    def seal(self, finished: bool = False) -> int:
        """Compress all that was added, and say how large the file will be. A finished one gets its index."""
        if not self._finished:
            self._writer.finish() if finished else self._writer.flush()  # type: ignore[no-untyped-call]
            self._finished = finished
        return self._spool.tell() + len(_ENDING) * (not self._finished)

    def flush(self) -> None:
        """Write what is sealed. Raises OSError."""
        spool = self._spool
        if not (contents := spool.getvalue()):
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
