"""The images that a model gets wrong, the most confident first."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ogl_ext.data import Data, Split
from ogl_ext.deploy.predictor import batch_size
from ogl_ext.report.mistakes import FILE, gallery
from ogl_ext.runs import write_json
from ogl_ext.training import Inputs

_STORED = 24


def find_mistakes(
    logits: Iterable[Tensor], images: Split, classes: Sequence[str]
) -> tuple[list[dict[str, Any]], Split]:
    """Each mistake, and the images of those. `logits` come in batches, in the images' order."""
    # In float32, all confident answers would be 1, and have no order.
    best = [batch.cpu().double().softmax(1).max(1) for batch in logits]
    confidence, predicted = (torch.cat(column) for column in zip(*best, strict=True))
    order = confidence.argsort(descending=True, stable=True)
    wrong = order[(predicted != images.labels)[order]]
    missed = images.subset(wrong)
    columns = (missed.positions, missed.labels, predicted[wrong], confidence[wrong])
    return [
        {
            "file": images.pool.name(position),
            "class": classes[label],
            "predicted": classes[answer],
            "confidence": round(value, 6),
        }
        for position, label, answer, value in zip(*(c.tolist() for c in columns), strict=True)
    ], missed


@torch.no_grad()
def save_mistakes(run: Path, network: nn.Module, data: Data, inputs: Inputs) -> None:
    """Store what the report shows of the test images, so that it needs no data to be written."""
    training = network.training
    network.eval()
    batches = inputs.evaluation(data.test, batch_size(data.preprocessing), slice(None))
    found = find_mistakes((network(images) for images, _ in batches), data.test, data.classes)
    network.train(training)
    write_json(run / FILE, gallery(*found, _STORED))
