"""Draws the models of a `--frontier` search, for the README.

python benchmarks/frontier_picture.py runs/frontier/seed31 docs/frontier.png
"""

import argparse
from pathlib import Path

from ogl_ext.report.figures import new_figure, save_figure
from ogl_ext.runs import read_json


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run", type=Path)
    parser.add_argument("picture", type=Path)
    arguments = parser.parse_args()
    models = read_json(arguments.run / "result.json")["frontier"]
    figure, panels = new_figure(2, 2, share=True)
    costs = ("latency_ms", 1, "Latency, ms"), ("params", 1000, "Parameters, thousands")
    for panel, (cost, unit, title) in zip(panels, costs, strict=True):
        for split, label in (("valid", "Validation"), ("test", "Test")):
            accuracies = [100 * model[f"{split}_accuracy"] for model in models]
            panel.plot([model[cost] / unit for model in models], accuracies, "o-", label=label)
        panel.set(xlabel=title, xlim=(0, None))
    panels[0].set(ylabel="Accuracy, %")
    panels[0].legend(loc="lower right")
    save_figure(arguments.picture, figure)


if __name__ == "__main__":
    main()
