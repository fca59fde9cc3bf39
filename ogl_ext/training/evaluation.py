"""Accuracy and loss of a network on held-out images."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ogl_ext.samplers import Batch
from ogl_ext.training.distributed import Group

MAX_CONFUSION_CLASSES = 100


class Score(NamedTuple):
    """Accuracy, as a fraction, and mean cross-entropy. Non-finite logits make both NaN."""

    accuracy: float
    loss: float


class Tally:
    """Counts predictions on the device, so that they are read once."""

    def __init__(self, classes: int, device: torch.device) -> None:
        self._columns = torch.arange(classes * (classes <= MAX_CONFUSION_CLASSES), device=device)
        # Per class: images, correct ones, summed loss, times predicted, and its confusion row.
        self.counts = torch.zeros(classes, 4 + len(self._columns), device=device).double()

    def add(self, logits: Tensor, labels: Tensor) -> None:
        losses = functional.cross_entropy(logits.double(), labels, reduction="none")
        predicted = logits.argmax(1)
        correct = predicted == labels
        ones = torch.ones_like(losses)
        self.counts[:, :3].index_add_(0, labels, torch.stack([ones, correct, losses], dim=1))
        self.counts[:, 3].index_add_(0, predicted, ones)
        self.counts[:, 4:].index_add_(0, labels, (predicted[:, None] == self._columns).double())

    def score(self) -> Score:
        images, correct, loss = self.counts[:, :3].sum(0).tolist()
        if not math.isfinite(loss):
            return Score(math.nan, math.nan)
        return Score(correct / images, loss / images)

    def macro_f1(self) -> float:
        """The mean F1 of the classes that were present or predicted."""
        images, correct, _, predicted = self.counts[:, :4].T
        return float((2 * correct / (images + predicted)).nanmean())

    def per_class(self) -> list[dict[str, int]]:
        rows = self.counts[:, :2].long().tolist()
        return [{"images": images, "correct": correct} for images, correct in rows]

    def confusion(self) -> list[list[int]] | None:
        """Counts by true class (row) and prediction; None when there are too many classes."""
        return self.counts[:, 4:].long().tolist() if len(self._columns) else None


@torch.no_grad()
def evaluate(
    model: nn.Module,
    batches: Iterable[Batch],
    classes: int,
    group: Group = Group(),  # noqa: B008 (immutable)
) -> Tally:
    """Run a stand-alone network in eval mode. Each process passes its own share of the batches."""
    tally = Tally(classes, next(model.parameters()).device)
    training = model.training
    model.eval()
    for images, labels in batches:
        tally.add(model(images), labels)
    model.train(training)
    group.sum_(tally.counts)
    return tally
