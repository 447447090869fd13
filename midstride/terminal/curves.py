"""The live view's learning curve, drawn in block characters."""

import statistics
from collections import deque
from collections.abc import Sequence

MOST_POINTS = 4096
_ROWS = 8
_BLOCKS = " ▁▂▃▄▅▆▇█"
_LEVELS_PER_ROW = len(_BLOCKS) - 1
_WIDEST_BAR = 8
_LATEST_RATES = 8


def chart(values: Sequence[float], width: int) -> list[str]:
    """Rows of block characters, top first, with the range at the left. Many values are averaged to fit."""
    columns = min(len(values), width)
    means = [
        statistics.fmean(values[len(values) * column // columns : len(values) * (column + 1) // columns])
        for column in range(columns)
    ]
    low, high = min(means), max(means)
    heights = [1 + round((mean - low) / (high - low or 1) * (_LEVELS_PER_ROW * _ROWS - 1)) for mean in means]
    labels = {_ROWS - 1: f"{high:.4g}", 0: f"{low:.4g}"}
    column_width = max(1, min(_WIDEST_BAR, width // columns))
    bar_width = column_width - 1 if column_width > 2 else column_width  # wide bars get a gap between them

    lines = []
    for row in reversed(range(_ROWS)):
        levels = [min(max(height - _LEVELS_PER_ROW * row, 0), _LEVELS_PER_ROW) for height in heights]
        bars = "".join((_BLOCKS[level] * bar_width).ljust(column_width) for level in levels)
        lines.append(f"{labels.get(row, ''):>9} │{bars}")
    return lines


class RewardRates:
    """Reward per second over a whole run, in bounded memory: when the curve is full, its points merge in pairs."""

    def __init__(self) -> None:
        self.points: list[float] = []
        self._latest: deque[float] = deque(maxlen=_LATEST_RATES)
        self._added = 0
        self._rates_per_point = 1

    def add(self, rate: float) -> None:
        self._latest.append(rate)
        self._added += 1
        if self._added % self._rates_per_point == 0:
            self.points.append(rate)
        if len(self.points) == MOST_POINTS:
            self.points = [(a + b) / 2 for a, b in zip(self.points[::2], self.points[1::2], strict=True)]
            self._rates_per_point *= 2

    def recent_mean(self) -> float:
        return statistics.fmean(self._latest)
