"""The fused kernels against plain torch, each beside its floor.

    python benchmarks/optimizer.py [--device cuda] [--workloads one-path] [--ranks 16]
                                   [--optimizers adamw] [--spare 0]

All contenders start from the same full bases and take turns on the same fresh gradients. A figure
is the best of the rounds for each set of active slots, averaged over those sets.
"""

import itertools
import json
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from machine import Roofline, new_parser, seconds
from torch import Tensor
from torch_baselines import BatchedSpace, LoopSpace, TorchAdamW, TorchSGD
from workloads import WORKLOADS, Workload, workload

from ogl_ext import OrthogonalAdamW, OrthogonalSGD
from ogl_ext.kernels.bases import SlotShape

# The fused optimizer, its baseline, and their settings.
OPTIMIZERS: dict[str, tuple[Any, Any, dict[str, Any]]] = {
    "sgd": (OrthogonalSGD, TorchSGD, {"lr": 0.025, "momentum": 0.9, "weight_decay": 3e-4}),
    "adamw": (
        OrthogonalAdamW,
        TorchAdamW,
        {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 1e-2},
    ),
}
# Arithmetic operations per entry of a basis.
FLOPS = {"project": 4, "update": 6, "project + update": 10, "step": 10}


def full_basis(size: int, count: int, device: str) -> tuple[Tensor, Tensor]:
    """Rows with disjoint supports, and so orthogonal, with energies like a gradient's."""
    rows, columns = torch.zeros(count, size, device=device), torch.arange(size, device=device)
    rows[columns % count, columns] = torch.randn(size, device=device)
    rows /= rows.norm(dim=1, keepdim=True)
    return rows, size * torch.linspace(3, 0.9, count, device=device)


class Contender:
    """One implementation, with its own weights."""

    def __init__(
        self,
        name: str,
        load: Workload,
        start: list,
        rank: int,
        device: str,
        optimizer: str = "sgd",
        spare: int | None = None,
    ) -> None:
        fused, baseline, settings = OPTIMIZERS[optimizer]
        self.slots = [[torch.zeros(shape, device=device) for shape in slot] for slot in load.slots]
        self.plain = [torch.zeros(shape, device=device) for shape in load.plain]
        self.weights = [weight for slot in [*self.slots, self.plain] for weight in slot]
        self.space: Any
        self.optimizer: Any
        if name == "fused":
            self.optimizer = fused(
                self.weights, rank=rank, slots=self.slots, backend="native", spare=spare, **settings
            )
            self.space = self.optimizer.space
            for slot, (rows, energies) in enumerate(start):
                self.space._bases.store(slot, rows, energies)
        else:  # without the spare directions that the kernels track at low ranks
            limits = [SlotShape.of(size, rank).limit for size in load.sizes]
            kept = [(rows[:k], values[:k]) for (rows, values), k in zip(start, limits, strict=True)]
            self.space = {"loop": LoopSpace, "batched": BatchedSpace}[name](kept)
            self.optimizer = baseline(self.slots, self.plain, self.space, settings)

    def prepared(self, operation: str, fresh: list) -> Callable[[], object]:
        """The call to time, on copies of the fresh gradients."""
        vectors = [None if vector is None else vector.clone() for vector in fresh]
        if operation == "step":
            for slot, vector in zip(self.slots, vectors, strict=True):
                parts = [] if vector is None else vector.split([w.numel() for w in slot])
                for index, weight in enumerate(slot):
                    weight.grad = parts[index].view(weight.shape).clone() if parts else None
            for weight in self.plain:
                weight.grad = torch.ones_like(weight)
            return self.optimizer.step
        if operation == "project + update":
            return lambda: (self.space.project_(vectors), self.space.update(fresh))
        return partial(
            self.space.project_ if operation == "project" else self.space.update, vectors
        )


def fresh_gradients(load: Workload, active: list[int], device: str) -> list[Tensor | None]:
    chosen = set(active)
    sizes = enumerate(load.sizes)
    return [torch.randn(size, device=device) if i in chosen else None for i, size in sizes]


