"""`adapt`: measure how the data has changed, and build the next model if it has changed enough."""

import os
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ogl_ext.adaxpert import summary
from ogl_ext.adaxpert.adjustment import adjust, fine_tune
from ogl_ext.adaxpert.call import Call
from ogl_ext.adaxpert.condition import Survey, measure_change, retested
from ogl_ext.adaxpert.growth import check_same_input, continue_from
from ogl_ext.adaxpert.history import History
from ogl_ext.adaxpert.replay import SCENARIO_FILE, replay
from ogl_ext.adaxpert.scenario import Scenario
from ogl_ext.adaxpert.settings import SPACE, AdaptSettings, adapt_preset
from ogl_ext.config.command import Command, FolderFlags
from ogl_ext.config.flags import Flag, Values
from ogl_ext.config.precedence import resolve
from ogl_ext.config.settings import FLAGS, LOCAL, SupernetSettings
from ogl_ext.data.readers import DataSource
from ogl_ext.deploy.model_file import load_model
from ogl_ext.engine.run import Phase, Result, Run, read_result
from ogl_ext.engine.start import isolated, prepare, with_full_paths
from ogl_ext.errors import InputError
from ogl_ext.methods import METHODS
from ogl_ext.phases.result import record_choice, write_result
from ogl_ext.phases.standalone import train_and_test
from ogl_ext.phases.supernet import sampler_and_method
from ogl_ext.runs import unused_path
from ogl_ext.samplers import SAMPLERS
from ogl_ext.spaces import get_space, read_architecture
from ogl_ext.spaces.pretrained import PREFIX


def run_adapt(
    data: DataSource | None = None,
    test_data: DataSource | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    force: bool = False,
    resume: bool = False,
    start: str | os.PathLike[str] | None = None,
    scenario: Scenario | str | None = None,
    **settings: Any,
) -> Result:
    """Do what `ogl adapt` does, and return the content of `result.json`.

    `data` is all the data so far, and may be a torch `Dataset`. `settings` are the command's
    flags, as in `threshold=0.05`. Raises `InputError` for bad input.
    """
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise InputError("adapt runs in one process. Start it without torchrun.")
    invocation = COMMAND.invocation(
        data=data, test_data=test_data, out=out, resume=resume, **settings
    )
    asked = with_full_paths(invocation.given)
    plan = _scenario(scenario, {n: asked.pop(n) for n in Scenario.flags() if n in asked})
    history = History(invocation.out or unused_path(Path("runs", "adapt")), can_start=start is None)
    if asked.get("space", SPACE) != SPACE and not asked["space"].startswith(PREFIX):
        raise InputError(
            f"--space {asked['space']}: adapt works in {SPACE} only, or with --pretrained. "
            "Leave it out."
        )
    if resume and not history.folder(1).exists():
        raise InputError("--resume: there is no call to resume in --out. Check the path.")
    if plan is None and (history.path / SCENARIO_FILE).exists():
        raise InputError(
            f"{history.path} holds a scenario. Repeat its command, or choose another --out."
        )
    # Earlier calls' flags hold until they are given again. Other data has other test images.
    passing = (*LOCAL, "test_data") if "data" in asked else LOCAL
    earlier = {name: v for name, v in history.given(resume).items() if name not in passing}
    given = resolve(asked, file=COMMAND.checked(earlier))
    invocation = replace(invocation, given=given, inherited=history.reading())
    sampler_and_method(SupernetSettings.of({"method": "none"} | given))  # refuses bad options
    space = get_space(given.get("space", SPACE))
    if history.current and (built := earlier.get("space", SPACE)) != space.name:
        raise InputError(
            f"The supernet in {history.path} is of the {built} space, and it persists. "
            f"For {space.name}, choose another --out."
        )
    if start is not None:
        first: Any = read_architecture(os.fspath(start), space)[1]
    else:
        first = history.start(space) if resume and not history.models else None

    with isolated(invocation):
        model = None if plan or history.current is None else load_model(history.current)
        if model is not None:
            check_same_input(asked, model.preprocessing)
        setup = prepare(invocation, space, like=model.preprocessing if model else None)
        call_on = partial(Call.prepare, invocation, history=history, start=first)
        if plan is not None:
            stages = plan.stages(setup.data).items()
            calls = {size: call_on(replace(setup, data=stage)) for size, stage in stages}
            return replay(plan, setup.data, calls, partial(_adapt, force=True))
        call = call_on(replace(setup, data=continue_from(setup.data, history.ledger(), model)))
        with history.locked():
            return _adapt(call, force)


