"""Overlapping architectures train in turn in one supernet, and all are scored along the way."""

import math
import re
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from ogl_ext.config.flags import Section, setting
from ogl_ext.config.plugins import configured
from ogl_ext.engine.setup import Setup
from ogl_ext.errors import InputError
from ogl_ext.methods import METHODS, Method
from ogl_ext.samplers import FixedSampler
from ogl_ext.selection.candidates import is_degenerate
from ogl_ext.spaces import Architecture, Space
from ogl_ext.training import DivergedError, Recipe, Trainer, derive_seed, seeded, seeded_generator

PLAIN, CONTROL = "none", "low-rate"
CONTROL_RATE = 0.1
_ATTEMPTS = 2000

# `stage` counts the stages done, so 1.5 is half-way through the second. `accuracy` has one entry
# for each architecture, and `metrics` holds the method's own.
Point = dict[str, Any]


@dataclass(frozen=True)
class Design(Section):
    """What a study fixes besides the settings of a supernet."""

    title = "study"
    stages: int = setting(4, "architectures", low=2)
    changes: int | None = setting(None, "mutations between them (nb201: 1; darts: 4)", low=1)
    points: int = setting(4, "scorings a stage", low=1)
    all_layers: bool = setting(True, "also protect the layers that every architecture uses")

    def stages_left(self, names: Sequence[str], has_alone: bool) -> int:
        """For one seed. Trials with plain SGD share their first stage."""
        plain = (not has_alone) + sum(name in (PLAIN, CONTROL) for name in names)
        return self.stages * (len(names) + (not has_alone)) - max(plain - 1, 0)


@dataclass(frozen=True)
class Scope(Section):
    """Which trials are reported. A resumed study may change it."""

    title = "study"
    methods: str = setting(
        "none,ogl,ogl-filter,di",
        f"all, or some of {', '.join(METHODS)}, with options as in di:alpha=0.1; "
        f"{CONTROL} is always added",
        metavar="A,B",
    )
    seeds: int = setting(5, "paired seeds", low=1)

    def names(self) -> list[str]:
        # A comma before a digit belongs to an option's number, as in di:alpha=0,1.
        listed = [name.strip() for name in re.split(r",(?!\d)", self.methods)]
        names = [one for name in listed for one in (METHODS if name == "all" else [name])]
        return list(dict.fromkeys([*[PLAIN] * (PLAIN in names), CONTROL, *names]))


class Contender(NamedTuple):
    """One row of the study: a method with its options, and the factor on later stages' rate."""

    make: Callable[..., Method]
    rate: float = 1.0

    @classmethod
    def named(cls, name: str) -> Contender:
        """From `METHOD`, `METHOD:option=value:...` or the control's name."""
        if name == CONTROL:
            return cls(Method, CONTROL_RATE)
        method, *options = name.split(":")
        if method not in METHODS:
            known = ", ".join([*METHODS, CONTROL])
            raise InputError(f"--methods: {name!r} is unknown. Use all, or some of: {known}.")
        if not options and method == PLAIN:
            return cls(Method)
        return cls(configured("method", METHODS, method, " ".join(options)))


def overlapping(space: Space, design: Design, seed: int) -> list[Architecture]:
    """Distinct architectures, each a few mutations from the one before.

    Degenerate cells are left out: they have little to forget, and a change to a dead edge is none.
    """
    generator = seeded_generator(seed, "overlapping architectures")
    # One of nb201's 6 edges, or 4 of the 16 that a darts architecture uses.
    changes = design.changes or max(1, round(len(space.decisions) / 7))
    chain: list[Architecture] = []
    for _ in range(_ATTEMPTS * design.stages):
        drawn = chain[-1] if chain else space.sample(generator)
        for _ in range(changes if chain else 0):
            drawn = space.mutate(drawn, generator)
        if not is_degenerate(space, drawn) and space.encode(drawn) not in map(space.encode, chain):
            chain.append(drawn)
        if len(chain) == design.stages:
            return chain
    raise InputError(
        f"--stages {design.stages}: only {len(chain)} distinct neighbouring architectures were "
        "found in this space. Lower --stages, or try other --changes."
    )


