"""Charts and tables as HTML. Lines are stretched SVG and labels are ordinary text, so both suit any width.

Every function here takes plain text, and escapes it.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape
from typing import Literal, NamedTuple

import numpy as np

from midstride.reports.axes import Axis, Label, linear_axis, log_axis
from midstride.reports.formats import duration, number
from midstride.runtime.arrays import Array

COLOURS = 8


@dataclass(frozen=True)
class Curve:
    name: str
    x: Array
    y: Array
    colour: int = 0
    style: Literal["line", "dashed", "area", "bars"] = "line"
    band: tuple[Array, Array] | None = None
    """The lower and the upper edge of a shaded area, at each x."""


class LaneBar(NamedTuple):
    start_s: float
    end_s: float
    colour: int
    note: str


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
    """A figure of curves, or "" if there is nothing to draw.

    `log` names the logarithmic axes, such as "xy". With `zero`, a linear y axis includes 0. `marks` are values of x,
    each with a note.
    """
    drawn = [line for line in lines if len(line.x) and np.isfinite(line.y).all()]
    if not drawn:
        return ""
    bars = drawn[0].style == "bars"
    xs = np.concatenate([line.x for line in drawn])
    if bars:
        xs = np.concatenate([xs - 0.6, xs + 0.6])
    ys = np.concatenate([part for line in drawn for part in (line.y, *(line.band or ()))])
    x = log_axis(xs, x_label) if "x" in log else linear_axis(xs, x_label, include_zero=not bars)
    y = log_axis(ys, y_label) if "y" in log else linear_axis(ys, y_label, include_zero=zero)
    if bars:  # they stand at whole numbers
        x.ticks = [(place, text) for place, text in x.ticks if "." not in text]

    grid = "".join(f'<path class="grid" d="M0,{100 - place:.1f}H100"/>' for place, _ in y.ticks)
    shapes = "".join(_draw(line, x, y) for line in drawn)
    y_ticks = "".join(f'<span class="y" style="bottom:{place:.1f}%">{escape(text)}</span>' for place, text in y.ticks)
    return (
        f"<figure><figcaption>{escape(title)}</figcaption>{legend(drawn) if len(drawn) > 1 else ''}"
        f'<div class="plot"><svg role="img" aria-label="{escape(title)}" viewBox="0 0 100 100" '
        f'preserveAspectRatio="none">{grid}{shapes}</svg>{_marks(marks, x)}{y_ticks}{_x_ticks(x.ticks)}</div>'
        f'<div class="axis">{escape(x_title)}</div></figure>'
    )


def _draw(line: Curve, x: Axis, y: Axis) -> str:
    """The curve as SVG shapes."""

    def shape(tag: str, style: str, xs: Array, ys: Array) -> str:
        places = zip(x.place(xs).tolist(), y.place(ys).tolist(), strict=True)
        points = " ".join(f"{across:.2f},{100 - up:.1f}" for across, up in places)
        return f'<{tag} class="{style} c{line.colour % COLOURS}" points="{points}"/>'

    if line.style == "bars":
        corners_x = (line.x[:, None] + [-0.4, -0.4, 0.4, 0.4]).ravel()
        corners_y = np.outer(line.y, [0, 1, 1, 0]).ravel()
        return shape("polygon", "solid", corners_x, corners_y)
    shapes = ""
    if line.band:
        lower, upper = line.band
        shapes += shape("polygon", "band", np.r_[line.x, line.x[::-1]], np.r_[lower, upper[::-1]])
    if line.style == "area":
        shapes += shape("polygon", "band", np.r_[line.x[0], line.x, line.x[-1]], np.r_[0, line.y, 0])
    if len(line.x) == 1:  # a line of no length, whose round ends make a dot
        return shapes + shape("polyline", "dot", line.x.repeat(2), line.y.repeat(2))
    return shapes + shape("polyline", line.style, line.x, line.y)


def _marks(marks: Sequence[tuple[float, str]], x: Axis) -> str:
    drawn = []
    for value, note in marks:
        if x.logarithmic and value <= 0:
            continue
        place = float(x.place(value))
        if 0 <= place <= 100:
            drawn.append(f'<i class="mark" style="left:{place:.2f}%" title="{escape(note)}"></i>')
    return "".join(drawn)


def _x_ticks(ticks: Iterable[tuple[float, str]]) -> str:
    return "".join(f'<span class="x" style="left:{place:.1f}%">{escape(text)}</span>' for place, text in ticks)


def swatch(colour: int, text: str, dashed: bool = False) -> str:
    style = " dashed" if dashed else ""
    return f'<span class="key"><i class="c{colour % COLOURS}{style}"></i>{escape(text)}</span>'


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


def lanes(title: str, rows: Sequence[tuple[str, Sequence[LaneBar]]], span_s: float) -> str:
    """A timeline from 0 to `span_s`, with a name and bars for each row."""
    axis = linear_axis(np.array([0, span_s]), duration, include_zero=True)
    parts = []
    for name, bars in rows:
        drawn = ""
        for bar in bars:
            if bar.end_s >= 0 and bar.start_s <= span_s:
                left, right = axis.place(np.clip([bar.start_s, bar.end_s], 0, span_s))
                style = f"left:{left:.2f}%;width:{right - left:.2f}%"
                drawn += f'<i class="c{bar.colour}" style="{style}" title="{escape(bar.note)}"></i>'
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
    if not body:
        return ""
    head = row(header, "th") if header else ""
    return f'<div class="scroll"><table class="{kind}">{head}{body}</table></div>'


def paragraph(text: str, kind: str = "note") -> str:
    return f'<p class="{kind}">{escape(text)}</p>'
