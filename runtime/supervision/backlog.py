"""The supervisor's account of the transitions that the actor has sent and the learner has yet to take."""

from midstride.runtime.durations import MILLISECOND, Nanos
from midstride.runtime.storage.metrics import Metrics

_QUIET_NS = 500 * MILLISECOND
_QUIET_BEATS = 3


class Backlog:
    """It covers one stretch of a run, so what a resumed run lost earlier is not counted again."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._unexplained_before = self._unexplained()
        self.first_samples: int | None = None
        """The learner's samples when this stretch began."""
        self._samples = self._saved_samples = 0
        self._quiet_beats = 0
        self._grew_ns = self._heard_ns = 0

    def hear(self, samples: int, now: Nanos) -> bool:
        """Call it at each of the learner's beats. Says whether the learner took any transitions since the last."""
        if self.first_samples is None:
            self.first_samples = self._saved_samples = samples
        grew = samples != self._samples
        self._samples = samples
        self._heard_ns = now
        if grew:
            self.expect_more(now)
        else:
            self._quiet_beats += 1
        return grew

    def expect_more(self, now: Nanos) -> None:
        self._grew_ns = now
        self._quiet_beats = 0

    def note_saved(self, samples: int) -> None:
        self._saved_samples = samples

    def drained(self) -> bool:
        """Whether the learner has all that was sent, or keeps answering without finding any more."""
        quiet = self._quiet_beats >= _QUIET_BEATS and self._heard_ns - self._grew_ns >= _QUIET_NS
        return quiet or self._missing(self._samples) <= 0

    def count_lost(self) -> None:
        """At the end: whatever is not in the last checkpoint is lost."""
        missing = self._missing(self._saved_samples)
        if missing > 0:
            with self._metrics.lock:
                self._metrics.counts["transitions_lost"] += missing

    def _missing(self, samples: int) -> int:
        return self._unexplained() - self._unexplained_before - (samples - (self.first_samples or 0))

    def _unexplained(self) -> int:
        counts = self._metrics.counts
        return counts["transitions_sent"] - counts["transitions_lost"] - counts["transitions_not_finite"]
