import math

import pytest

from midstride.runtime.experience import Choice

from support.linear_agents import agent, problem, step


def test_on_policy_values_are_mean_discounted_returns():
    learner = agent("monte-carlo", step_size=0).learner
    for reward in (4, 8):
        learner.observe(step(0, 0, 1, 1, 1, follows=False))
        learner.observe(step(1, 1, reward, 2, None, terminated=True))
    q = learner.weights()["q"]
    assert (q[0, 0], q[1, 1]) == pytest.approx((4, 6))


@pytest.mark.parametrize(("sampling", "value"), [("ordinary", (2 * 3 + 2 / 3 * 9) / 2), ("weighted", 12 / (2 + 2 / 3))])
def test_importance_sampling_uses_the_recorded_probabilities(sampling, value):
    keys = {"step_size": 0, "sampling": sampling, "target_epsilon": 1}
    learner = agent("monte-carlo", problem(horizon_s=math.inf), **keys).learner
    for action, probability, reward in [(0, 0.25, 3), (1, 0.75, 9)]:
        second = Choice(action, math.log(probability))
        learner.observe(step(0, Choice(0, math.log(0.1)), 0, 1, second, follows=False))
        learner.observe(step(1, second, reward, 2, None, terminated=True))
    assert learner.weights()["q"][:2].ravel() == pytest.approx([value, 0, 3, 9])


def test_a_return_never_crosses_a_gap():
    learner = agent("monte-carlo", step_size=0, initial_value=2).learner
    learner.observe(step(0, 0, 1, 1, 0))
    learner.observe(step(3, 0, 100, 4, None, terminated=True, follows=False))
    assert learner.weights()["q"][0, 0] == pytest.approx(1 + 0.5 * 2)


def test_a_task_with_no_resets_learns():
    learner = agent("monte-carlo", problem(1)).learner
    for _ in range(300):
        learner.observe(step(0, 0, 1, 0, 0))
    assert learner.weights()["q"][0, 0] == pytest.approx(2, abs=0.01)


def test_an_episode_is_weighed_by_the_target_policy_from_before_it():
    learner = agent("monte-carlo", problem(horizon_s=math.inf), step_size=0, sampling="ordinary").learner
    second = Choice(1, math.log(0.5))
    learner.observe(step(0, 0, 0, 1, second))
    learner.observe(step(1, second, 3, 2, None, terminated=True))
    assert learner.weights()["q"][0, 0] == pytest.approx(3)  # the tie gives π = ½; afterwards π would be 1
