"""Memory and time of `optimizer.step()` at the supernet's size, and at ten times that.

python benchmarks/scale.py [--device cuda]
"""

import multiprocessing

import torch
from machine import new_parser, peak_bytes, seconds

from ogl_ext import OrthogonalSGD

SUPERNET = [
    repeats * (taps * channels + channels**2)
    for channels in (16, 16, 32, 32, 32, 64, 64, 64)
    for taps in (9, 25)
    for repeats in (1, 2)
] * 14
CASES = {
    "The supernet's slots": SUPERNET,
    "Ten times as many": SUPERNET * 10,
    "Each ten times as large": [10 * size for size in SUPERNET],
    "One slot of 2.5 million": [2_500_000],
    "One slot of 25 million": [25_000_000],
}


def report(name: str, rank: int, device: str, threads: int) -> None:
    torch.set_num_threads(threads)
    OrthogonalSGD([torch.zeros(8, device=device)])  # loads code, which is not what is measured
    sizes = CASES[name]
    gradients = torch.ones(sum(sizes), device=device)
    weights = [torch.ones(size, device=device) for size in sizes]
    for weight, gradient in zip(weights, gradients.split(sizes), strict=True):
        weight.grad = gradient
    before = peak_bytes(device)
    optimizer, times = OrthogonalSGD(weights, rank=rank, backend="native"), []
    for _ in range(rank + 5):  # the last ones have a full basis
        gradients.uniform_(-1, 1)
        times.append(seconds(optimizer.step, device))
    rest = peak_bytes(device) - before - optimizer.nbytes - gradients.nbytes  # less the momentum
    best = min(times[-4:])
    print(
        f"| {name} | {len(sizes):,} | {len(gradients):,} | {optimizer.nbytes / 1e6:,.0f} "
        f"| {rest / 1e6:.1f} | {best * 1e3:.1f} | {best / len(gradients) * 1e9:.1f} |",
        flush=True,
    )


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--rank", type=int, default=16)
    arguments = parser.parse_args()
    torch.optim.SGD([torch.zeros(1)])  # its lazy imports then happen once, before the forks
    print("| Case | Slots | Weights | Bases, MB | Other, MB | Step, ms | ns per weight |")
    print("|---" * 7 + "|", flush=True)
    for name in CASES:  # each in its own process, which has its own peak
        options = name, arguments.rank, arguments.device, arguments.threads
        process = multiprocessing.get_context("fork").Process(target=report, args=options)
        process.start()
        process.join()
        if process.exitcode:
            raise SystemExit(f"{name}: the measurement failed.")


if __name__ == "__main__":
    main()
