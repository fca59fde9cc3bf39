"""A flag is a field of a section, so that its type, default, limits and help are written once."""

import difflib
import re
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, Self, get_args, get_origin

from ogl_ext.config.values import BOOLEANS, parse_value
from ogl_ext.errors import InputError

Values = dict[str, Any]  # by the flags' names, with underscores


def dashed(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True)
class Flag:
    default: Any
    help: str
    low: float | None = None
    high: float | None = None
    choices: Collection[str] = ()
    metavar: str = ""
    switch: bool = False  # it has no --no- form
    bare: Any = None  # its value when it is given without one, or as true
    name: str = ""  # the field's, unless given
    group: str = ""  # its heading in --help
    hint: Any = str

    @property
    def kind(self) -> type:
        """`bool`, `int`, `float` or `str`."""
        return (get_args(self.hint) or (self.hint,))[0]

    @property
    def takes_several(self) -> bool:
        return get_origin(self.hint) is tuple

    def but(self, **changes: Any) -> Self:
        """The flag as one command offers it."""
        return replace(self, **changes)

    def convert(self, value: Any) -> Any:
        """`value` as this flag's type, or an InputError that says what is allowed."""
        if value is None and type(None) in get_args(self.hint):
            return None
        if self.bare is not None and str(value).lower() in BOOLEANS:
            return self.bare if BOOLEANS[str(value).lower()] else None
        if not self.takes_several:
            return self._one(value)
        return tuple(map(self._one, value if isinstance(value, list | tuple | range) else [value]))

    def _one(self, written: Any) -> Any:
        label = dashed(self.name)
        value = parse_value(label, self.kind, written)
        if self.takes_several and re.fullmatch(r"[1-9]\d*,\d{1,2}", str(written)):
            warnings.warn(
                f"{label} {written} is read as one number. Separate several by spaces.",
                stacklevel=1,
            )
        if self.choices and value not in self.choices:
            known = ", ".join(self.choices)
            raise InputError(f"{label} {value!r} is unknown. Use one of: {known}.")
        if self.low is not None and value < self.low:
            raise InputError(f"{label} is {value}, but must be at least {self.low}.")
        if self.high is not None and value > self.high:
            raise InputError(f"{label} is {value}, but must be at most {self.high:.10g}.")
        return value


def setting(default: Any, text: str, **rules: Any) -> Any:
    """A field of a section. `rules` are those of `Flag`."""
    return field(default=default, metadata={"flag": Flag(default, text, **rules)})


@dataclass(frozen=True)
class Section:
    """Settings that belong together. They are checked on construction."""

    title: ClassVar[str]
    prefix: ClassVar[str] = ""  # of the flags of the fields that it inherits

    def __post_init__(self) -> None:
        for name, flag in _flags_by_field(type(self)).items():
            object.__setattr__(self, name, flag.convert(getattr(self, name)))

    @classmethod
    def flags(cls) -> dict[str, Flag]:
        return {flag.name: flag for flag in _flags_by_field(cls).values()}

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        """From those of `values` that are its own."""
        own = _flags_by_field(cls).items()
        return cls(**{name: values[flag.name] for name, flag in own if flag.name in values})

    def values(self) -> Values:
        return {f.name: getattr(self, name) for name, f in _flags_by_field(type(self)).items()}


def _flags_by_field(section: type[Section]) -> dict[str, Flag]:
    flags = {}
    for item in fields(section):
        flag, inherited = item.metadata["flag"], hasattr(section.__base__, item.name)
        name = flag.name or section.prefix * inherited + item.name
        flags[item.name] = flag.but(name=name, group=section.title, hint=item.type)
    return flags


def checked(given: Mapping[str, Any], flags: Mapping[str, Flag], command: str = "search") -> Values:
    """`given` with known names and checked values, from text or from Python values."""
    values = {}
    for key, value in given.items():
        name = key.lstrip("-").replace("-", "_")
        if name not in flags:
            close = difflib.get_close_matches(name, flags, n=1)
            remedy = f"Did you mean {close[0]!r}?" if close else f"See `ogl {command} --help`."
            raise InputError(f"There is no setting {key!r}. {remedy}")
        values[name] = flags[name].convert(value)
    return values
