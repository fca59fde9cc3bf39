"""`retrain`: one given architecture, trained and tested."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from ogl_ext.config.command import PYTHON_OBJECT, Command, FolderFlags, Invocation
from ogl_ext.config.flags import Values
from ogl_ext.config.settings import RETRAIN_FLAGS, DataSettings, TrainingSettings
from ogl_ext.data.readers import DataSource
from ogl_ext.data.readers.named import NAMES
from ogl_ext.engine.display import Display
from ogl_ext.engine.memory import check_memory
from ogl_ext.engine.record import data_differences, is_run, read_config
from ogl_ext.engine.run import Result
from ogl_ext.engine.setup import Setup
from ogl_ext.engine.start import read_data, start, with_full_paths
from ogl_ext.errors import InputError
from ogl_ext.phases.pretrained import check_weights
from ogl_ext.phases.standalone import standalone_phases
from ogl_ext.spaces import get_space, read_architecture
from ogl_ext.spaces.pretrained import PretrainedSpace
from ogl_ext.training import resolve_device
from ogl_ext.workflows.summary import print_plan, print_result


def run_retrain(
    architecture: str | os.PathLike[str] | Mapping[str, Any],
    data: DataSource | None = None,
    test_data: DataSource | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    **settings: Any,
) -> Result:
    """Do what `ogl retrain` does, and return the content of `result.json`.

    `architecture` is a run folder, a file, text, or the "architecture" of an earlier result.
    The other arguments are as in `run_search`.
    """
    invocation = COMMAND.invocation(
        data=data, test_data=test_data, out=out, resume=resume, **settings
    )
    given, text = invocation.given, _as_text(architecture)
    space, parsed = read_architecture(text, get_space(given["space"]) if "space" in given else None)
    earlier = _run_to_repeat(text, invocation)
    inherited = _inherited(earlier["settings"], given) if earlier else {}
    if is_run(text) and not inherited and not invocation.resume:
        inherited = {"weights": read_config(Path(text))["settings"]["weights"]}
    fixed = {"space": space.name, "method": "none"}
    with start(replace(invocation, given=fixed | given, inherited=inherited), space) as run:
        for departure in _departures(earlier, run.setup, given) if earlier else ():
            run.display.warn(departure)
        space.check(run.setup.task, run.setup.network_size, parsed)
        check_memory(run.setup, None, parsed)
        if not run.stored:
            check_weights(run.setup)
        run.config["architecture"] = space.to_json(parsed)
        phases = standalone_phases(space.to_json(parsed), method=None)
        result = run.complete(phases, announce=print_plan)
    print_result(run, result)
    return result


COMMAND = Command(
    "retrain",
    run_retrain,
    FolderFlags.flags() | RETRAIN_FLAGS,
    common=("data", "out", "retrain_epochs", "retrain_channels", "flip", "preset", "resume"),
    positional={"ARCH": "a run folder, a file, or the architecture as text"},
    # There is no supernet here, so `epochs` means `retrain_epochs`, and so on.
    short_names={item.name: f"retrain_{item.name}" for item in fields(TrainingSettings)},
)


def _as_text(architecture: Any) -> str:
    if isinstance(architecture, str | os.PathLike):
        return os.fspath(architecture)
    if isinstance(architecture, Mapping):
        with suppress(TypeError):
            return json.dumps(architecture)
    # A Genotype of other code, or a dictionary of NumPy's numbers, prints in a form that is read.
    return repr(architecture)


def _run_to_repeat(source: str, invocation: Invocation) -> Values | None:
    """The `config.json` of the architecture's run, unless it moves to other data.

    The run's own data may have moved, or be a `Dataset`.
    """
    if not is_run(source) or (invocation.resume and is_run(invocation.out)):
        return None
    config = read_config(Path(source))
    old, new = config["settings"]["data"], with_full_paths(invocation.given).get("data")
    if new is None or new == old != PYTHON_OBJECT:
        return config
    if old not in NAMES and new not in NAMES:
        with suppress(InputError):
            asked = DataSettings.of(config["settings"] | invocation.given)
            data = read_data(
                asked, invocation.objects, Display(invocation.given.get("quiet", False))
            )
            return None if data_differences(config, data) else config
    return None


def _inherited(stored: Values, given: Values) -> Values:
    """All of a run's settings that a retraining reads; with a preset, those for its data."""
    if "preset" in given:
        # The paper's ImageNet recipe switches resized crops on.
        names = (*DataSettings.flags(), "weights")
        return {n: stored[n] for n in names if stored[n] or n != "resized_crops"}
    inherited = {name: stored[name] for name in RETRAIN_FLAGS if name != "quiet"}
    # The run may come from another machine, so only what every machine has is asked for.
    for name, everywhere in (("device", "cpu"), ("backend", "torch")):
        if inherited[name] != everywhere:
            del inherited[name]
    if resolve_device((inherited | given).get("device", "auto")).type != "cuda":
        del inherited["bf16"], inherited["channels_last"]
    return inherited


def _departures(earlier: Values, setup: Setup, given: Values) -> Iterator[str]:
    """What keeps this retraining from repeating the run's, other than what was asked for."""
    if "preset" in given:
        return
    if isinstance(setup.space, PretrainedSpace) and earlier["command"] != "retrain":
        yield "The run went on from its supernet's weights, and this one starts from fresh slices."
    if earlier["settings"]["bf16"] and not setup.settings.run.bf16 and "bf16" not in given:
        yield "The run trained in bfloat16 on a GPU, and this one trains in float32."
    read_alike = given.keys().isdisjoint(DataSettings.flags().keys() - {"data"})
    # The splits of `adapt` depend on its earlier calls.
    if read_alike and earlier["command"] != "adapt":
        for difference in data_differences(earlier, setup.data):
            yield f"This is not an exact repeat of the run: {difference}."
