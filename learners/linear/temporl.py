"""TempoRL over tables or tiles (Biedenkapp et al. 2021).

Q-learning learns what to do, and a skip table learns how long to keep doing it.
"""

import numpy as np
from numpy.random import Generator

from midstride.actors.linear import row_sums
from midstride.actors.nets.compiled import kernel
from midstride.actors.policy import Problem
from midstride.actors.saved_state import as_section, check_version, section, versioned
from midstride.learners.learner import Learner
from midstride.learners.linear.discounts import Timing
from midstride.learners.linear.exploration import EpsilonSchedule
from midstride.learners.linear.tables import reset, restore_wild_filter
from midstride.learners.linear.traces import add, add_rows, drain, list_rows, row_set
from midstride.learners.wild_values import WildValueFilter
from midstride.runtime.arrays import Array, Arrays, Weights
from midstride.runtime.experience import Transition

_TRANSIENT_VERSION = 1


@kernel
def _move(table: Array, changed: Array, state: Array, column: int, target: float, step_size: float) -> None:
    """Move one column's value in `state` the share `step_size` of the way to `target`."""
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
    """Update `q` for one step, and `skip` for every part of the hold that ends with that step.

    Args:
        q: [features, actions].
        skip: [features, actions × max_hold].
        changed: the row set to which updated rows are added.
        starts: [max_hold, active features], the states that the hold has passed through.
        segments: [max_hold, 3], the return, the discount and the periods from each of those states until now.
        count: the rows of `starts` and `segments` that are in use. This step fills the next.
        state, next_state: the indices of the active features.
        discount, periods: this step's γ and its length.
    """
    max_hold = len(starts)
    _move(q, changed, state, action, reward + discount * row_sums(q, next_state).max(), step_size)
    onward = row_sums(q, next_state).max()
    starts[count] = state
    segments[count, 0] = 0.0
    segments[count, 1] = 1.0
    segments[count, 2] = 0.0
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


class SkipLearner(Learner):
    """Learns `q`, [features, actions], and `skip`, [features, actions × max_hold], in place. Both start at zero."""

    train_s = 4e-6

    def __init__(self, q: Array, skip: Array, problem: Problem, step_size: float, epsilon: EpsilonSchedule) -> None:
        self.updates: int = 0
        self._q = q
        self._skip = skip
        max_hold = skip.shape[1] // q.shape[1]
        self._timing = Timing(problem.period_s, problem.horizon_s)
        self._step_size = step_size
        self._epsilon = epsilon
        self._changed = row_set(len(self._q))
        self._starts = np.zeros((max_hold, problem.state_size), np.int32)
        self._segments = np.zeros((max_hold, 3))
        self._count = 0
        self._wild_filter = WildValueFilter(self._forget)

    def observe(self, step: Transition) -> None:
        for sound in self._wild_filter.admit(step):
            self._learn(sound)
        self._epsilon.advance(step)

    def _forget(self) -> None:
        """Begin again, since an early reward has turned out to be wild."""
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
        return self._wild_filter.gauges()

    def weights(self) -> Weights:
        return {"q": self._q, "skip": self._skip, "_epsilon": self._epsilon.published}

    def changes(self) -> tuple[Array, Weights]:
        rows = drain(self._changed)
        return rows, {"q": self._q.take(rows, 0), "skip": self._skip.take(rows, 0), "_epsilon": self._epsilon.published}

    def save(self) -> Arrays:
        progress = np.array([self.updates, self._epsilon.progress])
        return {"q": self._q, "skip": self._skip, "progress": progress, **self._wild_filter.save()}

    def restore(self, saved: Arrays) -> None:
        self._q[:] = saved["q"]
        self._skip[:] = saved["skip"]
        restore_wild_filter(self._wild_filter, saved, self._q, np.zeros(1))
        self.updates = int(saved["progress"][0])
        self._epsilon.seek(float(saved["progress"][1]))

    def save_transient(self) -> Arrays:
        saved = {
            "changed": list_rows(self._changed),
            "starts": self._starts[: self._count],
            "segments": self._segments[: self._count],
        }
        return versioned(_TRANSIENT_VERSION, saved | as_section("wild", self._wild_filter.save_transient()))

    def restore_transient(self, saved: Arrays) -> None:
        check_version(self, saved, _TRANSIENT_VERSION)
        add_rows(self._changed, saved["changed"])
        self._count = len(saved["starts"])
        self._starts[: self._count] = saved["starts"]
        self._segments[: self._count] = saved["segments"]
        self._wild_filter.restore_transient(section("wild", saved))
