"""Choosing an architecture with a trained supernet: candidates, their scores, and trials."""

from ogl_ext.config.plugins import configured
from ogl_ext.engine.setup import Setup
from ogl_ext.selection.base import Selector
from ogl_ext.selection.by_capacity import ByCapacity
from ogl_ext.selection.by_inherited_loss import ByInheritedLoss
from ogl_ext.selection.by_loss import ByLoss

# The values of `--selection`.
SELECTORS: dict[str, type[Selector]] = {
    "loss": ByLoss,
    "combined": ByCapacity,
    "supernet": Selector,
    "inherited": ByInheritedLoss,
}


def selector_of(setup: Setup) -> Selector:
    return configured("selection", SELECTORS, setup.settings.selection.selector)()
