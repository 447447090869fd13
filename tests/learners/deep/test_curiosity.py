"""SAC's bonus for unusual states."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

import midstride
from midstride import Choice, Problem, Transition
from midstride.config.load import draft
from midstride.learners.deep.curiosity import Curiosity, nearest_distances
from midstride.learners.deep.replay import new_batch
from midstride.runtime.arrays import sha256, snapshot

UNIT = Box(-1, 1, (1,))


@settings(max_examples=30, deadline=None, derandomize=True)
@given(rows=st.integers(2, 40), neighbours=st.integers(2, 40), size=st.integers(1, 20))
def test_distances_match_scipy(rows, neighbours, size):
    rng = np.random.default_rng(0)
    states, others = rng.standard_normal((rows, size), np.float32), rng.standard_normal((neighbours, size), np.float32)
    expected = cdist(states, others)
    np.fill_diagonal(expected, np.inf)
    found = np.zeros(rows, np.float32)
    nearest_distances(states, others, found)
    assert found == pytest.approx(expected.min(1), rel=1e-5)


@pytest.mark.parametrize(("changes", "share"), [(0, 1), (25, 0.5), (50, 0), (999, 0)])
def test_the_bonus_by_hand(changes, share):
    batch = new_batch(3, 1, 1)
    batch.states[:, 0] = batch.next_states[:, 0] = 0, 1, 5  # the nearest are 1, 1 and 4 away, or 2 on average
    Curiosity(2.0, 3).add_bonus(batch, changes)
    assert batch.returns == pytest.approx(share * np.array([-1, -1, 2]))


def test_states_that_are_all_alike_get_nothing():
    batch = new_batch(3, 2, 1)
    Curiosity(1.0, 3).add_bonus(batch, 0)
    assert not batch.returns.any()


def trained(rewards, hardware=False, saved=None, **keys):
    rng = np.random.default_rng(0)
    problem = Problem(2, UNIT, 0.1, 1.0, hardware=hardware)
    learner = midstride.builtin_agent("sac", problem, rng, updates_per_step=1, **keys).make_learner()
    if saved:
        learner.restore(saved)
    for reward in rewards:
        state, after = rng.standard_normal((2, 2), np.float32)
        learner.observe(Transition(state, Choice(state[:1].clip(-1, 1)), reward, 0.1, after, None, False, False))
        learner.train(rng)
    return learner


@pytest.mark.parametrize(
    ("rewards", "hardware", "curious"),
    [([-1.0] * 110, False, True), ([-1.0] * 110, True, False), (np.sin(range(110)).tolist(), False, False)],
)
def test_only_a_flat_reward_in_simulation_gets_it(rewards, hardware, curious):
    default, without = (sha256(trained(rewards, hardware, **keys).weights()) for keys in ({}, {"curiosity": 0}))
    assert (default != without) == curious


def test_it_does_not_come_back_after_a_restart():
    saved = snapshot(trained([1.0, 2.0] * 30).save())
    default, without = (sha256(trained([2.0] * 110, saved=saved, **keys).weights()) for keys in ({}, {"curiosity": 0}))
    assert default == without


def test_a_stored_run_of_format_1_had_none():
    assert draft({"format": 1, "agent": {"kind": "sac"}}).tables["agent"]["curiosity"] == 0
    assert "curiosity" not in draft({"format": 2, "agent": {"kind": "sac"}}).tables["agent"]


class Corridor(gymnasium.Env):
    """Pays only 25 full steps from the start, where a random walk of 50 steps does not get."""

    observation_space = Box(-50, 50, (1,))
    action_space = UNIT
    dt = 0.1

    def reset(self, *, seed=None, options=None):
        self.place, self.steps = 0.0, 0
        return np.float32([0]), {}

    def step(self, action):
        self.place, self.steps = self.place + float(action[0]), self.steps + 1
        return np.float32([self.place]), float(25 < abs(self.place) < 30), False, self.steps == 50, {}


def test_it_finds_a_distant_reward():
    result = midstride.run(Corridor, episodes=12, clock="virtual", out=False, quiet=True)
    assert sum(result.returns) > 20
