"""The GPU's own time for one optimizer step on a sampled path, without the host's.

python benchmarks/device_time.py
"""

import argparse
from statistics import fmean

import torch
from optimizer import Contender, fresh_gradients, full_basis
from workloads import workload

from ogl_ext.kernels.bases import SlotShape


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rank", type=int, default=16)
    rank, load, times = parser.parse_args().rank, workload("one-path"), []
    start = [full_basis(size, SlotShape.of(size, rank).capacity, "cuda") for size in load.sizes]
    fused = Contender("fused", load, start, rank, "cuda")
    for active in load.active * 3:
        step = fused.prepared("step", fresh_gradients(load, active, "cuda"))
        before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(20_000_000)  # the host queues everything meanwhile
        before.record()
        step()
        after.record()
        after.synchronize()
        times.append(before.elapsed_time(after) * 1e3)
    print(f"{fmean(times[len(load.active) :]):.0f} µs")


if __name__ == "__main__":
    main()
