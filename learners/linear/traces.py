"""Sparse eligibility traces over the rows of a table, and the record of which rows have changed.

A step costs in proportion to the features that were recently active, whatever the table's size. Three arrays are used:

    live      a row set (see `row_set`) of the rows that have a trace
    traces    [FIRST + the learner's lines, features], with a column for each place in `live`, so that decay is one
              contiguous pass
    changed   a row set of the rows that have changed since the last publication, and are no longer live
"""

import numpy as np

from midstride.actors.nets.compiled import inner, kernel
from midstride.runtime.arrays import Array, Arrays

CUTOFF = 1e-3
"""A row leaves the traces once what it was last fed has decayed by this factor. It also keeps denormals out."""

STRENGTH, AGE, FIRST = 0, 1, 2
"""The lines of `traces`: the decay since the row was last fed, the seconds since, and from FIRST on the learner's."""


def row_set(rows: int) -> Array:
    """An empty set of row numbers, [2, rows + 1], which kernels can add to and list in constant time per member.

    Line 0 lists the members, and its last entry is their count. Line 1 has each row's place in that list plus one, or
    0 for a row that is not a member.
    """
    return np.zeros((2, rows + 1), np.uint32)


def list_rows(members: Array) -> Array:
    """A view of a row set's members, in the order of their places."""
    return members[0, : members[0, -1]]


def add_rows(members: Array, rows: Array) -> None:
    """Add distinct rows to a row set, in order."""
    rows = rows[members[1, rows] == 0]
    places = int(members[0, -1]) + np.arange(len(rows))
    members[0, places] = rows
    members[1, rows] = places + 1
    members[0, -1] += len(rows)


def empty_traces(rows: int, lines: int) -> Array:
    return np.zeros((FIRST + lines, rows))


def save_traces(traces: Array, live: Array, changed: Array) -> Arrays:
    rows = list_rows(live)
    return {"traces": traces[:, : len(rows)], "live": rows, "changed": list_rows(changed)}


def restore_traces(traces: Array, live: Array, changed: Array, saved: Arrays) -> None:
    """Fill the arrays of a newly built learner with what `save_traces` returned."""
    traces[:, : len(saved["live"])] = saved["traces"]
    add_rows(live, saved["live"])
    add_rows(changed, saved["changed"])


@inner
def add(members: Array, row: int) -> int:
    """The row's place in the set, which it joins if need be."""
    if members[1, row] == 0:
        members[0, members[0, -1]] = row
        members[0, -1] += 1
        members[1, row] = members[0, -1]
    place: int = members[1, row] - 1
    return place


@inner
def decay(
    traces: Array, live: Array, changed: Array, discount: float, trace_decay: float, elapsed_s: float, delay_s: float
) -> None:
    """Decay by `discount`, and once past `delay_s` by `trace_decay` too. Faded rows move to `changed`."""
    count = int(live[0, -1])
    strengths, ages_s = traces[STRENGTH], traces[AGE]
    for place in range(count):
        ages_s[place] += elapsed_s
        strengths[place] *= discount * trace_decay if ages_s[place] > delay_s else discount
    for place in range(count - 1, -1, -1):
        if strengths[np.uint32(place)] < CUTOFF:
            count -= 1
            row = live[0, place]
            last = live[0, count]  # takes the faded row's place
            for line in range(len(traces)):
                traces[line, place] = traces[line, count]
            live[0, place] = last
            live[1, last] = place + 1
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
def changed_rows(table: Array, live: Array, changed: Array) -> tuple[Array, Array]:
    """The rows that have or had a trace since the last call, and their values. A row may come twice."""
    rows = np.concatenate((drain(changed), live[0, : live[0, -1]].astype(np.int64)))
    values = np.empty((len(rows), table.shape[1]))
    for column in range(table.shape[1]):
        for place in range(len(rows)):
            values[place, column] = table[np.uint64(rows[place]), column]
    return rows, values
