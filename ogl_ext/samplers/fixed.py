"""The sampler for retraining, and for training in stages."""

import torch

from ogl_ext.samplers.base import Sampler
from ogl_ext.samplers.step import Path, Step
from ogl_ext.spaces import Architecture, Space


class FixedSampler(Sampler):
    """The same architecture every step."""

    def __init__(self, space: Space, device: torch.device, architecture: Architecture) -> None:
        super().__init__(space, device)
        self.architecture = architecture

    def sample(self, step: Step) -> Path:
        return Path(self.architecture)
