"""Under a tight latency limit, a pretrained search takes smaller images."""

from dataclasses import replace
from math import sqrt

from ogl_ext.config.command import Invocation
from ogl_ext.config.presets import TUNING_SIDE
from ogl_ext.config.settings import Settings
from ogl_ext.deploy.latency import latency_ms
from ogl_ext.deploy.latency_estimate import architecture_onnx
from ogl_ext.deploy.runtime import require_packages
from ogl_ext.spaces import Task
from ogl_ext.spaces.pretrained import PREFIX, PretrainedSpace
from ogl_ext.training import Group

# The steps are fine, so that a busy spell during the timing moves the side only a little.
_SIDES = range(64, TUNING_SIDE + 1, 16)
# Of the whole model's latency. A thinner slice loses more than a smaller image does.
_SLICE_SHARE = 0.45
_SECONDS = 2.0
# The data is not read yet, and its classes and bands hardly change the time.
_TYPICAL = Task(10, 3, TUNING_SIDE, TUNING_SIDE)


def with_image_side(invocation: Invocation, group: Group) -> Invocation:
    """For a new run. A size that the user gave, or that an earlier run had, stays."""
    chosen, named = Settings.of(invocation.values()), invocation.inherited | invocation.given
    limit, is_open = chosen.selection.max_latency, named.get("image_size") is None
    if not (limit and is_open and chosen.run.space.startswith(PREFIX)) or chosen.data.resized_crops:
        return invocation
    space = PretrainedSpace(chosen.run.space.removeprefix(PREFIX))
    share = limit / group.from_leader(lambda: _whole_ms(space))
    ideal = TUNING_SIDE * sqrt(share / _SLICE_SHARE)
    side = min(_SIDES, key=lambda each: abs(each - ideal))
    return replace(invocation, given=invocation.given | {"image_size": side})


def _whole_ms(space: PretrainedSpace) -> float:
    require_packages("--max-latency")
    whole = space.even_slices()[-1]
    return latency_ms(architecture_onnx(space, whole, _TYPICAL, space.network_size), _SECONDS)
