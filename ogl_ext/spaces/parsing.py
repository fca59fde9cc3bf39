"""Reading an architecture from text, a file or a run folder, without running any of it."""

import json
import os
import re
import warnings
from contextlib import suppress
from pathlib import Path
from reprlib import repr as brief
from typing import Any

from ogl_ext.errors import InputError
from ogl_ext.runs import read_text
from ogl_ext.spaces.base import Architecture, Space
from ogl_ext.spaces.genotypes import KINDS
from ogl_ext.spaces.mobilenet import LISTS
from ogl_ext.spaces.nni import FIRST_KEYS, from_nni
from ogl_ext.spaces.plain_data import read_literal, sketch
from ogl_ext.spaces.pretrained import PREFIX
from ogl_ext.spaces.published import PUBLISHED
from ogl_ext.spaces.table import get_space, is_built_in

FORMAT_VERSION = 1
MAX_LENGTH = 100_000
FORMS = (
    "Give a run folder, a file, Genotype(...) text, JSON, a NAS-Bench-201 string,"
    f" or one of {', '.join(PUBLISHED)}."
)
# What marks an architecture in a log: a genotype, a key of a dictionary, or a whole nb201 string.
_KEYS = "|".join(("normal", "depths", *FIRST_KEYS))
_NB201_NODE = r"\|(?:\w+~\d\|){1,8}"
_IN_A_LOG = re.compile(
    rf"(?P<call>Genotype\()|(?P<key>['\"](?:{_KEYS})['\"]\s*:)"
    rf"|(?P<nb201>{_NB201_NODE}(?:\+{_NB201_NODE}){{2,8}})"
)


def architecture_file(source: str) -> Path | None:
    """The file that `source` names, directly or as a run folder."""
    # Unlike Path's methods, these accept text that is too long to be a file name.
    if os.path.isdir(source):  # noqa: PTH112
        return Path(source, "architecture.json")
    return Path(source) if os.path.exists(source) else None  # noqa: PTH110


def read_architecture(source: str, space: Space | None = None) -> tuple[Space, Architecture]:
    """The architecture in a run folder, in a file, or in `source` itself, and its space."""
    path = architecture_file(source)
    if path is None:
        if source in PUBLISHED or any(mark in source for mark in "|~({["):
            return parse_architecture(source, space)
        raise InputError(f"{source[:200]!r} is not a file, a folder or an architecture. {FORMS}")
    if os.path.isdir(source) and not path.exists():  # noqa: PTH112
        raise InputError(
            f"{source} has no {path.name}. Give the folder of a run that has selected its"
            " architecture."
        )
    text = read_text(path)
    try:
        return parse_architecture(text, space)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def parse_architecture(text: str, space: Space | None = None) -> tuple[Space, Architecture]:
    """The architecture that `text` spells. Without `space`, its form tells the space."""
    value, named = _plain_value(text.lstrip("\ufeff").strip()), None
    if isinstance(value, dict):
        version = value.get("format_version", FORMAT_VERSION)
        if type(version) is not int or version > FORMAT_VERSION:
            raise InputError(
                f"The architecture has format_version {brief(version)}, and this release reads up"
                f" to {FORMAT_VERSION}. Upgrade ogl_ext."
            )
        if "architecture" in value:
            named, value = value.get("space"), value["architecture"]
            if value is None:
                raise InputError("It holds no architecture. Give the run's folder.")
    if space is None or is_built_in(space.name):
        value = from_nni(value)
    space = space or _infer_space(value, named)
    try:
        return space, space.from_json(value)
    except InputError:
        found = named if isinstance(named, str) else _space_by_form(value)
        if found in (None, space.name) or not any(map(is_built_in, (found, space.name))):
            raise
        raise InputError(
            f"This architecture is of the {str(found)[:200]} space, and one of the {space.name}"
            " space is needed here."
        ) from None


def _space_by_form(value: Any) -> str | None:
    if (
        isinstance(value, dict)
        and "widths" in value
        and is_built_in(f"{PREFIX}{value.get('model')}")
    ):
        return f"{PREFIX}{value.get('model')}"
    if isinstance(value, dict) and any(name in value for name in LISTS):
        return "mobilenet"
    if isinstance(value, dict) and any(kind in value for kind in KINDS):
        return "darts"
    return "nb201" if isinstance(value, str) and "~" in value else None


def _infer_space(value: Any, named: Any) -> Space:
    if named is None:
        if name := _space_by_form(value):
            return get_space(name)
        if isinstance(value, dict):
            raise InputError(
                "The architecture has no 'normal' or 'reduce' cell. If it belongs to a space of"
                " your own, name that with --space module:factory."
            )
        raise InputError(f"This is {sketch(value)}, and not an architecture. {FORMS}")
    if not is_built_in(named):
        # Importing a module runs its code, so only the user may ask for that, never a file.
        raise InputError(
            f"The architecture belongs to the space {str(named)[:200]!r}, which is not built in."
            " If you trust that code, name it with --space."
        )
    return get_space(named)


def _plain_value(text: str) -> Any:
    if text in PUBLISHED:
        return PUBLISHED[text]
    try:
        return json.loads(text)
    except ValueError, RecursionError:
        pass
    if text.startswith("{") and len(text) <= MAX_LENGTH:
        with suppress(InputError):
            return read_literal(text)
    marks = list(_IN_A_LOG.finditer(text))
    # A genotype's log may print other dictionaries, such as its arguments.
    if marks := [mark for mark in marks if mark["call"]] or marks:
        found = _marked_text(text, marks[-1])
        if len(marks) > 1 and found != _marked_text(text, marks[0]):
            warnings.warn("The text holds several architectures. The last is read.", stacklevel=3)
        if marks[-1]["nb201"]:
            return found
        text = found
        with suppress(ValueError, RecursionError):
            return json.loads(text)
    elif "~" in text and "|" in text and "{" not in text:
        return text[text.index("|") : text.rindex("|") + 1]
    if len(text) > MAX_LENGTH:
        raise InputError(f"Over {MAX_LENGTH} characters are too many for an architecture. {FORMS}")
    try:
        return read_literal(text)
    except InputError as error:
        raise InputError(f"{error} {FORMS}") from None


def _marked_text(text: str, mark: re.Match[str]) -> str:
    """The whole architecture that `mark` is a part of."""
    if mark["nb201"]:
        return mark[0]
    opening, closing = "()" if mark["call"] else "{}"
    start = mark.start() if mark["call"] else max(text.rfind("{", 0, mark.start()), 0)
    text, depth = text[start : start + MAX_LENGTH + 1], 0
    for index, character in enumerate(text):
        depth += (character == opening) - (character == closing)
        if character == closing and depth == 0:
            return text[: index + 1]
    return text
