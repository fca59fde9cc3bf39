"""Draws the models of a `--frontier` run of `pretrained_search.py`, for the README.

python benchmarks/frontier_picture.py runs/frontier/seed31 docs/frontier.png
"""

import argparse
import json
from pathlib import Path

from ogl_ext.report.figures import new_figure, save_figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run", type=Path)
    parser.add_argument("picture", type=Path)
    arguments = parser.parse_args()
    # These latencies are timed for far longer than those in the run's own result.
    figures = json.loads((arguments.run / "figures.json").read_text())

    def of_each_model(figure: str, unit: float) -> list[float]:
        return [value / unit for name, value in figures.items() if name.split(",")[0] == figure]

    figure, panels = new_figure(2, 2, share=True)
    costs = {
        "Latency, ms": of_each_model("Latency of the export in ms", 1),
        "Parameters, thousands": of_each_model("Parameters", 1000),
    }
    for panel, (title, cost) in zip(panels, costs.items(), strict=True):
        for split in ("Validation", "Test"):
            panel.plot(cost, of_each_model(f"{split} accuracy", 0.01), "o-", label=split)
        panel.set(xlabel=title, xlim=(0, None))
    panels[0].set(ylabel="Accuracy, %")
    panels[0].legend(loc="lower right")
    save_figure(arguments.picture, figure)


if __name__ == "__main__":
    main()
