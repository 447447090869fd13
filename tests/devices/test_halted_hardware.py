"""Hardware that is too hot, silent or left behind by a killed worker."""

import time

import numpy as np
import pytest

import midstride
from midstride import DeviceFault, Sample
from midstride.runtime.durations import SECOND, nanos

from support.emulated import SERVOS, Rig
from support.own_hardware import Motor, guard, variant

servo_kinds = pytest.mark.parametrize("kind", SERVOS)
PERIOD = nanos(0.025)


def tend(rig, seconds):
    """The notices, each with its time."""
    notices, end = [], rig.port.time + nanos(seconds)
    while rig.port.time < end:
        rig.wait(rig.robot.period_s)
        if notice := rig.robot.tend(rig.port.time):
            notices.append((rig.port.time, notice))
    return notices


def overheated(kind, **fault):
    rig = Rig(kind).arm()
    rig.inject("overheat", id=2, **fault)
    with pytest.raises(DeviceFault, match="temperature"):
        rig.run(0.2, 0.0)
    rig.robot.halt()
    return rig


def switched_off(rig):
    return [(when, servo) for when, _, servo, on in rig.noted("torque") if not on]


@servo_kinds
def test_a_servo_that_stays_hot_loses_torque_five_seconds_after_a_warning(kind):
    rig = overheated(kind)
    assert rig.robot.needs_tending and "84 °C" in rig.robot.power()
    (warned, warning), (_, last) = tend(rig, 8)
    assert "j2 (id 2)" in warning and "Support the arm" in warning and last.startswith("Torque is off at j2")
    ((when, servo),) = switched_off(rig)
    assert servo == 2 and 4.9 < (when - warned) / SECOND < 5.4
    assert not rig.robot.needs_tending
    rig.robot.halt()
    assert "off at j2 (id 2):" in rig.robot.power() and "on at j1 (id 1), j3" in rig.robot.power()
    assert rig.robot.counts().keys() <= {"j2 (id 2) doubted"}


@servo_kinds
def test_a_servo_that_cools_keeps_holding(kind):
    rig = overheated(kind, lasts_s=2)
    assert "left alone" in tend(rig, 6)[-1][1]
    assert not switched_off(rig) and rig.robot.power().startswith("Torque is on at every servo")


@servo_kinds
def test_a_servo_that_heats_up_after_another_halt_loses_torque_though_one_is_silent(kind):
    rig = Rig(kind).arm()
    rig.robot.halt()
    rig.inject("silence", id=1)
    rig.inject("overheat", id=4, at_s=1)
    tend(rig, 7)
    assert [servo for _, servo in switched_off(rig)] == [4]
    assert "unknown at j1 (id 1)" in rig.robot.power()


@servo_kinds
def test_retrying_to_arm_does_not_put_off_the_cutoff(kind):
    rig = overheated(kind)
    for _ in range(6):
        tend(rig, 1)
        with pytest.raises(DeviceFault, match="temperature"):
            rig.arm()
        rig.robot.halt()
    assert [entry[3] for entry in rig.noted("torque") if entry[2] == 2] == [True, False]


@servo_kinds
def test_closing_keeps_the_word_of_a_warning_but_drops_no_arm_without_one(kind):
    rig = overheated(kind)
    rig.robot.close()
    assert not switched_off(rig)
    tend(rig.build(), 1)
    rig.robot.close()
    assert [servo for _, servo in switched_off(rig)] == [2]


@servo_kinds
def test_a_hot_servo_out_of_reach_is_reported_and_switched_off_once_it_is_back(kind):
    rig = overheated(kind)
    rig.inject("unplug", lasts_s=7)
    assert "Cut the power" in tend(rig, 6)[-1][1]
    assert rig.robot.power().startswith("Torque is unknown at every servo")
    tend(rig, 2)
    assert [servo for _, servo in switched_off(rig)] == [2]


def test_tending_does_not_keep_a_wheel_turning_that_missed_the_stop():
    rig = Rig("dynamixel", mode="velocity", watchdog="2s").arm()
    rig.run(0.5, 0.8)
    rig.inject("silence", id=2, lasts_s=0.5)
    with pytest.raises(DeviceFault, match="did not confirm"):
        rig.robot.halt()
    tend(rig, 1.5)
    assert max(rig.speeds()) < 0.01


@pytest.mark.parametrize(
    ("kind", "keys", "halted"),
    [("arduino", {}, "off"), ("feetech", {}, "on"), ("dynamixel", {"safe_state": "coast"}, "off")],
)
def test_a_robot_says_whether_torque_is_on(kind, keys, halted):
    rig = Rig(kind, **keys).arm()
    assert rig.robot.power().startswith("Torque is on")
    rig.robot.halt()
    assert rig.robot.power().startswith(f"Torque is {halted}")
    rig.arm().inject("unplug")
    with pytest.raises(DeviceFault):
        rig.robot.halt()
    assert "unknown" in rig.robot.power()


