"""Limits mean what the user thinks: the right unit, a halt on a jam, and a true record of what was applied."""

import math
import tomllib

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import midstride
from midstride import BadInput, DeviceFault, Sample
from midstride.devices.guard.reach import within_reach
from midstride.devices.robots.servos.families import FAMILIES
from midstride.devices.spaces import Actions
from midstride.runtime.durations import SECOND

from support.emulated import KINDS, SERVOS, Rig
from support.own_hardware import Motor, guard, variant

BOARD = {"duty": 0.8, "speed": 28, "current": 2.5}
ARM = {"speed": 1, "current": 1.2, "temperature": 55}


def board(declares_ranges, **limits):
    """The sketch of release 0.2.0 declared no ranges for its inputs."""
    rig = Rig("arduino", limits=BOARD | limits)
    if not declares_ranges:
        rig.emulated.channels[:3] = [(label, -math.inf, math.inf) for label, _, _ in rig.emulated.channels[:3]]
    return rig


def template(kind, folder):
    world = tomllib.loads(midstride.init(kind, folder, emulator=True)[0].read_text())["world"]
    return Rig(kind, **{key: world[key] for key in ("limits", "joints", "period") if key in world}, **defaults(kind))


def defaults(kind):
    if kind == "arduino":
        return {}
    return {"baud": FAMILIES[kind].default_baud}


def explore(rig, seconds, style):
    """Random actions, with a rest at the end of each 3 s episode."""
    high = rig.robot.action_space.high
    noise = np.zeros(len(high))
    for step in range(1, round(seconds / rig.robot.period_s)):
        if style == "correlated":
            noise = 0.9 * noise + 0.4 * rig.rng.normal(size=len(high))
        elif style == "white":
            noise = rig.rng.uniform(-1, 1, len(high))
        elif rig.rng.random() < 0.07:
            noise = rig.rng.choice([-1, 1], len(high))
        rig.step(high * np.clip(noise, -1, 1) if step % round(3 / rig.robot.period_s) else 0.0)


@pytest.mark.parametrize(
    ("limit", "reach", "accepted"),
    [
        ((-1, 1), (-1, 1), True),
        ((-0.1, 0.1), (-0.099999994, 0.099999994), True),
        ((-60, 60), (0, 150), True),
        ((-60, 60), (-40, 125), True),
        ((-10, 60), (0, 150), True),
        ((-1e9, 1e9), (-math.inf, math.inf), True),
        ((-20, 20), (-1, 1), False),
        ((0, 90), (-3.2, 3.2), False),
        ((-90, 0), (-3.2, 3.2), False),
        ((32, 140), (0, 100), False),
        ((280, 330), (0, 150), False),
        ((-9, -1), (0, 150), False),
    ],
)
def test_a_limit_must_lie_within_reach(limit, reach, accepted):
    assert within_reach(limit, reach) == accepted


@pytest.mark.parametrize(
    ("declares_ranges", "limits", "message"),
    [
        (True, {"duty": 20}, "duty, 20, .* -1 to 1. .* not percent"),
        (False, {"duty": [0, 20]}, r"duty, \[0, 20\], .* -1 to 1. .* not percent"),
        (True, {"current": 500}, "current, 500, .* 0 to 4 A. .* not milliamperes"),
        (False, {"current": 500}, "current, 500, .* 40 A. .* not milliamperes. That range is assumed"),
        (True, {"stall_current": 500}, "stall_current, 500, .* 0 to 4 A"),
        (True, {"speed": 270}, "speed, 270, .* -30 to 30 rad/s. .* rpm"),
        (False, {"speed": 1600}, "speed, 1600, .* rad/s. .* degrees"),
    ],
)
def test_a_board_refuses_a_limit_in_the_wrong_unit(declares_ranges, limits, message):
    rig = board(declares_ranges, **limits)
    with pytest.raises(BadInput, match=message):
        rig.build()
    assert not rig.noted("torque")


@pytest.mark.parametrize("declares_ranges", [True, False])
def test_the_limits_that_the_last_release_wrote_still_run(declares_ranges):
    rig = board(declares_ranges).arm()
    assert all(rig.run(0.2, 0.5))
    assert rig.robot.interface.unchecked_limits == ([] if declares_ranges else ["speed", "current"])


@pytest.mark.parametrize("kind", SERVOS)
@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({"speed": 30}, "to (6|4.8) rad/s, not 30. .* not degrees"),
        ({"current": 500}, r"current, 500, .* 0 to 3.\d+ A. .* not milliamperes"),
        ({"stall_current": 600}, "stall_current, 600, .* not milliamperes"),
        ({"temperature": 95}, "temperature, 95, .* 0 to 80 degC. .* not Fahrenheit"),
        ({"temperature": 131}, "temperature, 131, .* not Fahrenheit"),
        ({"load": 50}, "0 to 1, not percent"),
        ({"step": 5}, "radians, not degrees"),
    ],
)
def test_servos_refuse_a_limit_in_the_wrong_unit(kind, limits, message):
    joint = {"id": 1, "range": 1}
    for keys in ({"limits": ARM | limits, "joints": {"a": joint}}, {"limits": ARM, "joints": {"a": joint | limits}}):
        with pytest.raises((BadInput, ValueError), match=message):
            Rig(kind, **keys).build()


