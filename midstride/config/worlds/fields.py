"""The types of values that several kinds of `[world]` share."""

import math
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from midstride.config.settings import Duration


def _both_ways(limit: object) -> object:
    return (-limit, limit) if isinstance(limit, int | float) and not isinstance(limit, bool) else limit


def _ordered(limit: tuple[float, float]) -> tuple[float, float]:
    if not all(map(math.isfinite, limit)):
        raise ValueError("must be finite.")
    if limit[0] >= limit[1]:
        raise ValueError("must be a positive number, or [low, high] with low below high.")
    return limit


def _finite(seconds: float) -> float:
    if math.isinf(seconds):
        raise ValueError("must be finite.")
    return seconds


Limit = Annotated[tuple[float, float], BeforeValidator(_both_ways), AfterValidator(_ordered)]
"""[low, high], or one number for both directions."""
Wait = Annotated[Duration, AfterValidator(_finite)]
"""A finite duration, which may be 0."""
ServoId = Annotated[int, Field(ge=0, le=252)]
Baud = Annotated[int, Field(ge=1200, le=12_000_000)]
