"""A scenario's figures, after Figures I to IV and Table A of the paper's supplement."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ogl_ext.report.classes import interval
from ogl_ext.report.figures import new_figure, save_figure

Record = Mapping[str, Any]
MODELS = {
    "adaxpert": "AdaXpert",
    "no-distance": "No distance term",
    "smallest": "Smallest",
    "largest": "Largest",
}
# Different shapes and sizes, so that models that coincide all stay visible.
_MARKS: dict[str, dict[str, Any]] = {
    "adaxpert": {"marker": "o", "markersize": 6, "zorder": 4},
    "no-distance": {"marker": "D", "markersize": 9, "markerfacecolor": "none"},
    "smallest": {"marker": "s", "markersize": 13, "markerfacecolor": "none"},
    "largest": {"marker": "^", "markersize": 9},
}
_AXIS_NAMES = {"volume": "Share of the images, %", "classes": "Classes"}
_MADDS = "Multiply-adds, millions"


def size_name(kind: str, size: int) -> str:
    return f"{size}% of images" if kind == "volume" else f"{size} classes"


def plot_change(path: Path, kind: str, steps: Sequence[Record], threshold: float) -> None:
    """The first model's accuracy drop and both distances, as the data grows away from it."""
    figure, axes = new_figure(3, 3)
    sizes = [step["size"] for step in steps]
    titles = {
        "accuracy_drop": "Accuracy drop",
        "wasserstein": "Wasserstein distance, scaled",
        "js": "Jensen-Shannon divergence, bits",
    }
    for panel, (name, title) in zip(axes, titles.items(), strict=True):
        values = [step["from_first"][name] for step in steps]
        panel.plot(sizes, values, "o-", label="from the first data and model")
        panel.set(title=title, xlabel=_AXIS_NAMES[kind], xticks=sizes)
    drops = [step["from_previous"]["accuracy_drop"] for step in steps[1:]]
    axes[0].plot(
        sizes[1:], drops, "s", fillstyle="none", markersize=9, label="from the step before"
    )
    axes[0].axhline(threshold, color="gray", linestyle="--", label=f"threshold, {threshold:g}")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    save_figure(path, figure)


def plot_accuracy(path: Path, kind: str, steps: Sequence[Record]) -> None:
    """A panel for each step, since accuracies on different data cannot be compared."""
    columns = 2 if len(steps) in (2, 4) else 3
    figure, axes = new_figure(len(steps), columns)
    widest = max(model["madds"] for step in steps for model in step["models"].values())
    for panel, step in zip(axes, steps, strict=True):
        for name, title in MODELS.items():
            model, marks = step["models"][name], _MARKS[name]
            accuracy = 100 * model["test_accuracy"]
            panel.plot(model["madds"] / 1e6, accuracy, linestyle="", label=title, **marks)
        # The band keeps an axis of a few tenths of a point from suggesting a difference.
        own = step["models"]["adaxpert"]["test_accuracy"]
        low, high = interval(round(own * step["test"]), step["test"])
        panel.axhspan(
            100 * low, 100 * high, alpha=0.1, linewidth=0, label="AdaXpert's 95% interval"
        )
        panel.margins(y=0.15)
        panel.set(title=size_name(kind, step["size"]), xlim=(0, 1.1 * widest / 1e6))
        panel.set(xlabel=_MADDS, ylabel="Test accuracy, %")
    keys = axes[0].get_legend_handles_labels()
    figure.legend(*keys, loc="outside lower center", ncols=2 * columns - 1)
    save_figure(path, figure)


def plot_sweep(path: Path, sweep: Sequence[Record], metrics: Sequence[Sequence[Record]]) -> None:
    """What the controller draws as it learns, for each λ, and what is chosen in the end."""
    figure, (accuracy, cost, chosen) = new_figure(3, 3)
    for rank, (entry, records) in enumerate(zip(sweep, metrics, strict=True)):
        logged = [record for record in records if record["phase"] == "controller"]
        updates = [record["step"] for record in logged]
        for panel, name, scale in ((accuracy, "accuracy", 100), (cost, "madds", 1e-6)):
            values = _smoothed([scale * record[name] for record in logged])
            panel.plot(updates, values, label=f"λ = {entry['trade_off']:g}")
        point = entry["madds"] / 1e6, 100 * entry["accuracy"]
        chosen.plot(*point, "o", fillstyle="none", markersize=7 + 4 * rank, markeredgewidth=2)
    accuracy.set(title="Drawn, running mean", xlabel="Controller updates")
    cost.set(title="Drawn, running mean", xlabel="Controller updates", ylabel=_MADDS)
    chosen.set(title="Chosen", xlabel=_MADDS)
    chosen.margins(0.2)
    for panel in (accuracy, cost):
        panel.locator_params(axis="x", integer=True)
    for panel in (accuracy, chosen):
        panel.set_ylabel("Accuracy in the supernet, %")
    figure.legend(*cost.get_legend_handles_labels(), loc="outside lower center", ncols=6)
    save_figure(path, figure)


def plot_features(path: Path, shown: Sequence[int], features: Mapping[str, np.ndarray]) -> None:
    """A histogram of each column for each set of images, under the Gaussian fitted to it."""
    figure, axes = new_figure(len(shown), 3)
    for column, (panel, dimension) in enumerate(zip(axes, shown, strict=True)):
        columns = {name: rows[:, column].astype(float) for name, rows in features.items()}
        edges = np.histogram_bin_edges(np.concatenate(list(columns.values())), 40)
        grid = np.linspace(edges[0], edges[-1], 200)
        for index, (name, values) in enumerate(columns.items()):
            colour = f"C{index}"
            panel.hist(values, edges.tolist(), density=True, alpha=0.4, color=colour, label=name)
            if (spread := values.std()) > 0:
                bell = np.exp(-(((grid - values.mean()) / spread) ** 2) / 2)
                density = bell / (spread * np.sqrt(2 * np.pi))
                panel.plot(grid, density, color=colour, label="its Gaussian")
        panel.set(xlabel=f"The first model's feature {dimension}", ylabel="Density")
        panel.locator_params(axis="x", nbins=5)
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    save_figure(path, figure)


def _smoothed(values: Sequence[float]) -> list[float]:
    reach = len(values) // 10
    return [float(np.mean(values[max(0, i - reach) : i + reach + 1])) for i in range(len(values))]
