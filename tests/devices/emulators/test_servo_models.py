"""The emulated servos against figures worked by hand from Rhoban's measurements and the makers' tables."""

import pytest

from midstride.devices.emulators.config import EmulatorFault, Preset
from midstride.devices.emulators.feetech import calibration_registers
from midstride.runtime.errors import BadInput

from support.bare_servos import COUNT_RAD, BareServos, signed
from support.emulated import Rig, settings


@pytest.mark.parametrize(("volts", "gain", "nm_per_rad"), [(None, None, 6.0), (7.4, 32, 17.75)])
def test_the_shoulder_sags_by_its_load_over_its_stiffness(volts, gain, nm_per_rad):
    """The stiffness is 0.166 · P · volts · 1.21 / 2.68. Friction may hold up to 0.052 Nm, and a count is 0.027."""
    bus = BareServos(volts=volts, gain=gain)
    bus.wait(1)
    assert bus.position(2) == 2048  # limp, it rests
    bus.set_goal(2, 2048)
    bus.wait(2)
    assert (bus.position(2) - 2048) * COUNT_RAD * nm_per_rad == pytest.approx(0.539, abs=0.07)


def test_a_jammed_step_draws_the_current_and_load_of_its_duty():
    bus = BareServos()
    bus.motors[1].jammed = True
    bus.set_goal(1, 2048 - 0.15 / COUNT_RAD)
    bus.wait(0.2)
    assert bus.word(1, 69) * 0.0065 == pytest.approx(0.166 * 16 * 0.15 * 5 / 2.68, abs=0.01)
    assert signed(bus.word(1, 60), 10) == pytest.approx(-398, abs=2)


def test_a_long_grasp_overloads_the_gripper_until_it_is_eased():
    bus = BareServos()
    for servo in (1, 6):
        bus.motors[servo].jammed = True
        bus.set_goal(servo, 2048 + 0.25 / COUNT_RAD)
    bus.wait(1.9)
    assert (bus.status(6), bus.word(6, 60)) == (0, 500)
    bus.wait(0.3)
    assert (bus.status(6), bus.word(6, 60)) == (32, 200)
    assert bus.status(1) == 0  # at 66%, under its 80%
    bus.set_goal(6, 2048 + 0.08 / COUNT_RAD)
    bus.wait(0.1)
    assert bus.status(6) == 0


def test_a_speed_cap_stays_until_the_power_is_cycled():
    bus = BareServos(presets=(Preset(46, (100, 0)),))
    bus.set_goal(1, 3000)
    bus.wait(2)
    before = bus.position(1)
    bus.wait(1)
    assert bus.position(1) - before == pytest.approx(100, abs=2)
    bus.emulator.inject(bus.now, EmulatorFault("reboot"))
    bus.wait(0.2)
    assert bus.word(1, 46) == 0


@pytest.mark.parametrize(("phase", "reads"), [(12, 1748), (28, 1748 + 4096)])
def test_with_phase_bit_4_it_can_wake_up_a_turn_off(phase, reads):
    """The magnet is at 1748 − 2000, which is 3844, and the servo subtracts its offset from that."""
    presets = [Preset(at, tuple(data)) for at, data in calibration_registers(-2000, 0, 4095).items()]
    bus = BareServos(presets=(*presets, Preset(18, (phase,))))
    bus.motors[1].position = -300 * COUNT_RAD
    bus.servos[1].power_on()
    assert bus.position(1) == reads


def test_goals_are_clipped_to_the_calibrated_range():
    bus = BareServos(presets=tuple(Preset(at, tuple(data)) for at, data in calibration_registers(0, 900, 2500).items()))
    bus.set_goal(1, 4000)
    bus.wait(2)
    assert bus.position(1) == pytest.approx(2500, abs=6)


def test_a_dynamixel_sags_by_the_factorys_gain():
    """800 / 128 of 885 for each count is 4.6 a radian, and it stalls at 4.1 Nm."""
    rig = Rig("dynamixel", emulator={"loads": [2, 0, 0, 0, 0, 0]})
    rig.emulated.servos[1].write(0, 64, b"\1")
    rig.wait(2)
    assert rig.motors[1].position * 4.6 * 4.1 == pytest.approx(2, abs=0.17)


@pytest.mark.parametrize(
    ("kind", "keys", "complaint"),
    [
        ("arduino", {"volts": 5}, "are for servos"),
        ("dynamixel", {"twin": True}, "Feetech servos"),
        ("feetech", {"gain": 800}, "at most 254"),
        ("feetech", {"loads": [1, 2]}, "one for each"),
        ("feetech", {"cube": "random"}, "twin = true"),
        ("feetech", {"twin": True, "ids": [1]}, "ids 1 to 6"),
        ("feetech", {"registers": [{"address": 3, "bytes": [1], "id": 9}]}, "names id 9"),
        ("feetech", {"registers": [{"address": 86, "bytes": [1, 2]}]}, "the last is 86"),
    ],
)
def test_settings_that_cannot_work_are_named(kind, keys, complaint):
    with pytest.raises(BadInput, match=complaint), settings(kind, emulator=keys).staged():
        pass