@pytest.mark.parametrize(
    ("limits", "message"),
    [({"action": (-20, 20)}, "action, 20, .* -2 to 2"), ({"angle": (0, 90)}, r"angle, \[0, 90\], .* -10 to 10")],
)
def test_your_own_device_refuses_a_limit_outside_its_spaces(limits, message):
    with pytest.raises(BadInput, match=message):
        guard(Motor(), **limits)


def test_a_limit_on_several_numbers_need_only_suit_the_widest():
    motor = variant(action_space=Box(np.float32([-1, -2]), np.float32([1, 2])))()
    assert guard(motor, action=(-1.5, 1.5)).action_space.high.tolist() == [1, 1.5]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("style", ["correlated", "white", "full swings"])
def test_a_templates_limits_allow_exploring_and_halt_a_jam(kind, style, tmp_path):
    rig = template(kind, tmp_path).arm()
    explore(rig, 15, style)
    rig.inject("jam", id=1)
    with pytest.raises(DeviceFault, match="current reads" if kind == "arduino" else r"\(id 1\) is blocked"):
        explore(rig, 10, style)


def test_the_boards_template_halts_a_jam_at_part_duty(tmp_path):
    rig = template("arduino", tmp_path).arm()
    rig.run(0.5, 0.3)
    rig.inject("jam")
    jammed = rig.port.time
    with pytest.raises(DeviceFault, match=r"jammed: .* current reads 0.6 A"):
        rig.run(1, 0.3)
    assert (rig.port.time - jammed) / SECOND == pytest.approx(0.3, abs=0.05)


def test_a_robot_reports_the_duty_that_the_board_got():
    rig = Rig("arduino").arm()
    assert rig.robot.write(rig.port.time, np.float32([5])) == pytest.approx([0.16])
    assert [rig.step().applied[0] for _ in range(7)] == pytest.approx([0.16, 0.16, 0.32, 0.48, 0.64, 0.8, 0.8])
    assert rig.emulated.duty == pytest.approx(0.8)


def test_a_guarded_device_reports_what_was_in_force_at_each_sample():
    motor = Motor()
    device = guard(motor, action=(-1, 1))
    applied = device.write(0, np.float32([2]))
    for _ in range(7):
        in_force, sample = motor.written[-1], device.read(0)
        applied = applied if sample.applied is None else sample.applied
        assert applied == [in_force]
    assert motor.written == [0.25, 0.5, 0.75, 1]


@pytest.mark.parametrize(
    ("returned", "applied"),
    [
        (np.float32([0.125]), 0.125),
        (None, 0.25),
        (4, 0.25),
        (True, 0.25),
        (np.zeros(2), 0.25),
        (np.array([np.nan]), 0.25),
    ],
)
def test_only_an_action_counts_as_what_a_device_applied(returned, applied):
    device = guard(variant(write=lambda *_: returned)(), action=(-1, 1))
    assert device.write(0, np.float32([1])) == [applied]


def test_a_byte_count_is_no_discrete_action():
    actions = Actions(Discrete(3, start=1), None, hardware=False)
    assert [actions.from_device(value) for value in (np.int64(3), np.int64(4), 2, True)] == [2, None, None, None]
    with pytest.raises(BadInput, match="`applied` is 1"):
        midstride.check_device(variant(hardware=False, read=lambda self, now: Sample(self.reading, applied=1)))


@pytest.mark.parametrize("expires_after_s", [0, 0.008, 0.016])
@pytest.mark.parametrize("periods_at_rest", [0, 1, 2])
def test_a_reversal_just_after_an_expiry_at_full_speed_is_no_jam(expires_after_s, periods_at_rest, tmp_path):
    rig = template("arduino", tmp_path).arm()
    rig.run(1, 0.8)
    rig.wait(expires_after_s)
    rig.robot.write(rig.port.time, rig.robot.safe_action)
    assert rig.emulated.duty == 0
    for _ in range(periods_at_rest):
        rig.step()
    assert all(rig.run(1, -0.8))
    assert rig.motors[1].speed == pytest.approx(-30 * (0.8 - 0.04), abs=0.1)
    rig.inject("jam")
    with pytest.raises(DeviceFault, match=r"current reads 1\.6 A"):
        rig.step(-0.8)


@pytest.mark.parametrize(("wanted", "expected"), [(-1, [0, 0, 0, 0, -0.25, -0.5]), (1, [0.25, 0.5, 0.75, 1, 1, 1])])
def test_a_step_to_rest_is_no_short_cut_for_a_reversal(wanted, expected):
    device = guard(Motor(), action=(-1, 1))

    def step(action):
        (applied,) = device.write(0, np.float32([action]))
        device.read(0)
        return applied

    assert [step(1) for _ in range(4)] == [0.25, 0.5, 0.75, 1]
    assert device.write(0, device.safe_action) == [0]
    assert [step(wanted) for _ in range(6)] == expected
