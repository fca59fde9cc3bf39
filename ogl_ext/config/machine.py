"""A run's settings on a machine other than the one that it began on."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch

from ogl_ext.config.flags import Values, dashed

CUDA_ONLY = ("bf16", "channels_last")


def for_this_machine(stored: Values, given: Mapping[str, Any]) -> Values:
    """`stored`, less what only a GPU can do if none will be used. What is `given` is not judged."""
    if torch.cuda.is_available() and given.get("device", stored["device"]) != "cpu":
        return stored
    changes: Values = {name: False for name in CUDA_ONLY if stored[name]}
    if stored["device"].startswith("cuda"):
        changes["device"] = "auto"
    if lost := [name for name in changes if name not in given]:
        flags = " and ".join(map(dashed, lost))
        warnings.warn(
            f"The run used a GPU. This one uses the CPU, without its {flags}.", stacklevel=1
        )
    return stored | changes
