"""Keeps stock layers away from a fault in torch.

On a CPU, torch 2.14's backward pass of a strided 1×1 convolution corrupts the heap when its input
is channels-last and narrower than a vector. Our batches and native outputs are channels-last.
"""

from torch import Tensor, nn

_WIDEST_VECTOR = 16


def _is_exposed(layer: nn.Module) -> bool:
    return (
        isinstance(layer, nn.Conv2d)
        and layer.kernel_size == (1, 1)
        and layer.stride != (1, 1)
        and layer.in_channels // layer.groups < _WIDEST_VECTOR
    )


def safe_input(layer: nn.Module, x: Tensor) -> Tensor:
    """`x` in a layout that `layer` can take."""
    return x.contiguous() if x.is_cpu and _is_exposed(layer) else x


def guard_convolutions(model: nn.Module) -> None:
    """Apply `safe_input` wherever a model that is not ours needs it."""
    for layer in filter(_is_exposed, model.modules()):
        layer.register_forward_pre_hook(_before_forward)


def _before_forward(layer: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(safe_input(layer, x) for x in inputs)
