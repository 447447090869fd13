"""Robots against their emulators, in memory. Motion is judged by the emulator's own state and record."""

import numpy as np
import pytest

from midstride.devices.device import DeviceFault
from midstride.runtime.durations import MILLISECOND, SECOND
from midstride.runtime.errors import BadInput

from support.emulated import KINDS, SERVOS, Rig, settings

every_kind = pytest.mark.parametrize("kind", KINDS)
servo_kinds = pytest.mark.parametrize("kind", SERVOS)


def assert_untouched(rig):
    assert not rig.noted("command") and not rig.noted("torque")


def assert_stays_safe(rig):
    rig.robot.halt()
    rig.wait(0.6)
    since = rig.port.time
    assert rig.run(0.5, 0.5) == [None] * round(0.5 / rig.robot.period_s)
    assert not rig.noted("command", since)
    assert max(rig.speeds()) < 0.01


def assert_moves_again(rig):
    rig.arm().run(0.4, -0.5)
    assert min(rig.speeds()) > 0.3


@every_kind
def test_nothing_moves_before_the_first_reset(kind):
    rig = Rig(kind).build()
    rig.run(0.2, 0.5)
    rig.robot.halt()
    rig.robot.close()
    assert_untouched(rig)


@every_kind
def test_readings_are_the_motors_own_in_physical_units(kind):
    rig = Rig(kind).arm()
    rig.run(1, -0.5)
    values = dict(
        zip([channel.name for channel in rig.robot.interface.inputs], rig.robot.interface.read(), strict=True)
    )
    motor, prefix = rig.motors[1], "" if kind == "arduino" else "j1."
    assert values[prefix + "position"] == pytest.approx(motor.position, abs=0.06 if kind == "arduino" else 0.01)
    assert values[prefix + "speed"] == pytest.approx(motor.speed, rel=0.2)
    assert abs(values[prefix + "current"]) == pytest.approx(abs(motor.current), abs=0.08)
    if kind != "arduino":
        assert motor.position == pytest.approx(-0.5, abs=0.08)  # half a radian a second, for a second
        assert values["j1.temperature"] == 25


@servo_kinds
def test_goals_are_the_present_position_before_torque_comes_on(kind):
    rig = Rig(kind, emulator={"loads": []}).build()
    for number, motor in rig.motors.items():
        motor.position = 0.15 * number  # moved by hand, after the port was opened
    rig.arm().run(1)
    for number, motor in rig.motors.items():
        events = [entry[1] for entry in rig.record if entry[2] == number]
        assert events.index("command") < events.index("torque")
        assert motor.position == pytest.approx(0.15 * number, abs=0.005)


@servo_kinds
def test_a_loaded_joint_at_rest_does_not_sag_away(kind):
    rig = Rig(kind).arm()
    rig.motors[2].load = 0.4
    rig.run(5, 0.0)
    assert rig.motors[2].position > -0.06


@servo_kinds
def test_goals_keep_to_the_range_and_to_a_small_step(kind):
    rig = Rig(kind, limits={"speed": 1, "current": 3, "temperature": 60, "step": 0.15, "blocked": 3}).arm()
    rig.inject("jam", id=3)
    rig.run(2, 100.0)
    goals = np.array([entry[3] for entry in rig.noted("command")])
    assert goals[:, 0].max() == pytest.approx(1, abs=0.002)
    assert 0.14 < np.abs(goals[:, 0] - goals[:, 1]).max() < 0.152


def test_actions_ramp_however_often_they_are_written_but_stop_at_once():
    rig = Rig("arduino").arm()
    since = rig.port.time
    for _ in range(10):
        rig.robot.write(rig.port.time, np.float32([5]))
    assert {round(entry[3], 4) for entry in rig.noted("command", since + 2 * MILLISECOND)} == {0.16}
    rig.run(0.2)  # the standing action goes on, and keeps the lease
    assert rig.emulated.duty == pytest.approx(0.8)
    rig.robot.write(rig.port.time, rig.robot.safe_action)
    assert rig.emulated.duty == 0


@pytest.mark.parametrize(
    ("kind", "fault", "limits", "message"),
    [("arduino", "jam", {"duty": 0.8, "speed": 28, "current": 1.2}, "current reads 1.6 A")]
    + [("arduino", "push", None, "speed reads")]
    + [(kind, "jam", {"speed": 1, "current": 0.9, "temperature": 60}, "j1.current reads") for kind in SERVOS]
    + [(kind, "push", None, "j1.speed reads") for kind in SERVOS]
    + [(kind, "overheat", None, "j1.temperature reads 8. degC") for kind in SERVOS],
)
def test_a_tripped_limit_stays_safe_until_rearmed(kind, fault, limits, message):
    rig = Rig(kind, **{"limits": limits} if limits else {}).arm()
    rig.run(0.3, 0.3)
    rig.run(0.3, 0.8)
    rig.inject(fault, id=1, lasts_s=0.2)
    with pytest.raises(DeviceFault, match=message):
        rig.run(0.2, 0.8)
    assert_stays_safe(rig)
    if fault != "push":
        assert_moves_again(rig)


