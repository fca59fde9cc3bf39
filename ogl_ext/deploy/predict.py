"""Classes and probabilities for image files, prepared as the training images were."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from ogl_ext.data import read_inputs
from ogl_ext.deploy.model_file import Classifier
from ogl_ext.errors import InputError

_MAX_BATCH, _BATCH_PIXELS = 64, 2**20


class Prediction(NamedTuple):
    file: str
    ranking: list[tuple[str, float]]  # classes and their probabilities, likeliest first


def predict(
    model: Classifier, paths: Sequence[str | Path], top: int = 1
) -> Iterator[Prediction | InputError]:
    """One result per image, in order. An unreadable file gives its error and stops nothing."""
    shape = model.preprocessing
    batch_size = max(1, min(_MAX_BATCH, _BATCH_PIXELS // (shape.height * shape.width)))
    inputs = read_inputs(paths, shape)
    while batch := list(islice(inputs, batch_size)):
        images = [image for _, image in batch if isinstance(image, np.ndarray)]
        rankings = iter(_rank(model, np.stack(images), top) if images else [])
        for file, image in batch:
            yield image if isinstance(image, InputError) else Prediction(file, next(rankings))


@torch.no_grad()
def _rank(model: Classifier, pixels: np.ndarray, top: int) -> list[list[tuple[str, float]]]:
    images = (torch.from_numpy(pixels).to(model.mean.device) / 255).permute(0, 3, 1, 2)
    best = model(images).softmax(dim=1).topk(min(top, len(model.classes)))
    return [
        [(model.classes[label], value) for label, value in zip(labels, values, strict=True)]
        for labels, values in zip(best.indices.tolist(), best.values.tolist(), strict=True)
    ]
