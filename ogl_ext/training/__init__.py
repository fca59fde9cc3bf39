"""The one training loop, scoring, and training in several processes."""

from ogl_ext.training.capacity import capacity
from ogl_ext.training.distributed import Group, join_group, resolve_device
from ogl_ext.training.evaluation import Score, Tally, evaluate
from ogl_ext.training.inputs import Feed, Inputs
from ogl_ext.training.loop import DivergedError, Trainer
from ogl_ext.training.recipe import Recipe
from ogl_ext.training.scoring import Scorer
from ogl_ext.training.seeds import derive_seed, seeded, seeded_generator

__all__ = [
    "DivergedError",
    "Feed",
    "Group",
    "Inputs",
    "Recipe",
    "Score",
    "Scorer",
    "Tally",
    "Trainer",
    "capacity",
    "derive_seed",
    "evaluate",
    "join_group",
    "resolve_device",
    "seeded",
    "seeded_generator",
]
