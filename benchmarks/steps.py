"""The training steps that are timed: ours, and stock PyTorch's."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn import functional
from torch.utils.data import TensorDataset

from ogl_ext.data import load_data
from ogl_ext.layers import set_backend
from ogl_ext.methods import METHODS, MethodSetup
from ogl_ext.samplers import FixedSampler, Path, Sampler, Step
from ogl_ext.spaces import (
    Architecture,
    DropPath,
    Network,
    Size,
    Space,
    Task,
    get_space,
    parse_architecture,
)
from ogl_ext.spaces.pretrained import PretrainedSpace
from ogl_ext.training import Inputs, Recipe, Trainer

CPU, PHOTOS = torch.device("cpu"), Task(10, 3, 128, 128)
DROP_PATH, AUXILIARY = 0.2, 0.4


class Workload(NamedTuple):
    size: Size
    batch: int
    warmup: int
    steps: int
    search: bool
    space_name: str = "darts"
    task: Task = Task(10, 3, 32, 32)

    @property
    def space(self) -> Space[Any]:
        return get_space(self.space_name)

    @property
    def image(self) -> tuple[int, int, int]:
        return self.task.channels, self.task.height, self.task.width

    @property
    def drop_path(self) -> float:
        return DROP_PATH if self.space_name == "darts" and not self.search else 0

    def paths(self) -> list[Architecture]:
        space, generator = self.space, torch.Generator().manual_seed(0)
        if self.search:
            return [space.sample(generator) for _ in range(self.steps)]
        if self.space_name == "darts":
            return [parse_architecture("DARTS_V2")[1]] * self.steps
        if isinstance(space, PretrainedSpace):
            return [space.even_slices()[-1]] * self.steps  # the whole model
        return [space.sample(generator)] * self.steps

    def network(self) -> Network:
        torch.manual_seed(0)
        if self.search:
            return self.space.supernet(self.task, self.size)
        return self.space.network(self.paths()[0], self.task, self.size, auxiliary=True)


WORKLOADS = {
    "search": Workload(Size(8, 16), batch=64, warmup=4, steps=12, search=True),
    "retrain": Workload(Size(20, 36), batch=96, warmup=1, steps=3, search=False),
    "lite0": Workload(Size(1, 1), 32, 3, 12, False, "timm/efficientnet_lite0", PHOTOS),
    "mobilenet": Workload(Size(1, 16), 32, 3, 12, False, "mobilenet", PHOTOS),
    "choice": Workload(Size(1, 1), 32, 4, 12, True, "choice_space:factory", PHOTOS),
}
StepFunction = Callable[[Architecture], object]


class GivenPaths(Sampler):
    architecture: Architecture

    def sample(self, step: Step) -> Path:
        return Path(self.architecture)


def stock_step(
    workload: Workload,
    layout: torch.memory_format,
    device: torch.device = CPU,
    compiled: bool = False,
) -> StepFunction:
    network: Any = workload.network()
    network.to(device, memory_format=layout)
    set_backend(network, "torch")
    if compiled and workload.space_name != "darts":
        network.run = torch.compile(network.run, dynamic=False)
        network.embed = torch.compile(network.embed, dynamic=False)
    elif compiled:  # cell by cell: equal cells then share their code, which saves minutes
        torch._dynamo.config.recompile_limit = len(network.cells)
        for cell in network.cells:
            cell.compile(dynamic=False)
    optimizer = torch.optim.SGD(network.parameters(), 0.025, momentum=0.9, weight_decay=3e-4)
    images = torch.randn(workload.batch, *workload.image).to(device, memory_format=layout)
    labels = torch.randint(10, (workload.batch,), device=device)
    drop_path = DropPath(workload.drop_path) if workload.drop_path else None

    def step(path: Architecture) -> None:
        optimizer.zero_grad()
        logits, auxiliary = network.outputs(images, path, drop_path=drop_path)
        loss = functional.cross_entropy(logits, labels)
        if auxiliary is not None:
            loss = loss + AUXILIARY * functional.cross_entropy(auxiliary, labels)
        loss.backward()
        optimizer.step()

    return step


def our_step(
    workload: Workload, device: torch.device = CPU, graphs: bool = True, channels_last: bool = False
) -> StepFunction:
    images = torch.randint(256, (1000, *workload.image), dtype=torch.uint8)
    data = load_data(TensorDataset(images, torch.arange(1000) % 10), flip=True)
    feed = Inputs(data, device, channels_last).feed(
        data.train, data.valid, workload.batch, data.augmentation(), 0
    )
    network: Any = workload.network()
    network.to(
        device, memory_format=torch.channels_last if channels_last else torch.preserve_format
    )
    method = METHODS["ogl" if workload.search else "none"](
        network, workload.space, MethodSetup(backend="native", spare=0)
    )
    space, drop_path = workload.space, workload.drop_path
    recipe = Recipe(10_000, feed.steps_per_epoch, 0.025, drop_path=drop_path, auxiliary=AUXILIARY)
    sampler = GivenPaths(space, device) if workload.search else FixedSampler(space, device, None)
    trainer = Trainer(sampler, method, recipe, feed, seed=0, cuda_graphs=graphs)
    trainer.index = 5000  # drop-path is off at the first step
    steps = trainer.run()

    def step(path: Architecture) -> None:
        sampler.architecture = path
        next(steps)

    return step
