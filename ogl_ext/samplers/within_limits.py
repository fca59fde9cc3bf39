"""A sampler that trains only what the search could choose."""

from collections.abc import Sequence

from ogl_ext.samplers.base import Sampler
from ogl_ext.samplers.step import Path, Step
from ogl_ext.spaces import Limits
from ogl_ext.spaces.base import pick


class WithinLimitsSampler(Sampler):
    """Each step trains an architecture that meets the limits, if a few draws find one.

    With `--frontier`, the limits of the largest model get every other step or more.
    """

    _ladder: Sequence[Limits] = ()

    def aim(self, ladder: Sequence[Limits]) -> None:
        self._ladder = ladder

    def sample(self, step: Step) -> Path:
        drawn = None
        if self._ladder:
            rung = pick(len(self._ladder), step.generator) * (step.index % 2)
            drawn = self._ladder[rung].draw(step.generator)
        return Path(self.space.sample(step.generator) if drawn is None else drawn)
