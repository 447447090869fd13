"""The table of servo families. A new family needs its own files, and a row here.

A row imports nothing, so that an experiment can be checked, and `init` can run, without the maker's SDK.
"""

from typing import NamedTuple


class FamilyEntry(NamedTuple):
    family: str
    """Where its `ServoFamily` is, as "module:name"."""
    emulator: str
    """Where its `EmulatedServo` class is."""
    default_baud: int
    default_period_s: float
    has_watchdog: bool
    """Without one, the servos only ever get position goals a small step away."""
    template_joints: tuple[str, ...]
    """The joints that `midstride init` writes, with ids from 1."""
    template_speed: float
    template_current: float
    """And its limits, in rad/s and A."""


FAMILIES = {
    "feetech": FamilyEntry(
        family="midstride.devices.robots.servos.feetech:FAMILY",
        emulator="midstride.devices.emulators.feetech:Sts3215",
        default_baud=1_000_000,
        default_period_s=0.025,
        has_watchdog=False,
        template_joints=("shoulder_pan", "shoulder_lift", "elbow_flex", "wrist_flex", "wrist_roll", "gripper"),
        template_speed=2.0,
        template_current=3.0,
    ),
    "dynamixel": FamilyEntry(
        family="midstride.devices.robots.servos.dynamixel:FAMILY",
        emulator="midstride.devices.emulators.dynamixel:Xm430",
        default_baud=57600,
        default_period_s=0.05,  # two servos fit in it at the factory's baud rate
        has_watchdog=True,
        template_joints=("pan", "tilt"),
        template_speed=1.0,
        template_current=2.2,
    ),
}
"""By the `kind` of `[world]`."""
