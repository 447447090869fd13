"""The node that learns: it feeds a learner, trains it in idle time, publishes its weights and makes checkpoints."""

import json
from collections import deque
from math import isfinite
from operator import attrgetter
from typing import Any

import numpy as np

from midstride.learners.learner import Journal, Learner
from midstride.runtime.arrays import Arrays, finite, snapshot
from midstride.runtime.durations import MILLISECOND, Nanos
from midstride.runtime.errors import BadInput, NeedsRestart
from midstride.runtime.experience import Transition
from midstride.runtime.messages import Checkpoint, Orders, Publication, WeightsWanted, build
from midstride.runtime.node import Context, Handler
from midstride.runtime.storage.checkpoints import Saved

_LEAST_GAP_NS = 4 * MILLISECOND
_GAP_NS_PER_BYTE = 10  # the actor's core has to read every publication: at most 100 MB a second
_MOST_PATCHES = 16
_MOST_ROW_BYTES = 16 * 2**20  # in one checkpoint, so that making it never looks like a freeze
_LARGEST_REWARD = float(np.finfo(np.float32).max)  # beyond it, replay would hold infinity
_SIZE_BYTES = attrgetter("nbytes")
_DIVERGED = "its {} became non-finite. A lower agent.step_size may prevent it"


def checked_arrays(arrays: Any, method: str) -> Arrays:
    """A copy of what a learner returned."""
    if not isinstance(arrays, dict):
        raise BadInput(f"The learner's {method}() returned a {type(arrays).__name__}. Return a dict of named arrays.")
    copies = {}
    for name, given in arrays.items():
        copies[name] = array = np.array(given, order="C")
        if not isinstance(name, str) or array.dtype.kind not in "biuf":
            raise BadInput(f"The learner's {method}() gave {name!r} as {array.dtype}. Give numeric arrays by name.")
    return copies


