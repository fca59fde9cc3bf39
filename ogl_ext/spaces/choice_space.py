"""A user's own space: a function `factory(task, size)` that returns a model with `Choice`s."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache
from reprlib import repr as brief
from typing import Any

import torch
from torch import nn

from ogl_ext.errors import InputError
from ogl_ext.layers.adoption import count_convolutions
from ogl_ext.spaces import probes
from ogl_ext.spaces.base import Cost, Decision, Size, Space, Task
from ogl_ext.spaces.choice import ChoiceNetwork, choices_in, fixed_weights
from ogl_ext.spaces.cost import total
from ogl_ext.spaces.network import Network
from ogl_ext.spaces.plain_data import sketch
from ogl_ext.spaces.user_code import users_code

Picks = tuple[int, ...]  # the index of the option taken at each decision
Factory = Callable[[Task, Size], nn.Module]


class ChoiceSpace(Space[Picks]):
    """One decision per label. The factory decides what `Size.cells` and `Size.channels` mean."""

    search_size = network_size = Size(cells=1, channels=16)

    def __init__(self, name: str, factory: Factory) -> None:
        self.name, self._factory = name, factory
        self._costs = cache(self._survey)
        self._channels_last: dict[tuple[Task, Size], bool] = {}
        self._checked: set[tuple[Picks, Task, Size]] = set()
        with torch.random.fork_rng(devices=[]):
            choices = choices_in(self._call(Task(10, 3, 32, 32), self.search_size))
        self.decisions = tuple(dict.fromkeys(choice.decision for choice in choices))
        self._identities: set[tuple[int, int]] = set()  # each a decision, and one of its options
        untrained = [0] * len(self.decisions)
        for choice in choices:
            decision = self.decisions.index(choice.decision)
            for index, option in enumerate(choice.options):
                if isinstance(option, nn.Identity):
                    self._identities.add((decision, index))
                if not any(weight.requires_grad for weight in option.parameters()):
                    untrained[decision] = index
        self._least_trainable = tuple(untrained)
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
        return self._network(None, task, size)

    def network(
        self, architecture: Picks, task: Task, size: Size, auxiliary: bool = False
    ) -> Network:
        return self._network(architecture, task, size)

    def check(self, task: Task, size: Size, architecture: Picks | None = None) -> None:
        self._costs(task, size)
        if architecture is None:
            tried = [*self.covering(), self._least_trainable]
        else:
            tried = [architecture]
        if not (unchecked := [each for each in tried if (each, task, size) not in self._checked]):
            return
        with torch.random.fork_rng(devices=[]):
            network = self._network(architecture, task, size)
            for each in unchecked:
                with users_code(f"--space {self.name}", f"a training step of {self._named(each)}"):
                    probes.check_training(network, each, task)
                self._checked.add((each, task, size))

    def cost(self, architecture: Picks, task: Task, size: Size) -> Cost:
        fixed, options = self._costs(task, size)
        return total([fixed, *(row[i] for row, i in zip(options, architecture, strict=True))])

    def native_convolutions(self, task: Task, size: Size) -> tuple[int, int]:
        with torch.random.fork_rng(devices=[]):
            return count_convolutions(self._network(None, task, size))

    def skips(self, architecture: Picks) -> int:
        return len(self._identities.intersection(enumerate(architecture)))

    def encode(self, architecture: Picks) -> Picks:
        return architecture

    def decode(self, choices: Sequence[int]) -> Picks:
        return tuple(choices)

    def to_json(self, architecture: Picks) -> Any:
        pairs = zip(self.decisions, architecture, strict=True)
        return {label: options[index] for (label, options), index in pairs}

    def from_json(self, value: Any) -> Picks:
        labels = [label for label, _ in self.decisions]
        if not isinstance(value, dict) or set(value) != set(labels):
            raise self._error(
                "an architecture is a JSON object with one option for each of"
                f" {', '.join(map(repr, labels))}; got {sketch(value)}."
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
            raise self._error(f"the factory returned {sketch(model)}. Return an nn.Module.")
        fixed, labels = fixed_weights(model), dict[nn.Parameter, str]()
        for choice in choices_in(model):
            if choices_in(choice.options):
                raise self._error(
                    f"the choice {choice.decision.name!r} holds another Choice."
                    " List each combination as an option of its own."
                )
            label = choice.decision.name
            for weight in set(choice.parameters()) - fixed:
                if labels.setdefault(weight, label) != label:
                    raise self._error(
                        f"the choices {labels[weight]!r} and {label!r} share weights, so their"
                        " sizes do not add up. Give them one label, or modules of their own."
                    )
        return model

    def _model(self, task: Task, size: Size) -> nn.Module:
        model = self._call(task, size)
        if {choice.decision for choice in choices_in(model)} != set(self.decisions):
            raise self._error(
                f"the choices differ for {task} and {size}. An architecture moves between sizes,"
                " so keep labels and options fixed, and repeat a label to deepen the model."
            )
        with self._running(task):
            probes.materialise(model, task)
        return model

    def _network(self, architecture: Picks | None, task: Task, size: Size) -> ChoiceNetwork:
        model = self._model(task, size)
        if (task, size) not in self._channels_last:
            with self._running(task):
                self._channels_last[task, size] = probes.takes_channels_last(model, task)
        return ChoiceNetwork(model, self.decisions, architecture, self._channels_last[task, size])

    def _survey(self, task: Task, size: Size) -> tuple[Cost, list[list[Cost]]]:
        """The cost outside the choices and that of each option, from one pass through them all."""
        with torch.random.fork_rng(devices=[]):
            model = self._model(task, size)
            with self._running(task):
                fixed_madds, madds = probes.option_madds(model, task)
        fixed, choices = fixed_weights(model), choices_in(model)

        def option_cost(decision: Decision, index: int) -> Cost:
            copies = (choice.options[index] for choice in choices if choice.decision == decision)
            weights = {weight for option in copies for weight in option.parameters()} - fixed
            return Cost(sum(weight.numel() for weight in weights), madds[decision.name, index])

        rows = [[option_cost(each, i) for i in range(len(each.options))] for each in self.decisions]
        return Cost(sum(weight.numel() for weight in fixed), fixed_madds), rows

    def _running(self, task: Task) -> AbstractContextManager[None]:
        return users_code(f"--space {self.name}", f"running a {task.height}×{task.width} image")

    def _named(self, architecture: Picks) -> str:
        return ", ".join(f"{label}={name}" for label, name in self.to_json(architecture).items())
