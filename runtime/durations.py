"""Time as whole nanoseconds, and durations as people write them."""

import math
import re

from midstride.runtime.errors import BadInput

Nanos = int
MICROSECOND: Nanos = 1_000
MILLISECOND: Nanos = 1_000_000
SECOND: Nanos = 1_000_000_000
NEVER: Nanos = 2**62

_SECONDS_PER_UNIT = {
    unit: seconds
    for units, seconds in [
        ("ns", 1e-9),
        ("us µs μs usec microsecond microseconds", 1e-6),
        ("ms msec millisecond milliseconds", 1e-3),
        ("s sec secs second seconds", 1.0),
        ("m min mins minute minutes", 60.0),
        ("h hr hrs hour hours", 3600.0),
        ("d day days", 86400.0),
    ]
    for unit in units.split()
}
_HERTZ_PER_UNIT = {"hz": 1.0, "khz": 1e3}
_QUANTITY = re.compile(r"(\d{1,20}(?:\.\d{0,20})?(?:e[-+]?\d\d?)?|\.\d{1,20})\s*([a-zµμ]+)")


def nanos(seconds: float) -> Nanos:
    """Round to whole nanoseconds. Infinity becomes NEVER."""
    return round(min(seconds * SECOND, NEVER))


def parse_seconds(text: object) -> float:
    """Read `10ms`, `10 ms`, `0.01s`, `100Hz` or `inf`. A bare number other than 0 is ambiguous, and refused."""
    spelled = str(text).strip().lower()
    if spelled in ("inf", "0"):
        return float(spelled)
    match = _QUANTITY.fullmatch(spelled)
    if match:
        number, unit = float(match[1]), match[2]
        if unit in _SECONDS_PER_UNIT:
            return round(number * _SECONDS_PER_UNIT[unit], 9)
        if unit in _HERTZ_PER_UNIT and number > 0:
            return round(1 / (number * _HERTZ_PER_UNIT[unit]), 9)
    raise BadInput(f'{text!r} is not a duration. Give a number and a unit, such as "10ms", "0.5s", "2min" or "100Hz".')


def format_seconds(seconds: float) -> str:
    """Write a duration that `parse_seconds` reads back to the nanosecond."""
    if math.isinf(seconds):
        return "inf"
    return f"{seconds * 1e3:.12g}ms" if 0 < seconds < 1 else f"{seconds:.15g}s"
