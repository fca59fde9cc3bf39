"""Novelty-search architecture selection (Zhang et al., 2020): also train a diverse archive."""

from collections import deque
from collections.abc import Hashable, Sequence
from functools import lru_cache
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from ogl_ext.errors import InputError
from ogl_ext.methods.base import Method, MethodSetup
from ogl_ext.samplers import Path, Step
from ogl_ext.spaces import Architecture, Network, Space

NEIGHBOURS = 10  # archive entries that novelty averages over
DRAWS = 10  # random cells that compete for each free place
RECENT = 50  # sampled cells that compete for a place in a full archive


class Archive:
    """Architectures that differ from each other. Each kind of cell is chosen on its own."""

    def __init__(self, space: Space, capacity: int) -> None:
        self.space = space
        self.capacity = capacity
        self.entries: list[Architecture] = []
        self.recent: deque[Architecture] = deque(maxlen=RECENT)
        self._distance = lru_cache(maxsize=4096)(space.distance)

    def novelty(self, part: Hashable, others: Sequence[Hashable]) -> float:
        """The mean distance to the nearest of `others`."""
        distances = sorted(self._distance(part, other) for other in others)
        return fmean(distances[:NEIGHBOURS]) if distances else 0.0

    def update(self, current: Architecture, generator: torch.Generator | None) -> None:
        """Note a trained architecture. Without a generator, only trained ones fill the archive."""
        self.recent.append(current)
        if len(self.entries) == self.capacity:
            kinds = zip(self._by_kind(self.entries), self._by_kind(self.recent), strict=True)
            replaced = [self._replace(list(held), recent) for held, recent in kinds]
            self.entries = [self.space.join(parts) for parts in zip(*replaced, strict=True)]
        elif generator is None:
            self.entries.append(current)
        else:
            draws = self._by_kind([self.space.sample(generator) for _ in range(DRAWS)])
            held = self._by_kind(self.entries) or [()] * len(draws)
            self.entries.append(
                self.space.join(list(map(self._most_novel, draws, held, strict=True)))
            )

    def _by_kind(self, architectures: Sequence[Architecture]) -> list[tuple[Hashable, ...]]:
        return list(zip(*map(self.space.split, architectures), strict=True))

    def _most_novel(self, parts: Sequence[Hashable], others: Sequence[Hashable]) -> Hashable:
        return max(parts, key=lambda part: self.novelty(part, others))

    def _replace(self, held: list[Hashable], recent: Sequence[Hashable]) -> list[Hashable]:
        """The entry nearest the newest sample gives way to a recent one that is more novel."""
        nearest = min(range(len(held)), key=lambda index: self._distance(recent[-1], held[index]))
        rest = held[:nearest] + held[nearest + 1 :]
        held[nearest] = self._most_novel([held[nearest], *recent], rest)
        return held


class Nsas(Method):
    """Minimises (1 − beta) × the path's loss + beta × the archive's mean loss, on one batch."""

    def __init__(
        self,
        model: Network,
        space: Space,
        setup: MethodSetup,
        *,
        beta: float = 0.5,
        archive: int = 8,
    ) -> None:
        super().__init__(model, space, setup)
        if not 0 <= beta <= 1 or archive < 1:
            raise InputError(
                "--method-options: nsas needs beta from 0 to 1 and an archive of at least 1,"
                f" not {beta} and {archive}."
            )
        self._beta = beta
        self.archive = Archive(space, archive)
        self._in_training: list[Architecture] = []

    def backward(self, path: Path, step: Step) -> Tensor:
        entries = self.archive.entries if self._beta else []
        loss = step.loss(path, step.batch)
        (loss * (1 - self._beta) if entries else loss).backward()
        # One backward pass each, so that memory stays that of a single path.
        for entry in entries:
            (step.loss(Path(entry), step.batch) * (self._beta / len(entries))).backward()
        return loss

    def after_update(self, path: Path, step: Step) -> None:
        # The archive does not depend on the data, so a skipped step cannot spoil it.
        if self.setup.staged:
            self._in_training = [path.architecture]
        else:
            self.archive.update(path.architecture, step.generator)

    def end_stage(self) -> None:
        if self._in_training:
            self.archive.update(self._in_training.pop(), None)

    def state_dict(self) -> dict[str, Any]:
        saved = {name: list(map(self.space.to_json, held)) for name, held in self._lists().items()}
        return super().state_dict() | saved

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        for name, held in self._lists().items():
            held.clear()
            held.extend(map(self.space.from_json, state[name]))

    def _lists(self) -> dict[str, list[Architecture] | deque[Architecture]]:
        return {
            "archive": self.archive.entries,
            "recent": self.archive.recent,
            "in_training": self._in_training,
        }
