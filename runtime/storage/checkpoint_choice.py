"""Finds the checkpoint on disk that the user asks for: the last, the best, or the one nearest to a world time."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from midstride.runtime.errors import BadInput
from midstride.runtime.storage.checkpoint_files import CheckpointFiles, StoredCheckpoint, file_name
from midstride.runtime.storage.files import Damaged
from midstride.runtime.storage.history import HISTORY, SERIES_GAP_S, History, HistoryEntry
from midstride.runtime.storage.replay_blocks import row_count


class CheckpointCatalogue:
    """What a folder holds. It changes nothing on disk, and tells the user of any damage through `notice`."""

    def __init__(self, files: CheckpointFiles, notice: Callable[[str], None]) -> None:
        self._files = files
        self._notice = notice
        self.numbers = files.numbers()
        """Newest first."""
        self.history = self._read_history()
        self.last = self._read_last()
        """None if there is no checkpoint, or the last two are damaged."""

    def choose(self, choice: str | float) -> tuple[StoredCheckpoint, str] | None:
        """The checkpoint for "last", "best" or a world time in seconds, and a phrase that names it. Raises BadInput.

        None if the choice is "last" and the folder has no checkpoint at all.
        """
        if choice == "last":
            return self._choose_last()
        if not self._entries():
            raise BadInput(f"{self._files.folder.parent} has no checkpoint to choose from.")
        if choice == "best":
            return self._choose_best()
        if isinstance(choice, str):
            raise BadInput(f'A checkpoint is "best", "last" or a world time in seconds, not {choice!r}.')
        return self._choose_nearest(choice)

    def _choose_last(self) -> tuple[StoredCheckpoint, str] | None:
        folder = self._files.folder
        if self.last:
            return self.last, f"the last checkpoint, from {_seconds(self.last.world_seconds)} s"
        if len(self.numbers) > 2:
            raise BadInput(f"The last two checkpoints in {folder} are damaged. {self._alternatives()}")
        if self.numbers:
            raise BadInput(f"Every checkpoint in {folder} is damaged. Restore one from a backup, or start anew.")
        return None

    def _choose_best(self) -> tuple[StoredCheckpoint, str]:
        best = self.history.best
        if best is None:
            since = " since its code changed" if self.history.experience_from else ""
            raise BadInput(
                f"{self._files.folder.parent} has no best checkpoint: it has run too briefly{since} to score one, "
                f"or was made by midstride 0.2.0 or older. {self._alternatives()}"
            )
        description = f"the best checkpoint, from {_seconds(best.entry.world_seconds)} s ({best.score})"
        return self._read(best.entry), description

    def _choose_nearest(self, world_seconds: float) -> tuple[StoredCheckpoint, str]:
        entries = self._entries()
        if not 0 <= world_seconds <= 1.1 * max(entry.world_seconds for entry in entries) + SERIES_GAP_S:
            run = self._files.folder.parent
            raise BadInput(f"{run} has no checkpoint near {world_seconds:g} s. {self._alternatives()}")
        nearest = min(entries, key=lambda entry: abs(entry.world_seconds - world_seconds))
        return self._read(nearest), f"the checkpoint from {_seconds(nearest.world_seconds)} s"

    def _entries(self) -> list[HistoryEntry]:
        """All that can be chosen. Of several from the same time, the first in this list is."""
        last = [self.last.entry] if self.last else []
        return [*self.history.set_aside, *last, *self.history.entries]

    def _alternatives(self) -> str:
        times_s = sorted(entry.world_seconds for entry in self._entries())
        times = dict.fromkeys(f"{_seconds(seconds)}s" for seconds in times_s)
        return f"Give --checkpoint one of the world times that are kept: {', '.join(times)}."

    def _read(self, entry: HistoryEntry) -> StoredCheckpoint:
        """An older checkpoint comes with those of its replay blocks that the run has not removed since."""
        if self.last and self.last.number == entry.number:
            return self.last
        try:
            stored = self._files.read(entry.number)
        except Damaged as damage:
            raise BadInput(f"{damage}. {self._alternatives()}") from None
        missing = [index for index, block in enumerate(stored.blocks) if not self._files.has(block.name)]
        return replace(stored, blocks=stored.blocks[missing[-1] + 1 :]) if missing else stored

    def _read_last(self) -> StoredCheckpoint | None:
        for number in self.numbers[:2]:
            try:
                return self._files.read(number)
            except Damaged as damage:
                self._notice(f"{damage}. Falling back to the checkpoint before it.")
        return None

    def _read_history(self) -> History:
        """The history without the entries whose files are gone."""
        try:
            history = History.read(self._files.folder)
        except FileNotFoundError:
            # With no history a run keeps two checkpoints, and a kill may leave one more.
            return History() if len(self.numbers) <= 3 else self._rebuild_history()
        except Damaged:
            return self._rebuild_history()
        best = history.best
        if self.numbers and best and best.entry.number not in self.numbers:
            self._notice(f"{file_name(best.entry.number)}, the best checkpoint, is missing.")
        return history.restricted_to(set(self.numbers))

    def _rebuild_history(self) -> History:
        """Set aside every older checkpoint, since any of them may have been the best."""
        entries = []
        for number in reversed(self.numbers[2:]):
            with suppress(Damaged):
                entries.append(self._files.read(number).entry)
        if entries:
            self._notice(f"{HISTORY} is missing or damaged, so it is not known which checkpoint was the best.")
        return History(set_aside=tuple(entries))


def going_back_notice(
    start: StoredCheckpoint, description: str, last: StoredCheckpoint | None, keep_experience: bool
) -> str:
    """Tells the user that a resumed run goes on from `start`, and how to get back to what it had reached."""
    text = f"Going on from {description}"
    if start.checkpoint.rows:
        rows = row_count(start.checkpoint.rows) + sum(block.stop - block.start for block in start.blocks)
        text += f", with {rows:,} samples of replay from before it" if rows else ", with an empty replay"
    if last is None:
        return f"{text}."
    what = "weights and experience" if keep_experience and last.checkpoint.rows else "weights"
    return f"{text}. The {what} that the run had reached are kept, as --checkpoint {_seconds(last.world_seconds)}s."


def _seconds(seconds: float) -> str:
    return f"{seconds:.1f}".removesuffix(".0")
