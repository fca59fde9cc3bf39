"""The optimizer's share of a search step on the paper's supernet (batch 64, 32×32 images).

python benchmarks/optimizer_share.py [--device cuda] [--backend torch]
"""

import torch
from machine import new_parser, now
from torch.nn import functional

from ogl_ext.methods import METHODS, MethodSetup
from ogl_ext.spaces import Size, Task, get_space

WARM_UP = 5


def measure(name: str, rank: int, backend: str, device: str, steps: int) -> tuple[float, float]:
    """The mean seconds of `optimizer.step()`, and of the whole training step."""
    torch.manual_seed(0)
    space, generator = get_space("darts"), torch.Generator().manual_seed(0)
    model = space.supernet(Task(10, 3, 32, 32), Size(8, 16)).to(device)
    optimizer = METHODS[name](model, space, MethodSetup(rank=rank, backend=backend)).optimizer
    optimizer.param_groups[0]["lr"] = 0.001
    images = torch.randn(64, 3, 32, 32, device=device)
    labels = torch.randint(10, (64,), device=device)

    # As in mid-search, every basis is full and the filters are refreshed at different steps.
    slots = model.slots()
    for round_ in range(30):
        for index, slot in enumerate(slots):
            for weight in slot:
                weight.grad = torch.randn_like(weight) / 100 if round_ >= index % 20 else None
        optimizer.step()

    inside = whole = 0.0
    for step in range(WARM_UP + steps):
        start = now(device)
        optimizer.zero_grad()
        functional.cross_entropy(model(images, space.sample(generator)), labels).backward()
        middle = now(device)
        optimizer.step()
        end = now(device)
        if step >= WARM_UP:
            inside, whole = inside + end - middle, whole + end - start
    return inside / steps, whole / steps


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--backend", default="native", choices=["native", "torch"])
    parser.add_argument("--methods", nargs="+", default=["none", "ogl", "ogl-filter"])
    parser.add_argument("--rank", type=int, default=4)
    parser.add_argument("--steps", type=int, default=20)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    print("| Method | Optimizer, ms | Training step, ms | Share |\n|---|---|---|---|")
    for name in arguments.methods:
        inside, whole = measure(
            name, arguments.rank, arguments.backend, arguments.device, arguments.steps
        )
        print(f"| `{name}` | {inside * 1e3:.2f} | {whole * 1e3:.1f} | {inside / whole:.1%} |")


if __name__ == "__main__":
    main()
