"""A pretrained model's blocks as plain layers, and copies of them with fewer hidden channels."""

import copy
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn

from ogl_ext.layers import Branch, Cell, Chain

Layers = Sequence[nn.Module]


class Excite(nn.Module):
    """Squeeze-and-excite: scales each channel by a function of all channels' means."""

    def __init__(self, channels: int, inner: int, activation: nn.Module, gate: nn.Module) -> None:
        super().__init__()
        self.reduce, self.activation = nn.Conv2d(channels, inner, 1), activation
        self.expand, self.gate = nn.Conv2d(inner, channels, 1), gate

    def forward(self, x: Tensor) -> Tensor:
        means = x.mean((2, 3), keepdim=True)
        return x * self.gate(self.expand(self.activation(self.reduce(means))))


def mixing_positions(layers: Layers) -> list[int]:
    """Where the convolutions are that mix channels. The others filter each channel alone."""
    return [i for i, each in enumerate(layers) if isinstance(each, nn.Conv2d) and each.groups == 1]


def output_channels(layers: Layers, inputs: int) -> int:
    counts = [each.out_channels for each in layers if isinstance(each, nn.Conv2d)]
    return counts[-1] if counts else inputs


class Template(NamedTuple):
    """One block at its full width. It computes `after(body(x) + shortcut(x))`."""

    body: Layers
    shortcut: Layers | None = None  # no layers mean the identity
    after: Layers = ()

    @property
    def hidden(self) -> int:
        """The channels behind its first convolution."""
        first = next(each for each in self.body if isinstance(each, nn.Conv2d))
        return first.out_channels

    @property
    def can_narrow(self) -> bool:
        return isinstance(self.body[0], nn.Conv2d) and len(mixing_positions(self.body)) > 1

    @property
    def can_skip(self) -> bool:
        return self.shortcut is not None and not self.shortcut

    @property
    def front(self) -> Layers:
        """The layers that make the hidden channels. A network can end behind them."""
        return self.body[: mixing_positions(self.body)[-1]] if self.can_narrow else ()


def resized(
    layers: Layers, inputs: int, width: int | None = None, keep_outputs: bool = True
) -> list[nn.Module]:
    """New layers like these, for `inputs` channels, and with `width` hidden ones."""
    narrowed = mixing_positions(layers)[: -1 if keep_outputs else None]
    copies, channels = [], inputs
    for position, layer in enumerate(layers):
        if isinstance(layer, nn.Conv2d):
            groups = 1 if layer.groups == 1 else channels
            outputs = width if width and position in narrowed else layer.out_channels
            outputs = outputs if layer.groups == 1 else channels
            window = layer.kernel_size[0], layer.stride[0], layer.kernel_size[0] // 2
            layer = nn.Conv2d(channels, outputs, *window, groups=groups, bias=False)
            channels = outputs
        elif isinstance(layer, nn.BatchNorm2d):
            layer = nn.BatchNorm2d(channels, layer.eps)
        elif isinstance(layer, Excite):
            functions = copy.deepcopy(layer.activation), copy.deepcopy(layer.gate)
            layer = Excite(channels, layer.reduce.out_channels, *functions)
        else:
            layer = copy.deepcopy(layer)
        copies.append(layer)
    return copies


class Block(Cell):
    """A copy of `template` with `width` hidden channels and weights of its own."""

    def __init__(self, template: Template, inputs: int, width: int) -> None:
        super().__init__()
        self.body = Chain(*resized(template.body, inputs, width))
        self.shortcut: nn.Module | None = None
        if template.shortcut is not None:
            layers = resized(template.shortcut, inputs)
            self.shortcut = Chain(*layers) if layers else nn.Identity()
        self.after = nn.Sequential(*resized(template.after, inputs))

    def forward(self, x: Tensor, scale: Tensor | None = None) -> Tensor:
        shortcut = [] if self.shortcut is None else [Branch(0, self.shortcut)]
        return self.after(self.run([x], [[Branch(0, self.body, scale), *shortcut]], [1]))


class Head(nn.Module):
    """A classifier behind `width` channels of `front`, or with a width of 0, behind the input."""

    def __init__(self, front: Layers, inputs: int, width: int, classes: int) -> None:
        super().__init__()
        self.front = Chain(*resized(front, inputs, width, keep_outputs=False) if width else ())
        # Pooled features vary little around a large mean, which every other path would shift.
        self.norm = nn.BatchNorm1d(width or inputs, affine=False)
        self.dropout = nn.Dropout(0.1)
        self.classifier = nn.Linear(width or inputs, classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(self.dropout(self.norm(self.front(x).mean((2, 3)))))