@servo_kinds
def test_an_arm_outside_its_range_gets_no_torque(kind):
    rig = Rig(kind)
    rig.motors[4].position = 1.3
    with pytest.raises(DeviceFault, match=r"j4\.position reads 1\.\d+ rad"):
        rig.arm()
    rig.robot.halt()
    assert_untouched(rig)


@every_kind
def test_coasting_cuts_the_power_stage(kind):
    rig = Rig(kind, safe_state="coast").arm()
    rig.run(0.3, 0.8)
    rig.robot.halt()
    rig.wait(0.01)
    assert [motor.current for motor in rig.motors.values()] == [0] * len(rig.motors)


@every_kind
def test_the_run_goes_on_with_one_reply_in_a_hundred_lost_or_damaged(kind):
    rig = Rig(kind, emulator={"lose": 0.01, "corrupt": 0.01, "slip": 0.01}).arm()
    samples = []
    for swing in range(30):
        samples += rig.run(1, 0.5 if swing % 2 else -0.5)
    good = [sample for sample in samples if sample]
    assert len(good) > 0.94 * len(samples)
    assert sum(sample.reward for sample in good) == pytest.approx(-30, abs=0.11)  # nothing is lost with a reading
    assert not any(sample.truncated for sample in good)
    names = ["replies"] if kind == "arduino" else [f"j{number} (id {number})" for number in range(1, 7)]
    assert all(rig.robot.counts()[f"{name} {how}"] > 0 for name in names for how in ("lost", "corrupt"))


@every_kind
def test_a_clean_line_counts_no_errors(kind):
    rig = Rig(kind).arm()
    for swing in range(10):
        assert all(rig.run(0.3, 1.0 if swing % 2 else -1.0))
    assert rig.robot.counts() == {}


@servo_kinds
@pytest.mark.parametrize("silent", [1, 3, 6])
def test_five_servos_stop_and_the_silent_one_is_named(kind, silent):
    rig = Rig(kind, emulator={"loads": []}).arm()
    rig.run(0.3, 1.0)
    rig.robot.write(rig.port.time, np.ones(6))
    rig.inject("silence", id=silent, at_s=0.001)
    rig.wait(0.002)
    since = rig.port.time
    with pytest.raises(DeviceFault, match=rf"^j{silent} \(id {silent}\) did not confirm the stop. The others have"):
        rig.robot.halt()
    stops = rig.noted("command", since)
    assert {entry[2] for entry in stops} == set(range(1, 7)) - {silent}
    assert all(entry[0] - since < 3 * MILLISECOND and abs(entry[3][0] - entry[3][1]) < 0.03 for entry in stops)


@servo_kinds
def test_a_servo_that_goes_silent_takes_the_blame_alone(kind):
    rig = Rig(kind).arm()
    rig.inject("silence", id=2)
    with pytest.raises(DeviceFault, match=r"No good reply from j2 \(id 2\)\."):
        rig.run(1, 0.5)
    assert list(rig.robot.counts()) == ["j2 (id 2) lost"]
    with pytest.raises(DeviceFault, match=r"^j2 \(id 2\) did not confirm"):
        rig.robot.halt()


@every_kind
def test_after_a_replug_the_run_continues_once_rearmed(kind):
    rig = Rig(kind).arm()
    rig.run(0.3, 0.5)
    rig.inject("unplug", lasts_s=1)
    with pytest.raises(DeviceFault, match="unplugged"):
        rig.step(0.5)
    with pytest.raises(DeviceFault, match="The stop could not be sent"):
        rig.robot.halt()
    with pytest.raises(DeviceFault, match="not there"):
        rig.arm()
    rig.wait(1)
    assert_stays_safe(rig)
    assert_moves_again(rig)


def test_a_board_may_print_garbage_for_two_seconds_after_each_open():
    rig = Rig("arduino", emulator={"boot_time": "2s"}).build()
    assert 2 * SECOND < rig.port.time < 2.2 * SECOND
    rig.robot.close()
    rig.robot.reset(rig.port.time, rig.rng)
    for _ in range(150):  # and waiting for it never blocks the worker
        rig.step()
        assert rig.port.time % (20 * MILLISECOND) < 19 * MILLISECOND
    assert_moves_again(rig)


