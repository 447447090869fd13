import math
from itertools import pairwise

import numpy as np
import pytest

from midstride.learners.linear.exploration import EpsilonSchedule
from midstride.runtime.errors import BadInput
from midstride.runtime.experience import Choice

from support.linear_agents import HALVING, active, agent, problem, step


def learner_of(kind, task=None, **keys):
    learner = agent(kind, task, **{"step_size": 0.5, "trace": "0s", **keys}).learner
    return learner, learner.weights()["q"]


@pytest.mark.parametrize(
    ("kind", "keys", "onward"),
    [
        ("sarsa", {}, 4),
        ("q-learning", {}, 8),
        ("expected-sarsa", {"epsilon": 0.5}, 7),
        ("expected-sarsa", {"epsilon": 0.5, "target_epsilon": 1}, 6),
    ],
)
def test_targets(kind, keys, onward):
    learner, q = learner_of(kind, **keys)
    q[0], q[1] = (2, 0), (4, 8)
    learner.observe(step(0, 0, 1, 1, 0))
    assert q[0] == pytest.approx([2 + 0.5 * (1 + 0.5 * onward - 2), 0])


@pytest.mark.parametrize(("terminated", "value"), [(True, 0.5), (False, 2.5)])
def test_only_termination_stops_bootstrapping(terminated, value):
    learner, q = learner_of("sarsa")
    q[1] = 8
    learner.observe(step(0, 0, 1, 1, None, terminated=terminated))
    assert q[0, 0] == pytest.approx(value)


@pytest.mark.parametrize(
    ("keys", "seconds", "follows", "credit"),
    [
        ({}, 1.0, True, 1 / 4),
        ({}, 2.0, True, 1 / 16),
        ({"by_clock": False}, 2.0, True, 1 / 4),
        ({"trace_delay": "1s"}, 1.0, True, 1 / 2),
        ({}, 1.0, False, 0),
    ],
)
def test_traces_decay_with_the_clock_and_are_cut_at_gaps(keys, seconds, follows, credit):
    learner, q = learner_of("sarsa", trace=f"{HALVING}s", **keys)
    learner.observe(step(0, 0, 0, 1, 0, seconds=seconds))
    learner.observe(step(1, 0, 2, 2, 0, follows=follows))
    assert q[:2, 0] == pytest.approx([credit, 1])


@pytest.mark.parametrize(("taken", "credit"), [(0, 1 / 4), (1, 0)])
def test_q_learning_cuts_traces_at_an_exploratory_action(taken, credit):
    learner, q = learner_of("q-learning", trace=f"{HALVING}s")
    q[1, 1] = -1
    learner.observe(step(0, 0, 0, 1, Choice(taken, math.log(0.5))))
    learner.observe(step(1, taken, 2, 2, 0))
    assert q[0, 0] == pytest.approx(credit)


def test_sparse_traces_match_dense_sarsa_and_patches_rebuild_the_table():
    rng = np.random.default_rng(1)
    learner, q = learner_of("sarsa", problem(3, 200, 4, horizon_s=10), trace="2s", step_size=0.2)
    dense, trace, copy = np.zeros((3, 200, 3))
    visits = [(np.arange(4) * 50 + rng.integers(50, size=4), int(rng.integers(3))) for _ in range(501)]
    for at, ((state, action), (after, next_action)) in enumerate(pairwise(visits)):
        reward, seconds = rng.normal(), rng.uniform(0.5, 1.5)
        learner.observe(step(state, action, reward, after, next_action, seconds=seconds))
        discount = math.exp(-seconds / 10)
        error = reward + discount * dense[after, next_action].sum() - dense[state, action].sum()
        trace[state] = np.eye(3)[action]
        dense += 0.2 / 4 * error * trace
        trace *= discount * math.exp(-seconds / 2)
        if at % 3 == 1:
            rows, tables = learner.changes()
            copy[rows] = tables["q"]
            assert len(set(rows)) < 80
    assert np.abs(dense).max() > 0.2
    np.testing.assert_allclose(q, dense, atol=1e-3)
    np.testing.assert_array_equal(copy, q)


