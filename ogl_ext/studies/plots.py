"""The studies' figures, as PNG files."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ogl_ext.runs import write_bytes
from ogl_ext.studies.intervals import Estimate
from ogl_ext.studies.tables import with_interval

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_PANEL_INCHES = 3.8, 3.2


def plot_ranking(
    path: Path, truth: Sequence[float], panels: Mapping[str, tuple[Sequence[float], Estimate]]
) -> None:
    """One scatter plot of the truth for each named score, headed by its tau."""
    from matplotlib.ticker import EngFormatter

    figure, axes = new_figure(len(panels), len(panels), share=True)
    for panel, (name, (scores, tau)) in zip(axes, panels.items(), strict=True):
        panel.scatter(scores, 100 * np.asarray(truth), s=14, alpha=0.6, linewidths=0)
        panel.set_title(f"tau-b {with_interval(tau, '{:.2f}')}, n = {len(truth):,}", fontsize=11)
        panel.set_xlabel(name)
        if max(scores) >= 1000:
            panel.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes[0].set_ylabel("Stand-alone accuracy, %")
    save_figure(path, figure)


def new_figure(panels: int, columns: int, share: bool = False) -> tuple["Figure", list["Axes"]]:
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


def save_figure(path: Path, figure: "Figure") -> None:
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi=110)
    write_bytes(path, content.getvalue())
