"""Which checkpoints a run keeps: the newest in memory, and on disk the last two, the best, and a series of older ones.

An older checkpoint is kept by leaving its file in place, and naming it in the history.
"""

import sys
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from midstride.runtime.arrays import Arrays, Weights
from midstride.runtime.json_types import Parsed
from midstride.runtime.messages import Checkpoint
from midstride.runtime.storage.checkpoint_choice import CheckpointCatalogue, going_back_notice
from midstride.runtime.storage.checkpoint_files import (
    CheckpointFiles,
    StoredCheckpoint,
    file_name,
    size_bytes,
    world_seconds_of,
)
from midstride.runtime.storage.files import disk_bytes
from midstride.runtime.storage.history import SERIES_BYTES, SERIES_GAP_S, Best, History
from midstride.runtime.storage.replay_blocks import (
    ReplayBlock,
    block_of,
    end_row,
    join_rows,
    with_earlier_rows,
    without_rows,
)
from midstride.runtime.storage.scores import Score

_BLOCK_BYTES = 2**18  # rows are written again with each checkpoint until they fill a block
_SERIES_BYTES_PER_S = 25_000  # of world time, for checkpoints that would not be written otherwise


@dataclass(frozen=True)
class Saved:
    """What a learner starts from."""

    details: Parsed
    weights: Weights
    state: Arrays
    first_row: int
    rows: Arrays
    """The replay buffer's rows from number `first_row` on: an array for each column."""


