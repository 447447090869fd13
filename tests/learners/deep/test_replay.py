import math

import numpy as np
import pytest
from gymnasium.spaces import Discrete

from midstride.actors.perception.normaliser import LIMIT, Statistics
from midstride.actors.policy import Problem
from midstride.learners.deep.memory import ReplayMemory
from midstride.learners.deep.replay import DEFAULT_BYTES, ReplayBuffer, draw, gather, new_batch
from midstride.runtime.experience import Choice, Transition

HALF_LIFE_1_S = 1 / math.log(2)


def step(number, reward=0.0, elapsed_s=1.0, terminated=False, follows=True):
    state, after = np.float32([number]), np.float32([number + 0.5])
    return Transition(state, Choice(0), reward, elapsed_s, after, None, terminated, follows)


def windows(replay, n_step, horizon_s=HALF_LIFE_1_S, scale=1.0, baseline=0.0):
    """(state, return, discount, next state) of the window from each row, oldest first."""
    batch, uniforms = new_batch(len(replay), 1, 1), (np.arange(len(replay)) + 0.5) / len(replay)
    draw(replay.table, replay.oldest, replay.written, uniforms, n_step, batch.spans)
    gather(replay.table, Statistics(1, enabled=False).normaliser, scale, baseline, horizon_s, batch)
    assert (batch.actions == -batch.states).all()
    return np.column_stack([batch.states, batch.returns, batch.discounts, batch.next_states])


def stored(steps, capacity=None):
    replay = ReplayBuffer(1, 1, capacity)
    for one in steps:
        replay.add(one, -one.state)
    return replay


def test_windows_are_discounted_by_elapsed_time():
    replay = stored([step(0, 1), step(1, 2, elapsed_s=2), step(2, 8), step(3, 16)])
    expected = [[0, 3, 1 / 16, 2.5], [1, 6, 1 / 16, 3.5], [2, 16, 1 / 4, 3.5], [3, 16, 1 / 2, 3.5]]
    np.testing.assert_allclose(windows(replay, 3), expected, rtol=1e-6)
    assert windows(replay, 3, horizon_s=math.inf)[0].tolist() == [0, 11, 1, 2.5]


def test_a_gap_cuts_and_bootstraps_but_a_termination_does_not_bootstrap():
    replay = stored([step(0, 1), step(1, 2, follows=False), step(2, 4, terminated=True), step(3, 8)])
    expected = [[0, 1, 0.5, 0.5], [1, 4, 0, 2.5], [2, 4, 0, 2.5], [3, 8, 0.5, 3.5]]
    np.testing.assert_allclose(windows(replay, 5), expected, rtol=1e-6)


def test_the_baseline_shifts_every_value_alike():
    # The values are 6 then 10. Less 4 and times 3, they are 6 and 18.
    found = windows(stored([step(0, 1), step(1, 10, terminated=True)]), 1, scale=3.0, baseline=4.0)
    assert found[1, 1] == pytest.approx(18)
    assert found[0, 1] + found[0, 2] * 18 == pytest.approx(6)


def test_windows_cross_the_rings_seam_but_never_run_from_newest_to_oldest():
    replay = stored([step(n, 1) for n in range(6)], capacity=4)
    assert (replay.oldest, replay.written) == (2, 6)
    assert windows(replay, 3)[:, [0, 3]].tolist() == [[2, 4.5], [3, 5.5], [4, 5.5], [5, 5.5]]


@pytest.mark.parametrize("capacity", [3, 7, 100])
def test_saved_pieces_load_into_a_ring_of_any_size(capacity):
    replay, loaded = stored([step(n, n) for n in range(20)], capacity=7), ReplayBuffer(1, 1, capacity)
    for start, stop in [(13, 18), (18, 18), (18, 20)]:
        loaded.load(start, replay.rows(start, stop))
    assert (loaded.oldest, loaded.written) == (max(13, 20 - capacity), 20)
    np.testing.assert_array_equal(windows(loaded, 3), windows(replay, 3)[-capacity:])
    loaded.add(step(99), -99)  # what came between was lost
    assert windows(loaded, 3)[-2, 3] == 19.5


def test_the_default_size_is_bounded_in_rows_and_bytes():
    assert len(ReplayBuffer(3, 1).table) == 1_000_000
    assert 0.99 * DEFAULT_BYTES < ReplayBuffer(7056, 1).table.nbytes <= DEFAULT_BYTES


def test_statistics_match_numpy_and_silence_constant_sensors():
    states = (np.random.default_rng(0).standard_normal((500, 4)) * [1e-9, 1e9, 1, 0] + [0, 0, 1e4, 7.1]).astype("f")
    statistics = Statistics(4)
    for state in states:
        statistics.add(state)
    mean, scale, limit = statistics.normaliser
    np.testing.assert_allclose(mean, states.mean(0, dtype=float), rtol=1e-6)
    np.testing.assert_allclose(scale, [*1 / states[:, :3].std(0, dtype=float), 0], rtol=1e-6)
    assert (limit == LIMIT).all()


def test_reward_statistics():
    problem = Problem(1, Discrete(2), 1.0, HALF_LIFE_1_S)
    plain, optimistic, rare = (
        ReplayMemory(problem, 1, 9),
        ReplayMemory(problem, 1, 9, optimistic=True),
        ReplayMemory(problem, 1, 9),
    )
    for memory in (plain, optimistic):
        memory.add(step(0, -1.0), 0)
        memory.add(step(1, -7.0, terminated=True), 0)
    assert (plain.reward_scale, plain.baseline, optimistic.baseline) == pytest.approx((1 / 5, -8 / 1.5, 0))
    for number in range(1000):
        rare.add(step(number, 2.0 * (number == 500)), 0)
    assert rare.reward_scale == 5
