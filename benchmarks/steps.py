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
    Task,
    get_space,
    parse_architecture,
)
from ogl_ext.training import Inputs, Recipe, Trainer

SPACE, TASK, CPU = get_space("darts"), Task(10, 3, 32, 32), torch.device("cpu")
DROP_PATH, AUXILIARY = 0.2, 0.4


class Workload(NamedTuple):
    size: Size
    batch: int
    warmup: int
    steps: int
    search: bool

    def paths(self) -> list[Architecture]:
        if not self.search:
            return [parse_architecture("DARTS_V2")[1]] * self.steps
        generator = torch.Generator().manual_seed(0)
        return [SPACE.sample(generator) for _ in range(self.steps)]

    def network(self) -> Network:
        torch.manual_seed(0)
        if self.search:
            return SPACE.supernet(TASK, self.size)
        return SPACE.network(self.paths()[0], TASK, self.size, auxiliary=True)


WORKLOADS = {
    "search": Workload(Size(8, 16), batch=64, warmup=4, steps=12, search=True),
    "retrain": Workload(Size(20, 36), batch=96, warmup=1, steps=3, search=False),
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
    if compiled:  # cell by cell: equal cells then share their code, which saves minutes
        torch._dynamo.config.recompile_limit = len(network.cells)
        for cell in network.cells:
            cell.compile(dynamic=False)
    optimizer = torch.optim.SGD(network.parameters(), 0.025, momentum=0.9, weight_decay=3e-4)
    images = torch.randn(workload.batch, 3, 32, 32).to(device, memory_format=layout)
    labels = torch.randint(10, (workload.batch,), device=device)
    drop_path = None if workload.search else DropPath(DROP_PATH)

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
    images = torch.randint(256, (1000, 3, 32, 32), dtype=torch.uint8)
    data = load_data(TensorDataset(images, torch.arange(1000) % 10), flip=True)
    feed = Inputs(data, device, channels_last).feed(
        data.train, data.valid, workload.batch, data.augmentation(), 0
    )
    network: Any = workload.network()
    network.to(
        device, memory_format=torch.channels_last if channels_last else torch.preserve_format
    )
    method = METHODS["ogl" if workload.search else "none"](
        network, SPACE, MethodSetup(backend="native")
    )
    drop_path = 0 if workload.search else DROP_PATH
    recipe = Recipe(10_000, feed.steps_per_epoch, 0.025, drop_path=drop_path, auxiliary=AUXILIARY)
    sampler = GivenPaths(SPACE, device) if workload.search else FixedSampler(SPACE, device, None)
    trainer = Trainer(sampler, method, recipe, feed, seed=0, cuda_graphs=graphs)
    trainer.index = 5000  # drop-path is off at the first step
    steps = trainer.run()

    def step(path: Architecture) -> None:
        sampler.architecture = path
        next(steps)

    return step
