import numpy as np
import pytest

from midstride.runtime.experience import Choice

from support.linear_agents import active, agent, step

FIRST, SECOND = Choice(1, hold=2), Choice(1, hold=2, held=1)


@pytest.fixture
def made():
    return agent("temporl", max_hold=4, step_size=1.0, epsilon=0.0)


def holds_of_action_1(made):
    return made.learner.weights()["skip"][:2, 4:].tolist()


def test_every_part_of_a_hold_bootstraps_from_q(made):
    weights = made.learner.weights()
    weights["q"][2], weights["skip"][2] = (16, 0), 1000
    made.learner.observe(step(0, FIRST, 1, 1, SECOND))
    made.learner.observe(step(1, SECOND, 2, 2, 0))
    assert weights["q"][:2, 1] == pytest.approx([1, 10])
    np.testing.assert_allclose(holds_of_action_1(made), [[1, 1 + 2 / 2 + 16 / 4, 0, 0], [10, 0, 0, 0]])


@pytest.mark.parametrize(("terminated", "longer"), [(True, 1), (False, 0)])
def test_termination_teaches_every_longer_hold(made, terminated, longer):
    made.learner.observe(step(0, FIRST, 0, 1, SECOND))
    made.learner.observe(step(1, SECOND, -2, 2, None, terminated=terminated))
    np.testing.assert_allclose(holds_of_action_1(made), [[0, -1, -longer, -longer], [-2, *[-2 * longer] * 3]])


def test_a_gap_splits_a_hold(made):
    made.learner.observe(step(0, FIRST, 0, 1, SECOND))
    made.learner.observe(step(1, SECOND, 2, 2, 0, follows=False))
    assert holds_of_action_1(made) == [[0, 0, 0, 0], [2, 0, 0, 0]]


def test_lengths_are_world_time(made):
    made.learner.observe(step(0, FIRST, 3, 1, 0, seconds=2.0))
    assert holds_of_action_1(made)[0] == [3, 3, 0, 0]


def test_evaluation_takes_the_longest_of_equal_holds(made):
    weights = made.learner.weights()
    weights["q"][0, 1], weights["skip"][0, 4:] = 1, (0.3, 0.1 + 0.2, 0.3, 0.2)
    assert made.greedy.choose(weights, active(0), np.random.default_rng(0))[:3] == (1, 0, 3)
