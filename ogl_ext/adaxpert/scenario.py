"""Replays a growth scenario: adapts at every step, and compares with the alternatives."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ogl_ext.adaxpert import plots
from ogl_ext.adaxpert.adjustment import adjust
from ogl_ext.adaxpert.call import Caller
from ogl_ext.adaxpert.condition import Survey, measure_change, observe, sample
from ogl_ext.adaxpert.settings import LOCAL, SPACE, Options
from ogl_ext.adaxpert.stages import Scenario
from ogl_ext.adaxpert.work import Result, Work
from ogl_ext.data import Data
from ogl_ext.errors import InputError
from ogl_ext.runs import read_json, read_metrics, write_json
from ogl_ext.spaces import get_space
from ogl_ext.spaces.mobilenet import LARGEST, SMALLEST
from ogl_ext.training import seeded_generator
from ogl_ext.workflows.job import Job
from ogl_ext.workflows.retraining import retrain
from ogl_ext.workflows.session import Session
from ogl_ext.workflows.summary import build_result
from ogl_ext.workflows.supernet import load_supernet

FILE = "scenario.json"
_HISTOGRAMS = 6


def run_scenario(caller: Caller, scenario: Scenario, data: Data) -> Result:
    """Every piece has its own run folder, so repeating the command goes on where it stopped."""
    history = caller.history
    prepared = {size: caller.prepare(stage) for size, stage in scenario.stages(data).items()}
    plan = {
        "scenario": scenario.kind,
        "growth": list(prepared),
        "images": scenario.images,
        "start": get_space(SPACE).to_json(caller.start),
        "fingerprint": data.fingerprint,
        "given": {n: v for n, v in caller.given.items() if n not in (*LOCAL, "data", "test_data")},
    }
    with history.locked():
        _claim(history.path, plan, used=history.models > 0)
        steps = []
        for model, (size, (job, options)) in enumerate(prepared.items(), start=1):
            if history.models < model:
                caller.call(job, options, force=True)
            steps.append({"size": size} | _Step(caller, model, job, options).compare())
        sweep = _Step(caller, model, job, options).sweep(scenario.sweep)
        write_json(history.path / FILE, plan | {"steps": steps, "sweep": sweep})
        plots.plot_change(history.path / "change.png", scenario.kind, steps, options.threshold)
        plots.plot_accuracy(history.path / "accuracy.png", scenario.kind, steps)
        curves = [read_metrics(history.path / entry["folder"]) for entry in sweep]
        plots.plot_sweep(history.path / "sweep.png", sweep, curves)
        _plot_features(caller, scenario.kind, prepared)
    _print(caller, scenario.kind, steps)
    return read_json(history.path / "result.json")


def _claim(path: Path, plan: dict[str, Any], used: bool) -> None:
    if not used:
        write_json(path / FILE, plan)
        return
    stored = read_json(path / FILE) if (path / FILE).exists() else {}
    if any(stored.get(name) != value for name, value in plan.items()):
        raise InputError(
            f"{path} holds other models, or a scenario with other data or flags, and is never "
            "overwritten. Repeat the command that began it, or choose another --out."
        )


class _Step:
    """The comparisons for one of the history's models, on the data that it was built from."""

    def __init__(self, caller: Caller, model: int, job: Job, options: Options) -> None:
        self._caller, self._history = caller, caller.history
        self._model, self._job, self._options = model, job, options
        self._call = self._history.calls[model - 1]
        # Training is seeded, so one architecture need not be trained twice on the same data.
        self._trained = [self._call]

    def compare(self) -> dict[str, Any]:
        job, first = self._job, self._history.folder(1)
        images = self._options.check_images
        change = measure_change(job, self._caller.load(first, job), Survey.load(first), images)
        architectures = {
            "adaxpert": self._call["architecture"],
            "no-distance": self._without_distance(),
            "smallest": job.space.to_json(SMALLEST),
            "largest": job.space.to_json(LARGEST),
        }
        return {
            "train": len(job.data.train),
            "test": len(job.data.test),
            "from_previous": {name: self._call[name] for name in ("accuracy_drop", "distance")},
            "from_first": {"accuracy_drop": change.accuracy_drop, **change.distances},
            "models": {name: self._retrained(name, each) for name, each in architectures.items()},
        }

    def sweep(self, factors: tuple[float, ...]) -> list[dict[str, Any]]:
        """This step's adjustment again, for other values of λ."""
        own, entries = self._options.trade_off, []
        for value in sorted({own * factor for factor in (1, *factors)}):
            folder = self._history.folder(self._model)
            if value != own:
                earlier = self._history.folder(self._model - 1)
                folder = self._adjusted(f"lambda-{value:g}", value, earlier)
            finalists = read_json(folder / "finalists.json")["finalists"]
            chosen = next(entry for entry in finalists if entry["selected"])
            entries.append(
                {"trade_off": value, "folder": folder.relative_to(self._history.path).as_posix()}
                | {name: chosen[name] for name in ("architecture", "accuracy", "madds")}
            )
        return entries

    def _without_distance(self) -> Any:
        """This variant has its own line of architectures and controllers, on the same supernets."""
        name = "no-distance-controller"
        if self._model == 1:
            return self._call["architecture"]
        earlier = self._folder(name, -1) if self._model > 2 else self._history.folder(1)
        return read_json(self._adjusted(name, 0.0, earlier) / "architecture.json")["architecture"]

    def _adjusted(self, name: str, trade_off: float, earlier: Path) -> Path:
        options = replace(self._options, trade_off=trade_off)

        def work(session: Session) -> Result:
            session.display.line(f"Comparison: {name}", style="bold")
            supernet = load_supernet(self._history.folder(self._model), self._job)
            chosen = adjust(session, options, supernet, earlier, self._call["distance"])
            session.write_architecture(chosen["architecture"])
            return chosen

        folder = self._folder(name)
        Work(folder, self._job, options, self._caller.given).finish(work, self._caller.display)
        return folder

    def _retrained(self, name: str, architecture: Any) -> dict[str, Any]:
        job = self._job

        def work(session: Session) -> Result:
            session.display.line(f"Comparison: {name}", style="bold")
            session.write_architecture(architecture)
            parsed = job.space.from_json(architecture)
            return build_result(job, parsed, None, retrain(session, parsed), session.seconds)

        result = next((r for r in self._trained if r["architecture"] == architecture), None)
        if result is None:
            piece = Work(self._folder(name), job, self._options, self._caller.given, architecture)
            self._trained.append(result := piece.finish(work, self._caller.display))
        return {key: result[key] for key in ("architecture", "params", "madds", "test_accuracy")}

    def _folder(self, name: str, offset: int = 0) -> Path:
        return self._history.path / "comparisons" / f"{self._model + offset:03}-{name}"


