"""How much work the quick presets plan, on a CPU and on a GPU. docs/presets.md has this table."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from ogl_ext.data import Data
from ogl_ext.spaces import Task

LEAST_STEPS = 200
# A batch grows beyond a CPU's only as far as these allow: small data keeps its number of updates,
# and large images fit a small GPU.
_LEAST_STEPS_AN_EPOCH, _MOST_BATCH_PIXELS = 32, 2**22


class Length(NamedTuple):
    """A training ends at the first of these."""

    epochs: int
    steps: float = math.inf
    madds: float = math.inf  # of all its forward passes


class Scoring(NamedTuple):
    candidates: int
    screen_images: int
    final_images: int


@dataclass(frozen=True)
class Effort:
    # A search from scratch. Warping keeps photos fresh for longer, so they gain from more epochs.
    largest_batch: int
    supernet: Length
    retraining: Length
    photo_retraining: Length
    scoring: Scoring
    # With --pretrained.
    largest_tuning_batch: int
    pretrained_supernet: Length
    tuning: Length
    pretrained_scoring: Scoring
    # `adapt`.
    adapt_supernet: Length
    adapt_retraining: Length
    adapt_scoring: Scoring
    most_images: float = math.inf  # that any one training sees

    def images_seen(self, length: Length, images: int, batch_size: int, madds: float = 1) -> float:
        """By a training on `images`, at `madds` for each."""
        ends = length.epochs * images, length.steps * batch_size, length.madds / max(madds, 1)
        return max(min(*ends, self.most_images), LEAST_STEPS * batch_size)

    def steps(self, length: Length, images: int, batch_size: int) -> int:
        return int(self.images_seen(length, images, batch_size)) // batch_size


CPU = Effort(
    largest_batch=64,
    supernet=Length(epochs=30, steps=3000, madds=1e12),
    retraining=Length(epochs=40, madds=3.5e12),
    photo_retraining=Length(epochs=120, madds=3.2e12),
    scoring=Scoring(candidates=300, screen_images=768, final_images=2500),
    largest_tuning_batch=32,
    pretrained_supernet=Length(epochs=12, steps=1500),
    tuning=Length(epochs=40, steps=4000),
    pretrained_scoring=Scoring(candidates=120, screen_images=512, final_images=2500),
    adapt_supernet=Length(epochs=15, steps=300),
    adapt_retraining=Length(epochs=30, steps=1200),
    adapt_scoring=Scoring(candidates=240, screen_images=128, final_images=2000),
)
# A step is taken to last 2 to 6 ms at any of these batch sizes, so the steps set the time.
GPU = Effort(
    largest_batch=256,
    supernet=Length(epochs=60, steps=5000, madds=40e12),
    retraining=Length(epochs=120, steps=20_000, madds=150e12),
    photo_retraining=Length(epochs=300, steps=20_000, madds=150e12),
    scoring=Scoring(candidates=500, screen_images=2048, final_images=10_000),
    largest_tuning_batch=128,
    pretrained_supernet=Length(epochs=30, steps=4000),
    tuning=Length(epochs=60, steps=12_000),
    pretrained_scoring=Scoring(candidates=300, screen_images=1024, final_images=10_000),
    adapt_supernet=Length(epochs=40, steps=2000),
    adapt_retraining=Length(epochs=80, steps=8000),
    adapt_scoring=Scoring(candidates=480, screen_images=512, final_images=10_000),
)
# Streamed images are decoded on the CPU each time that they are used, which then sets the pace.
STREAMING_GPU = replace(GPU, most_images=300_000)
EFFORTS = CPU, GPU, STREAMING_GPU


def effort_on(device: torch.device, data: Data) -> Effort:
    if device.type != "cuda":
        return CPU
    return STREAMING_GPU if data.train.pool.streamed else GPU


def grown_batch(least: int, largest: int, task: Task, images: int) -> int:
    """`least`, doubled as often as the data allows."""
    most = min(images // _LEAST_STEPS_AN_EPOCH, _MOST_BATCH_PIXELS // (task.height * task.width))
    while 2 * least <= min(most, largest):
        least *= 2
    return least
