"""A node's copy of the learner's weights."""

from functools import cache
from typing import Any

import numpy as np

from midstride.runtime.arrays import Array, Weights, finite, snapshot
from midstride.runtime.durations import MILLISECOND, SECOND, Nanos
from midstride.runtime.messages import Publication, WeightsWanted
from midstride.runtime.node import Context

_ASK_AGAIN_NS = 50 * MILLISECOND


@cache
def _void(size_bytes: int) -> np.dtype[Any]:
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

    def __init__(self, context: Context, fixed: Weights | None) -> None:
        # Ray hands over read-only arrays, for which numba would compile each kernel again, on the control path.
        self.weights = None if fixed is None else snapshot(fixed)
        self.version = self._lineage = -1
        self._context, self._private = context, False
        self._received_ns = self._asked_ns = context.now() - _ASK_AGAIN_NS
        self._await_weights(0)

    def gauges(self) -> dict[str, Any]:
        age_s = (self._context.now() - self._received_ns) / SECOND if self.version >= 0 else None
        return {"ready": self.weights is not None, "version": self.version, "weights_age_s": age_s}

    def on_publication(self, publication: Publication) -> None:
        lineage, version, base, weights, patches = publication
        if version < self.version or (version, lineage) == (self.version, self._lineage):
            return  # a restarted learner is heard again once it has made up for what it lost
        if base is not None and (lineage != self._lineage or base > self.version):
            self._ask_for_weights()
            return
        sound, patches = not weights or finite(weights), patches and [it for it in patches if it[0] > self.version]
        for _, _, values in patches:
            sound = sound and finite(values)
        if not sound:
            self._context.counts["weights_not_finite"] += 1
            return
        first = self.weights is None
        if base is None or self.weights is None:
            self.weights, self._private = weights, False
        else:
            if not self._private:
                self.weights, self._private = snapshot(self.weights), True
            for _, rows, values in patches:
                for name, changed in values.items():
                    if name.startswith("_"):
                        self.weights[name] = changed
                    else:
                        _set_rows(self.weights[name], rows, changed)
        self._lineage, self.version, self._received_ns = lineage, version, self._context.now()
        if first:
            self._context.beat()

    def renounce(self) -> None:
        """Take any weights from now on. No experience comes of the present ones, so no learner could overtake them."""
        self.version = -1
        self._ask_for_weights()

    def _await_weights(self, _: Nanos) -> None:
        if self.weights is None:
            self._ask_for_weights()
            self._context.at(self._context.now() + _ASK_AGAIN_NS, self._await_weights)

    def _ask_for_weights(self) -> None:
        if (now := self._context.now()) - self._asked_ns >= _ASK_AGAIN_NS:
            self._asked_ns = now
            self._context.send(WeightsWanted())
