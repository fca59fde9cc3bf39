"""The page that `evaluate` writes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ogl_ext.report.classes import classes_section
from ogl_ext.report.frame import card_row, skipped_files, write_page
from ogl_ext.report.markup import remark, tag
from ogl_ext.report.mistakes import mistakes_section


def write_evaluation(path: Path, result: Mapping[str, Any], gallery: Mapping[str, Any]) -> None:
    low, high = result["interval"]
    cards = [
        ("Accuracy", f"{result['accuracy']:.2%}", f"95% interval {low:.1%} to {high:.1%}"),
        ("Macro-F1", f"{result['macro_f1']:.2%}", "every class counts alike"),
        ("Images", f"{result['samples']:,}", which_images(result)),
        ("Mistakes", f"{len(result['mistakes']):,}", ""),
    ]
    write_page(
        path,
        f"Evaluation on {Path(result['data']).name or result['data']}",
        remark(f"Model {result['model']} · data {result['data']}"),
        *(tag("p", warning, class_="warning") for warning in result["warnings"]),
        card_row(cards),
        *map(remark, result["notes"]),
        skipped_files(result["skipped"], "--json"),
        classes_section(result, "Images"),
        mistakes_section(gallery),
    )


def which_images(result: Mapping[str, Any]) -> str:
    words = {"train": "training", "valid": "validation", "test": "test"}
    split = result["split"]
    return f"the {words[split]} split" if split in words else "all of the data"
