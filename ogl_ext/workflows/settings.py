"""Every setting of a search or a retraining. Flags and settings files are derived from it."""

import difflib
import math
import os
import re
import typing
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any

from ogl_ext.data.versions import FIRST, NEWEST
from ogl_ext.errors import InputError
from ogl_ext.kernels import BACKENDS, MAX_RANK

_MAX_COUNT = 2**62


def _setting(
    section: str,
    default: Any,
    text: str,
    *,
    low: float | None = None,
    high: float | None = None,
    choices: tuple[str, ...] = (),
) -> Any:
    limits = {"low": low, "high": high, "choices": choices}
    return field(default=default, metadata={"section": section, "help": text, **limits})


@dataclass(frozen=True)
class Settings:
    """Validated on construction. A preset replaces most of these defaults.

    A new setting's default must do what runs did before it existed: stored runs are given it.
    """

    preset: str = _setting("run", "quick", "sizes and schedules", choices=("quick", "paper"))
    seed: int = _setting("run", 0, "seed of every random choice", low=0, high=2**32 - 1)
    device: str = _setting("run", "auto", "auto, cpu, cuda or cuda:N")
    backend: str = _setting("run", "auto", "kernels", choices=BACKENDS)
    bf16: bool = _setting("run", False, "bfloat16 autocast (CUDA only)")
    channels_last: bool = _setting("run", False, "channels-last memory format (CUDA only)")
    checkpoint_seconds: float = _setting("run", 45.0, "longest time between checkpoints", low=0)
    quiet: bool = _setting("run", False, "print nothing but errors")
    space: str = _setting("run", "darts", "darts, nb201, mobilenet or module:factory")

    data: str = _setting("data", "digits", "a data set's name, or a folder, table or .npz file")
    test_data: str | None = _setting("data", None, "test images (default: the data's own)")
    class_level: int | None = _setting(
        "data", None, "level of folders that names the classes; 1 is the first", low=1, high=100
    )
    reader_version: int = _setting(
        "data", FIRST, "way of reading files (default: the newest)", low=FIRST, high=NEWEST
    )
    image_size: int | None = _setting("data", None, "resize images to this side", low=1)
    flip: bool | None = _setting("data", None, "mirror training images (default: if known safe)")
    resized_crops: bool = _setting("data", False, "ImageNet's resized crops and colour jitter")
    shift: float = _setting(
        "augmentation", 0.125, "largest random move, as a share of the side", low=0, high=0.5
    )
    padding: str = _setting(
        "augmentation", "black", "what a move brings into view", choices=("reflect", "black")
    )

    sampler: str = _setting("supernet", "random", "how each step's architecture is drawn")
    sampler_options: str = _setting("supernet", "", "the sampler's own, as 'name=value ...'")
    method: str = _setting("supernet", "ogl", "the method against forgetting")
    method_options: str = _setting("supernet", "", "the method's own, as 'name=value ...'")
    rank: int = _setting(
        "supernet", 4, "gradient directions kept per operation", low=0, high=MAX_RANK
    )
    cells: int | None = _setting("supernet", None, "cells", low=1, high=1000)
    channels: int | None = _setting("supernet", None, "channels of the first cell", low=1, high=1e6)
    align: bool = _setting("supernet", False, "start every option close to the identity")
    plain_pools: bool = _setting("supernet", False, "in darts, no batch norm after a pool")
    half_resolution: bool | None = _setting("supernet", None, "train and score on half-size images")
    supernet_shift: float | None = _setting(
        "supernet", None, "--shift, for the supernet alone", low=0, high=0.5
    )
    epochs: int = _setting("supernet", 1, "passes over the training images", low=1)
    steps: int | None = _setting("supernet", None, "exactly this many steps, not epochs", low=1)
    batch_size: int = _setting("supernet", 64, "images a step, over all processes", low=2)
    lr: float = _setting("supernet", 0.025, "peak learning rate", low=0)
    min_lr: float = _setting("supernet", 0.0, "final learning rate", low=0)
    warmup: float = _setting("supernet", 0.0, "share of steps with a rising rate", low=0, high=1)
    nesterov: bool = _setting("supernet", False, "Nesterov momentum")
    weight_decay: float = _setting("supernet", 3e-4, "weight decay", low=0)
    grad_clip: float = _setting("supernet", 5.0, "largest gradient norm; 0 for no limit", low=0)
    half_split: bool = _setting("supernet", False, "validate on half of all non-test images")

    selection: str = _setting(
        "selection",
        "combined",
        "choose by supernet loss, mostly by capacity, or by supernet accuracy alone",
        choices=("loss", "combined", "supernet"),
    )
    candidates: int = _setting("selection", 100, "architectures scored", low=1, high=1e6)
    generations: int = _setting(
        "selection", 0, "rounds that breed candidates from the best; 0 only draws", low=0, high=1e6
    )
    oversample: int = _setting(
        "selection", 1, "draw this many times as many, and keep the largest", low=1, high=100
    )
    finalists: int = _setting("selection", 5, "best candidates, which get a second round", low=1)
    trial_steps: int = _setting("selection", 100, "steps of a finalist's trial; 0 for none", low=0)
    playoff: int = _setting(
        "selection", 0, "finalists that get a second trial, five times as long", low=0
    )
    trial_batch_size: int = _setting("selection", 32, "images a step in a trial", low=2)
    screen_images: int = _setting("selection", 640, "validation images for all candidates", low=1)
    final_images: int | None = _setting(
        "selection", None, "validation images for the finalists (default: all)", low=1
    )
    calibration_batches: int = _setting(
        "selection", 2, "training batches that batch-norm statistics come from", low=1
    )
    allow_degenerate: bool = _setting(
        "selection", False, "let cells with dead nodes or few convolutions compete"
    )
    valid_genotypes: bool = _setting(
        "selection", False, "in darts, no 'none' edges, and no node that takes an input twice"
    )
    max_params: int | None = _setting("selection", None, "limit on parameters", low=0)
    max_madds: int | None = _setting("selection", None, "limit on multiply-adds", low=0)
    max_skips: int | None = _setting("selection", None, "limit on a cell's skips", low=0)
    cost: str | None = _setting("selection", None, "file.py:function giving a network's cost")
    max_cost: float | None = _setting("selection", None, "limit on that cost")
    retrain: bool = _setting("selection", True, "retrain and test the selected architecture")

    retrain_cells: int | None = _setting("retraining", None, "cells", low=1, high=1000)
    retrain_channels: int | None = _setting(
        "retraining", None, "channels of the first cell", low=1, high=1e6
    )
    retrain_epochs: int = _setting("retraining", 1, "passes over the training images", low=1)
    retrain_steps: int | None = _setting(
        "retraining", None, "exactly this many steps, not epochs", low=1
    )
    retrain_batch_size: int = _setting("retraining", 96, "images a step, over all processes", low=2)
    retrain_lr: float = _setting("retraining", 0.025, "peak learning rate", low=0)
    retrain_warmup: float = _setting(
        "retraining", 0.0, "share of steps with a rising rate", low=0, high=1
    )
    retrain_nesterov: bool = _setting("retraining", False, "Nesterov momentum")
    retrain_weight_decay: float = _setting("retraining", 3e-4, "weight decay", low=0)
    retrain_grad_clip: float = _setting(
        "retraining", 5.0, "largest gradient norm; 0 for no limit", low=0
    )
    retrain_on_valid: bool = _setting("retraining", False, "train on the validation images too")
    epoch_decay: float | None = _setting(
        "retraining", None, "factor on the rate after each epoch (default: cosine)", low=0, high=1
    )
    zoom: float = _setting(
        "retraining", 0.0, "grow or shrink images by a factor of up to 1 + this", low=0, high=3
    )
    turn: float = _setting("retraining", 0.0, "largest rotation, in degrees", low=0, high=180)
    balance: float = _setting(
        "retraining", 0.0, "from 0, classes as they come, to 1, all equally often", low=0, high=1
    )
    cutout: float = _setting(
        "retraining", 0.0, "side of the blanked square, as a share of the image's", low=0, high=1
    )
    drop_path: float = _setting("retraining", 0.0, "final drop-path probability", low=0, high=0.9)
    auxiliary: float = _setting("retraining", 0.0, "weight of the auxiliary head's loss", low=0)
    recalibrate: bool = _setting(
        "retraining", False, "recompute batch-norm statistics on plain images at the end"
    )
    undo_harm: bool = _setting(
        "retraining", False, "undo --recalibrate if it lowers validation accuracy"
    )
    label_smoothing: float = _setting("retraining", 0.0, "label smoothing", low=0, high=1)

    def __post_init__(self) -> None:
        for name in FIELDS:
            object.__setattr__(self, name, convert(name, getattr(self, name)))


