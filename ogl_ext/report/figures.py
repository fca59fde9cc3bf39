"""Grids of matplotlib panels, saved as PNG files."""

import io
from pathlib import Path
from typing import TYPE_CHECKING

from ogl_ext.runs import write_bytes

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_PANEL_INCHES = 3.8, 3.2


def new_figure(panels: int, columns: int, share: bool = False) -> tuple[Figure, list[Axes]]:
    """A grid of panels. It avoids pyplot, and so needs no display and keeps no global state."""
    from matplotlib.figure import Figure

    rows, (width, height) = -(-panels // columns), _PANEL_INCHES
    figure = Figure(figsize=(width * columns, height * rows + 0.3), layout="constrained")
    axes: list[Axes] = []
    for index in range(panels):
        panel = figure.add_subplot(
            rows, columns, index + 1, sharey=axes[0] if share and axes else None
        )
        panel.grid(alpha=0.25)
        panel.set_axisbelow(True)
        panel.spines[["top", "right"]].set_visible(False)
        axes.append(panel)
    return figure, axes


def save_figure(path: Path, figure: Figure) -> None:
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi=110)
    write_bytes(path, content.getvalue())
