"""Turns actions into joint speeds that keep to the workspace, and plans the slow moves from and to rest."""

from collections.abc import Sequence
from itertools import pairwise
from math import dist, pi

import numpy as np

from midstride.devices.device import DeviceFault
from midstride.devices.guard.workspace import Point, Workspace
from midstride.devices.robots.servos.joint import Joint
from midstride.devices.robots.so101 import kinematics
from midstride.devices.robots.so101.kinematics import BENDING, ELBOW, JAW, LIFT, PAN, ROLL, WRIST
from midstride.runtime.arrays import Array
from midstride.runtime.errors import BadInput

_SPARE_RAD = 0.1  # kept from the ends of a range, for sag
_LEAST_BEND_RAD = 0.5  # a straighter elbow must turn fast to move the hand at all
_PITCH_PER_M = 15.0  # in radians, so that the pitch changes only while the grasp point moves
_PITCH_CHOICES = np.linspace(-1, 1, 41)
_REST_WRIST_RAD = 1.0  # folded, this leaves the fingertips about 2 cm above the table
_REST_SPARE_RAD = 0.03
_NEAR_REST_RAD = 0.3
_FOLDED_RAD = 1.3  # at the shoulder and the elbow. A less folded arm would fall
_ON_TABLE_M = 0.03
_FINGER_LIFT_RAD = 0.25
_DIP_M = 0.005


