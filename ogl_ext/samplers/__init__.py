"""Samplers choose the architecture that each step trains."""

from ogl_ext.samplers.base import Sampler
from ogl_ext.samplers.fixed import FixedSampler
from ogl_ext.samplers.gdas import GdasSampler
from ogl_ext.samplers.step import Batch, Path, Step
from ogl_ext.samplers.tournament import TournamentSampler
from ogl_ext.samplers.uniform import RandomSampler
from ogl_ext.samplers.within_limits import WithinLimitsSampler

# The values of `--sampler`.
SAMPLERS: dict[str, type[Sampler]] = {
    "random": RandomSampler,
    "tournament": TournamentSampler,
    "gdas": GdasSampler,
    "within-limits": WithinLimitsSampler,
}

__all__ = ["SAMPLERS", "Batch", "FixedSampler", "Path", "RandomSampler", "Sampler", "Step"]
