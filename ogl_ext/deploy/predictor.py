"""Any trained model of ours, in torch or as an ONNX file, behind one call."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ogl_ext.data import Preprocessing
from ogl_ext.deploy.model_file import Classifier, load_model
from ogl_ext.deploy.runtime import open_session, require_packages
from ogl_ext.errors import InputError
from ogl_ext.runs.files import check_version
from ogl_ext.training import resolve_device

_MAX_BATCH, _BATCH_PIXELS = 64, 2**20


class Predictor(NamedTuple):
    classes: tuple[str, ...]
    preprocessing: Preprocessing
    logits: Callable[[Tensor], Tensor]  # of N×C×H×W floats in [0, 1] on the CPU


def batch_size(shape: Preprocessing) -> int:
    return max(1, min(_MAX_BATCH, _BATCH_PIXELS // (shape.height * shape.width)))


def is_onnx(path: str | os.PathLike[str]) -> bool:
    return Path(path).suffix.lower() == ".onnx" and not os.path.isdir(path)  # noqa: PTH112


def open_model(
    path: str | os.PathLike[str], device: str = "auto", space: str | None = None
) -> Predictor:
    """From a run folder, a model file or an `.onnx` file."""
    if not is_onnx(path):
        return torch_predictor(load_model(path, resolve_device(device), space=space))
    if device not in ("auto", "cpu"):
        raise InputError(f"--device {device}: an .onnx file is run on the CPU. Leave it out.")
    if not Path(path).is_file():
        raise InputError(f"{path}: no such file. Check the path.")
    return onnx_predictor(Path(path).read_bytes(), os.fspath(path))


def torch_predictor(model: Classifier) -> Predictor:
    @torch.no_grad()
    def logits(images: Tensor) -> Tensor:
        return model(images.to(model.mean.device))

    return Predictor(model.classes, model.preprocessing, logits)


def onnx_predictor(content: bytes, origin: str) -> Predictor:
    require_packages("An .onnx file", "onnxruntime")
    try:
        session = open_session(content, torch.get_num_threads())
    except Exception as error:  # ONNX Runtime's errors have no common base
        raise InputError(
            f"{origin}: ONNX Runtime cannot load it ({' '.join(str(error).split())[:200]}). "
            "Export the model again."
        ) from error
    metadata = session.get_modelmeta().custom_metadata_map
    try:
        check_version(origin, json.loads(metadata["format_version"]))
        classes = tuple(map(str, json.loads(metadata["classes"])))
        shape = Preprocessing.from_json(json.loads(metadata["preprocessing"]))
    except InputError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{origin}: does not name its classes and preprocessing. Give a file that "
            "`ogl export` wrote."
        ) from error
    sizes = [one.shape[1:] for one in (*session.get_inputs(), *session.get_outputs())]
    if sizes != [[shape.channels, shape.height, shape.width], [len(classes)]]:
        raise InputError(
            f"{origin}: its input and output do not fit its classes and preprocessing. Export the "
            "model again."
        )
    name = session.get_inputs()[0].name

    def logits(images: Tensor) -> Tensor:
        return torch.from_numpy(session.run(None, {name: images.contiguous().numpy()})[0])

    return Predictor(classes, shape, logits)
