"""The one writer of a run's folder. Others hand it things in memory; only `flush` touches the disk."""

import errno
import json
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from statistics import median
from typing import Any

from midstride.runtime.errors import BadInput, check_format
from midstride.runtime.messages import Checkpoint
from midstride.runtime.storage.checkpoints import Checkpoints, Kept
from midstride.runtime.storage.files import disk_bytes, disk_is_full, locked, replace
from midstride.runtime.storage.metrics import EpisodeRow, Episodes, Interval, Metrics
from midstride.runtime.storage.scores import MEASURES, Scorer

FORMAT = 1
EXPERIMENT, SUMMARY, EPISODES, EVALUATIONS = "experiment.toml", "summary.json", "episodes.csv", "evaluations.csv"
EVENTS, CHECKPOINTS, ARM_REQUEST = "events.jsonl", "checkpoints", "arm"
DEVICE, OVERVIEW, RECORDING, REPORT = "device.json", "overview.json", "recording", "report.html"
CODE, CODE_INDEX = "code", "code.json"
STALL_S = 2.0
_SPARE_BYTES = 2 * 10**6  # for new replay blocks, the logs, the summary and the report
_NOTABLE_LOSS_S = 60.0
_SCORED_ROWS = 100
_HEADER = "episode,world_seconds,steps,decisions,return\n"


class _Log:
    """A text file that grows by whole lines, which wait in memory while the disk refuses them."""

    def __init__(self, path: Path | None, header: str = "") -> None:
        self.waiting: deque[str] = deque(maxlen=None if path else 0)
        self._path, self._header = path, header
        self._length = path.read_bytes().rfind(b"\n") + 1 if path and path.exists() else 0

    def flush(self, even_if_empty: bool = False) -> None:
        lines = [self.waiting[index] for index in range(min(len(self.waiting), 20_000))]
        if self._path is None or not (lines or (even_if_empty and not self._length)):
            return
        with self._path.open("ab") as file:
            self._length = min(self._length, file.tell())  # the user may have removed it
            text = (("" if self._length else self._header) + "".join(lines)).encode()
            file.truncate(self._length)  # a kill or a full disk may have left half a line
            file.write(text)
        self._length += len(text)
        for _ in lines:
            self.waiting.popleft()
        self.flush()


