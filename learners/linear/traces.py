"""Sparse eligibility traces over the rows of a table, and the record of which rows have changed.

A step costs in proportion to the features that were recently active, whatever the table's size. The rows that have a
trace are a row set, `live`. `traces` has a column for each place in that set, so that decay is one contiguous pass.
"""

import numpy as np

from midstride.actors.nets.compiled import inner, kernel
from midstride.runtime.arrays import Array

CUTOFF = 1e-3
"""A row leaves the traces once what it was last fed has decayed by this factor. It also keeps denormals out."""

STRENGTH, AGE, FIRST = 0, 1, 2
"""The lines of `traces`: the decay since the row was last fed, the seconds since, and from FIRST on the learner's."""


def row_set(rows: int) -> Array:
    """An empty set of row numbers: [0] lists the members and ends with their count; [1] is each row's place + 1."""
    return np.zeros((2, rows + 1), np.uint32)


def empty_traces(rows: int, lines: int) -> Array:
    return np.zeros((FIRST + lines, rows))


@inner
def add(members: Array, row: int) -> int:
    """The row's place in the set, which it joins if need be."""
    if members[1, row] == 0:
        members[0, members[0, -1]] = row
        members[0, -1] += 1
        members[1, row] = members[0, -1]
    return members[1, row] - 1  # type: ignore[no-any-return]


@inner
def decay(
    traces: Array, live: Array, changed: Array, discount: float, fade: float, elapsed_s: float, delay_s: float
) -> None:
    """Decay by `discount`, and once past `delay_s` by `fade` too. Rows that fade out move to `changed`."""
    count = int(live[0, -1])
    strengths, ages_s = traces[STRENGTH], traces[AGE]
    for place in range(count):
        ages_s[place] += elapsed_s
        strengths[place] *= discount * fade if ages_s[place] > delay_s else discount
    for place in range(count - 1, -1, -1):
        if strengths[np.uint32(place)] < CUTOFF:
            count -= 1
            row, last = live[0, place], live[0, count]
            for line in range(len(traces)):
                traces[line, place] = traces[line, count]
            live[0, place], live[1, last] = last, place + 1
            live[1, row] = 0
            add(changed, row)
    live[0, -1] = count


@kernel
def cut(live: Array, changed: Array) -> None:
    """End every trace."""
    for row in live[0, : live[0, -1]]:
        live[1, row] = 0
        add(changed, row)
    live[0, -1] = 0


@kernel
def drain(changed: Array) -> Array:
    """Empty the set, and return its members."""
    rows = changed[0, : changed[0, -1]].astype(np.int64)
    for row in rows:
        changed[1, row] = 0
    changed[0, -1] = 0
    return rows


@kernel
def patch(table: Array, live: Array, changed: Array) -> tuple[Array, Array]:
    """The rows that have or had a trace since the last call, and their values. A row may come twice."""
    rows = np.concatenate((drain(changed), live[0, : live[0, -1]].astype(np.int64)))
    values = np.empty((len(rows), table.shape[1]))
    for column in range(table.shape[1]):
        for place in range(len(rows)):
            values[place, column] = table[np.uint64(rows[place]), column]
    return rows, values
