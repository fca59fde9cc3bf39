"""Times a search step and a retraining step on a GPU, against stock PyTorch and torch.compile.

    python benchmarks/gpu_step.py [--only search|retrain] [--no-compile] [--json FILE]

Each variant has a process of its own. They warm up together, and then take turns on the same paths.
Ours is the product's step: batch, augmentation, loss, clipping, the guard and the optimizer. The
stock variants get a ready batch and use `torch.optim.SGD`, with no clipping.
"""

import argparse
import json
import multiprocessing
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from statistics import median

import torch
from machine import seconds
from steps import WORKLOADS, StepFunction, Workload, our_step, stock_step

GPU, ROUNDS = torch.device("cuda", 0), 5
STEPS = {"search": 30, "retrain": 6}
VARIANTS = {
    "stock": partial(stock_step, layout=torch.contiguous_format),
    "stock, channels-last": partial(stock_step, layout=torch.channels_last),
    "torch.compile, channels-last": partial(stock_step, layout=torch.channels_last, compiled=True),
    "ogl_ext, no graphs": partial(our_step, graphs=False),
    "ogl_ext, channels-last": partial(our_step, channels_last=True),
    "ogl_ext": our_step,
}


@cache
def step_function(workload: Workload, variant: str) -> StepFunction:
    warnings.filterwarnings("error", "Training without CUDA graphs")
    return VARIANTS[variant](workload, device=GPU)  # type: ignore[operator]


def mean_step(workload: Workload, variant: str) -> float:
    """The host may run ahead of the GPU, as it does in training."""
    step, paths = step_function(workload, variant), workload.paths()
    return seconds(lambda: [step(path) for path in paths], "cuda") / len(paths)


def warm_up(workload: Workload, variant: str) -> float:
    """The seconds that the first pass over the paths takes beyond a later one."""
    first, second = (mean_step(workload, variant) for _ in range(2))
    return (first - second) * workload.steps


def compare(name: str, variants: list[str]) -> dict[str, float]:
    workload, context = (
        WORKLOADS[name]._replace(steps=STEPS[name]),
        multiprocessing.get_context("spawn"),
    )
    workers = {variant: ProcessPoolExecutor(1, context) for variant in variants}
    warming = {each: worker.submit(warm_up, workload, each) for each, worker in workers.items()}
    starts = {variant: future.result() for variant, future in warming.items()}
    times: dict[str, list[float]] = {variant: [] for variant in variants}
    for _ in range(ROUNDS):
        for variant, worker in workers.items():
            times[variant].append(worker.submit(mean_step, workload, variant).result())
    medians = {variant: median(each) for variant, each in times.items()}

    print(f"\n{name}: {workload.size}, batch {workload.batch}, median of {ROUNDS} rounds\n")
    print("| Variant | Step, ms | Range | Time against ours | Warm-up, s | Memory, GB |")
    print("|---" * 6 + "|")
    for variant, worker in workers.items():
        memory = worker.submit(torch.cuda.max_memory_reserved).result() / 1e9
        spread = f"{min(times[variant]) * 1e3:.1f} to {max(times[variant]) * 1e3:.1f}"
        ratio = medians[variant] / medians["ogl_ext"]
        cells = f"{medians[variant] * 1e3:.1f} | {spread} | {ratio:.2f} | {starts[variant]:.0f}"
        print(f"| {variant} | {cells} | {memory:.1f} |", flush=True)
        worker.shutdown()
    return medians


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=STEPS)
    parser.add_argument("--no-compile", action="store_true", help="compiling takes minutes")
    parser.add_argument("--json", type=Path, help="also write the seconds to this file")
    arguments, results = parser.parse_args(), {}
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for name in [arguments.only] if arguments.only else STEPS:
        compiles = name == "retrain" and not arguments.no_compile  # a new path would compile anew
        results[name] = compare(name, [v for v in VARIANTS if compiles or "compile" not in v])
    if arguments.json:
        arguments.json.write_text(json.dumps({"format_version": 1, "seconds": results}))


if __name__ == "__main__":
    main()
