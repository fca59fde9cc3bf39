"""`ogl info`."""

import argparse
import json

import torch

from ogl_ext.engine.display import Display
from ogl_ext.engine.record import versions
from ogl_ext.kernels import backend_info
from ogl_ext.training import resolve_device


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--device", default="auto", help="auto (default), cpu, cuda or cuda:N")


def run(arguments: argparse.Namespace) -> None:
    device = resolve_device(arguments.device)
    kernels = backend_info(device)
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    threads = torch.get_num_threads()
    if arguments.json:
        machine = {"device": str(device), "threads": threads, "gpus": gpus}
        print(json.dumps(kernels | machine | {"versions": versions()}, indent=2))
        return
    rows = {
        "Versions": ", ".join(f"{name} {version}" for name, version in versions().items()),
        "Device": f"{device}, {threads} threads",
        "GPUs": ", ".join(gpus) or "none that torch can use",
        "Built": ", ".join(kernels["built"]) or "nothing",
        "CUDA absent": kernels["built"] and kernels["cuda_absent"],  # else the next row says it
        "Back end": f"{kernels['backend']}: {kernels['reason']}",
        "Vector code": kernels["instruction_set"],
        "Binary": kernels["binary"],
    }
    Display().table("ogl_ext", {name: value for name, value in rows.items() if value})