def test_boredom_fades_with_the_root_of_time_spent_and_survives_a_checkpoint():
    learner, q = learner_of("q-learning", step_size=1, boredom=6)
    assert q == pytest.approx(6 * HALVING)
    q[1] = 0
    for _ in range(4):
        learner.observe(step(0, 0, 0, 1, 0))
    assert q[0, 0] == pytest.approx(6 / 2)
    resumed, q = learner_of("q-learning", step_size=1, boredom=6)
    resumed.restore(learner.save())
    resumed.observe(step(0, 0, 0, 1, 0, seconds=5.0))
    assert q[0, 0] == pytest.approx(5 * 6 / 3)


def test_schedules_count_episodes_or_seconds():
    by_episode, by_time = EpsilonSchedule(1, 0.2, 4), EpsilonSchedule(1, 0.2, 4, in_seconds=True)
    for schedule in (by_episode, by_time):
        schedule.advance(step(0, 0, 0, 1, 0))
        schedule.advance(step(1, 0, 0, 2, None))
    assert (by_episode.value, by_time.value) == pytest.approx((0.8, 0.6))
    by_time.advance(step(0, 0, 0, 1, 0, seconds=9.0))
    assert by_time.published.tolist() == [0.2]


def test_epsilon_greedy_shares_ties_and_reports_its_true_probabilities():
    made, rng = agent("sarsa", problem(4), epsilon=0.4), np.random.default_rng(0)
    weights = made.learner.weights()
    weights["q"][0] = (1, 0, 1, 0)
    choices = [made.policy.choose(weights, active(0), rng) for _ in range(60_000)]
    expected = [0.4, 0.1, 0.4, 0.1]
    assert np.bincount([it.action for it in choices]) / len(choices) == pytest.approx(expected, abs=0.01)
    assert all(math.isclose(math.exp(it.log_probability), expected[it.action]) for it in choices)
    assert {made.greedy.choose(weights, active(0), rng).action for _ in range(100)} == {0, 2}


def test_held_exploration_is_heavy_tailed_and_keeps_its_share_of_time():
    made, rng = agent("sarsa", epsilon=0.4, noise_time="5s"), np.random.default_rng(0)
    weights = made.learner.weights()
    weights["q"][0, 0] = 1
    choices = [made.policy.choose(weights, active(0), rng) for _ in range(50_000)]
    holds = np.array([it.hold for it in choices if it.action == 1])
    assert holds.sum() / sum(it.hold for it in choices) == pytest.approx(0.2, abs=0.015)
    assert np.median(holds) <= 3 and 50 < holds.max() <= 101


@pytest.mark.parametrize(
    ("kind", "task", "keys", "words"),
    [
        ("sarsa", problem([[-1], [1]]), {}, "needs Discrete"),
        ("actor-critic", problem(), {}, "bounded Box"),
        ("actor-critic", problem([[-1], [1]]), {"sigma": [1, 2]}, "2 numbers for 1"),
        ("actor-critic", problem([[-1], [1]]), {"min_sigma": 3}, "above agent.sigma"),
        ("sarsa", problem(features=10**9), {}, "fewer tiles"),
        ("sarsa", problem(), {"noise_time": "inf"}, "Shorten"),
        ("monte-carlo", problem(), {"sampling": "weighted", "noise_time": "1s"}, "every action"),
    ],
)
def test_misfits_are_refused(kind, task, keys, words):
    with pytest.raises(BadInput, match=words):
        agent(kind, task, **keys)


@pytest.mark.parametrize("keys", [{"final_epsilon": 0}, {"epsilon_episodes": 5}, {"target_epsilon": 0}])
def test_keys_that_would_do_nothing_are_refused(keys):
    with pytest.raises(ValueError, match="epsilon"):
        agent("sarsa", **keys)
