"""A user's learner may compile during its first updates, so until they are made its calls are announced as slow."""

from collections.abc import Iterator
from contextlib import contextmanager

from numpy.random import Generator

from midstride.learners.learner import Learner
from midstride.runtime.arrays import sha256, snapshot
from midstride.runtime.durations import Nanos
from midstride.runtime.experience import Transition
from midstride.runtime.messages import SlowCall
from midstride.runtime.node import Context

_COLD_UPDATES = 2  # a compiler may trace the second anew, once the optimiser has state
_WARM_UP_STEPS = 2000  # until then, `observe` may change only a normaliser's statistics, which is no update


class FirstUpdates:
    """Passes `observe` and `train` on to the learner. Either may be where it updates."""

    def __init__(self, context: Context, learner: Learner, limit_ns: Nanos) -> None:
        self._context = context
        self._learner = learner
        self._call = SlowCall("first update", limit_ns)
        self._updates = 0
        self._steps = 0
        self._progress: int | str | None = None

    def observe(self, step: Transition) -> None:
        if self._updates >= _COLD_UPDATES:
            return self._learner.observe(step)
        self._steps += 1
        with self._announced(change_is_update=self._learner.updates is not None or self._steps > _WARM_UP_STEPS):
            return self._learner.observe(step)

    def train(self, rng: Generator) -> bool:
        if self._updates >= _COLD_UPDATES:
            return self._learner.train(rng)
        with self._announced(change_is_update=True):
            return self._learner.train(rng)

    @contextmanager
    def _announced(self, change_is_update: bool) -> Iterator[None]:
        with self._context.slow_call(self._call):
            if self._progress is None:
                self._progress = self._measure_progress()
            yield
            progress = self._measure_progress()
        if progress != self._progress:
            self._progress = progress
            if change_is_update:
                self._updates += 1
            self._context.counts["first_updates"] += 1

    def _measure_progress(self) -> int | str:
        """A learner that does not count its updates shows them by its weights."""
        updates = self._learner.updates
        return sha256(snapshot(self._learner.weights())) if updates is None else updates
