"""`init so101` among LeRobot's files, with emulated arms on its ports."""

import struct
import tomllib

import pytest

import midstride
from midstride import BadInput
from midstride.devices.robots import port as ports
from midstride.devices.robots.so101.calibration import calibration_folder

from support.emulated import Rig
from support.so101 import RANGES, write_calibration

OTHER = RANGES | {"shoulder_lift": (900, 3250)}


class Desk:
    def __init__(self, folder):
        self.folder = folder
        self.arms = {}

    def save(self, kind, name, ranges=RANGES):
        return write_calibration(self.folder / "calibration" / kind / f"{name}.json", ranges)

    def plug(self, path, ranges=RANGES, leader=False):
        rig = self.arms[path] = Rig("feetech")
        rig.port.name = path
        for servo, counts in zip(rig.emulated.servos.values(), ranges.values(), strict=True):
            struct.pack_into("<HH", servo.memory, 9, *counts)
            if leader:
                struct.pack_into("<H", servo.memory, 16, 1000)
                struct.pack_into("<H", servo.memory, 48, 1000)

    def init(self, **options):
        experiment, _ = midstride.init("so101", self.folder / "out", **options)
        assert not any(rig.record for rig in self.arms.values())
        return tomllib.loads(experiment.read_text())["world"]


@pytest.fixture
def desk(tmp_path, monkeypatch):
    desk = Desk(tmp_path)
    real = ports.SerialPort
    monkeypatch.setenv("HF_LEROBOT_CALIBRATION", str(tmp_path / "calibration"))
    monkeypatch.setattr(ports, "adapters", lambda: {path: f"usb:1a86:55d3:{path}" for path in desk.arms})
    monkeypatch.setattr(
        ports, "SerialPort", lambda name, *line: desk.arms[name].port if desk.arms else real(name, *line)
    )
    return desk


def lift(world):
    return tuple(world["joints"]["shoulder_lift"]["calibration"])


@pytest.mark.parametrize("kind", ["robots/so_follower", "robots/so101_follower"])
def test_the_only_followers_file_is_used_with_no_arm_plugged_in(desk, kind, capsys):
    desk.save(kind, "mine")
    desk.save("teleoperators/so_leader", "mine", OTHER)
    world = desk.init()
    assert world["port"] == "auto" and "not checked against the arm" in capsys.readouterr().err
    # Half of 2375 counts is 1.8216 rad, and 1426 counts are 2.1875 rad. Each keeps 0.02 from its stops.
    assert world["joints"]["shoulder_lift"] == {"id": 2, "calibration": [815, 3190], "range": [-1.8, 1.8]}
    assert world["joints"]["gripper"]["range"] == [0, 2.16]


def test_the_follower_is_told_from_the_leader_and_finds_its_file(desk, capsys):
    desk.save("robots/so_follower", "a", OTHER)
    desk.save("robots/so_follower", "b")
    desk.plug("/dev/first", OTHER | {"gripper": (2000, 3200)}, leader=True)
    desk.plug("/dev/second")
    world = desk.init()
    said = capsys.readouterr().err
    assert (world["port"], lift(world)) == ("/dev/second", (815, 3190)) and "b.json" in said and "Warning" not in said


@pytest.mark.parametrize("leader", [False, True])
def test_with_no_file_the_ranges_come_from_the_servos(desk, leader, capsys):
    desk.plug("/dev/only", OTHER, leader)
    assert lift(desk.init()) == (900, 3250)
    assert ("may be the leader" in capsys.readouterr().err) == leader


def test_a_port_with_the_leaders_ranges_is_warned_of_and_not_copied(desk, capsys):
    desk.save("robots/so_follower", "mine")
    desk.save("teleoperators/so_leader", "mine", OTHER)
    desk.plug("/dev/only", OTHER)
    assert lift(desk.init(port="/dev/only")) == (815, 3190)
    assert "/dev/only may be the leader: it has the ranges of" in capsys.readouterr().err


def test_several_files_need_a_choice(desk):
    desk.save("robots/so_follower", "left")
    desk.save("robots/so_follower", "right", OTHER)
    leaders = desk.save("teleoperators/so_leader", "lead")
    for options, message in [
        ({}, "--calibration among .*left.json, .*right.json"),
        ({"calibration": "centre"}, "LeRobot has: left, right"),
        ({"calibration": leaders}, "a leader's calibration"),
    ]:
        with pytest.raises(BadInput, match=message):
            desk.init(**options)
    assert lift(desk.init(calibration="right")) == (900, 3250)


def test_with_nothing_to_go_by_only_the_twin_is_offered(desk):
    with pytest.raises(BadInput, match=r"lerobot-calibrate.*--emulator"):
        desk.init()
    assert desk.init(emulator=True)["port"] == "emulator"


def test_an_arm_that_was_never_calibrated_is_refused(desk):
    desk.plug("/dev/only", dict.fromkeys(RANGES, (0, 4095)))
    with pytest.raises(BadInput, match="not calibrated"):
        desk.init()


def test_an_arm_without_power_is_named(desk):
    desk.plug("/dev/only")
    desk.arms["/dev/only"].emulated.silent.update(range(1, 7))
    with pytest.raises(BadInput, match=r"did not answer on /dev/only\. Check the arm's power"):
        desk.init()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text.replace("3190", "4368"), "shoulder_lift .* past the seam"),
        (lambda text: text.replace("3190", "2400"), r"1\.06 rad less than its travel"),
        (lambda text: text.replace('"drive_mode": 0', '"drive_mode": 1'), "turn the other way"),
        (lambda text: text.replace("wrist_roll", "wrist"), "no range_min and range_max for wrist_roll"),
        (lambda text: text[:50], "Cannot read"),
        (lambda text: '{"homing_offset": [0], "calib_mode": ["DEGREE"]}', "older LeRobot"),
    ],
)
def test_a_bad_file_is_named_for_what_it_is(desk, change, message):
    file = desk.save("robots/so_follower", "mine")
    file.write_text(change(file.read_text()))
    with pytest.raises(BadInput, match=message):
        desk.init()


def test_a_range_that_is_a_little_short_gets_a_warning(desk, capsys):
    desk.save("robots/so_follower", "mine", RANGES | {"elbow_flex": (1050, 3101)})
    desk.init()
    assert "elbow_flex is calibrated from 1050 to 3101, 0.23 rad less" in capsys.readouterr().err


def test_the_folder_is_found_as_lerobot_finds_it(monkeypatch):
    variables = {
        "HOME": "/x/.cache/huggingface/lerobot/calibration",
        "XDG_CACHE_HOME": "/x/huggingface/lerobot/calibration",
        "HF_HOME": "/x/lerobot/calibration",
        "HF_LEROBOT_HOME": "/x/calibration",
        "HF_LEROBOT_CALIBRATION": "/x",
    }
    for name in variables:
        monkeypatch.delenv(name, raising=False)
    for name, folder in variables.items():
        monkeypatch.setenv(name, "/x")
        assert str(calibration_folder()) == folder
