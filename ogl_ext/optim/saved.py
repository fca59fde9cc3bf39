"""Checks on saved state, made before any of it is taken."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ogl_ext.errors import InputError

FORMAT_VERSION = 1


def check_header(saved: Any, what: str, **expected: Any) -> None:
    """Refuse a state of an unknown format, or one whose `expected` entries differ."""
    version = saved.get("format_version") if isinstance(saved, Mapping) else None
    if not isinstance(version, int):
        raise InputError(f"This is not a saved {what}: it has no format_version.")
    if version > FORMAT_VERSION:
        raise InputError(f"The saved {what} has the newer format {version}; upgrade ogl_ext.")
    for key, value in expected.items():
        if saved.get(key) != value:
            found, wanted = (f"{entry!r:.80}" for entry in (saved.get(key), value))
            raise InputError(f"The saved {what} has {key} {found}, but this one has {wanted}.")


def check_tensor(saved: Any, like: Tensor, what: str) -> None:
    if not isinstance(saved, Tensor) or (saved.shape, saved.dtype) != (like.shape, like.dtype):
        raise InputError(f"The saved {what} must be {like.dtype} of shape {tuple(like.shape)}.")
    if not saved.isfinite().all():
        raise InputError(f"The saved {what} is damaged: it has values that are not finite.")
