"""A whole retraining: one given architecture, trained from scratch and tested."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ogl_ext.data.readers import DataSource
from ogl_ext.data.readers.named import NAMES
from ogl_ext.errors import InputError
from ogl_ext.spaces import get_space, read_architecture
from ogl_ext.training import resolve_device
from ogl_ext.workflows import config
from ogl_ext.workflows.display import Display
from ogl_ext.workflows.job import PYTHON_OBJECT, Job, read_data, stored_source
from ogl_ext.workflows.lifecycle import Request, Result, launch
from ogl_ext.workflows.memory import check_memory
from ogl_ext.workflows.presets import override
from ogl_ext.workflows.retraining import retrain
from ogl_ext.workflows.session import Session
from ogl_ext.workflows.settings import FIELDS, Settings, flag, in_sections
from ogl_ext.workflows.summary import build_result, print_plan

SECTIONS = ("run", "data", "augmentation", "retraining")
_PREFIX = "retrain_"
# There is no supernet here, so `epochs` means `retrain_epochs`, and so on.
SHORT_NAMES = {name.removeprefix(_PREFIX): name for name in FIELDS if name.startswith(_PREFIX)}
del SHORT_NAMES["on_valid"]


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
    settings = {SHORT_NAMES.get(name, name): value for name, value in settings.items()}
    request = Request.of("retrain", out, resume, data=data, test_data=test_data, **settings)
    given = request.given
    for name in given.keys() - in_sections(*SECTIONS):
        raise InputError(f"{flag(name)} belongs to a search, not a retraining. Leave it out.")
    text = _as_text(architecture)
    space, parsed = read_architecture(text, get_space(given["space"]) if "space" in given else None)
    given = {"space": space.name, "method": "none"} | given
    resumed = resume and os.path.exists(Path(out or "", config.FILE))  # noqa: PTH110
    is_run = os.path.isfile(Path(text, config.FILE))  # noqa: PTH113
    run = config.read_config(Path(text)) if is_run and not resumed else None
    if run is not None and not _is_its_data(run, request):
        run = None  # an architecture that moves to other data takes the preset's settings
    if run is not None:
        given = override(_inherited(run["settings"], given), given)

    def work(session: Session) -> Result:
        print_plan(session.display, session.job, session.path, None)
        session.write_architecture(space.to_json(parsed))
        retrained = retrain(session, parsed)
        return build_result(session.job, parsed, None, retrained, session.seconds) | {
            "method": None
        }

    with launch(replace(request, given=given), space) as launched:
        job = launched.job
        for departure in _departures(run, job, request.given) if run else ():
            launched.display.warn(departure)
        space.check(job.task, job.network_size, parsed)
        check_memory(job, parsed, job.network_size, job.settings.retrain_batch_size)
        return launched.execute(work, space.to_json(parsed))


def _as_text(architecture: Any) -> str:
    if isinstance(architecture, str | os.PathLike):
        return os.fspath(architecture)
    if isinstance(architecture, Mapping):
        with suppress(TypeError):
            return json.dumps(architecture)
    # A Genotype of other code, or a dictionary of NumPy's numbers, prints in a form that is read.
    return repr(architecture)


def _inherited(stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """All of a run's settings that a retraining reads; with a preset, those for its data."""
    if "preset" in given:
        # The paper's ImageNet recipe switches resized crops on.
        names = [name for name in in_sections("data") if stored[name] or name != "resized_crops"]
        return {name: stored[name] for name in names}
    inherited = {name: stored[name] for name in in_sections(*SECTIONS) if name != "quiet"}
    # The run may come from another machine, so only what every machine has is asked for.
    for name, everywhere in (("device", "cpu"), ("backend", "torch")):
        if inherited[name] != everywhere:
            del inherited[name]
    if resolve_device({**inherited, **given}.get("device", "auto")).type != "cuda":
        del inherited["bf16"], inherited["channels_last"]
    return inherited


def _is_its_data(run: Mapping[str, Any], request: Request) -> bool:
    """Whether the data asked for is the run's own. It may have moved, or be a `Dataset`."""
    old, new = run["settings"]["data"], stored_source(request.given.get("data"))
    if new is None or new == old != PYTHON_OBJECT:
        return True
    if old in NAMES or new in NAMES:
        return False
    reading = {name: (run["settings"] | request.given)[name] for name in in_sections("data")}
    display = Display(quiet=request.given.get("quiet", False))
    try:
        data = read_data(Settings(**reading), request.objects, display)
    except InputError:
        return False
    return data.fingerprint == run["data"].get("fingerprint")


def _departures(run: Mapping[str, Any], job: Job, given: Mapping[str, Any]) -> Iterator[str]:
    """What keeps this retraining from repeating the run's, other than what was asked for."""
    if "preset" in given:
        return
    if run["settings"]["bf16"] and not job.settings.bf16 and "bf16" not in given:
        yield "The run trained in bfloat16 on a GPU, and this one trains in float32."
    read_alike = not any(name in given for name in in_sections("data") if name != "data")
    # The splits of `adapt` depend on its earlier calls.
    if read_alike and run["command"] != "adapt":
        for difference in config.data_differences(run["data"], config.describe_data(job.data)):
            yield f"This is not an exact repeat of the run: {difference}."
