"""Limits on the retrained network, and drawing architectures that meet them."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

import torch

from ogl_ext.errors import InputError
from ogl_ext.spaces.base import Architecture, Cost, Size, Space, Task

# Uniform draws to try for each candidate, and mutations between candidates once those all miss.
DRAWS = 20
WALK = 40


class NothingFitsError(InputError):
    """No architecture that was tried meets the limits."""


@dataclass(frozen=True)
class Limits:
    """The architectures of `space` whose stand-alone network of `size` is within the limits."""

    space: Space
    task: Task
    size: Size
    max_params: int | None = None
    max_madds: int | None = None
    max_skips: int | None = None
    accept: Callable[[Architecture], bool] | None = None  # any further test; it is asked last

    def allows(self, architecture: Architecture) -> bool:
        """Whether the architecture meets every limit."""
        if self._load(architecture) > (0, 1):
            return False
        return self.accept is None or self.accept(architecture)

    def check(self) -> None:
        """Refuse a limit that no architecture can meet, and give the minimum."""
        for field, limit in (("params", self.max_params), ("madds", self.max_madds)):
            if limit is not None and limit < (least := self._minimum(field)):
                raise InputError(
                    f"--max-{field} {limit} cannot be met: the minimum in the {self.space.name}"
                    f" space, with {self.size.cells} cells and {self.size.channels} channels, is"
                    f" {least}. {self.remedy(field)}"
                )
        if self.max_skips is not None and self.max_skips < 0:
            raise InputError(f"--max-skips {self.max_skips} cannot be met: the minimum is 0.")

    def sample(self, count: int, generator: torch.Generator) -> list[Architecture]:
        """Up to `count` distinct architectures within the limits; fewer if few exist.

        Draws are uniform. Where the limits are so tight that they miss, a random walk that stays
        within the limits takes over.
        """
        self.check()
        found: dict[Architecture, None] = {}
        current, repeats = None, 0
        while len(found) < count and repeats < 100:
            draws = (self.space.sample(generator) for _ in range(DRAWS))
            drawn = next(filter(self.allows, draws), None)
            current = self._walk(current, generator) if drawn is None else drawn
            repeats = repeats + 1 if current is None or current in found else 0
            if current is not None:
                found[current] = None
        if count and not found:
            raise NothingFitsError(
                "No architecture was found that meets all the limits. Raise one."
            )
        return list(found)

    def _walk(self, start: Architecture | None, generator: torch.Generator) -> Architecture | None:
        current = start
        if current is None:
            current = self.space.smallest(self._load)
            if not self.allows(current):
                return None
        for _ in range(WALK):
            neighbour = self.space.mutate(current, generator)
            if self.allows(neighbour):
                current = neighbour
        return current

    def _cost(self, architecture: Architecture) -> Cost:
        return self.space.cost(architecture, self.task, self.size)

    def _minimum(self, field: str) -> int:
        smallest = self.space.smallest(lambda each: getattr(self._cost(each), field))
        return getattr(self._cost(smallest), field)

    def remedy(self, field: str) -> str:
        """Names only the sizes that would help: a space may ignore one, or be at its least."""
        least, helpful = self._minimum(field), []
        for name in ("cells", "channels"):
            # A user's factory may refuse a size.
            with suppress(InputError):
                halved = replace(self.size, **{name: getattr(self.size, name) // 2})
                if replace(self, size=halved)._minimum(field) < least:
                    helpful.append(f"--retrain-{name}")
        return "Raise the limit" + f", or lower {' or '.join(helpful)}" * bool(helpful) + "."

    def _load(self, architecture: Architecture) -> tuple[int, float]:
        """The skip connections over their limit, and the largest share taken of a cost limit."""
        excess = 0 if self.max_skips is None else self.space.skips(architecture) - self.max_skips
        pairs = zip(self._cost(architecture), (self.max_params, self.max_madds), strict=True)
        shares = (used / max(limit, 0.5) for used, limit in pairs if limit is not None)
        return max(excess, 0), max(shares, default=0.0)