@pytest.mark.parametrize(
    ("kind", "keys", "message"),
    [("arduino", {"emulator": {"boot_time": "50ms"}}, "The board rebooted")]
    + [("arduino", {"emulator": {"boot_time": "2s"}}, "stopped answering")]
    + [(kind, {}, r"j1 \(id 1\) rebooted") for kind in SERVOS],
)
def test_a_reboot_mid_run_needs_rearming(kind, keys, message):
    rig = Rig(kind, **keys).arm()
    rig.run(0.3, 0.5)
    since = rig.port.time + 5 * MILLISECOND
    rig.inject("reboot", id=1, at_s=0.005)
    with pytest.raises(DeviceFault, match=message):
        rig.run(1, 0.5)
    rig.wait(2)
    assert_stays_safe(rig)
    assert not [entry for entry in rig.record if entry[0] > since and entry[1:3] in (("command", 1), ("torque", 1))]
    assert_moves_again(rig)


@servo_kinds
def test_an_arm_moved_while_the_host_stood_still_does_not_jump_back(kind):
    rig = Rig(kind).arm()
    rig.inject("reboot")
    rig.wait(5)
    rig.motors[1].position = -0.7
    rig.robot.write(rig.port.time, rig.robot.safe_action)
    with pytest.raises(DeviceFault, match=r"The host stood still for 5\.\d s"):
        rig.step()
    rig.robot.halt()
    rig.wait(1)
    assert rig.motors[1].position == -0.7


@servo_kinds
def test_a_read_never_follows_a_write_too_closely(kind, monkeypatch):
    def hurry(rig):
        for _ in range(20):
            rig.robot.write(rig.port.time, np.full(6, 0.1))
            rig.robot.write(rig.port.time, np.full(6, 0.2))
            rig.robot.read(rig.port.time)
        return rig.noted("collision"), rig.robot.counts()

    assert hurry(Rig(kind).arm()) == ([], {})
    rig = Rig(kind).arm()
    monkeypatch.setattr("midstride.devices.robots.servos.bus.GAP_NS", 0)
    assert all(hurry(rig))  # the emulator does have this fault


@pytest.mark.parametrize(("kind", "keys"), [("arduino", {}), ("dynamixel", {}), ("dynamixel", {"mode": "velocity"})])
def test_the_device_stops_itself_when_the_host_dies(kind, keys):
    rig = Rig(kind, **keys).arm()
    rig.run(0.5, 0.8)
    rig.robot.write(died := rig.port.time, np.full(len(rig.motors), 0.8))
    assert min(rig.speeds()) > 0.5
    rig.wait(1)
    stops = [entry[0] - died for entry in rig.noted("watchdog")]
    assert len(stops) == len(rig.motors)
    assert all(0 <= stop - rig.robot.watchdog_s * SECOND <= 20 * MILLISECOND for stop in stops)
    assert max(rig.speeds()) < 0.01
    rig.robot.close()
    rig.build().robot.halt()  # as a restarted worker does
    assert_moves_again(rig)


def test_a_restarted_worker_stops_the_wheels_whose_watchdog_its_reads_have_fed():
    rig = Rig("dynamixel", mode="velocity", watchdog="2s").arm()
    rig.run(0.5, 0.8)
    rig.port.close()  # as a killed worker's is
    rig.build().robot.halt()
    rig.wait(0.3)
    assert max(rig.speeds()) < 0.01


def test_wheels_stop_when_a_fault_interrupts_their_re_engaging():
    rig = Rig("dynamixel", mode="velocity", watchdog="2s").arm()
    rig.run(0.5, 0.8)
    rig.emulated.servos[2].memory[98] = 255  # its watchdog alone has tripped, behind a loose connector
    while not rig.robot.counts().get("watchdog stops"):
        rig.step(0.8)
    rig.inject("silence", id=2)
    with pytest.raises(DeviceFault, match=r"j2 \(id 2\) stopped answering"):
        rig.run(0.2)
    with pytest.raises(DeviceFault, match=r"^j2 \(id 2\) did not confirm the stop"):
        rig.robot.halt()
    rig.wait(0.3)
    assert max(speed for number, speed in enumerate(rig.speeds(), 1) if number != 2) < 0.01


def test_feetech_goes_only_a_small_step_when_the_host_dies():
    rig = Rig("feetech").arm()
    rig.run(0.5, 1.0)
    rig.robot.write(rig.port.time, np.ones(6))
    before = rig.motors[1].position
    rig.wait(5)
    assert rig.robot.watchdog_s is None
    assert 0 < rig.motors[1].position - before <= 0.17  # a period and its lag at 1 rad/s, and friction


@pytest.mark.parametrize("kind", ["arduino", "dynamixel"])
def test_a_short_stall_of_the_host_costs_only_the_episode(kind):
    rig = Rig(kind).arm()
    rig.wait(0.3)
    assert next(sample for sample in rig.run(0.3) if sample).truncated
    assert rig.robot.counts() == {"watchdog stops": 1}
    assert_moves_again(rig)


