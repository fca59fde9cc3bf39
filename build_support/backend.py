"""The PEP 517 back end: that of setuptools, but it asks for NVIDIA's compiler where needed."""

from setuptools import build_meta
from setuptools.build_meta import *  # noqa: F403

from build_support import cuda

ConfigSettings = dict[str, str | list[str] | None] | None


def get_requires_for_build_wheel(config_settings: ConfigSettings = None) -> list[str]:
    return [*build_meta.get_requires_for_build_wheel(config_settings), *cuda.build_requirements()]


def get_requires_for_build_editable(config_settings: ConfigSettings = None) -> list[str]:
    own = build_meta.get_requires_for_build_editable(config_settings)
    return [*own, *cuda.build_requirements()]
