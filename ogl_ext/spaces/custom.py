"""A user's own space: a function `factory(task, size)` that returns a model with `Choice`s."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from reprlib import repr as brief
from typing import Any

import torch
from torch import Tensor, nn

from ogl_ext.errors import InputError
from ogl_ext.spaces.base import Cost, Decision, Size, Space, Task
from ogl_ext.spaces.choice import Choice, ChoiceNetwork, choices_in
from ogl_ext.spaces.cost import count_params, layer_madds, total
from ogl_ext.spaces.network import Network
from ogl_ext.spaces.user_code import users_code

Choices = tuple[int, ...]
Factory = Callable[[Task, Size], nn.Module]


class ChoiceSpace(Space[Choices]):
    """One decision per label. The factory decides what `Size.cells` and `Size.channels` mean."""

    search_size = network_size = Size(cells=1, channels=16)

    def __init__(self, name: str, factory: Factory) -> None:
        self.name, self._factory = name, factory
        self._costs = cache(self._survey)
        with torch.random.fork_rng(devices=[]):
            choices = choices_in(self._call(Task(10, 3, 32, 32), self.search_size))
        self.decisions = tuple(dict.fromkeys(choice.decision for choice in choices))
        self._identities = {
            (self.decisions.index(choice.decision), index)
            for choice in choices
            for index, option in enumerate(choice.options)
            if isinstance(option, nn.Identity)
        }
        if all(len(options) < 2 for _, options in self.decisions):
            raise self._error("the model has no Choice of two or more options. Add one.")
        for label, count in Counter(label for label, _ in self.decisions).items():
            if count > 1:
                raise self._error(
                    f"the choices labelled {label!r} have different options."
                    " Give them the same names in the same order, or different labels."
                )

    def supernet(self, task: Task, size: Size) -> Network:
        self._costs(task, size)  # finds a faulty option now, and not when it is first sampled
        return ChoiceNetwork(self._model(task, size), self.decisions, None)

    def network(
        self, architecture: Choices, task: Task, size: Size, auxiliary: bool = False
    ) -> Network:
        return ChoiceNetwork(self._model(task, size), self.decisions, architecture)

    def cost(self, architecture: Choices, task: Task, size: Size) -> Cost:
        fixed, options = self._costs(task, size)
        return total([fixed, *(row[i] for row, i in zip(options, architecture, strict=True))])

    def skips(self, architecture: Choices) -> int:
        return len(self._identities.intersection(enumerate(architecture)))

    def encode(self, architecture: Choices) -> Choices:
        return architecture

    def decode(self, choices: Sequence[int]) -> Choices:
        return tuple(choices)

    def to_json(self, architecture: Choices) -> Any:
        pairs = zip(self.decisions, architecture, strict=True)
        return {label: options[index] for (label, options), index in pairs}

    def from_json(self, value: Any) -> Choices:
        labels = [label for label, _ in self.decisions]
        if not isinstance(value, dict) or set(value) != set(labels):
            raise self._error(
                f"an architecture is a JSON object with one option for each of {labels};"
                f" got {brief(value)}."
            )
        for label, options in self.decisions:
            if value[label] not in options:
                raise self._error(
                    f"{label!r} has no option {brief(value[label])}. Use {', '.join(options)}."
                )
        return tuple(options.index(value[label]) for label, options in self.decisions)

    def _error(self, message: str) -> InputError:
        return InputError(f"--space {self.name}: {message}")

    def _call(self, task: Task, size: Size) -> nn.Module:
        with users_code(f"--space {self.name}", "calling the factory with (task, size)"):
            model = self._factory(task, size)
        if not isinstance(model, nn.Module):
            raise self._error(f"the factory returned {brief(model)}. Return an nn.Module.")
        owners: Counter[Tensor] = Counter()
        for choice in choices_in(model):
            if choices_in(choice.options):
                raise self._error(
                    f"the choice {choice.decision.name!r} holds another Choice."
                    " List each combination as an option of its own."
                )
            owners.update(weight for option in choice.options for weight in option.parameters())
        if any(count > 1 for count in owners.values()):
            raise self._error("two options share weights. Build a new module for each option.")
        return model

    def _model(self, task: Task, size: Size) -> nn.Module:
        model = self._call(task, size)
        if {choice.decision for choice in choices_in(model)} != set(self.decisions):
            raise self._error(
                f"the choices differ for {task} and {size}. An architecture moves between sizes,"
                " so keep labels and options fixed, and repeat a label to deepen the model."
            )
        return model

    def _survey(self, task: Task, size: Size) -> tuple[Cost, list[list[Cost]]]:
        """The cost outside the choices and that of each option, from one pass through them all."""
        with torch.random.fork_rng(devices=[]):
            model = self._model(task, size)
            choices = choices_in(model)
            for choice in choices:
                choice.forward = _every_option(choice)  # type: ignore[method-assign]
            with users_code(f"--space {self.name}", f"running a {task.height}×{task.width} image"):
                madds = layer_madds(model, task)

        def cost(module: nn.Module) -> Cost:
            return Cost(count_params(module), sum(madds[layer] for layer in module.modules()))

        def option_costs(decision: Decision) -> list[Cost]:
            copies = [choice.options for choice in choices if choice.decision == decision]
            return [total(map(cost, options)) for options in zip(*copies, strict=True)]

        whole, optional = cost(model), total(map(cost, choices))
        fixed = Cost(whole.params - optional.params, whole.madds - optional.madds)
        return fixed, [option_costs(decision) for decision in self.decisions]


def _every_option(choice: Choice) -> Callable[..., Tensor]:
    def forward(*inputs: Any, **keywords: Any) -> Tensor:
        outputs = [option(*inputs, **keywords) for option in choice.options]
        label, names = choice.decision
        shapes = {name: tuple(out.shape[1:]) for name, out in zip(names, outputs, strict=True)}
        if len(set(shapes.values())) > 1:
            raise InputError(f"The options of {label!r} must give one shape, and give {shapes}.")
        return outputs[0]

    return forward
