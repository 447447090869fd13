"""The checkpoints of a run: the newest in memory, and on disk the last two, the best, and a series of older ones.

Replay rows are gathered into blocks that are written once, and that checkpoints refer to by name. So a checkpoint
costs the same however full replay is. An older checkpoint is kept by leaving its file in place.
"""

import secrets
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from midstride.runtime.arrays import Arrays, Weights, sha256
from midstride.runtime.durations import SECOND
from midstride.runtime.errors import BadInput, check_format
from midstride.runtime.messages import Checkpoint
from midstride.runtime.storage.archives import read_archive, write_archive
from midstride.runtime.storage.files import Damaged, disk_bytes
from midstride.runtime.storage.history import HISTORY, SERIES_BYTES, SERIES_GAP_S, Best, Entry, History
from midstride.runtime.storage.scores import Score

FORMAT = 1
_BLOCK_BYTES = 2**18  # rows are written again with each checkpoint until they fill a block
_SERIES_BYTES_PER_S = 25_000  # of world time, for checkpoints that would not be written otherwise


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
class Kept:
    """A checkpoint as the store holds it."""

    number: int
    checkpoint: Checkpoint
    """Its rows are all those after the last block."""
    blocks: tuple[_Block, ...]
    metrics: dict[str, Any]
    world_seconds: float

    @cached_property
    def entry(self) -> Entry:
        checkpoint = self.checkpoint
        return Entry(
            self.number, self.world_seconds, _size_bytes(checkpoint.weights, checkpoint.state, checkpoint.rows)
        )

    @property
    def files(self) -> set[str]:
        return {_file_name(self.number), *(block.name for block in self.blocks)}

    @cached_property
    def weights_sha256(self) -> str:
        return sha256(self.checkpoint.weights)

    def without_experience(self) -> "Kept":
        return replace(self, checkpoint=_without_rows(self.checkpoint), blocks=())


def _without_rows(checkpoint: Checkpoint) -> Checkpoint:
    """Even with no rows, the columns tell a restored replay where its numbers go on."""
    empty = {name: column[:0].copy() for name, column in checkpoint.rows.items()}
    return checkpoint._replace(first_row=checkpoint.first_row + _length(checkpoint.rows), rows=empty)


def _size_bytes(*groups: Arrays) -> int:
    return sum(array.nbytes for arrays in groups for array in arrays.values())


def _length(rows: Arrays) -> int:
    return len(next(iter(rows.values()), ()))


