"""`ranking` (the paper's Figure 5): how well a search's scores order architectures."""

import hashlib
import json
import math
import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ogl_ext.config.command import Command
from ogl_ext.config.flags import Section, Values, dashed, setting
from ogl_ext.config.precedence import resolve
from ogl_ext.config.settings import FLAGS, LOCAL, RETRAIN_FLAGS, SOURCES, RetrainingSettings
from ogl_ext.engine.memory import naming_flags_when_out_of_memory
from ogl_ext.engine.run import RESULT, Phase, Run
from ogl_ext.errors import InputError
from ogl_ext.runs import read_json
from ogl_ext.spaces.pretrained import PretrainedSpace
from ogl_ext.studies.ranking_report import BASELINE, write_ranking
from ogl_ext.studies.reopen import ReopenedSearch, reopen_search
from ogl_ext.studies.truth import Truth, read_truth, sample_listed, sample_space
from ogl_ext.training import DivergedError
from ogl_ext.workflows.retrain import run_retrain

_LISTED, _RETRAINED = 200, 12
_CACHE = "retrained"
# These say where and how a retraining runs, and not what it is.
_NEVER_NAMED = ("weights", *SOURCES, *LOCAL)
# Release 0.1's settings. A newer one is named only if it is changed, so that old names stay.
_ALWAYS_NAMED = (
    *("preset", "seed", "bf16", "channels_last", "space", "image_size", "flip", "resized_crops"),
    *("shift", "retrain_cells", "retrain_channels", "retrain_epochs", "retrain_steps"),
    *("retrain_batch_size", "retrain_lr", "retrain_warmup", "retrain_nesterov"),
    *("retrain_weight_decay", "retrain_grad_clip", "retrain_on_valid", "epoch_decay", "cutout"),
    *("drop_path", "auxiliary", "recalibrate", "label_smoothing"),
)


@dataclass(frozen=True)
class RankingSettings(Section):
    title = "architectures"
    truth: str | None = setting(None, "a CSV of true accuracies (default: retrain)", metavar="FILE")
    truth_column: str = setting("accuracy", "its column beside 'architecture'", metavar="NAME")
    architectures: int | None = setting(
        None, f"how many to draw (default: {_LISTED} with --truth, else {_RETRAINED})", low=2
    )
    seed: int = setting(0, "seed of that draw", low=0, high=2**32 - 1)


@naming_flags_when_out_of_memory()
def run_ranking(folder: str | os.PathLike[str], **flags: Any) -> None:
    """Write `ranking.csv`, `.json` and `.png` into a search's folder."""
    folder, given = Path(folder), {"quiet": False} | COMMAND.invocation(**flags).given
    sample = RankingSettings.of(
        {name: given.pop(name) for name in RankingSettings.flags() if name in given}
    )
    retraining = {name: given.pop(name) for name in RetrainingSettings.flags() if name in given}
    _check(folder, sample, retraining)
    search = reopen_search(folder, **given)
    setup = search.setup.but(**resolve(retraining, run=search.setup.settings.values()))
    phases: dict[str, Phase] = {
        "truth": partial(_retrain if sample.truth is None else _look_up, sample),
        "scores": partial(_score, search),
        "result": lambda run: write_ranking(
            run, run.state["truth"], run.state["scores"], sample.seed
        ),
    }
    # The folder stays the search's: it is not locked, and its checkpoints are left alone.
    Run(setup, COMMAND.name, folder, needs_resume_flag=False).perform(phases)


_REWORDED = {
    "final_images": "validation images to score on (default: the run's)",
    "data": "where the data is now (default: where the run read it)",
    "space": "module:factory, for a space of your own (default: the run's)",
}
COMMAND = Command(
    "ranking",
    run_ranking,
    RankingSettings.flags()
    | {name: FLAGS[name].but(help=text) for name, text in _REWORDED.items()}
    | {name: FLAGS[name] for name in ("test_data", "weights")}
    | {name: FLAGS[name] for name in ("device", "backend", "cuda_graphs", "quiet")}
    | RetrainingSettings.flags(),
    common=("truth", "architectures", "data"),
    epilog="Retraining settings that are not given are the run's own.",
    positional={"RUN": "a search's folder"},
)


