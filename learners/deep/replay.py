"""The replay buffer: a ring of unnormalised transitions, and batches of n-step windows drawn from it."""

from typing import NamedTuple

import numpy as np

from midstride.actors.nets.compiled import inner, kernel
from midstride.actors.nets.matmul import copy
from midstride.actors.nets.network import zeros
from midstride.actors.nets.simd import LINE, at, prefetch
from midstride.actors.perception.normaliser import normalise
from midstride.runtime.arrays import Action, Array, Arrays
from midstride.runtime.experience import Transition

DEFAULT_ROWS = 1_000_000
DEFAULT_BYTES = 2**30
"""By default, a buffer is as large as both of these allow."""
_PREFETCH_ROWS = 8
_PREFETCH_FLOATS = 16 * LINE  # of each row. Along a longer row, the processor reads ahead by itself

REWARD, ELAPSED, TERMINATED, FOLLOWS, STATE = range(5)
"""The table's columns. The state is followed by the next state, the action and the extras."""


class ReplayBuffer:
    """A `Journal`. Row number n is `table[n % len(table)]`. ReplayMemory is touched only as rows are written.

    `extras` is the number of floats that the owner adds to each row.
    """

    def __init__(self, state_size: int, action_size: int, capacity: int | None = None, extras: int = 0) -> None:
        widths = {"reward": 1, "elapsed_s": 1, "terminated": 1, "follows": 1}
        widths |= {"state": state_size, "next_state": state_size, "action": action_size, "extras": extras}
        self.columns: dict[str, slice] = {}
        width = 0
        for name, count in widths.items():
            if count:
                self.columns[name] = slice(width, width + count)
                width += count
        capacity = capacity or max(1, min(DEFAULT_ROWS, DEFAULT_BYTES // (4 * width)))
        self.table = np.zeros((capacity, width), np.float32)
        self.oldest = self.written = 0
        self.unbroken = False
        """Whether the next step may follow the last row. After a restart it does not."""

    def __len__(self) -> int:
        return self.written - self.oldest

    def add(self, step: Transition, action: Action, extras: Array | None = None) -> None:
        """Store a step, with its action as learning is to see it."""
        row = self.table[self.written % len(self.table)]
        columns = self.columns
        row[REWARD] = step.reward
        row[ELAPSED] = step.elapsed_s
        row[TERMINATED] = step.terminated
        row[FOLLOWS] = step.follows and self.unbroken
        row[columns["state"]] = step.state
        row[columns["next_state"]] = step.next_state
        row[columns["action"]] = action
        if extras is not None:
            row[columns["extras"]] = extras
        self.unbroken = True
        self.written += 1
        self.oldest = max(self.oldest, self.written - len(self.table))

    def rows(self, start: int, stop: int) -> Arrays:
        places = np.arange(start, stop) % len(self.table)
        return {name: np.ascontiguousarray(self.table[places, span]) for name, span in self.columns.items()}

    def load(self, start: int, rows: Arrays) -> None:
        if start != self.written:
            self.oldest = start
        self.written = start + len(rows["reward"])
        self.oldest = max(self.oldest, self.written - len(self.table))
        first = max(start, self.oldest)
        places = np.arange(first, self.written) % len(self.table)
        for name, span in self.columns.items():
            self.table[places, span] = rows[name][first - start :]
        self.unbroken = False  # steps after the checkpoint were lost, whatever the next one says


class Batch(NamedTuple):
    """Windows of consecutive steps. The target of each is `returns + discounts * value(next_states)`."""

    states: Array
    """Normalised, [rows, state size]."""
    actions: Array
    """[rows, action size], of each window's first step."""
    next_states: Array
    """Normalised, at the window's end."""
    returns: Array
    """[rows]: the discounted rewards, scaled, and shifted so that values are learned relative to a baseline."""
    discounts: Array
    """[rows]: over the whole window, and 0 after a termination."""
    spans: Array
    """[rows, 2]: the table's index of the window's first step, and the number of steps."""
    seen: Array
    next_seen: Array
    """What the policy's network read for these two actions. Unless it is pipelined, the states themselves."""


def new_batch(rows: int, state_size: int, action_size: int) -> Batch:
    states = zeros(rows, state_size)
    next_states = zeros(rows, state_size)
    spans = np.zeros((rows, 2), np.int64)
    return Batch(states, zeros(rows, action_size), next_states, zeros(rows), zeros(rows), spans, states, next_states)


@kernel
def draw(table: Array, oldest: int, written: int, uniforms: Array, n_step: int, spans: Array) -> None:
    """Fill `spans`, [rows, 2], with a window for each of `uniforms`, [rows], which lie in [0, 1).

    A window is `n_step` long, or is cut at a gap or an episode's end. The other arguments are a `ReplayBuffer`'s.
    """
    first = oldest % len(table)
    for row in range(len(spans)):
        offset = int(uniforms[row] * (written - oldest))
        start = wrap(table, first + offset)
        spans[row, 0] = start
        spans[row, 1] = _joined_steps(table, start, min(n_step, written - oldest - offset))


@inner
def wrap(table: Array, index: int) -> int:
    """An index that may have passed the table's end once, brought back into it."""
    return index - len(table) if index >= len(table) else index


@inner
def _joined_steps(table: Array, start: int, limit: int) -> int:
    """How many steps from `start` join up, at most `limit`."""
    count = 1
    while count < limit and table[wrap(table, start + count), FOLLOWS]:
        if table[wrap(table, start + count - 1), TERMINATED]:
            break
        count += 1
    return count


@kernel
def gather(table: Array, normaliser: Array, scale: float, baseline: float, horizon_s: float, batch: Batch) -> None:
    """Fill the batch with n-step returns (Sutton and Barto 2018, chapter 7) over the windows in its `spans`.

    Args:
        table: a `ReplayBuffer`'s.
        normaliser: [3, state size], from `Statistics`.
        scale, baseline: the returns are targets for `scale * (value - baseline)`.
        horizon_s: each step is discounted by exp(-elapsed_s / horizon_s).
    """
    states, actions, next_states, returns, discounts, spans, _, _ = batch
    size, width = states.shape[1], table.shape[1]
    elapsed_s, factor = 0.0, 1.0  # the last step's duration and γ. Most steps last as long, which saves an exp
    for row in range(len(spans)):
        if row + _PREFETCH_ROWS < len(spans):
            _prefetch_window(
                table,
                spans[row + _PREFETCH_ROWS, 0],
                spans[row + _PREFETCH_ROWS, 1],
                STATE + 2 * size + actions.shape[1],
            )
        first = last = spans[row, 0]
        total = 0.0
        discount = 1.0
        for step in range(spans[row, 1]):
            last = wrap(table, first + step)
            total += discount * table[last, REWARD]
            if table[last, ELAPSED] != elapsed_s:
                elapsed_s = table[last, ELAPSED]
                factor = np.exp(-elapsed_s / horizon_s)
            discount *= factor
        discounts[row] = discount = 0.0 if table[last, TERMINATED] else discount
        returns[row] = scale * (total - (1 - discount) * baseline)
        normalise(normaliser, at(table, first * width + STATE), at(states, row * size))
        normalise(normaliser, at(table, last * width + STATE + size), at(next_states, row * size))
        for i in range(actions.shape[1]):
            actions[row, i] = table[first, STATE + 2 * size + i]


@inner
def _prefetch_window(table: Array, first: int, steps: int, columns: int) -> None:
    """A full table is far larger than the cache. Asked for early, a window's rows load while others are worked on."""
    begins = at(table, first * table.shape[1])
    ends = at(table, wrap(table, first + steps - 1) * table.shape[1])
    for column in range(0, min(columns, _PREFETCH_FLOATS) + LINE - 1, LINE):
        prefetch(at(begins, column))
        prefetch(at(ends, column))


@kernel
def feed(seen: Array, layout: Array, activations: Array) -> None:
    """Copy `Batch.seen` into a network's inputs: a state for the first layer, then one for each with skip inputs."""
    size = layout[0]["inputs"]
    for index in range(seen.shape[1] // size):
        column = layout[index]["reads"] + layout[index]["inputs"] - size
        for row in range(len(seen)):
            copy(
                size, at(seen, row * seen.shape[1] + index * size), at(activations, row * activations.shape[1] + column)
            )


@kernel
def put(source: Array, activations: Array, column: int) -> None:
    """Copy a batch's states or actions into a network's activations, from this column on."""
    for row in range(len(source)):
        copy(source.shape[1], at(source, row * source.shape[1]), at(activations, row * activations.shape[1] + column))
