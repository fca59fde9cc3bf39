"""The forgetting study's figures."""

import math
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from scipy.stats import rankdata

from ogl_ext.report.figures import new_figure, save_figure
from ogl_ext.studies.measures import SeedRecord

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_ORDER_SEEDS = 12
_RANK = "projector_rank"


def plot_study(folder: Path, trials: Mapping[int, SeedRecord], methods: Sequence[str]) -> list[str]:
    """Draw the figures, and return their files' names."""
    runs = list(trials.values())
    figures = {"forgetting.png": _accuracy(runs, methods), "order.png": _order(trials, methods)}
    if ranked := [name for name in methods if _RANK in runs[0]["curves"][name][0]["metrics"]]:
        figures["projector.png"] = _projector(runs, ranked)
    for name, figure in figures.items():
        save_figure(folder / name, figure)
    return list(figures)


def _accuracy(trials: Sequence[SeedRecord], methods: Sequence[str]) -> Figure:
    figure, axes = new_figure(len(methods), _columns(len(methods)), share=True)
    learnt: list[float] = []
    for panel, name in zip(axes, methods, strict=True):
        stage = np.array([point["stage"] for point in trials[0]["curves"][name]])
        curves = [[point["accuracy"] for point in trial["curves"][name]] for trial in trials]
        for index, accuracy in enumerate(100 * np.mean(curves, axis=0).T):
            before, trained, colour = stage <= index, stage >= index, f"C{index}"
            panel.plot(stage[before], accuracy[before], ":", color=colour, alpha=0.7)
            panel.plot(stage[trained], accuracy[trained], color=colour, label=_label(index))
            panel.plot(index + 1, accuracy[stage == index + 1], "o", color=colour)
            learnt.extend(accuracy[stage >= index + 1])
        panel.set(title=name, ylabel="Validation accuracy, %")
        _mark_stages(panel, len(trials[0]["alone"]))
    # An axis down to the untrained accuracies would flatten the forgetting out of sight.
    margin = max(max(learnt) - min(learnt), 1.0)
    axes[0].set_ylim(max(min(learnt) - 0.6 * margin, 0), max(learnt) + 0.1 * margin)
    mean = f"Mean of {len(trials)} seeds. " * (len(trials) > 1)
    _legend(figure, axes[0], f"{mean}Dotted: before its own stage. Dot: the end of it.")
    return figure


def _order(trials: Mapping[int, SeedRecord], methods: Sequence[str]) -> Figure:
    shown = dict(islice(trials.items(), _ORDER_SEEDS))
    figure, axes = new_figure(len(shown), _columns(len(shown)))
    for panel, (seed, trial) in zip(axes, shown.items(), strict=True):
        finals = [trial["alone"], *(trial["curves"][name][-1]["accuracy"] for name in methods)]
        places, count = rankdata(-np.array(finals), axis=1), len(trial["alone"])
        for index, place in enumerate(places.T):
            panel.axhline(place[0], color=f"C{index}", alpha=0.25, linewidth=8, zorder=1)
            # Tied architectures share a place, so each has its own slot in the column.
            across = np.arange(len(finals)) + 0.4 * ((index + 0.5) / count - 0.5)
            panel.plot(across, place, "o", color=f"C{index}", markersize=9, label=_label(index))
        panel.set_xticks(range(len(finals)), ["alone", *methods], rotation=30, ha="right")
        panel.set(title=f"Seed {seed}", ylabel="Place", yticks=range(1, count + 1))
        panel.set(xlim=(-0.5, len(finals) - 0.5), ylim=(count + 0.5, 0.5))
    _legend(figure, axes[0], "Order after the last stage. Bands: the stand-alone order.")
    return figure


def _projector(trials: Sequence[SeedRecord], methods: Sequence[str]) -> Figure:
    figure, (panel,) = new_figure(1, 1)
    for name in methods:
        stage = [point["stage"] for point in trials[0]["curves"][name]]
        ranks = [[point["metrics"][_RANK] for point in trial["curves"][name]] for trial in trials]
        panel.step(stage, 100 * np.mean(ranks, axis=0), where="post", marker=".", label=name)
    panel.set(title="Effective rank of DI's projector", ylabel="% of full rank", ylim=(0, 104))
    _mark_stages(panel, len(trials[0]["alone"]))
    panel.legend(frameon=False)
    return figure


def _columns(panels: int) -> int:
    return math.ceil(panels / math.ceil(panels / 4))


def _label(index: int) -> str:
    return f"Architecture {index + 1}"


def _mark_stages(panel: Axes, stages: int) -> None:
    panel.set(xlabel="Stages done", xticks=range(stages + 1))


def _legend(figure: Figure, panel: Axes, title: str) -> None:
    columns = 2 if figure.get_figwidth() < 7 else 4
    handles, labels = panel.get_legend_handles_labels()
    title = title.replace(". ", ".\n") if columns == 2 else title
    figure.legend(
        handles, labels, loc="outside lower center", ncols=columns, title=title, frameon=False
    )
