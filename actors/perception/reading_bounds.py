"""Outlier bounds for sensor readings, learned for each sensor from the range that it has shown.

A reading beyond its bounds is called wild. A sensor's first few distinct values, its "opening", are kept one by one,
so that a wild one among them can be retracted once later values show it up.
"""

import numpy as np

from midstride.actors.nets.compiled import inner, kernel
from midstride.runtime.arrays import Array

ENOUGH = 20
"""A value that has come this many times is real, however large."""

_OPENING = 16
"""Until a sensor has given this many distinct values, its range says little, and its first values may be wild too."""
_LARGEST_JUMP = 1e18  # from a sensor that has never changed. Beyond it, a square overflows float32
_LARGEST = float(np.finfo(np.float32).max)

_LEAST, _MOST, _LOW, _HIGH, _DISTINCT, _RETRACTED, _VALUES = range(7)
_COUNTS = _VALUES + _OPENING
"""The columns of a sensor's row: its two bounds, the two ends of the range seen, the number of distinct values in its
opening, whether it ever retracted one, those values in order, and how often each came."""


@inner
def margin(width: float) -> float:
    """How far outside a range of this width a reading may be.

    A part that has been nearly still can leap by many times its range, so small numbers get more room.
    """
    return max(10 * width, 100.0)


def sound_rows(readings: Array) -> Array:
    """Which of many readings, [count, sensors], are not wild in any sensor.

    Each sensor's range starts without its few most extreme values, and grows until no value lies within its margin.
    """
    sound = np.ones(len(readings), bool)
    doubtful = min(ENOUGH - 1, len(readings) // 4)
    for values in readings.T:
        ordered = np.sort(values)
        within = (values >= ordered[doubtful]) & (values <= ordered[-1 - doubtful])
        count = 0
        while within.sum() > count:
            count = within.sum()
            low, high = values[within].min(), values[within].max()
            within = (values >= low - margin(high - low)) & (values <= high + margin(high - low))
        sound &= within
    return sound


class ReadingBounds:
    """The bounds of each sensor, `least` and `most`. A state is [sensors]. All that is learned is in `table`."""

    def __init__(self, sensors: int) -> None:
        self.table = np.zeros((sensors, _COUNTS + _OPENING), np.float32)
        self.least, self.most = self.table[:, _LEAST], self.table[:, _MOST]
        self.least[:] = -_LARGEST_JUMP
        self.most[:] = _LARGEST_JUMP

    def retracted(self) -> Array:
        """The sensors that have had a value taken as real, and later found wild."""
        return np.flatnonzero(self.table[:, _RETRACTED])

    def first_wild(self, state: Array) -> int:
        """The first sensor that is out of bounds, or -1."""
        return _first_wild(self.table, state)

    def excess(self, sensor: int, value: float) -> float:
        """A reading's distance from the middle of its bounds, where 1 is at a bound."""
        least, most = float(self.least[sensor]), float(self.most[sensor])
        return abs(2 * value - least - most) / max(most - least, 1.0)

    def add(self, state: Array) -> bool:
        """Take a reading as real. Returns whether it shows that an earlier one was wild."""
        return _add(self.table, state)

    def confirm(self, state: Array) -> None:
        """Take a reading that is out of bounds as real for good."""
        beyond = (state < self.least) | (state > self.most)
        rows = self.table[beyond]
        rows[:, _DISTINCT] = _OPENING
        _add(rows, state[beyond])
        self.table[beyond] = rows

    def assume(self, low: Array, high: Array) -> None:
        """Take a range as real for good. Sensors that did not change in it are still unknown."""
        changed = high > low
        self.table[changed, _DISTINCT] = _OPENING
        self.table[changed, _LOW] = self.table[changed, _HIGH] = low[changed]
        self.add(high)


@kernel
def _first_wild(table: Array, state: Array) -> int:
    for sensor in range(len(table)):
        if not table[sensor, _LEAST] <= state[sensor] <= table[sensor, _MOST]:
            return sensor
    return -1


@kernel
def _add(table: Array, state: Array) -> bool:
    retracted = False
    for sensor in range(len(table)):
        value = np.float32(state[sensor])
        if table[sensor, _DISTINCT] < _OPENING:
            retracted |= _add_to_opening(table[sensor], value)
        elif not table[sensor, _LOW] <= value <= table[sensor, _HIGH]:
            _set_range(table[sensor], min(table[sensor, _LOW], value), max(table[sensor, _HIGH], value))
    return retracted


@inner
def _room(width: float, settled: bool) -> float:
    """How far the bounds lie outside a range of this width. Until the opening is over, they are wider."""
    if settled:
        return margin(width)
    return max(100 * width, 1e4) if width else _LARGEST_JUMP


@inner
def _set_range(row: Array, low: np.float32, high: np.float32) -> None:
    room = _room(np.float64(high) - low, row[_DISTINCT] >= _OPENING)
    row[_LOW], row[_HIGH] = low, high
    row[_LEAST], row[_MOST] = max(low - room, -_LARGEST), min(high + room, _LARGEST)


@inner
def _add_to_opening(row: Array, value: np.float32) -> bool:
    """Keep the values in order, and take out any few that lie far from the rest. Returns whether there were such."""
    distinct = int(row[_DISTINCT])
    place = 0
    while place < distinct and row[_VALUES + place] < value:
        place += 1
    if place < distinct and row[_VALUES + place] == value:
        row[_COUNTS + place] += 1
        if row[_COUNTS + place] > 2 * ENOUGH:  # more of the same cannot change the verdict
            return False
    else:
        for i in range(distinct, place, -1):
            row[_VALUES + i], row[_COUNTS + i] = row[_VALUES + i - 1], row[_COUNTS + i - 1]
        row[_VALUES + place], row[_COUNTS + place] = value, 1
        distinct += 1
    common = 0
    for i in range(distinct):
        if row[_COUNTS + i] >= ENOUGH:
            common += 1
    settled = distinct == _OPENING or common > 1  # a switch has only two values to show
    first, last = _sound_span(row, distinct, settled)
    for i in range(first, last + 1):
        row[_VALUES + i - first], row[_COUNTS + i - first] = row[_VALUES + i], row[_COUNTS + i]
    kept = last - first + 1
    row[_DISTINCT] = _OPENING if settled else kept
    _set_range(row, row[_VALUES], row[_VALUES + kept - 1])
    if kept < distinct:
        row[_RETRACTED] = 1
    return kept < distinct


@inner
def _sound_span(row: Array, distinct: int, settled: bool) -> tuple[int, int]:
    """Grow a span of the opening's values from their median, nearest first, until only a wild few are left."""
    total = 0.0
    for i in range(distinct):
        total += row[_COUNTS + i]
    first = 0
    below = row[_COUNTS]
    while 2 * below < total:
        first += 1
        below += row[_COUNTS + first]
    last = first
    inside = row[_COUNTS + first]
    while last - first + 1 < distinct:
        low, high = np.float64(row[_VALUES + first]), np.float64(row[_VALUES + last])
        gap_below = low - row[_VALUES + first - 1] if first else np.inf
        gap_above = row[_VALUES + last + 1] - high if last + 1 < distinct else np.inf
        few = total - inside < min(inside, ENOUGH) and 2 * (last - first + 1) >= distinct
        if few and min(gap_below, gap_above) > _room(high - low, settled):
            break
        if gap_below < gap_above:
            first -= 1
            inside += row[_COUNTS + first]
        else:
            last += 1
            inside += row[_COUNTS + last]
    return first, last
