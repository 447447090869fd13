"""Refuses a limit that the device cannot reach. It is usually in the wrong unit, and would mean no limit at all."""

from math import inf

from midstride.runtime.errors import BadInput

Range = tuple[float, float]
UNBOUNDED: Range = (-inf, inf)
_ROUNDING = 1e-6  # ranges arrive as float32
_UNIT_NAMES = {
    "A": "amperes, not milliamperes",
    "V": "volts, not millivolts",
    "degC": "°C, not Fahrenheit or kelvin",
    "rad": "radians, not degrees or encoder counts",
    "rad/s": "rad/s, not degrees a second or rpm",
    "m/s": "m/s, not cm/s or mm/s",
    "": "the device's own unit, not percent",
}


def within_reach(limit: Range, reach: Range) -> bool:
    """Whether neither end of a limit lies beyond what the device can read or take.

    One end may be idle, so that `60` and `[-10, 60]` both suit a thermometer that reads from 0 to 150.
    """
    low, high = limit
    lowest, highest = reach
    low_beyond = low < lowest - _ROUNDING * abs(lowest)
    high_beyond = high > highest + _ROUNDING * abs(highest)
    if (low_beyond and high_beyond) or low > highest or high < lowest:
        return False
    if low_beyond:
        return low == -high or lowest >= 0
    if high_beyond:
        return low == -high or highest <= 0
    return True


def refuse_unreachable(name: str, limit: Range, reach: Range, unit: str, advice: str = "") -> None:
    if not within_reach(limit, reach):
        reach_text = f"{reach[0]:.4g} to {reach[1]:.4g} {unit}".rstrip()
        raise BadInput(
            f"The limit on {name}, {show_limit(limit)}, cannot be reached: its range is {reach_text}. "
            f"Give a limit within that, in {_UNIT_NAMES.get(unit, unit)}. {advice}".rstrip()
        )


def show_limit(limit: Range) -> str:
    """As it is written in an experiment file."""
    low, high = limit
    return f"{high:g}" if low == -high else f"[{low:g}, {high:g}]"
