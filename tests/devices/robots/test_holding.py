"""Loaded servos of each family hold, lift and feel, and are left as they were found. Ids 2, 3 and 4 carry loads."""

import numpy as np
import pytest

from midstride import BadInput, DeviceFault
from midstride.runtime.durations import SECOND

from support.emulated import SERVOS, Rig

LIMITS = {"speed": 1.0, "current": 3, "temperature": 60}
SPEED_CAP = {"feetech": slice(46, 48), "dynamixel": slice(112, 116)}
servo_kinds = pytest.mark.parametrize("kind", SERVOS)


@pytest.fixture(params=[("feetech", {}), ("feetech", {"volts": 7.4, "gain": 32}), ("dynamixel", {})], ids=str)
def make(request):
    kind, emulator = request.param
    return lambda **keys: Rig(kind, **{"limits": LIMITS, "emulator": emulator} | keys)


def positions(rig):
    return np.array([motor.position for motor in rig.motors.values()])


def speed_caps(rig):
    where = SPEED_CAP[rig.settings.kind]
    return [int.from_bytes(servo.memory[where], "little") for servo in rig.emulated.servos.values()]


@pytest.mark.parametrize("new_process", [False, True])
def test_holding_and_rearming_keep_the_goal_that_carries_the_load(make, new_process):
    rig = make().arm()
    rig.run(1, 0.0)
    before = positions(rig)
    assert before[1] > 0.02  # it does sag
    for _ in range(6):
        rig.robot.halt()
        if new_process:
            rig.robot.close()
            rig.build().robot.halt()
        rig.wait(0.3)
        rig.arm().run(0.2, 0.0)
    assert positions(rig) == pytest.approx(before, abs=0.005)


def test_a_tripped_watchdog_costs_no_height():
    rig = Rig("dynamixel", limits=LIMITS).arm()
    rig.run(1, 0.0)
    before = positions(rig)
    for _ in range(5):
        rig.wait(0.3)
        rig.run(1, 0.0)
    assert rig.robot.counts() == {"watchdog stops": 5}
    assert positions(rig) == pytest.approx(before, abs=0.02)  # friction


def test_a_halt_in_full_motion_holds_where_the_joint_was(make):
    rig = make().arm()
    rig.run(0.5, -1.0)
    before = positions(rig)
    rig.robot.halt()
    rig.wait(1)
    assert positions(rig) == pytest.approx(before, abs=0.03)


@pytest.mark.parametrize("speed", [-1.0, -0.3, 1.0])
def test_commanded_speeds_are_reached_against_the_load_and_with_it(make, speed):
    rig = make().arm()
    rig.run(0.4, speed)
    before = positions(rig)
    rig.run(0.3, speed)
    assert (positions(rig) - before) / 0.3 == pytest.approx([speed] * 6, rel=0.1)


def test_lowering_to_the_end_of_the_range_neither_trips_nor_blocks_arming(make):
    rig = make().arm()
    rig.run(2, 1.0)
    assert positions(rig) == pytest.approx([1] * 6, abs=0.04)
    rig.motors[2].load *= 1.9  # as when the joints beyond it stretch out
    rig.run(1, 1.0)
    rig.robot.halt()
    rig.arm().run(0.5, -1.0)
    assert positions(rig).max() < 0.9


@pytest.mark.parametrize(("servo", "speed"), [(1, 1.0), (2, -0.3), (2, 0.3), (3, -1.0)])
def test_a_jam_halts_within_half_a_second_and_the_joint_stops_pushing(make, servo, speed):
    rig = make().arm()
    rig.run(0.4, speed)
    motor = rig.motors[servo]
    rig.inject("jam", id=servo)
    jammed = rig.port.time
    with pytest.raises(DeviceFault, match=rf"j{servo} \(id {servo}\) is blocked"):
        rig.run(1, speed)
    assert rig.port.time - jammed < 0.5 * SECOND
    rig.robot.halt()
    rig.wait(0.5)
    assert motor.current * motor.model.nm_per_a == pytest.approx(-motor.load, abs=0.1 * motor.stall_torque)