@servo_kinds
def test_a_fresh_instance_eases_a_blocked_joint_to_half_its_torque(kind):
    keys = {"watchdog": "2s"} if kind == "dynamixel" else {}
    rig = Rig(kind, limits={"speed": 1, "current": 3, "temperature": 60, "blocked": 3}, **keys).arm()
    rig.inject("jam", id=3)
    rig.run(0.5, 1.0)
    rig.port.close()  # as a killed worker's is
    motor = rig.motors[3]
    stall_current = motor.volts / motor.model.ohms
    assert motor.current > 0.9 * stall_current
    rig.build().robot.halt()
    rig.wait(0.5)
    assert motor.current < 0.51 * stall_current and max(rig.speeds()) < 0.01


class Flaky(Motor):
    answer = Sample(np.zeros(2, np.float32))

    def read(self, now):
        return self.answer


class Host:
    """Reads a guarded device once a period."""

    def __init__(self, motor):
        self.motor, self.device, self.now = motor, guard(motor, heat=(0, 5)), 0
        self.device.reset(0, None)

    def run(self, seconds, answer=Flaky.answer):
        self.motor.answer = answer
        for _ in range(nanos(seconds) // PERIOD):
            self.now += PERIOD
            self.device.read(self.now)


@pytest.mark.parametrize("answer", [None, Sample(np.float32([np.nan, 0]))])
def test_your_own_hardware_is_halted_after_two_seconds_of_silence(answer):
    host = Host(Flaky())
    host.run(1)
    host.run(1.9, answer)
    host.run(1)
    with pytest.raises(DeviceFault, match=r"no finite reading for 2\.[01] s"):
        host.run(13, answer)
    host.device.halt()
    host.device.reset(host.now, None)
    host.run(5, None)
    host.run(1)


def test_a_silence_goes_on_through_the_reset_that_a_time_limit_brings():
    host = Host(Flaky())
    host.run(1)
    host.run(0.5, None)
    host.device.reset(host.now, None)
    with pytest.raises(DeviceFault, match="no finite reading"):
        host.run(2, None)


def test_a_long_reset_is_no_silence_even_for_a_slow_sensor():
    host = Host(Flaky())
    for _ in range(3):
        host.run(0.025)
        host.run(0.1, None)
    host.device.reset(host.now, None)
    host.run(30, None)
    host.run(1)


def test_a_reset_that_blocks_is_no_silence(monkeypatch):
    clock = [0]
    monkeypatch.setattr(time, "monotonic_ns", lambda: clock[0])
    device = guard(variant(reset=lambda *_: clock.__setitem__(0, 5 * SECOND))(), heat=(0, 5))
    device.reset(0, None)
    assert device.read(5 * SECOND + PERIOD)


def test_your_own_hardware_is_halted_when_the_host_stood_still_and_a_simulator_is_not():
    hardware, simulator = Host(Flaky()), Host(type("Simulated", (Flaky,), {"hardware": False})())
    for host in hardware, simulator:
        host.run(1)
        host.now += 13 * SECOND
    simulator.run(5, None)
    with pytest.raises(DeviceFault, match="stood still for 13"):
        hardware.run(1)


OWN = """
import fcntl, pathlib
from support.own_hardware import Motor
HERE = pathlib.Path(__file__).parent

class Locked(Motor):
    def __init__(self):
        super().__init__()
        print("hello")
        self.port = open(HERE / "port", "w")
        fcntl.flock(self.port, fcntl.LOCK_EX | fcntl.LOCK_NB)
    def halt(self):
        (HERE / "halted").touch()
    def close(self):
        self.port.close()

class LockFile(Motor):
    def __init__(self):
        (HERE / "lock").touch(exist_ok=False)
    def close(self):
        (HERE / "lock").unlink()

class Lazy(Motor):
    def halt(self):
        self.opened_by_reset.close()
"""


@pytest.mark.parametrize(
    ("name", "arm", "verdict", "found"),
    [
        ("Locked", False, "warning", "only --arm tries halt()"),
        pytest.param("Locked", True, "ok", "both worked", marks=pytest.mark.slow),
        ("LockFile", False, "PROBLEM", "cannot be made again unless it was closed: FileExistsError"),
        ("Lazy", True, "PROBLEM", "cannot be halted and closed: AttributeError"),
    ],
)
def test_doctor_tries_what_the_janitor_would_do(name, arm, verdict, found, tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    (file := tmp_path / "own.toml").write_text(f'[world]\nkind = "own.py:{name}"\nperiod = "20ms"\nlimits.action = 1')
    lines = str(midstride.doctor(file, arm=arm)).split("\n")
    (killed,) = [line for line in lines if "driver and world killed" in line]
    (alone,) = [line for line in lines if "cable pulled" in line]
    assert killed.startswith(verdict) and found in killed
    assert alone.startswith("warning") and "NO WATCHDOG" in alone
    assert (tmp_path / "halted").exists() == (name == "Locked" and arm)
    assert not (tmp_path / "lock").exists()
