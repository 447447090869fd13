"""`[world]` for a bus of servos. Its `kind` names a row of the table of families."""

import math
from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from midstride.config.settings import Share, Table, Word
from midstride.config.worlds.fields import Limit, ServoId
from midstride.config.worlds.robots import RobotSettings
from midstride.devices.robots.servos.families import FAMILIES
from midstride.runtime.json_types import Tables

if TYPE_CHECKING:
    from midstride.devices.robots.interface import RobotInterface
    from midstride.devices.robots.port import Port
    from midstride.devices.robots.servos.group import ServoGroup
    from midstride.devices.robots.servos.joint import Joint

_GRIP = 0.22  # just under the 25% at which LeRobot has a gripper's servo report an overload

_Positive = Annotated[float, Field(gt=0)]


def _at_most(highest: float, complaint: str) -> AfterValidator:
    def check(limit: float) -> float:
        if limit > highest:
            raise ValueError(complaint)
        return limit

    return AfterValidator(check)


class ServoLimits(Table):
    speed: _Positive | None = None
    current: _Positive | None = None
    load: Annotated[_Positive, _at_most(1, "is a share of full load from 0 to 1, not percent.")] | None = None
    temperature: _Positive | None = None
    step: Annotated[_Positive, _at_most(0.5, "is in radians, not degrees or counts, from 0 to 0.5.")] | None = None
    blocked: Annotated[_Positive, _at_most(3.2, "is in radians, not degrees or counts.")] | None = None
    stall_current: _Positive | None = None


class JointSettings(ServoLimits):
    """A joint may have limits of its own."""

    id: ServoId
    range: Limit | None = None
    grip: Share | None = None


class ServoSettings(RobotSettings):
    mode: Annotated[Literal["position", "velocity"], Word] = "position"
    safe_state: Annotated[Literal["hold", "coast"], Word] = "hold"
    joints: dict[str, JointSettings] = Field(min_length=1, max_length=32)
    limits: ServoLimits = Field(default_factory=ServoLimits)

    @model_validator(mode="before")
    @classmethod
    def _default_baud(cls, table: Tables) -> Tables:
        return {"baud": FAMILIES[cls.family_of(table["kind"])].default_baud} | table

    @model_validator(mode="after")
    def _check_joints(self) -> Self:
        ids = [joint.id for joint in self.joints.values()]
        for name, joint in self.joints.items():
            if not name.isidentifier() or name.startswith("_"):
                raise ValueError(f"a task could not write s.{name}. Name the joint with letters, digits and _.")
            if ids.count(joint.id) > 1:
                raise ValueError(f"two joints have id {joint.id}. Each servo needs its own.")
            self._check_range(name, joint)
            missing = [key for key in ("speed", "temperature") if key not in self._limits_of(joint)]
            if missing:
                raise ValueError(f"hardware moves only with limits set. Add {' and '.join(missing)} to [world.limits].")
        return self

    @model_validator(mode="after")
    def _check_watchdog(self) -> Self:
        family = self.family_of(self.kind)
        if not FAMILIES[family].has_watchdog and (self.mode != "position" or self.watchdog):
            raise ValueError(
                f"{family.capitalize()} servos have no watchdog, so they only ever get position goals a small step "
                "away. Remove `mode` and `watchdog`."
            )
        return self

    @property
    def default_period_s(self) -> float:
        return FAMILIES[self.kind].default_period_s

    def _check_range(self, name: str, joint: JointSettings) -> None:
        if self.mode == "velocity" and joint.range:
            raise ValueError(f"in velocity mode a servo turns without end. Remove the range of {name}.")
        if joint.range and max(map(abs, joint.range)) > math.pi:
            raise ValueError(
                f"the range of {name} cannot be reached: a servo turns from -3.14 to 3.14 rad. Give it in radians "
                "from the servo's centre, not in degrees or counts."
            )
        if self.mode == "position" and not joint.range:
            raise ValueError(
                f"hardware moves only with limits set. Give {name} a range = [low, high], in radians from the "
                "servo's centre, within ±3.14."
            )

    def _limits_of(self, joint: JointSettings) -> dict[str, float]:
        """Those that are set: the joint's own, or else the robot's."""
        own = joint.model_dump(include=set(ServoLimits.model_fields), exclude_none=True)
        return self.limits.model_dump(exclude_none=True) | own

    def _emulated_motors(self) -> tuple[list[int], str]:
        return [joint.id for joint in self.joints.values()], self.mode

    def _interface(self, port: "Port") -> "RobotInterface":
        from midstride.devices.robots.servos.interface import ServoInterface

        return ServoInterface(self._group(port), self.safe_state, self.watchdog_s)

    def _group(self, port: "Port") -> "ServoGroup":
        from midstride.devices.robots.servos.family import load_family
        from midstride.devices.robots.servos.group import ServoGroup

        joints = [self._joint(name, joint) for name, joint in self.joints.items()]
        return ServoGroup(port, load_family(self.family_of(self.kind)), joints, self.mode, self.period_s)

    def _joint(self, name: str, joint: JointSettings) -> "Joint":
        from midstride.devices.robots.servos.joint import Joint

        grip = joint.grip
        if grip is None:
            grip = _GRIP if "gripper" in name.lower() and self.mode == "position" else 0.0
        limits = self._limits_of(joint)
        if grip and not joint.stall_current:  # standing still under load is its job
            limits.pop("stall_current", None)
        return Joint(name, joint.id, joint.range, grip=grip, **limits)
