"""Numbers and times as a report writes them."""

import math

MINUTE_S = 60
HOUR_S = 3600


def number(value: float) -> str:
    """To three or four digits, or whole with separators from 1,000 on."""
    if value == 0:
        return "0"
    if abs(value) < 100:
        text = f"{value:.3g}"
    elif 1e3 <= abs(value) < 1e12:
        text = f"{value:,.0f}"
    else:
        text = f"{value:.4g}"
    return text.replace("-", "−")


def duration(seconds: float) -> str:
    units = (("h", HOUR_S, 2 * HOUR_S), ("min", MINUTE_S, 5 * MINUTE_S), ("s", 1, 1), ("ms", 1e-3, 1e-3))
    for unit, unit_s, used_from_s in units:
        if seconds >= used_from_s * (1 - 1e-9):
            return f"{number(seconds / unit_s)} {unit}"
    return f"{number(seconds * 1e6)} µs" if seconds else "0"


def percent(share: float) -> str:
    """Rounded down, so that only all is 100%."""
    return f"{math.floor(share * 1e4 + 1e-9) / 100:g}%"


def short_percent(share: float) -> str:
    """To three digits, for an axis."""
    return f"{share * 100:.3g}%"
