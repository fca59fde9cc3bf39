"""`Choice`: a place in an ordinary torch model where the search picks one of several modules."""

from collections.abc import Hashable, Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn

from ogl_ext.errors import InputError
from ogl_ext.layers.adoption import adopt
from ogl_ext.layers.workarounds import guard_convolutions
from ogl_ext.spaces.base import Decision
from ogl_ext.spaces.network import DropPath, Network, Outputs


class Choice(nn.Module):
    """Runs one of `options`, which must all give the same shape.

    Choices with the same `label` take the same option, each with its own weights.
    """

    def __init__(self, label: str, options: Mapping[str, nn.Module]) -> None:
        super().__init__()
        named = isinstance(options, Mapping) and all(isinstance(n, str) for n in (label, *options))
        if not (named and options and all(isinstance(m, nn.Module) for m in options.values())):
            raise InputError(
                f"Choice({label!r}, ...) needs a text label and a dictionary of modules by name,"
                ' as in Choice("block", {"skip": nn.Identity(), "conv": nn.Conv2d(8, 8, 1)}).'
            )
        self.decision = Decision(label, tuple(options))
        self.options = nn.ModuleList(options.values())
        self._taken = 0
        self._gate: Tensor | None = None

    def forward(self, *inputs: Any, **keywords: Any) -> Tensor:
        output = self.options[self._taken](*inputs, **keywords)
        return output if self._gate is None else output * self._gate

    def take(self, index: int, gate: Tensor | None = None) -> None:
        """Run this option from now on, multiplied by the gate if one is given."""
        self._taken, self._gate = index, gate

    def keep(self, index: int) -> None:
        """Delete every other option."""
        self.options = nn.ModuleList([self.options[index]])
        self.take(0)


def choices_in(model: nn.Module) -> list[Choice]:
    """The model's choices, in the order in which they were registered."""
    return [module for module in model.modules() if isinstance(module, Choice)]


def fixed_weights(model: nn.Module) -> set[nn.Parameter]:
    """The weights that every architecture has. An option may be tied to some of them."""
    if isinstance(model, Choice):
        return set()
    return set(model.parameters(recurse=False)).union(*map(fixed_weights, model.children()))


class ChoiceNetwork(Network):
    """A user's model as a supernet or, given an architecture, as a stand-alone network."""

    def __init__(
        self,
        model: nn.Module,
        decisions: tuple[Decision, ...],
        architecture: Hashable | None,
        any_layout: bool = True,
    ) -> None:
        super().__init__(architecture)
        self.model = model
        self._layout = torch.preserve_format if any_layout else torch.contiguous_format
        guard_convolutions(model)
        adopt(model)
        for buffer in model.buffers():
            if buffer.layout == torch.strided and 0 in buffer.stride():
                buffer.data = buffer.contiguous()  # nothing can be loaded into an expanded tensor
        self._choices = [(choice, decisions.index(choice.decision)) for choice in choices_in(model)]
        if architecture is not None:
            for choice, decision in self._choices:
                choice.keep(cast(tuple[int, ...], architecture)[decision])

    def run(
        self,
        embedded: tuple[Tensor, ...],
        architecture: Hashable,
        gates: Tensor | None = None,
        drop_path: DropPath | None = None,
    ) -> Outputs:
        # The copy keeps a first layer that works in place off a batch that others share.
        images = embedded[0].clone(memory_format=self._layout)
        if self.architecture is not None:
            return Outputs(self.model(images))
        taken = cast(tuple[int, ...], architecture)
        for choice, decision in self._choices:
            choice.take(taken[decision], None if gates is None else gates[decision])
        try:
            return Outputs(self.model(images))
        finally:
            # A gate left behind would keep its autograd graph alive, and break deepcopy.
            for choice, decision in self._choices:
                choice.take(taken[decision])

    def candidates(self) -> list[nn.Module]:
        return [option for choice, _ in self._choices for option in choice.options]
