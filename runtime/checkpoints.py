"""The checkpoints of a run: the newest in memory, and the last two on disk.

Replay rows are gathered into blocks that are written once, and that checkpoints refer to by name. So a checkpoint
costs the same however full replay is.
"""

import secrets
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from midstride.runtime.archives import read_archive, write_archive
from midstride.runtime.arrays import Arrays, Weights, sha256
from midstride.runtime.errors import BadInput, check_format
from midstride.runtime.files import Damaged
from midstride.runtime.messages import Checkpoint

FORMAT = 1
_BLOCK_BYTES = 2**18  # rows are written again with each checkpoint until they fill a block


@dataclass(frozen=True)
class Saved:
    """What a learner starts from."""

    details: dict[str, Any]
    weights: Weights
    state: Arrays
    first_row: int
    rows: Arrays
    """Of replay, from that number on."""


@dataclass
class _Block:
    start: int
    stop: int
    name: str
    rows: Arrays | None
    """None once it is on disk."""


@dataclass(frozen=True)
class _Kept:
    number: int
    checkpoint: Checkpoint
    """Its rows are all those after the last block."""
    blocks: tuple[_Block, ...]
    tally: dict[str, Any]

    @property
    def files(self) -> set[str]:
        return {_file_name(self.number), *(block.name for block in self.blocks)}

    @cached_property
    def weights_sha256(self) -> str:
        return sha256(self.checkpoint.weights)


def _length(rows: Arrays) -> int:
    return len(next(iter(rows.values()), ()))


