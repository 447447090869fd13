"""A node's copy of the learner's weights."""

from collections.abc import Callable
from functools import cache

import numpy as np

from midstride.runtime.arrays import Array, Weights, finite, snapshot
from midstride.runtime.durations import MILLISECOND, SECOND, Nanos
from midstride.runtime.messages import Fields, Publication, WeightsWanted
from midstride.runtime.node import Context, Handler

_ASK_AGAIN_NS = 50 * MILLISECOND


@cache
def _void(size_bytes: int) -> np.dtype[np.void]:
    return np.dtype(f"V{size_bytes}")


def _set_rows(table: Array, rows: Array, values: Array) -> None:
    alike = table.ndim == 2 and (values.dtype, values.shape) == (table.dtype, (len(rows), table.shape[1]))
    if len(rows) > 64 and alike and values.flags.c_contiguous:
        whole_row = _void(table.strides[0])  # copied as one item, which takes a third of the time
        table.view(whole_row).put(rows, values.view(whole_row))
    else:
        table[rows] = values


class WeightsSubscriber:
    """Asks until it has weights, unless they are `fixed`, and never goes back to less trained or non-finite ones."""

    def __init__(
        self, context: Context, fixed: Weights | None, on_loaded: Callable[[Weights], None] = lambda _: None
    ) -> None:
        """`on_loaded` is called whenever `weights` has changed, and never within a decision."""
        # Ray hands over read-only arrays, for which numba would compile each kernel again, on the control path.
        self.weights = None if fixed is None else snapshot(fixed)
        self.version = -1
        self.callbacks: dict[str, Handler] = {"await_weights": self._await_weights}
        self._context = context
        self._on_loaded = on_loaded
        self._lineage = -1
        self._own_copy = False
        """Otherwise the arrays are a message's, and must not be patched."""
        self._received_ns = self._asked_ns = context.now() - _ASK_AGAIN_NS
        if self.weights is not None:
            on_loaded(self.weights)
        self._await_weights(0)

    def gauges(self) -> Fields:
        age_s = (self._context.now() - self._received_ns) / SECOND if self.version >= 0 else None
        return {"ready": self.weights is not None, "version": self.version, "weights_age_s": age_s}

    def on_publication(self, publication: Publication) -> None:
        lineage, version, base, weights, patches = publication
        if version < self.version or (version, lineage) == (self.version, self._lineage):
            return  # a restarted learner is heard again once it has made up for what it lost
        if base is not None and (lineage != self._lineage or base > self.version):
            self._ask_for_weights()
            return
        first = self.weights is None
        if not (self._replace(weights) if base is None or first else self._patch(patches)):
            self._context.counts["weights_not_finite"] += 1
            return
        self._lineage = lineage
        self.version = version
        self._received_ns = self._context.now()
        assert self.weights is not None
        self._on_loaded(self.weights)
        if first:
            self._context.beat()

    def accept_any(self) -> None:
        """Take the next weights even if less trained. The present ones give no experience, so none could pass them."""
        self.version = -1
        self._ask_for_weights()

    def save(self) -> Fields:
        return {
            "weights": self.weights,
            "version": self.version,
            "lineage": self._lineage,
            "received_ns": self._received_ns,
            "asked_ns": self._asked_ns,
        }

    def restore(self, saved: Fields) -> None:
        self.weights = saved["weights"]
        self.version = saved["version"]
        self._lineage = saved["lineage"]
        self._received_ns = saved["received_ns"]
        self._asked_ns = saved["asked_ns"]
        if self.weights is not None:
            self._on_loaded(self.weights)

    def _replace(self, weights: Weights) -> bool:
        if not finite(weights):
            return False
        self.weights = weights
        self._own_copy = False
        return True

    def _patch(self, patches: list[tuple[int, Array, Weights]]) -> bool:
        """Apply the new ones, unless any is not finite."""
        new = []
        for version, rows, values in patches:
            if version > self.version:
                if not finite(values):
                    return False
                new.append((rows, values))
        assert self.weights is not None
        if not self._own_copy:
            self.weights = snapshot(self.weights)
            self._own_copy = True
        for rows, values in new:
            for name, changed in values.items():
                if name.startswith("_"):
                    self.weights[name] = changed
                else:
                    _set_rows(self.weights[name], rows, changed)
        return True

    def _await_weights(self, _: Nanos) -> None:
        if self.weights is None:
            self._ask_for_weights()
            self._context.at(self._context.now() + _ASK_AGAIN_NS, self._await_weights)

    def _ask_for_weights(self) -> None:
        now = self._context.now()
        if now - self._asked_ns >= _ASK_AGAIN_NS:
            self._asked_ns = now
            self._context.send(WeightsWanted())
