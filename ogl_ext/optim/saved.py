"""Checks on saved state, made before any of it is taken."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ogl_ext.errors import InputError
from ogl_ext.kernels.bases import SlotShape


def check_header(saved: Any, what: str, newest: int, **expected: Any) -> None:
    """Refuse a state of a format after `newest`, or one whose `expected` entries differ."""
    version = saved.get("format_version") if isinstance(saved, Mapping) else None
    if not isinstance(version, int):
        raise InputError(f"This is not a saved {what}: it has no format_version.")
    if version > newest:
        raise InputError(f"The saved {what} has the newer format {version}; upgrade ogl_ext.")
    check_entries(saved, what, **expected)


def check_entries(saved: Mapping[str, Any], what: str, **expected: Any) -> None:
    for key, value in expected.items():
        if saved.get(key) != value:
            found, wanted = (f"{entry!r:.80}" for entry in (saved.get(key), value))
            raise InputError(f"The saved {what} has {key} {found}, but this one has {wanted}.")


def check_tensor(saved: Any, like: Tensor, what: str) -> None:
    if not isinstance(saved, Tensor) or (saved.shape, saved.dtype) != (like.shape, like.dtype):
        raise InputError(f"The saved {what} must be {like.dtype} of shape {tuple(like.shape)}.")
    if not saved.isfinite().all():
        raise InputError(f"The saved {what} is damaged: it has values that are not finite.")


def check_counts(counts: list[int], shape: SlotShape) -> None:
    tracked, in_effect, _ = counts
    if min(counts) < 0 or tracked > shape.capacity or in_effect > min(tracked, shape.limit):
        raise InputError("The saved gradient space is damaged: its counts are impossible.")
