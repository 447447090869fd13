"""Every-visit Monte Carlo control: on-policy, or off-policy with ordinary or weighted importance sampling."""

from itertools import takewhile
from math import exp

import numpy as np
from numpy.random import Generator

from midstride.actors.linear import row_sums
from midstride.actors.nets.compiled import kernel
from midstride.learners.linear.discounts import Timing
from midstride.learners.linear.exploration import Schedule, expected_value, target_probability
from midstride.learners.linear.tables import reset, restore_screen
from midstride.learners.linear.traces import add, drain, row_set
from midstride.learners.wild_values import UNSCREENED, WildValueFilter
from midstride.runtime.arrays import Array, Arrays, Weights
from midstride.runtime.experience import Transition

_MOST_STEPS = 5000
_MOST_HORIZONS = 10


@kernel
def _learn_backwards(
    q: Array,
    totals: Array,
    changed: Array,
    states: Array,
    steps: Array,
    last_state: Array,
    target_epsilon: float,
    off_policy: bool,
    weighted: bool,
    step_size: float,
) -> None:
    """A row of `steps` is the action, its behaviour probability, the reward and the discount."""
    gain = expected_value(row_sums(q, last_state), target_epsilon)
    # Fixed before any update: a target policy that followed this episode's own return would inflate its ratio.
    ratio, ratios = 1.0, np.ones(len(steps))
    for at in range(len(steps) if off_policy else 0):
        ratios[at] = target_probability(row_sums(q, states[at]), int(steps[at, 0]), target_epsilon) / steps[at, 1]
    for at in range(len(steps) - 1, -1, -1):
        action, reward, discount = int(steps[at, 0]), steps[at, 2], steps[at, 3]
        gain = reward + discount * gain
        weight, target = (ratio, gain) if weighted else (1.0, ratio * gain)
        if weight < 1e-200:
            return
        error = target - row_sums(q, states[at])[action]
        for row in states[at]:
            add(changed, row)
            totals[row, action] = (1 - step_size) * totals[row, action] + weight
            q[row, action] += weight / totals[row, action] * error / states.shape[1]
        ratio *= ratios[at]


class MonteCarlo:
    """Learns `q`, of a row for each feature and a column for each action, in place.

    Each value is a running mean of returns that forgets at `step_size`, so 0 gives the plain mean. With a
    `target_epsilon` it learns the values of that ε-greedy policy, from the probabilities that the actor recorded.

    Where a return is cut short (a time limit, a gap, or an episode that outlasts ten horizons or 5,000 steps), the
    present values stand in for the rest. A task with no resets therefore learns too.
    """

    train_s = 1e-6
    _screen = UNSCREENED

    def __init__(
        self,
        q: Array,
        timing: Timing,
        step_size: float,
        epsilon: Schedule,
        target_epsilon: float | None,
        weighted: bool,
    ) -> None:
        self.updates = 0
        self._q = q
        self._timing = timing
        self._step_size = step_size
        self._epsilon = epsilon
        self._target_epsilon = target_epsilon
        self._weighted = weighted
        self._totals, self._changed = np.zeros(q.shape), row_set(len(q))
        self._longest = min(_MOST_STEPS, _MOST_HORIZONS * timing.horizon_s / timing.period_s)
        self._episode: list[Transition] = []
        self._initial_row = q[0].copy()
        self._screen = WildValueFilter(self._forget)

    @property
    def waiting(self) -> str:
        return "" if self.updates else "Monte Carlo learns when an episode ends"

    def observe(self, step: Transition) -> None:
        for sound in self._screen.admit(step):
            self._collect(sound)
        self._epsilon.advance(step)

    def _forget(self) -> None:
        reset(self._q, self._initial_row, self._changed)
        self._totals[:] = 0
        limit = self._screen.rewards.limit
        self._episode = list(takewhile(lambda step: abs(step.reward) <= limit, reversed(self._episode)))[::-1]

    def _collect(self, step: Transition) -> None:
        if self._episode and not step.follows:
            self._learn()
        self._episode.append(step)
        if step.next_choice is None or len(self._episode) >= self._longest:
            self._learn()

    def _learn(self) -> None:
        episode, self._episode = self._episode, []
        steps = [(s.choice.action, exp(s.choice.log_probability), s.reward, self._timing.decays(s)[1]) for s in episode]
        _learn_backwards(
            self._q,
            self._totals,
            self._changed,
            np.array([step.state for step in episode]),
            np.array(steps),
            episode[-1].next_state,
            self._epsilon.value if self._target_epsilon is None else self._target_epsilon,
            self._target_epsilon is not None,
            self._weighted,
            self._step_size,
        )
        self.updates += len(episode)

    def train(self, rng: Generator) -> bool:
        return False

    def gauges(self) -> dict[str, float]:
        return self._screen.gauges()

    def weights(self) -> Weights:
        return {"q": self._q, "_epsilon": self._epsilon.published}

    def changes(self) -> tuple[Array, Weights]:
        rows = drain(self._changed)
        return rows, {"q": self._q.take(rows, 0), "_epsilon": self._epsilon.published}

    def save(self) -> Arrays:
        progress = np.array([self.updates, self._epsilon.progress])
        return {"q": self._q, "totals": self._totals, "progress": progress, **self._screen.save()}

    def restore(self, saved: Arrays) -> None:
        self._q[:], self._totals[:] = saved["q"], saved.get("totals", 1.0)  # a TD agent may have begun the run
        restore_screen(self._screen, saved, self._q, self._initial_row)
        self.updates = int(saved["progress"][0])
        self._epsilon.seek(float(saved["progress"][1]))
