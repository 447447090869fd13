"""The twin's physics and pictures, worked through the servos' registers with no driver."""

import ctypes.util
from contextlib import closing

import numpy as np
import pytest
from scipy.optimize import least_squares

from midstride.devices.device import DeviceFault
from midstride.devices.emulators.config import EmulatorConfig, EmulatorFault, TwinConfig
from midstride.devices.emulators.process import emulate
from midstride.runtime.errors import BadInput

from support.bare_servos import COUNT_RAD, BareServos

mujoco = pytest.importorskip("mujoco")
KITS = [{"volts": 5.0, "gain": 16}, {"volts": 7.4, "gain": 32}]
needs_egl = pytest.mark.skipif(not ctypes.util.find_library("EGL"), reason="apt-get install libegl1 libgl1-mesa-dri")


class Arm(BareServos):
    """Moves as a person with a leader arm would, correcting for sag by eye."""

    def __init__(self, volts=None, gain=None, **twin):
        super().__init__(twin=TwinConfig(**twin), volts=volts, gain=gain)
        self.goals = np.array([self.position(servo) for servo in self.servos], float)

    def move(self, angles, seconds=1.5):
        """The jaw's goal is left alone if only five angles are given."""
        for _ in range(round(seconds / 0.05)):
            error = np.subtract(angles, self.twin.scene().angles[: len(angles)])
            self.goals[: len(angles)] += np.clip(0.2 * error, -0.06, 0.06) / COUNT_RAD
            self.send()

    def send(self):
        for servo, goal in zip(self.servos, self.goals, strict=True):
            self.set_goal(servo, goal)
        self.wait(0.05)

    def pointing_down_at(self, point, yaw=0.0):
        """The first five angles that put the grasp point there, with the jaw opening toward `yaw`."""
        model, data = self.twin.model, mujoco.MjData(self.twin.model)

        def pose(three):
            return [*three, np.pi / 2 - three[1] - three[2], yaw + three[0]]

        def miss(three):
            data.qpos[:5] = pose(three)
            mujoco.mj_kinematics(model, data)
            return data.site("grasp_point").xpos - point

        return pose(least_squares(miss, np.zeros(3)).x)

    def rise(self):
        self.move([0, -1.2, 0.9, 1.0, 0, 0.6], 1)
        return self


def test_its_gravity_torques_and_grasp_point_are_the_published_ones():
    model = Arm().twin.model
    data = mujoco.MjData(model)
    mujoco.mj_forward(model, data)
    assert -data.qfrc_bias[1:4] == pytest.approx([0.539, 0.453, 0.117], rel=0.05)
    assert data.site("grasp_point").xpos == pytest.approx([0.3914, 0, 0.2265])


@pytest.mark.parametrize("kit", KITS)
def test_held_out_level_its_servos_draw_the_current_of_those_torques(kit):
    arm = Arm(**kit).rise()
    arm.move(np.zeros(6), 4)
    arm.wait(1)
    torques = [arm.word(servo, 69) * 0.0065 * 1.21 for servo in (2, 3, 4)]
    assert torques == pytest.approx([0.539, 0.453, 0.117], abs=0.06)  # friction holds up to 0.052
    for servo in arm.servos.values():
        servo.write(arm.now, 40, b"\0")
    arm.wait(2)
    assert "table" in arm.twin.scene().touching and arm.twin.scene().table_touches > 0


def test_it_starts_folded_and_limp_at_the_ends_of_the_calibration_that_it_is_given():
    ranges = {1: (741, 3398), 2: (866, 3239), 3: (903, 3104), 4: (858, 3187), 5: (0, 4095), 6: (2029, 3492)}
    arm = Arm(calibration={servo: (-100, *ends) for servo, ends in ranges.items()})
    arm.wait(5)
    assert [arm.position(servo) for servo in (1, 2, 3, 6)] == pytest.approx([2070, 866, 3104, 2029], abs=6)
    assert [(arm.word(servo, 9), arm.word(servo, 11)) for servo in ranges] == list(ranges.values())
    assert arm.word(1, 31) == 2048 + 100
    assert arm.twin.scene().touching == ("table",)
    assert not any(servo.memory[40] for servo in arm.servos.values())


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kit", KITS)
def test_it_picks_up_a_cube_placed_at_random_and_keeps_hold_of_it(kit, seed):
    arm = Arm(cube="random", vary=True, **kit).rise()
    arm.twin.new_episode(seed)
    scene = arm.twin.scene()
    yaw = 2 * np.arctan2(scene.cube_quaternion[3], scene.cube_quaternion[0])
    beside = np.array(scene.cube) - 0.016 * np.array([np.cos(yaw), np.sin(yaw), 0])
    above = arm.pointing_down_at(np.add(beside, [0, 0, 0.05]), yaw)
    arm.move([*above, 0.6], 2.5)
    arm.move([*arm.pointing_down_at(beside, yaw), 0.6])
    assert not arm.twin.scene().cube_held
    for _ in range(20):
        arm.goals[5] -= 0.035 / COUNT_RAD
        arm.send()
    arm.move(above)
    arm.move([1, -0.5, 0, 0, 1.5], 2)
    arm.wait(0.5)
    held = arm.twin.scene()
    arm.wait(20)  # by now the gripper's overload protection has weakened it
    later = arm.twin.scene()
    assert later.cube_held and later.cube[2] > 0.2
    assert np.subtract(later.cube, later.grasp_point) == pytest.approx(
        np.subtract(held.cube, held.grasp_point), abs=1e-3
    )
    arm.move([1, -0.5, 0, 0, 1.5, 0.8])
    assert arm.twin.scene().cube[2] < 0.02