class StagedTraining:
    """One seed's architectures, first weights and batches, which every method gets alike."""

    def __init__(
        self, setup: Setup, design: Design, seed: int, on_step: Callable[[], None]
    ) -> None:
        self._setup = setup.but(seed=seed)
        self._design = design
        self._on_step = on_step
        self.architectures = overlapping(setup.space, design, seed)

    def in_turn(self, entry: Contender) -> list[Point]:
        """Train each architecture for one stage."""
        method, first = self.new_method(entry), 0
        points = [self._point(method, 0)]
        if entry.make is Method:
            state, first_points = self._plain_first_stage
            self.trainer(method, 0).load_state_dict(deepcopy(state))
            points, first = points + first_points, 1
        for stage in range(first, len(self.architectures)):
            points += self._train(self.trainer(method, stage, entry.rate if stage else 1), stage)
        return points

    def alone(self) -> list[float]:
        """Each architecture's accuracy if its own stage is the only one, with plain SGD."""
        accuracies = [self._plain_first_stage[1][-1]["accuracy"][0]]
        for stage, architecture in enumerate(self.architectures[1:], 1):
            method = self.new_method(Contender(Method))
            for _ in self.trainer(method, stage).run():
                self._on_step()
            accuracies += self._accuracies(method, [architecture])
        return accuracies

    def new_method(self, entry: Contender) -> Method:
        setup, asked, every = self._setup, self._setup.settings.supernet, self._design.all_layers
        shared = setup.method_setup(
            asked, nesterov=False, rank=asked.rank, staged=True, all_layers=every
        )
        with seeded(setup.seed, "method"):
            return entry.make(setup.new_supernet(), setup.space, shared)

    def trainer(self, method: Method, stage: int, rate: float = 1.0) -> Trainer:
        setup, asked = self._setup, self._setup.settings.supernet
        seed = derive_seed(setup.seed, "stage", stage)
        feed = setup.inputs.feed(*setup.search_splits, asked.batch_size, None, seed)
        # A plain cosine, whatever the preset gives a search.
        recipe = Recipe(
            asked.recipe(feed.steps_per_epoch).steps, feed.steps_per_epoch, rate * asked.lr
        )
        sampler = FixedSampler(setup.space, setup.device, self.architectures[stage])
        return Trainer(
            sampler, method, recipe, feed, seed, cuda_graphs=setup.settings.run.cuda_graphs
        )

    @cached_property
    def _plain_first_stage(self) -> tuple[dict[str, Any], list[Point]]:
        """Plain SGD, the control and the first architecture alone all begin with these steps."""
        trainer = self.trainer(self.new_method(Contender(Method)), 0)
        points = self._train(trainer, 0)
        return trainer.state_dict(), points

    def _train(self, trainer: Trainer, stage: int) -> list[Point]:
        steps, count, points = trainer.recipe.steps, self._design.points, []
        due = {math.ceil(steps * part / count) for part in range(1, count + 1)}
        for _ in trainer.run():
            self._on_step()
            if trainer.index == steps:
                trainer.method.end_stage()
            if trainer.index in due:
                points.append(self._point(trainer.method, stage + trainer.index / steps))
        return points

    def _point(self, method: Method, stage: float) -> Point:
        return {
            "stage": stage,
            "accuracy": self._accuracies(method, self.architectures),
            "metrics": {name: float(value) for name, value in method.metrics().items()},
        }

    def _accuracies(self, method: Method, architectures: Sequence[Architecture]) -> list[float]:
        scorer = self._setup.scorer(method.model)
        accuracies = [scorer.score(architecture).accuracy for architecture in architectures]
        if any(map(math.isnan, accuracies)):
            raise DivergedError("The supernet's outputs are not finite.")
        return accuracies
