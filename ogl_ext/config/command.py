"""A job's command, and one invocation to it from the command line or from Python."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from ogl_ext.config.effort import Effort
from ogl_ext.config.file import read_settings
from ogl_ext.config.flags import Flag, Section, Values, checked, dashed, setting
from ogl_ext.config.precedence import resolve
from ogl_ext.config.presets import Preset, reading_preset, search_preset, task_of, tuning_balance
from ogl_ext.config.settings import FLAGS, SOURCES, Settings
from ogl_ext.data import Data
from ogl_ext.errors import InputError
from ogl_ext.spaces import Space
from ogl_ext.spaces.pretrained import PREFIX, PretrainedSpace

# Stands in the settings for a Python object, which only the caller can supply again.
PYTHON_OBJECT = "<Python object>"
_SPACE_FLAGS = {"space", "pretrained"}


@dataclass(frozen=True)
class FolderFlags(Section):
    title = "folder"
    out: str | None = setting(None, "run folder (default: a new one in runs/)", metavar="DIR")
    resume: bool = setting(False, "continue the run in --out", switch=True)
    settings: str | None = setting(
        None, "'name = value' lines, or JSON; flags override it", metavar="FILE"
    )


@dataclass(frozen=True)
class Invocation:
    """What the user asked for, checked. Nothing has been read or written yet."""

    command: Command
    given: Values
    out: Path | None = None
    resume: bool = False
    objects: Values = field(default_factory=dict)  # those that `given` has as PYTHON_OBJECT
    inherited: Values = field(default_factory=dict)  # from an earlier run

    def values(self, preset: Values | None = None) -> Values:
        """With no `preset`, they are enough to read the data, which a preset depends on."""
        reading = reading_preset(Settings.of(resolve(self.given, run=self.inherited)))
        return resolve(self.given, run=self.inherited, preset=(preset or {}) | reading)

    def fitted_to(self, space: Space, data: Data, effort: Effort) -> Values:
        """Every value, with the command's preset for this space, data and device."""
        chosen, images = Settings.of(self.values()), len(data.train)
        preset = self.command.preset(space, task_of(data), images, chosen, effort)
        if isinstance(space, PretrainedSpace):
            preset["balance"] = tuning_balance(data)
        return self.values(preset)


@dataclass(frozen=True)
class Command:
    """The command line calls `function` with the positional arguments and all the flags."""

    name: str
    function: Callable[..., object]
    flags: Mapping[str, Flag]
    common: tuple[str, ...] = ()  # the flags that --help shows first
    epilog: str = "Sizes and schedules that are not given come from the preset."
    positional: Mapping[str, str] = field(default_factory=dict)  # the help, by name
    short_names: Mapping[str, str] = field(default_factory=dict)
    preset: Preset = search_preset

    def invocation(self, resume: object = False, **arguments: Any) -> Invocation:
        """An argument that is None counts as not given."""
        flags = self._in_full({name: v for name, v in arguments.items() if v is not None})
        objects = {
            name: flags[name]
            for name in (*SOURCES, "cost")
            if not isinstance(flags.get(name), str | os.PathLike | None)
        }
        if isinstance(flags.get("device"), torch.device):
            flags["device"] = str(flags["device"])
        flags = self.checked(flags | dict.fromkeys(objects, PYTHON_OBJECT))
        out, file = flags.pop("out", None), flags.pop("settings", None)
        if resume and out is None:
            raise InputError("--resume needs --out, naming the run's folder.")
        written = {} if file is None else self._read(Path(file), flags)
        if flags.keys() & _SPACE_FLAGS:
            # The file's weights belong to its own model, if it names one.
            spaces = [_with_pretrained_space(each).get("space") for each in (flags, written)]
            stale = _SPACE_FLAGS | (set() if spaces[1] in (None, spaces[0]) else {"weights"})
            written = {name: v for name, v in written.items() if name not in stale}
        given = _with_pretrained_space(resolve(flags, file=written))
        return Invocation(self, given, None if out is None else Path(out), bool(resume), objects)

    def checked(self, values: Mapping[str, Any]) -> Values:
        for name in values.keys() & FLAGS.keys() - self.flags.keys():
            raise InputError(
                f"{dashed(name)} belongs to a search, not to {self.name}. Leave it out."
            )
        return checked(values, self.flags, self.name)

    def _read(self, file: Path, flags: Values) -> Values:
        """One file can serve several commands, so another command's settings are passed over."""
        written = read_settings(file, flags)
        if written.keys().isdisjoint(self.short_names.values()):
            written = self._in_full(written)
        return self.checked({name: v for name, v in written.items() if name in self.flags})

    def _in_full(self, values: Values) -> Values:
        return {self.short_names.get(name, name): value for name, value in values.items()}


def _with_pretrained_space(given: Values) -> Values:
    """`--pretrained NAME` stands for a space."""
    if (model := given.get("pretrained")) is None:
        return given
    given = given | {"pretrained": (model := model.removeprefix(PREFIX))}
    if not model or ":" in model:
        raise InputError(
            f"--pretrained {model[:200]!r} is not one of timm's models. Give its name."
        )
    if given.get("space", PREFIX + model) != PREFIX + model:
        raise InputError(
            f"--pretrained is a space of its own, so it cannot go with --space {given['space']}. "
            "Leave one of them out."
        )
    return given | {"space": PREFIX + model}
