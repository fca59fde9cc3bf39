"""How long and how hard a network trains."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Recipe:
    """The schedule and regularisation of one call to the loop."""

    steps: int
    steps_per_epoch: int
    lr: float
    min_lr: float = 0.0
    warmup: float = 0.0  # the share of the steps in which the rate rises linearly
    epoch_decay: float | None = None  # a factor per epoch, in place of the cosine
    grad_clip: float = 5.0  # 0 for none
    label_smoothing: float = 0.0
    drop_path: float = 0.0  # the rate rises linearly to this
    auxiliary: float = 0.0  # the weight of the auxiliary head's loss
    bf16: bool = False

    @property
    def epochs(self) -> int:
        return math.ceil(self.steps / self.steps_per_epoch)

    def rate(self, step: int) -> float:
        """The learning rate of the step with this index."""
        rising = int(self.warmup * self.steps)
        if step < rising:
            return self.lr * (step + 1) / (rising + 1)
        if self.epoch_decay is not None:
            return self.lr * self.epoch_decay ** (step // self.steps_per_epoch)
        floor = min(self.min_lr, self.lr)
        angle = math.pi * (step - rising) / (self.steps - rising)
        return floor + (self.lr - floor) * (1 + math.cos(angle)) / 2
