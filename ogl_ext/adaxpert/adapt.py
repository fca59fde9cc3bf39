"""`run_adapt`: from what the user asked for to one call, or to a whole scenario."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ogl_ext.adaxpert.call import Caller
from ogl_ext.adaxpert.growth import continue_from
from ogl_ext.adaxpert.history import History
from ogl_ext.adaxpert.scenario import FILE as SCENARIO_FILE
from ogl_ext.adaxpert.scenario import run_scenario
from ogl_ext.adaxpert.settings import SPACE, checked, inherit, shared
from ogl_ext.adaxpert.stages import Scenario
from ogl_ext.adaxpert.work import Result
from ogl_ext.data import Preprocessing
from ogl_ext.data.readers import DataSource
from ogl_ext.errors import InputError
from ogl_ext.methods import METHODS
from ogl_ext.runs import unused_path
from ogl_ext.samplers import SAMPLERS
from ogl_ext.spaces import get_space, read_architecture
from ogl_ext.spaces.mobilenet import SMALLEST
from ogl_ext.training import resolve_device
from ogl_ext.workflows.display import Display
from ogl_ext.workflows.job import PYTHON_OBJECT, checked_backend, read_data, stored_source
from ogl_ext.workflows.memory import naming_flags_when_out_of_memory
from ogl_ext.workflows.model_file import load_model
from ogl_ext.workflows.plugins import configured
from ogl_ext.workflows.presets import before_loading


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
    path = unused_path(Path("runs", "adapt")) if out is None else Path(out)
    history = History(path, can_start=start is None)
    if resume and not history.folder(1).exists():
        raise InputError("--resume: there is no call to resume in --out. Check the path.")
    if scenario is None and (history.path / SCENARIO_FILE).exists():
        raise InputError(
            f"{history.path} holds a scenario. Repeat its command, or choose another --out."
        )
    sources = {"data": data, "test_data": test_data}
    objects = {n: s for n, s in sources.items() if not isinstance(s, str | os.PathLike | None)}
    asked = _asked(settings | sources | dict.fromkeys(objects, PYTHON_OBJECT))
    given = inherit(history.given(resume), asked)
    chosen = before_loading(history.reading() | shared(given))
    configured("sampler", SAMPLERS, chosen.sampler, chosen.sampler_options)
    configured("method", METHODS, given.get("method", "none"), chosen.method_options)
    first: Any = SMALLEST
    if start is not None:
        first = read_architecture(os.fspath(start), get_space(SPACE))[1]
    elif resume and not history.models:
        first = history.start() or SMALLEST
    device, display = resolve_device(chosen.device), Display(chosen.quiet)
    caller = Caller(history, given, first, device, checked_backend(chosen, device), display)

    # The loop seeds torch's default generators; a caller in Python gets its own state back.
    own_random_state = torch.random.fork_rng([device] if device.type == "cuda" else [])
    with own_random_state, torch.enable_grad(), naming_flags_when_out_of_memory():
        if scenario is not None:
            plan = Scenario(scenario) if isinstance(scenario, str) else scenario
            return run_scenario(caller, plan, read_data(chosen, objects, display))
        model = None if history.current is None else load_model(history.current)
        like = None if model is None else model.preprocessing
        if like is not None:
            _check_same_input(asked, like)
        loaded = continue_from(read_data(chosen, objects, display, like), history.ledger(), model)
        job, options = caller.prepare(loaded)
        with history.locked():
            return caller.call(job, options, force)


def _asked(values: Mapping[str, Any]) -> dict[str, Any]:
    """What was given, checked, in a form that can be stored."""
    given = {name: value for name, value in values.items() if value is not None}
    if isinstance(given.get("device"), torch.device):
        given["device"] = str(given["device"])
    given = checked(given)
    return given | {n: stored_source(given[n]) for n in ("data", "test_data") if n in given}


def _check_same_input(asked: Mapping[str, Any], like: Preprocessing) -> None:
    if asked.get("reader_version", like.reader_version) != like.reader_version:
        raise InputError(
            f"The first call fixed --reader-version at {like.reader_version}. Leave it out, or "
            "start afresh with another --out."
        )
    size, crops = asked.get("image_size"), like.centre_crop is not None
    resized = size is not None and (size, size) != (like.height, like.width)
    if resized or asked.get("resized_crops", crops) != crops:
        raise InputError(
            f"The first call fixed the input at {like.height}×{like.width}, "
            f"{'with' if crops else 'without'} resized crops. Leave out --image-size and "
            "--resized-crops, or start afresh with another --out."
        )
