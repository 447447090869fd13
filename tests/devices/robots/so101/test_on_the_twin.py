"""The SO-101's driver, with the files that `init` writes. It is judged by the twin's own state."""

import json
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import midstride
from midstride import BadInput, DeviceFault, RunFailed
from midstride.config.load import draft
from midstride.config.worlds.limits import tighter_limits
from midstride.devices.emulators.process import emulate
from midstride.devices.robots.so101 import kinematics
from midstride.running.prepare import check_world

from support.emulated import Paced, Rig
from support.so101 import RANGES, write_calibration

pytest.importorskip("mujoco")
trials = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[4] / "benchmarks" / "so101_trials.py")))
both_supplies = pytest.mark.parametrize("supply", trials.SUPPLIES.values(), ids=trials.SUPPLIES)
MIDDLE = (0.235, 0, 0.12)


@pytest.fixture(scope="module")
def experiment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("so101")
    return midstride.init("so101", folder, emulator=True, calibration=write_calibration(folder / "arm.json"))[0]


def twin_rig(experiment, changes=None):
    return Rig(check_world(draft(experiment, changes or {})))


def park(rig):
    """Returns the scene after each period."""
    scenes = []
    while not rig.robot.park_step(rig.port.time):
        rig.wait(0.097)
        scenes.append(rig.twin.scene())
    rig.robot.halt()
    return scenes


def torques(record):
    """The last state of each servo's."""
    entries = [json.loads(line) for line in record.read_text().splitlines()]
    return list({servo: on for _, what, servo, on in entries if what == "torque"}.values())


@both_supplies
def test_holding_and_rearming_move_nothing(experiment, supply):
    assert trials.drift_rad(experiment, supply, "virtual") < 0.005


@both_supplies
def test_a_jam_halts_within_half_a_second(experiment, supply):
    assert trials.jam_halt_s(experiment, supply, "virtual") < 0.5


@both_supplies
@pytest.mark.parametrize("speed", [0.05, 0.1])
def test_an_unseen_obstacle_halts_within_half_a_second(experiment, supply, speed):
    assert 0 < trials.obstacle_halt_s(experiment, supply, "virtual", speed) < 0.5


@both_supplies
def test_commanded_speeds_are_reached(experiment, supply):
    assert max(trials.speed_errors(experiment, supply, "virtual")) < 0.2


@both_supplies
@pytest.mark.parametrize("actions", ["grasp", "joints"])
@pytest.mark.parametrize("seconds", [60, pytest.param(600, marks=pytest.mark.slow)])
def test_exploring_neither_halts_nor_touches_the_table(experiment, supply, actions, seconds):
    changes = supply | {"world.actions": actions, "world.emulator.vary": actions == "joints"}
    assert trials.exploration(experiment, changes, "virtual", seconds)[:2] == (0, 0)


@both_supplies
@pytest.mark.parametrize("shift", [0, 300])
def test_it_rises_slowly_to_its_start_and_parks_without_a_fall(tmp_path, supply, shift):
    ranges = {name: (low + shift, high + shift) for name, (low, high) in RANGES.items()} | {"wrist_roll": (0, 4095)}
    file = write_calibration(tmp_path / "arm.json", ranges)
    rig = twin_rig(midstride.init("so101", tmp_path, emulator=True, calibration=file)[0], supply).build()
    rig.robot.reset(rig.port.time, rig.rng)
    rising = [rig.twin.scene()]
    while not (sample := rig.step()):
        rising.append(rig.twin.scene())
    assert rising[0].angles[1] < -1.7 and rising[-1].grasp_point == pytest.approx(MIDDLE, abs=0.005)
    assert sample.raw[30:33] == pytest.approx(rising[-1].grasp_point, abs=0.002)
    rig.run(1.5, [0.1, 0.1, -0.1, 0.5])
    parking = park(rig)
    for scenes in rising, parking[3:]:
        assert abs(np.diff([scene.angles for scene in scenes], axis=0)).max() < 0.08  # 0.8 rad/s
    assert not any(scene.touching for scene in rising[10:] + parking)
    rig.wait(2)
    assert rig.twin.scene().angles == pytest.approx(parking[-1].angles, abs=0.08)
    assert rig.robot.power() == "Torque is off at every servo."
    assert [bytes(servo.memory[46:48]) for servo in rig.emulated.servos.values()] == [b"\0\0"] * 6


