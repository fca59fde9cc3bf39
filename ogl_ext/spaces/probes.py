"""Running a user's model on blank images: to finish it, to count it, and to find its faults."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ogl_ext.errors import InputError
from ogl_ext.spaces.base import Task
from ogl_ext.spaces.choice import Choice, ChoiceNetwork, choices_in
from ogl_ext.spaces.cost import counting_madds

# Batch norm cannot train on one image, and a size that is fixed in the code is seldom 3.
_BATCH = 3


def _blank(task: Task, count: int) -> Tensor:
    return torch.zeros(count, task.channels, task.height, task.width)


def _lazy_tensors(model: nn.Module) -> list[str]:
    tensors = chain(model.named_parameters(), model.named_buffers())
    return [name for name, tensor in tensors if is_lazy(tensor)]


def materialise(model: nn.Module, task: Task) -> None:
    """Give the lazy modules of every option their weights."""
    if _lazy_tensors(model):
        with _every_option(model):
            model(_blank(task, 1))
    for name in _lazy_tensors(model):
        raise InputError(
            f"The lazy module that holds {name!r} is not called in eval mode, so its size is"
            " unknown. Remove it, or build it with its sizes."
        )


def takes_channels_last(model: nn.Module, task: Task) -> bool:
    """That layout is the faster one on a CPU, but `Tensor.view` often refuses it."""
    images = torch.zeros(_BATCH, task.height, task.width, task.channels).permute(0, 3, 1, 2)
    try:
        with torch.random.fork_rng(devices=[]), _every_option(model):
            model(images)
    except RuntimeError:
        return False
    return True


def option_madds(model: nn.Module, task: Task) -> tuple[int, Counter[tuple[str, int]]]:
    """One image's multiply-adds outside the choices, and those of each label's options."""
    with counting_madds(model) as madds, _every_option(model, madds) as options:
        _check_logits(model(_blank(task, 1)), task, 1)
        return madds() - options.total(), options


def check_training(network: ChoiceNetwork, architecture: tuple[int, ...], task: Task) -> None:
    """Take one step's passes, which changes the network's statistics and gradients."""
    for name, weight in network.model.named_parameters():
        if weight.requires_grad and weight.dtype != torch.float32:
            raise InputError(f"{name!r} is {weight.dtype}. Make trainable weights torch.float32.")
    for name, value in network.model.state_dict().items():
        if not isinstance(value, Tensor) or value.layout != torch.strided:
            raise InputError(
                f"{name!r} is not a dense tensor, and a model file holds nothing else."
                " Make it one, or keep it out of the model's state_dict."
            )
    with torch.enable_grad():
        logits = network.train()(_blank(task, _BATCH), architecture)
        _check_logits(logits, task, _BATCH)
        if not logits.requires_grad:
            raise InputError(
                "No trainable weight reaches the logits. Add a trainable layer, such as a"
                " classifier, outside the choices."
            )
        logits.sum().backward()
    for name, weight in network.model.named_parameters():
        if weight.grad is not None and weight.grad.is_sparse:
            raise InputError(f"{name!r} has sparse gradients. Build its module with sparse=False.")


def _check_logits(logits: Any, task: Task, count: int) -> None:
    if not isinstance(logits, Tensor):
        found = f"a {type(logits).__name__}"
    elif logits.shape != (count, task.classes):
        found = f"the shape {tuple(logits.shape)}"
    else:
        return
    raise InputError(
        f"The model gives {found} for a batch of {count}."
        f" Make it return one tensor, logits of the shape ({count}, {task.classes})."
    )


@contextmanager
def _every_option(
    model: nn.Module, madds: Callable[[], int] = int
) -> Iterator[Counter[tuple[str, int]]]:
    """Eval mode, in which each choice runs all its options. Gives what they add to `madds()`."""
    used: Counter[tuple[str, int]] = Counter()

    def forward(choice: Choice, /, *inputs: Any, **keywords: Any) -> Tensor:
        (label, names), shapes = choice.decision, {}
        for index, (name, option) in enumerate(zip(names, choice.options, strict=True)):
            before, output = madds(), option(*inputs, **keywords)
            used[label, index] += madds() - before
            if not isinstance(output, Tensor):
                raise InputError(
                    f"The option {name!r} of {label!r} returns a {type(output).__name__}."
                    " Wrap it in a module that returns one tensor."
                )
            shapes[name] = tuple(output.shape[1:])
        if len(set(shapes.values())) > 1:
            found = ", ".join(f"{name!r} gives {shape}" for name, shape in shapes.items())
            raise InputError(f"The options of {label!r} must give one shape, but {found}.")
        return output

    choices, modes = choices_in(model), {module: module.training for module in model.modules()}
    for choice in choices:
        vars(choice)["forward"] = partial(forward, choice)
    model.eval()
    try:
        with torch.no_grad():
            yield used
    finally:
        for choice in choices:
            del vars(choice)["forward"]
        model.train(modes[model])
        for module, mode in modes.items():
            module.training = mode
