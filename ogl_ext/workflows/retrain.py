"""A whole retraining: one given architecture, trained from scratch and tested."""

import json
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ogl_ext.data.readers import DataSource
from ogl_ext.errors import InputError
from ogl_ext.spaces import get_space, read_architecture
from ogl_ext.workflows import config
from ogl_ext.workflows.lifecycle import Request, Result, launch
from ogl_ext.workflows.memory import check_memory
from ogl_ext.workflows.presets import override
from ogl_ext.workflows.retraining import retrain
from ogl_ext.workflows.session import Session
from ogl_ext.workflows.settings import FIELDS, flag, in_sections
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
    text = (
        json.dumps(architecture) if isinstance(architecture, Mapping) else os.fspath(architecture)
    )
    space, parsed = read_architecture(text, get_space(given["space"]) if "space" in given else None)
    given = {"space": space.name, "method": "none"} | given
    if not (resume and os.path.exists(Path(out or "", config.FILE))):  # noqa: PTH110
        given = override(_inherited(text, given), given)

    def work(session: Session) -> Result:
        print_plan(session.display, session.job, session.path, None)
        session.write_architecture(space.to_json(parsed))
        retrained = retrain(session, parsed)
        return build_result(session.job, parsed, None, retrained, session.seconds) | {
            "method": None
        }

    with launch(replace(request, given=given), space) as launched:
        job = launched.job
        check_memory(job, parsed, job.network_size, job.settings.retrain_batch_size)
        return launched.execute(work, space.to_json(parsed))


def _inherited(source: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """A run's own data and retraining settings hold, unless other data or a preset is given."""
    if "data" in given or not os.path.isfile(Path(source, config.FILE)):  # noqa: PTH113
        return {}
    stored = config.read_config(Path(source))["settings"]
    if "preset" in given:
        names = ["data", "test_data", "class_level", "reader_version", "image_size", "flip"]
    else:
        names = ["preset", "seed", *in_sections("data", "augmentation", "retraining")]
    return {name: stored[name] for name in names if name in stored}
