"""All that a job computes with: its settings, data, space and device."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch.nn import functional

from ogl_ext.config.presets import task_of
from ogl_ext.config.settings import Settings, TrainingSettings
from ogl_ext.data import Augmentation, Data, Split
from ogl_ext.deploy.latency_estimate import LatencyEstimate
from ogl_ext.engine.display import Display
from ogl_ext.layers import set_backend
from ogl_ext.methods import MethodSetup
from ogl_ext.spaces import Architecture, Cost, Limits, Network, Size, Space, Task
from ogl_ext.spaces.alignment import align_options
from ogl_ext.spaces.darts_network import DartsNetwork
from ogl_ext.training import Group, Inputs, Scorer, seeded

# A frontier's smallest model keeps this much, since a thinner one is seldom of any use.
_LEAST_FRONTIER_SHARE = 1 / 8
# Scoring keeps no activations, and on a GPU its time goes by the number of passes.
_GPU_SCORING_BATCHES = 4


@dataclass(frozen=True, eq=False)
class Setup:
    settings: Settings
    data: Data
    space: Space
    device: torch.device
    backend: str  # the one in use: cpu, cuda or torch
    group: Group
    display: Display
    latency: LatencyEstimate | None = None  # with --max-latency

    def but(self, **changes: Any) -> Self:
        """A copy with other values for these flags."""
        return replace(self, settings=self.settings.but(**changes))

    @property
    def seed(self) -> int:
        return self.settings.run.seed

    @property
    def task(self) -> Task:
        return task_of(self.data)

    @property
    def supernet_size(self) -> Size:
        return self.settings.supernet.size(self.space.search_size)

    @property
    def network_size(self) -> Size:
        return self.settings.retraining.size(self.space.default_size(self.task))

    @property
    def limits(self) -> Limits:
        asked = self.settings.selection
        bounds = asked.max_params, asked.max_madds, asked.max_skips
        limits = Limits(self.space, self.task, self.network_size, *bounds)
        return replace(limits, max_latency=asked.max_latency, latency=self.latency)

    @property
    def frontier_step(self) -> float:
        """The share of its cost above the smallest architecture's that a model leaves the next."""
        return max(0.5, _LEAST_FRONTIER_SHARE ** (1 / max(self.settings.selection.frontier - 1, 1)))

    @property
    def ladder(self) -> list[Limits]:
        """The limits, and then roughly those of a frontier's smaller models."""
        smaller = range(1, self.settings.selection.frontier)
        return [self.limits, *(self.limits.scaled(self.frontier_step**rung) for rung in smaller)]

    def cost(self, architecture: Architecture) -> Cost:
        """Of the network that would be retrained."""
        return self.space.cost(architecture, self.task, self.network_size)

    @property
    def backend_request(self) -> str:
        """What to ask of optimizers and layers, so that a fallback is warned of only once."""
        return "torch" if self.backend == "torch" else self.settings.run.backend

    @cached_property
    def inputs(self) -> Inputs:
        return Inputs(self.data, self.device, self.settings.run.channels_last)

    @cached_property
    def halved_inputs(self) -> Inputs:
        return Inputs(self.data, self.device, self.settings.run.channels_last, halved=True)

    @property
    def supernet_inputs(self) -> Inputs:
        return self.halved_inputs if self.settings.supernet.half_resolution else self.inputs

    @cached_property
    def search_splits(self) -> tuple[Split, Split]:
        """The images that the supernet trains on, and those that architectures are scored on."""
        train, valid = self.data.train, self.data.valid
        return (train + valid).halves() if self.settings.supernet.half_split else (train, valid)

    def describe_network(self, size: Size) -> dict[str, Any]:
        """What a file needs, besides an architecture, to say which network it means."""
        return {"space": self.settings.run.space, "task": asdict(self.task), "size": asdict(size)}

    def method_setup(self, asked: TrainingSettings, **more: Any) -> MethodSetup:
        usual = MethodSetup(weight_decay=asked.weight_decay, nesterov=asked.nesterov)
        return replace(usual, optimizer=asked.optimizer, backend=self.backend_request, **more)

    def augmentation(self, cutout: float = 0.0, shift: float | None = None) -> Augmentation:
        usual, asked = self.data.augmentation(), self.settings.augmentation
        shift = 0.0 if usual.resized_crop else asked.shift if shift is None else shift
        reflect = asked.padding == "reflect"
        return replace(usual, shift=shift, cutout=cutout, fill=self.data.mean, reflect=reflect)

    def new_supernet(self) -> Network:
        self.space.check(self.task, self.supernet_size)
        with seeded(self.seed, "supernet weights"):
            supernet = self.space.supernet(self.task, self.supernet_size)
        if self.settings.supernet.align:
            align_options(supernet)
        if self.settings.supernet.plain_pools and isinstance(supernet, DartsNetwork):
            supernet.remove_pool_norms()
        return self._placed(supernet)

    def new_network(self, architecture: Architecture) -> Network:
        auxiliary = self.settings.retraining.auxiliary > 0
        with seeded(self.seed, "network weights"):
            network = self.space.network(architecture, self.task, self.network_size, auxiliary)
            return self._placed(network)

    def scorer(self, supernet: Network, stop: int | None = None, start: int = 0) -> Scorer:
        """Scores on the validation images from `start` to `stop`; by default, the finalists'."""
        valid, batch_size = self.search_splits[1], self.settings.supernet.batch_size
        if self.device.type == "cuda":
            batch_size *= _GPU_SCORING_BATCHES
        inputs, stop = self.supernet_inputs, stop or self.settings.selection.final_images
        return Scorer(
            supernet,
            [images.clone() for images in self._calibration],  # a user's stem may work in place
            lambda skip: inputs.evaluation(valid, batch_size, slice(start + skip, stop)),
            self.task.classes,
        )

    def screening_scorer(self, supernet: Network) -> Scorer:
        """Scores on the images that every candidate gets: never more than the finalists get."""
        screen, final = self.settings.selection.screen_images, self.settings.selection.final_images
        return self.scorer(supernet, min(screen, final or screen))

    def takes_halved_images(self, architectures: Iterable[Architecture], size: Size) -> bool:
        """A user's network may fix its input size."""
        task = self.task
        images = torch.zeros(2, task.channels, task.height, task.width, device=self.device)
        try:
            with torch.no_grad(), seeded(0):
                for architecture in architectures:
                    network = self._placed(self.space.network(architecture, task, size))
                    network.eval()(functional.avg_pool2d(images, 2))
        except torch.OutOfMemoryError:
            raise
        except RuntimeError, ValueError, AssertionError:
            return False
        return True

    @cached_property
    def _calibration(self) -> list[torch.Tensor]:
        sizes = self.settings.supernet.batch_size, self.settings.selection.calibration_batches
        return self.supernet_inputs.calibration(self.search_splits[0], *sizes)

    def _placed(self, network: Network) -> Network:
        set_backend(network, self.backend_request)
        layout = torch.channels_last if self.settings.run.channels_last else torch.preserve_format
        return network.to(self.device, memory_format=layout)  # type: ignore[call-overload]
