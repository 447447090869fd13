"""When the supervisor asks the learner for a checkpoint, and which requests are still open."""

from midstride.runtime.durations import NEVER, Nanos
from midstride.runtime.messages import Checkpoint
from midstride.runtime.storage.store import Store

_SAVED_BYTES_PER_WORK = 2000  # for a step or an update, of which copying this much is a few percent


class CheckpointSchedule:
    """Requests are numbered from 1, and only one is open at a time."""

    def __init__(self, store: Store, every_ns: Nanos, thrifty: bool) -> None:
        """If `thrifty`, large checkpoints are rarer: in a simulation, copying them would take most of the time."""
        self.asked = self.answered = 0
        self.last: int | None = None
        """The request whose answer ends the run."""
        self._store = store
        self._every_ns = every_ns
        self._thrifty = thrifty
        self._due_ns = NEVER
        self._due_work = 0

    @property
    def waiting(self) -> bool:
        return self.asked != self.answered

    def start_interval(self, now: Nanos) -> None:
        self._due_ns = now + self._every_ns

    def due(self, now: Nanos) -> bool:
        return now >= self._due_ns and self._work() >= self._due_work and not self.waiting

    def keep(self, checkpoint: Checkpoint) -> None:
        metrics = self._store.metrics
        self.answered = checkpoint.request
        with metrics.lock:
            metrics.gauges["learner"] = metrics.gauges["learner"] | checkpoint.details["gauges"]
        self._store.keep_checkpoint(checkpoint)
        if self._thrifty:
            self._due_work = self._work() + self._store.checkpoints.size_bytes // _SAVED_BYTES_PER_WORK

    def _work(self) -> int:
        metrics = self._store.metrics
        return int(metrics.counts["steps"] + metrics.gauges.get("learner", {}).get("updates", 0))
