"""Charts and tables as HTML. Lines are stretched SVG and labels are ordinary text, so both suit any width.

Every function here takes plain text, and escapes it.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from html import escape
from typing import Literal

import numpy as np

from midstride.runtime.arrays import Array

COLOURS = 8
Label = Callable[[float], str]


def number(value: float) -> str:
    text = f"{value:,.0f}" if 1e3 <= abs(value) < 1e12 else f"{value:.3g}" if abs(value) < 100 else f"{value:.4g}"
    return "0" if value == 0 else text.replace("-", "−")


def duration(seconds: float) -> str:
    for unit, size, least in (("h", 3600, 7200), ("min", 60, 300), ("s", 1, 1), ("ms", 1e-3, 1e-3)):
        if seconds >= least * (1 - 1e-9):
            return f"{number(seconds / size)} {unit}"
    return f"{number(seconds * 1e6)} µs" if seconds else "0"


@dataclass(frozen=True)
class Curve:
    name: str
    x: Array
    y: Array
    colour: int = 0
    style: Literal["line", "dashed", "area", "bars"] = "line"
    band: tuple[Array, Array] | None = None


class _Axis:
    def __init__(self, values: Array, log: bool, label: Label, zero: bool) -> None:
        self._log, low, high = log, float(values.min()), float(values.max())
        if log:
            self.low, self.high = math.log10(low) - 0.05, math.log10(high) + 0.05
            if (short := 0.7 - (self.high - self.low)) > 0:
                self.low, self.high = self.low - short / 2, self.high + short / 2
            span = self.high - self.low
            decades = range(math.floor(self.low), math.ceil(self.high) + 1, 1 + (span > 5))
            ticks = [part * 10.0**power for power in decades for part in ((1, 2, 5) if span < 1.8 else (1,))]
        else:
            low, high = (min(low, 0), max(high, 0)) if zero else (low, high)
            if high - low <= 1e-9 * abs(high):
                low, high = (0, 1) if high == 0 else (low - abs(low) / 10, high + abs(high) / 10)
            unit = (3600 if high >= 7200 else 60 if high >= 300 else 1) if label is duration else 1
            power = unit * 10 ** math.floor(math.log10((high - low) / unit / 5))
            step = next(part * power for part in (1, 2, 5, 10) if (high - low) / (part * power) <= 5.001)
            margin = (high - low) * 0.03
            self.low, self.high = low - margin * bool(low), high + margin
            ticks = [index * step for index in range(math.floor(low / step), math.ceil(high / step) + 1)]
            if label is duration and unit > 1:
                label = lambda seconds: f"{seconds / unit:g} {'h' if unit > 60 else 'min'}" if seconds else "0"  # noqa: E731
        self.ticks = [(place, label(tick)) for tick in ticks if -0.01 <= (place := float(self.place(tick))) <= 100.01]

    def place(self, values: Array | float) -> Array:
        """From 0 to 100."""
        scaled = np.log10(values) if self._log else np.asarray(values)
        placed: Array = (scaled - self.low) / (self.high - self.low) * 100
        return placed


def plot(
    title: str,
    lines: Iterable[Curve],
    x_title: str = "world time",
    x_label: Label = duration,
    y_label: Label = number,
    log: str = "",
    zero: bool = True,
    marks: Sequence[tuple[float, str]] = (),
) -> str:
    """Empty if there is nothing to draw. `log` names the logarithmic axes; `marks` are places on x, with a note."""
    drawn = [line for line in lines if len(line.x) and np.isfinite(line.y).all()]
    if not drawn:
        return ""
    bars = drawn[0].style == "bars"
    xs = np.concatenate([line.x + side for line in drawn for side in ((-0.6, 0.6) if bars else (0,))])
    ys = np.concatenate([part for line in drawn for part in (line.y, *(line.band or ()))])
    x, y = _Axis(xs, "x" in log, x_label, not bars), _Axis(ys, "y" in log, y_label, zero)

    def points(across: Array, up: Array) -> str:
        return " ".join(
            f"{a:.2f},{100 - b:.1f}" for a, b in zip(x.place(across).tolist(), y.place(up).tolist(), strict=True)
        )

    shapes = [f'<path class="grid" d="M0,{100 - place:.1f}H100"/>' for place, _ in y.ticks]
    for line in drawn:
        colour = f"c{line.colour % COLOURS}"
        if line.band:
            outline = points(np.r_[line.x, line.x[::-1]], np.r_[line.band[0], line.band[1][::-1]])
            shapes.append(f'<polygon class="band {colour}" points="{outline}"/>')
        if bars:
            edges, tops = (line.x[:, None] + [-0.4, -0.4, 0.4, 0.4]).ravel(), np.outer(line.y, [0, 1, 1, 0]).ravel()
            shapes.append(f'<polygon class="solid {colour}" points="{points(edges, tops)}"/>')
            continue
        if line.style == "area":
            outline = points(np.r_[line.x[0], line.x, line.x[-1]], np.r_[0, line.y, 0])
            shapes.append(f'<polygon class="band {colour}" points="{outline}"/>')
        alone = len(line.x) == 1
        style = "dot" if alone else line.style
        path = points(line.x.repeat(1 + alone), line.y.repeat(1 + alone))
        shapes.append(f'<polyline class="{style} {colour}" points="{path}"/>')
    notes = "".join(
        f'<i class="mark" style="left:{place:.2f}%" title="{escape(note)}"></i>'
        for at, note in marks
        if (at > 0 or "x" not in log) and 0 <= (place := float(x.place(at))) <= 100
    )
    x_ticks = [tick for tick in x.ticks if not bars or "." not in tick[1]]
    return (
        f"<figure><figcaption>{escape(title)}</figcaption>{legend(drawn) if len(drawn) > 1 else ''}"
        f'<div class="plot"><svg role="img" aria-label="{escape(title)}" viewBox="0 0 100 100" '
        f'preserveAspectRatio="none">{"".join(shapes)}</svg>{notes}'
        + "".join(f'<span class="y" style="bottom:{place:.1f}%">{escape(text)}</span>' for place, text in y.ticks)
        + _x_ticks(x_ticks)
        + f'</div><div class="axis">{escape(x_title)}</div></figure>'
    )


def _x_ticks(ticks: Iterable[tuple[float, str]]) -> str:
    return "".join(f'<span class="x" style="left:{place:.1f}%">{escape(text)}</span>' for place, text in ticks)


def swatch(colour: int, text: str, dashed: bool = False) -> str:
    return f'<span class="key"><i class="c{colour % COLOURS}{" dashed" * dashed}"></i>{escape(text)}</span>'


def legend(lines: Iterable[Curve]) -> str:
    keys = (swatch(line.colour, line.name, line.style == "dashed") for line in lines)
    return f'<div class="legend">{"".join(keys)}</div>'


def shares(parts: Sequence[tuple[str, float, int]]) -> str:
    """One bar of (name, size, colour)."""
    pieces = (
        f'<i class="c{colour % COLOURS}" style="flex:{size:.6g}" title="{escape(name)}"></i>'
        for name, size, colour in parts
    )
    return f'<div class="shares">{"".join(pieces)}</div>'


def lanes(title: str, rows: Sequence[tuple[str, Sequence[tuple[float, float, int, str]]]], span_s: float) -> str:
    """For each row, its name and bars of (start, end, colour, note), in seconds from 0."""
    axis, parts = _Axis(np.array([0, span_s]), False, duration, True), []
    for name, bars in rows:
        drawn = "".join(
            f'<i class="c{colour}" style="left:{left:.2f}%;width:{right - left:.2f}%" title="{escape(note)}"></i>'
            for start, end, colour, note in bars
            for left, right in [axis.place(np.clip([start, end], 0, span_s))]
            if end >= 0 and start <= span_s
        )
        parts.append(f'<div class="lane"><span>{escape(name)}</span>{drawn}</div>')
    content = "".join(parts) + _x_ticks(axis.ticks)
    return f'<figure><figcaption>{escape(title)}</figcaption><div class="lanes">{content}</div></figure>'


class Markup(str):
    """A cell that is already HTML."""


def table(header: Sequence[str], rows: Iterable[Sequence[str]], kind: str = "figures") -> str:
    def row(cells: Sequence[str], tag: str) -> str:
        contents = (cell if isinstance(cell, Markup) else escape(cell) for cell in cells)
        return f"<tr>{''.join(f'<{tag}>{content}</{tag}>' for content in contents)}</tr>"

    body = "".join(row(cells, "td") for cells in rows)
    return (
        body and f'<div class="scroll"><table class="{kind}">{row(header, "th") if header else ""}{body}</table></div>'
    )


def paragraph(text: str, kind: str = "note") -> str:
    return f'<p class="{kind}">{escape(text)}</p>'
