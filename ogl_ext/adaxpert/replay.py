"""Replays a growth scenario: adapts at every step, and compares with the alternatives."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ogl_ext.adaxpert import plots
from ogl_ext.adaxpert.adjustment import adjust
from ogl_ext.adaxpert.call import Call
from ogl_ext.adaxpert.condition import Survey, measure_change, observe, sample
from ogl_ext.adaxpert.scenario import Scenario
from ogl_ext.config.settings import LOCAL, SOURCES
from ogl_ext.data import Data
from ogl_ext.engine.run import RESULT, Phase, Result
from ogl_ext.errors import InputError
from ogl_ext.phases.standalone import standalone_phases
from ogl_ext.runs import read_json, read_metrics, write_json
from ogl_ext.training import seeded_generator

SCENARIO_FILE = "scenario.json"
_HISTOGRAMS = 6


def replay(
    scenario: Scenario, data: Data, calls: Mapping[int, Call], adapt: Callable[[Call], object]
) -> Result:
    """Every piece has its own run folder, so repeating the command goes on where it stopped."""
    last, kind = list(calls.values())[-1], scenario.kind
    history, display = last.history, last.setup.display
    plan = {
        "scenario": kind,
        "growth": list(calls),
        "images": scenario.images,
        "start": last.setup.space.to_json(last.start),
        "fingerprint": data.fingerprint,
        "given": {name: v for name, v in last.given.items() if name not in (*LOCAL, *SOURCES)},
    }
    with history.locked():
        _claim(history.path, plan, used=history.models > 0)
        steps: list[dict[str, Any]] = []
        for model, (size, call) in enumerate(calls.items(), start=1):
            if history.models < model:
                adapt(call)
            steps.append({"size": size} | _Comparisons(call, model).of_models())
        sweep = _Comparisons(last, len(calls)).of_trade_offs(scenario.sweep)
        write_json(history.path / SCENARIO_FILE, plan | {"steps": steps, "sweep": sweep})
        plots.plot_change(history.path / "change.png", kind, steps, last.options.threshold)
        plots.plot_accuracy(history.path / "accuracy.png", kind, steps)
        curves = [read_metrics(history.path / entry["folder"]) for entry in sweep]
        plots.plot_sweep(history.path / "sweep.png", sweep, curves)
        _plot_features(history.path / "features.png", kind, calls)
    rows = [["", *(plots.size_name(kind, size) for size in calls)]]
    for name, title in plots.MODELS.items():
        results = (step["models"][name] for step in steps)
        rows.append(
            [title, *(f"{r['test_accuracy']:.1%} {r['madds'] / 1e6:.2f}M" for r in results)]
        )
    display.columns("Test accuracy and multiply-adds", rows)
    display.line(f"{SCENARIO_FILE} and the plots are in {history.path}")
    return read_json(history.path / RESULT)


def _claim(path: Path, plan: dict[str, Any], used: bool) -> None:
    if not used:
        write_json(path / SCENARIO_FILE, plan)
        return
    stored = read_json(path / SCENARIO_FILE) if (path / SCENARIO_FILE).exists() else {}
    if any(stored.get(name) != value for name, value in plan.items()):
        raise InputError(
            f"{path} holds other models, or a scenario with other data or flags, and is never "
            "overwritten. Repeat the command that began it, or choose another --out."
        )


class _Comparisons:
    """For one of the history's models, on the data that it was built from."""

    def __init__(self, call: Call, model: int) -> None:
        self._call, self._history, self._model = call, call.history, model
        self._built = self._history.calls[model - 1]
        # Training is seeded, so one architecture need not be trained twice on the same data.
        self._trained = [self._built]

    def of_models(self) -> dict[str, Any]:
        call, setup, first = self._call, self._call.setup, self._history.folder(1)
        images = call.options.check_images
        change = measure_change(setup, call.load_model(first), Survey.load(first), images)
        architectures = {
            "adaxpert": self._built["architecture"],
            "no-distance": self._without_distance(),
            "smallest": setup.space.to_json(setup.limits.smallest()),
            "largest": setup.space.to_json(setup.limits.largest()),
        }
        return {
            "train": len(setup.data.train),
            "test": len(setup.data.test),
            "from_previous": {name: self._built[name] for name in ("accuracy_drop", "distance")},
            "from_first": {"accuracy_drop": change.accuracy_drop, **change.distances},
            "models": {name: self._retrained(name, each) for name, each in architectures.items()},
        }

    def of_trade_offs(self, factors: tuple[float, ...]) -> list[dict[str, Any]]:
        """This step's adjustment again, for other values of λ."""
        own, entries = self._call.options.trade_off, []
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
            return self._built["architecture"]
        earlier = self._folder(name, -1) if self._model > 2 else self._history.folder(1)
        return read_json(self._adjusted(name, 0.0, earlier) / RESULT)["architecture"]

    def _adjusted(self, name: str, trade_off: float, earlier: Path) -> Path:
        call = replace(self._call, options=replace(self._call.options, trade_off=trade_off))
        own, distance = self._history.folder(self._model), self._built["distance"]
        phases: dict[str, Phase] = {
            "selection": lambda run: adjust(run, call.options, own, earlier, distance),
            "result": lambda run: run.write_json(RESULT, run.state["selected"]),
        }
        call.complete(self._folder(name), phases, title=f"Comparison: {name}")
        return self._folder(name)

    def _retrained(self, name: str, architecture: Any) -> dict[str, Any]:
        result = next((r for r in self._trained if r["architecture"] == architecture), None)
        if result is None:
            folder, phases = self._folder(name), standalone_phases(architecture)
            result = self._call.complete(folder, phases, architecture, f"Comparison: {name}")
            self._trained.append(result)
        return {key: result[key] for key in ("architecture", "params", "madds", "test_accuracy")}

    def _folder(self, name: str, offset: int = 0) -> Path:
        return self._history.path / "comparisons" / f"{self._model + offset:03}-{name}"


def _plot_features(path: Path, kind: str, calls: Mapping[int, Call]) -> None:
    """The first model's features on the first and the last data, in dimensions drawn at random."""
    features = {}
    for size in (min(calls), max(calls)):
        call, data = calls[size], calls[size].setup.data
        model = call.load_model(call.history.folder(1))
        images = sample(data.train + data.valid, min(call.options.check_images, 10_000))
        rows = torch.cat([batch.cpu() for batch, _ in observe(call.setup, model, images)])
        generator = seeded_generator(call.setup.seed, "histograms")
        shown = torch.randperm(rows.shape[1], generator=generator)[:_HISTOGRAMS].sort().values
        features[plots.size_name(kind, size)] = rows[:, shown].numpy()
    plots.plot_features(path, shown.tolist(), features)
