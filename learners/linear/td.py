"""SARSA, Expected SARSA and Q-learning over tables or tiles (Sutton and Barto 2018, chapters 6 and 12).

They differ in the target alone: the value of the next action taken, or its mean under an ε-greedy target policy, of
which Q-learning's is greedy. Eligibility traces are replacing (Singh and Sutton 1996). With a target policy π and a
behaviour policy b, they also decay by min(1, π/b), as in Retrace (Munos et al. 2016). For Q-learning, that cuts them
at each exploratory action.
"""

from math import exp

import numpy as np
from numpy.random import Generator

from midstride.actors.linear import row_sums
from midstride.actors.nets.compiled import kernel
from midstride.actors.saved_state import as_section, check_version, section, versioned
from midstride.learners.learner import Learner
from midstride.learners.linear.discounts import Timing
from midstride.learners.linear.exploration import Boredom, EpsilonSchedule, expected_value, target_probability
from midstride.learners.linear.tables import reset, restore_wild_filter
from midstride.learners.linear.traces import (
    AGE,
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

_TRANSIENT_VERSION = 1


@kernel
def _update(
    q: Array,
    traces: Array,
    live: Array,
    changed: Array,
    state: Array,
    action: int,
    reward: float,
    next_state: Array,
    next_action: int,
    next_probability: float,
    sampled: bool,
    target_epsilon: float,
    step_size: float,
    discount: float,
    trace_decay: float,
    elapsed_s: float,
    delay_s: float,
) -> None:
    """One TD(λ) update of `q`, in place.

    Args:
        q: [features, actions].
        traces, live, changed: see `learners.linear.traces`. The learner's line holds each row's last action.
        state, next_state: the indices of the active features.
        next_action: -1 at an episode's end.
        next_probability: of `next_action`, under the behaviour policy.
        sampled: bootstrap from `next_action`, as SARSA does, and not from the target policy's mean.
        target_epsilon: the target policy's ε.
        step_size: α, shared among the active features.
        discount, trace_decay: this step's γ, which is 0 if it terminated, and its λ.
        elapsed_s, delay_s: this step's duration, and the age up to which λ does not apply to a trace.
    """
    next_values = row_sums(q, next_state)
    onward = next_values[next_action] if sampled and next_action >= 0 else expected_value(next_values, target_epsilon)
    error = reward + discount * onward
    for row in state:
        error -= q[row, action]
    if next_action >= 0 and not sampled:
        discount *= min(1.0, target_probability(next_values, next_action, target_epsilon) / next_probability)
    for row in state:  # a row's trace is for its last action only
        place = add(live, row)
        traces[STRENGTH, place] = 1.0
        traces[AGE, place] = 0.0
        traces[FIRST, place] = action
    step = step_size / len(state) * error
    strengths, actions = traces[STRENGTH], traces[FIRST]
    # An unsigned index spares numba its check for negative ones.
    for place in range(live[0, -1]):
        q[live[0, place], np.uint32(np.int64(actions[place]))] += step * strengths[place]
    decay(traces, live, changed, discount, trace_decay, elapsed_s, delay_s)


class TemporalDifference(Learner):
    """Learns `q`, [features, actions], in place.

    `sampled` selects SARSA. Otherwise the target policy has `target_epsilon`, or with None the behaviour's ε.

    With a delay in `timing`, a trace keeps its height until the delay has passed. It cannot start from nothing as a
    policy's does, since an action value that its own error does not reach grows without bound.
    """

    train_s = 5e-6

    def __init__(
        self,
        q: Array,
        timing: Timing,
        step_size: float,
        epsilon: EpsilonSchedule,
        boredom: Boredom,
        sampled: bool,
        target_epsilon: float | None,
    ) -> None:
        self.updates: int = 0
        self._q = q
        self._timing = timing
        self._step_size = step_size
        self._epsilon = epsilon
        self._boredom = boredom
        self._sampled = sampled
        self._target_epsilon = target_epsilon
        self._traces = empty_traces(len(q), 1)
        self._live = row_set(len(q))
        self._changed = row_set(len(q))
        self._initial_row = q[0].copy()
        self._wild_filter = WildValueFilter(self._forget)

    def observe(self, step: Transition) -> None:
        for sound in self._wild_filter.admit(step):
            self._learn(sound)
        self._epsilon.advance(step)

    def _forget(self) -> None:
        """Begin again, since an early reward has turned out to be wild."""
        reset(self._q, self._initial_row, self._changed)

    def _learn(self, step: Transition) -> None:
        if not step.follows:
            cut(self._live, self._changed)
        elapsed_s, discount, trace_decay = self._timing.decays(step)
        after = step.next_choice
        _update(
            self._q,
            self._traces,
            self._live,
            self._changed,
            step.state,
            int(step.choice.action),
            self._boredom.reward(step),
            step.next_state,
            -1 if after is None else int(after.action),
            1.0 if after is None or after.held else exp(after.log_probability),
            self._sampled,
            self._epsilon.value if self._target_epsilon is None else self._target_epsilon,
            self._step_size,
            discount,
            trace_decay,
            elapsed_s,
            self._timing.delay_s,
        )
        self.updates += 1

    def train(self, rng: Generator) -> bool:
        return False

    def gauges(self) -> dict[str, float]:
        return self._wild_filter.gauges()

    def weights(self) -> Weights:
        return {"q": self._q, "_epsilon": self._epsilon.published}

    def changes(self) -> tuple[Array, Weights]:
        rows, values = changed_rows(self._q, self._live, self._changed)
        return rows, {"q": values, "_epsilon": self._epsilon.published}

    def save(self) -> Arrays:
        progress = np.array([self.updates, self._epsilon.progress])
        return {"q": self._q, "visits": self._boredom.visits, "progress": progress, **self._wild_filter.save()}

    def restore(self, saved: Arrays) -> None:
        self._q[:] = saved["q"]
        restore_wild_filter(self._wild_filter, saved, self._q, self._initial_row)
        self._boredom.restore(saved.get("visits", np.empty(0)))  # Monte Carlo may have begun the run
        self.updates = int(saved["progress"][0])
        self._epsilon.seek(float(saved["progress"][1]))

    def save_transient(self) -> Arrays:
        saved = save_traces(self._traces, self._live, self._changed)
        return versioned(_TRANSIENT_VERSION, saved | as_section("wild", self._wild_filter.save_transient()))

    def restore_transient(self, saved: Arrays) -> None:
        check_version(self, saved, _TRANSIENT_VERSION)
        restore_traces(self._traces, self._live, self._changed, saved)
        self._wild_filter.restore_transient(section("wild", saved))
