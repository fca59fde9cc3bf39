"""RandomNAS's sampler."""

from ogl_ext.samplers.base import Sampler
from ogl_ext.samplers.step import Path, Step


class RandomSampler(Sampler):
    """A new, uniformly drawn architecture every step."""

    def sample(self, step: Step) -> Path:
        return Path(self.space.sample(step.generator))
