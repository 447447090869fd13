"""The calibration that the twin has unless it is given another: made up, and as uneven as LeRobot's real ones."""

from typing import TypeAlias

ServoCalibration: TypeAlias = tuple[int, int, int]
"""`homing_offset`, `range_min` and `range_max`, in counts."""

CALIBRATION: dict[int, ServoCalibration] = {
    1: (-1260, 768, 3352),
    2: (971, 880, 3204),
    3: (-803, 917, 3119),
    4: (1846, 893, 3131),
    5: (305, 0, 4095),
    6: (1377, 2034, 3441),
}
"""By id."""
