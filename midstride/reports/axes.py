"""A chart's axis: its range and its labelled ticks. Places along it are percentages of its length."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from midstride.reports.formats import HOUR_S, MINUTE_S, duration
from midstride.runtime.arrays import Array

Label = Callable[[float], str]
"""Writes the value at a tick."""
_MOST_STEPS = 5
_FEWEST_DECADES = 0.7


@dataclass
class Axis:
    low: float
    high: float
    """The ends. On a logarithmic axis they are powers of ten."""
    logarithmic: bool
    ticks: list[tuple[float, str]] = field(default_factory=list)
    """Each tick's place and text."""

    def place(self, values: Array | float) -> Array:
        scaled = np.log10(values) if self.logarithmic else np.asarray(values)
        placed: Array = (scaled - self.low) / (self.high - self.low) * 100
        return placed

    def add_tick(self, value: float, text: str) -> None:
        """One that lies beyond the ends is left out."""
        place = float(self.place(value))
        if -0.01 <= place <= 100.01:
            self.ticks.append((place, text))


def log_axis(values: Array, label: Label) -> Axis:
    low = math.log10(float(values.min())) - 0.05
    high = math.log10(float(values.max())) + 0.05
    padding = max(_FEWEST_DECADES - (high - low), 0) / 2
    axis = Axis(low - padding, high + padding, logarithmic=True)
    decades = axis.high - axis.low
    multiples = (1, 2, 5) if decades < 1.8 else (1,)
    for power in range(math.floor(axis.low), math.ceil(axis.high) + 1, 2 if decades > 5 else 1):
        for multiple in multiples:
            value = multiple * 10.0**power
            axis.add_tick(value, label(value))
    return axis


def linear_axis(values: Array, label: Label, include_zero: bool) -> Axis:
    """Ticks fall on round numbers. For long durations, those are round in minutes or hours."""
    low, high = float(values.min()), float(values.max())
    if include_zero:
        low, high = min(low, 0), max(high, 0)
    if high - low <= 1e-9 * abs(high):  # all values are the same
        low, high = (0, 1) if high == 0 else (low - abs(low) / 10, high + abs(high) / 10)
    margin = (high - low) * 0.03
    axis = Axis(low - margin if low else 0, high + margin, logarithmic=False)

    unit, unit_name = 1, ""
    if label is duration and high >= 2 * HOUR_S:
        unit, unit_name = HOUR_S, "h"
    elif label is duration and high >= 5 * MINUTE_S:
        unit, unit_name = MINUTE_S, "min"
    step = _round_step(high - low, unit)
    for index in range(math.floor(low / step), math.ceil(high / step) + 1):
        value = index * step
        axis.add_tick(value, f"{value / unit:g} {unit_name}" if unit_name and value else label(value))
    return axis


def _round_step(span: float, unit: int) -> float:
    """The smallest of 1, 2 or 5 times a power of ten, in `unit`, that covers the span in at most five steps."""
    power: float = unit * 10 ** math.floor(math.log10(span / unit / _MOST_STEPS))
    return next(multiple * power for multiple in (1, 2, 5, 10) if span / (multiple * power) <= _MOST_STEPS + 0.001)
