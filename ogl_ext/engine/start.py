"""From an invocation to a run that is ready: the settings are resolved and the data is read."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from ogl_ext.config.command import PYTHON_OBJECT, Invocation
from ogl_ext.config.effort import effort_on
from ogl_ext.config.flags import Values, dashed
from ogl_ext.config.machine import CUDA_ONLY, for_this_machine
from ogl_ext.config.settings import SOURCES, DataSettings, RunSettings, Settings
from ogl_ext.data import Data, Preprocessing, load_data
from ogl_ext.data.readers.named import NAMES
from ogl_ext.engine import record
from ogl_ext.engine.display import Display
from ogl_ext.engine.memory import naming_flags_when_out_of_memory
from ogl_ext.engine.run import Run
from ogl_ext.engine.setup import Setup
from ogl_ext.errors import InputError
from ogl_ext.kernels import resolve_backend
from ogl_ext.runs import RunFolder
from ogl_ext.spaces import Space, get_space
from ogl_ext.spaces.pretrained import PretrainedSpace
from ogl_ext.training import Group, join_group, resolve_device


@contextmanager
def start(invocation: Invocation, space: Space | None = None) -> Iterator[Run]:
    """Join the other processes, and set up a new run or the stored one. Nothing is written yet."""
    with join_group(_device(invocation)) as group:
        stored = group.from_leader(lambda: _stored_config(invocation))
        if stored is not None and invocation.out is not None:
            asked = {name: value for name, value in invocation.given.items() if value is not None}
            # A run that named its GPU moves to the CPU only if it is told to.
            asked = {"quiet": False, "device": stored["settings"]["device"]} | asked
            portable = stored | {"settings": for_this_machine(stored["settings"], asked)}
            given = record.stored_settings(invocation.out, portable, asked)
            invocation = replace(invocation, given=given)
        with isolated(invocation):
            yield Run(
                prepare(invocation, space, group), invocation.command.name, invocation.out, stored
            )


@contextmanager
def isolated(invocation: Invocation) -> Iterator[None]:
    """The loop seeds torch's default generators; a caller in Python gets its own state back."""
    device = _device(invocation)
    own_random_state = torch.random.fork_rng([device] if device.type == "cuda" else [])
    advice = naming_flags_when_out_of_memory(invocation.command.flags)
    with advice, own_random_state, torch.enable_grad():
        yield


def prepare(
    invocation: Invocation,
    space: Space | None = None,
    group: Group = Group(),  # noqa: B008 (immutable)
    like: Preprocessing | None = None,
) -> Setup:
    """Read the data, and fill in from the command's preset every setting that is not given."""
    chosen, device = Settings.of(invocation.values()), _device(invocation)
    for name in CUDA_ONLY:
        if getattr(chosen.run, name) and device.type != "cuda":
            raise InputError(
                f"{dashed(name)} is for CUDA, but the device is the CPU. Leave it out."
            )
    space, backend = (
        space or get_space(chosen.run.space),
        resolve_backend(chosen.run.backend, device),
    )
    if chosen.run.weights is not None and not isinstance(space, PretrainedSpace):
        raise InputError("--weights is for a pretrained model. Add --pretrained, or leave it out.")
    display = Display(quiet=chosen.run.quiet or not group.is_leader)
    data = read_data(chosen.data, invocation.objects, display, like)
    values = invocation.fitted_to(space, data, effort_on(device, data))
    settings = Settings.of(with_full_paths(values))
    searched = space.valid_only() if settings.selection.valid_genotypes else space
    return Setup(settings, data, searched, device, backend, group, display)


def with_full_paths(values: Values) -> Values:
    """So that a run can be reopened from any working folder."""
    paths = [
        name
        for name in (*SOURCES, "weights")
        if values.get(name) not in (None, PYTHON_OBJECT, *NAMES)
    ]
    return values | {name: str(Path(values[name]).expanduser().absolute()) for name in paths}


def read_data(
    asked: DataSettings, objects: Values, display: Display, like: Preprocessing | None = None
) -> Data:
    """`load_data` with progress bars. `objects` holds the sources that were passed in Python."""
    options = asked.values() | {name: objects[name] for name in SOURCES if name in objects}
    data, test_data = options.pop("data"), options.pop("test_data")
    if PYTHON_OBJECT in (data, test_data):
        raise InputError(
            "This run read a Dataset in Python. Pass it again there, or give the images as --data."
        )
    with display.stages() as progress:
        return load_data(data, test_data, **options, progress=progress, like=like)


def _device(invocation: Invocation) -> torch.device:
    return resolve_device(RunSettings.of(invocation.values()).device)


def _stored_config(invocation: Invocation) -> Values | None:
    out = invocation.out
    if out is None or not record.is_run(out):
        # In a folder, a run that was killed before its first write starts again.
        if invocation.resume and not os.path.isdir(out or ""):  # noqa: PTH112 (as in `is_run`)
            raise InputError(
                f"--out {out}: there is no such run to resume. "
                "Check the path, or leave out --resume."
            )
        return None
    if not invocation.resume:
        RunFolder(out).close()  # refuses the earlier run's folder now, before the data is read
    stored = record.read_config(out)
    if stored["command"] != invocation.command.name:
        raise InputError(f"{out} is from `ogl {stored['command']}`. Resume it with that command.")
    record.check_same_settings(out, stored["settings"], invocation.given)
    return stored
