"""The node that learns: it feeds a learner, trains it in idle time, publishes its weights and makes checkpoints."""

import json
from collections import deque
from collections.abc import Callable
from math import isfinite
from operator import attrgetter

import numpy as np

from midstride.learners.first_updates import FirstUpdates
from midstride.learners.learner import Learner
from midstride.runtime.arrays import Array, Arrays, Weights, finite, snapshot
from midstride.runtime.durations import MILLISECOND, Nanos
from midstride.runtime.errors import BadInput, NeedsRestart
from midstride.runtime.experience import Transition
from midstride.runtime.messages import INCARNATION_BITS, Checkpoint, Fields, Orders, Publication, WeightsWanted, build
from midstride.runtime.node import Context, Handler, StateTooLarge
from midstride.runtime.storage.checkpoints import Saved

_LEAST_GAP_NS = 4 * MILLISECOND
_GAP_NS_PER_BYTE = 10  # the actor's core has to read every publication: at most 100 MB a second
_MOST_PATCHES = 16
_MOST_ROW_BYTES = 16 * 2**20  # in one checkpoint, so that making it never looks like a freeze
_LARGEST_REWARD = float(np.finfo(np.float32).max)  # beyond it, a replay buffer would hold infinity
_SIZE_BYTES = attrgetter("nbytes")
_DIVERGED = "its {} became non-finite. A lower agent.step_size may prevent it"


def checked_arrays(arrays: object, method: str) -> Arrays:
    """A copy of what a learner returned."""
    if not isinstance(arrays, dict):
        raise BadInput(f"The learner's {method}() returned a {type(arrays).__name__}. Return a dict of named arrays.")
    copies = {}
    for name, given in arrays.items():
        copies[name] = array = np.array(given, order="C")
        if not isinstance(name, str) or array.dtype.kind not in "biuf":
            raise BadInput(f"The learner's {method}() gave {name!r} as {array.dtype}. Give numeric arrays by name.")
    return copies


def _is_finite(step: Transition) -> bool:
    holds_indices = type(step.state) is np.ndarray and step.state.dtype.kind != "f"
    return (
        abs(step.reward) <= _LARGEST_REWARD
        and isfinite(step.elapsed_s)
        and finite(step.choice.action)
        and (step.next_choice is None or finite(step.next_choice.action))
        and (holds_indices or (finite(step.state) and finite(step.next_state)))
    )


