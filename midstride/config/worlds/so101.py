"""`[world]` for an SO-101 follower arm that LeRobot has calibrated."""

import math
from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from midstride.config.settings import Table, Word
from midstride.config.worlds.fields import Limit
from midstride.config.worlds.servos import JointSettings, ServoSettings
from midstride.devices.emulators.twin.calibration import CALIBRATION, ServoCalibration
from midstride.devices.guard.reach import Range
from midstride.devices.robots.so101.kinematics import BASE, FINGERTIP_M, JOINTS
from midstride.runtime.durations import nanos

if TYPE_CHECKING:
    from midstride.devices.robots.interface import RobotInterface
    from midstride.devices.robots.port import Port
    from midstride.devices.robots.robot import Robot
    from midstride.devices.robots.serial_robot import SerialRobot
    from midstride.devices.robots.servos.joint import Joint
    from midstride.devices.robots.so101.calibration import Ranges

_PERIOD_S = 0.1
_REACH_M = 0.6
_FASTEST_M_S = 1.0
_FLOOR_TOO_LOW = (
    f"The fingers reach {FINGERTIP_M:g} m past the grasp point, so with this floor in world.workspace.z they will "
    "press on a table that is level with the base."
)
_MAY_BE_LEADER = (
    "This may be the leader arm: its gripper lacks the torque limit that LeRobot gives a follower's. "
    "Check `port` before you arm it."
)


def _in_metres(limit: Range) -> Range:
    if max(map(abs, limit)) > _REACH_M:
        raise ValueError(f"is in metres, not cm or mm, within ±{_REACH_M}.")
    return limit


def _in_metres_a_second(speed: float) -> float:
    if speed > _FASTEST_M_S:
        raise ValueError(f"is in m/s, not cm/s or mm/s, up to {_FASTEST_M_S:g}.")
    return speed


_Side = Annotated[Limit, AfterValidator(_in_metres)]


class WorkspaceSettings(Table):
    x: _Side
    y: _Side
    z: _Side
    speed: Annotated[float, Field(gt=0), AfterValidator(_in_metres_a_second)]


class So101JointSettings(JointSettings):
    calibration: tuple[int, int]


class So101Settings(ServoSettings):
    joints: dict[str, So101JointSettings]  # type: ignore[assignment]
    workspace: WorkspaceSettings
    actions: Annotated[Literal["grasp", "joints"], Word] = "grasp"
    pitch: Annotated[float, Field(ge=-math.pi / 2, le=2.0)] = 1.57

    @classmethod
    def family_of(cls, kind: str) -> str:
        return "feetech"

    @model_validator(mode="after")
    def _check_calibration(self) -> Self:
        from midstride.devices.robots.so101.calibration import check_ranges

        if tuple(self.joints) != JOINTS:
            raise ValueError(
                f"an SO-101's joints are {', '.join(JOINTS)}, in that order. `midstride init` writes them."
            )
        check_ranges(self._ranges())
        return self

    @property
    def default_period_s(self) -> float:
        return _PERIOD_S

    def connect(self, port: "Port | None" = None) -> "Robot":
        from midstride.devices.robots.so101.interface import So101Interface

        robot = super().connect(port)
        notices = [_FLOOR_TOO_LOW] if self.workspace.z[0] <= FINGERTIP_M else []
        if isinstance(robot.interface, So101Interface) and robot.interface.may_be_leader:
            notices.append(_MAY_BE_LEADER)
        robot.notices = notices
        return robot

    def connect_bare(self) -> "SerialRobot":
        """The arm without its task, for parking."""
        from midstride.devices.robots.port import SerialPort
        from midstride.devices.robots.serial_robot import SerialRobot

        port = SerialPort(self.port, self.baud, nanos(self.reply_timeout))
        try:
            return SerialRobot(self._interface(port))
        except BaseException:
            port.close()
            raise

    def _ranges(self) -> "Ranges":
        return {name: joint.calibration for name, joint in self.joints.items()}

    def _interface(self, port: "Port") -> "RobotInterface":
        from midstride.devices.guard.workspace import Workspace
        from midstride.devices.robots.so101.interface import So101Interface
        from midstride.devices.robots.so101.motion import Motion

        group = self._group(port)
        workspace = Workspace((self.workspace.x, self.workspace.y, self.workspace.z), BASE)
        motion = Motion([servo.joint for servo in group.servos.values()], workspace, self.pitch, self.period_s)
        grasp_speed = self.workspace.speed if self.actions == "grasp" else None
        return So101Interface(group, self.safe_state, self._ranges(), motion, grasp_speed)

    def _joint(self, name: str, joint: JointSettings) -> "Joint":
        from midstride.devices.robots.so101.calibration import zero_of

        return super()._joint(name, joint)._replace(zero=zero_of(name, self.joints[name].calibration))

    def _twin_by_default(self) -> bool:
        return True

    def _emulated_calibration(self) -> dict[int, ServoCalibration]:
        pairs = zip(CALIBRATION.items(), self.joints.values(), strict=True)
        return {servo_id: (offset, *joint.calibration) for (servo_id, (offset, _, _)), joint in pairs}
