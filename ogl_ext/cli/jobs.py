"""The command line of a job, which follows from its `Command`."""

import argparse
from functools import cache
from typing import Any, NamedTuple

from ogl_ext.config.command import Command
from ogl_ext.config.flags import Flag, dashed

_METAVARS = {int: "N", float: "X", str: "TEXT"}
# The defaults in these groups seldom hold, since a preset replaces them.
_FROM_PRESET = ("augmentation", "supernet", "selection", "retraining")


class JobCommand(NamedTuple):
    job: Command

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        """Values stay text here, and are checked like those of a settings file."""
        job, group = self.job, cache(parser.add_argument_group)
        parser.usage, parser.epilog = " ".join(["%(prog)s", *job.positional, "[flags]"]), job.epilog
        for name, text in job.positional.items():
            parser.add_argument(name, help=text)
        short = {name: [dashed(alias)] for alias, name in job.short_names.items()}
        for name in dict.fromkeys([*job.common, *job.flags]):
            flag, names = job.flags[name], [*short.get(name, []), dashed(name)]
            heading = "the flags that most people need" if name in job.common else flag.group
            group(heading).add_argument(*names, dest=name, help=_help(flag), **_form(flag))

    def run(self, arguments: argparse.Namespace) -> None:
        given = vars(arguments)
        self.job.function(*[given.pop(name) for name in self.job.positional], **given)


def _help(flag: Flag) -> str:
    text = flag.help + (f": {', '.join(flag.choices)}" if flag.choices else "")
    if not flag.default or flag.group in _FROM_PRESET or "default" in text:
        return text
    shown = " ".join(map(str, flag.default)) if flag.takes_several else flag.default
    return f"{text} (default: {shown})"


def _form(flag: Flag) -> dict[str, Any]:
    if flag.kind is bool:
        return {"action": "store_true" if flag.switch else argparse.BooleanOptionalAction}
    several = "*" if flag.default else "+"  # no values at all switch a default off
    metavar = flag.metavar or _METAVARS[flag.kind]
    if flag.bare is not None:
        return {"metavar": metavar, "nargs": "?", "const": flag.bare}
    return {"metavar": metavar, "nargs": several if flag.takes_several else None}
