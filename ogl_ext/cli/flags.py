"""The flags of `search` and `retrain`, derived from the settings."""

import argparse
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from ogl_ext.methods import METHODS
from ogl_ext.samplers import SAMPLERS
from ogl_ext.workflows.settings import FIELDS, flag, in_sections, kind_of
from ogl_ext.workflows.settings_file import read_settings

_METAVARS = {int: "N", float: "X", str: "TEXT"}
_TABLES: dict[str, Iterable[str]] = {"sampler": SAMPLERS, "method": METHODS}
# The other defaults come from the preset.
_FIXED_DEFAULTS = ("preset", "seed", "device", "backend", "space", "data", "method")


def add_run_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", metavar="DIR", help="run folder (default: a new one in runs/)")
    parser.add_argument("--resume", action="store_true", help="continue the run in --out")
    parser.add_argument(
        "--settings", metavar="FILE", help="'name = value' lines, or JSON; flags override it"
    )
    parser.epilog = "Sizes and schedules that are not given come from the preset."


def add_setting_flags(
    parser: argparse.ArgumentParser,
    sections: Iterable[str],
    short_names: Mapping[str, str] | None = None,
    without: Collection[str] = (),
) -> None:
    """One flag per setting. Values stay text here, and are checked like a settings file's."""
    aliases = {name: [flag(short)] for short, name in (short_names or {}).items()}
    for section in sections:
        group = parser.add_argument_group(section)
        for name in in_sections(section):
            if name in without:
                continue
            field, kind = FIELDS[name], kind_of(name)
            text = field.metadata["help"]
            if choices := field.metadata["choices"] or _TABLES.get(name):
                text += f": {', '.join(choices)}"
            if name in _FIXED_DEFAULTS:
                text += f" (default: {field.default})"
            form: dict[str, Any] = (
                {"action": argparse.BooleanOptionalAction}
                if kind is bool
                else {"metavar": _METAVARS[kind]}
            )
            group.add_argument(*aliases.get(name, []), flag(name), dest=name, help=text, **form)


def from_flags(arguments: argparse.Namespace) -> dict[str, Any]:
    return {n: value for n, value in vars(arguments).items() if n in FIELDS and value is not None}


def from_file(arguments: argparse.Namespace) -> dict[str, Any]:
    """The settings file's values, less a number of steps that a flag's epochs replace."""
    values = {} if arguments.settings is None else read_settings(Path(arguments.settings))
    for phase in ("", "retrain_"):
        if getattr(arguments, f"{phase}epochs", None) is not None:
            values.pop(f"{phase}steps", None)
    return values