class Checkpoints:
    """One thread may `keep` while another `write`s and a third `restore`s."""

    def __init__(self, folder: Path | None, notice: Callable[[str], None]) -> None:
        self._folder, self._notice = folder, notice
        self._newest: Kept | None = None
        self._written: list[set[str]] = []
        """The files of the last two that are on disk."""
        self._written_number = 0
        self._last_number = 0
        self._files: set[str] | None = None
        """Ours in the folder. It is listed only once, since a full replay has thousands."""
        self.history = History()
        self.description = "the last checkpoint"
        """A phrase that tells the user which one `open` took up."""
        self.world_seconds = 0.0
        """When that one was made."""
        self._changing = threading.Lock()
        """Held while `history` and `_held` change, and never while the disk is used."""
        self._held: dict[int, Kept] = {}
        """Those of the history that may not be on disk yet."""
        self._stored = History()
        """As it is on disk."""
        self._last: Kept | None = None
        """The last on disk, when `open` has taken up another."""
        self._history_first = False
        self._series_bytes = self._room_for_series()

    @property
    def newest(self) -> Kept | None:
        return self._newest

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
    def metrics(self) -> dict[str, Any] | None:
        return self._newest.metrics if self._newest else None

    @property
    def size_bytes(self) -> int:
        """Of what the newest had to copy whole: its weights and state."""
        return _size_bytes(self._newest.checkpoint.weights, self._newest.checkpoint.state) if self._newest else 0

    @property
    def saved_rows(self) -> int:
        return self._newest.checkpoint.first_row + _length(self._newest.checkpoint.rows) if self._newest else 0

    def keep(self, checkpoint: Checkpoint, metrics: dict[str, Any], world_seconds: float = 0.0) -> Kept:
        blocks: tuple[_Block, ...] = ()
        if self._newest and (known := self.saved_rows - checkpoint.first_row) >= 0:  # it may answer old orders
            checkpoint = checkpoint._replace(
                first_row=self.saved_rows, rows={name: column[known:] for name, column in checkpoint.rows.items()}
            )
            blocks = tuple(block for block in self._newest.blocks if block.stop > checkpoint.oldest_row)
            if earlier := self._newest.checkpoint.rows:
                rows = {name: np.concatenate([column, checkpoint.rows[name]]) for name, column in earlier.items()}
                checkpoint = checkpoint._replace(first_row=self._newest.checkpoint.first_row, rows=rows)
        if _size_bytes(checkpoint.rows) >= _BLOCK_BYTES:
            start, stop = checkpoint.first_row, checkpoint.first_row + _length(checkpoint.rows)
            # After a fall back to an older checkpoint, the same numbers come again with other rows.
            blocks += (_Block(start, stop, f"replay-{start:012}-{secrets.token_hex(3)}.npz", checkpoint.rows),)
            checkpoint = _without_rows(checkpoint)
        self._last_number += 1
        self._newest = kept = Kept(self._last_number, checkpoint, blocks, metrics, world_seconds)
        # A simulation makes far more checkpoints than it writes. These few are written for the series alone.
        self._add_to_series(kept, max(SERIES_GAP_S, world_seconds / 4, kept.entry.size_bytes / _SERIES_BYTES_PER_S))
        return kept

    def credit(self, kept: Kept, score: Score) -> None:
        """Keep it as the best, if it is."""
        if self.history.beaten_by(score, kept.world_seconds):
            best = Best(kept.entry, score, kept.weights_sha256)
            with self._changing:
                self._change(self.history.with_best(best), kept)

    def write(self, candidates: Iterable[Kept] = ()) -> None:
        """Put the newest on disk, unless it is there. Raises OSError.

        The files of `candidates`, which may yet turn out to be the best, are left in place.
        """
        kept = self._newest
        if self._folder is None or kept is None or kept.number == self._written_number:
            return
        self._folder.mkdir(exist_ok=True)
        if self._history_first:  # or a kill could leave the new checkpoint, and no word of what was set aside
            self.write_history()
        files, waiting = kept.files, {_file_name(candidate.number) for candidate in candidates}
        self._remove_all_but(files | waiting)  # what a failed write left may be what fills the disk
        for block in kept.blocks:
            if block.rows is not None:
                self._listed().add(block.name)
                write_archive(self._folder / block.name, {"format": FORMAT}, {"rows": block.rows})
                block.rows = None
        self._write_file(kept)
        self._written = [*self._written[-1:], files]
        self._written_number = kept.number
        self._series_bytes = self._room_for_series()
        self._add_to_series(kept, SERIES_GAP_S)
        self._remove_all_but(waiting)

    def write_history(self) -> None:
        """Put the best and the series on disk, where they are not there already. Raises OSError."""
        with self._changing:
            history, held = self.history, dict(self._held)
        if self._folder is None or (history == self._stored and not held):
            return
        if max(held, default=0) > self._written_number:  # on disk it would pass for the last, without its blocks
            if not self._history_first:
                return
            held = {}
        self._folder.mkdir(exist_ok=True)
        bests = {best.entry.number for best in history.bests.values()}
        for number, kept in held.items():
            if not (self._folder / _file_name(number)).exists():
                self._write_file(kept, durable=number in bests)
        history.write(self._folder)
        self._stored, self._history_first = history, False
        with self._changing:
            self._held = {number: kept for number, kept in self._held.items() if number not in held}

    def make_room(self) -> bool:
        """Remove one of the series, or else the checkpoint before the last. Says whether there was any."""
        if self.history.series or self._stored.series:
            with self._changing:
                self._change(self.history.thinned())
                self._series_bytes = sum(entry.size_bytes for entry in self.history.series)
            # The file on disk names them until it is next written, and `open` passes over those that are gone.
            left = tuple(entry for entry in self._stored.series if entry in self.history.series)
            self._stored = replace(self._stored, series=left)
        elif len(self._written) > 1:
            del self._written[0]
        else:
            return False
        self._remove_all_but(self._newest.files if self._newest else set())
        return True

    def open(self, choice: str | float = "last") -> None:
        """Take up a checkpoint on disk: "last", "best", or the one nearest to a world time in seconds.

        It changes nothing on disk. With no checkpoint at all, "last" leaves `weights` None.
        """
        assert self._folder is not None
        paths = sorted(self._folder.glob("checkpoint-" + "[0-9]" * 9 + ".npz"), reverse=True)
        self._last_number = int(paths[0].stem[-9:]) if paths else 0
        self.history = self._stored = self._read_history(paths)
        last = self._read_last(paths)
        if last:
            self._written = [last.files]
            self._written_number = last.number
        if choice != "last":
            entry, self.description = self._choose(choice, last)
        elif last:
            entry, self.description = last.entry, f"the last checkpoint, from {_seconds(last.world_seconds)} s"
        elif paths:
            if len(paths) > 2:
                raise BadInput(f"The last two checkpoints in {self._folder} are damaged. {self._offer(None)}")
            raise BadInput(f"Every checkpoint in {self._folder} is damaged. Restore one from a backup, or start anew.")
        else:
            return
        kept = last if last and last.number == entry.number else self._read_older(entry, last)
        self._last = last
        self.world_seconds = kept.world_seconds
        self._newest = kept.without_experience() if kept.number < self.history.experience_from else kept

    @property
    def last_tally(self) -> dict[str, Any] | None:
        """The run's counters at its last checkpoint, whichever was opened."""
        return self._last.metrics if self._last else self.metrics

    def go_on(self, metrics: dict[str, Any], episodes: int, evaluations: int, keep_experience: bool) -> None:
        """Make the opened checkpoint the start of a resumed run, which has these counters and rows so far."""
        assert self._folder is not None
        kept, last, history = self._newest, self._last, self.history
        self._last = None
        went_back = kept is not None and (last is None or last.number != kept.number)
        if keep_experience and not went_back:
            if last and last.entry not in history.entries:  # where a stretch ended is worth going back to
                self.history = history.with_older(last.entry, self._room_for_series())
            return
        history = replace(history, episodes_from=episodes, evaluations_from=evaluations)
        left = [last.entry] if last else []
        if keep_experience:
            blocks = [it.name for it in last.blocks] if last else [it.name for it in self._folder.glob("replay-*.npz")]
            history = replace(history, set_aside_blocks=tuple(sorted({*history.set_aside_blocks, *blocks})))
        else:
            left += [best.entry for best in history.bests.values()]
            history = replace(history, bests={}, experience_from=self._last_number + 1)
        self.history = replace(history, set_aside=tuple(dict.fromkeys([*history.set_aside, *left])))
        self._history_first = True
        if kept is None:
            return
        kept = kept if keep_experience else kept.without_experience()
        self._last_number += 1
        self._newest = replace(kept, number=self._last_number, metrics=metrics, world_seconds=_world_seconds(metrics))
        self._notice(self._tell_start(kept, last, keep_experience))

    def _tell_start(self, kept: Kept, last: Kept | None, keep_experience: bool) -> str:
        text = f"Going on from {self.description}"
        if kept.checkpoint.rows:
            rows = _length(kept.checkpoint.rows) + sum(block.stop - block.start for block in kept.blocks)
            text += f", with {rows:,} samples of replay from before it" if rows else ", with an empty replay"
        if last is None:
            return f"{text}."
        what = "weights and experience" if keep_experience and last.checkpoint.rows else "weights"
        return f"{text}. The {what} that the run had reached are kept, as --checkpoint {_seconds(last.world_seconds)}s."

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
                fault = "damaged" if Path(self._folder or "", block.name).exists() else "missing"
                self._notice(f"{block.name} is {fault}. Replay goes on without the samples before {block.stop}.")
                self._newest = replace(kept, blocks=kept.blocks[index + 1 :])
                rows, oldest = {name: column[block.stop - oldest :] for name, column in rows.items()}, block.stop
                break
        return Saved(checkpoint.details, checkpoint.weights, checkpoint.state, oldest, rows)

    def _change(self, history: History, added: Kept | None = None) -> None:
        """Call with `_changing` held."""
        self.history = history
        if self._folder is not None:
            numbers = {entry.number for entry in history.entries}
            held = self._held | ({added.number: added} if added else {})
            self._held = {number: kept for number, kept in held.items() if number in numbers}

    def _room_for_series(self) -> int:
        """At most an eighth of the disk, and never what the next two checkpoints need."""
        if self._folder is None:
            return 0
        total, free = disk_bytes(self._folder.parent)
        taken = sum(entry.size_bytes for entry in self.history.series)
        return max(min(SERIES_BYTES, total // 8, taken + free - 2 * self.size_bytes), 0)

    def _add_to_series(self, kept: Kept, least_gap_s: float) -> None:
        with self._changing:
            if self._series_bytes and kept.world_seconds - self.history.newest_s >= least_gap_s:
                self._change(self.history.with_older(kept.entry, self._series_bytes), kept)

    def _write_file(self, kept: Kept, durable: bool = True) -> None:
        assert self._folder is not None
        checkpoint = kept.checkpoint
        groups = {"weights": checkpoint.weights, "state": checkpoint.state, "rows": checkpoint.rows}
        details = {
            "format": FORMAT,
            "arrays": {group: list(arrays) for group, arrays in groups.items()},
            "learner": checkpoint.details,
            "tally": kept.metrics,
            "world_seconds": kept.world_seconds,
            "first_row": checkpoint.first_row,
            "blocks": [(block.start, block.stop, block.name) for block in kept.blocks],
        }
        self._listed().add(_file_name(kept.number))
        write_archive(self._folder / _file_name(kept.number), details, groups, durable)

    def _listed(self) -> set[str]:
        assert self._folder is not None
        if self._files is None:
            patterns = ("checkpoint-*.npz", "replay-*.npz", ".*.partial")
            self._files = {path.name for pattern in patterns for path in self._folder.glob(pattern)}
        return self._files

    def _remove_all_but(self, names: set[str]) -> None:
        """The last two written, and all that the history names in memory or on disk, stay as well."""
        assert self._folder is not None
        history, files = self.history, self._listed()
        older = {_file_name(entry.number) for entry in (*history.entries, *self._stored.entries)}
        for name in sorted(files.difference(names, older, history.set_aside_blocks, *self._written)):
            (self._folder / name).unlink(missing_ok=True)  # a checkpoint goes before its blocks
            files.remove(name)

    def _read_last(self, paths: list[Path]) -> Kept | None:
        for path in paths[:2]:
            try:
                return _read(path)
            except Damaged as damage:
                self._notice(f"{damage}. Falling back to the checkpoint before it.")
        return None

    def _read_history(self, paths: list[Path]) -> History:
        """Without the entries whose files are gone. If it is lost, the older files are still kept."""
        assert self._folder is not None
        try:
            history = History.read(self._folder)
        except (FileNotFoundError, Damaged) as error:
            if isinstance(error, FileNotFoundError) and len(paths) <= 3:  # a kill may leave one more than two
                return History()
            entries = []
            for path in reversed(paths[2:]):
                with suppress(Damaged):
                    entries.append(_read(path).entry)
            if entries:
                self._notice(f"{HISTORY} is missing or damaged, so it is not known which checkpoint was the best.")
            return History(set_aside=tuple(entries))
        numbers = {int(path.stem[-9:]) for path in paths}
        if paths and (best := history.best) and best.entry.number not in numbers:
            self._notice(f"{_file_name(best.entry.number)}, the best checkpoint, is missing.")
        return replace(
            history,
            bests={measure: best for measure, best in history.bests.items() if best.entry.number in numbers},
            series=tuple(entry for entry in history.series if entry.number in numbers),
            set_aside=tuple(entry for entry in history.set_aside if entry.number in numbers),
        )

    def _choose(self, choice: str | float, last: Kept | None) -> tuple[Entry, str]:
        assert self._folder is not None
        run, entries = self._folder.parent, self._choices(last)
        if not entries:
            raise BadInput(f"{run} has no checkpoint to choose from.")
        if choice == "best":
            if best := self.history.best:
                return best.entry, f"the best checkpoint, from {_seconds(best.entry.world_seconds)} s ({best.score})"
            since = " since its code changed" if self.history.experience_from else ""
            raise BadInput(
                f"{run} has no best checkpoint: it has run too briefly{since} to score one, or was made by "
                f"midstride 0.2.0 or older. {self._offer(last)}"
            )
        if isinstance(choice, str):
            raise BadInput(f'A checkpoint is "best", "last" or a world time in seconds, not {choice!r}.')
        if not 0 <= choice <= 1.1 * max(entry.world_seconds for entry in entries) + SERIES_GAP_S:
            raise BadInput(f"{run} has no checkpoint near {choice:g} s. {self._offer(last)}")
        entry = min(entries, key=lambda entry: abs(entry.world_seconds - choice))
        return entry, f"the checkpoint from {_seconds(entry.world_seconds)} s"

    def _choices(self, last: Kept | None) -> list[Entry]:
        """Of several from the same time, the first is chosen."""
        return [*self.history.set_aside, *([last.entry] if last else []), *self.history.entries]

    def _offer(self, last: Kept | None) -> str:
        times_s = sorted(entry.world_seconds for entry in self._choices(last))
        times = dict.fromkeys(f"{_seconds(seconds)}s" for seconds in times_s)
        return f"Give --checkpoint one of the world times that are kept: {', '.join(times)}."

    def _read_older(self, entry: Entry, last: Kept | None) -> Kept:
        """With those of its replay blocks that the run has not overwritten since."""
        assert self._folder is not None
        try:
            kept = _read(self._folder / _file_name(entry.number))
        except Damaged as damage:
            raise BadInput(f"{damage}. {self._offer(last)}") from None
        gone = [place for place, block in enumerate(kept.blocks) if not (self._folder / block.name).exists()]
        return replace(kept, blocks=kept.blocks[gone[-1] + 1 :]) if gone else kept


def _seconds(seconds: float) -> str:
    return f"{seconds:.1f}".removesuffix(".0")


def _world_seconds(metrics: dict[str, Any]) -> float:
    return float(metrics.get("counts", {}).get("world_ns", 0) / SECOND)


def _file_name(number: int) -> str:
    return f"checkpoint-{number:09}.npz"


def _read(path: Path) -> Kept:
    details, groups = read_archive(path)
    check_format(path, details.get("format"), FORMAT)
    # A zip's index has no checksum of its own: damage there hides members silently.
    if any(list(groups.setdefault(group, {})) != names for group, names in details["arrays"].items()):
        raise Damaged(f"{path.name} is damaged (arrays are missing)")
    checkpoint = Checkpoint(
        0, details["learner"], groups["weights"], groups["state"], 0, details["first_row"], groups["rows"]
    )
    blocks = tuple(_Block(start, stop, name, None) for start, stop, name in details["blocks"])
    world_seconds = details.get("world_seconds", _world_seconds(details["tally"]))
    return Kept(int(path.stem[-9:]), checkpoint, blocks, details["tally"], world_seconds)
