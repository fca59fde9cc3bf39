"""The ranking study's figure."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from ogl_ext.report.figures import new_figure, save_figure
from ogl_ext.studies.intervals import Estimate
from ogl_ext.studies.tables import with_interval

_COLUMNS = 3


def plot_ranking(
    path: Path, truth: Sequence[float], panels: Mapping[str, tuple[Sequence[float], Estimate]]
) -> None:
    """One scatter plot of the truth for each named score, headed by its tau."""
    from matplotlib.ticker import EngFormatter, PercentFormatter

    figure, axes = new_figure(len(panels), _COLUMNS, share=True)
    for panel, (name, (scores, tau)) in zip(axes, panels.items(), strict=True):
        panel.scatter(scores, 100 * np.asarray(truth), s=14, alpha=0.6, linewidths=0)
        panel.set_title(f"tau-b {with_interval(tau, '{:.2f}')}, n = {len(truth):,}", fontsize=11)
        panel.set_xlabel(name)
        panel.locator_params(axis="x", nbins=5)
        if name.endswith("accuracy"):
            panel.xaxis.set_major_formatter(PercentFormatter(1))
        elif max(scores) >= 1000:
            panel.xaxis.set_major_formatter(EngFormatter(sep=""))
    for panel in axes[::_COLUMNS]:
        panel.set_ylabel("Stand-alone accuracy, %")
    save_figure(path, figure)
