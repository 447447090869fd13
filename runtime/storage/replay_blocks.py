"""The replay buffer's rows, as checkpoints hold them.

Rows are numbered from the start of the run. They are gathered into blocks that are written once, and that checkpoints
refer to by name. So a checkpoint costs the same however full the buffer is.
"""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from midstride.runtime.arrays import Arrays
from midstride.runtime.messages import Checkpoint


@dataclass
class ReplayBlock:
    """The rows numbered from `start` up to `stop`."""

    start: int
    stop: int
    name: str
    """Of its file."""
    rows: Arrays | None
    """An array for each column, of shape (stop - start, ...). None once they are on disk."""


def row_count(rows: Arrays) -> int:
    return len(next(iter(rows.values()), ()))


def end_row(checkpoint: Checkpoint) -> int:
    """The number of the row that comes after the checkpoint's last."""
    return checkpoint.first_row + row_count(checkpoint.rows)


def without_rows(checkpoint: Checkpoint) -> Checkpoint:
    """The empty columns stay, and tell a restored buffer at which number its rows go on."""
    empty = {name: column[:0].copy() for name, column in checkpoint.rows.items()}
    return checkpoint._replace(first_row=end_row(checkpoint), rows=empty)


def with_earlier_rows(checkpoint: Checkpoint, earlier: Checkpoint) -> Checkpoint:
    """The checkpoint, with the earlier one's rows before its own. Rows that both have are taken once."""
    overlap = end_row(earlier) - checkpoint.first_row
    rows = {name: column[overlap:] for name, column in checkpoint.rows.items()}
    if earlier.rows:
        rows = {name: np.concatenate([column, rows[name]]) for name, column in earlier.rows.items()}
    return checkpoint._replace(first_row=earlier.first_row, rows=rows)


def block_of(checkpoint: Checkpoint) -> ReplayBlock:
    """A new block with all of the checkpoint's rows."""
    # The name has a random part: after a return to an older checkpoint, the same numbers come again with other rows.
    name = f"replay-{checkpoint.first_row:012}-{secrets.token_hex(3)}.npz"
    return ReplayBlock(checkpoint.first_row, end_row(checkpoint), name, checkpoint.rows)


def join_rows(
    checkpoint: Checkpoint, blocks: Sequence[ReplayBlock], most_rows: int, read: Callable[[ReplayBlock], Arrays | None]
) -> tuple[int, Arrays, ReplayBlock | None]:
    """Join the newest `most_rows` of the blocks and the checkpoint. `read` gives a block's rows, or None if it cannot.

    Returns the first row's number, the rows, and the block that could not be read, if any. The rows start after it.
    """
    stop = end_row(checkpoint)
    oldest = max(blocks[0].start if blocks else checkpoint.first_row, stop - most_rows)
    # One array a column: thousands of small ones would be slow to send, and their memory would never be given back.
    rows = {
        name: np.empty((stop - oldest, *column.shape[1:]), column.dtype) for name, column in checkpoint.rows.items()
    }

    def fill(start: int, part: Arrays) -> None:
        skipped = max(oldest - start, 0)
        offset = max(start - oldest, 0)
        for name, column in rows.items():
            wanted = part[name][skipped:]
            column[offset : offset + len(wanted)] = wanted

    fill(checkpoint.first_row, checkpoint.rows)
    for block in reversed(blocks):
        if block.stop <= oldest:
            break
        part = read(block)
        if part is None or not part.keys() >= rows.keys():
            return block.stop, {name: column[block.stop - oldest :] for name, column in rows.items()}, block
        fill(block.start, part)
    return oldest, rows, None
