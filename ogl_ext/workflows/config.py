"""`config.json`: what a run was started with, and the checks that a resumed run is the same run."""

import platform
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from ogl_ext import __version__
from ogl_ext.data import Data
from ogl_ext.errors import InputError
from ogl_ext.runs import read_json
from ogl_ext.spaces import SPACES
from ogl_ext.workflows.job import Job
from ogl_ext.workflows.settings import completed, flag, normalise

FILE = "config.json"
# These cannot change a result. The data may move, since its content is compared.
_FREE_ON_RESUME = {"quiet", "checkpoint_seconds", "data", "test_data"}


def describe_run(job: Job, command: str, architecture: Any = None) -> dict[str, Any]:
    """The content of `config.json`. `architecture` is the one that `retrain` was given."""
    return {
        "command": command,
        "settings": asdict(job.settings),
        "architecture": architecture,
        "data": describe_data(job.data),
        "backend": job.backend,
        "processes": job.group.size,
        "threads": torch.get_num_threads(),
        "versions": versions(),
    }


def versions() -> dict[str, str]:
    python = platform.python_version()
    return {"ogl_ext": __version__, "torch": str(torch.__version__), "python": python}


def describe_data(data: Data) -> dict[str, Any]:
    return {"name": data.name, "samples": data.samples, "fingerprint": data.fingerprint}


def read_config(run: Path) -> dict[str, Any]:
    config = read_json(run / FILE)
    parts = {"command": str, "settings": dict, "data": dict}
    if not all(isinstance(config.get(name), kind) for name, kind in parts.items()):
        raise InputError(f"{run / FILE} is not from a search or a retraining. Give such a run.")
    try:
        return config | {"settings": completed(normalise(config["settings"]))}
    except InputError as error:
        raise InputError(f"{run / FILE}: {error}") from None


def stored_settings(
    run: Path, config: Mapping[str, Any], given: Mapping[str, Any]
) -> dict[str, Any]:
    """The run's settings with `given` on top. Code is imported only if `given` names it again."""
    stored = config["settings"]
    for name in ("space", "cost"):
        if stored.get(name) not in (None, *SPACES) and name not in given:
            raise InputError(
                f"{run} used your own code, and a file alone never causes an import. "
                f"Give it again: {flag(name)} {stored[name]}"
            )
    return {**stored, **given}


def check_same_settings(
    run: Path, config: Mapping[str, Any], command: str, given: Mapping[str, Any]
) -> None:
    if config["command"] != command:
        raise InputError(f"{run} is from `ogl {config['command']}`. Resume it with that command.")
    stored = config["settings"]
    differences = [
        f"{flag(name)} was {stored.get(name)} and is now {value}"
        for name, value in given.items()
        if name not in _FREE_ON_RESUME and value != stored.get(name)
    ]
    _refuse(run, differences)


def check_same_run(run: Path, stored: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    """Refuse other data, architecture or process count. Return warnings of lesser changes."""
    differences = data_differences(stored["data"], current["data"])
    if stored.get("architecture") != current["architecture"]:
        differences.append("the architecture differs")
    if stored.get("processes") != current["processes"]:
        differences.append(
            f"it had {stored.get('processes')} processes, not {current['processes']}"
        )
    _refuse(run, differences)
    return [
        f"The run began with {name} {stored.get(name)} and continues with {current[name]}, "
        "so it may not match an unbroken run bit for bit."
        for name in ("backend", "threads", "versions")
        if stored.get(name) != current[name]
    ]


def data_differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    if old.get("fingerprint") == new["fingerprint"]:
        return []
    return [
        f"the images or labels of --data or --test-data differ (it had {old.get('samples')} images "
        f"from {old.get('name')}; now there are {new['samples']} from {new['name']})"
    ]


def _refuse(run: Path, differences: list[str]) -> None:
    if differences:
        raise InputError(
            f"{run} cannot be resumed: {'; '.join(differences)}. Resume it as it was started, "
            "or start a new run with another --out."
        )
