import math
from collections import deque

import numpy as np
import pytest
from scipy.stats import norm

from midstride.runtime.arrays import snapshot
from midstride.runtime.experience import Choice

from support.linear_agents import active, agent, problem, step

LINE = [[-4], [4]]


def drew(noise):
    return Choice(np.zeros(1, np.float32), extras=np.array([0.0, noise, noise**2 - 1, 1.0, 0.0]))


def test_one_step_by_hand():
    learner = agent("actor-critic", problem(LINE, active=2), critic_step_size=0.5).learner
    learner.observe(step([0, 1], drew(0.5), 3, [2, 3], drew(0)))
    # The first error is its own root mean square, so the actor steps by 0.1/2 of a − μ and of (a − μ)² − σ².
    np.testing.assert_allclose(learner.weights()["w"][:3], [[0.75, 0.025, -0.0375]] * 2 + [[0, 0, 0]])


def test_correlated_noise_has_the_conditional_density_and_its_gradient():
    made, rng = agent("actor-critic", problem(LINE), sigma=1, noise_time="3s"), np.random.default_rng(0)
    w, kept = made.learner.weights()["w"], math.exp(-1 / 3)
    w[:2, 1:] = [[0.3, -0.5], [-0.2, -0.9]]
    first, second = (made.policy.choose(made.learner.weights(), active(state), rng) for state in (0, 1))

    noise = (first.action.item() - w[0, 1]) / math.exp(w[0, 2])

    def density(w):
        sigma = math.exp(w[1, 2])
        return norm.logpdf(second.action.item(), w[1, 1] + sigma * kept * noise, sigma * math.sqrt(1 - kept**2))

    assert second.log_probability == pytest.approx(density(w), abs=1e-5)
    nudges = 1e-6 * np.eye(w.size).reshape(-1, *w.shape)
    gradient = np.array([(density(w + nudge) - density(w - nudge)) / 2e-6 for nudge in nudges]).reshape(w.shape)
    np.testing.assert_allclose(second.extras[:3], gradient[1] * math.exp(2 * -0.9) * math.sqrt(1 - kept**2), atol=1e-5)


def test_noise_keeps_its_size_and_forgets_at_the_noise_time():
    made, rng = agent("actor-critic", problem(LINE), sigma=0.5, noise_time="4s"), np.random.default_rng(0)
    actions = np.array([made.policy.choose(made.learner.weights(), active(0), rng).action[0] for _ in range(20_000)])
    assert actions.std() == pytest.approx(0.5, rel=0.05)
    assert np.corrcoef(actions[4:], actions[:-4])[0, 1] == pytest.approx(1 / math.e, abs=0.04)


def track(best, low, high, unit=1.0, lag=0, delay=0, steps=6000, **keys):
    """Learn one action in one state, from rewards `delay` steps late, with the learner `lag` steps behind."""
    made, rng = agent("actor-critic", problem([low, high]), **keys), np.random.default_rng(0)
    backlog, landing, means = deque(), deque([np.zeros(len(low))] * delay), []
    choice = made.policy.choose(made.learner.weights(), active(0), rng)
    for _ in range(steps):
        weights = made.learner.weights()
        after = made.policy.choose(weights, active(0), rng)
        landing.append(choice.action)
        backlog.append(step(0, choice, -unit * np.abs(landing.popleft() - best).sum(), 0, after))
        choice = after
        if len(backlog) > lag:
            made.learner.observe(backlog.popleft())
        means.append(made.greedy.choose(weights, active(0), rng).action)
    return np.array(means)


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_learns_in_any_units(unit):
    means = track([1300, 7], [1000, 7], [2000, 7], unit)
    assert means[-500:, 0].mean() == pytest.approx(1300, abs=15)


def test_a_long_backlog_does_not_throw_the_policy_past_its_goal():
    means = track(1, [-4], [4], lag=500, steps=12_000)
    assert means.max() < 2 and np.abs(means[-2000:] - 1).mean() < 0.1


def test_a_delayed_trace_reaches_a_late_effect_that_a_plain_one_misses():
    plain, delayed = (track(1, [-4], [4], delay=20, trace="1s", trace_delay=late) for late in ("0s", "20s"))
    assert np.abs(delayed[-500:] - 1).mean() < 0.1 < np.abs(plain[-500:] - 1).mean()


def test_average_reward_is_per_second_and_keeps_values_bounded():
    task = problem(LINE, horizon_s=math.inf)
    learner = agent("actor-critic", task, average_reward_step_size=0.05, critic_step_size=0.1).learner
    for seconds in np.random.default_rng(0).uniform(0.5, 2, 2000):
        learner.observe(step(0, drew(1), 5 * seconds, 0, drew(1), seconds=seconds))
    saved = snapshot(learner.save())
    assert saved["statistics"][0] == pytest.approx(5)
    assert abs(saved["w"][0, 0]) < 50
