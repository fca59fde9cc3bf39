"""Times whole training steps against the fastest ways to run stock PyTorch.

    python benchmarks/training_step.py [--only search lite0 ...] [--no-compile] [--threads 2]

Each variant has a process of its own, so that its peak memory is its own, and they take turns on
the same paths. Ours is the product's step: batch, augmentation, loss, clipping and optimizer.
The stock variants get a ready batch and use `torch.optim.SGD`, with no clipping. The tuned ones run
channels-last, with an allocator that keeps freed memory. Only fixed paths are compiled.
"""

import argparse
import multiprocessing
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache
from statistics import mean
from typing import NamedTuple

import torch
from machine import Roofline, keep_freed_memory, peak_bytes, seconds
from steps import WORKLOADS, StepFunction, Workload, our_step, stock_step
from torch import Tensor, nn
from torch.profiler import profile, record_function

from ogl_ext.kernels import native
from ogl_ext.layers import set_backend
from ogl_ext.spaces import (
    Architecture,
)

NARROW = "ogl_ext, AVX2"  # on a processor with AVX-512, this shows what the wider vectors add
VARIANTS = ("stock", "tuned", "tuned and compiled", NARROW, "ogl_ext")
# A process's threads spin for a while after its turn, and would take a core from the next.
PAUSE_SECONDS = 0.05


class Measured(NamedTuple):
    seconds: float
    peak_bytes: int
    parts: dict[str, float]


@cache
def step_function(workload: Workload, variant: str) -> StepFunction:
    if variant == NARROW:
        native().set_isa("avx2")
    if variant.startswith("ogl_ext"):
        return our_step(workload)
    if variant == "stock":
        return stock_step(workload, torch.contiguous_format)
    keep_freed_memory()
    return stock_step(workload, torch.channels_last, compiled=variant != "tuned")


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
            network(torch.zeros(1, *workload.image), path)
    scale = workload.batch / workload.steps
    return counts["operations"] * scale, counts["bytes"] * scale


def take_turns(workload: Workload, threads: int, variants: list[str]) -> dict[str, Measured]:
    context, paths = multiprocessing.get_context("spawn"), workload.paths()
    with ExitStack() as stack:
        workers = {
            variant: stack.enter_context(
                ProcessPoolExecutor(1, context, torch.set_num_threads, (threads,))
            )
            for variant in variants
        }
        times: dict[str, list[float]] = {variant: [] for variant in variants}
        for path in paths[: workload.warmup] + paths:
            for variant, worker in workers.items():
                time.sleep(PAUSE_SECONDS)
                times[variant].append(worker.submit(time_step, workload, variant, path).result())
        return {
            variant: Measured(
                mean(times[variant][workload.warmup :]),
                worker.submit(peak_bytes, "cpu").result(),
                worker.submit(breakdown, workload).result() if variant == "ogl_ext" else {},
            )
            for variant, worker in workers.items()
        }


def compare(name: str, workload: Workload, threads: int, variants: list[str]) -> None:
    measured: dict[str, Measured] = {}
    # Together, the variants of the retraining step would need 30 GB.
    for group in [[each] for each in variants] if name == "retrain" else [variants]:
        measured |= take_turns(workload, threads, group)
    ours = measured["ogl_ext"]

    print(f"\n{name}: batch {workload.batch}, mean of {workload.steps} steps\n")
    print("| Variant | Step, ms | Time against ours | Peak memory, MB |\n|---|---|---|---|")
    for variant, (step, peak, _) in measured.items():
        print(f"| {variant} | {step * 1e3:.0f} | {step / ours.seconds:.2f} | {peak / 2**20:.0f} |")

    (operations, traffic), (bandwidth, rate) = forward_work(workload), Roofline.measure("cpu")
    print(f"\nFloors at {rate / 1e9:.0f} GFLOP/s and {bandwidth / 1e9:.0f} GB/s\n")
    print("| Part | ms | Arithmetic floor | Memory floor |\n|---|---|---|---|")
    for part, spent in ours.parts.items():
        passes = {"Native forward": 1, "Native backward": 2}.get(part)
        floors = (operations / rate, traffic / bandwidth)
        cells = [f"{floor * passes * 1e3:.0f}" if passes else "" for floor in floors]
        print(f"| {part} | {spent * 1e3:.1f} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--no-compile", action="store_true", help="saves many minutes")
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    print(f"torch {torch.__version__}, {arguments.threads} threads, {native().current_isa()}")
    for name in arguments.only:
        compiles = not (arguments.no_compile or WORKLOADS[name].search)
        variants = [each for each in VARIANTS if compiles or "compiled" not in each]
        if native().current_isa() != "avx512":
            variants.remove(NARROW)
        compare(name, WORKLOADS[name], arguments.threads, variants)


if __name__ == "__main__":
    main()
