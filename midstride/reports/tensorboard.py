"""`run.tensorboard`: the recording's numbers, as TensorBoard scalars over steps."""

from collections import deque
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path

from midstride.runtime.errors import BadInput

TENSORBOARD = "tensorboard"
_MOST_WAITING = 100_000


def check_installed() -> None:
    try:
        import tensorboardX  # noqa: F401
    except ImportError:
        raise BadInput("run.tensorboard needs tensorboardX. Install midstride with its `tensorboard` extra.") from None


def remove_oldest(folder: Path) -> bool:
    """Remove the oldest file that a `TensorBoardLog` wrote in this run's folder, and say whether there was any."""
    paths = sorted((folder / TENSORBOARD).glob("events.out.tfevents.*.midstride"))
    if paths:
        paths[0].unlink()
    return bool(paths)


class TensorBoardLog:
    """A recorder's `Sink`. It has no thread or queue of its own, so a full disk troubles it like any other file."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / TENSORBOARD / f"events.out.tfevents.{datetime.now().timestamp():.6f}.midstride"
        self._waiting: deque[tuple[float, int, dict[str, float]]] = deque(maxlen=_MOST_WAITING)
        self._length = 0

    def add(self, topic: str, steps: int, fields: Mapping[str, object]) -> None:
        group = topic.strip("/")
        scalars = {
            group if name == "value" else f"{group}/{name}": value
            for name, value in fields.items()
            if isinstance(value, int | float) and group not in ("clock", "end")
        }
        if scalars:
            self._waiting.append((datetime.now().timestamp(), steps, scalars))

    def flush(self) -> None:
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.proto.summary_pb2 import Summary
        from tensorboardX.record_writer import masked_crc32c

        records = []
        for wall_time, steps, scalars in self._waiting:
            values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
            event = Event(wall_time=wall_time, step=int(steps), summary=Summary(value=values)).SerializeToString()
            for part in (len(event).to_bytes(8, "little"), event):
                records += [part, masked_crc32c(part).to_bytes(4, "little")]
        if records:
            self._path.parent.mkdir(exist_ok=True)
            with self._path.open("ab") as file:
                self._length = min(self._length, file.tell())  # it may have been removed
                file.truncate(self._length)
                written = file.write(b"".join(records))
            self._length += written
            self._waiting.clear()
