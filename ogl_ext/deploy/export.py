"""A trained model as one ONNX file, checked against torch before it is written."""

import contextlib
import copy
import io
import json
import logging
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ogl_ext.deploy.model_file import Classifier, load_model
from ogl_ext.deploy.runtime import open_session, require_packages
from ogl_ext.errors import InputError
from ogl_ext.layers import set_backend
from ogl_ext.runs import write_bytes
from ogl_ext.runs.files import FORMAT_VERSION

OPSET = 18
INPUT, OUTPUT = "images", "logits"
CHECKED_BATCHES = (1, 7)
_TOLERANCE = 1e-4


def export_onnx(
    run: str | os.PathLike[str], path: str | os.PathLike[str], *, space: str | None = None
) -> float:
    """Write the model of `run` to `path`, and return the largest difference from torch's logits."""
    content, difference = checked_onnx(model_to_export(run, path, space))
    write_bytes(Path(path), content)
    return difference


def model_to_export(
    run: str | os.PathLike[str], path: str | os.PathLike[str], space: str | None
) -> Classifier:
    """The model of `run`, unless its export to `path` is sure to fail."""
    if os.path.isdir(path) or (os.path.exists(path) and Path(path).suffix.lower() != ".onnx"):  # noqa: PTH110, PTH112
        raise InputError(f"--onnx {path}: exists, and is not an .onnx file. Give another name.")
    model = load_model(run, space=space, backend="torch")
    require_packages("--onnx")
    return model


def checked_onnx(model: Classifier) -> tuple[bytes, float]:
    """The file's content, and the largest difference from torch's logits."""
    content = _convert(model)
    return content, _largest_difference(model, content)


def _images(model: Classifier, count: int) -> torch.Tensor:
    """Noise with the training images' mean and deviation."""
    shape = model.preprocessing
    generator = torch.Generator().manual_seed(count)
    noise = torch.randn(count, shape.channels, shape.height, shape.width, generator=generator)
    return (model.mean + noise * model.std).clamp(0, 1)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """The exporter and the quantiser report on internals that a user can do nothing about."""
    before, silent = logging.root.manager.disable, logging.NullHandler()
    logging.root.addHandler(silent)  # or else `logging.warning` would add one that prints
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)
        logging.root.removeHandler(silent)


def onnx_bytes(
    module: nn.Module, shape: Sequence[int], metadata: Mapping[str, Any] | None = None
) -> bytes:
    """Any module of one input as ONNX, in eval mode. `shape` is one image's, as in (3, 32, 32).

    The batch size is free. `module` may be on any device, and is left as it is.
    """
    require_packages("Converting a network to ONNX")
    module = copy.deepcopy(module).to("cpu").eval()
    set_backend(module, "torch")
    try:
        with quietly():
            program = torch.onnx.export(
                module,
                (torch.zeros(2, *shape),),
                input_names=[INPUT],
                output_names=[OUTPUT],
                dynamic_shapes=({0: torch.export.Dim("batch")},),
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0][:300]
        raise InputError(
            f"Torch cannot export this network to ONNX ({cause}). In a space of your own, avoid "
            "operations that ONNX lacks and branches that depend on the input."
        ) from error
    assert program is not None
    proto = program.model_proto
    # The exporter notes its stack traces, and so this machine's paths, on every node.
    for node in proto.graph.node:
        del node.metadata_props[:]
    for key, value in (metadata or {}).items():
        proto.metadata_props.add(key=key, value=json.dumps(value))
    return proto.SerializeToString()


def _convert(model: Classifier) -> bytes:
    shape = model.preprocessing
    metadata = {
        "format_version": FORMAT_VERSION,
        "classes": model.classes,
        "preprocessing": shape.to_json(),
    }
    return onnx_bytes(model, (shape.channels, shape.height, shape.width), metadata)


@torch.no_grad()
def _largest_difference(model: Classifier, content: bytes) -> float:
    session = open_session(content, torch.get_num_threads())
    batches = [_images(model, count) for count in CHECKED_BATCHES]
    expected = torch.cat([model(images) for images in batches])
    outputs = [session.run([OUTPUT], {INPUT: images.numpy()})[0] for images in batches]
    difference = (torch.cat([torch.from_numpy(logits) for logits in outputs]) - expected).abs()
    # Past 10, the tolerance grows with the logits, as float32's rounding does.
    allowed = _TOLERANCE * max(1.0, float(expected.abs().max()) / 10)
    if not bool((difference <= allowed).all()):
        raise InputError(
            f"--onnx: the exported model's logits differ from torch's by {difference.max():.2g}, "
            "so nothing was written. Check that the network is deterministic in eval mode, and "
            "that onnx, onnxscript and onnxruntime are up to date."
        )
    return float(difference.max())
