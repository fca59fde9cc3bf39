"""How well a trained model does on labelled images."""

import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ogl_ext.data import Split, evaluation_batches
from ogl_ext.data.labelled import Labelled, read_labelled
from ogl_ext.data.readers import DataSource
from ogl_ext.data.workers import Progress
from ogl_ext.deploy.mistakes import find_mistakes
from ogl_ext.deploy.predictor import Predictor, batch_size, open_model
from ogl_ext.deploy.run_data import StoredRun, load_run_data
from ogl_ext.errors import InputError
from ogl_ext.report.classes import interval
from ogl_ext.report.evaluation import write_evaluation
from ogl_ext.report.mistakes import gallery
from ogl_ext.runs.files import FORMAT_VERSION
from ogl_ext.training import Tally

SPLITS = ("train", "valid", "test")
_PICTURES = 120


def evaluate_model(
    model: str | os.PathLike[str],
    data: DataSource | None = None,
    *,
    split: str | None = None,
    class_level: int | None = None,
    skip_unknown: bool = False,
    report: str | os.PathLike[str] | None = None,
    device: str = "auto",
    space: str | None = None,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Do what `ogl evaluate` does, and return what it prints with `--json`.

    `model` is a run folder, a model file or an `.onnx` file. `data` is a name, a path or a torch
    `Dataset`; without it, the run's own test images are scored.
    """
    if split not in (None, *SPLITS):
        raise InputError(f"--split is {split!r}. Choose from {', '.join(SPLITS)}.")
    if skip_unknown and (split or data is None):
        raise InputError("--skip-unknown needs --data, without --split. Leave one out.")
    if report is not None and (Path(report).suffix.lower() != ".html" or Path(report).is_dir()):
        raise InputError(f"--report {report}: is not an .html file. Give a name that ends so.")
    predictor, run = open_model(model, str(device), space), StoredRun.of(model)
    if data is None or split:
        whole, warnings = load_run_data(run, predictor, data, None, class_level, progress)
        split = split or "test"
        found = Labelled(whole.name, split, getattr(whole, split), whole.skipped, ())
    else:
        levels = [run.settings.get("class_level"), None] if class_level is None else [class_level]
        found = read_labelled(
            data,
            predictor.preprocessing,
            predictor.classes,
            class_levels=list(dict.fromkeys(levels)),
            skip_unknown=skip_unknown,
            progress=progress,
        )
        warnings = _training_data_warnings(run, found)
    figures, missed = score(predictor, found.images, progress)
    result = {
        "format_version": FORMAT_VERSION,
        "model": os.fspath(model),
        "data": found.name,
        "split": found.split,
        **figures,
        "skipped": list(found.skipped),
        "notes": list(found.notes),
        "warnings": warnings,
    }
    if report is not None:
        write_evaluation(Path(report), result, gallery(figures["mistakes"], missed, _PICTURES))
    return result


def score(
    model: Predictor, images: Split, progress: Progress | None = None
) -> tuple[dict[str, Any], Split]:
    """The figures, and the images of the mistakes."""
    tally = Tally(len(model.classes), torch.device("cpu"))

    def counted() -> Iterator[Tensor]:
        done = 0
        for batch, labels in evaluation_batches(images, batch_size(model.preprocessing)):
            logits = model.logits(batch).cpu()
            tally.add(logits, labels)
            done += len(labels)
            if progress:
                progress("Scoring", done, len(images))
            yield logits

    mistakes, missed = find_mistakes(counted(), images, model.classes)
    if math.isnan(accuracy := tally.score().accuracy):
        raise InputError("The model's outputs are not finite on these images. Train it again.")
    return {
        "samples": len(images),
        "accuracy": accuracy,
        "interval": list(interval(len(images) - len(mistakes), len(images))),
        "macro_f1": tally.macro_f1(),
        "classes": list(model.classes),
        "per_class": list(_class_figures(tally, model.classes)),
        "confusion": tally.confusion(),
        "mistakes": mistakes,
    }, missed


def _class_figures(tally: Tally, classes: Sequence[str]) -> Iterator[dict[str, Any]]:
    rows = tally.counts[:, [0, 1, 3]].long().tolist()
    for name, (images, correct, predicted) in zip(classes, rows, strict=True):
        yield {
            "class": name,
            "images": images,
            "correct": correct,
            "predicted": predicted,
            "recall": correct / images if images else None,
            "precision": correct / predicted if predicted else None,
            "f1": 2 * correct / (images + predicted) if images + predicted else None,
        }


def _training_data_warnings(run: StoredRun, found: Labelled) -> list[str]:
    """Data with no test split is scored whole, even if the run trained on it."""
    if found.split != "all":
        return []
    own = run.source("data")
    if own and Path(own).resolve() == Path(found.name).expanduser().resolve():
        return [
            "The model trained on most of these images, so this accuracy is too high. To score "
            "only the run's test images, leave out --data."
        ]
    if len(found.images) == run.data.get("samples"):
        return [
            "These are as many images as the run had. If they are the same ones, this accuracy is "
            "too high. To score only those held out for testing, add --split test."
        ]
    return []
