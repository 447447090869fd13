"""AC-S (Degris, Pilarski and Sutton 2012): a linear critic and a Gaussian actor, with sparse accumulating traces.

Actions are in units of the initial σ. Four things keep it stable in any units, and when the learner lags the actor:

- The score is taken at the μ and σ that really drew the action, so its mean is zero however old they are. Beyond
  a lag of 5 updates it shrinks in proportion, so a backlog cannot carry the policy past its goal.
- The actor's steps use the TD error divided by its running root mean square.
- The critic's step never overshoots the error that it corrects.
- μ and log σ are drawn back to their bounds, beyond which they would drift with no gradient to return them.
"""

from collections import deque
from math import sqrt

import numpy as np
from numpy.random import Generator

from midstride.actors.linear import ActionScale, row_sums
from midstride.actors.nets.compiled import kernel
from midstride.learners.linear.discounts import Timing
from midstride.learners.linear.exploration import Boredom
from midstride.learners.linear.tables import reset, restore_screen
from midstride.learners.linear.traces import FIRST, STRENGTH, add, cut, decay, empty_traces, patch, row_set
from midstride.learners.wild_values import UNSCREENED, WildValueFilter
from midstride.runtime.arrays import Array, Arrays, Weights
from midstride.runtime.experience import Transition

_RATE, _SQUARE, _SEEN, _SIGMA = range(4)
"""Places in the statistics: reward per period, the mean squared error, its weight, and this episode's sum of σ's."""
_FORGETTING = 1e-3
_HARMLESS_LAG = 5
_KEPT_SIGMAS = 10_000


@kernel
def _feed(traces: Array, live: Array, state: Array, critic: float, score: Array, weight: float) -> None:
    """Add `critic` to the critic's trace, and `weight` times the score to the actor's.

    A column's trace is its line of `traces` times the strength.
    """
    for row in state:
        known = live[1, row] != 0
        place = add(live, row)
        strength, traces[STRENGTH, place] = traces[STRENGTH, place] * known, 1.0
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
    drawn: Array,
    reward: float,
    next_state: Array,
    periods: float,
    discount: float,
    fade: float,
    weight: float,
) -> None:
    """`limits` has the least and the most for each column's sum. `step_sizes` are α_v, α_u and α_r."""
    _feed(traces, live, state, 1.0, drawn, weight)
    error, slope = reward - statistics[_RATE] * periods, 0.0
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
    statistics[_SIGMA] += drawn[-2]
    critic_step = error / max(len(state) / step_sizes[0], slope)
    step = step_sizes[1] / len(state) * error / (sqrt(statistics[_SQUARE]) + 1e-300)
    for part in range(w.shape[1] // 2):  # the critic rides along with the first part
        mean, spread = np.uint32(1 + 2 * part), np.uint32(2 + 2 * part)
        critics, means, spreads = traces[FIRST], traces[FIRST + mean], traces[FIRST + spread]
        for place in range(live[0, -1]):
            row, strength = live[0, place], traces[STRENGTH, place]
            w[row, 0] += critic_step * strength * critics[place]
            w[row, mean] += step * strength * means[place]
            w[row, spread] += step * strength * spreads[place]
        critic_step = 0.0
    decay(traces, live, changed, discount, fade, 1.0, 0.0)
    sums = row_sums(w, state)
    for column in range(1, len(sums)):
        excess = sums[column] - min(limits[1, column], max(limits[0, column], sums[column]))
        if excess != 0:
            for row in state:
                w[row, column] -= excess / len(state)


class ActorCritic:
    """Learns `w`, laid out as `Gaussian` reads it, in place. `step_sizes` are the critic's, the actor's and r̄'s.

    With a delay in `timing`, the actor's trace is fed that much later, so it peaks when an action's effect shows.
    Checkpoints hold `sigmas`, the mean σ of each of the last 10,000 episodes as a share of the initial σ.
    """

    train_s = 8e-6
    _screen = UNSCREENED

    def __init__(
        self, w: Array, scale: ActionScale, timing: Timing, step_sizes: tuple[float, float, float], boredom: Boredom
    ) -> None:
        self.updates = 0
        self._w = w
        self._limits = np.zeros((2, w.shape[1]))
        self._limits[0, 1::2], self._limits[1, 1::2], self._limits[0, 2::2] = -scale.reach, scale.reach, scale.log_floor
        self._timing = timing
        self._step_sizes = np.array(step_sizes)
        self._boredom = boredom
        self._statistics = np.zeros(4)
        self._traces, self._live, self._changed = empty_traces(*w.shape), row_set(len(w)), row_set(len(w))
        self._unfed: deque[tuple[float, Array, Array, float]] = deque()
        self._now_s, self._began = 0.0, 0
        self._drawn = np.ones(2)
        self._sigmas: deque[float] = deque(maxlen=_KEPT_SIGMAS)
        self._initial_row = w[0].copy()
        self._screen = WildValueFilter(self._forget)

    def observe(self, step: Transition) -> None:
        for sound in self._screen.admit(step):
            self._learn(sound)

    def _forget(self) -> None:
        reset(self._w, self._initial_row, self._changed)
        self._statistics[[_RATE, _SQUARE, _SEEN]] = 0

    def _learn(self, step: Transition) -> None:
        if not step.follows:
            cut(self._live, self._changed)
            self._unfed.clear()
        elapsed_s, discount, fade = self._timing.decays(step)
        drawn = self._drawn = step.choice.extras
        lag = abs(self.updates - drawn.item(-1))
        weight = 1.0 if lag <= _HARMLESS_LAG else _HARMLESS_LAG / lag
        if self._timing.delay_s:
            self._unfed.append((self._now_s + self._timing.delay_s, step.state, drawn, weight))
            self._now_s, weight = self._now_s + elapsed_s, 0.0
            while self._unfed and self._unfed[0][0] <= self._now_s:
                _, state, score, late_weight = self._unfed.popleft()
                _feed(self._traces, self._live, state, 0.0, score, late_weight)
        _update(
            self._w,
            self._traces,
            self._live,
            self._changed,
            self._limits,
            self._statistics,
            self._step_sizes,
            step.state,
            drawn,
            self._boredom.reward(step),
            step.next_state,
            elapsed_s / self._timing.period_s,
            discount,
            fade,
            weight,
        )
        self.updates += 1
        if step.next_choice is None:
            self._sigmas.append(self._statistics[_SIGMA] / (self.updates - self._began))
            self._statistics[_SIGMA], self._began = 0.0, self.updates

    def train(self, rng: Generator) -> bool:
        return False

    def gauges(self) -> dict[str, float]:
        sigma = {"sigma": self._drawn[-2]} if len(self._drawn) > 2 else {}
        return sigma | self._screen.gauges()

    def weights(self) -> Weights:
        return {"w": self._w, "_updates": np.array([self.updates])}

    def changes(self) -> tuple[Array, Weights]:
        rows, values = patch(self._w, self._live, self._changed)
        return rows, {"w": values, "_updates": np.array([self.updates])}

    def save(self) -> Arrays:
        counts = {"updates": np.array([self.updates, self._began]), "visits": self._boredom.visits}
        own = {"w": self._w, "statistics": self._statistics, "sigmas": np.array(self._sigmas)}
        return own | counts | self._screen.save()

    def restore(self, saved: Arrays) -> None:
        self._w[:], self._statistics[:] = saved["w"], saved["statistics"]
        restore_screen(self._screen, saved, self._w[:, 0], self._initial_row[0])
        self._boredom.restore(saved["visits"])
        self.updates, self._began = saved["updates"].tolist()
        self._sigmas.extend(saved["sigmas"].tolist())
