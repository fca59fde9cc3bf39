"""What the benchmarks of search quality share: searches that are kept, and tables over seeds."""

import argparse
import csv
import json
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from ogl_ext import run_search
from ogl_ext.spaces import Architecture, Space, parse_architecture
from ogl_ext.studies.truth import sample_listed

Figures = dict[str, float]
Truth = dict[Architecture, float]
# Designs are compared on the even rows, so the odd ones are left for the figures that we report.
ROWS = {"even": slice(0, None, 2), "odd": slice(1, None, 2), "all": slice(None)}
TIMING_SECONDS = 20  # for a latency: longer than the busy spells of a shared machine


def common_parser(description: str, seeds: list[int]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("--out", type=Path, required=True, help="finished work in it is reused")
    parser.add_argument("--seeds", type=int, nargs="+", default=seeds)
    parser.add_argument("--workers", type=int, help="searches at a time, each on one thread")
    return parser


def add_table_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--images", type=Path, required=True)
    parser.add_argument("--truth", type=Path, required=True, help="architecture,accuracy")
    parser.add_argument("--space", default="nb201")
    parser.add_argument("--rows", choices=("odd", "even"), default="odd", help="counted from 0")
    parser.add_argument("--cells", type=int, default=400, help="architectures behind each tau")


def read_rows(table: Path, space: Space, rows: str) -> Truth:
    with table.open(newline="", encoding="utf-8-sig") as file:
        chosen = list(csv.DictReader(file))[ROWS[rows]]
    return {parse_architecture(r["architecture"], space)[1]: float(r["accuracy"]) for r in chosen}


def judged_cells(arguments: argparse.Namespace, space: Space, seed: int) -> Truth:
    listed = read_rows(arguments.truth, space, arguments.rows)
    return {cell: listed[cell] for cell in sample_listed(listed, space, arguments.cells, seed)}


def search(run: Path, **settings: Any) -> Path:
    """A default search but for `settings`. It never sees a table."""
    if not (run / "result.json").exists():
        run.mkdir(parents=True, exist_ok=True)
        run_search(out=run, resume=True, quiet=True, **settings)
        print(f"{time.strftime('%X')} finished {run}", flush=True)
    return run


def kept(file: Path, measure: Callable[[], Figures]) -> Figures:
    if not file.exists():
        file.write_text(json.dumps(measure()))
    return json.loads(file.read_text())


def run_all[T](jobs: Sequence[Callable[[], T]], workers: int | None) -> list[T]:
    if workers is None:
        return [job() for job in jobs]
    with ProcessPoolExecutor(workers, get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        return [future.result() for future in list(map(pool.submit, jobs))]


def print_table(columns: Mapping[str, Sequence[Figures]]) -> None:
    """Each cell is the mean over seeds, and then each seed's value."""

    def cell(name: str, runs: Sequence[Figures]) -> str:
        values = [run[name] for run in runs if name in run]
        form = "{:.2f}" if values and values[0] > 1 else "{:.3f}"
        each = ", ".join(map(form.format, values))
        return f"{form.format(fmean(values))} ({each})" if values else ""

    print(f"\n| | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
    for name in dict.fromkeys(name for runs in columns.values() for name in runs[0]):
        print(f"| {name} | {' | '.join(cell(name, runs) for runs in columns.values())} |")