def test_a_jam_and_an_obstacle_stop_it_until_they_are_taken_away():
    arm = Arm().rise()
    arm.move(np.zeros(6), 3)
    arm.emulator.inject(arm.now, EmulatorFault("jam", lasts_s=0.5, id=1))
    arm.twin.place_obstacle((0.37, -0.1, 0.22), (0.05, 0.02, 0.05))
    arm.goals[0] += 0.5 / COUNT_RAD
    arm.send()
    arm.twin.new_episode(0)
    arm.wait(0.4)
    assert abs(arm.twin.scene().angles[0]) < 0.001
    arm.wait(1)
    scene = arm.twin.scene()
    assert scene.touching == ("obstacle",) and scene.grasp_point[1] == pytest.approx(-0.07, abs=0.012)
    arm.twin.place_obstacle(None)
    arm.wait(1)
    assert arm.twin.scene().angles[0] == pytest.approx(0.5, abs=0.02)


def test_it_varies_by_the_episodes_seed_and_only_if_asked():
    def after(seed, vary):
        arm = Arm(vary=vary)
        arm.twin.new_episode(seed)
        return arm.rise().twin.scene()

    assert after(1, vary=True) == after(1, vary=True)
    assert after(1, vary=True).angles != after(2, vary=True).angles
    assert after(1, vary=False) == after(2, vary=False)


def red_spot(frame):
    """The row and column of the cube's middle, and its number of pixels."""
    red, green, _ = frame.astype(int).transpose(2, 0, 1)
    rows, columns = np.nonzero(red > 3 * green + 20)
    return rows.mean(), columns.mean(), len(rows)


@needs_egl
def test_its_cameras_show_the_cube_where_it_is():
    from midstride.devices.emulators.twin.cameras import TwinCamera

    arm = Arm(cube="fixed").rise()
    arm.move([*arm.pointing_down_at([0.225, 0, 0.07]), 0.6], 2)
    scene = arm.twin.scene()
    with closing(TwinCamera("top", 64, 64)) as top, closing(TwinCamera("wrist", 96, 64)) as wrist:
        corners = {
            (x, y): red_spot(top.draw(scene._replace(cube=(x, y, 0.0125)))) for x in (0.18, 0.28) for y in (-0.1, 0.1)
        }
        assert all(pixels >= 20 for *_, pixels in corners.values())
        assert corners[0.28, 0.1][0] > corners[0.18, 0.1][0]  # it faces the arm, so nearer is lower
        assert corners[0.18, -0.1][1] < 20 < 44 < corners[0.18, 0.1][1]
        frame = wrist.draw(scene)
        assert frame.shape == (64, 96, 3) and frame.dtype == np.uint8
        assert red_spot(frame)[2] > 50
        assert wrist.draw(scene._replace(brightness=0.6)).mean() < 0.8 * frame.mean()


def test_another_process_reaches_the_twin_behind_a_port(tmp_path, monkeypatch):
    long_folder = tmp_path / ("x" * 120)  # longer than a socket's address can be
    long_folder.mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(long_folder))
    with emulate(EmulatorConfig("feetech", 1_000_000, (1, 2, 3, 4, 5, 6), twin=TwinConfig(cube="random"))) as emulator:
        twin = emulator.twin()
        first = twin.scene()
        twin.new_episode(5)
        assert first.touching == ("table",) and twin.scene().cube != first.cube
        twin.place_cube(np.array([0.3, 0.2, 0.0125]))
        assert twin.scene().cube == pytest.approx((0.3, 0.2, 0.0125), abs=1e-4)
        with pytest.raises(BadInput):
            twin.place_cube((1, 2))
    with pytest.raises(DeviceFault, match="does not answer"):
        twin.scene()
