"""TempoRL over tables or tiles: Q-learning for what to do, and a skip table for how long to keep doing it."""

import numpy as np
from numpy.random import Generator

from midstride.actors.linear import row_sums
from midstride.actors.nets.compiled import kernel
from midstride.actors.policy import Problem
from midstride.learners.linear.discounts import Timing
from midstride.learners.linear.exploration import Schedule
from midstride.learners.linear.tables import action_values, reset, restore_screen, zeros
from midstride.learners.linear.traces import add, drain, row_set
from midstride.learners.wild_values import UNSCREENED, WildValueFilter
from midstride.runtime.arrays import Array, Arrays, Weights
from midstride.runtime.experience import Transition


@kernel
def _move(table: Array, changed: Array, state: Array, column: int, target: float, step_size: float) -> None:
    error = target
    for row in state:
        error -= table[row, column]
    for row in state:
        add(changed, row)
        table[row, column] += step_size / len(state) * error


@kernel
def _update(
    q: Array,
    skip: Array,
    changed: Array,
    starts: Array,
    segments: Array,
    count: int,
    state: Array,
    action: int,
    reward: float,
    next_state: Array,
    discount: float,
    periods: int,
    terminated: bool,
    step_size: float,
) -> None:
    """The hold has so far passed through `count` `starts`. `segments` has the return, discount and length from each."""
    max_hold = len(starts)
    _move(q, changed, state, action, reward + discount * row_sums(q, next_state).max(), step_size)
    onward = row_sums(q, next_state).max()
    starts[count] = state
    segments[count, 0], segments[count, 1], segments[count, 2] = 0.0, 1.0, 0.0
    for at in range(count + 1):
        shorter = int(segments[at, 2])
        segments[at, 0] += segments[at, 1] * reward
        segments[at, 1] *= discount
        segments[at, 2] += periods
        # After a termination every longer hold would have ended the same way. Left alone, they would never be learned.
        longest = max_hold if terminated else min(shorter + periods, max_hold)
        target = segments[at, 0] + segments[at, 1] * onward
        for column in range(action * max_hold + shorter, action * max_hold + longest):
            _move(skip, changed, starts[at], column, target, step_size)


class SkipLearner:
    """Every step updates `q`, and `skip` for every part of the hold that ends with it. Both bootstrap from `q`."""

    train_s = 4e-6
    _screen = UNSCREENED

    def __init__(self, problem: Problem, max_hold: int, step_size: float, epsilon: Schedule) -> None:
        self.updates = 0
        self._q = action_values(problem, "temporl over a table or tiles")
        self._skip = zeros(problem, self._q.shape[1] * max_hold)
        self._timing = Timing(problem.period_s, problem.horizon_s)
        self._step_size = step_size
        self._epsilon = epsilon
        self._changed = row_set(len(self._q))
        self._starts, self._segments = np.zeros((max_hold, problem.state_size), np.int32), np.zeros((max_hold, 3))
        self._count = 0
        self._screen = WildValueFilter(self._forget)

    def observe(self, step: Transition) -> None:
        for sound in self._screen.admit(step):
            self._learn(sound)
        self._epsilon.advance(step)

    def _forget(self) -> None:
        for table in (self._q, self._skip):
            reset(table, np.zeros(1), self._changed)
        self._count = 0

    def _learn(self, step: Transition) -> None:
        if not (step.follows and step.choice.held) or self._count == len(self._starts):
            self._count = 0
        elapsed_s, discount, _ = self._timing.decays(step)
        _update(
            self._q,
            self._skip,
            self._changed,
            self._starts,
            self._segments,
            self._count,
            step.state,
            int(step.choice.action),
            step.reward,
            step.next_state,
            discount,
            round(elapsed_s / self._timing.period_s) or 1,
            step.terminated,
            self._step_size,
        )
        self._count += 1
        self.updates += 1

    def train(self, rng: Generator) -> bool:
        return False

    def gauges(self) -> dict[str, float]:
        return self._screen.gauges()

    def weights(self) -> Weights:
        return {"q": self._q, "skip": self._skip, "_epsilon": self._epsilon.published}

    def changes(self) -> tuple[Array, Weights]:
        rows = drain(self._changed)
        return rows, {"q": self._q.take(rows, 0), "skip": self._skip.take(rows, 0), "_epsilon": self._epsilon.published}

    def save(self) -> Arrays:
        progress = np.array([self.updates, self._epsilon.progress])
        return {"q": self._q, "skip": self._skip, "progress": progress, **self._screen.save()}

    def restore(self, saved: Arrays) -> None:
        self._q[:], self._skip[:] = saved["q"], saved["skip"]
        restore_screen(self._screen, saved, self._q, np.zeros(1))
        self.updates = int(saved["progress"][0])
        self._epsilon.seek(float(saved["progress"][1]))
