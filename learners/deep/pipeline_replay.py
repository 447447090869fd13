"""The replay memory of a pipelined policy (Anokhin et al. 2025).

Beside each step it stores the older states that the action was really computed from.
"""

import numpy as np

from midstride.actors.nets.compiled import kernel
from midstride.actors.nets.network import zeros
from midstride.actors.nets.simd import at
from midstride.actors.perception.normaliser import normalise
from midstride.learners.deep.memory import ReplayMemory
from midstride.learners.deep.replay import Batch, wrap
from midstride.runtime.arrays import Action, Array
from midstride.runtime.experience import Transition


class LaggedMemory(ReplayMemory):
    """A row's extras are the states behind its choice, and then those behind the next choice.

    They are copies, so no gap, overwritten row or end of an episode can come between an action and its inputs.
    """

    def new_batch(self, rows: int) -> Batch:
        extras = self.buffer.columns["extras"]
        width = (extras.stop - extras.start) // 2
        return super().new_batch(rows)._replace(seen=zeros(rows, width), next_seen=zeros(rows, width))

    def add(self, step: Transition, action: Action, extras: Array | None = None) -> None:
        # No choice follows a truncation. The action in force would have stayed so, and its inputs stand in.
        next_choice = step.next_choice or step.choice
        super().add(step, action, np.concatenate((step.choice.extras, next_choice.extras)))

    def gather(self, batch: Batch) -> None:
        super().gather(batch)
        _gather_seen(self.buffer.table, self.statistics.normaliser, batch.spans, batch.seen, batch.next_seen)
        if not self._normalises:  # a sound step's action may come from an older, wild state, and nothing has clipped it
            bounds = self.wild_filter.readings
            for seen in (batch.seen, batch.next_seen):
                states = seen.reshape(-1, len(bounds.least))
                np.clip(states, bounds.least, bounds.most, out=states)


@kernel
def _gather_seen(table: Array, normaliser: Array, spans: Array, seen: Array, next_seen: Array) -> None:
    """Fill `seen` and `next_seen`, [rows, states read × state size], from each window's first and last row."""
    columns, width = table.shape[1], seen.shape[1]
    for row in range(len(spans)):
        first = spans[row, 0]
        last = wrap(table, first + spans[row, 1] - 1)
        for i in range(0, width, normaliser.shape[1]):
            normalise(normaliser, at(table, (first + 1) * columns - 2 * width + i), at(seen, row * width + i))
            normalise(normaliser, at(table, (last + 1) * columns - width + i), at(next_seen, row * width + i))
