"""The models of `--frontier`: accuracy against latency and size."""

from collections.abc import Callable, Mapping
from typing import Any

from ogl_ext.report.charts import Point, Series, chart, percent, plain, short_count
from ogl_ext.report.markup import Markup, remark, section, table, tag

_SPLITS = (("validation", "second", "valid_accuracy"), ("test", "first", "test_accuracy"))


def frontier_section(result: Mapping[str, Any]) -> Markup | None:
    if not (models := result.get("frontier")):
        return None

    def against(key: str, title: str, text: Callable[[float], str]) -> Markup | None:
        series = [
            Series(
                name,
                style,
                [Point(m[key], m[split], f"{m[split]:.2%}") for m in models if m[key] is not None],
                line=True,
                radius=4,
            )
            for name, style, split in _SPLITS
        ]
        return chart("Accuracy", title, series, text, percent)

    charts = (
        against("latency_ms", "Latency, ms", plain),
        against("params", "Parameters", short_count),
    )
    header = "Folder", "Parameters", "Multiply-adds", "Latency, ms", "Validation", "Test"
    rows = [
        (
            tag("code", model["path"]),
            *(f"{model[name]:,}" for name in ("params", "madds")),
            "" if model["latency_ms"] is None else f"{model['latency_ms']:.3g}",
            *(f"{model[split]:.2%}" for *_, split in _SPLITS),
        )
        for model in models
    ]
    return section(
        "Frontier",
        tag("div", *charts, class_="pair"),
        table(header, rows, "numbers"),
        remark(
            "Choose by validation accuracy, so that the test accuracy stays a fair figure. "
            "The rest of this page is about the largest model."
        ),
    )
