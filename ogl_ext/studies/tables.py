"""The tables that the studies print."""

import math
from collections.abc import Sequence

from ogl_ext.studies.intervals import Estimate
from ogl_ext.workflows.display import Display


def with_interval(estimate: Estimate, form: str, scale: float = 1) -> str:
    """Such as `0.65 [0.58, 0.71]`, for the form `{:.2f}`."""
    if math.isnan(estimate.value):
        return "undefined"
    value, *bounds = (form.format(scale * x) for x in (estimate.value, *(estimate.interval or ())))
    return f"{value} [{', '.join(bounds)}]" if bounds else value


def print_columns(
    display: Display, title: str, header: Sequence[str], rows: Sequence[Sequence[str]]
) -> None:
    display.line(title, style="bold")
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    for row in (header, *rows):
        display.line("  " + "  ".join(map(str.ljust, row, widths)).rstrip())
