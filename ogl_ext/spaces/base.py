"""What every search space provides, and the values that it works with."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import torch

from ogl_ext.errors import InputError
from ogl_ext.spaces.network import Network

# An immutable value that only its own space looks into.
Architecture = Hashable
DRAWS = 20


class _Counts:
    def __post_init__(self: Any) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if value < 1:
                raise InputError(f"{field.name} must be at least 1, not {value}.")


@dataclass(frozen=True)
class Task(_Counts):
    """What the data fixes: the number of classes and the shape of an image."""

    classes: int
    channels: int
    height: int
    width: int


@dataclass(frozen=True)
class Size(_Counts):
    """How deep and wide a network is. Each space says what a cell is."""

    cells: int
    channels: int


class Cost(NamedTuple):
    """Parameters, and one image's multiply-adds in convolutions and matrix products."""

    params: int
    madds: int


class Decision(NamedTuple):
    """One categorical choice, such as the operation on an edge."""

    name: str
    options: tuple[str, ...]


def pick(count: int, generator: torch.Generator) -> int:
    """A uniform integer below `count`."""
    return int(torch.randint(count, (), generator=generator))


class Space[A: Hashable](ABC):
    """A set of architectures, and the networks that run them.

    The defaults treat the decisions as independent. Generators are CPU generators.
    """

    name: str
    decisions: tuple[Decision, ...]
    search_size: Size  # the published supernet's
    network_size: Size  # the published stand-alone network's
    has_size = True  # whether `Size` means anything

    @abstractmethod
    def supernet(self, task: Task, size: Size) -> Network:
        """A network that holds every option, and runs the architecture given to `forward`."""

    @abstractmethod
    def network(self, architecture: A, task: Task, size: Size, auxiliary: bool = False) -> Network:
        """The stand-alone network. A space with no auxiliary head ignores `auxiliary`."""

    @abstractmethod
    def cost(self, architecture: A, task: Task, size: Size) -> Cost:
        """The stand-alone network's cost without its auxiliary head; cheap after the first call."""

    @abstractmethod
    def encode(self, architecture: A) -> tuple[int, ...]:
        """The index of the option taken at each decision."""

    @abstractmethod
    def decode(self, choices: Sequence[int]) -> A:
        """The path through the supernet that takes these options."""

    @abstractmethod
    def to_json(self, architecture: A) -> Any:
        """The architecture as plain lists, dictionaries and strings."""

    @abstractmethod
    def from_json(self, value: Any) -> A:
        """The inverse of `to_json`. Raises `InputError` for anything else."""

    def to_text(self, architecture: A) -> str:
        """One line that `parse_architecture` reads back."""
        return json.dumps(self.to_json(architecture), ensure_ascii=False)

    def default_size(self, task: Task) -> Size:
        """The published stand-alone size for images like the task's."""
        return self.network_size

    def check(self, task: Task, size: Size, architecture: A | None = None) -> None:  # noqa: B027
        """Raise `InputError` if this architecture, or without one any option, cannot train."""

    def covering(self) -> list[A]:
        """A few paths that, between them, take each option of each decision."""
        counts = [len(options) for _, options in self.decisions]
        return [self.decode([index % count for count in counts]) for index in range(max(counts))]

    def native_convolutions(self, task: Task, size: Size) -> tuple[int, int] | None:
        """How many convolutions match the native layers, of how many. None if all are meant to."""
        return None

    def stem_halvings(self, task: Task) -> int:
        """How often the images are halved before the first layer that is searched."""
        return 0

    def valid_only(self) -> Space[A]:
        """This space, but drawing and deriving only what other tools accept too."""
        return self

    def sample(self, generator: torch.Generator) -> A:
        """A uniformly drawn architecture."""
        return self.decode([pick(len(options), generator) for _, options in self.decisions])

    def draw_within(
        self, allows: Callable[[A], bool], load: Callable[[A], float], generator: torch.Generator
    ) -> A | None:
        """A random allowed architecture, if a few draws find one.

        `load` is the largest share that an architecture takes of a limit, and can guide the draw.
        """
        return next(filter(allows, (self.sample(generator) for _ in range(DRAWS))), None)

    def mutate(self, architecture: A, generator: torch.Generator) -> A:
        """A random neighbour, which differs in one decision."""
        choices = list(self.encode(architecture))
        free = [index for index, (_, options) in enumerate(self.decisions) if len(options) > 1]
        index = free[pick(len(free), generator)]
        count = len(self.decisions[index].options)
        choices[index] = (choices[index] + 1 + pick(count - 1, generator)) % count
        return self.decode(choices)

    def exchange(self, architecture: A, generator: torch.Generator) -> A:
        """Two random decisions of one kind trade options, which may change nothing."""
        choices = list(self.encode(architecture))
        first = pick(len(choices), generator)
        options = self.decisions[first].options
        alike = [index for index, other in enumerate(self.decisions) if other.options == options]
        second = alike[pick(len(alike), generator)]
        choices[first], choices[second] = choices[second], choices[first]
        return self.decode(choices)

    def smallest(self, key: Callable[[A], Any]) -> A:
        """The architecture with the least `key`, which is a cost that adds up over decisions."""
        choices = [0] * len(self.decisions)
        for index, (_, options) in enumerate(self.decisions):
            variants = ([*choices[:index], i, *choices[index + 1 :]] for i in range(len(options)))
            choices = min(variants, key=lambda variant: key(self.decode(variant)))
        return self.decode(choices)

    def derive(self, logits: Sequence[torch.Tensor]) -> A:
        """The final architecture for one row of logits per decision."""
        return self.decode([int(row.argmax()) for row in logits])

    def split(self, architecture: A) -> Sequence[Hashable]:
        """The parts that can be swapped between architectures, such as the two kinds of cell."""
        return (self.encode(architecture),)

    def join(self, parts: Sequence[Any]) -> A:
        """The inverse of `split`."""
        return self.decode(parts[0])

    def distance(self, first: Any, second: Any) -> float:
        """The share of their choices in which two parts of one kind differ."""
        return sum(a != b for a, b in zip(first, second, strict=True)) / len(first)

    def live(self, architecture: A) -> A:
        """The architecture without operations that are cut off from the input or the output."""
        return architecture

    def live_params(self, architecture: A, task: Task, size: Size) -> int:
        """The parameter count of the live operations."""
        return self.cost(self.live(architecture), task, size).params

    def skips(self, architecture: A) -> int:
        """The number of skip connections, in the normal cell if there are several kinds."""
        return 0

    def collapse_warning(self, architecture: A) -> str | None:
        """A message for the user if the architecture has collapsed to skip connections."""
        return None
