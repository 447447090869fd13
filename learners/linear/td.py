"""SARSA, Expected SARSA and Q-learning, with replacing traces, over tables or tiles.

They differ in the target alone: the value of the next action taken, or its mean under an ε-greedy target policy, of
which Q-learning's is greedy. With a target policy, traces also decay by min(1, π/b), which for Q-learning cuts them
at each exploratory action.
"""

from math import exp

import numpy as np
from numpy.random import Generator

from midstride.actors.linear import row_sums
from midstride.actors.nets.compiled import kernel
from midstride.learners.linear.discounts import Timing
from midstride.learners.linear.exploration import Boredom, Schedule, expected_value, target_probability
from midstride.learners.linear.tables import reset, restore_screen
from midstride.learners.linear.traces import AGE, FIRST, STRENGTH, add, cut, decay, empty_traces, patch, row_set
from midstride.learners.wild_values import UNSCREENED, WildValueFilter
from midstride.runtime.arrays import Array, Arrays, Weights
from midstride.runtime.experience import Transition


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
    fade: float,
    elapsed_s: float,
    delay_s: float,
) -> None:
    """`next_action` is -1 at an episode's end, and `discount` is 0 if it terminated."""
    next_values = row_sums(q, next_state)
    onward = next_values[next_action] if sampled and next_action >= 0 else expected_value(next_values, target_epsilon)
    error = reward + discount * onward
    for row in state:
        error -= q[row, action]
    if next_action >= 0 and not sampled:
        discount *= min(1.0, target_probability(next_values, next_action, target_epsilon) / next_probability)
    for row in state:  # a row's trace is for its last action only
        place = add(live, row)
        traces[STRENGTH, place], traces[AGE, place], traces[FIRST, place] = 1.0, 0.0, action
    step, strengths, actions = step_size / len(state) * error, traces[STRENGTH], traces[FIRST]
    for place in range(live[0, -1]):
        q[live[0, place], np.uint32(np.int64(actions[place]))] += step * strengths[place]
    decay(traces, live, changed, discount, fade, elapsed_s, delay_s)


class TemporalDifference:
    """Learns `q`, of a row for each feature and a column for each action, in place.

    `sampled` selects SARSA. Otherwise the target policy has `target_epsilon`, or with None the behaviour's ε.

    With a delay in `timing`, a trace keeps its height until the delay has passed. It cannot start from nothing as a
    policy's does, since an action value that its own error does not reach grows without bound.
    """

    train_s = 5e-6
    _screen = UNSCREENED

    def __init__(
        self,
        q: Array,
        timing: Timing,
        step_size: float,
        epsilon: Schedule,
        boredom: Boredom,
        sampled: bool,
        target_epsilon: float | None,
    ) -> None:
        self.updates = 0
        self._q = q
        self._timing = timing
        self._step_size = step_size
        self._epsilon = epsilon
        self._boredom = boredom
        self._sampled = sampled
        self._target_epsilon = target_epsilon
        self._traces, self._live, self._changed = empty_traces(len(q), 1), row_set(len(q)), row_set(len(q))
        self._initial_row = q[0].copy()
        self._screen = WildValueFilter(self._forget)

    def observe(self, step: Transition) -> None:
        for sound in self._screen.admit(step):
            self._learn(sound)
        self._epsilon.advance(step)

    def _forget(self) -> None:
        reset(self._q, self._initial_row, self._changed)

    def _learn(self, step: Transition) -> None:
        if not step.follows:
            cut(self._live, self._changed)
        elapsed_s, discount, fade = self._timing.decays(step)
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
            fade,
            elapsed_s,
            self._timing.delay_s,
        )
        self.updates += 1

    def train(self, rng: Generator) -> bool:
        return False

    def gauges(self) -> dict[str, float]:
        return self._screen.gauges()

    def weights(self) -> Weights:
        return {"q": self._q, "_epsilon": self._epsilon.published}

    def changes(self) -> tuple[Array, Weights]:
        rows, values = patch(self._q, self._live, self._changed)
        return rows, {"q": values, "_epsilon": self._epsilon.published}

    def save(self) -> Arrays:
        progress = np.array([self.updates, self._epsilon.progress])
        return {"q": self._q, "visits": self._boredom.visits, "progress": progress, **self._screen.save()}

    def restore(self, saved: Arrays) -> None:
        self._q[:] = saved["q"]
        restore_screen(self._screen, saved, self._q, self._initial_row)
        self._boredom.restore(saved.get("visits", np.empty(0)))  # Monte Carlo may have begun the run
        self.updates = int(saved["progress"][0])
        self._epsilon.seek(float(saved["progress"][1]))
