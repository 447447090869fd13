"""A bonus for unusual states, for as long as the reward says too little to learn from.

The bonus is a state's distance to its nearest neighbour in a batch, which raises the entropy of the states visited
(Liu and Abbeel 2021, "Behavior from the void"). It is worked out for each batch, so it never goes stale in replay.
"""

import numpy as np

from midstride.actors.nets.compiled import kernel
from midstride.actors.nets.simd import at
from midstride.learners.deep.replay import Batch
from midstride.runtime.arrays import Array

ENOUGH_CHANGES = 50
"""The bonus fades to nothing over this many changes of the reward. A dense reward has them within the warm-up."""
_MOST_NEIGHBOURS = 128


class Curiosity:
    """`weight` is the mean bonus at first, in typical rewards. `rows` is the size of a batch."""

    def __init__(self, weight: float, rows: int) -> None:
        self._weight = weight
        self._distances = np.zeros(rows, np.float32)

    def add_bonus(self, batch: Batch, reward_changes: int) -> None:
        """Add to `batch.returns`. The bonuses sum to zero, so they do not make it pay to prolong an episode."""
        weight = self._weight * (1 - reward_changes / ENOUGH_CHANGES)
        if weight > 0 and len(self._distances) > 1:
            nearest_distances(batch.next_states, batch.states[:_MOST_NEIGHBOURS], self._distances)
            if mean := self._distances.mean():
                batch.returns[:] += weight * (self._distances / mean - 1)


@kernel
def nearest_distances(states: Array, neighbours: Array, distances: Array) -> None:
    """Fill `distances`, [rows], with each state's distance to the nearest of the neighbours in other rows.

    `states` is [rows, state size], and `neighbours` is [two or more, state size].
    """
    by_sensor = np.ascontiguousarray(neighbours.T)  # so that the inner loop runs over neighbours, and vectorises
    squares = np.empty(len(neighbours), np.float32)
    for row in range(len(states)):
        squares[:] = 0
        for sensor in range(states.shape[1]):
            value = states[row, sensor]
            others = at(by_sensor, sensor * len(squares))
            for other in range(len(squares)):
                squares[other] += (value - others[other]) ** 2
        if row < len(squares):
            squares[row] = np.inf
        distances[row] = np.sqrt(squares.min())
