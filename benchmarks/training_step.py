"""Times a whole search step and a whole retraining step against stock eager PyTorch.

    python benchmarks/training_step.py [--only search|retrain] [--threads 2]

Each variant has a process of its own, so that its peak memory is its own, and they take turns on
the same paths. Ours is the product's step: batch, augmentation, loss, clipping and optimizer.
The stock variants get a ready batch and use `torch.optim.SGD`, with no clipping.
"""

import argparse
import multiprocessing
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from statistics import mean
from typing import NamedTuple

import torch
from machine import peak_bytes, seconds
from torch import Tensor, nn
from torch.nn import functional
from torch.profiler import profile, record_function
from torch.utils.data import TensorDataset

from ogl_ext.data import load_data
from ogl_ext.kernels import native
from ogl_ext.layers import set_backend
from ogl_ext.methods import METHODS, MethodSetup
from ogl_ext.samplers import FixedSampler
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
VARIANTS = ("stock", "stock, channels-last", "ogl_ext")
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


def stock_step(workload: Workload, layout: torch.memory_format) -> StepFunction:
    network = workload.network().to(memory_format=layout)
    set_backend(network, "torch")
    optimizer = torch.optim.SGD(network.parameters(), 0.025, momentum=0.9, weight_decay=3e-4)
    images = torch.randn(workload.batch, 3, 32, 32).contiguous(memory_format=layout)
    labels = torch.randint(10, (workload.batch,))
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


def our_step(workload: Workload) -> StepFunction:
    images = torch.randint(256, (1000, 3, 32, 32), dtype=torch.uint8)
    data = load_data(TensorDataset(images, torch.arange(1000) % 10), flip=True)
    feed = Inputs(data, CPU).feed(data.train, data.valid, workload.batch, data.augmentation(), 0)
    method = METHODS["ogl" if workload.search else "none"](
        workload.network(), SPACE, MethodSetup(backend="native")
    )
    drop_path = 0 if workload.search else DROP_PATH
    recipe = Recipe(1000, feed.steps_per_epoch, 0.025, drop_path=drop_path, auxiliary=AUXILIARY)
    sampler = FixedSampler(SPACE, CPU, None)
    trainer = Trainer(sampler, method, recipe, feed, seed=0)
    trainer.index = 500  # drop-path is off at the first step
    steps = trainer.run()

    def step(path: Architecture) -> None:
        sampler.architecture = path
        next(steps)

    return step


@cache
def step_function(workload: Workload, variant: str) -> StepFunction:
    if variant == "ogl_ext":
        return our_step(workload)
    layout = torch.contiguous_format if variant == "stock" else torch.channels_last
    return stock_step(workload, layout)


def time_step(workload: Workload, variant: str, path: Architecture) -> float:
    step = step_function(workload, variant)
    return seconds(lambda: step(path), "cpu")


def breakdown(workload: Workload) -> dict[str, float]:
    """Mean seconds a step in each part of our step."""
    step = step_function(workload, "ogl_ext")
    with profile() as recorded, record_function("Python and the rest"):
        for path in workload.paths():
            step(path)
    parts: Counter[str] = Counter()
    names = {"_NativeCell": "Native forward", "_NativeCellBackward": "Native backward"}
    for event in recorded.key_averages():
        part = names.get(event.key, "Python and the rest")
        part = "Torch operations" if event.key.startswith("aten::") else part
        part = "Optimizer" if event.key.startswith("Optimizer.step") else part
        parts[part] += event.self_cpu_time_total / 1e6 / workload.steps
    return dict(sorted(parts.items()))


def forward_work(workload: Workload) -> tuple[float, float]:
    """Operations of a mean forward pass, and bytes if each fused unit reads and writes once."""
    network, counts = workload.network().eval(), Counter[str]()
    depthwise_outputs: list[Tensor] = []

    def count(layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        if isinstance(layer, nn.Conv2d):
            counts["operations"] += 2 * output.numel() * layer.weight[0].numel()
        if not (depthwise_outputs and depthwise_outputs.pop() is inputs[0]):
            counts["bytes"] += inputs[0].nbytes + output.nbytes
        if getattr(layer, "groups", 1) > 1:
            depthwise_outputs.append(output)

    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.MaxPool2d | nn.AvgPool2d):
            layer.register_forward_hook(count)
    set_backend(network, "torch")
    with torch.no_grad():
        for path in workload.paths():
            network(torch.zeros(1, 3, 32, 32), path)
    scale = workload.batch / workload.steps
    return counts["operations"] * scale, counts["bytes"] * scale


def machine_rates() -> tuple[float, float]:
    """The best arithmetic operations and bytes read from memory a second."""
    rounds, block = 10**7, torch.ones(2**26)
    operations = native().multiply_add(rounds)
    arithmetic = min(seconds(lambda: native().multiply_add(rounds), "cpu") for _ in range(5))
    reading = min(seconds(lambda: native().read_floats(block), "cpu") for _ in range(5))
    return operations / arithmetic, block.nbytes / reading


def compare(name: str, workload: Workload, threads: int) -> None:
    context = multiprocessing.get_context("spawn")
    workers = {
        variant: ProcessPoolExecutor(1, context, torch.set_num_threads, (threads,))
        for variant in VARIANTS
    }
    paths = workload.paths()
    times: dict[str, list[float]] = {variant: [] for variant in VARIANTS}
    for path in paths[: workload.warmup] + paths:
        for variant, worker in workers.items():
            times[variant].append(worker.submit(time_step, workload, variant, path).result())
    means = {variant: mean(each[workload.warmup :]) for variant, each in times.items()}

    print(f"\n{name}: {workload.size}, batch {workload.batch}, mean of {workload.steps} steps\n")
    print("| Variant | Step, ms | Time against ours | Peak memory, MB |\n|---|---|---|---|")
    for variant, worker in workers.items():
        ratio = means[variant] / means["ogl_ext"]
        memory = worker.submit(peak_bytes, "cpu").result() / 2**20
        print(f"| {variant} | {means[variant] * 1e3:.0f} | {ratio:.2f} | {memory:.0f} |")

    parts = workers["ogl_ext"].submit(breakdown, workload).result()
    for worker in workers.values():
        worker.shutdown()
    (operations, traffic), (rate, bandwidth) = forward_work(workload), machine_rates()
    print(f"\nFloors at {rate / 1e9:.0f} GFLOP/s and {bandwidth / 1e9:.0f} GB/s\n")
    print("| Part | ms | Arithmetic floor | Memory floor |\n|---|---|---|---|")
    for part, spent in parts.items():
        passes = {"Native forward": 1, "Native backward": 2}.get(part)
        floors = (operations / rate, traffic / bandwidth)
        cells = [f"{floor * passes * 1e3:.0f}" if passes else "" for floor in floors]
        print(f"| {part} | {spent * 1e3:.1f} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=WORKLOADS)
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    print(f"torch {torch.__version__}, {arguments.threads} threads, {native().current_isa()}")
    for name in [arguments.only] if arguments.only else WORKLOADS:
        compare(name, WORKLOADS[name], arguments.threads)


if __name__ == "__main__":
    main()