class Checkpoints:
    """A run's checkpoints. One thread may `keep` while another `write`s and a third `restore`s."""

    def __init__(self, folder: Path | None, notice: Callable[[str], None]) -> None:
        """With no folder, only the newest is kept. `notice` is given sentences for the user."""
        self._files = CheckpointFiles(folder) if folder else None
        self._notice = notice
        self.newest: StoredCheckpoint | None = None
        self.history = History()
        self.description = "the last checkpoint"
        """A phrase that tells the user which one `open` chose."""
        self.world_seconds = 0.0
        """When that one was made."""
        self._highest_number = 0
        self._written_number = 0
        self._last_written_files: list[set[str]] = []
        """The files of each of the last two checkpoints on disk."""
        self._history_lock = threading.Lock()
        """Held while `history` and `_unwritten` change, and never while the disk is used."""
        self._unwritten: dict[int, StoredCheckpoint] = {}
        """The checkpoints of the history that may not be on disk yet, by number."""
        self._history_on_disk = History()
        self._last_when_opened: StoredCheckpoint | None = None
        self._write_history_first = False
        self._series_limit_bytes = self._room_for_series()

    @property
    def weights(self) -> Weights | None:
        return self.newest.checkpoint.weights if self.newest else None

    @property
    def weights_sha256(self) -> str | None:
        return self.newest.weights_sha256 if self.newest else None

    @property
    def details(self) -> Parsed | None:
        return self.newest.checkpoint.details if self.newest else None

    @property
    def metrics(self) -> Parsed | None:
        return self.newest.metrics if self.newest else None

    @property
    def last_metrics(self) -> Parsed | None:
        """The run's counters at its last checkpoint, whichever was opened."""
        return self._last_when_opened.metrics if self._last_when_opened else self.metrics

    @property
    def size_bytes(self) -> int:
        """The size of the newest's weights and state, which each checkpoint copies whole."""
        return size_bytes(self.newest.checkpoint.weights, self.newest.checkpoint.state) if self.newest else 0

    @property
    def saved_rows(self) -> int:
        """The number of the first row of the replay buffer that no checkpoint has brought yet."""
        return end_row(self.newest.checkpoint) if self.newest else 0

    def keep(self, checkpoint: Checkpoint, metrics: Parsed, world_seconds: float = 0.0) -> StoredCheckpoint:
        """Make a learner's checkpoint the newest. It does not touch the disk."""
        previous = self.newest
        blocks: tuple[ReplayBlock, ...] = ()
        # Its rows overlap the previous one's if the learner was answering old orders.
        if previous and checkpoint.first_row <= end_row(previous.checkpoint):
            checkpoint = with_earlier_rows(checkpoint, previous.checkpoint)
            blocks = tuple(block for block in previous.blocks if block.stop > checkpoint.oldest_row)
        if size_bytes(checkpoint.rows) >= _BLOCK_BYTES:
            blocks += (block_of(checkpoint),)
            checkpoint = without_rows(checkpoint)
        self._highest_number += 1
        self.newest = stored = StoredCheckpoint(self._highest_number, checkpoint, blocks, metrics, world_seconds)
        # A simulation makes far more checkpoints than it writes. These few are written for the series alone.
        least_gap_s = max(SERIES_GAP_S, world_seconds / 4, stored.entry.size_bytes / _SERIES_BYTES_PER_S)
        self._add_to_series(stored, least_gap_s)
        return stored

    def credit(self, stored: StoredCheckpoint, score: Score) -> None:
        """Keep the checkpoint as the best, if its score makes it so."""
        if self.history.beaten_by(score, stored.world_seconds):
            best = Best(stored.entry, score, stored.weights_sha256)
            with self._history_lock:
                self._set_history(self.history.with_best(best), stored)

    def write(self, candidates: Iterable[StoredCheckpoint] = ()) -> None:
        """Put the newest on disk, unless it is there. Raises OSError.

        The files of `candidates`, which may yet turn out to be the best, are left in place.
        """
        newest = self.newest
        if self._files is None or newest is None or newest.number == self._written_number:
            return
        self._files.folder.mkdir(exist_ok=True)
        if self._write_history_first:  # or a kill could leave the new checkpoint, and no word of what was set aside
            self.write_history()
        candidate_files = {file_name(candidate.number) for candidate in candidates}
        self._remove_unneeded(newest.files | candidate_files)  # what a failed write left may be what fills the disk
        self._files.write_blocks(newest.blocks)
        self._files.write(newest)
        self._last_written_files = [*self._last_written_files[-1:], newest.files]
        self._written_number = newest.number
        self._series_limit_bytes = self._room_for_series()
        self._add_to_series(newest, SERIES_GAP_S)
        self._remove_unneeded(candidate_files)

    def write_history(self) -> None:
        """Put the best and the series on disk, where they are not there already. Raises OSError."""
        with self._history_lock:
            history = self.history
            unwritten = dict(self._unwritten)
        if self._files is None or (history == self._history_on_disk and not unwritten):
            return
        if max(unwritten, default=0) > self._written_number:  # on disk it would pass for the last, without its blocks
            if not self._write_history_first:
                return
            unwritten = {}
        self._files.folder.mkdir(exist_ok=True)
        best_numbers = {best.entry.number for best in history.bests.values()}
        for number, stored in unwritten.items():
            if not self._files.has(file_name(number)):
                self._files.write(stored, durable=number in best_numbers)
        history.write(self._files.folder)
        self._history_on_disk = history
        self._write_history_first = False
        with self._history_lock:
            self._unwritten = {number: it for number, it in self._unwritten.items() if number not in unwritten}

    def make_room(self) -> bool:
        """Remove one of the series, or else the checkpoint before the last. Says whether there was any."""
        if self.history.series or self._history_on_disk.series:
            with self._history_lock:
                self._set_history(self.history.thinned())
                self._series_limit_bytes = self.history.series_bytes
            # The file on disk names them until it is next written, and `open` passes over those that are gone.
            left = tuple(entry for entry in self._history_on_disk.series if entry in self.history.series)
            self._history_on_disk = replace(self._history_on_disk, series=left)
        elif len(self._last_written_files) > 1:
            del self._last_written_files[0]
        else:
            return False
        self._remove_unneeded(self.newest.files if self.newest else set())
        return True

    def open(self, choice: str | float = "last") -> None:
        """Make a checkpoint on disk the newest: "last", "best", or the one nearest to a world time in seconds.

        It changes nothing on disk. With no checkpoint at all, "last" leaves `weights` None. Raises BadInput.
        """
        assert self._files is not None
        catalogue = CheckpointCatalogue(self._files, self._notice)
        self._highest_number = max(catalogue.numbers, default=0)
        self.history = self._history_on_disk = catalogue.history
        self._last_when_opened = catalogue.last
        if catalogue.last:
            self._last_written_files = [catalogue.last.files]
            self._written_number = catalogue.last.number
        if chosen := catalogue.choose(choice):
            stored, self.description = chosen
            self.world_seconds = stored.world_seconds
            self.newest = stored.without_experience() if stored.number < self.history.experience_from else stored

    def go_on(self, metrics: Parsed, episodes: int, evaluations: int, keep_experience: bool) -> None:
        """Make the opened checkpoint the start of a resumed run, which has these counters and episodes so far."""
        assert self._files is not None
        start, last = self.newest, self._last_when_opened
        self._last_when_opened = None
        went_back = start is not None and (last is None or last.number != start.number)
        if keep_experience and not went_back:
            if last and last.entry not in self.history.entries:  # where a stretch ended is worth going back to
                self.history = self.history.with_older(last.entry, self._room_for_series())
            return
        history = replace(self.history, episodes_from=episodes, evaluations_from=evaluations)
        if last:
            history = history.setting_aside([last.entry])
        if keep_experience:
            blocks = [block.name for block in last.blocks] if last else self._files.block_names()
            self.history = history.setting_aside_blocks(blocks)
        else:
            self.history = history.with_new_code(first_number=self._highest_number + 1)
        self._write_history_first = True
        if start is None:
            return
        if not keep_experience:
            start = start.without_experience()
        self._highest_number += 1
        world_seconds = world_seconds_of(metrics)
        self.newest = replace(start, number=self._highest_number, metrics=metrics, world_seconds=world_seconds)
        self._notice(going_back_notice(start, self.description, last, keep_experience))

    def restore(self, most_rows: int = sys.maxsize) -> Saved | None:
        """The newest checkpoint, with up to `most_rows` of the newest rows of its replay buffer.

        A damaged block costs its rows and older ones, and nothing else.
        """
        newest = self.newest
        if newest is None:
            return None
        checkpoint = newest.checkpoint
        first_row, rows, lost = join_rows(checkpoint, newest.blocks, most_rows, self._rows_of)
        if lost:
            fault = "damaged" if self._files and self._files.has(lost.name) else "missing"
            self._notice(f"{lost.name} is {fault}. Replay goes on without the samples before {lost.stop}.")
            self.newest = replace(newest, blocks=tuple(block for block in newest.blocks if block.start >= lost.stop))
        return Saved(checkpoint.details, checkpoint.weights, checkpoint.state, first_row, rows)

    def _rows_of(self, block: ReplayBlock) -> Arrays | None:
        rows = block.rows  # read once, since the writing thread frees them
        if rows is None and self._files:
            return self._files.read_block(block)
        return rows

    def _set_history(self, history: History, added: StoredCheckpoint | None = None) -> None:
        """Call with `_history_lock` held. `added` is the checkpoint behind a new entry."""
        self.history = history
        if self._files is None:
            return
        if added:
            self._unwritten[added.number] = added
        numbers = {entry.number for entry in history.entries}
        self._unwritten = {number: stored for number, stored in self._unwritten.items() if number in numbers}

    def _room_for_series(self) -> int:
        """In bytes: at most an eighth of the disk, and never what the next two checkpoints need."""
        if self._files is None:
            return 0
        total, free = disk_bytes(self._files.folder.parent)
        return max(min(SERIES_BYTES, total // 8, self.history.series_bytes + free - 2 * self.size_bytes), 0)

    def _add_to_series(self, stored: StoredCheckpoint, least_gap_s: float) -> None:
        with self._history_lock:
            if self._series_limit_bytes and stored.world_seconds - self.history.newest_s >= least_gap_s:
                self._set_history(self.history.with_older(stored.entry, self._series_limit_bytes), stored)

    def _remove_unneeded(self, also_needed: set[str]) -> None:
        """The last two written stay, and so does all that the history names in memory or on disk."""
        assert self._files is not None
        history = self.history
        older = {file_name(entry.number) for entry in (*history.entries, *self._history_on_disk.entries)}
        self._files.remove_all_but(also_needed.union(older, history.set_aside_blocks, *self._last_written_files))
