"""The sections on how the run went: training curves, and the candidates."""

import math
from collections.abc import Mapping, Sequence
from itertools import batched
from statistics import fmean
from typing import Any

from ogl_ext.report.charts import Point, Series, chart, percent, short_count
from ogl_ext.report.markup import Markup, folded, remark, section, table, tag
from ogl_ext.spaces import Space

Record = Mapping[str, Any]
_CURVE_POINTS = 400
_CANDIDATES_LISTED = 10
_COLUMNS = (
    ("Score", "score", ".3f"),
    ("Accuracy", "accuracy", ".2%"),
    ("Loss", "loss", ".3f"),
    ("Capacity", "capacity", ",.0f"),
    ("Trial loss", "trial_loss", ".3f"),
    ("Playoff loss", "playoff_loss", ".3f"),
    ("On more images", "final_accuracy", ".2%"),
    ("Parameters", "params", ","),
    ("Multiply-adds", "madds", ","),
)
_PHASES = {
    "search": (
        "Supernet",
        "Each step trains another architecture. The dark line is a running mean.",
    ),
    "retrain": (
        "Retraining",
        "Training figures are of augmented images, and may trail validation.",
    ),
}


def _curve(records: Sequence[Record], name: str) -> list[Point]:
    """The logged values, averaged in groups if there are more than a chart can show."""
    known = [record for record in records if record.get(name) is not None]
    size = math.ceil(len(known) / _CURVE_POINTS) or 1
    groups = batched(known, size, strict=False)
    return [Point(fmean(r["epoch"] for r in g), fmean(r[name] for r in g)) for g in groups]


def _training(records: Sequence[Record], name: str) -> list[Series]:
    """A noisy curve, faint, under its running mean."""
    points = _curve(records, name)
    reach = len(points) // 30
    smooth = [
        Point(x, fmean(near.y for near in points[max(0, index - reach) : index + reach + 1]))
        for index, (x, _, _) in enumerate(points)
    ]
    raw = Series("", "raw", points if reach else [], line=True)
    return [raw, Series("training", "first", smooth, line=True)]


def curves_section(metrics: Sequence[Record], phase: str) -> Markup | None:
    records = [record for record in metrics if record.get("phase") == phase]
    if not records:
        return None
    title, explanation = _PHASES[phase]
    valid = [p._replace(tip=f"{p.y:.2%}") for p in _curve(records, "valid_accuracy")]
    accuracy = [
        *_training(records, "accuracy"),
        Series("validation", "second", valid, line=True, radius=3),
    ]
    loss = _training(records, "loss")
    if skipped := records[-1].get("skipped_steps"):
        explanation += f" Steps skipped for a loss or gradient that was not finite: {skipped:,}."
    figures = (
        chart("Training loss", "Epoch", loss),
        chart("Accuracy", "Epoch", accuracy, y_text=percent),
    )
    return section(title, tag("div", *figures, class_="pair"), remark(explanation))


def _is_finalist(candidate: Record) -> bool:
    return candidate["trial_loss"] is not None or candidate["final_accuracy"] is not None


def candidates_section(candidates: Sequence[Record], space: Space) -> Markup | None:
    scored = [one for one in candidates if one["accuracy"] is not None]
    if not scored:
        return None

    def scatter(size: str, x_title: str) -> Markup | None:
        groups: dict[str, list[Point]] = {"candidate": [], "finalist": [], "selected": []}
        for one in scored:
            finalist = "finalist" if _is_finalist(one) else "candidate"
            tip = f"{one['accuracy']:.2%}, {one[size]:,} {x_title.lower()}"
            groups["selected" if one["selected"] else finalist].append(
                Point(one[size], one["accuracy"], tip)
            )
        looks = zip(groups.items(), ("faint", "first", "second"), (3, 4, 6), strict=True)
        series = [Series(name, style, points, radius=r) for (name, points), style, r in looks]
        return chart("Accuracy in the supernet", x_title, series, short_count, percent)

    best = sorted(
        scored,
        key=lambda one: (one["selected"], one["final_accuracy"] or 0, one["score"] or 0),
        reverse=True,
    )[:_CANDIDATES_LISTED]
    columns = {
        title: (key, form)
        for title, key, form in _COLUMNS
        if any(one.get(key) is not None for one in best)
    }
    rows = [
        (
            tag("code", space.to_text(space.from_json(one["architecture"]))),
            *("" if one[key] is None else format(one[key], form) for key, form in columns.values()),
        )
        for one in best
    ]
    header = ("Architecture", *columns)
    unscored = len(candidates) - len(scored)
    return section(
        "Candidates",
        tag(
            "div", scatter("params", "Parameters"), scatter("madds", "Multiply-adds"), class_="pair"
        ),
        remark(
            f"{len(scored):,} scored on validation images, with the supernet's weights. ",
            f"Left out for scores that were not finite: {unscored:,}. " if unscored else None,
            "These scores only rank candidates; accuracy after retraining is another figure. "
            "Selection also weighs the figures in the table, so the highest point need not win. "
            "Sizes are those of the retrained network.",
        ),
        folded("The leading candidates, selected one first", table(header, rows, "numbers")),
    )
