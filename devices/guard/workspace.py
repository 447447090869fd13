"""A box that an arm's grasp point keeps to. Its floor, and the arm's own base, also bound the arm's other parts."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import hypot
from typing import NamedTuple

from midstride.devices.device import DeviceFault
from midstride.devices.guard.reach import Range

Point = tuple[float, float, float]
"""In metres from the foot of the arm's base: x forward, y to its left, z up."""
MARGIN_M = 0.03
"""Commands keep to the workspace. The guard trips this far outside it."""
_SLACK_M = 0.002  # so that a move along a wall is not stopped by rounding
_GENTLE_M_S = 0.12
_BRAKING_S = 0.4
"""Any part that nears a bound faster than gently stays this far from it in time, or it would overshoot."""


class Part(NamedTuple):
    """A ball around some part of the arm."""

    name: str
    centre: Point
    radius: float
    """How far its centre keeps above the floor."""
    from_base: float | None
    """How far its centre keeps from the base. None for a part that the links keep out of it."""


class Base(NamedTuple):
    """An upright cylinder that stands at (x, 0, 0)."""

    x: float
    radius: float
    height: float


class _Clearance(NamedTuple):
    metres: float
    """Negative on the wrong side."""
    part: str
    where: str


@dataclass(frozen=True)
class Workspace:
    """Its methods take an arm's parts, of which the first is the grasp point."""

    box: tuple[Range, Range, Range]
    base: Base

    def nearest(self, point: Point) -> Point:
        x, y, z = (min(max(value, low), high) for value, (low, high) in zip(point, self.box, strict=True))
        return x, y, z

    def clearance(self, parts: Sequence[Part]) -> float:
        """To the nearest bound, in metres. Negative outside."""
        return min(self._clearances(parts)).metres

    def allowed_share(self, before: Sequence[Part], after: Sequence[Part], duration_s: float) -> float:
        """How much of a short move may be made, from 0 to 1. A part that is outside may only come back."""
        share = 1.0
        for old, new in zip(self._clearances(before), self._clearances(after), strict=True):
            room = max(old.metres + _SLACK_M, 0.0)
            allowed = min(room, max(_GENTLE_M_S, room / _BRAKING_S) * duration_s)
            if old.metres - new.metres > allowed:
                share = min(share, allowed / (old.metres - new.metres))
        return share

    def check(self, parts: Sequence[Part]) -> None:
        """Raises DeviceFault if some part is well outside."""
        metres, part, where = min(self._clearances(parts))
        if metres < -MARGIN_M:
            raise DeviceFault(
                f"The {part} is {-100 * metres:.1f} cm {where}. Remove what pushed it. Arming takes it to its start."
            )

    def _clearances(self, parts: Sequence[Part]) -> list[_Clearance]:
        grasp = parts[0]
        found = []
        for value, (low, high) in zip(grasp.centre[:2], self.box[:2], strict=True):
            found.append(_Clearance(value - low, grasp.name, "outside the workspace"))
            found.append(_Clearance(high - value, grasp.name, "outside the workspace"))
        floor, ceiling = self.box[2]
        found.append(_Clearance(ceiling - grasp.centre[2], grasp.name, "above the workspace"))
        for name, (x, y, z), radius, from_base in parts:
            found.append(_Clearance(z - radius - floor, name, "below the workspace's floor"))
            if from_base is not None:
                beside, above = hypot(x - self.base.x, y) - self.base.radius, z - self.base.height
                gap = hypot(beside, above) if min(beside, above) > 0 else max(beside, above)
                found.append(_Clearance(gap - from_base, name, "too near the base"))
        return found
