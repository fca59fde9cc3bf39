"""What `search`, `retrain` and `adapt` all say of the data, and of the results by class."""

from collections.abc import Mapping, Sequence
from typing import Any

from ogl_ext.data import Data
from ogl_ext.engine.display import Display

_SKIPPED_SHOWN = 5
_CLASSES_SHOWN = 30
# Classes are uneven when the largest has this many times the images of the smallest.
_UNEVEN = 1.5


def data_rows(data: Data) -> dict[str, str]:
    sizes = (
        f"{data.name}: {len(data.classes)} classes, {data.channels}×{data.height}×{data.width}; "
        f"{len(data.train):,} training, {len(data.valid):,} validation and "
        f"{len(data.test):,} test images"
    )
    labels = (data.train + data.valid + data.test).labels
    counts = labels.bincount(minlength=len(data.classes)).tolist()
    classes = [f"{name} ({count:,})" for name, count in zip(data.classes, counts, strict=True)]
    listed = _listed(classes)
    if len(classes) > _CLASSES_SHOWN:
        listed += f"; the smallest is {classes[counts.index(min(counts))]}"
    return {"Data": "\n".join([sizes, *data.notes]), "Classes": listed}


def warn_of_skipped_files(display: Display, data: Data) -> None:
    if data.skipped:
        shown = "".join(f"\n  {e['file']}: {e['reason']}" for e in data.skipped[:_SKIPPED_SHOWN])
        display.warn(f"{len(data.skipped):,} files were skipped; result.json lists all.{shown}")


def accuracy_rows(data: Data, result: Mapping[str, Any]) -> dict[str, str]:
    """Test accuracy, and what it can hide."""
    rows = {"Test": f"{result['test_accuracy']:.2%} on {result['data']['test']:,} unseen images"}
    tested = [row["images"] for row in result["per_class"] if row["images"]]
    trained = data.train.labels.bincount().tolist()
    uneven = any(max(counts) >= _UNEVEN * min(counts) for counts in (tested, trained))
    # Runs of release 0.1 have no macro-F1.
    if uneven and result.get("macro_f1") is not None:
        rows["Test"] += f"; macro-F1 {result['macro_f1']:.2%}, which weighs all classes alike"
    missed = sorted(
        (row["correct"] / row["images"], f"{name} ({row['correct']:,} of {row['images']:,} found)")
        for name, row in zip(result["classes"], result["per_class"], strict=True)
        if 2 * row["correct"] < row["images"]
    )
    return rows | ({"Mostly missed": _listed([text for _, text in missed])} if missed else {})


def _listed(items: Sequence[str]) -> str:
    more = len(items) - _CLASSES_SHOWN
    return ", ".join(items[:_CLASSES_SHOWN]) + (f", and {more:,} more" if more > 0 else "")