class Store:
    """With no folder, it keeps checkpoints in memory and writes nothing."""

    def __init__(
        self, folder: Path | None, resume: bool = False, checkpoint: str | float = "last", keep_experience: bool = True
    ) -> None:
        """A resumed run goes on from `checkpoint`, with an empty replay unless `keep_experience`.

        Nothing in its folder changes before the first `flush`.
        """
        if folder and resume and not is_run_folder(folder):
            raise BadInput(f"{folder} is not a run's folder, so there is nothing to resume. Use `midstride run`.")
        self.folder = folder
        self.injected: list[str] = []
        """The disk faults in force."""
        self.trouble = ""
        """Why the last flush failed."""
        self.episodes, self.evaluations = Episodes(), Episodes()
        self._episode_steps = 0
        self.metrics = Metrics()
        self.expendable: list[Callable[[], bool]] = []
        """Each removes a file that matters less than a checkpoint, and says whether it had one."""
        self._told: set[str] = set()
        self._writing = threading.Lock()
        self._waiting_since_s: float | None = None
        self._lock = lock_folder(folder) if folder else ExitStack()
        try:
            if folder and not resume:
                _refuse_to_replace(folder)
            self._episodes = _Log(folder and folder / EPISODES, _HEADER)
            self._evaluations = _Log(folder and folder / EVALUATIONS, _HEADER)
            self._events = _Log(folder and folder / EVENTS)
            self.checkpoints = Checkpoints(folder and folder / CHECKPOINTS, self.notice)
            self._scorer: Scorer[Kept] = Scorer(self.checkpoints.credit)
            if folder and resume:
                self._take_up(folder, checkpoint, keep_experience)
        except BaseException:
            self.close()
            raise

    def add_episode(self, row: EpisodeRow, evaluation: bool) -> None:
        self._episode_steps += 0 if evaluation else row.steps
        (self.evaluations if evaluation else self.episodes).append(row)
        (self._evaluations if evaluation else self._episodes).waiting.append(",".join(map(repr, row)) + "\n")
        self._scorer.add_episode(row, evaluation)

    def keep_checkpoint(self, checkpoint: Checkpoint) -> None:
        ends_s = [row.world_seconds for row in (*self.episodes[-1:], *self.evaluations[-1:])]  # ahead of the tally
        kept = self.checkpoints.keep(checkpoint, self.metrics.save(), max([self.metrics.world_seconds, *ends_s]))
        self._scorer.add_checkpoint(kept, self.metrics.take_interval())

    def best(self) -> dict[str, Any] | None:
        """`world_seconds`, `score`, `measure` and `weights_sha256` of the best checkpoint, if there is one."""
        if (best := self.checkpoints.history.best) is None:
            return None
        return {
            "world_seconds": round(best.entry.world_seconds, 6),
            "score": best.score.value,
            "measure": best.score.measure,
            "weights_sha256": best.weights_sha256,
        }

    def below_best(self) -> str | None:
        """A sentence for the user, if the run now does clearly worse than at its best."""
        history = self.checkpoints.history
        bests, first = history.bests, self.episodes[history.episodes_from : history.episodes_from + 3]
        opening = median(row.reward for row in first) if first else None
        falls = [
            (bests[measure], present)
            for measure in MEASURES
            if measure in bests
            for present in self._scorer.present(measure)
            if present.clearly_below(bests[measure].score, opening)
        ]
        if not falls:
            return None
        best, present = falls[0]
        advice = " To use the best weights, give eval, export or resume --checkpoint best." if self.folder else ""
        return (
            f"The run is well below its best: its {present.measure} was {best.score.figure} at "
            f"{best.entry.world_seconds:.0f} s, and is now {present.figure}.{advice}"
        )

    def room_bytes(self) -> int:
        """How much of the disk other files may still take. Negative if they should give some back."""
        assert self.folder is not None
        return disk_bytes(self.folder)[1] - 3 * self.checkpoints.size_bytes - _SPARE_BYTES

    def count_episodes(self) -> None:
        """Bring the counters up to the episodes, which a world reports sooner, before another world takes over."""
        ends_ns = [round(row.world_seconds * 1e9) for row in (*self.episodes[-1:], *self.evaluations[-1:])]
        with self.metrics.lock:
            counts = self.metrics.counts
            counts["episodes"] = len(self.episodes)
            counts["steps"] = max(counts["steps"], self._episode_steps)
            counts["world_ns"] = max([counts["world_ns"], *ends_ns])

    def notice(self, text: str, trace: str = "") -> None:
        with self.metrics.lock:
            self.metrics.notices.append(text)
            self.metrics.counts["notices"] += 1
        event = {"world_seconds": round(self.metrics.world_seconds, 3), "text": text} | (
            {"trace": trace} if trace else {}
        )
        self._events.waiting.append(json.dumps(event) + "\n")

    def notice_once(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            self.notice(text)

    def flush(self, summary: Callable[[], dict[str, Any]]) -> bool:
        """Write all that waits. What the disk refuses is counted, and tried again next time."""
        if self.folder is None:
            return True
        self._waiting_since_s = self._waiting_since_s or time.monotonic()
        if "disk-stall" in self.injected:
            return False
        try:
            if "disk-full" in self.injected:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            with self._writing:
                text = json.dumps(summary(), indent=2)  # first, so that it claims nothing that is not yet on disk
                self._with_room(self._write_results)
                self._with_room(self.checkpoints.write_history)
                self._with_room(lambda: self._write_summary(text))
        except OSError as error:
            self._fail(error.strerror or str(error))
            return False
        finally:
            self._waiting_since_s = None
        if self.trouble:
            self.notice("Saving has resumed.")
        self.trouble = ""
        return True

    def watch_disk(self) -> None:
        """A flush that hangs cannot say so itself. Another thread calls this, and never waits."""
        since_s = self._waiting_since_s
        if since_s and time.monotonic() - since_s > STALL_S and not self.trouble:
            self._fail("the disk does not answer")

    def close(self) -> None:
        self._lock.close()

    def _write_results(self) -> None:
        self._episodes.flush(even_if_empty=True)
        self._evaluations.flush()
        self._events.flush()
        self.checkpoints.write(self._scorer.candidates)

    def _write_summary(self, text: str) -> None:
        assert self.folder is not None
        self._events.flush()  # what had to make room
        replace(self.folder / SUMMARY, text.encode(), durable=False)

    def _with_room(self, write: Callable[[], None]) -> None:
        """On a full disk, remove this run's less important files one by one until the write succeeds."""
        while True:
            try:
                return write()
            except OSError as error:
                if not disk_is_full(error) or not self._make_room():
                    raise

    def _make_room(self) -> bool:
        if any(remove() for remove in self.expendable):
            return True
        if removed := self.checkpoints.make_room():
            self.notice_once("The disk is full, so fewer older checkpoints are kept. The last and the best stay.")
        return removed

    def _fail(self, trouble: str) -> None:
        self.metrics.count("saves_failed")
        if not self.trouble:
            self.notice(f"Cannot write to {self.folder}: {trouble}. Results wait in memory until it can.")
        self.trouble = trouble

    def _take_up(self, folder: Path, choice: str | float, keep_experience: bool) -> None:
        checkpoints, summary = self.checkpoints, read_summary(folder)
        checkpoints.open(choice)
        if checkpoints.newest is None and summary.get("weights_sha256"):
            raise BadInput(
                f"{folder / CHECKPOINTS} is missing or empty, though the run had saved its weights there. "
                "Put it back, or start anew with `midstride run`."
            )
        self._take_up_counts(folder, summary)
        if checkpoints.newest is None:
            if self.metrics.counts["steps"]:
                self.notice("The run has no checkpoint, so it goes on from fresh weights.")
        elif choice == "last" and self.metrics.world_seconds - checkpoints.newest.world_seconds > _NOTABLE_LOSS_S:
            self.notice(
                f"The run had reached {self.metrics.world_seconds:.0f} s, but goes on from {checkpoints.description}."
            )
        checkpoints.go_on(self.metrics.save(), len(self.episodes), len(self.evaluations), keep_experience)
        history = checkpoints.history
        for rows, first in ((self.evaluations, history.evaluations_from), (self.episodes, history.episodes_from)):
            for row in rows[max(first, len(rows) - _SCORED_ROWS) :]:
                self._scorer.add_episode(row, evaluation=rows is self.evaluations)
        if checkpoints.newest:
            self._scorer.add_checkpoint(checkpoints.newest, Interval())

    def _take_up_counts(self, folder: Path, summary: dict[str, Any]) -> None:
        """The episodes and the summary may be newer than the checkpoint. Counters never go back behind them."""
        notices = self.metrics.notices
        self.metrics = Metrics(self.checkpoints.last_tally)
        self.metrics.notices = notices
        self.episodes, self.evaluations = (Episodes(read_episodes(folder / name)) for name in (EPISODES, EVALUATIONS))
        self._episode_steps = sum(row.steps for row in self.episodes)
        counts = self.metrics.counts
        later = summary.get("counts", {})
        if later.get("steps", 0) >= counts["steps"]:
            dict.update(counts, later)
        counts["notices"] = len(notices)
        self.count_episodes()


def lock_folder(folder: Path) -> ExitStack:
    """Make a folder for results, and lock it until what is returned is closed."""
    lock = ExitStack()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.enter_context(locked(folder))
    except BlockingIOError:
        raise BadInput(f"Another process is running in {folder}. Stop it first, or use another folder.") from None
    except OSError as error:
        raise BadInput(f"Cannot use {folder} for results: {error.strerror}. Give another with --out.") from None
    return lock


def is_run_folder(path: Path) -> bool:
    """Whether a run has started in it, even one that was killed at once. A user's project has an experiment too."""
    if not (path / EXPERIMENT).is_file():
        return False
    marks = {SUMMARY: b'"weights_sha256"', DEVICE: b'"action_space"', EPISODES: _HEADER.strip().encode()}
    for name, mark in marks.items():  # the names alone could be those of a user's own files
        with suppress(OSError), (path / name).open("rb") as file:
            if mark in file.read(2**22):
                return True
    return any((path / CHECKPOINTS).glob("checkpoint-" + "[0-9]" * 9 + ".npz"))


def _refuse_to_replace(folder: Path) -> None:
    ours = (SUMMARY, EPISODES, CHECKPOINTS, EVENTS, EXPERIMENT, DEVICE, OVERVIEW, RECORDING, REPORT, CODE, CODE_INDEX)
    taken = [name for name in ours if (folder / name).exists()]
    if len(taken) == 1 and taken[0] not in ours[:4]:
        raise BadInput(f"{folder} holds {taken[0]}, which the run would replace. Give another --out.")
    if taken:
        raise BadInput(f"{folder} holds another run. Continue it with `midstride resume`, or give another --out.")


def read_summary(folder: Path) -> dict[str, Any]:
    """Empty if there is none yet, or a power cut left it unreadable."""
    try:
        summary: dict[str, Any] = json.loads((folder / SUMMARY).read_bytes())
    except (FileNotFoundError, ValueError):
        return {}
    check_format(folder, summary.get("format"), FORMAT)
    return summary


def read_episodes(path: Path) -> list[EpisodeRow]:
    rows = []
    lines = path.read_text(encoding="utf-8-sig").split("\n") if path.exists() else []
    for number, line in enumerate(lines[1:-1], start=2):  # whatever follows the last line end is half a row
        try:
            episode, world_seconds, steps, decisions, reward = line.split(",")
            rows.append(EpisodeRow(int(episode), float(world_seconds), int(steps), int(decisions), float(reward)))
        except ValueError:
            raise BadInput(f"Line {number} of {path} is not a row of {_HEADER.strip()}. Mend or delete it.") from None
    return rows
