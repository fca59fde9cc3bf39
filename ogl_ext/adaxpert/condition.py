"""The adaptation condition: how the current model fares on its own data and on the grown data."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Self, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ogl_ext.adaxpert.distances import DISTANCES, Gaussian
from ogl_ext.data import Split
from ogl_ext.deploy.model_file import Classifier
from ogl_ext.engine.run import Result
from ogl_ext.engine.setup import Setup
from ogl_ext.phases.result import conditions
from ogl_ext.runs import load_tensors, save_tensors
from ogl_ext.spaces.mobilenet_network import MobileNetwork
from ogl_ext.training import Tally

_FILE, _KIND = "survey.safetensors", "survey"
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


class Survey(NamedTuple):
    """A model on the training and validation images. It is kept, so old images need not be."""

    accuracy: float
    features: Gaussian
    fingerprint: str

    @classmethod
    def take(cls, setup: Setup, model: Classifier, most_images: int) -> Self:
        """Images of classes that the model lacks count as errors."""
        images, hits = sample(setup.data.train + setup.data.valid, most_images), []

        def counted() -> Iterator[Tensor]:
            for features, correct in observe(setup, model, images):
                hits.append(int(correct.sum()))
                yield features

        gaussian = Gaussian.fit(counted())
        return cls(sum(hits) / len(images), gaussian, setup.data.fingerprint)

    @classmethod
    def load(cls, folder: Path) -> Self:
        tensors, metadata = load_tensors(folder / _FILE, _KIND)
        return cls(metadata["accuracy"], Gaussian(**tensors), metadata["fingerprint"])

    def save(self, folder: Path) -> None:
        metadata = {"accuracy": self.accuracy, "fingerprint": self.fingerprint}
        save_tensors(folder / _FILE, self.features._asdict(), _KIND, metadata)


class Change(NamedTuple):
    """From the data that a model was built from to the setup's data."""

    accuracy_before: float
    accuracy_now: float
    distances: dict[str, float]

    @property
    def accuracy_drop(self) -> float:
        """The paper's Equation 4."""
        return self.accuracy_before - self.accuracy_now


def measure_change(setup: Setup, model: Classifier, before: Survey, most_images: int) -> Change:
    if before.fingerprint == setup.data.fingerprint:
        return Change(before.accuracy, before.accuracy, dict.fromkeys(DISTANCES, 0.0))
    now = Survey.take(setup, model, most_images)
    distances = {name: rule(before.features, now.features) for name, rule in DISTANCES.items()}
    return Change(before.accuracy, now.accuracy, distances)


@torch.no_grad()
def retested(setup: Setup, model: Classifier) -> Result:
    """The model's figures on today's test images. Classes that it lacks are errors."""
    test, known, classes = setup.data.test, len(model.classes), len(setup.data.classes)
    tally, batch_size = Tally(classes, setup.device), setup.settings.supernet.batch_size
    for images, labels in setup.inputs.evaluation(test, batch_size, slice(None)):
        logits = functional.pad(model.network(images), (0, classes - known), value=-torch.inf)
        tally.add(logits, labels)
    confusion = tally.confusion()
    return conditions(setup) | {
        "test_accuracy": sum(row["correct"] for row in tally.per_class()) / len(test),
        "macro_f1": tally.macro_f1(),
        "per_class": tally.per_class()[:known],
        "confusion": confusion and [row[:known] for row in confusion[:known]],
    }


def sample(split: Split, most: int) -> Split:
    """A sample by content, so that those of old and grown data share all the images they can."""
    # Hold-outs are the images with the least keys, so the keys are scrambled first.
    return split.subset(np.argsort(split.keys * _GOLDEN, kind="stable")[:most])


@torch.no_grad()
def observe(setup: Setup, model: Classifier, split: Split) -> Iterator[tuple[Tensor, Tensor]]:
    """For each batch: what the classifier layer reads, and which images it gets right."""
    network, features = cast(MobileNetwork, model.network), []
    with network.classifier.register_forward_pre_hook(lambda _, read: features.append(read[0])):
        for images, labels in setup.inputs.evaluation(
            split, setup.settings.supernet.batch_size, slice(None)
        ):
            correct = network(images).argmax(1) == labels
            yield features.pop(), correct