def test_the_way_to_the_start_does_not_dip_into_the_table(experiment):
    def height(pose):
        return min(part.centre[2] - part.radius for part in kinematics.parts(pose))

    motion = twin_rig(experiment).build().robot.interface._motion
    poses = np.random.default_rng(0).uniform([-1.9, -1.7, -1.6, -1.6, -1, 0], [1.9, 1.7, 1.6, 1.6, 1, 1], (1500, 6))
    low = [pose for pose in poses if 0 < height(pose) < 0.04]
    assert len(low) > 50
    for pose in low:
        try:
            way = [pose, *motion.way_to_start(pose)]
        except DeviceFault:
            assert pose[1:4].sum() > 2.4  # only with its hand curled back under it does it refuse
            continue
        along = np.concatenate([np.linspace(way[leg], way[leg + 1], 20) for leg in range(len(way) - 1)])
        assert min(map(height, along)) > height(pose) - 0.008, pose


@both_supplies
def test_the_grasp_point_slides_into_the_corners_of_its_box_and_stays_inside(experiment, supply):
    rig = twin_rig(experiment, supply).arm()
    for direction, corner in ((1, 1, -1), (0.3, 0.15, 0.04)), ((-1, -1, -1), (0.17, -0.15, 0.04)):
        rig.run(4, [*0.1 * np.array(direction), 0])
        assert rig.twin.scene().grasp_point == pytest.approx(corner, abs=0.006)
    rig.run(1.6, [0, 0.1, 0, 0])
    rig.run(2.2, [0, 0, 0.1, 0])  # where the base is nearest
    assert rig.twin.scene().grasp_point == pytest.approx((0.17, 0, 0.2), abs=0.01)


def test_joint_speeds_keep_the_arm_out_of_its_base(experiment):
    rig = twin_rig(experiment, {"world.actions": "joints", "world.workspace.x": [-0.1, 0.55]}).arm()
    for _ in range(40):
        rig.step([0, 0.1, 1.5, 0, 0, 0])
        assert not rig.twin.scene().touching
    assert rig.twin.scene().grasp_point[0] < 0.15


@both_supplies
def test_it_lifts_a_cube_and_keeps_it_through_a_halt(experiment, supply):
    changes = supply | {"world.emulator.cube": "fixed", "world.workspace.z": [0.012, 0.2]}
    rig = twin_rig(experiment, changes).arm()
    rig.twin.place_cube((0.4, 0.2, 0.0125))
    rig.run(0.8, [0, 0, 0, 1])
    rig.run(1.5, [0, 0, -0.1, 0])
    x, y, _ = rig.twin.scene().grasp_point
    rig.twin.place_cube((x + 0.016, y, 0.0125))
    rig.run(1.5, [0, 0, 0, -1.5])
    rig.run(0.6, [0, 0, 0.1, -1.5])
    rig.run(4, [0, 0, 0, -1.5])
    rig.robot.halt()
    rig.wait(3)
    rig.arm().run(0.5, 0.0)
    assert rig.twin.scene().cube_held and rig.twin.scene().cube[2] > 0.05


def test_a_slow_press_is_felt_too_and_the_halt_eases_it(experiment):
    rig = twin_rig(experiment).arm()
    rig.twin.place_obstacle((0.25, 0, 0.05), (0.1, 0.1, 0.05))
    with pytest.raises(DeviceFault, match="is blocked"):
        rig.run(15, [0, 0, -0.005, 0])
    rig.robot.halt()
    rig.arm().run(0.5, [0, 0, 0.1, 0])
    assert not rig.twin.scene().touching


def test_an_obstacle_halts_the_rise(experiment):
    rig = twin_rig(experiment)
    rig.twin.place_obstacle((0.1, 0, 0.26), (0.2, 0.1, 0.02))
    with pytest.raises(DeviceFault, match="is blocked"):
        rig.arm()


