"""The files in a run's `checkpoints` folder: `checkpoint-NUMBER.npz`, and the replay blocks that they refer to."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from midstride.runtime.arrays import Arrays, sha256
from midstride.runtime.durations import SECOND
from midstride.runtime.errors import check_format
from midstride.runtime.json_types import Parsed
from midstride.runtime.messages import Checkpoint
from midstride.runtime.storage.archives import read_archive, write_archive
from midstride.runtime.storage.files import Damaged
from midstride.runtime.storage.history import HistoryEntry
from midstride.runtime.storage.replay_blocks import ReplayBlock, without_rows

FORMAT = 1
_DIGITS = 9


@dataclass(frozen=True)
class StoredCheckpoint:
    """A learner's checkpoint, with what the store adds to it."""

    number: int
    checkpoint: Checkpoint
    """Its rows are all those after the last block."""
    blocks: tuple[ReplayBlock, ...]
    metrics: Parsed
    """The run's counters at the time, from `Metrics.save`."""
    world_seconds: float

    @cached_property
    def entry(self) -> HistoryEntry:
        checkpoint = self.checkpoint
        size = size_bytes(checkpoint.weights, checkpoint.state, checkpoint.rows)
        return HistoryEntry(self.number, self.world_seconds, size)

    @property
    def files(self) -> set[str]:
        """The names of its own file and its blocks'."""
        return {file_name(self.number), *(block.name for block in self.blocks)}

    @cached_property
    def weights_sha256(self) -> str:
        return sha256(self.checkpoint.weights)

    def without_experience(self) -> "StoredCheckpoint":
        return replace(self, checkpoint=without_rows(self.checkpoint), blocks=())


def size_bytes(*groups: Arrays) -> int:
    return sum(array.nbytes for arrays in groups for array in arrays.values())


def world_seconds_of(metrics: Parsed) -> float:
    return float(metrics.get("counts", {}).get("world_ns", 0) / SECOND)


def file_name(number: int) -> str:
    return f"checkpoint-{number:0{_DIGITS}}.npz"


class CheckpointFiles:
    """Reads, writes and removes the files of one folder. It decides nothing about which to keep."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def numbers(self) -> list[int]:
        """Those of the checkpoints on disk, newest first."""
        paths = self.folder.glob("checkpoint-" + "[0-9]" * _DIGITS + ".npz")
        return sorted((int(path.stem[-_DIGITS:]) for path in paths), reverse=True)

    def block_names(self) -> list[str]:
        return [path.name for path in self.folder.glob("replay-*.npz")]

    def has(self, name: str) -> bool:
        return (self.folder / name).exists()

    def read(self, number: int) -> StoredCheckpoint:
        """A checkpoint, without the rows of its blocks. Raises Damaged, or BadInput for a newer format."""
        path = self.folder / file_name(number)
        details, groups = read_archive(path)
        check_format(path, details.get("format"), FORMAT)
        # A zip's index has no checksum of its own: damage there hides members silently.
        for group, names in details["arrays"].items():
            if list(groups.setdefault(group, {})) != names:
                raise Damaged(f"{path.name} is damaged (arrays are missing)")
        checkpoint = Checkpoint(
            request=0,
            details=details["learner"],
            weights=groups["weights"],
            state=groups["state"],
            oldest_row=0,
            first_row=details["first_row"],
            rows=groups["rows"],
        )
        blocks = tuple(ReplayBlock(start, stop, name, None) for start, stop, name in details["blocks"])
        metrics = details["tally"]
        world_seconds = details.get("world_seconds", world_seconds_of(metrics))  # 0.2.0 did not store it
        return StoredCheckpoint(number, checkpoint, blocks, metrics, world_seconds)

    def read_block(self, block: ReplayBlock) -> Arrays | None:
        """A block's rows. None if its file is missing or damaged."""
        try:
            return read_archive(self.folder / block.name)[1].get("rows")
        except Damaged:
            return None

    def write(self, stored: StoredCheckpoint, durable: bool = True) -> None:
        """Write a checkpoint's own file. If `durable`, it survives a power cut. Raises OSError."""
        checkpoint = stored.checkpoint
        groups = {"weights": checkpoint.weights, "state": checkpoint.state, "rows": checkpoint.rows}
        details = {
            "format": FORMAT,
            "arrays": {group: list(arrays) for group, arrays in groups.items()},
            "learner": checkpoint.details,
            "tally": stored.metrics,
            "world_seconds": stored.world_seconds,
            "first_row": checkpoint.first_row,
            "blocks": [(block.start, block.stop, block.name) for block in stored.blocks],
        }
        self._names.add(file_name(stored.number))
        write_archive(self.folder / file_name(stored.number), details, groups, durable)

    def write_blocks(self, blocks: Iterable[ReplayBlock]) -> None:
        """Write those that are still in memory, and free their rows. Raises OSError."""
        for block in blocks:
            if block.rows is not None:
                self._names.add(block.name)
                write_archive(self.folder / block.name, {"format": FORMAT}, {"rows": block.rows})
                block.rows = None

    def remove_all_but(self, names: set[str]) -> None:
        for name in sorted(self._names - names):  # in this order, a checkpoint goes before its blocks
            (self.folder / name).unlink(missing_ok=True)
            self._names.remove(name)

    @cached_property
    def _names(self) -> set[str]:
        """Our files in the folder. It is listed only once, since a full replay buffer has thousands."""
        patterns = ("checkpoint-*.npz", "replay-*.npz", ".*.partial")
        return {path.name for pattern in patterns for path in self.folder.glob(pattern)}
