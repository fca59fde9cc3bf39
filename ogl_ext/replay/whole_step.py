"""One graph for a whole training step of a fixed path."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ogl_ext.replay import capture
from ogl_ext.replay.checks import Snapshot, check_agreement, warn_once

# These steps run eagerly. The graph then has to repeat each of them from the same state.
CHECKED_STEPS = 2
Inputs = Sequence[Tensor | float]


class State(NamedTuple):
    """All that a step changes. Each list in `compared` must change alike in a replay."""

    compared: list[list[Tensor]]
    others: list[Tensor]


class _Rehearsal(NamedTuple):
    inputs: Inputs
    seed: Callable[[], None]
    before: list[Snapshot]
    changes: list[Tensor]


class WholeStep:
    """Runs `work`, which takes its inputs as tensors on the device, and returns a small tensor.

    Inputs are copied into the same tensors at every step. Whatever else `work` reads from Python
    is fixed when it is recorded. After a failure, `work` goes on running eagerly.
    """

    def __init__(
        self, work: Callable[..., Tensor], state: Callable[[], State], device: torch.device
    ) -> None:
        self._work, self._state, self._device = work, state, device
        self._inputs: list[Tensor] = []
        self._rehearsals: list[_Rehearsal] | None = []
        self._replay: Callable[[], Tensor] | None = None

    @property
    def is_replaying(self) -> bool:
        return self._replay is not None

    def fits(self, inputs: Inputs) -> bool:
        pairs = zip(inputs, self._inputs, strict=False)
        return all(new.shape == held.shape for new, held in pairs if isinstance(new, Tensor))

    def __call__(self, inputs: Inputs, seed: Callable[[], None]) -> Tensor:
        """`seed` sets the device's generator for this step."""
        if self._rehearsals is not None and len(self._rehearsals) == CHECKED_STEPS:
            self._start_replaying(self._rehearsals)
        self._load(inputs, seed)
        if self._replay is not None:
            return self._replay().clone()
        if self._rehearsals is None:
            return self._work(*self._inputs)
        before = self._snapshots()
        result = self._work(*self._inputs)
        self._rehearsals.append(_Rehearsal(inputs, seed, before, self._changes_since(before)))
        return result

    def _load(self, inputs: Inputs, seed: Callable[[], None]) -> None:
        self._inputs = self._inputs or [
            torch.empty_like(x) if isinstance(x, Tensor) else torch.empty((), device=self._device)
            for x in inputs
        ]
        for held, new in zip(self._inputs, inputs, strict=True):
            held.copy_(new) if isinstance(new, Tensor) else held.fill_(new)
        seed()

    def _snapshots(self) -> list[Snapshot]:
        compared, others = self._state()
        return [Snapshot(tensors) for tensors in (*compared, others)]

    def _changes_since(self, before: list[Snapshot]) -> list[Tensor]:
        pairs = zip(map(Snapshot, self._state().compared), before, strict=False)
        return [change for now, then in pairs for change in now.changes_since(then)]

    def _start_replaying(self, rehearsals: list[_Rehearsal]) -> None:
        self._rehearsals, present = None, self._snapshots()
        try:
            replay = self._recorded()
            for inputs, seed, before, changes in rehearsals:
                for snapshot in before:
                    snapshot.restore()
                self._load(inputs, seed)
                replay()
                check_agreement(self._changes_since(before), changes)
            self._replay = replay
        except Exception as error:  # users' networks can raise anything, and ran well eagerly
            warn_once(error)
        finally:
            self._state()  # takes back any buffer that a broken capture has replaced
            for snapshot in present:
                snapshot.restore()

    def _recorded(self) -> Callable[[], Tensor]:
        if not capture.has_room(self._device):
            torch.cuda.empty_cache()  # a graph cannot use what the eager steps have freed
        results: list[Tensor] = []
        launch = capture.record(lambda: results.append(self._work(*self._inputs)), self._device)

        def replay() -> Tensor:
            launch()
            return results[0]

        return replay
