"""The section on test results by class."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from ogl_ext.report.markup import Markup, folded, remark, section, table, tag

_ROWS_SHOWN = 30
_MATRIX_CLASSES = 30
_Z = 1.959964


def interval(correct: int, images: int) -> tuple[float, float]:
    """Wilson's 95% interval for an accuracy."""
    centre = (correct + _Z**2 / 2) / (images + _Z**2)
    reach = _Z * math.sqrt(correct * (images - correct) / images + _Z**2 / 4) / (images + _Z**2)
    return max(0.0, centre - reach), min(1.0, centre + reach)


def _name(name: str) -> Markup:
    # Isolated, so that a right-to-left name cannot reorder the figures beside it.
    return tag("bdi", name)


def classes_section(result: Mapping[str, Any], images_are: str = "Test images") -> Markup | None:
    counts, names, confusion = result.get("per_class"), result["classes"], result.get("confusion")
    if not counts:
        return None
    detailed = "f1" in counts[0]

    def accuracy(label: int) -> float:
        images = counts[label]["images"]
        return counts[label]["correct"] / images if images else math.inf

    def row(label: int) -> list[object]:
        images, correct = counts[label]["images"], counts[label]["correct"]
        cells: list[object] = [_name(names[label]), f"{images:,}", "not tested", ""]
        if images:
            low, high = interval(correct, images)
            bar = tag("span", tag("i", style=f"width:{accuracy(label):.1%}"), class_="bar")
            cells[2:] = (
                tag("span", bar, f"{accuracy(label):.1%}", class_="share"),
                f"{low:.0%} to {high:.0%}",
            )
        if detailed:
            shares = (counts[label][name] for name in ("precision", "f1"))
            cells += ["" if share is None else f"{share:.1%}" for share in shares]
        return [*cells, _commonest_error(confusion[label], label, names)] if confusion else cells

    header = ["Class", images_are, "Accuracy", "95% interval"]
    header += ["Precision", "F1"] if detailed else []
    header += ["Most often taken for"] if confusion else []
    rows = [row(label) for label in sorted(range(len(names)), key=accuracy)]
    shown, rest = rows[:_ROWS_SHOWN], rows[_ROWS_SHOWN:]
    return section(
        "Classes",
        table(header, shown, "numbers"),
        remark("Weakest first."),
        folded(f"{len(rest):,} more", table(header, rest, "numbers")) if rest else None,
        _matrix(confusion, names) if confusion and len(names) <= _MATRIX_CLASSES else None,
    )


def _commonest_error(row: Sequence[int], label: int, names: Sequence[str]) -> Markup | None:
    other = max((i for i in range(len(row)) if i != label), key=row.__getitem__)
    return tag("span", _name(names[other]), f" ({row[other]:,})") if row[other] else None


def _matrix(confusion: Sequence[Sequence[int]], names: Sequence[str]) -> Markup:
    def cell(truth: int, predicted: int) -> Markup:
        count = confusion[truth][predicted]
        if not count:
            return tag("td")
        # The root keeps rare errors visible beside the diagonal.
        strength = math.sqrt(count / sum(confusion[truth]))
        style = "first" if truth == predicted else "second"
        return tag("td", f"{count:,}", class_=style, style=f"--share:{0.6 * strength:.0%}")

    labels = range(len(names))
    head = tag("tr", tag("td"), *(tag("th", _name(n), title=n, scope="col") for n in names))
    rows = (
        tag("tr", tag("th", _name(name), title=name, scope="row"), *(cell(i, j) for j in labels))
        for i, name in enumerate(names)
    )
    return tag(
        "div",
        tag("h3", "Confusion matrix"),
        tag("div", tag("table", head, *rows, class_="matrix"), class_="scroll"),
        remark("Rows are true classes, and columns are predictions."),
    )
