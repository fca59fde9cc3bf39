"""The models of `--frontier`: accuracy against latency and size."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ogl_ext.report.charts import Point, Series, chart, percent, plain, short_count
from ogl_ext.report.markup import Markup, remark, section, table, tag

_SPLITS = (("validation", "second", "valid_accuracy"), ("test", "first", "test_accuracy"))


def needlessly_large(models: Sequence[Mapping[str, Any]]) -> list[str]:
    """A sentence for each model that a smaller one matches. `models` are smallest first."""
    sentences, best = [], 0
    for index, model in enumerate(models[1:], start=1):
        if model["valid_accuracy"] > models[best]["valid_accuracy"]:
            best = index
        else:
            sentences.append(
                f"Model {best + 1} is smaller than model {index + 1}, and at least as accurate "
                "on the validation images."
            )
    return sentences


def frontier_section(result: Mapping[str, Any], trained_on_valid: bool) -> Markup | None:
    if not (models := result.get("frontier")):
        return None
    # Once the models have trained on the validation images, that figure is only the supernet's.
    splits = _SPLITS[1:] if trained_on_valid else _SPLITS

    def against(key: str, title: str, text: Callable[[float], str]) -> Markup | None:
        series = [
            Series(
                name,
                style,
                [Point(m[key], m[split], f"{m[split]:.2%}") for m in models if m[key] is not None],
                line=True,
                radius=4,
            )
            for name, style, split in splits
        ]
        return chart("Accuracy", title, series, text, percent)

    charts = (
        against("latency_ms", "Latency, ms", plain),
        against("params", "Parameters", short_count),
    )
    header = ["Model", "Folder", "Parameters", "Multiply-adds", "Latency, ms"]
    header += [name.capitalize() for name, *_ in splits]
    rows = [
        (
            number,
            tag("code", model["path"]),
            *(f"{model[name]:,}" for name in ("params", "madds")),
            "" if model["latency_ms"] is None else f"{model['latency_ms']:.3g}",
            *(f"{model[split]:.2%}" for *_, split in splits),
        )
        for number, model in enumerate(models, start=1)
    ]
    choose = "Choose by validation accuracy, so that the test accuracy stays a fair figure."
    advice = [] if trained_on_valid else [choose, *needlessly_large(models)]
    return section(
        "Frontier",
        tag("div", *charts, class_="pair"),
        table(header, rows, "numbers"),
        remark(" ".join([*advice, "The rest of this page is about the largest model."])),
    )
