"""Classes and probabilities for image files, prepared as the training images were."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from ogl_ext.data import read_inputs
from ogl_ext.data.augmentation import as_floats
from ogl_ext.deploy.model_file import Classifier
from ogl_ext.deploy.predictor import Predictor, batch_size, torch_predictor
from ogl_ext.errors import InputError


class Prediction(NamedTuple):
    file: str
    ranking: list[tuple[str, float]]  # classes and their probabilities, likeliest first


def predict(
    model: Classifier | Predictor, paths: Sequence[str | Path], top: int = 1
) -> Iterator[Prediction | InputError]:
    """One result per image, in order. An unreadable file gives its error and stops nothing."""
    model = model if isinstance(model, Predictor) else torch_predictor(model)
    shape = model.preprocessing
    inputs = read_inputs(paths, shape)
    while batch := list(islice(inputs, batch_size(shape))):
        images = [image for _, image in batch if isinstance(image, np.ndarray)]
        rankings = iter(_rank(model, np.stack(images), top) if images else [])
        for file, image in batch:
            yield image if isinstance(image, InputError) else Prediction(file, next(rankings))


def _rank(model: Predictor, pixels: np.ndarray, top: int) -> list[list[tuple[str, float]]]:
    images = as_floats(torch.from_numpy(pixels)).permute(0, 3, 1, 2)
    best = model.logits(images).softmax(dim=1).topk(min(top, len(model.classes)))
    return [
        [(model.classes[label], value) for label, value in zip(labels, values, strict=True)]
        for labels, values in zip(best.indices.tolist(), best.values.tolist(), strict=True)
    ]
