"""Every-visit Monte Carlo control (Sutton and Barto 2018, chapter 5).

It is on-policy, or off-policy with ordinary or weighted importance sampling.
"""

from math import exp

import numpy as np
from numpy.random import Generator

from midstride.actors.linear import row_sums
from midstride.actors.nets.compiled import kernel
from midstride.actors.saved_state import as_section, check_version, section, versioned
from midstride.learners.learner import Learner
from midstride.learners.linear.discounts import Timing
from midstride.learners.linear.exploration import EpsilonSchedule, expected_value, target_probability
from midstride.learners.linear.tables import reset, restore_wild_filter
from midstride.learners.linear.traces import add, add_rows, drain, list_rows, row_set
from midstride.learners.saved_steps import restore_steps, save_steps
from midstride.learners.wild_values import WildValueFilter
from midstride.runtime.arrays import Array, Arrays, Weights
from midstride.runtime.experience import Transition

_MOST_STEPS = 5000
_MOST_HORIZONS = 10

_TRANSIENT_VERSION = 1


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
    """Update `q` towards the return from each step of an episode, last step first.

    Args:
        q: [features, actions].
        totals: [features, actions], the sum of the weights behind each mean.
        changed: the row set to which updated rows are added.
        states: [steps, active features].
        steps: [steps, 4]: the action, its probability under the behaviour policy, the reward, and γ.
        last_state: [active features]. Its value stands in for the rest of the return, unless the last γ is 0.
        target_epsilon: the ε of the policy whose values are learned.
        off_policy: whether to correct by importance sampling.
        weighted: weighted importance sampling, and not ordinary.
        step_size: the rate at which the means forget.
    """
    gain = expected_value(row_sums(q, last_state), target_epsilon)
    # Fixed before any update: a target policy that followed this episode's own return would inflate its ratio.
    ratios = np.ones(len(steps))
    if off_policy:
        for at in range(len(steps)):
            ratios[at] = target_probability(row_sums(q, states[at]), int(steps[at, 0]), target_epsilon) / steps[at, 1]
    ratio = 1.0
    for at in range(len(steps) - 1, -1, -1):
        action, reward, discount = int(steps[at, 0]), steps[at, 2], steps[at, 3]
        gain = reward + discount * gain
        weight = ratio if weighted else 1.0
        target = gain if weighted else ratio * gain
        if weight < 1e-200:
            return
        error = target - row_sums(q, states[at])[action]
        for row in states[at]:
            add(changed, row)
            totals[row, action] = (1 - step_size) * totals[row, action] + weight
            q[row, action] += weight / totals[row, action] * error / states.shape[1]
        ratio *= ratios[at]


class MonteCarlo(Learner):
    """Learns `q`, [features, actions], in place.

    Each value is a running mean of returns that forgets at `step_size`, so 0 gives the plain mean. With a
    `target_epsilon` it learns the values of that ε-greedy policy, from the probabilities that the actor recorded.

    Where a return is cut short (a time limit, a gap, or an episode that outlasts ten horizons or 5,000 steps), the
    present values stand in for the rest. A task with no resets therefore learns too.
    """

    train_s = 1e-6

    def __init__(
        self,
        q: Array,
        timing: Timing,
        step_size: float,
        epsilon: EpsilonSchedule,
        target_epsilon: float | None,
        weighted: bool,
    ) -> None:
        self.updates: int = 0
        self._q = q
        self._timing = timing
        self._step_size = step_size
        self._epsilon = epsilon
        self._target_epsilon = target_epsilon
        self._weighted = weighted
        self._totals = np.zeros(q.shape)
        self._changed = row_set(len(q))
        self._longest = min(_MOST_STEPS, _MOST_HORIZONS * timing.horizon_s / timing.period_s)
        self._episode: list[Transition] = []
        self._initial_row = q[0].copy()
        self._wild_filter = WildValueFilter(self._forget)

    @property
    def waiting(self) -> str:  # type: ignore[override]
        return "" if self.updates else "Monte Carlo learns when an episode ends"

    def observe(self, step: Transition) -> None:
        for sound in self._wild_filter.admit(step):
            self._collect(sound)
        self._epsilon.advance(step)

    def _forget(self) -> None:
        """Begin again, since an early reward has turned out to be wild."""
        reset(self._q, self._initial_row, self._changed)
        self._totals[:] = 0
        limit = self._wild_filter.rewards.limit
        wild = [index for index, step in enumerate(self._episode) if abs(step.reward) > limit]
        if wild:
            del self._episode[: wild[-1] + 1]

    def _collect(self, step: Transition) -> None:
        if self._episode and not step.follows:
            self._learn()
        self._episode.append(step)
        if step.next_choice is None or len(self._episode) >= self._longest:
            self._learn()

    def _learn(self) -> None:
        episode = self._episode
        self._episode = []
        steps = []
        for step in episode:
            _, discount, _ = self._timing.decays(step)
            steps.append((step.choice.action, exp(step.choice.log_probability), step.reward, discount))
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
        return self._wild_filter.gauges()

    def weights(self) -> Weights:
        return {"q": self._q, "_epsilon": self._epsilon.published}

    def changes(self) -> tuple[Array, Weights]:
        rows = drain(self._changed)
        return rows, {"q": self._q.take(rows, 0), "_epsilon": self._epsilon.published}

    def save(self) -> Arrays:
        progress = np.array([self.updates, self._epsilon.progress])
        return {"q": self._q, "totals": self._totals, "progress": progress, **self._wild_filter.save()}

    def restore(self, saved: Arrays) -> None:
        self._q[:] = saved["q"]
        self._totals[:] = saved.get("totals", 1.0)  # a TD agent may have begun the run
        restore_wild_filter(self._wild_filter, saved, self._q, self._initial_row)
        self.updates = int(saved["progress"][0])
        self._epsilon.seek(float(saved["progress"][1]))

    def save_transient(self) -> Arrays:
        saved = {"changed": list_rows(self._changed)} | as_section("episode", save_steps(self._episode))
        return versioned(_TRANSIENT_VERSION, saved | as_section("wild", self._wild_filter.save_transient()))

    def restore_transient(self, saved: Arrays) -> None:
        check_version(self, saved, _TRANSIENT_VERSION)
        add_rows(self._changed, saved["changed"])
        self._episode = restore_steps(section("episode", saved))
        self._wild_filter.restore_transient(section("wild", saved))
