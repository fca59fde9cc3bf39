"""The spaces by name."""

from collections.abc import Callable

from ogl_ext.errors import InputError
from ogl_ext.spaces.base import Space
from ogl_ext.spaces.choice_space import ChoiceSpace
from ogl_ext.spaces.darts import DartsSpace
from ogl_ext.spaces.mobilenet import MobileNetSpace
from ogl_ext.spaces.nb201 import Nb201Space
from ogl_ext.spaces.pretrained import PREFIX, PretrainedSpace
from ogl_ext.spaces.user_code import import_function

SPACES: dict[str, Callable[[], Space]] = {
    "darts": DartsSpace,
    "nb201": Nb201Space,
    "mobilenet": MobileNetSpace,
}


def is_built_in(name: object) -> bool:
    """Whether `get_space` knows this name without running any of the user's code."""
    return isinstance(name, str) and (
        name in SPACES or (name.startswith(PREFIX) and ":" not in name)
    )


def get_space(name: str) -> Space:
    """The space that `--space` names. A name of the form module:factory runs that module's code."""
    if name in SPACES:
        return SPACES[name]()
    if is_built_in(name):
        return PretrainedSpace(name.removeprefix(PREFIX))
    if ":" in name:
        return ChoiceSpace(name, import_function("--space", name))
    raise InputError(f"--space {name!r} is unknown. Use {', '.join(SPACES)} or file.py:factory.")