def test_another_calibration_is_refused_and_a_likely_leader_is_named(experiment):
    rig = twin_rig(experiment, {"world.emulator.registers": [{"address": 9, "bytes": [0, 3], "id": 2}]})
    with pytest.raises(BadInput, match=r"shoulder_lift \(id 2\) is calibrated from 768 .* the leader"):
        rig.build()
    rig = twin_rig(
        experiment,
        {"world.emulator.registers": [{"address": 16, "bytes": [0xE8, 3]}, {"address": 48, "bytes": [0xE8, 3]}]},
    )
    assert "may be the leader" in rig.build().robot.notices[0]
    assert not twin_rig(experiment).build().robot.notices
    assert "press on a table" in twin_rig(experiment, {"world.workspace.z": [0, 0.2]}).build().robot.notices[0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"world.workspace.z": [4, 20]}, "in metres, not cm"),
        ({"world.workspace.speed": 10}, "in m/s"),
        ({"world.workspace.x": [0.5, 0.6]}, r"cannot reach \[0.55"),
        ({"world.joints.elbow_flex.calibration": [0, 4095]}, "not calibrated"),
        ({"world.joints.elbow_flex.range": 2}, "accepts only"),
        ({"world.emulator.registers": [{"address": 21, "bytes": [0]}]}, "P gain of 0"),
        ({"world.emulator.registers": [{"address": 48, "bytes": [100, 0]}]}, "limited to 10% of its torque"),
    ],
)
def test_bad_settings_are_refused(experiment, changes, message):
    with pytest.raises(BadInput, match=message):
        twin_rig(experiment, changes).build()


def test_a_resumed_run_obeys_the_tighter_workspace(experiment):
    stored = draft(experiment).tables["world"]
    present = draft(experiment, {"world.workspace.z": [0.06, 0.3], "world.workspace.speed": 0.05}).tables["world"]
    merged, sentences = tighter_limits(stored, present)
    assert merged["workspace"] == stored["workspace"] | {"z": [0.06, 0.2], "speed": 0.05} and len(sentences) == 2


@pytest.mark.parametrize("length", [{"duration": 7}, {"duration": 2}, {"steps": 15}, {"episodes": 1}])
def test_a_run_that_reaches_its_length_parks(experiment, tmp_path, length):
    keys = {"set": {"world.emulator.record": tmp_path / "record"}, "clock": "virtual", "out": False, "quiet": True}
    if length == {"duration": 2}:  # it is still rising
        with pytest.raises(RunFailed, match="still rising"):
            midstride.run(experiment, **keys, **length)
    else:
        assert midstride.run(experiment, **keys, **length).summary["world_seconds"] < 9  # parking is not counted
    assert torques(tmp_path / "record") == [False] * 6


def test_a_run_that_is_stopped_or_halted_holds(experiment, tmp_path):
    changes = {"world.emulator.record": tmp_path / "record", "agent.updates_per_step": 0}
    keys = {"clock": "virtual", "out": False, "quiet": True}
    midstride.run(experiment, set=changes, watch=lambda run: run.summary()["steps"] and run.stop(), **keys)
    assert torques(tmp_path / "record") == [True] * 6
    for at in "6s", "9s":  # before its length, and while it parks
        fault = {"world.emulator.faults": [{"kind": "overheat", "id": 1, "at": at, "lasts": "3s"}]}
        with pytest.raises(RunFailed, match="temperature"):
            midstride.run(experiment, set=changes | fault, duration=7.5, **keys)
        assert torques(tmp_path / "record") == [True] * 6


@pytest.mark.slow
def test_park_folds_an_arm_that_was_left_holding(experiment):
    world = check_world(draft(experiment, {"world.reply_timeout": "100ms"}))
    with emulate(world.emulator_config()) as emulator:
        changes = {"world.port": emulator.port, "world.reply_timeout": "100ms"}
        assert midstride.park(experiment, set=changes) == "Torque is off at every servo."
        with Paced(world.model_copy(update={"port": emulator.port}).connect()) as paced:
            paced.arm().robot.halt()
            assert "midstride park" in paced.robot.power()
        with pytest.raises(BadInput, match="--arm"):
            midstride.park(experiment, set=changes)
        assert emulator.twin().scene().grasp_point == pytest.approx(MIDDLE, abs=0.02)
        assert midstride.park(experiment, set=changes, arm=True) == "Torque is off at every servo."
        assert emulator.twin().scene().angles[1] < -1.65
