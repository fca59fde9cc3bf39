"""A sampler that trains large architectures more often than small ones."""

import torch

from ogl_ext.errors import InputError
from ogl_ext.samplers.base import Sampler
from ogl_ext.samplers.step import Path, Step
from ogl_ext.spaces import Architecture, Size, Space, Task


class TournamentSampler(Sampler):
    """Each step trains the largest of a few uniform draws, by live multiply-adds.

    Large paths need more steps than small ones. Given equal shares, they stay behind in the
    supernet, which then ranks by speed of learning.
    """

    def __init__(self, space: Space, device: torch.device, *, draws: int = 4) -> None:
        super().__init__(space, device)
        if not 1 <= draws <= 1000:
            raise InputError(f"--sampler-options: tournament needs 1 to 1000 draws, not {draws}.")
        # With few decisions, more draws would leave the small options almost untrained.
        self._draws = min(draws, sum(len(options) > 1 for _, options in space.decisions))
        self.fit(Task(10, 3, 32, 32), space.search_size)

    def fit(self, task: Task, size: Size) -> None:
        self._task, self._size = task, size

    def sample(self, step: Step) -> Path:
        drawn = [self.space.sample(step.generator) for _ in range(self._draws)]
        return Path(max(drawn, key=self._madds))

    def _madds(self, architecture: Architecture) -> int:
        return self.space.cost(self.space.live(architecture), self._task, self._size).madds