def _check(folder: Path, sample: RankingSettings, retraining: Values) -> None:
    if sample.truth is None:
        return
    for name in retraining:
        raise InputError(f"{dashed(name)} has no effect with --truth. Leave one of them out.")
    if os.path.realpath(sample.truth) == os.path.realpath(folder / "ranking.csv"):
        raise InputError(f"--truth {sample.truth} would be overwritten. Give a copy of it.")


def _look_up(sample: RankingSettings, run: Run) -> None:
    file, space = Path(str(sample.truth)), run.setup.space
    table = read_truth(file, sample.truth_column, space)
    if isinstance(run.setup.space, PretrainedSpace):
        held = {each: v for each, v in table.items() if space.decode(space.encode(each)) == each}
        if dropped := len(table) - len(held):
            run.display.warn(f"{file}: {dropped:,} slices are not on the run's menu, so left out.")
        if not (table := held):
            raise InputError(f"{file}: none of its slices is in this run's supernet.")
    drawn = sample_listed(table, space, sample.architectures or _LISTED, sample.seed)
    whole = 100 if max(table.values()) > 1 else 1
    run.state["truth"] = Truth({each: table[each] for each in drawn}, str(file), whole, len(table))


def _retrain(sample: RankingSettings, run: Run) -> None:
    drawn = sample_space(run.setup.space, sample.architectures or _RETRAINED, sample.seed)
    run.display.line(
        f"Retraining {len(drawn)} architectures into {run.path / _CACHE}. Finished ones are reused."
    )
    truth = {}
    with run.progress("Retraining", len(drawn)) as reached:
        for architecture in drawn:
            truth[architecture] = _retrained_accuracy(run, run.setup.space.to_text(architecture))
            reached(len(truth))
    run.state["truth"] = Truth(truth)


def _retrained_accuracy(run: Run, architecture: str) -> float:
    """Each retraining is a run of its own, which is kept under a name that says what it is."""
    settings = {n: value for n, value in run.setup.settings.values().items() if n in RETRAIN_FLAGS}
    changed = {name for name, value in settings.items() if value != FLAGS[name].default}
    named = changed.difference(_NEVER_NAMED).union(_ALWAYS_NAMED)
    identity = [architecture, {name: value for name, value in settings.items() if name in named}]
    out = run.path / _CACHE / hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16]
    if (out / RESULT).is_file():
        return read_json(out / RESULT)["test_accuracy"]
    if out.is_dir():
        # A retraining that has begun stays on its device and back end.
        del settings["device"], settings["backend"]
    settings["quiet"] = True
    return run_retrain(architecture, out=out, resume=out.is_dir(), **settings)["test_accuracy"]


def _score(search: ReopenedSearch, run: Run) -> None:
    """The search's own scores. An architecture whose outputs are not finite ranks last."""
    setup, drawn, scored, evidence = run.setup, run.state["truth"].accuracies, [], []
    if len(drawn) < 2:
        raise InputError(f"{run.state['truth'].source}: one architecture has no order. Give more.")
    with run.progress("Scoring", len(drawn)) as reached:
        for architecture in drawn:
            scored.append(search.scorer.score(architecture))
            evidence.append(search.evidence(architecture))
            reached(len(scored))
    if all(math.isnan(score.accuracy) for score in scored):
        raise DivergedError(
            f"{run.path}: the supernet's weights have overflowed, so it gives no order. "
            "Search again with a lower --lr."
        )
    columns: dict[str, list[float]] = {
        "supernet": [score.accuracy for score in scored],
        "selection": search.selection_scores(evidence),
        "negative_loss": [-score.loss for score in scored],
        "capacity": [each.capacity for each in evidence],
        BASELINE: [setup.space.live_params(each, setup.task, setup.network_size) for each in drawn],
    }
    run.state["scores"] = {
        name: [-math.inf if math.isnan(value) else value for value in values]
        for name, values in columns.items()
    }
