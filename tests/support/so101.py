"""Calibration files as LeRobot writes them."""

import json

RANGES = {
    "shoulder_pan": (702, 3411),
    "shoulder_lift": (815, 3190),
    "elbow_flex": (889, 3101),
    "wrist_flex": (931, 3242),
    "wrist_roll": (0, 4095),
    "gripper": (2041, 3467),
}


def write_calibration(path, ranges=RANGES):
    joints = {
        name: {"id": number, "drive_mode": 0, "homing_offset": 400 * number - 1500, "range_min": low, "range_max": high}
        for number, (name, (low, high)) in enumerate(ranges.items(), 1)
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(joints, indent=4))
    return path
