"""Writes a run's folder. Results are handed to it in memory, and only `flush` touches the disk."""

import errno
import json
import os
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from midstride.runtime.durations import SECOND
from midstride.runtime.errors import BadInput
from midstride.runtime.json_types import Parsed
from midstride.runtime.messages import Checkpoint
from midstride.runtime.storage.checkpoint_files import StoredCheckpoint
from midstride.runtime.storage.checkpoints import Checkpoints
from midstride.runtime.storage.files import LineLog, disk_bytes, disk_is_full, replace
from midstride.runtime.storage.metrics import EpisodeRow, Episodes, Interval, Metrics
from midstride.runtime.storage.run_folder import (
    CHECKPOINTS,
    EPISODES,
    EPISODES_HEADER,
    EVALUATIONS,
    EVENTS,
    SUMMARY,
    is_run_folder,
    lock_folder,
    read_episodes,
    read_summary,
    refuse_to_overwrite,
)
from midstride.runtime.storage.scores import MEASURES, Scorer
from midstride.runtime.storage.summary import BestCheckpoint

STALL_S = 2.0
_SPARE_BYTES = 2 * 10**6  # for new replay blocks, the logs, the summary and the report
_NOTABLE_LOSS_S = 60.0
_SCORED_ROWS = 100


class Store:
    """A run's results. With no folder, it keeps them in memory and writes nothing."""

    def __init__(
        self, folder: Path | None, resume: bool = False, checkpoint: str | float = "last", keep_experience: bool = True
    ) -> None:
        """A resumed run goes on from `checkpoint`, with an empty replay buffer unless `keep_experience`.

        Nothing in its folder changes before the first `flush`.
        """
        if folder and resume and not is_run_folder(folder):
            raise BadInput(f"{folder} is not a run's folder, so there is nothing to resume. Use `midstride run`.")
        self.folder = folder
        self.injected: list[str] = []
        """The disk faults in force."""
        self.trouble = ""
        """Why the last flush failed."""
        self.episodes = Episodes()
        self.evaluations = Episodes()
        self._episode_steps = 0
        self.metrics = Metrics()
        self.expendable: list[Callable[[], bool]] = []
        """Each removes a file that matters less than a checkpoint, and says whether it had one."""
        self._noticed: set[str] = set()
        self._writing = threading.Lock()
        self._waiting_since_s: float | None = None
        self._lock = lock_folder(folder) if folder else ExitStack()
        try:
            if folder and not resume:
                refuse_to_overwrite(folder)
            self._episode_log = LineLog(self._path(EPISODES), EPISODES_HEADER)
            self._evaluation_log = LineLog(self._path(EVALUATIONS), EPISODES_HEADER)
            self._event_log = LineLog(self._path(EVENTS))
            self.checkpoints = Checkpoints(self._path(CHECKPOINTS), self.notice)
            self._scorer: Scorer[StoredCheckpoint] = Scorer(self.checkpoints.credit)
            if folder and resume:
                self._resume(folder, checkpoint, keep_experience)
        except BaseException:
            self.close()
            raise

    def add_episode(self, row: EpisodeRow, evaluation: bool) -> None:
        line = ",".join(map(repr, row))
        if evaluation:
            self.evaluations.append(row)
            self._evaluation_log.add(line)
        else:
            self._episode_steps += row.steps
            self.episodes.append(row)
            self._episode_log.add(line)
        self._scorer.add_episode(row, evaluation)

    def keep_checkpoint(self, checkpoint: Checkpoint) -> None:
        world_seconds = max(self.metrics.world_seconds, self._last_episode_end_s())  # episodes are reported sooner
        stored = self.checkpoints.keep(checkpoint, self.metrics.save(), world_seconds)
        self._scorer.add_checkpoint(stored, self.metrics.take_interval())

    def best(self) -> BestCheckpoint | None:
        best = self.checkpoints.history.best
        if best is None:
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
        bests = history.bests
        first = self.episodes[history.episodes_from : history.episodes_from + 3]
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
        with self.metrics.lock:
            counts = self.metrics.counts
            counts["episodes"] = len(self.episodes)
            counts["steps"] = max(counts["steps"], self._episode_steps)
            counts["world_ns"] = max(counts["world_ns"], round(self._last_episode_end_s() * SECOND))

    def notice(self, text: str, traceback: str = "") -> None:
        """Tell the user something. It goes to the view and the summary, and with its traceback to the events."""
        with self.metrics.lock:
            self.metrics.notices.append(text)
            self.metrics.counts["notices"] += 1
        event = {"world_seconds": round(self.metrics.world_seconds, 3), "text": text}
        if traceback:
            event["trace"] = traceback
        self._event_log.add(json.dumps(event))

    def notice_once(self, text: str) -> None:
        if text not in self._noticed:
            self._noticed.add(text)
            self.notice(text)

    def flush(self, summary: Callable[[], Mapping[str, object]]) -> bool:
        """Write all that waits, and say whether that worked. What the disk refuses is counted, and tried again."""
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
        """Report a flush that hangs. It never waits, and is for a thread other than the one that flushes."""
        since_s = self._waiting_since_s
        if since_s and time.monotonic() - since_s > STALL_S and not self.trouble:
            self._fail("the disk does not answer")

    def close(self) -> None:
        self._lock.close()

    def _path(self, name: str) -> Path | None:
        return self.folder / name if self.folder else None

    def _last_episode_end_s(self) -> float:
        return max((row.world_seconds for row in (*self.episodes[-1:], *self.evaluations[-1:])), default=0.0)

    def _write_results(self) -> None:
        self._episode_log.flush(even_if_empty=True)
        self._evaluation_log.flush()
        self._event_log.flush()
        self.checkpoints.write(self._scorer.candidates)

    def _write_summary(self, text: str) -> None:
        assert self.folder is not None
        self._event_log.flush()  # it may have a new notice, about files that were removed to make room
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

    def _resume(self, folder: Path, choice: str | float, keep_experience: bool) -> None:
        checkpoints = self.checkpoints
        summary = read_summary(folder)
        checkpoints.open(choice)
        if checkpoints.newest is None and summary.get("weights_sha256"):
            raise BadInput(
                f"{folder / CHECKPOINTS} is missing or empty, though the run had saved its weights there. "
                "Put it back, or start anew with `midstride run`."
            )
        self._resume_counts(folder, summary)
        if checkpoints.newest is None:
            if self.metrics.counts["steps"]:
                self.notice("The run has no checkpoint, so it goes on from fresh weights.")
        elif choice == "last" and self.metrics.world_seconds - checkpoints.newest.world_seconds > _NOTABLE_LOSS_S:
            self.notice(
                f"The run had reached {self.metrics.world_seconds:.0f} s, but goes on from {checkpoints.description}."
            )
        checkpoints.go_on(self.metrics.save(), len(self.episodes), len(self.evaluations), keep_experience)
        self._resume_scoring()

    def _resume_scoring(self) -> None:
        """Give the scorer the last episodes that the opened checkpoint's line of weights has earned."""
        history = self.checkpoints.history
        for row in self.evaluations[max(history.evaluations_from, len(self.evaluations) - _SCORED_ROWS) :]:
            self._scorer.add_episode(row, evaluation=True)
        for row in self.episodes[max(history.episodes_from, len(self.episodes) - _SCORED_ROWS) :]:
            self._scorer.add_episode(row, evaluation=False)
        if self.checkpoints.newest:
            self._scorer.add_checkpoint(self.checkpoints.newest, Interval())

    def _resume_counts(self, folder: Path, summary: Parsed) -> None:
        """The episodes and the summary may be newer than the checkpoint. Counters never go back behind them."""
        notices = self.metrics.notices
        self.metrics = Metrics(self.checkpoints.last_metrics)
        self.metrics.notices = notices
        self.episodes = Episodes(read_episodes(folder / EPISODES))
        self.evaluations = Episodes(read_episodes(folder / EVALUATIONS))
        self._episode_steps = sum(row.steps for row in self.episodes)
        counts = self.metrics.counts
        later = summary.get("counts", {})
        if later.get("steps", 0) >= counts["steps"]:
            for name, total in later.items():  # a Counter's `update` would add them
                counts[name] = total
        counts["notices"] = len(notices)
        self.count_episodes()
