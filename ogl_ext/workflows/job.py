"""A search or retraining with everything resolved: its settings, data, space and device."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

from ogl_ext.data import Augmentation, Data, Preprocessing, Split, load_data
from ogl_ext.data.readers import DataSource
from ogl_ext.data.readers.named import NAMES
from ogl_ext.errors import InputError
from ogl_ext.kernels import resolve_backend
from ogl_ext.layers import set_backend
from ogl_ext.spaces import Architecture, Network, Size, Space, Task
from ogl_ext.spaces.alignment import align_options
from ogl_ext.spaces.darts_network import DartsNetwork
from ogl_ext.training import Group, Inputs, Scorer, seeded
from ogl_ext.workflows.display import Advance, Display
from ogl_ext.workflows.presets import PRESETS, before_loading, override
from ogl_ext.workflows.settings import Settings, flag

# Stands in the settings for a Python object, which only the caller can supply again.
PYTHON_OBJECT = "<Python object>"


@dataclass(frozen=True, eq=False)
class Job:
    settings: Settings
    data: Data
    space: Space
    device: torch.device
    backend: str  # the one in use: cpu, cuda or torch
    group: Group

    @property
    def task(self) -> Task:
        return _task(self.data)

    @property
    def supernet_size(self) -> Size:
        cells, channels = self.settings.cells, self.settings.channels
        published = self.space.search_size
        return Size(cells or published.cells, channels or published.channels)

    @property
    def network_size(self) -> Size:
        cells, channels = self.settings.retrain_cells, self.settings.retrain_channels
        published = self.space.default_size(self.task)
        return Size(cells or published.cells, channels or published.channels)

    @property
    def backend_request(self) -> str:
        """What to ask of optimizers and layers, so that a fallback is warned of only once."""
        return "torch" if self.backend == "torch" else self.settings.backend

    @cached_property
    def inputs(self) -> Inputs:
        return Inputs(self.data, self.device, self.settings.channels_last)

    @cached_property
    def halved_inputs(self) -> Inputs:
        return Inputs(self.data, self.device, self.settings.channels_last, halved=True)

    @property
    def supernet_inputs(self) -> Inputs:
        return self.halved_inputs if self.settings.half_resolution else self.inputs

    @cached_property
    def search_splits(self) -> tuple[Split, Split]:
        """The images that the supernet trains on, and those that architectures are scored on."""
        train, valid = self.data.train, self.data.valid
        return (train + valid).halves() if self.settings.half_split else (train, valid)

    @property
    def screen_images(self) -> int:
        """Validation images for every candidate: never more than the finalists get."""
        screen = self.settings.screen_images
        return min(screen, self.settings.final_images or screen)

    def augmentation(self, cutout: float = 0.0, shift: float | None = None) -> Augmentation:
        usual = self.data.augmentation()
        shift = 0.0 if usual.resized_crop else self.settings.shift if shift is None else shift
        reflect = self.settings.padding == "reflect"
        return replace(usual, shift=shift, cutout=cutout, fill=self.data.mean, reflect=reflect)

    def new_supernet(self) -> Network:
        self.space.check(self.task, self.supernet_size)
        with seeded(self.settings.seed, "supernet weights"):
            supernet = self.space.supernet(self.task, self.supernet_size)
        if self.settings.align:
            align_options(supernet)
        if self.settings.plain_pools and isinstance(supernet, DartsNetwork):
            supernet.remove_pool_norms()
        return self._placed(supernet)

    def new_network(self, architecture: Architecture) -> Network:
        auxiliary = self.settings.auxiliary > 0
        with seeded(self.settings.seed, "network weights"):
            network = self.space.network(architecture, self.task, self.network_size, auxiliary)
            return self._placed(network)

    def scorer(self, supernet: Network, images: int | None) -> Scorer:
        """Scores on the first `images` validation images, or on all."""
        (train, valid), batch_size = self.search_splits, self.settings.batch_size
        inputs = self.supernet_inputs
        return Scorer(
            supernet,
            inputs.calibration(train, batch_size, self.settings.calibration_batches),
            lambda start: inputs.evaluation(valid, batch_size, slice(start, images)),
            self.task.classes,
        )

    def takes_halved_images(self, architectures: Iterable[Architecture], size: Size) -> bool:
        """A user's network may fix its input size."""
        task = self.task
        images = torch.zeros(2, task.channels, task.height, task.width, device=self.device)
        try:
            with torch.no_grad(), seeded(0):
                for architecture in architectures:
                    network = self._placed(self.space.network(architecture, task, size))
                    network.eval()(functional.avg_pool2d(images, 2))
        except (RuntimeError, ValueError, AssertionError):
            return False
        return True

    def _placed(self, network: Network) -> Network:
        set_backend(network, self.backend_request)
        layout = torch.channels_last if self.settings.channels_last else torch.preserve_format
        return network.to(self.device, memory_format=layout)  # type: ignore[call-overload]


def prepare_job(
    given: Mapping[str, Any],
    space: Space,
    device: torch.device,
    display: Display,
    group: Group = Group(),  # noqa: B008 (immutable)
    datasets: Mapping[str, DataSource] | None = None,
) -> Job:
    """Read the data, and fill in from the preset every setting that is not in `given`.

    `datasets` holds the `data` and `test_data` that were passed as Python objects.
    """
    chosen = before_loading(given)
    backend = checked_backend(chosen, device)
    data = read_data(chosen, datasets or {}, display)
    preset = PRESETS[chosen.preset](space, _task(data), len(data.train), chosen)
    sources = {name: stored_source(getattr(chosen, name)) for name in ("data", "test_data")}
    values = override(preset | {"resized_crops": chosen.resized_crops, "flip": chosen.flip}, given)
    values.update(sources, reader_version=chosen.reader_version)
    settings = Settings(**values)
    searched = space.valid_only() if settings.valid_genotypes else space
    return Job(settings, data, searched, device, backend, group)


def checked_backend(chosen: Settings, device: torch.device) -> str:
    """The back end that will be used. Refuses settings that the device cannot serve."""
    for name in ("bf16", "channels_last"):
        if getattr(chosen, name) and device.type != "cuda":
            raise InputError(f"{flag(name)} is for CUDA, but the device is the CPU. Leave it out.")
    return resolve_backend(chosen.backend, device)


def _task(data: Data) -> Task:
    return Task(len(data.classes), data.channels, data.height, data.width)


def stored_source(source: str | None) -> str | None:
    """Paths are stored in full, so that the run can be reopened from any working folder."""
    if source is None or source == PYTHON_OBJECT or source in NAMES:
        return source
    return str(Path(source).expanduser().absolute())


def read_data(
    chosen: Settings,
    datasets: Mapping[str, DataSource],
    display: Display,
    like: Preprocessing | None = None,
) -> Data:
    """`load_data` as the settings ask for it, with progress bars."""
    sources = [datasets.get(name, getattr(chosen, name)) for name in ("data", "test_data")]
    if PYTHON_OBJECT in sources:
        raise InputError(
            "This run read a Dataset in Python. Pass it again there, or give the images as --data."
        )
    with ExitStack() as bar:
        shown: dict[tuple[str, int], Advance] = {}

        def progress(label: str, done: int, total: int) -> None:
            if (label, total) not in shown:
                bar.close()
                shown.clear()
                shown[label, total] = bar.enter_context(display.progress(label, total))
            shown[label, total](done)

        return load_data(
            sources[0],
            sources[1],
            chosen.image_size,
            flip=chosen.flip,
            resized_crops=chosen.resized_crops,
            progress=progress,
            like=like,
            class_level=chosen.class_level,
            reader_version=chosen.reader_version,
        )