def _phases(call: Call, distance: float | None) -> dict[str, Phase]:
    """Those that build the next model. The first model has nothing to be adjusted from."""
    earlier, first = call.history.current, call.setup.space.to_json(call.start)

    def select(run: Run) -> None:
        if earlier is None or distance is None:
            record_choice(run, first)
        else:
            adjust(run, call.options, run.path, earlier, distance)

    def survey(run: Run) -> None:
        Survey.take(run.setup, call.load_model(run.path), call.options.check_images).save(run.path)

    return {
        "supernet": partial(fine_tune, earlier=earlier),
        "selection": select,
        "retraining": train_and_test,
        "survey": survey,
        "result": write_result,
    }


def _adapt(call: Call, force: bool) -> Result:
    """With the history locked. Returns the content of `result.json`."""
    began, setup, options, history = time.monotonic(), call.setup, call.options, call.history
    current, folder = history.current, history.folder(history.models + 1)
    summary.print_data(setup, history)
    change, reason = None, "first model"
    if current is not None:
        model = call.load_model(current)
        change = measure_change(setup, model, Survey.load(current), options.check_images)
        reason = "forced" if force or call.begun(folder) else summary.NO_CHANGE
        if change.accuracy_drop > options.threshold:
            reason = "accuracy dropped"
        summary.print_change(setup.display, change, options, reason)
    adapted = reason != summary.NO_CHANGE
    distance = change.distances[options.distance] if change else None
    if adapted:
        summary.print_schedule(setup, options, first=current is None)
        fixed = None if current else setup.space.to_json(call.start)
        result = call.complete(folder, _phases(call, distance), fixed)
    else:
        result = read_result(history.folder(history.models)) | retested(setup, model)
    result |= {
        "adapted": adapted,
        "reason": reason,
        "model": history.models + adapted,
        "accuracy_drop": change and change.accuracy_drop,
        "distance": distance,
        "distances": change and change.distances,
        "unlearnt_classes": [name for name in setup.data.classes if name not in result["classes"]],
        "seconds": round(time.monotonic() - began, 1),
    }
    history.record(result, history.ledger().including(setup.data))
    summary.print_result(setup, history, result)
    return result


def _scenario(named: Scenario | str | None, flags: Values) -> Scenario | None:
    if named is None and flags:
        raise InputError("--growth, --scenario-images and --sweep need --scenario. Add it.")
    return Scenario.of({"scenario": named, **flags}) if isinstance(named, str) else named


# The settings of a search that have no meaning here.
_UNUSED = (
    *("align", "half_split", "half_resolution", "plain_pools", "valid_genotypes", "max_skips"),
    *("selection", "generations", "oversample", "trial_steps", "trial_batch_size", "playoff"),
    *("allow_degenerate", "cost", "max_cost", "retrain", "retrain_on_valid"),
    *("drop_path", "auxiliary", "max_latency", "minutes", "frontier"),
)
_FOLDER = FolderFlags.flags()
_OWN = (
    _FOLDER["out"].but(help="the same folder in every call (default: a new one in runs/)"),
    _FOLDER["resume"].but(help="continue an interrupted call with its own flags"),
    Flag(False, "adapt even if accuracy has not dropped", name="force", hint=bool, switch=True),
    Flag(None, "the first architecture (default: a small one)", name="start", metavar="ARCH"),
    FLAGS["space"].but(
        help="the only one that adapt works in, besides --pretrained", default=SPACE
    ),
    FLAGS["method"].but(help="the method against forgetting (default: none)", choices=METHODS),
    FLAGS["sampler"].but(choices=SAMPLERS),
)
COMMAND = Command(
    "adapt",
    run_adapt,
    AdaptSettings.flags()
    | Scenario.flags()
    | {name: flag for name, flag in FLAGS.items() if name not in _UNUSED}
    | {flag.name: flag for flag in _OWN},
    common=("data", "out", "pretrained", "threshold", "force", "start", "max_params", "resume"),
    epilog="Flags that built the current model hold until they are given again.",
    preset=adapt_preset,
)