def test_a_halted_dynamixel_still_takes_goals_from_other_programs():
    rig = Rig("dynamixel").arm()
    rig.robot.close()
    rig.wait(1)
    assert [(servo.memory[64], servo.memory[98]) for servo in rig.emulated.servos.values()] == [(1, 0)] * 6


def test_the_boards_clock_is_unwrapped():
    rig = Rig("arduino").build()
    rig.emulated.clock_offset_us = 2**32 - 500_000
    before = rig.robot.interface.read()[-1]
    rig.wait(1)
    assert rig.robot.interface.read()[-1] - before == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(
    ("kind", "keys", "message"),
    [(kind, {"emulator": {"baud": 115200}}, "set baud = 115200") for kind in SERVOS]
    + [
        (kind, {"emulator": {"ids": [1, 2, 4, 5, 6, 9]}}, r"^j3 \(id 3\) did not .* ids 1, 2, 4, 5, 6, 9")
        for kind in SERVOS
    ]
    + [("feetech", {"emulator": {"baud": 19200}}, "set baud = 19200")]
    + [("dynamixel", {"emulator": {"baud": 4500000}}, "set baud = 4500000")]
    + [(kind, {"emulator": {"ids": []}}, "power supply") for kind in SERVOS]
    + [(kind, {"limits": {"speed": 1, "temperature": 60}}, "set `current`") for kind in SERVOS]
    + [
        ("dynamixel", {"limits": {"speed": 9, "temperature": 60, "current": 1}}, "takes speeds of .* 4.8 rad/s"),
        ("arduino", {"emulator": {"baud": 9600}}, "set baud = 9600"),
        ("arduino", {"emulator": {"lose": 1}}, "Upload a sketch"),
        ("arduino", {"limits": {"duty": 1}}, r"limits set.*speed \(rad/s\), current \(A\)"),
        ("arduino", {"limits": {"dooty": 1}}, "'dooty'.*It has: position, speed, current, duty"),
        ("arduino", {"limits": {"duty": [0.2, 1], "speed": 1, "current": 1}}, "include the safe value 0"),
    ],
)
def test_a_wrong_setup_gives_its_fix_and_no_movement(kind, keys, message):
    rig = Rig(kind, **keys)
    with pytest.raises(BadInput, match=message):
        rig.build()
    assert_untouched(rig)
    assert not rig.port.is_open


@pytest.mark.parametrize(
    ("kind", "address", "value", "message"),
    [
        ("feetech", 33, 1, r"is in velocity \(wheel\) mode, not position mode"),
        ("feetech", 33, 3, "is in step mode"),
        ("feetech", 3, 10, "is model 778, which is not supported.* HLS"),
        ("feetech", 10, 7, "accepts only -0.39 to 3.14 rad"),
        ("feetech", 2, 1, "SCS series"),
        ("dynamixel", 11, 1, "is in velocity mode"),
        ("dynamixel", 11, 4, "is in extended position mode"),
        ("dynamixel", 10, 4, "time-based profile"),
        ("dynamixel", 6, 37, "watchdog needs 38"),
        ("dynamixel", 1, 0, "Only the X series"),
    ],
)
def test_a_servo_set_up_for_something_else_is_refused(kind, address, value, message):
    rig = Rig(kind)
    rig.emulated.servos[5].memory[address] = value
    with pytest.raises(BadInput, match=rf"j5 \(id 5\) .*{message}"):
        rig.build()


@pytest.mark.parametrize(
    ("kind", "keys", "message"),
    [
        ("feetech", {"limits": {}}, "Add speed and temperature"),
        ("feetech", {"joints": {"a": {"id": 1}}}, "Give a a range"),
        ("feetech", {"joints": {"a": {"id": 1, "range": [-90, 90]}}}, "in radians"),
        ("feetech", {"joints": {"a": {"id": 1, "range": 1}, "b": {"id": 1, "range": 1}}}, "two joints have id 1"),
        ("feetech", {"mode": "velocity"}, "no watchdog"),
        ("dynamixel", {"watchdog": "60ms"}, "from 125ms"),
        ("arduino", {"safe_action": 0.5}, "safe action is to rest"),
        ("arduino", {"limits": {"duty": [1, -1]}}, "low below high"),
        ("arduino", {"limits": {"duty": float("inf")}}, "finite"),
    ],
)
def test_unsafe_settings_are_refused(kind, keys, message):
    with pytest.raises(ValueError, match=message):
        settings(kind, **keys)


def test_a_robot_whose_readings_stop_is_put_at_rest_after_five_periods():
    rig = Rig("arduino").arm()
    rig.run(0.3, 0.5)
    rig.port.tamper = lambda data: b""
    duties = [(rig.step(), rig.emulated.duty)[1] for _ in range(6)]
    assert duties == [0.5, 0.5, 0.5, 0.5, 0, 0]
