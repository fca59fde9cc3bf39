"""What the training loop and selection ask of a sampler."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ogl_ext.samplers.step import Path, Step
from ogl_ext.spaces import Architecture, Limits, Size, Space, Task


class Sampler(ABC):
    """Chooses the architecture that each step trains.

    A subclass's keyword-only arguments, which need defaults, are its `--sampler-options`.
    """

    def __init__(self, space: Space, device: torch.device) -> None:
        self.space = space
        self.device = device

    def fit(self, task: Task, size: Size) -> None:  # noqa: B027
        """Before the first step: the task and the size of the supernet that will be trained."""

    def aim(self, ladder: Sequence[Limits]) -> None:  # noqa: B027
        """Before the first step: the search's limits, and then those of any smaller models."""

    @abstractmethod
    def sample(self, step: Step) -> Path:
        """The path whose weights this step trains. Draw from `step.generator` only."""

    def after_update(self, step: Step) -> None:  # noqa: B027
        """Learn once the weights have moved. Gradients left on the weights are discarded."""

    def candidates(
        self, count: int, limits: Limits, generator: torch.Generator
    ) -> list[Architecture]:
        """Up to `count` architectures within the limits, for selection to score."""
        return limits.sample(count, generator)

    def favourite(self) -> Architecture | None:
        """The architecture that the sampler has learnt to prefer, if it learns."""
        return None

    def metrics(self) -> dict[str, float | Tensor]:
        """Values for the log. They are asked for only at logged steps."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain Python values."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Continue from `state_dict`, whose tensors arrive on the CPU."""
