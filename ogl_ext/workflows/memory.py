"""Running out of memory is reported with the flags to lower."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ogl_ext.errors import InputError

_REMEDY = (
    "Start a new run with a lower --batch-size or --image-size, or with fewer --channels or "
    "--cells (for the retrained network: --retrain-channels, --retrain-cells)."
)
_SIGNS = ("can't allocate memory", "out of memory", "bad_alloc", "not enough memory")


@contextmanager
def naming_flags_when_out_of_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        certain = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if certain or any(sign in str(error) for sign in _SIGNS):
            raise InputError(f"Out of memory. {_REMEDY}") from error
        raise
