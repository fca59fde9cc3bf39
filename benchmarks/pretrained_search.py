"""`search --pretrained` under a limit and a budget: its accuracy, and whether it kept both.

    python benchmarks/pretrained_search.py --data photos --weights lite0.safetensors \\
        --out runs/sliced --max-params 200000 --minutes 10

Further flags go to `ogl search`. It runs as a command, so that its time includes Python's start.
"""

import argparse
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import searches
from searches import TIMING_SECONDS, Figures

from ogl_ext.deploy import export_int8, export_onnx
from ogl_ext.deploy.latency import latency_ms
from ogl_ext.runs import read_json


def measure(arguments: argparse.Namespace, flags: list[str], run: Path, seed: int) -> Figures:
    command = [sys.executable, "-m", "ogl_ext.search", "--pretrained", "--flip", "--quiet"]
    start = time.monotonic()
    subprocess.run([*command, "--out", str(run), "--seed", str(seed), *flags], check=True)
    figures = {"Minutes": (time.monotonic() - start) / 60}
    result = read_json(run / "result.json")
    for model in result.get("frontier", [result | {"path": "."}]):
        folder, name = run / model["path"], "" if model["path"] == "." else f", {model['path']}"
        export_onnx(folder, folder / "model.onnx")
        figures |= {
            f"Parameters{name}": model["params"],
            f"Latency of the export in ms{name}": latency_ms(folder / "model.onnx", TIMING_SECONDS),
            f"Validation accuracy{name}": model["valid_accuracy"],
        }
        if not arguments.tuning:
            figures[f"Test accuracy{name}"] = model["test_accuracy"]
    if not arguments.tuning:
        both = export_int8(run, run / "int8.onnx")
        figures |= {
            "Test accuracy in int8": both["int8"]["accuracy"],
            "Latency in int8, ms": both["int8"]["latency_ms"],
            "Size of the float file, kB": both["float"]["bytes"] / 1000,
            "Size in int8, as a share": both["int8"]["bytes"] / both["float"]["bytes"],
        }
    return figures | {"Validation accuracy in the supernet": result["supernet_accuracy"]}


def main() -> None:
    parser = searches.common_parser(__doc__, seeds=[31, 32, 33])
    parser.add_argument("--tuning", action="store_true", help="leave out the test accuracy")
    parser.allow_abbrev = False
    arguments, flags = parser.parse_known_args()
    runs = {seed: arguments.out / f"seed{seed}" for seed in arguments.seeds}
    figures = [
        searches.kept(run / "figures.json", partial(measure, arguments, flags, run, seed))
        for seed, run in runs.items()
    ]
    searches.print_table({arguments.out.name: figures})


if __name__ == "__main__":
    main()
