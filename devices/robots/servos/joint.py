"""A joint's limits, checked against its servo's model and turned into channels for the guard."""

from math import ceil, floor
from typing import NamedTuple

from midstride.devices.guard.channels import Channel
from midstride.devices.guard.reach import UNBOUNDED, Range, refuse_unreachable
from midstride.devices.robots.servos.family import ServoModel, to_counts, to_radians
from midstride.runtime.errors import BadInput

RANGE_MARGIN_RAD = 0.1
"""Goals stay within a joint's range. The guard trips this far outside it, or as far as the servo may sag."""
_HOTTEST_C = 80.0  # as they leave the factory, both makers' servos shut themselves down by then


class Joint(NamedTuple):
    name: str
    id: int
    range: Range | None
    """In radians from `zero`. None in velocity mode."""
    speed: float
    """In rad/s."""
    temperature: float
    """In °C."""
    step: float | None = None
    """The furthest that a goal is ever moved from the present position, in radians."""
    blocked: float | None = None
    """How far it may be held back, in radians."""
    current: float | None = None
    stall_current: float | None = None
    """In amperes."""
    load: float | None = None
    """A share of full load, for a servo that reports no current."""
    grip: float = 0.0
    """For a gripper, the share of full torque with which it squeezes."""
    zero: float = 0.0
    """Where its angle is 0, in radians from the servo's centre."""

    def counts(self, angle: float) -> int:
        return to_counts(angle + self.zero)

    def angle(self, counts: int) -> float:
        return to_radians(counts) - self.zero


def check_fit(joint: Joint, model: ServoModel) -> None:
    """Raises ValueError, with a clause about the servo, if it cannot keep to the joint's range and speed."""
    if (
        joint.range
        and not model.lowest <= joint.counts(joint.range[0]) <= joint.counts(joint.range[1]) <= model.highest
    ):
        low = ceil(joint.angle(model.lowest) * 100) / 100
        high = floor(joint.angle(model.highest) * 100) / 100
        raise ValueError(f"accepts only {low} to {high} rad. Narrow its range to that")
    if not model.speed_unit <= joint.speed <= model.top_speed:
        raise ValueError(
            f"takes speeds of {model.speed_unit:.2g} to {model.top_speed:.3g} rad/s, not {joint.speed:g}. "
            "Give `speed` within that, in rad/s, not degrees a second or rpm"
        )


def input_channels(joint: Joint, model: ServoModel) -> list[Channel]:
    """In the order of a ServoReading. Raises BadInput if a limit is missing, or is beyond the servo's reach."""
    effort = _current_channel(joint, model) if model.amperes else _load_channel(joint)
    _check_reach(joint, "temperature", joint.temperature, _HOTTEST_C, "degC")
    low, high = joint.range or UNBOUNDED
    margin = max(RANGE_MARGIN_RAD, model.heaviest_lead)
    fastest = 1.5 * joint.speed + 0.3  # commands keep to the limit; a servo overshoots it, and measures speed coarsely
    return [
        Channel(f"{joint.name}.position", "rad", low - margin, high + margin),
        Channel(f"{joint.name}.speed", "rad/s", -fastest, fastest),
        effort,
        Channel(f"{joint.name}.temperature", "degC", high=joint.temperature),
        Channel(f"{joint.name}.voltage", "V"),
    ]


def _current_channel(joint: Joint, model: ServoModel) -> Channel:
    if joint.current is None:
        raise _missing_limit(joint, "current", "in amperes")
    _check_reach(joint, "current", joint.current, model.top_current, "A")
    if joint.stall_current:
        _check_reach(joint, "stall_current", joint.stall_current, model.top_current, "A")
    return Channel(f"{joint.name}.current", "A", -joint.current, joint.current)


def _load_channel(joint: Joint) -> Channel:
    if joint.load is None:
        raise _missing_limit(joint, "load", "from 0 to 1, as this model reports no current")
    if joint.stall_current:
        raise BadInput(f"{joint.name} reports no current, so `stall_current` cannot protect it. Remove that limit.")
    return Channel(f"{joint.name}.load", "", -joint.load, joint.load)


def _check_reach(joint: Joint, key: str, limit: float, highest: float, unit: str) -> None:
    refuse_unreachable(f"{joint.name}'s {key}", (-limit, limit), (0, highest), unit)


def _missing_limit(joint: Joint, key: str, how: str) -> BadInput:
    return BadInput(f"Hardware moves only with limits set. For {joint.name}, set `{key}` in [world.limits], {how}.")
