"""Phrases that notes and refusals share."""

from collections.abc import Iterable

ONLY_2D = "Only 2-D images are supported, not signals, volumes or videos"
_NAMES_SHOWN = 5


def listed(names: Iterable[object]) -> str:
    """The first few of the distinct names, quoted."""
    distinct = list(dict.fromkeys(names))
    more = f" and {len(distinct) - _NAMES_SHOWN:,} more" if len(distinct) > _NAMES_SHOWN else ""
    return ", ".join(map(repr, distinct[:_NAMES_SHOWN])) + more
