"""The SO-101's geometry and weight, from its maker's model (TheRobotStudio/SO-ARM100).

A pose is six angles in radians, in the order of JOINTS. The jaw is closed at 0, and each other joint is at 0 in the
middle of its travel. Beyond the pan joint the arm moves in an upright plane, whose points are `forward + 1j * up`.
"""

from cmath import exp, phase
from collections.abc import Sequence
from math import pi, sqrt

import numpy as np

from midstride.devices.guard.workspace import Base, Part, Point
from midstride.runtime.arrays import Array

JOINTS = ("shoulder_pan", "shoulder_lift", "elbow_flex", "wrist_flex", "wrist_roll", "gripper")
PAN, LIFT, ELBOW, WRIST, ROLL, JAW = range(6)
BENDING = slice(LIFT, ROLL)
"""The three joints that move within the plane. Their sum is the pitch, from level at 0 to straight down at π/2."""
TRAVEL_RAD = (3.84, 3.49, 3.38, 3.316, 5.585, 1.92)

# With every joint at 0.
_PAN_X = 0.0388
_SHOULDER = 0.0692 + 0.1166j
_ELBOW = 0.0972 + 0.2292j
_WRIST = 0.2321 + 0.2344j
_ROLL = 0.2932 + 0.2344j
_JAW_HINGE = 0.3166 + 0.2555j
_GRASP = 0.3914 + 0.2265j
_MASSES_KG = (0.103, 0.104, 0.079 + 0.087 + 0.012)  # the upper arm, the forearm, and all beyond the wrist
_CENTRES = (0.0776 + 0.2064j, 0.1953 + 0.2324j, 0.2991 + 0.2358j)
_GRAVITY = 9.81

_UPPER_ARM = _ELBOW - _SHOULDER
_FOREARM = _WRIST - _ELBOW
STRAIGHT_ELBOW_RAD = phase(_FOREARM) - phase(_UPPER_ARM)
BASE = Base(x=_PAN_X, radius=0.06, height=0.14)
FINGERTIP_M = 0.007
"""How far the fixed finger reaches past the grasp point. The jaw may too, as it does while it closes."""
_SERVO_RADIUS = 0.035  # around a joint's axis, with its bracket
_JAW_FROM_BASE = 0.025  # wide open, it points back at the base, and its side meets the corners before its tip does


def parts(pose: Sequence[float]) -> list[Part]:
    """What the workspace bounds, the grasp point first."""
    (_, elbow, wrist), (_, _, hand) = _joints_and_turns(pose)
    turn = exp(-1j * pose[PAN])

    def in_space(in_plane: complex, left: float = 0.0) -> Point:
        level = complex(in_plane.real - _PAN_X, left) * turn
        return level.real + _PAN_X, level.imag, in_plane.imag

    def on_hand(at_zero: complex) -> Point:
        from_wrist, left = _rolled(at_zero, pose[ROLL])
        return in_space(wrist + from_wrist * hand, left)

    jaw_tip = _JAW_HINGE + (_GRASP - _JAW_HINGE) * exp(1j * pose[JAW])
    return [
        Part("grasp point", on_hand(_GRASP), 0.0, from_base=0.0),
        Part("jaw", on_hand(jaw_tip), -FINGERTIP_M, from_base=_JAW_FROM_BASE),
        Part("gripper", on_hand(complex(_JAW_HINGE.real, _ROLL.imag)), _SERVO_RADIUS, from_base=_SERVO_RADIUS),
        Part("wrist", in_space(wrist), _SERVO_RADIUS, from_base=None),
        Part("elbow", in_space(elbow), _SERVO_RADIUS, from_base=None),
    ]


def gravity_torques(pose: Sequence[float]) -> list[float]:
    """In Nm, toward positive angles."""
    joints, turns = _joints_and_turns(pose)
    links = zip(joints, turns, _CENTRES, (_SHOULDER, _ELBOW, _WRIST), strict=True)
    reaches = [(joint + (centre - joint_at_zero) * turn).real for joint, turn, centre, joint_at_zero in links]
    bending = [
        _GRAVITY * sum(_MASSES_KG[link] * (reaches[link] - joint.real) for link in range(first, 3))
        for first, joint in enumerate(joints)
    ]
    return [0.0, *bending, 0.0, 0.0]


def poses_reaching(point: Point, pitches: Array, like: Sequence[float]) -> Array:
    """For each pitch, the pose with its elbow up and its grasp point at `point`. NaN where that is out of reach.

    The roll and the jaw are as in `like`.
    """
    from_wrist, left = _rolled(_GRASP, like[ROLL])
    level = complex(point[0] - _PAN_X, point[1])
    forward = sqrt(max(abs(level) ** 2 - left**2, 0.0))
    span = complex(forward + _PAN_X, point[2]) - from_wrist * np.exp(-1j * pitches) - _SHOULDER
    cosine = (abs(span) ** 2 - abs(_UPPER_ARM) ** 2 - abs(_FOREARM) ** 2) / (2 * abs(_UPPER_ARM) * abs(_FOREARM))
    poses = np.tile(np.array(like, float), (len(pitches), 1))
    poses[:, PAN] = phase(complex(forward, left)) - phase(level)
    poses[:, ELBOW] = STRAIGHT_ELBOW_RAD + np.arccos(np.where(abs(cosine) <= 1, cosine, np.nan))
    lift = np.angle(_UPPER_ARM + _FOREARM * np.exp(-1j * poses[:, ELBOW])) - np.angle(span)
    poses[:, LIFT] = (lift + pi) % (2 * pi) - pi
    poses[:, WRIST] = pitches - poses[:, LIFT] - poses[:, ELBOW]
    return poses


def _joints_and_turns(pose: Sequence[float]) -> tuple[tuple[complex, ...], tuple[complex, ...]]:
    """Where the shoulder, the elbow and the wrist are, and how the link beyond each has turned."""
    upper_arm = exp(-1j * pose[LIFT])
    forearm = upper_arm * exp(-1j * pose[ELBOW])
    hand = forearm * exp(-1j * pose[WRIST])
    elbow = _SHOULDER + _UPPER_ARM * upper_arm
    return (_SHOULDER, elbow, elbow + _FOREARM * forearm), (upper_arm, forearm, hand)


def _rolled(at_zero: complex, roll: float) -> tuple[complex, float]:
    """A point of the hand after a roll: within the plane, from the wrist; and how far to the left of it."""
    across = complex(0.0, at_zero.imag - _ROLL.imag) * exp(-1j * roll)
    return complex(at_zero.real, _ROLL.imag + across.imag) - _WRIST, across.real
