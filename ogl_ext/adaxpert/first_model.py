"""The architecture that `adapt` starts from, in either of its spaces."""

from ogl_ext.engine.setup import Setup
from ogl_ext.spaces import Architecture
from ogl_ext.spaces.mobilenet import SMALLEST
from ogl_ext.spaces.pretrained import PretrainedSpace

# A pretrained model's first slice has at most this share of the whole one's multiply-adds.
FIRST_SHARE = 1 / 4


def modest(setup: Setup) -> Architecture:
    """The default first architecture, whose cost is also the reward's unit.

    The smallest slice of a pretrained model keeps too little of it to be a start.
    """
    if not isinstance(setup.space, PretrainedSpace):
        return SMALLEST
    most, limits = FIRST_SHARE * setup.cost(setup.limits.largest()).madds, setup.limits
    has_limit = limits.share_used(setup.limits.smallest()) > 0
    fitting = [
        each
        for each in setup.space.even_slices()
        if (limits.allows(each) if has_limit else setup.cost(each).madds <= most)
    ]
    return max(fitting, key=lambda each: setup.cost(each).madds, default=setup.limits.smallest())
