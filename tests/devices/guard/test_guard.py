"""A user's own hardware class behind the guard, and the conformance check."""

import time

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple

import midstride
from midstride import BadInput, DeviceFault, Sample

from support.emulated import KINDS, settings
from support.own_hardware import Motor, guard, variant


def test_hardware_needs_limits_and_a_simulator_does_not():
    with pytest.raises(BadInput, match=r"only with limits set.*angle, heat, action"):
        guard(Motor())
    with pytest.raises(BadInput, match="'angel'"):
        guard(Motor(), angel=(0, 1))
    simulator = variant(hardware=False)()
    assert guard(simulator).read == simulator.read  # nothing stands between


def test_actions_are_narrowed_and_ramped_and_the_safe_one_is_not_delayed():
    motor = Motor()
    device = guard(motor, action=(-1, 1))
    assert device.action_space == Box(-1, 1, (1,))
    device.reset(0, None)
    device.read(0)
    device.write(0, np.float32([2]))
    for _ in range(8):
        device.read(0)
    device.write(0, device.safe_action)
    assert motor.written == [0.25, 0.5, 0.75, 1, 0]


def test_a_ramp_does_not_go_on_after_a_halt():
    motor = Motor()
    device = guard(motor, action=(-1, 1))
    device.write(0, np.float32([1]))
    device.halt()
    device.reset(0, None)
    for _ in range(3):
        device.read(0)
    assert motor.written == [0.25]


@pytest.mark.parametrize("heat", [5.5, np.nan])
def test_a_reading_past_its_limit_trips(heat):
    motor = Motor()
    device = guard(motor, heat=(0, 5))
    motor.reading[:] = 9, 5
    assert device.read(0)
    motor.reading[1] = heat
    with pytest.raises(DeviceFault, match=f"heat reads {heat}"):
        device.read(0)


def test_limits_go_by_the_keys_of_a_dict_and_discrete_actions_pass():
    spaces = Dict(heat=Box(0, 9, (1,)), joints=Box(-9, 9, (3,)))
    motor = variant(observation_space=spaces, action_space=Discrete(3))()
    motor.reading = {"heat": np.float32([8]), "joints": np.float32([0, 0, 2])}
    device = guard(motor, joints=(-1, 1))
    device.write(0, 2)
    assert motor.written == [2]
    with pytest.raises(DeviceFault, match="joints reads 2"):
        device.read(0)


@pytest.mark.parametrize(
    ("part", "within", "beyond"),
    [
        (Discrete(9, start=1), 3, 7),
        (MultiDiscrete([9, 9]), [3, 2], [3, 7]),
        (Tuple([Box(0, 9, (1,)), Discrete(9)]), ([2.5], 3), ([2.5], 7)),
    ],
)
def test_a_limit_on_whole_numbers_goes_by_their_values(part, within, beyond):
    motor = variant(observation_space=Dict(angle=Box(-9, 9, (1,)), level=part))()
    device = guard(motor, level=(0, 5))
    motor.reading = {"angle": [8], "level": within}
    assert device.read(0)
    motor.reading = {"angle": [8], "level": beyond}
    with pytest.raises(DeviceFault, match="level reads 7"):
        device.read(0)


def test_a_discrete_observation_is_one_channel():
    motor = variant(observation_space=Discrete(9), channels=["level"])()
    motor.reading = 7
    with pytest.raises(DeviceFault, match="level reads 7"):
        guard(motor, level=(0, 5)).read(0)


def test_the_check_moves_hardware_only_when_armed_and_only_with_its_safe_action():
    motor = Motor()
    assert "not checked" in str(midstride.check_device(lambda: motor))
    with pytest.raises(BadInput, match="only with limits set"):
        midstride.check_device(lambda: motor, arm=True)
    assert motor.resets == motor.halts == 0 and not motor.written
    assert midstride.check_device(lambda: motor, arm=True, limits={"action": (-1, 1)}, period="10ms").ok
    assert set(motor.written) == {0}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"halt": None}, "it has no halt"),
        ({"hardware": "no"}, "hardware is not a bool"),
        ({"period_s": None}, "no period"),
        ({"safe_action": 3}, "not in the action space"),
        ({"halt": lambda self: self.port}, "halt before reset.*AttributeError"),
        ({"read": lambda self, now: (self.reading, 0)}, "read returned a tuple"),
        ({"read": lambda self, now: None}, "no sample within 10 s"),
        ({"read": lambda self, now: Sample(np.zeros(3))}, "shape"),
        ({"read": lambda self, now: Sample(self.reading + 11)}, "is not in Box"),
        ({"read": lambda self, now: Sample(self.reading, np.nan)}, "finite"),
        ({"read": lambda self, now: Sample(np.random.default_rng().random(2))}, "they differ"),
        ({"write": lambda self, now, action: time.sleep(0.003)}, "overruns the period"),
    ],
)
def test_the_check_names_each_breach(changes, message):
    assert midstride.check_device(variant(hardware=False)).ok
    with pytest.raises(BadInput, match=message):
        midstride.check_device(variant(**{"hardware": False} | changes))


def test_hardware_may_not_block_in_reset():
    with pytest.raises(BadInput, match="Nothing can stop the robot during a call"):
        midstride.check_device(variant(reset=lambda *_: time.sleep(0.26)), arm=True, limits={"action": (-1, 1)})


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_the_built_in_robots_conform(kind):
    from midstride.devices.conformance import conformance

    with settings(kind, reply_timeout="30ms").staged() as staged:
        assert [check for check in conformance(staged.build, arm=True) if check.fix] == []