def check_agreement(contenders: list[Contender], load: Workload, device: str, steps: int) -> None:
    for _ in range(steps):
        fresh = fresh_gradients(load, load.active[0], device)
        for contender in contenders:
            contender.prepared("step", fresh)()
    fused, *others = (torch.cat([w.view(-1) for w in each.weights]) for each in contenders)
    for other in others:
        if not (other - fused).norm() < 1e-4 * fused.norm():
            raise RuntimeError("the contenders do not compute the same step")


def measure(
    load: Workload, optimizer: str, rank: int, arguments: Namespace, roofline: Roofline
) -> Iterator[dict[str, Any]]:
    device, spare = arguments.device, arguments.spare
    shapes = [SlotShape.of(size, rank, spare) for size in load.sizes]
    start = [full_basis(shape.size, shape.capacity, device) for shape in shapes]
    contenders = {
        n: Contender(n, load, start, rank, device, optimizer, spare)
        for n in ("fused", "loop", "batched")
    }
    del start
    # A second step shows the updated bases, which agree only where no spare directions are kept.
    has_spare = any(shape.capacity > shape.limit == rank for shape in shapes)
    check_agreement(list(contenders.values()), load, device, steps=1 if has_spare else 2)
    weights = fmean(sum(shapes[i].size for i in active) for active in load.active)
    entries = fmean(sum(shapes[i].size * shapes[i].limit for i in a) for a in load.active)
    # The operations on the bases alone are the same under both optimizers.
    for operation in FLOPS if optimizer == "sgd" else ["step"]:
        times: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
        for _ in range(arguments.rounds):
            gradients = [fresh_gradients(load, active, device) for active in load.active]
            for name, contender in contenders.items():
                for index, fresh in enumerate(gradients):
                    times[name][index].append(seconds(contender.prepared(operation, fresh), device))
        read = entries
        if operation == "step":  # also gradients, weights and one or two moments
            read += (3 if optimizer == "sgd" else 4) * (
                weights + sum(shape.numel() for shape in load.plain)
            )
        best = {name: fmean(map(min, each.values())) for name, each in times.items()}
        floor = roofline.floor(read, FLOPS[operation] * entries)
        yield {"optimizer": optimizer, "operation": operation, "floor": floor} | best


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--optimizers", nargs="+", choices=OPTIMIZERS, default=list(OPTIMIZERS))
    parser.add_argument("--ranks", nargs="+", type=int, default=[4, 16, 64])
    parser.add_argument("--spare", type=int, help="rows tracked beyond the rank")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", type=Path, help="also write the rows to this file")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)
    roofline, rows = Roofline.measure(arguments.device), []
    print(f"{arguments.device}, {arguments.threads} threads: {roofline}. Times are in ms.\n")
    print("| Workload | Rank | Operation | Loop | Batched | Fused | Floor | Speed-up | / floor |")
    print("|---" * 9 + "|")
    for name in arguments.workloads:
        load = workload(name)
        for rank, optimizer in itertools.product(arguments.ranks, arguments.optimizers):
            for row in measure(load, optimizer, rank, arguments, roofline):
                speed_up = min(row["loop"], row["batched"]) / row["fused"]
                rows.append({"workload": name, "rank": rank, "speed_up": speed_up} | row)
                times = [f"{row[key] * 1e3:.2f}" for key in ("loop", "batched", "fused", "floor")]
                ratios = [f"{speed_up:.1f}", f"{row['fused'] / row['floor']:.1f}"]
                operation = row["operation"] if optimizer == "sgd" else "AdamW step"
                cells = [name, str(rank), operation, *times, *ratios]
                print(f"| {' | '.join(cells)} |", flush=True)
    if arguments.json:
        arguments.json.write_text(json.dumps({"format_version": 1, "rows": rows}))


if __name__ == "__main__":
    main()
