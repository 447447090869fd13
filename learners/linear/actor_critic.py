"""AC-S (Degris, Pilarski and Sutton 2012): a linear critic and a Gaussian actor, with eligibility traces.

Actions are in units of the initial σ. Four things keep it stable in any units, and when the learner lags the actor:

- The score is taken at the μ and σ that really drew the action, so its mean is zero however old they are. Beyond
  a lag of 5 updates it shrinks in proportion, so a backlog cannot carry the policy past its goal.
- The actor's steps use the TD error divided by its running root mean square.
- The critic's step never overshoots the error that it corrects.
- μ and log σ are drawn back to their bounds, beyond which they would drift with no gradient to return them.
"""

from collections import deque
from math import sqrt
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from midstride.actors.linear import ActionScale, row_sums
from midstride.actors.nets.compiled import kernel
from midstride.actors.saved_state import as_section, check_version, section, versioned
from midstride.learners.learner import Learner
from midstride.learners.linear.discounts import Timing
from midstride.learners.linear.exploration import Boredom
from midstride.learners.linear.tables import reset, restore_wild_filter
from midstride.learners.linear.traces import (
    FIRST,
    STRENGTH,
    add,
    changed_rows,
    cut,
    decay,
    empty_traces,
    restore_traces,
    row_set,
    save_traces,
)
from midstride.learners.wild_values import WildValueFilter
from midstride.runtime.arrays import Array, Arrays, Weights
from midstride.runtime.experience import Transition

_RATE, _SQUARE, _SEEN, _SIGMA = range(4)
"""Places in the statistics: reward per period, the mean squared error, its weight, and this episode's sum of σ's."""
_FORGETTING = 1e-3  # of the mean squared error, in each update
_HARMLESS_LAG = 5  # in updates
_KEPT_SIGMAS = 10_000

_TRANSIENT_VERSION = 1


@kernel
def _add_to_traces(traces: Array, live: Array, state: Array, critic: float, score: Array, weight: float) -> None:
    """Add `critic` to the critic's trace, and `weight` times the score to the actor's.

    The traces accumulate. A column's trace is its line of `traces` times the row's strength.
    """
    for row in state:
        known = live[1, row] != 0
        place = add(live, row)
        strength = traces[STRENGTH, place] if known else 0.0
        traces[STRENGTH, place] = 1.0
        traces[FIRST, place] = strength * traces[FIRST, place] + critic
        for column in range(1, len(traces) - FIRST):
            traces[FIRST + column, place] = strength * traces[FIRST + column, place] + weight * score[column]


