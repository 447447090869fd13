"""LeRobot's calibration of an SO-101: its files, and what it leaves in the servos.

LeRobot writes each joint's homing offset and range into its servo, so a reading already has the offset taken off.
"""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from math import ceil, floor, inf
from pathlib import Path

from midstride.devices.device import DeviceFault
from midstride.devices.guard.reach import Range
from midstride.devices.robots.port import Port
from midstride.devices.robots.servos.bus import Bus
from midstride.devices.robots.servos.family import RADIANS_PER_COUNT, ServoModel, to_radians
from midstride.devices.robots.servos.feetech import FAMILY
from midstride.devices.robots.servos.group import TRIES
from midstride.devices.robots.so101.kinematics import JAW, JOINTS, TRAVEL_RAD
from midstride.runtime.errors import BadInput, explain

Ranges = Mapping[str, tuple[int, int]]
"""By joint: the lowest and the highest count that it reached while it was calibrated."""
FOLLOWERS = ("robots/so_follower", "robots/so101_follower")
LEADERS = ("teleoperators/so_leader", "teleoperators/so101_leader")
_AGAIN = "Calibrate the arm with `lerobot-calibrate`, and move each joint from one stop to the other."
_BENDING = ("shoulder_lift", "elbow_flex", "wrist_flex")
_DOUBTFUL_RAD = 0.15
_WRONG_RAD = 0.6
"""By how much a calibrated range may be shorter than the joint's travel. Its middle is off by up to half of that."""
_END_SPARE_RAD = 0.02


def calibration_folder() -> Path:
    """As LeRobot finds it."""
    cache = os.environ.get("XDG_CACHE_HOME", "~/.cache")
    hugging_face = os.environ.get("HF_HOME", f"{cache}/huggingface")
    lerobot = os.environ.get("HF_LEROBOT_HOME", f"{hugging_face}/lerobot")
    return Path(os.environ.get("HF_LEROBOT_CALIBRATION", f"{lerobot}/calibration")).expanduser()


def calibration_files(kinds: Sequence[str]) -> list[Path]:
    """`kinds` is FOLLOWERS or LEADERS."""
    return [path for kind in kinds for path in sorted((calibration_folder() / kind).glob("*.json"))]


def read_file(path: Path) -> Ranges:
    """Raises BadInput."""
    try:
        joints = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise BadInput(f"Cannot read the calibration {path}: {explain(error)}") from None
    if isinstance(joints, dict) and "calib_mode" in joints:
        raise BadInput(f"{path} is from an older LeRobot, and has no ranges. {_AGAIN}")
    ranges = {}
    for servo_id, name in enumerate(JOINTS, 1):
        joint = joints.get(name) if isinstance(joints, dict) else None
        if not (isinstance(joint, dict) and all(type(joint.get(key)) is int for key in ("range_min", "range_max"))):
            raise BadInput(f"{path} is not an SO-101's calibration: it has no range_min and range_max for {name}.")
        if joint.get("id", servo_id) != servo_id:
            raise BadInput(f"{path} gives {name} the id {joint['id']}, where an SO-101 has {servo_id}. {_AGAIN}")
        if joint.get("drive_mode"):
            raise BadInput(f"{path} has {name} turn the other way (drive_mode), which no SO-101 does. {_AGAIN}")
        ranges[name] = (joint["range_min"], joint["range_max"])
    return ranges


def read_servos(port: Port) -> list[ServoModel]:
    """The six servos on a port, in the order of JOINTS. It only reads. Raises DeviceFault."""
    ids = range(1, len(JOINTS) + 1)
    with closing(port):
        port.open()
        replies = Bus(port, FAMILY.packets).read(FAMILY.identity, ids, TRIES)
    models = []
    for servo_id, name in zip(ids, JOINTS, strict=True):
        if servo_id not in replies:
            raise DeviceFault(f"{name} (id {servo_id}) did not answer on {port.name}. Check the arm's power supply.")
        try:
            models.append(FAMILY.model(replies[servo_id].data))
        except ValueError as error:
            raise DeviceFault(f"The servo {name} (id {servo_id}) {error}.") from None
    return models


def ranges_of(models: Sequence[ServoModel]) -> Ranges:
    return {name: (model.lowest, model.highest) for name, model in zip(JOINTS, models, strict=True)}


def has_follower_settings(models: Sequence[ServoModel]) -> bool:
    """LeRobot limits the torque of a follower's gripper, and not of a leader's. In all else they read alike."""
    return models[JAW].torque_limit < 1


def check_ranges(ranges: Ranges) -> list[str]:
    """Returns warnings. Raises ValueError if the ranges would make the kinematics wrong."""
    warnings = []
    for name, travel in zip(JOINTS, TRAVEL_RAD, strict=True):
        low, high = ranges[name]
        found = f"{name} is calibrated from {low} to {high}"
        shortfall = travel - (high - low) * RADIANS_PER_COUNT
        if not 0 <= low < high <= 4095:
            raise ValueError(
                f"{found}, which is past the seam of its encoder, or no range at all. Begin with each joint in the "
                f"middle of its travel, and switch the power off and on. {_AGAIN}"
            )
        if name == "wrist_roll":
            continue
        if shortfall < -2 * _WRONG_RAD:
            raise ValueError(f"{found}, further than it can turn: it is not calibrated, or crossed the seam. {_AGAIN}")
        if shortfall > (_WRONG_RAD if name in _BENDING else travel - _WRONG_RAD):
            raise ValueError(f"{found}, {shortfall:.2f} rad less than its travel, so its middle is unknown. {_AGAIN}")
        if shortfall > _DOUBTFUL_RAD and name != "gripper":
            warnings.append(
                f"{found}, {shortfall:.2f} rad less than its travel. The grasp point may be off by up to "
                f"{15 * shortfall:.0f} cm. {_AGAIN}"
            )
    return warnings


def zero_of(name: str, counts: tuple[int, int]) -> float:
    """Where the joint's angle is 0, in radians from its servo's centre."""
    low, high = counts
    return to_radians(low if name == "gripper" else (low + high) / 2)


def widest_range(name: str, counts: tuple[int, int]) -> Range:
    """In radians. It stays off the stops, but lets the jaw close."""
    zero = zero_of(name, counts)
    spare = 0.0 if name == "gripper" else _END_SPARE_RAD
    reach = TRAVEL_RAD[JOINTS.index(name)] / 2 - 0.1 if name == "wrist_roll" else inf
    low = max(to_radians(counts[0]) - zero + spare, -reach)
    high = min(to_radians(counts[1]) - zero - _END_SPARE_RAD, reach)
    return ceil(low * 100) / 100, floor(high * 100) / 100