class LearnerNode:
    """A version counts the pieces of training, so it tells which of two sets of weights is the more trained."""

    inputs, outputs = (Transition, WeightsWanted, Orders), (Publication, Checkpoint)

    def __init__(self, context: Context, learner: Learner, period_ns: Nanos, cost_ns: Nanos, saved: Saved | None):
        self.handlers: dict[type, Handler] = {
            Transition: self._on_transition,
            WeightsWanted: lambda _: self._publish(whole=True),
            Orders: self._on_orders,
        }
        self._context, self._learner, self._cost_ns = context, learner, cost_ns
        self._replay: Journal | None = getattr(learner, "replay", None)
        if not hasattr(self._replay, "written"):  # a user's learner may have an attribute of that name
            self._replay = None
        self._changes = getattr(learner, "changes", None)
        self._version = self._samples = 0
        self._number: int | None = None
        self._training = self._timer_set = False
        self._longest_gap_ns = max(period_ns, 20 * MILLISECOND)
        self._published_ns = self._allowed_ns = 0
        self._published = self._held = -1
        """The last version published, and the last that the actor is known to hold."""
        self._patches: deque[list[Any]] = deque()
        self._base = -1
        """The version that the first of `_patches` applies to."""
        self._answered: int | None = None
        if saved:
            self._restore(saved)
        self._publish(whole=True)

    def gauges(self) -> dict[str, Any]:
        updates, waiting = int(self._updates()), getattr(self._learner, "waiting", "")
        own = {str(name): float(value) for name, value in getattr(self._learner, "gauges", dict)().items()}
        return own | {"updates": updates, "samples": self._samples, "version": self._version, "waiting": waiting}

    def close(self) -> None:
        pass

    def _updates(self) -> int:
        return getattr(self._learner, "updates", self._version)

    def _on_transition(self, step: Transition) -> None:
        counts, expected, self._number = self._context.counts, self._number, step.number
        if expected is None or step.number != expected + 1:
            step = step._replace(follows=False)
            if expected is not None and expected >> 40 == step.number >> 40:
                counts["transitions_lost"] += step.number - expected - 1
        vectors = step.state.dtype.kind == "f"
        if not (
            abs(step.reward) <= _LARGEST_REWARD
            and isfinite(step.elapsed_s)
            and finite(step.choice.action)
            and (step.next_choice is None or finite(step.next_choice.action))
            and (not vectors or (finite(step.state) and finite(step.next_state)))
        ):
            counts["transitions_not_finite"] += 1
            self._number = None
            return
        self._held = step.version
        self._samples += 1
        self._learner.observe(step)
        if not self._training:
            self._training = True
            self._context.idle(self._train)

    def _train(self, _: object) -> None:
        context, before = self._context, self._updates()
        self._training = bool(self._learner.train(context.rng))
        self._version += 1
        context.spend(self._cost_ns * max(self._updates() - before, self._training))
        if self._training:
            context.idle(self._train)
            if context.now() - self._published_ns < self._longest_gap_ns:
                return
        if context.now() >= self._allowed_ns:
            self._publish()
        elif not self._timer_set:
            self._timer_set = True
            context.at(self._allowed_ns, self._publish_when_allowed)

    def _publish_when_allowed(self, _: Nanos) -> None:
        self._timer_set = False
        if self._published != self._version:
            self._publish()

    def _publish(self, whole: bool = False) -> None:
        patches, lineage = self._patches, self._context.incarnation
        if self._changes:
            rows, values = self._changes()
            patches.append([self._version, rows, values])
            while patches and (patches[0][0] <= self._held < self._version or len(patches) > _MOST_PATCHES):
                self._base = patches.popleft()[0]
        if self._changes and not whole and patches:
            publication = build(Publication, (lineage, self._version, self._base, {}, list(patches)))
            news, size = values, rows.nbytes * 2 * len(patches)
        else:
            news = checked_arrays(self._learner.weights(), "weights")
            publication = build(Publication, (lineage, self._version, None, news, []))
            size = sum(map(_SIZE_BYTES, news.values()))
            if self._published < 0:
                patches.clear()
                self._base = self._version
        if not finite(news):
            raise NeedsRestart(_DIVERGED.format("weights"))
        self._context.send(publication)
        self._published, self._published_ns = self._version, self._context.now()
        self._allowed_ns = self._published_ns + max(_LEAST_GAP_NS, size * _GAP_NS_PER_BYTE)

    def _on_orders(self, orders: Orders) -> None:
        if orders.save == self._answered or not orders.save:
            return
        self._answered = orders.save
        weights, state = (
            checked_arrays(self._learner.weights(), "weights"),
            checked_arrays(self._learner.save(), "save"),
        )
        if not finite(weights) or any(np.isnan(array).any() for array in state.values()):
            raise NeedsRestart(_DIVERGED.format("state"))
        oldest = first = 0
        rows: Arrays = {}
        behind = False
        if self._replay is not None:
            oldest = int(self._replay.oldest)
            first = max(orders.saved_rows, oldest)
            stop = written = int(self._replay.written)
            if first < written:
                row_bytes = sum(column.nbytes for column in self._replay.rows(first, first + 1).values())
                stop = min(written, first + max(_MOST_ROW_BYTES // max(row_bytes, 1), 1))
            rows, behind = self._replay.rows(first, stop), stop < written
        details = {
            "gauges": self.gauges(),
            "random": json.dumps(self._context.rng.bit_generator.state),
            "lineage": self._context.incarnation,
            "behind": behind,
        }
        self._context.send(Checkpoint(orders.save, details, weights, state, oldest, first, rows))

    def _restore(self, saved: Saved) -> None:
        if self._replay is not None and saved.rows:
            self._replay.load(saved.first_row, saved.rows)
        self._learner.restore(snapshot(saved.state))
        self._version, self._samples = saved.details["gauges"]["version"], saved.details["gauges"]["samples"]
        self._context.rng.bit_generator.state = json.loads(saved.details["random"])
