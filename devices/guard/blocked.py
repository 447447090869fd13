"""Finds a position servo that is held back, by a jam or an obstacle. Current alone cannot: a load draws as much.

A proportional controller makes torque from its error. So a joint trails its goal by what its load takes, its lead,
and an obstacle shows as lead that nothing else explains.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from midstride.devices.device import DeviceFault
from midstride.runtime.durations import MILLISECOND, SECOND, Nanos

_FRICTION_RAD = 0.02  # a free joint that reverses stands while its goal moves this far
_STILL_RAD = 0.01
_PUSHING_NS: Nanos = 150 * MILLISECOND  # a free joint has set off by then
_PAYLOAD_RAD = 0.06
_PAYLOAD_S = 4.0


class JointBlocked(DeviceFault):
    def __init__(self, name: str, limit_rad: float) -> None:
        super().__init__(
            f"{name} is blocked: something holds it back by more than {limit_rad:.2g} rad. Free it. If it is meant to "
            "push, raise its `blocked` limit; if it is too weak for its load, see that no `step` limit caps its torque."
        )


class JointState(NamedTuple):
    """One joint at one reading. Angles are in radians."""

    name: str
    position: float
    lead: float
    """The goal less the position, leaving out what the joint has not yet had time to follow."""
    doubt: float
    """How far off the lead may be, since a joint's lag is known only roughly. 0 at rest."""
    asked: float
    """Where its goal would be if no limit on the step had held it back."""
    limit: float
    """How far it may be held back. Infinite for a gripper."""
    heaviest: float
    """The lead that the heaviest likely load takes."""


class BlockWatch(Protocol):
    strains: list[float]
    """For each joint, the part of its lead that pushes on an obstacle. A halt gives that up."""

    def begin(self, now: Nanos, joints: Sequence[JointState], limp: Sequence[bool]) -> None:
        """The joints have been engaged. Those that were `limp` may be resting on something."""
        ...

    def check(self, now: Nanos, joints: Sequence[JointState]) -> None:
        """Call it with each reading. Raises JointBlocked."""
        ...


class _Standstill:
    def __init__(self, joint: JointState, limp: bool) -> None:
        self._began = self._last = joint
        self._free_lead = joint.lead
        self._resting = limp
        """Until it first moves, it may have to take up its whole load."""
        self._pushing_since_ns: Nanos | None = None
        self.strain = 0.0

    def blocked(self, now: Nanos, joint: JointState) -> bool:
        if abs(joint.position - self._began.position) > _STILL_RAD:
            self._began = joint
            self._free_lead = self._last.lead  # it may have been stopped since that reading
            self._resting = False
        self._last = joint
        pushed = abs(joint.asked - self._began.asked)
        self.strain = joint.lead - self._free_lead if pushed > _FRICTION_RAD else 0.0
        if pushed <= (max(joint.limit, joint.heaviest) if self._resting else joint.limit):
            self._pushing_since_ns = None
            return False
        if self._pushing_since_ns is None:
            self._pushing_since_ns = now
        return now - self._pushing_since_ns >= _PUSHING_NS


class StandstillWatch:
    """For joints whose loads are unknown. One is blocked if it stands still while its goal moves on."""

    def __init__(self) -> None:
        self.strains: list[float] = []
        self._standstills: list[_Standstill] = []

    def begin(self, now: Nanos, joints: Sequence[JointState], limp: Sequence[bool]) -> None:
        self._standstills = [_Standstill(joint, was_limp) for joint, was_limp in zip(joints, limp, strict=True)]
        self.strains = [0.0] * len(joints)

    def check(self, now: Nanos, joints: Sequence[JointState]) -> None:
        pairs = zip(joints, self._standstills, strict=True)
        blocked = [joint for joint, standstill in pairs if standstill.blocked(now, joint)]
        self.strains = [standstill.strain for standstill in self._standstills]
        if blocked:
            raise JointBlocked(blocked[0].name, blocked[0].limit)


class DeflectionWatch:
    """For an arm whose weight is known. It also feels an obstacle along which the arm slides.

    `expected_leads` gives what gravity takes at each joint, from their positions. A lead beyond that which has lasted
    for seconds is put down to a payload, up to a bound.
    """

    def __init__(self, expected_leads: Callable[[Sequence[float]], Sequence[float]]) -> None:
        self.strains: list[float] = []
        self._expected_leads = expected_leads
        self._payloads: list[float] = []
        self._checked_ns: Nanos = 0

    def begin(self, now: Nanos, joints: Sequence[JointState], limp: Sequence[bool]) -> None:
        self._payloads = self._unexplained(joints)
        self.strains = [0.0] * len(joints)
        self._checked_ns = now

    def check(self, now: Nanos, joints: Sequence[JointState]) -> None:
        share = min((now - self._checked_ns) / SECOND / _PAYLOAD_S, 1.0)
        self._checked_ns = now
        blocked = []
        for index, (joint, unexplained) in enumerate(zip(joints, self._unexplained(joints), strict=True)):
            payload = self._payloads[index]
            strain = unexplained - _clip(unexplained, min(payload, 0.0), max(payload, 0.0))
            lasts = strain * self.strains[index] > 0  # one reading alone may be corrupt
            if lasts and abs(strain) - joint.doubt > joint.limit:
                blocked.append(joint)
            self.strains[index] = strain if abs(strain) > _FRICTION_RAD else 0.0
            bounds = min(payload, -_PAYLOAD_RAD), max(payload, _PAYLOAD_RAD)
            self._payloads[index] = _clip(payload + share * (unexplained - payload), *bounds)
        if blocked:
            raise JointBlocked(blocked[0].name, blocked[0].limit)

    def _unexplained(self, joints: Sequence[JointState]) -> list[float]:
        expected = self._expected_leads([joint.position for joint in joints])
        return [joint.lead - lead for joint, lead in zip(joints, expected, strict=True)]


def _clip(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)
