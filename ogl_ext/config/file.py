"""Reads `--settings FILE`: `name = value` lines, a JSON object, or a run's `config.json`."""

import json
import re
from pathlib import Path

from ogl_ext.config.flags import Values, checked
from ogl_ext.config.machine import for_this_machine
from ogl_ext.config.settings import FLAGS, with_defaults
from ogl_ext.errors import InputError
from ogl_ext.runs import read_json, read_text

_LINE = re.compile(r"""["']?([\w-]+)["']?\s*[=:;\t]\s*(.*)""")
_QUOTED = re.compile(r"""(["'])(.*?)\1\s*;*\s*(#.*)?""")


def read_settings(path: Path, flags: Values | None = None) -> Values:
    """The checked settings in the file at `path`. `flags` are those that were given beside it."""
    text = read_text(path)
    stored = read_json(path) if text.lstrip().startswith("{") else None
    try:
        if stored is None:
            return checked(_from_lines(text), FLAGS)
        # As text, 400.000 is checked as it would be in a flag.
        stored = json.loads(text, parse_float=str)
        stored.pop("format_version", None)
        settings = stored["settings"] if isinstance(stored.get("settings"), dict) else stored
        if "command" in stored:  # a run's config.json leaves nothing to the preset, even a null
            return for_this_machine(with_defaults(settings), flags or {})
        return {name: v for name, v in checked(settings, FLAGS).items() if v is not None}
    except InputError as error:
        raise InputError(f"--settings {path}: {error}") from None


def _from_lines(text: str) -> Values:
    settings: Values = {}
    for number, line in enumerate(map(str.strip, text.splitlines()), start=1):
        if not line.strip(";") or line.startswith("#"):
            continue
        match = _LINE.fullmatch(line)
        if not match:
            raise InputError(f"Line {number} is {line[:60]!r}. Write it as: name = value")
        name, value = match[1].lstrip("-").replace("-", "_"), match[2]
        if name in settings:
            raise InputError(f"Line {number} sets {name} a second time. Keep one.")
        quoted = _QUOTED.fullmatch(value)
        settings[name] = quoted[2] if quoted else re.split(r"\s#", value)[0].rstrip("; \t")
    return settings