class LearnerNode:
    """Runs a learner. A version counts the pieces of training, so it tells which weights are the more trained."""

    inputs = ("transitions", "wanted", "orders")
    outputs = ("weights",)
    state_version = 1

    def __init__(
        self,
        context: Context,
        learner: Learner,
        period_ns: Nanos,
        cost_ns: Nanos,
        saved: Saved | None,
        publish: Callable[[Publication], None] | None = None,
        first_updates: FirstUpdates | None = None,
    ) -> None:
        """`cost_ns` is the virtual time of an update. `publish` sends weights, by default on the topic "weights"."""
        self.handlers: dict[type, Handler] = {
            Transition: self._on_transition,
            WeightsWanted: lambda _: self._publish(whole=True),
            Orders: self._on_orders,
        }
        self.callbacks: dict[str, Handler] = {"train": self._train, "publish": self._publish_when_allowed}
        self._context = context
        self._learner = learner
        self._trainee = first_updates or learner
        self._buffer = learner.replay
        self._cost_ns = cost_ns
        self._send_weights = publish or context.send
        self._longest_gap_ns = max(period_ns, 20 * MILLISECOND)
        self._version = self._samples = 0
        self._last_number: int | None = None
        """Of the last transition, if the next may follow it."""
        self._training = self._timer_set = False
        self._published_ns = self._allowed_ns = 0
        self._published_version = self._actors_version = -1
        self._patches: deque[tuple[int, Array, Weights]] = deque()
        self._base = -1
        """The version that the first of `_patches` applies to."""
        self._answered: int | None = None
        """The last request for a checkpoint."""
        if saved:
            self._start_from_checkpoint(saved)
        self._publish(whole=True)

    def gauges(self) -> Fields:
        own = {str(name): float(value) for name, value in self._learner.gauges().items()}
        progress = {"updates": int(self._updates()), "samples": self._samples, "version": self._version}
        return own | progress | {"waiting": self._learner.waiting}

    def close(self) -> None:
        pass

    def save(self, limit_bytes: int) -> Fields:
        buffer, first_row, rows = self._buffer, 0, {}
        if buffer is not None and buffer.written > buffer.oldest:
            first_row = int(buffer.oldest)
            if self._row_bytes(first_row) * (buffer.written - first_row) > limit_bytes:
                raise StateTooLarge
            rows = buffer.rows(first_row, int(buffer.written))
        return {
            "first_row": first_row,
            "rows": rows,
            "learner": checked_arrays(self._learner.save(), "save"),
            "transient": checked_arrays(self._learner.save_transient(), "save_transient"),
            "version": self._version,
            "samples": self._samples,
            "last_number": self._last_number,
            "training": self._training,
            "timer_set": self._timer_set,
            "published_ns": self._published_ns,
            "allowed_ns": self._allowed_ns,
            "published_version": self._published_version,
            "actors_version": self._actors_version,
            "patches": list(self._patches),
            "base": self._base,
            "answered": self._answered,
        }

    def restore(self, saved: Fields) -> None:
        self._load(saved["first_row"], saved["rows"], saved["learner"])
        self._learner.restore_transient(saved["transient"])
        self._version = saved["version"]
        self._samples = saved["samples"]
        self._last_number = saved["last_number"]
        self._training = saved["training"]
        self._timer_set = saved["timer_set"]
        self._published_ns = saved["published_ns"]
        self._allowed_ns = saved["allowed_ns"]
        self._published_version = saved["published_version"]
        self._actors_version = saved["actors_version"]
        self._patches = deque(saved["patches"])
        self._base = saved["base"]
        self._answered = saved["answered"]

    def _start_from_checkpoint(self, saved: Saved) -> None:
        self._load(saved.first_row, saved.rows, snapshot(saved.state))
        self._version = saved.details["gauges"]["version"]
        self._samples = saved.details["gauges"]["samples"]
        self._context.rng.bit_generator.state = json.loads(saved.details["random"])

    def _load(self, first_row: int, rows: Arrays, state: Arrays) -> None:
        if self._buffer is not None and rows:
            self._buffer.load(first_row, rows)
        self._learner.restore(state)

    def _updates(self) -> int:
        updates = self._learner.updates
        return self._version if updates is None else updates

    def _on_transition(self, step: Transition) -> None:
        counts, last = self._context.counts, self._last_number
        self._last_number = step.number
        if last is None or step.number != last + 1:
            step = step._replace(follows=False)
            if last is not None and last >> INCARNATION_BITS == step.number >> INCARNATION_BITS:
                counts["transitions_lost"] += step.number - last - 1
        if not _is_finite(step):
            counts["transitions_not_finite"] += 1
            self._last_number = None
            return
        self._actors_version = step.version
        self._samples += 1
        self._trainee.observe(step)
        if not self._training:
            self._training = True
            self._context.idle(self._train)

    def _train(self, _: object) -> None:
        context, updates_before = self._context, self._updates()
        self._training = bool(self._trainee.train(context.rng))
        self._version += 1
        least_charged = 1 if self._training else 0  # or work that makes no update could stop virtual time
        context.spend(self._cost_ns * max(self._updates() - updates_before, least_charged))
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
        if self._published_version != self._version:
            self._publish()

    def _publish(self, whole: bool = False) -> None:
        patches, lineage, version = self._patches, self._context.incarnation, self._version
        changes = self._learner.changes()
        if changes is not None:
            patches.append((version, *changes))
            while patches and (patches[0][0] <= self._actors_version < version or len(patches) > _MOST_PATCHES):
                self._base = patches.popleft()[0]
        if changes is not None and patches and not whole:
            rows, news = changes
            publication = build(Publication, (lineage, version, self._base, {}, list(patches)))
            size_bytes = rows.nbytes * 2 * len(patches)
        else:
            news = checked_arrays(self._learner.weights(), "weights")
            publication = build(Publication, (lineage, version, None, news, []))
            size_bytes = sum(map(_SIZE_BYTES, news.values()))
            if self._published_version < 0:
                patches.clear()
                self._base = version
        if not finite(news):
            raise NeedsRestart(_DIVERGED.format("weights"))
        self._send_weights(publication)
        self._published_version = version
        self._published_ns = self._context.now()
        self._allowed_ns = self._published_ns + max(_LEAST_GAP_NS, size_bytes * _GAP_NS_PER_BYTE)

    def _on_orders(self, orders: Orders) -> None:
        if orders.save == self._answered or not orders.save:
            return
        self._answered = orders.save
        weights = checked_arrays(self._learner.weights(), "weights")
        state = checked_arrays(self._learner.save(), "save")
        if not finite(weights) or any(np.isnan(array).any() for array in state.values()):
            raise NeedsRestart(_DIVERGED.format("state"))
        oldest, first, rows, behind = self._unsaved_rows(orders.saved_rows)
        details = {
            "gauges": self.gauges(),
            "random": json.dumps(self._context.rng.bit_generator.state),
            "lineage": self._context.incarnation,
            "behind": behind,
        }
        self._context.send(Checkpoint(orders.save, details, weights, state, oldest, first, rows))

    def _unsaved_rows(self, saved_rows: int) -> tuple[int, int, Arrays, bool]:
        """The numbers of the buffer's oldest row and of the first one given, the rows, and whether more remain."""
        if self._buffer is None:
            return 0, 0, {}, False
        oldest, written = int(self._buffer.oldest), int(self._buffer.written)
        first = max(saved_rows, oldest)
        stop = written
        if first < written:
            stop = min(written, first + max(_MOST_ROW_BYTES // max(self._row_bytes(first), 1), 1))
        return oldest, first, self._buffer.rows(first, stop), stop < written

    def _row_bytes(self, row: int) -> int:
        assert self._buffer is not None
        return sum(map(_SIZE_BYTES, self._buffer.rows(row, row + 1).values()))
