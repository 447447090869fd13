"""What a user's task functions are given, and what becomes of their results."""

import numpy as np
import pytest

from midstride.devices.device import DeviceFault
from midstride.runtime.errors import BadInput

from support.emulated import Rig

TASK = """
import numpy as np

def by_name(s): return s.j2.position - s.position[1] + s.speed.size
def goal(rng): return rng.uniform(1, 2)
def goal_itself(s): return s.goal
def seen(s): return s.goal, s.position[:2], s.time
def far(s): return s.j1.position > 0.3
def home(s): return None if abs(s.position).max() < 0.02 else -5 * s.position
def never(s): return np.zeros(6)
def poison(s): return np.full(6, np.nan)
def typo(s): return s.sped
def unsummed(s): return -s.position
"""


@pytest.fixture
def rig(tmp_path):
    (tmp_path / "task.py").write_text(TASK)

    def make(**keys):
        code = {key: f"{tmp_path}/task.py:{name}" for key, name in keys.items() if name.isidentifier()}
        return Rig("feetech", **keys | code)

    return make


def test_reward_is_per_second_whatever_the_period(rig):
    for period in ("20ms", "100ms"):
        samples = rig(reward="by_name", period=period).arm().run(2)
        assert sum(sample.reward for sample in samples) == pytest.approx(12)


def test_the_default_observation_is_positions_speeds_goal_and_action(rig):
    robot = rig(goal="goal").arm()
    observation = robot.run(0.5, 0.5)[-1].observation
    assert observation.shape == robot.robot.observation_space.shape == (19,)
    assert observation[:2] == pytest.approx([0.24, 0.5], abs=0.05)
    assert 1 < observation[12] < 2 and observation[13:].tolist() == [0.5] * 6


def test_goals_change_without_resets_and_a_step_is_paid_for_the_goal_that_it_saw(rig):
    robot = rig(reward="goal_itself", goal="goal", goal_every="1s", observe="seen").arm()
    samples = [robot.first, *robot.run(3)]
    goals = [sample.observation[0] for sample in samples]
    assert len(set(goals)) == 4
    assert [sample.reward for sample in samples[1:]] == pytest.approx(np.array(goals[:-1]) * 0.05)
    assert samples[-1].observation[3] == pytest.approx(3)


def test_termination_and_a_reset_that_does_not_block(rig):
    robot = rig(terminated="far", reset="home").arm()
    while not robot.step(1.0).terminated:
        pass
    assert 0.3 < robot.motors[1].position < 0.4
    robot.robot.reset(robot.port.time, robot.rng)
    assert robot.run(0.2) == [None] * 4
    robot.arm()
    assert abs(robot.motors[1].position) < 0.03
    assert robot.first.reward == 0 and not robot.first.observation[-6:].any()


def test_a_reset_that_never_ends_halts(rig):
    with pytest.raises(DeviceFault, match="did not finish within 2s"):
        rig(reset="never", reset_timeout="2s").arm()


def test_a_resets_nan_never_reaches_the_robot(rig):
    with pytest.raises(BadInput, match="finite action of 6"):
        rig(reset="poison").arm()


@pytest.mark.parametrize(
    ("reward", "message"),
    [("typo", r"no 'sped'. It has: .*speed.*task.py, line \d+, in typo"), ("unsummed", "one number, not 6")],
)
def test_a_broken_reward_is_refused_before_anything_moves(rig, reward, message):
    robot = rig(reward=reward)
    with pytest.raises(BadInput, match=message):
        robot.build()
    assert not robot.noted("torque")


def test_an_observation_that_stays_nan_halts_the_robot_after_two_seconds(rig):
    robot = rig(observe="poison").arm()
    robot.run(1.9)
    with pytest.raises(DeviceFault, match="no finite reading for 2"):
        robot.run(0.3)
