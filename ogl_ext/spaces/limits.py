"""Limits on the retrained network, and drawing architectures that meet them."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from ogl_ext.errors import InputError
from ogl_ext.spaces.base import Architecture, Cost, Size, Space, Task

# Mutations between candidates, once the draws miss.
WALK = 40


class NothingFitsError(InputError):
    """No architecture that was tried meets the limits."""


def simplest(space: Space, task: Task, size: Size) -> Architecture:
    """The fewest multiply-adds, and then the most skip connections, since a pool takes time too."""

    def key(architecture: Architecture) -> tuple[int, int]:
        return space.cost(architecture, task, size).madds, -space.skips(architecture)

    return space.smallest(key)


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
    max_latency: float | None = None
    latency: Callable[[Architecture], float] | None = None  # an estimate, in milliseconds

    def allows(self, architecture: Architecture) -> bool:
        """Whether the architecture meets every limit."""
        if self._load(architecture) > (0, 1):
            return False
        return self.accept is None or self.accept(architecture)

    def check(self) -> None:
        """Refuse a limit that no architecture can meet, and give the minimum."""
        for field, limit in (("params", self.max_params), ("madds", self.max_madds)):
            if limit is not None and limit < (least := self._minimum(field)):
                sizes = f", with {self.size.cells} cells and {self.size.channels} channels,"
                raise InputError(
                    f"--max-{field} {limit} cannot be met: the minimum in the {self.space.name}"
                    f" space{sizes * self.space.has_size} is {least}. {self.remedy(field)}"
                )
        if self.latency and self.max_latency is not None:
            fastest = self.latency(simplest(self.space, self.task, self.size))
            if self.max_latency < fastest:
                raise InputError(
                    f"--max-latency {self.max_latency:g} cannot be met: the minimum in the "
                    f"{self.space.name} space on this machine is {fastest:.3g} ms. "
                    f"{self.remedy('madds')} A smaller --image-size is faster too."
                )
        if self.max_skips is not None and self.max_skips < 0:
            raise InputError(f"--max-skips {self.max_skips} cannot be met: the minimum is 0.")

    def sample(self, count: int, generator: torch.Generator) -> list[Architecture]:
        """Up to `count` distinct architectures within the limits; fewer if few exist.

        The space makes the draws. Where the limits are so tight that they miss, a random walk
        that stays within the limits takes over.
        """
        self.check()
        found: dict[Architecture, None] = {}
        current, repeats = None, 0
        while len(found) < count and repeats < 100:
            drawn = self.draw(generator)
            current = self._walk(current, generator) if drawn is None else drawn
            repeats = repeats + 1 if current is None or current in found else 0
            if current is not None:
                found[current] = None
        if count and not found:
            raise NothingFitsError(
                "No architecture was found that meets all the limits. Raise one."
            )
        return list(found)

    def draw(self, generator: torch.Generator) -> Architecture | None:
        """One architecture within the limits, if a few draws find one."""
        return self.space.draw_within(self.allows, self.share_used, generator)

    def share_used(self, architecture: Architecture) -> float:
        """The largest share that it takes of a limit on a cost, or 0 if there is none."""
        pairs = zip(self._cost(architecture), (self.max_params, self.max_madds), strict=True)
        shares = [used / max(limit, 0.5) for used, limit in pairs if limit is not None]
        if self.latency and self.max_latency is not None:
            shares.append(self.latency(architecture) / max(self.max_latency, 1e-9))
        return max(shares, default=0.0)

    def smallest(self) -> Architecture:
        """The space's architecture with the fewest multiply-adds, whether or not it is allowed."""
        return self.space.smallest(lambda each: self._cost(each).madds)

    def largest(self) -> Architecture:
        """The one with the most."""
        return self.space.smallest(lambda each: -self._cost(each).madds)

    def scaled(self, share: float) -> Limits:
        """Each limit keeps this share of what it allows above the smallest architecture's cost.

        A limit counts as no higher than the largest architecture's cost.
        """
        least, most = self._costs_by_limit(self.smallest()), self._costs_by_limit(self.largest())
        tops = {n: min(most[n], limit) for n in most if (limit := getattr(self, n)) is not None}
        lowered: dict[str, Any] = {
            name: top - (1 - share) * max(top - least[name], 0)
            for name, top in (tops or {"max_madds": most["max_madds"]}).items()
        }
        return replace(self, **lowered)

    def _costs_by_limit(self, architecture: Architecture) -> dict[str, float]:
        cost = self._cost(architecture)
        timed = {"max_latency": self.latency(architecture)} if self.latency else {}
        return {"max_params": cost.params, "max_madds": cost.madds, **timed}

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
        return max(excess, 0), self.share_used(architecture)