class Checkpoints:
    """One thread may `keep` while another `write`s and a third `restore`s."""

    def __init__(self, folder: Path | None, notice: Callable[[str], None]) -> None:
        self._folder, self._notice = folder, notice
        self._newest: _Kept | None = None
        self._written: list[set[str]] = []
        """The files of the last two that are on disk."""
        self._last_number = 0
        self._files: set[str] | None = None
        """Ours in the folder. It is listed only once, since a full replay has thousands."""

    @property
    def weights(self) -> Weights | None:
        return self._newest.checkpoint.weights if self._newest else None

    @property
    def weights_sha256(self) -> str | None:
        return self._newest.weights_sha256 if self._newest else None

    @property
    def details(self) -> dict[str, Any] | None:
        return self._newest.checkpoint.details if self._newest else None

    @property
    def tally(self) -> dict[str, Any] | None:
        return self._newest.tally if self._newest else None

    @property
    def size_bytes(self) -> int:
        """Of what the newest had to copy whole: its weights and state."""
        groups = (self._newest.checkpoint.weights, self._newest.checkpoint.state) if self._newest else ()
        return sum(array.nbytes for arrays in groups for array in arrays.values())

    @property
    def saved_rows(self) -> int:
        return self._newest.checkpoint.first_row + _length(self._newest.checkpoint.rows) if self._newest else 0

    def keep(self, checkpoint: Checkpoint, tally: dict[str, Any]) -> None:
        blocks: tuple[_Block, ...] = ()
        if self._newest and (known := self.saved_rows - checkpoint.first_row) >= 0:  # it may answer old orders
            checkpoint = checkpoint._replace(
                first_row=self.saved_rows, rows={name: column[known:] for name, column in checkpoint.rows.items()}
            )
            blocks = tuple(block for block in self._newest.blocks if block.stop > checkpoint.oldest_row)
            if earlier := self._newest.checkpoint.rows:
                rows = {name: np.concatenate([column, checkpoint.rows[name]]) for name, column in earlier.items()}
                checkpoint = checkpoint._replace(first_row=self._newest.checkpoint.first_row, rows=rows)
        if sum(column.nbytes for column in checkpoint.rows.values()) >= _BLOCK_BYTES:
            start, stop = checkpoint.first_row, checkpoint.first_row + _length(checkpoint.rows)
            # After a fall back to an older checkpoint, the same numbers come again with other rows.
            blocks += (_Block(start, stop, f"replay-{start:012}-{secrets.token_hex(3)}.npz", checkpoint.rows),)
            # Even with no rows, the columns tell a restored replay where its numbers go on.
            empty = {name: column[:0].copy() for name, column in checkpoint.rows.items()}
            checkpoint = checkpoint._replace(first_row=stop, rows=empty)
        self._last_number += 1
        self._newest = _Kept(self._last_number, checkpoint, blocks, tally)

    def write(self) -> None:
        """Put the newest on disk, unless it is there. Raises OSError."""
        kept = self._newest
        if self._folder is None or kept is None or any(_file_name(kept.number) in it for it in self._written):
            return
        self._folder.mkdir(exist_ok=True)
        if self._files is None:
            patterns = ("checkpoint-*.npz", "replay-*.npz", ".*.partial")
            self._files = {path.name for pattern in patterns for path in self._folder.glob(pattern)}
        files = kept.files
        self._keep_only([*self._written, files])  # what a failed write left may be what fills the disk
        for block in kept.blocks:
            if block.rows is not None:
                self._files.add(block.name)
                write_archive(self._folder / block.name, {"format": FORMAT}, {"rows": block.rows})
                block.rows = None
        checkpoint = kept.checkpoint
        groups = {"weights": checkpoint.weights, "state": checkpoint.state, "rows": checkpoint.rows}
        details = {
            "format": FORMAT,
            "arrays": {group: list(arrays) for group, arrays in groups.items()},
            "learner": checkpoint.details,
            "tally": kept.tally,
            "first_row": checkpoint.first_row,
            "blocks": [(block.start, block.stop, block.name) for block in kept.blocks],
        }
        self._files.add(_file_name(kept.number))
        write_archive(self._folder / _file_name(kept.number), details, groups)
        self._written = [*self._written[-1:], files]
        self._keep_only(self._written)

    @property
    def description(self) -> str:
        """A phrase that tells the user which checkpoint was opened."""
        return "the last checkpoint"

    def open(self, choice: str | float = "last") -> None:
        """Take up a checkpoint on disk: "last", "best", or the one nearest to a world time in seconds."""
        assert self._folder is not None
        if choice != "last":
            raise BadInput(f"{self._folder.parent} kept only its last checkpoint. Leave out --checkpoint.")
        paths = sorted(self._folder.glob("checkpoint-" + "[0-9]" * 9 + ".npz"), reverse=True)
        self._last_number = int(paths[0].stem[-9:]) if paths else 0
        for path in paths:
            try:
                self._newest = _read(path)
            except Damaged as damage:
                self._notice(f"{damage}. Falling back to the checkpoint before it.")
            else:
                self._written = [self._newest.files]
                return
        if paths:
            raise BadInput(f"Every checkpoint in {self._folder} is damaged. Restore one from a backup, or start anew.")

    def restore(self, most_rows: int = sys.maxsize) -> Saved | None:
        """The newest checkpoint with the newest of its replay.

        A damaged block costs its rows and older ones, and nothing else.
        """
        kept = self._newest
        if kept is None:
            return None
        checkpoint, first = kept.checkpoint, kept.checkpoint.first_row
        stop = first + _length(checkpoint.rows)
        oldest = max(kept.blocks[0].start if kept.blocks else first, stop - most_rows)
        # Thousands of small arrays would be slow to send, and their memory would never go back to the system.
        rows = {name: np.empty((stop - oldest, *it.shape[1:]), it.dtype) for name, it in checkpoint.rows.items()}

        def fill(start: int, part: Arrays) -> None:
            for name, column in rows.items():
                wanted = part[name][max(oldest - start, 0) :]
                column[max(start - oldest, 0) :][: len(wanted)] = wanted

        fill(first, checkpoint.rows)
        for index, block in reversed(list(enumerate(kept.blocks))):
            if block.stop <= oldest:
                break
            try:
                fill(block.start, block.rows or read_archive(Path(self._folder or "", block.name))[1]["rows"])
            except (Damaged, KeyError):
                self._notice(f"{block.name} is damaged. Replay goes on without the samples before {block.stop}.")
                self._newest = replace(kept, blocks=kept.blocks[index + 1 :])
                rows, oldest = {name: column[block.stop - oldest :] for name, column in rows.items()}, block.stop
                break
        return Saved(checkpoint.details, checkpoint.weights, checkpoint.state, oldest, rows)

    def _keep_only(self, kept: list[set[str]]) -> None:
        assert self._folder is not None
        assert self._files is not None
        for name in sorted(self._files.difference(*kept)):  # a checkpoint goes before its blocks
            (self._folder / name).unlink(missing_ok=True)
            self._files.remove(name)


def _file_name(number: int) -> str:
    return f"checkpoint-{number:09}.npz"


def _read(path: Path) -> _Kept:
    details, groups = read_archive(path)
    check_format(path, details.get("format"), FORMAT)
    # A zip's index has no checksum of its own: damage there hides members silently.
    if any(list(groups.setdefault(group, {})) != names for group, names in details["arrays"].items()):
        raise Damaged(f"{path.name} is damaged (arrays are missing)")
    checkpoint = Checkpoint(
        0, details["learner"], groups["weights"], groups["state"], 0, details["first_row"], groups["rows"]
    )
    blocks = tuple(_Block(start, stop, name, None) for start, stop, name in details["blocks"])
    return _Kept(int(path.stem[-9:]), checkpoint, blocks, details["tally"])
