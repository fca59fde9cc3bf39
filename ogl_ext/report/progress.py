"""The sections on how the run went: training curves, and the candidates."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from ogl_ext.report.charts import Point, Series, chart, percent, short_count
from ogl_ext.report.markup import Markup, folded, remark, section, table, tag
from ogl_ext.spaces import Space

Record = Mapping[str, Any]
_CURVE_POINTS = 400
_CANDIDATES_LISTED = 10
_PHASES = {
    "search": ("Supernet", "Each step trains another architecture, so these curves are noisy."),
    "retrain": (
        "Retraining",
        "Training figures are of augmented images, and may trail validation.",
    ),
}


def _curve(records: Sequence[Record], name: str) -> list[Point]:
    """The logged values, averaged in groups if there are more than a chart can show."""
    known = [record for record in records if record.get(name) is not None]
    size = math.ceil(len(known) / _CURVE_POINTS) or 1
    groups = (known[start : start + size] for start in range(0, len(known), size))
    return [Point(fmean(r["epoch"] for r in g), fmean(r[name] for r in g)) for g in groups]


def curves_section(metrics: Sequence[Record], phase: str) -> Markup | None:
    records = [record for record in metrics if record.get("phase") == phase]
    if not records:
        return None
    title, explanation = _PHASES[phase]
    valid = [p._replace(tip=f"{p.y:.2%}") for p in _curve(records, "valid_accuracy")]
    accuracy = [
        Series("training", "first", _curve(records, "accuracy"), line=True),
        Series("validation", "second", valid, line=True, radius=3),
    ]
    loss = [Series("training", "first", _curve(records, "loss"), line=True)]
    if skipped := records[-1].get("skipped_steps"):
        explanation += f" Steps skipped for a loss or gradient that was not finite: {skipped:,}."
    figures = (
        chart("Training loss", "Epoch", loss),
        chart("Accuracy", "Epoch", accuracy, y_text=percent),
    )
    return section(title, tag("div", *figures, class_="pair"), remark(explanation))


def candidates_section(candidates: Sequence[Record], space: Space) -> Markup | None:
    scored = [one for one in candidates if one["accuracy"] is not None]
    if not scored:
        return None

    def scatter(size: str, x_title: str) -> Markup | None:
        groups: dict[str, list[Point]] = {"candidate": [], "finalist": [], "selected": []}
        for one in scored:
            finalist = "candidate" if one.get("final_accuracy") is None else "finalist"
            tip = f"{one['accuracy']:.2%}, {one[size]:,} {x_title.lower()}"
            groups["selected" if one["selected"] else finalist].append(
                Point(one[size], one["accuracy"], tip)
            )
        looks = zip(groups.items(), ("faint", "first", "second"), (3, 4, 6), strict=True)
        series = [Series(name, style, points, radius=r) for (name, points), style, r in looks]
        return chart("Accuracy in the supernet", x_title, series, short_count, percent)

    best = sorted(
        scored,
        key=lambda one: (one["selected"], one.get("final_accuracy") or 0, one["accuracy"]),
        reverse=True,
    )[:_CANDIDATES_LISTED]
    rows = [
        (
            tag("code", space.to_text(space.from_json(one["architecture"]))),
            f"{one['accuracy']:.2%}",
            "" if one.get("final_accuracy") is None else f"{one['final_accuracy']:.2%}",
            f"{one['params']:,}",
            f"{one['madds']:,}",
        )
        for one in best
    ]
    header = ("Architecture", "First score", "As finalist", "Parameters", "Multiply-adds")
    unscored = len(candidates) - len(scored)
    return section(
        "Candidates",
        tag(
            "div", scatter("params", "Parameters"), scatter("madds", "Multiply-adds"), class_="pair"
        ),
        remark(
            f"Scored on validation images, with the supernet's weights: {len(scored):,}. ",
            f"Left out for scores that were not finite: {unscored:,}. " if unscored else None,
            "These scores rank candidates; they do not predict accuracy after retraining. "
            "Finalists may be scored again on more images, so the highest point need not win. "
            "Sizes are those of the retrained network.",
        ),
        folded("The leading candidates, selected one first", table(header, rows, "numbers")),
    )
