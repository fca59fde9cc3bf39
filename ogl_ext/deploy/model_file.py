"""`model.safetensors`: architecture, weights, normalisation and class names in one file."""

import os
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ogl_ext.data import Data, Preprocessing
from ogl_ext.errors import InputError
from ogl_ext.layers import set_backend
from ogl_ext.runs import load_tensors, save_tensors
from ogl_ext.spaces import Network, Size, Space, Task, get_space
from ogl_ext.spaces.table import is_built_in
from ogl_ext.training import seeded

MODEL_FILE = "model.safetensors"
_KIND = "model"


class Classifier(nn.Module):
    """A trained network behind its normalisation: float N×C×H×W in [0, 1] to logits."""

    mean: Tensor
    std: Tensor

    def __init__(
        self, network: Network, classes: tuple[str, ...], preprocessing: Preprocessing
    ) -> None:
        super().__init__()
        self.network = network
        self.classes = classes
        self.preprocessing = preprocessing
        self.register_buffer("mean", torch.zeros(preprocessing.channels, 1, 1))
        self.register_buffer("std", torch.ones(preprocessing.channels, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        if not isinstance(images, torch.fx.Proxy):  # which has no shape to check
            self._check(images)
        return self.network((images - self.mean) / self.std)

    def _check(self, images: Tensor) -> None:
        channels = self.preprocessing.channels
        if images.dim() != 4 or images.shape[1] != channels or not images.is_floating_point():
            raise ValueError(
                f"The model takes floats in [0, 1] of shape N×{channels}×H×W, "
                f"not {images.dtype} of shape {tuple(images.shape)}."
            )


def save_model(
    path: Path, network: Network, space: Space, space_name: str, size: Size, data: Data
) -> None:
    """Write a stand-alone network, less its auxiliary head. `space_name` is as in `--space`."""
    tensors = {
        f"network.{name}": tensor
        for name, tensor in network.state_dict().items()
        if not name.startswith("auxiliary.")
    }
    tensors["mean"], tensors["std"] = torch.tensor([data.mean, data.std])[..., None, None]
    metadata = {
        "space": space_name,
        "architecture": space.to_json(network.architecture),
        "size": asdict(size),
        "classes": list(data.classes),
        "preprocessing": data.preprocessing.to_json(),
    }
    save_tensors(path, tensors, _KIND, metadata)


def load_model(
    path: str | os.PathLike[str],
    device: torch.device | str = "cpu",
    *,
    space: str | None = None,
    backend: str = "auto",
) -> Classifier:
    """The model in a run folder or a model file, in eval mode. `classes` names its logits.

    A model from your own space needs `space="module:factory"`: a file never causes an import.
    """
    path = Path(path)
    if path.is_dir():
        if not any(
            (path / name).exists() for name in (MODEL_FILE, "checkpoints", "architecture.json")
        ):
            raise InputError(
                f"{path} has no {MODEL_FILE}. Give a run of `ogl search` or `ogl retrain`."
            )
        if not (path / MODEL_FILE).exists():
            raise InputError(
                f"{path} has no {MODEL_FILE}. Finish the run with --resume or, after --no-retrain, "
                f"train its architecture with `ogl retrain {path}`."
            )
        path /= MODEL_FILE
    tensors, metadata = load_tensors(path, _KIND)
    if space is None and not is_built_in(metadata.get("space")):
        raise InputError(
            f"{path} is from the space {metadata.get('space')!r}, and a file alone never causes "
            "an import. If you trust that code, name it with --space (in Python, space=...)."
        )
    try:
        model = _build(get_space(space or metadata["space"]), metadata)
        model.load_state_dict(tensors)
    except (KeyError, TypeError, RuntimeError) as error:
        raise InputError(
            f"{path}: the weights do not fit the network ({' '.join(str(error).split())[:200]}). "
            "Use the space that the model was trained in, unchanged."
        ) from error
    set_backend(model, backend)
    return model.to(device).eval()


def _build(space: Space, metadata: Mapping[str, Any]) -> Classifier:
    classes = tuple(metadata["classes"])
    shape = Preprocessing.from_json(metadata["preprocessing"])
    task = Task(len(classes), shape.channels, shape.height, shape.width)
    architecture = space.from_json(metadata["architecture"])
    # Loading leaves the caller's random state alone.
    with seeded(0):
        network = space.network(architecture, task, Size(**metadata["size"]))
    return Classifier(network, classes, shape)