def test_a_joint_that_its_step_limit_leaves_too_weak_is_named():
    rig = Rig("feetech", limits=LIMITS | {"step": 0.05}).arm()
    rig.run(1, 0.0)
    with pytest.raises(DeviceFault, match=r"j2 \(id 2\) is blocked.*`step`"):
        rig.run(1, -0.5)


def test_a_gripper_squeezes_gently_for_as_long_as_it_likes(make):
    joints = {"gripper": {"id": 6, "range": 1}}
    rig = make(joints=joints, limits=LIMITS | {"stall_current": 0.2}).arm()
    rig.run(0.5, -1.0)
    rig.inject("jam", id=6)
    assert all(rig.run(5, -1.0))
    motor = rig.motors[6]
    for _ in range(2):
        assert -motor.current * motor.model.ohms / motor.volts == pytest.approx(0.22, abs=0.01)
        rig.robot.halt()
        rig.arm().run(0.3, 0.0)


def test_an_overload_halts_a_joint_but_not_a_gripper():
    def squeeze(name, **joint):
        rig = Rig("feetech", joints={name: {"id": 6, "range": 1, **joint}}, limits=LIMITS).arm()
        rig.inject("jam", id=6)
        rig.run(4, -1.0)
        return rig.emulated.servos[6].controller.duty

    assert squeeze("claw", grip=0.4) == pytest.approx(-0.2)  # the servo's own protection has acted
    with pytest.raises(DeviceFault, match="reports an overload"):
        squeeze("elbow", blocked=3)


@servo_kinds
@pytest.mark.parametrize("safe_state", ["hold", "coast"])
@pytest.mark.parametrize("found", [0, 77])
def test_the_speed_cap_is_put_back_at_each_halt(kind, safe_state, found):
    registers = [{"address": SPEED_CAP[kind].start, "bytes": [found]}]
    rig = Rig(kind, safe_state=safe_state, emulator={"registers": registers})
    for _ in range(2):
        rig.arm().run(0.2, 0.5)
        assert found not in speed_caps(rig)
        rig.robot.halt()
        assert speed_caps(rig) == [found] * 6


@servo_kinds
@pytest.mark.parametrize("arms_again", [False, True])
def test_after_a_kill_the_next_process_clears_what_was_left(kind, arms_again):
    rig = Rig(kind).arm()
    rig.run(0.2, 0.5)
    rig.port.close()
    rig.wait(1)
    rig.build()
    if arms_again:
        rig.arm()
    rig.robot.halt()
    assert speed_caps(rig) == [0] * 6
    assert kind == "feetech" or [servo.memory[98] for servo in rig.emulated.servos.values()] == [0] * 6


@servo_kinds
def test_the_speed_cap_is_put_back_once_a_pulled_cable_is_in_again(kind):
    rig = Rig(kind).arm()
    rig.inject("unplug", lasts_s=1)
    with pytest.raises(DeviceFault, match="could not be sent"):
        rig.robot.halt()
    rig.wait(1.1)
    rig.robot.tend(rig.port.time)
    assert speed_caps(rig) == [0] * 6


@pytest.mark.parametrize(("position", "reading"), [(3.559, 4368), (-3.3, -103)])
def test_a_reading_past_the_seam_is_named(position, reading):
    rig = Rig("feetech", emulator={"registers": [{"address": 18, "bytes": [28]}]})
    rig.motors[5].position = position
    with pytest.raises(BadInput, match=rf"j5 \(id 5\) reads {reading}, and has passed the seam.* Bit 4 of its Phase"):
        rig.build()


def test_a_reading_that_wraps_around_is_named():
    rig = Rig("feetech", joints={"roll": {"id": 1, "range": 3.1}}, limits=LIMITS)
    rig.motors[1].position = 3.1
    rig.arm().motors[1].position = 3.2
    with pytest.raises(DeviceFault, match="passed the seam"):
        rig.run(0.2, 0.0)