class Motion:
    """`pitch` is how steeply the hand is to point down, as far as the joints allow. Raises BadInput."""

    def __init__(self, joints: Sequence[Joint], workspace: Workspace, pitch: float, period_s: float) -> None:
        self.workspace = workspace
        self._pitch = pitch
        self._period_s = period_s
        self._speeds = np.array([joint.speed for joint in joints])
        self._low, self._high = np.array([joint.range for joint in joints]).T
        self._easy_low = self._low + _SPARE_RAD
        self._easy_high = self._high - _SPARE_RAD
        self._easy_low[ELBOW] = max(self._easy_low[ELBOW], kinematics.STRAIGHT_ELBOW_RAD + _LEAST_BEND_RAD)
        self._start = self._find_start()
        self.can_fold = bool(self._low[LIFT] < -_FOLDED_RAD and self._high[ELBOW] > _FOLDED_RAD)
        """Whether the joints' ranges include the rest."""

    def for_grasp_velocity(self, pose: Array, velocity: Sequence[float]) -> Array:
        """Joint speeds for one period from this pose. The grasp point slides along the workspace's walls."""
        if not any(velocity):
            return np.zeros(len(pose))
        here = np.array(kinematics.parts(pose.tolist())[0].centre)
        travel = np.array(velocity) * self._period_s
        farthest = abs(travel).max()
        travel = np.clip(self.workspace.nearest(_point(here + travel)) - here, -farthest, farthest)
        pitches = pose[BENDING].sum() + _PITCH_CHOICES * _PITCH_PER_M * dist(travel, (0, 0, 0))
        poses = kinematics.poses_reaching(_point(here + travel), pitches, pose.tolist())
        allowed = self._within(poses, np.minimum(self._easy_low, pose), np.maximum(self._easy_high, pose))
        if not allowed.any():
            return np.zeros(len(pose))
        speeds = (poses[allowed] - pose) / self._period_s
        excess = np.maximum((abs(speeds) / self._speeds).max(axis=1), 1.0)
        best = np.lexsort((abs(pitches[allowed] - self._pitch), excess))[0]  # the speed comes before the pitch
        chosen: Array = speeds[best] / excess[best]
        return chosen

    def within_workspace(self, pose: Array, speeds: Array) -> Array:
        """The speeds, all slowed alike if one period of them would take some part out of the workspace."""
        after = np.clip(pose + speeds * self._period_s, np.minimum(self._low, pose), np.maximum(self._high, pose))
        move = kinematics.parts(pose.tolist()), kinematics.parts(after.tolist())
        return speeds * self.workspace.allowed_share(*move, self._period_s)

    def way_to_start(self, pose: Array) -> list[Array]:
        """Poses to move through in straight lines. The arm lifts before it turns, and the jaw stays as it is.

        Raises DeviceFault if every way leads through the table.
        """
        pose = self._with_fingers_lifted(pose)
        start = _with(self._start, pose, [JAW])
        raised = _with(start, pose, [PAN, ROLL])
        ways = [[raised]] + [[_with(pose, raised, first), raised] for first in ([LIFT], [ELBOW], [LIFT, ELBOW])]
        level = pose.copy()
        level[WRIST] = np.clip(-pose[LIFT] - pose[ELBOW], self._low[WRIST], self._high[WRIST])
        ways.append([level, _with(raised, level, [WRIST]), raised])
        dips = [self._dip([pose, *way]) for way in ways]
        if min(dips) > _DIP_M:
            raise DeviceFault(
                "From this pose the arm cannot rise without striking the table. Support it, switch its power off, and "
                "fold it by hand."
            )
        return [pose, *ways[int(np.argmin(np.maximum(dips, _DIP_M)))], start]

    def rest(self, pose: Array) -> Array:
        """The folded pose, from which the arm does not fall when its torque goes off."""
        rest = pose.copy()
        rest[BENDING] = self._low[LIFT] + _REST_SPARE_RAD, self._high[ELBOW] - _REST_SPARE_RAD, _REST_WRIST_RAD
        rest[WRIST] = np.clip(rest[WRIST], self._low[WRIST], self._high[WRIST])
        return rest

    def near_rest(self, pose: Array) -> bool:
        return bool(abs(pose - self.rest(pose)).max() < _NEAR_REST_RAD)

    def _with_fingers_lifted(self, pose: Array) -> Array:
        """If they may be on the table, the wrist raises them first, so that they are not dragged along it."""
        if _height(pose.tolist()) > _ON_TABLE_M:
            return pose
        choices = np.tile(pose, (3, 1))
        turned = pose[WRIST] + np.array([-_FINGER_LIFT_RAD, _FINGER_LIFT_RAD])
        choices[1:, WRIST] = np.clip(turned, self._low[WRIST], self._high[WRIST])
        return np.array(max(choices.tolist(), key=_height))

    def _dip(self, way: Sequence[Array]) -> float:
        """How far the arm's lowest part goes below the floor, or below where it began if that is lower."""
        poses = [pose for begin, end in pairwise(way) for pose in np.linspace(begin, end, 12).tolist()]
        heights = [_height(pose) for pose in poses]
        return min(heights[0], self.workspace.box[2][0]) - min(heights)

    def _within(self, poses: Array, low: Array, high: Array) -> Array:
        return np.asarray(((low <= poses) & (poses <= high))[:, :ROLL].all(axis=1))

    def _find_start(self) -> Array:
        centre = _point(np.mean(self.workspace.box, axis=1))
        pitches = np.linspace(-pi / 2, pi, 300)
        poses = kinematics.poses_reaching(centre, pitches, np.clip(0.0, self._low, self._high).tolist())
        allowed = self._within(poses, self._easy_low, self._easy_high)
        allowed &= [self.workspace.clearance(kinematics.parts(pose)) > 0 for pose in np.nan_to_num(poses).tolist()]
        if not allowed.any():
            raise BadInput(
                f"The arm starts in the middle of its workspace, and cannot reach {np.round(centre, 3).tolist()}. "
                "Move [world.workspace], which is in metres from the foot of the base, or widen the joints' ranges."
            )
        start: Array = poses[allowed][np.argmin(abs(pitches[allowed] - self._pitch))]
        return start


def _height(pose: Sequence[float]) -> float:
    """Of the arm's lowest part above the table."""
    return min(part.centre[2] - part.radius for part in kinematics.parts(pose))


def _point(values: Array) -> Point:
    x, y, z = values.tolist()
    return x, y, z


def _with(pose: Array, other: Array, joints: list[int]) -> Array:
    """The pose, with these joints as in the other."""
    mixed = pose.copy()
    mixed[joints] = other[joints]
    return mixed
