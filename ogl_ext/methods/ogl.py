"""Orthogonal gradient learning, the paper's Algorithm 1."""

from dataclasses import replace
from typing import Any

from ogl_ext.methods.base import Method, MethodSetup
from ogl_ext.spaces import Network, Space


class Ogl(Method):
    """Each operation's update is orthogonal to the main directions of its earlier gradients.

    With `shared`, each layer that all architectures use gets a basis too.
    """

    def __init__(
        self, model: Network, space: Space, setup: MethodSetup, *, shared: bool = False
    ) -> None:
        super().__init__(model, space, replace(setup, all_layers=setup.all_layers or shared))

    def optimizer_options(self) -> dict[str, Any]:
        return {
            "rank": self.setup.rank,
            "spare": self.setup.spare,
            "slots": self.protected_slots(),
            "commit": "manual" if self.setup.staged else "step",
        }

    def end_stage(self) -> None:
        if self.setup.staged:
            self.optimizer.commit()

    def memory_bytes(self) -> int:
        return self.optimizer.nbytes
