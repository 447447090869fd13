"""What the learners over weight tables do about wild rewards. A table has a row for each binary feature."""

import numpy as np

from midstride.learners.linear.traces import add_rows
from midstride.learners.wild_values import WildValueFilter
from midstride.runtime.arrays import Array, Arrays

_REWARDS_PER_VALUE = 10.0


def reset(table: Array, initial_row: Array, changed: Array) -> None:
    """Put every row back as it began, and add those that differed to the row set `changed`."""
    rows = np.flatnonzero((table != initial_row).any(1))
    table[rows] = initial_row
    add_rows(changed, rows)


def restore_wild_filter(wild_filter: WildValueFilter, saved: Arrays, values: Array, initial: Array) -> None:
    """Up to version 0.2, checkpoints have no bounds. Then `values - initial` tells roughly how large rewards are."""
    if not wild_filter.restore(saved):
        largest = float(np.abs(values - initial).max())
        wild_filter.rewards.assume(largest / _REWARDS_PER_VALUE, largest)
