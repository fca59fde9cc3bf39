"""`config.json`: what a run was started with, and the checks that a resumed run is the same run."""

import os
import platform
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ogl_ext import __version__
from ogl_ext.config.flags import Values, dashed
from ogl_ext.config.settings import LOCAL, SOURCES, with_defaults
from ogl_ext.data import Data
from ogl_ext.engine.setup import Setup
from ogl_ext.errors import InputError
from ogl_ext.kernels import native
from ogl_ext.runs import read_json
from ogl_ext.spaces.table import is_built_in

CONFIG = "config.json"
# A run may move to another machine. So may its data, since the content is compared.
_FREE_ON_RESUME = {*LOCAL, "weights", *SOURCES}


def describe_run(setup: Setup, command: str) -> Values:
    """The content of `config.json`."""
    data = setup.data
    return {
        "command": command,
        "settings": setup.settings.values(),
        "architecture": None,  # set by a job that is given one
        "data": {"name": data.name, "samples": data.samples, "fingerprint": data.fingerprint},
        "device": setup.device.type,
        "backend": setup.backend,
        "instruction_set": _instruction_set(setup),
        "processes": setup.group.size,
        "threads": torch.get_num_threads(),
        "versions": versions(),
    }


def _instruction_set(setup: Setup) -> str | None:
    is_used = setup.device.type == "cpu" and setup.backend != "torch"
    return native().current_isa() if is_used else None


def versions() -> dict[str, str]:
    python = platform.python_version()
    return {"ogl_ext": __version__, "torch": str(torch.__version__), "python": python}


def is_run(folder: str | Path | None) -> bool:
    # Path's own test raises on a name that is too long, such as an architecture's text.
    return folder is not None and os.path.isfile(Path(folder, CONFIG))  # noqa: PTH113


def read_config(run: Path) -> Values:
    config = read_json(run / CONFIG)
    parts = {"command": str, "settings": dict, "data": dict}
    if not all(isinstance(config.get(name), kind) for name, kind in parts.items()):
        raise InputError(f"{run / CONFIG} is not from a search or a retraining. Give such a run.")
    try:
        return config | {"settings": with_defaults(config["settings"])}
    except InputError as error:
        raise InputError(f"{run / CONFIG}: {error}") from None


def stored_settings(run: Path, config: Values, given: Values) -> Values:
    """The run's settings with `given` on top. Code is imported only if `given` names it again."""
    stored = config["settings"]
    for name in ("space", "cost"):
        if stored[name] is not None and not is_built_in(stored[name]) and name not in given:
            raise InputError(
                f"{run} used your own code, and a file alone never causes an import. "
                f"Give it again: {dashed(name)} {stored[name]}"
            )
    return stored | given


def check_same_settings(run: Path, stored: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    differences = [
        f"{dashed(name)} was {stored[name]} and is now {value}"
        for name, value in given.items()
        if name not in _FREE_ON_RESUME and value not in (None, stored.get(name, value))
    ]
    _refuse(run, differences)


def check_same_run(run: Path, stored: Values, current: Values, data: Data) -> list[str]:
    """Refuse other data, architecture or process count. Return warnings of lesser changes."""
    differences = data_differences(stored, data)
    if stored.get("architecture") != current["architecture"]:
        differences.append("the architecture differs")
    if (processes := stored.get("processes")) != current["processes"]:
        differences.append(f"it had {processes} processes, not {current['processes']}")
    _refuse(run, differences)
    stored = {name: current[name] for name in ("device", "instruction_set")} | stored  # not in 0.1
    names = ["device", "backend", "threads", "versions"]
    if stored["instruction_set"] and current["instruction_set"]:
        names.append("instruction_set")
    return [
        f"The run began with {name.replace('_', ' ')} {stored.get(name)} and continues with "
        f"{current[name]}, so it may not match an unbroken run bit for bit."
        for name in names
        if stored.get(name) != current[name]
    ]


def data_differences(config: Values, data: Data) -> list[str]:
    old = config["data"]
    if old.get("fingerprint") == data.fingerprint:
        return []
    return [
        f"the images or labels of --data or --test-data differ (it had {old.get('samples')} images "
        f"from {old.get('name')}; now there are {data.samples} from {data.name})"
    ]


def _refuse(run: Path, differences: list[str]) -> None:
    if differences:
        raise InputError(
            f"{run} cannot be resumed: {'; '.join(differences)}. Resume it as it was started, "
            "or start a new run with another --out."
        )