@kernel
def _update(
    w: Array,
    traces: Array,
    live: Array,
    changed: Array,
    limits: Array,
    statistics: Array,
    step_sizes: Array,
    state: Array,
    extras: Array,
    reward: float,
    next_state: Array,
    periods: float,
    discount: float,
    trace_decay: float,
    weight: float,
) -> None:
    """One update of the critic, the actor and the average reward, in place.

    Args:
        w: [features, 1 + 2 × action parts]: the critic's weight, then a mean's and a log σ's for each part.
        traces, live, changed: see `learners.linear.traces`. There is a line for each column of `w`.
        limits: [2, columns of `w`], the least and the most that a state's rows may sum to.
        statistics: [4], see _RATE and its neighbours.
        step_sizes: [3], the paper's α_v, α_u and α_r.
        state, next_state: the indices of the active features.
        extras: of the `Gaussian` policy's choice in `state`. They begin with the score.
        periods, discount, trace_decay: this step's length, its γ and its λ.
        weight: the score's weight in the actor's trace.
    """
    _add_to_traces(traces, live, state, 1.0, extras, weight)
    error = reward - statistics[_RATE] * periods
    slope = 0.0  # how much of the error a unit step along the critic's trace would remove
    for row in state:
        error -= w[row, 0]
        slope += traces[FIRST, live[1, row] - 1]
    for row in next_state:
        error += discount * w[row, 0]
        if live[1, row]:
            slope -= discount * traces[FIRST, live[1, row] - 1] * traces[STRENGTH, live[1, row] - 1]
    statistics[_RATE] += step_sizes[2] * error
    statistics[_SEEN] += 1 - _FORGETTING * statistics[_SEEN]
    statistics[_SQUARE] += (error**2 - statistics[_SQUARE]) / statistics[_SEEN]
    statistics[_SIGMA] += extras[-2]
    critic_step = error / max(len(state) / step_sizes[0], slope)
    step = step_sizes[1] / len(state) * error / (sqrt(statistics[_SQUARE]) + 1e-300)
    for part in range(w.shape[1] // 2):  # the critic is updated in the first part's pass, which saves one
        mean, spread = np.uint32(1 + 2 * part), np.uint32(2 + 2 * part)
        critics, means, spreads = traces[FIRST], traces[FIRST + mean], traces[FIRST + spread]
        for place in range(live[0, -1]):
            row, strength = live[0, place], traces[STRENGTH, place]
            w[row, 0] += critic_step * strength * critics[place]
            w[row, mean] += step * strength * means[place]
            w[row, spread] += step * strength * spreads[place]
        critic_step = 0.0
    decay(traces, live, changed, discount, trace_decay, 1.0, 0.0)
    sums = row_sums(w, state)
    for column in range(1, len(sums)):
        excess = sums[column] - min(limits[1, column], max(limits[0, column], sums[column]))
        if excess != 0:
            for row in state:
                w[row, column] -= excess / len(state)


class _DelayedScore(NamedTuple):
    """A score that is waiting to be added to the actor's trace."""

    due_s: float
    state: Array
    extras: Array
    weight: float


class ActorCritic(Learner):
    """Learns `w`, laid out as `Gaussian` reads it, in place. `step_sizes` are the critic's, the actor's and r̄'s.

    With a delay in `timing`, the actor's trace is fed that much later, so it peaks when an action's effect shows.
    Checkpoints hold `sigmas`, the mean σ of each of the last 10,000 episodes as a share of the initial σ.
    """

    train_s = 8e-6

    def __init__(
        self, w: Array, scale: ActionScale, timing: Timing, step_sizes: tuple[float, float, float], boredom: Boredom
    ) -> None:
        self.updates: int = 0
        self._w = w
        self._limits = np.zeros((2, w.shape[1]))
        self._limits[0, 1::2] = -scale.reach
        self._limits[1, 1::2] = scale.reach
        self._limits[0, 2::2] = scale.log_floor
        self._timing = timing
        self._step_sizes = np.array(step_sizes)
        self._boredom = boredom
        self._statistics = np.zeros(4)
        self._traces = empty_traces(*w.shape)
        self._live = row_set(len(w))
        self._changed = row_set(len(w))
        self._delayed: deque[_DelayedScore] = deque()
        self._now_s = 0.0
        self._episode_began = 0
        """The number of updates at that time."""
        self._last_extras = np.ones(2)
        self._sigmas: deque[float] = deque(maxlen=_KEPT_SIGMAS)
        self._initial_row = w[0].copy()
        self._wild_filter = WildValueFilter(self._forget)

    def observe(self, step: Transition) -> None:
        for sound in self._wild_filter.admit(step):
            self._learn(sound)

    def _forget(self) -> None:
        """Begin again, since an early reward has turned out to be wild."""
        reset(self._w, self._initial_row, self._changed)
        self._statistics[[_RATE, _SQUARE, _SEEN]] = 0

    def _learn(self, step: Transition) -> None:
        if not step.follows:
            cut(self._live, self._changed)
            self._delayed.clear()
        elapsed_s, discount, trace_decay = self._timing.decays(step)
        extras = self._last_extras = step.choice.extras
        lag = abs(self.updates - extras.item(-1))
        weight = 1.0 if lag <= _HARMLESS_LAG else _HARMLESS_LAG / lag
        if self._timing.delay_s:
            self._delayed.append(_DelayedScore(self._now_s + self._timing.delay_s, step.state, extras, weight))
            self._now_s += elapsed_s
            weight = 0.0
            while self._delayed and self._delayed[0].due_s <= self._now_s:
                due = self._delayed.popleft()
                _add_to_traces(self._traces, self._live, due.state, 0.0, due.extras, due.weight)
        _update(
            self._w,
            self._traces,
            self._live,
            self._changed,
            self._limits,
            self._statistics,
            self._step_sizes,
            step.state,
            extras,
            self._boredom.reward(step),
            step.next_state,
            elapsed_s / self._timing.period_s,
            discount,
            trace_decay,
            weight,
        )
        self.updates += 1
        if step.next_choice is None:
            self._sigmas.append(self._statistics[_SIGMA] / (self.updates - self._episode_began))
            self._statistics[_SIGMA] = 0.0
            self._episode_began = self.updates

    def train(self, rng: Generator) -> bool:
        return False

    def gauges(self) -> dict[str, float]:
        sigma = {"sigma": self._last_extras[-2]} if len(self._last_extras) > 2 else {}
        return sigma | self._wild_filter.gauges()

    def weights(self) -> Weights:
        return {"w": self._w, "_updates": np.array([self.updates])}

    def changes(self) -> tuple[Array, Weights]:
        rows, values = changed_rows(self._w, self._live, self._changed)
        return rows, {"w": values, "_updates": np.array([self.updates])}

    def save(self) -> Arrays:
        counts = {"updates": np.array([self.updates, self._episode_began]), "visits": self._boredom.visits}
        own = {"w": self._w, "statistics": self._statistics, "sigmas": np.array(self._sigmas)}
        return own | counts | self._wild_filter.save()

    def restore(self, saved: Arrays) -> None:
        self._w[:] = saved["w"]
        self._statistics[:] = saved["statistics"]
        restore_wild_filter(self._wild_filter, saved, self._w[:, 0], self._initial_row[0])
        self._boredom.restore(saved["visits"])
        self.updates, self._episode_began = saved["updates"].tolist()
        self._sigmas.extend(saved["sigmas"].tolist())

    def save_transient(self) -> Arrays:
        saved = save_traces(self._traces, self._live, self._changed) | {
            "now_s": np.array([self._now_s]),
            "last_extras": self._last_extras,
            "delayed_due_s": np.array([score.due_s for score in self._delayed]),
            "delayed_states": np.array([score.state for score in self._delayed]),
            "delayed_extras": np.array([score.extras for score in self._delayed]),
            "delayed_weights": np.array([score.weight for score in self._delayed]),
        }
        return versioned(_TRANSIENT_VERSION, saved | as_section("wild", self._wild_filter.save_transient()))

    def restore_transient(self, saved: Arrays) -> None:
        check_version(self, saved, _TRANSIENT_VERSION)
        restore_traces(self._traces, self._live, self._changed, saved)
        self._now_s = float(saved["now_s"][0])
        self._last_extras = saved["last_extras"].copy()
        columns = (
            saved["delayed_due_s"].tolist(),
            saved["delayed_states"].copy(),
            saved["delayed_extras"].copy(),
            saved["delayed_weights"].tolist(),
        )
        self._delayed = deque(map(_DelayedScore, *columns))
        self._wild_filter.restore_transient(section("wild", saved))
