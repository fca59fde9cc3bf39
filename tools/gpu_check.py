"""Builds, tests, sanitizes and times the CUDA kernels on this machine's GPU, and prints one table.

    python tools/gpu_check.py

It needs no network: only nvcc, cmake, pybind11 and the package's test dependencies. It ends within
8 minutes, and leaves each stage's output in runs/gpu-check/.
"""

import argparse
import contextlib
import json
import os
import runpy
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
LOGS = ROOT / "runs" / "gpu-check"
BUDGET_SECONDS = 470
STEP_AIMS = {"search": {"stock": 3}, "retrain": {"stock": 2, "torch.compile, channels-last": 1}}
Verdict = tuple[bool, str]


def last_line(output: str) -> Verdict:
    return True, (output.strip().splitlines() or [""])[-1].strip("= ")


class Stage(NamedTuple):
    name: str
    command: list[str]
    seconds: int
    judge: Callable[[str], Verdict] = last_line


def tests_ran(output: str) -> Verdict:
    return " passed" in output, last_line(output)[1]


def speed_ups(_: str) -> Verdict:
    rows = json.loads((LOGS / "optimizer.json").read_text())["rows"]
    steps = [row for row in rows if row["operation"] == "step"]
    text = ", ".join("{optimizer} at rank {rank}: {speed_up:.0f}×".format(**row) for row in steps)
    return all(row["speed_up"] >= 30 for row in steps), f"{text}; 30× wanted"


def device_time(output: str) -> Verdict:
    text = last_line(output)[1]
    return float(text.split()[0]) < 100, text


def step_ratios(_: str) -> Verdict:
    ((name, seconds),) = json.loads((LOGS / "step.json").read_text())["seconds"].items()
    wanted = STEP_AIMS[name]
    ratios = {variant: seconds[variant] / seconds["ogl_ext"] for variant in wanted}
    text = "; ".join(f"{ratios[each]:.1f}× {each}, {wanted[each]}× wanted" for each in wanted)
    return all(ratios[each] >= wanted[each] for each in wanted), text


def searched(_: str) -> Verdict:
    result = json.loads((LOGS / "search" / "result.json").read_text())
    backend, accuracy = result["backend"], result["test_accuracy"]
    return backend == "cuda" and accuracy > 0.8, f"back end {backend}, accuracy {accuracy:.1%}"


def rounds(architecture: str) -> Iterator[list[Stage]]:
    """The stages of a round run side by side. Each that measures time has a round of its own."""

    def python(arguments: str, *paths: Path) -> list[str]:
        return [sys.executable, *arguments.split(), *map(str, paths)]

    yield [Stage("build", python("setup.py build_ext --inplace"), 150, lambda _: (True, ""))]
    nvcc = runpy.run_path(str(ROOT / "build_support" / "compilers.py"))["find_nvcc"]() or "nvcc"
    beside_nvcc = str(Path(nvcc).resolve().with_name("compute-sanitizer"))
    sanitizer = shutil.which("compute-sanitizer") or beside_nvcc
    pytest = "-m pytest -q --tb=short -m cuda python_tests/kernels python_tests/optim"
    few_tests = [*python(pytest), "-k", "steps_follow_float64 or follows_its_equations"]
    checking = [sanitizer, "--error-exitcode", "1", "--kernel-name", "kns=3ogl", "--tool"]
    search = "-m ogl_ext.search --device cuda --backend native --method ogl --steps 100"
    search += " --candidates 8 --retrain-epochs 10 --out"
    yield [
        Stage(
            "spills", python(f"tools/check_spills.py {architecture}"), 90, lambda _: (True, "none")
        ),
        Stage(
            "tests",
            python(f"{pytest} python_tests/training python_tests/replay python_tests/gpu -n 10"),
            90,
            tests_ran,
        ),
        Stage("install", python("-m pytest -q python_tests/test_build.py"), 90, tests_ran),
        Stage("memcheck", [*checking, "memcheck", *few_tests], 90),
        Stage("racecheck", [*checking, "racecheck", *few_tests], 90),
        Stage("search", python(search, LOGS / "search"), 90, searched),
    ]
    timing = "benchmarks/optimizer.py --device cuda --rounds 3 --workloads one-path --ranks 4 16"
    optimizer = python(f"{timing} --json", LOGS / "optimizer.json")
    yield [Stage("optimizer", optimizer, 60, speed_ups)]
    yield [Stage("device-time", python("benchmarks/device_time.py"), 40, device_time)]
    # Compiling is the slowest part, so it comes last and gets the time that is left.
    for name, seconds in (("search", 90), ("retrain", BUDGET_SECONDS)):
        command = python(f"benchmarks/gpu_step.py --only {name} --json", LOGS / "step.json")
        yield [Stage(f"{name}-step", command, seconds, step_ratios)]


def run(stage: Stage, seconds: float, environment: dict[str, str]) -> tuple[str, str]:
    """The stage's status and what it found."""
    log = LOGS / f"{stage.name}.log"
    if seconds < 1:
        return "FAILED", "no time was left"
    with log.open("w") as file:
        try:
            process = subprocess.Popen(
                stage.command,
                cwd=ROOT,
                env=environment,
                stdout=file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except FileNotFoundError:
            return "FAILED", f"{stage.command[0]} was not found"
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            return "FAILED", f"out of time; see {log.name}"
        finally:
            with contextlib.suppress(ProcessLookupError):  # compilers and other children too
                os.killpg(process.pid, signal.SIGKILL)
    if status != 0:
        return "FAILED", f"exit status {status}; see {log.name}"
    met, text = stage.judge(log.read_text())
    return "ok" if met else "MISSED", text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--skip", nargs="+", default=[], metavar="STAGE")
    skipped = parser.parse_args().skip
    deadline = time.monotonic() + BUDGET_SECONDS
    import torch

    if not torch.cuda.is_available():
        sys.exit("torch sees no GPU. Without one, run tools/sanitize.py and tools/check_spills.py.")
    major, minor = torch.cuda.get_device_capability()
    settings = {"OGL_CUDA": "1", "TORCH_CUDA_ARCH_LIST": f"{major}.{minor}"}
    environment = os.environ | settings | {"PYTHONPATH": str(ROOT)}
    shutil.rmtree(LOGS, ignore_errors=True)
    LOGS.mkdir(parents=True)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; logs are in {LOGS}\n")
    print("| Stage | Status | Seconds | Result |\n|---|---|---|---|")

    def report(stage: Stage) -> str:
        began = time.monotonic()
        status, text = run(stage, min(stage.seconds, deadline - began), environment)
        print(f"| {stage.name} | {status} | {time.monotonic() - began:.0f} | {text} |", flush=True)
        return status

    statuses: list[str] = []
    for stages in rounds(f"{major}{minor}"):
        with ThreadPoolExecutor(len(stages)) as pool:
            statuses += pool.map(report, [each for each in stages if each.name not in skipped])
    sys.exit(any(status != "ok" for status in statuses))


if __name__ == "__main__":
    main()
