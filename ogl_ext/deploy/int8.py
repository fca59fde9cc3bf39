"""A trained model as an int8 ONNX file, measured beside the float one."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ogl_ext.data import Split, evaluation_batches
from ogl_ext.data.readers import DataSource
from ogl_ext.data.workers import Progress
from ogl_ext.deploy.evaluation import score
from ogl_ext.deploy.export import checked_onnx, model_to_export
from ogl_ext.deploy.latency import latencies_ms
from ogl_ext.deploy.predictor import onnx_predictor, torch_predictor
from ogl_ext.deploy.run_data import StoredRun, load_run_data
from ogl_ext.runs import write_bytes

_CALIBRATION_IMAGES, _VALIDATION_IMAGES = 128, 512
_MOST_PIXELS = 2**25  # very large images are fewer, since they are held as floats
_MOST_LOST = 0.01
_TIMING_SECONDS, _TIMING_NOISE = 0.5, 0.05


def export_int8(
    run: str | os.PathLike[str],
    path: str | os.PathLike[str],
    data: DataSource | None = None,
    test_data: DataSource | None = None,
    *,
    class_level: int | None = None,
    space: str | None = None,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Do what `ogl export --int8` does, and return the figures that it prints.

    `data` and `test_data` replace the run's, if those have moved or were Python objects.
    """
    model, stored = model_to_export(run, path, space), StoredRun.of(run)
    from ogl_ext.deploy.quantisation import quantise  # needs the packages just checked for

    test_data = stored.source("test_data") if test_data is None else test_data
    splits, warnings = load_run_data(
        stored, torch_predictor(model), data, test_data, class_level, progress
    )
    calibration = _first(splits.train, _CALIBRATION_IMAGES)
    plain, _ = checked_onnx(model)
    chosen = quantise(plain, calibration, _first(splits.valid, _VALIDATION_IMAGES), progress)

    files = {"float": plain, "int8": chosen.content}
    times = latencies_ms(list(files.values()), _TIMING_SECONDS)
    result: dict[str, Any] = {}
    for (name, content), milliseconds in zip(files.items(), times, strict=True):
        figures, _ = score(onnx_predictor(content, os.fspath(path)), splits.test)
        result[name] = {key: figures[key] for key in ("accuracy", "interval", "macro_f1")}
        result[name] |= {"bytes": len(content), "latency_ms": milliseconds}
    write_bytes(Path(path), chosen.content)
    return result | {
        "samples": len(splits.test),
        "calibration_images": len(calibration),
        "layers": chosen.layers,
        "float_layers": chosen.float_layers,
        "warnings": [*warnings, *drawbacks(result["float"], result["int8"], len(splits.test))],
    }


def _first(split: Split, count: int) -> Tensor:
    """Any prefix of a split has the classes in proportion."""
    shape = split.pool.preprocessing
    count = min(count, _MOST_PIXELS // (shape.height * shape.width))
    return torch.cat([images for images, _ in evaluation_batches(split.subset(slice(count)), 32)])


def drawbacks(plain: dict[str, Any], int8: dict[str, Any], samples: int) -> list[str]:
    found = []
    if (lost := plain["accuracy"] - int8["accuracy"]) > _MOST_LOST + 1e-9:
        found.append(
            f"The int8 model is less accurate than the float one, by {100 * lost:.1f} points "
            f"({round(lost * samples):,} of {samples:,} test images). If that matters, export "
            "without --int8."
        )
    if (ratio := int8["latency_ms"] / plain["latency_ms"]) > 1 + _TIMING_NOISE:
        found.append(
            f"The int8 model is slower than the float one on this machine: it takes {ratio:.1f} "
            "times as long. Time both where they will run, or export without --int8."
        )
    elif ratio > 1 - _TIMING_NOISE:
        found.append("The int8 model is no faster than the float one on this machine.")
    if int8["bytes"] >= plain["bytes"]:
        found.append("The int8 file is no smaller, since this model has so few weights.")
    return found