def _plot_features(caller: Caller, kind: str, prepared: dict[int, tuple[Job, Options]]) -> None:
    """The first model's features on the first and the last data, in dimensions drawn at random."""
    sizes, features = list(prepared), {}
    for size in (sizes[0], sizes[-1]):
        job, options = prepared[size]
        model = caller.load(caller.history.folder(1), job)
        images = sample(job.data.train + job.data.valid, min(options.check_images, 10_000))
        rows = torch.cat([batch.cpu() for batch, _ in observe(job, model, images)])
        generator = seeded_generator(job.settings.seed, "histograms")
        shown = torch.randperm(rows.shape[1], generator=generator)[:_HISTOGRAMS].sort().values
        features[plots.size_name(kind, size)] = rows[:, shown].numpy()
    plots.plot_features(caller.history.path / "features.png", shown.tolist(), features)


def _print(caller: Caller, kind: str, steps: list[dict[str, Any]]) -> None:
    rows = {"": "".join(f"{plots.size_name(kind, step['size']):>18}" for step in steps)}
    for name, title in plots.MODELS.items():
        results = (step["models"][name] for step in steps)
        cells = (f"{r['test_accuracy']:.1%} {r['madds'] / 1e6:7.2f}M" for r in results)
        rows[title] = "".join(f"{cell:>18}" for cell in cells)
    caller.display.table("Test accuracy and multiply-adds", rows)
    caller.display.line(f"{FILE} and the plots are in {caller.history.path}")
