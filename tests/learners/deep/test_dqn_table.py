"""DQN over a Discrete observation, where it keeps a table."""

import numpy as np
import pytest
from gymnasium.spaces import Discrete

import midstride
from midstride import BadInput, Choice, Problem, Transition

QUIET = {"clock": "virtual", "quiet": True}
GRID = Problem(4, Discrete(2), 0.1, 1.0, discrete_observations=True, one_hot=True)


def test_a_step_changes_only_its_own_value():
    rng = np.random.default_rng(0)
    learner = midstride.builtin_agent("dqn", GRID, rng, warmup=0).make_learner()
    here, there = np.eye(4, dtype=np.float32)[:2]
    step = Transition(here, Choice(1), -3.0, 0.1, there, None, terminated=True, follows=False)
    for _ in range(200):
        learner.observe(step)
        while learner.train(rng):
            pass
    expected = np.full((4, 2), 10)
    expected[0, 1] = -1  # the reward, in units of its own size
    values = learner.weights()["values"]
    assert values[:8].reshape(4, 2) == pytest.approx(expected, abs=1e-5)
    assert not values[8:].any()


def test_noisy_rewards_are_averaged():
    rng = np.random.default_rng(0)
    learner = midstride.builtin_agent("dqn", GRID, rng, warmup=0).make_learner()
    here = np.eye(4, dtype=np.float32)[0]
    for reward in [-1.0, -1.0, -1.0, 1.0] * 250:
        learner.observe(Transition(here, Choice(0), reward, 0.1, here, None, terminated=True, follows=False))
        while learner.train(rng):
            pass
    assert learner.weights()["values"][0] == pytest.approx(-0.5, abs=0.08)


@pytest.mark.parametrize(
    ("keys", "table"),
    [({}, True), ({"agent.hidden": [16]}, False), ({"perception.history": 2}, False), ({"agent.table": False}, False)],
)
def test_a_table_is_the_default_only_for_a_plain_discrete_observation(keys, table):
    agent = midstride.run("FrozenLake-v1", steps=1, out=False, set=keys, **QUIET).experiment.agent
    assert (agent.table, agent.hidden == ()) == (table, table)


def test_a_table_over_a_vector_is_refused():
    with pytest.raises(BadInput, match="just a Discrete observation"):
        midstride.run("CartPole-v1", steps=1, out=False, set={"agent.table": True}, **QUIET)


def test_it_finds_a_reward_that_random_play_seldom_does(tmp_path):
    midstride.run("FrozenLake-v1", steps=2500, out=tmp_path, set={"world.options.is_slippery": False}, **QUIET)
    assert midstride.eval(tmp_path, episodes=1, quiet=True).mean_return == 1


@pytest.mark.slow
def test_taxi_is_solved(tmp_path):
    midstride.run("Taxi-v4", steps=20_000, out=tmp_path, **QUIET)
    assert midstride.eval(tmp_path, episodes=100, quiet=True).mean_return > 7  # the best policy averages 7.93
