"""Orthogonal gradient learning, the paper's Algorithm 1."""

from typing import Any

from ogl_ext.methods.base import Method


class Ogl(Method):
    """Each operation's update is orthogonal to the main directions of its earlier gradients."""

    def optimizer_options(self) -> dict[str, Any]:
        return {
            "rank": self.setup.rank,
            "slots": self.protected_slots(),
            "commit": "manual" if self.setup.staged else "step",
        }

    def end_stage(self) -> None:
        if self.setup.staged:
            self.optimizer.commit()

    def memory_bytes(self) -> int:
        return self.optimizer.nbytes
