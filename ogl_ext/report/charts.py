"""Line and scatter charts as inline SVG. They take the page's colours and need no script."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ogl_ext.report.markup import Markup, join, tag

_WIDTH, _HEIGHT = 520, 280
_LEFT, _RIGHT, _TOP, _BOTTOM = 54, 22, 12, 44


class Point(NamedTuple):
    x: float
    y: float
    tip: str = ""


@dataclass(frozen=True)
class Series:
    name: str
    style: str  # a class in the style sheet
    points: Sequence[Point]
    line: bool = False
    radius: float = 0


def plain(value: float) -> str:
    return f"{value:.6g}"


def percent(value: float) -> str:
    return f"{100 * value:.6g}%"


def short_count(value: float) -> str:
    for unit, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= unit:
            return f"{value / unit:.4g}{suffix}"
    return plain(value)


def ticks(low: float, high: float) -> list[float]:
    """Evenly spaced round numbers that enclose `low` and `high`."""
    if high - low <= 1e-9 * max(abs(high), 1e-9):
        margin = abs(high) / 10 or 1
        low, high = low - margin * (low != 0), high + margin * (high != 1)
    rough = (high - low) / 6
    power = 10 ** math.floor(math.log10(rough))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough)
    first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
    return [index * step for index in range(first, last + 1)]


def chart(
    title: str,
    x_title: str,
    series: Sequence[Series],
    x_text: Callable[[float], str] = plain,
    y_text: Callable[[float], str] = plain,
) -> Markup | None:
    """A figure, or None if there is nothing to draw. Later series lie on top."""
    series = [one for one in series if one.points]
    points = [point for one in series for point in one.points]
    if not points:
        return None
    x_ticks = ticks(min(p.x for p in points), max(p.x for p in points))
    y_ticks = ticks(min(p.y for p in points), max(p.y for p in points))
    right, bottom = _WIDTH - _RIGHT, _HEIGHT - _BOTTOM
    across, down = _scale(x_ticks, _LEFT, right), _scale(y_ticks, bottom, _TOP)

    parts = [tag("text", x_title, x=(_LEFT + right) / 2, y=_HEIGHT - 6, text_anchor="middle")]
    for tick in x_ticks:
        parts.append(tag("path", d=f"M{across(tick)} {_TOP}V{bottom}", class_="grid"))
        parts.append(tag("text", x_text(tick), x=across(tick), y=bottom + 18, text_anchor="middle"))
    for tick in y_ticks:
        parts.append(tag("path", d=f"M{_LEFT} {down(tick)}H{right}", class_="grid"))
        parts.append(tag("text", y_text(tick), x=_LEFT - 8, y=down(tick), dy=4, text_anchor="end"))
    parts += [_draw(one, across, down) for one in series]
    keys = [tag("span", one.name, class_=f"key {one.style}") for one in series if one.name]
    return tag(
        "figure",
        tag("figcaption", tag("b", title), join(keys) if len(keys) > 1 else None),
        tag("svg", *parts, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=title),
    )


def _scale(marks: list[float], start: float, end: float) -> Callable[[float], float]:
    slope = (end - start) / (marks[-1] - marks[0])
    return lambda value: round(start + (value - marks[0]) * slope, 1)


def _draw(
    series: Series, across: Callable[[float], float], down: Callable[[float], float]
) -> Markup:
    shapes = []
    if series.line:
        corners = " ".join(f"{across(x)},{down(y)}" for x, y, _ in series.points)
        shapes.append(tag("polyline", points=corners))
    if radius := series.radius or 3 * (len(series.points) == 1):
        shapes += [
            tag("circle", tag("title", tip) if tip else None, cx=across(x), cy=down(y), r=radius)
            for x, y, tip in series.points
        ]
    return tag("g", *shapes, class_=series.style)