FIELDS = {item.name: item for item in fields(Settings)}
_HINTS = typing.get_type_hints(Settings)
_MAYBE_THOUSANDS = re.compile(r"([+-]?[1-9]\d{0,2})([.,])(\d{3})")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def in_sections(*sections: str) -> list[str]:
    """The names of the settings in these sections."""
    return [name for name, item in FIELDS.items() if item.metadata["section"] in sections]


def kind_of(name: str) -> type:
    """`bool`, `int`, `float` or `str`."""
    return (typing.get_args(_HINTS[name]) or (_HINTS[name],))[0]


def normalise(given: Mapping[str, Any]) -> dict[str, Any]:
    """`given` with known names and checked values, from text or from Python values."""
    result = {}
    for key, value in given.items():
        name = key.lstrip("-").replace("-", "_")
        if name not in FIELDS:
            close = difflib.get_close_matches(name, FIELDS, n=1)
            remedy = f"Did you mean {close[0]!r}?" if close else "See `ogl search --help`."
            raise InputError(f"There is no setting {key!r}. {remedy}")
        result[name] = convert(name, value)
    return result


def completed(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A run's stored settings, and the defaults of those that are newer than the run."""
    return {name: item.default for name, item in FIELDS.items()} | dict(stored)


def convert(name: str, value: Any) -> Any:
    """`value` as the type of setting `name`, or an InputError that says what is allowed."""
    if value is None and typing.get_args(_HINTS[name]):
        return None
    value = parse_value(flag(name), kind_of(name), value)
    low, high, choices = (FIELDS[name].metadata[key] for key in ("low", "high", "choices"))
    if choices and value not in choices:
        raise InputError(f"{flag(name)} is {value!r}. Use one of: {', '.join(choices)}.")
    if low is not None and value < low:
        raise InputError(f"{flag(name)} is {value}, but must be at least {low}.")
    if high is not None and value > high:
        raise InputError(f"{flag(name)} is {value}, but must be at most {high:.10g}.")
    return value


def parse_value(label: str, kind: type, value: Any) -> Any:
    """`value`, which may be text, as a `kind`."""
    if kind is str and isinstance(value, str | os.PathLike):
        return os.fspath(value)
    if kind is bool and str(value).lower() in _BOOLEANS:
        return _BOOLEANS[str(value).lower()]
    if kind in (int, float) and isinstance(value, str | Real) and not isinstance(value, bool):
        text = _for_float(label, kind, value.strip()) if isinstance(value, str) else value
        try:
            number = float(text)
        except (ValueError, OverflowError):
            number = math.nan
        if kind is float and math.isfinite(number):
            return number
        if kind is int and number.is_integer() and abs(number) < _MAX_COUNT:
            return int(value) if isinstance(value, Integral) else int(number)
    wanted = {
        str: "text",
        bool: "true or false",
        int: "a whole number without separators, such as 400000",
        float: "a finite number, such as 0.025 or 400000",
    }
    shown = repr(value) if isinstance(value, str | Real | None) else f"a {type(value).__name__}"
    raise InputError(f"{label} is {shown}, but must be {wanted[kind]}.")


def _for_float(label: str, kind: type, text: str) -> str:
    """`text` as `float` reads it. A comma is a decimal mark, unless it could group thousands."""
    if kind is int:
        return "" if text.endswith(".000") else text
    if match := _MAYBE_THOUSANDS.fullmatch(text):
        whole, mark, rest = match.groups()
        if mark == ",":
            raise InputError(
                f"{label} is {text!r}, which can be read in two ways. "
                f"Write {whole}{rest} or {whole}.{rest.rstrip('0') or 0}."
            )
        if rest == "000":
            warnings.warn(
                f"{label} {text} is read as {whole}. For thousands, write {whole}000.", stacklevel=2
            )
    return text.replace(",", ".")
