"""The settings of `adapt`: its own options, those it shares with `search`, and its presets."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from ogl_ext.adaxpert.distances import DISTANCES
from ogl_ext.errors import InputError
from ogl_ext.workflows.presets import before_loading, override
from ogl_ext.workflows.settings import Settings, flag, normalise, parse_value

SPACE = "mobilenet"
# The settings of a search that have no meaning here.
UNUSED = (
    *(
        "align",
        "half_split",
        "half_resolution",
        "allow_degenerate",
        "max_skips",
        "cost",
        "max_cost",
    ),
    *("selection", "generations", "oversample", "trial_steps", "trial_batch_size"),
    *("playoff", "plain_pools", "valid_genotypes"),
    *("retrain", "retrain_on_valid", "drop_path", "auxiliary"),
)
# These describe one call and its machine, so the next call does not inherit them.
LOCAL = ("device", "backend", "bf16", "channels_last", "quiet", "checkpoint_seconds")


def _option(default: Any, text: str, low: float = 0, high: float = 1e6) -> Any:
    return field(default=default, metadata={"help": text, "range": (low, high)})


@dataclass(frozen=True)
class Options:
    """The defaults are the quick preset's."""

    threshold: float = _option(0.02, "adapt when accuracy drops by more than this fraction", high=1)
    distance: str = _option("wasserstein", f"between old and new data: {', '.join(DISTANCES)}")
    check_images: int = _option(10_000, "most images that the drop and distance use", 2, 2**62)
    trade_off: float = _option(3e-4, "lambda, the weight of multiply-adds in the reward")
    entropy: float = _option(2e-4, "weight of the entropy bonus")
    controller_batch: int = _option(4, "architectures for each update of the controller", 1, 4096)
    controller_lr: float = _option(0.005, "the controller's learning rate", high=1)
    controller_weight_decay: float = _option(0.0, "the controller's weight decay", high=1)


OPTIONS = {item.name: item for item in fields(Options)}


def checked(given: Mapping[str, Any]) -> dict[str, Any]:
    """Options and settings, from text or from Python values, or an InputError."""
    values = normalise({name: value for name, value in given.items() if name not in OPTIONS})
    for name in values.keys() & UNUSED:
        raise InputError(f"{flag(name)} belongs to a search, not to adapt. Leave it out.")
    if values.get("space", SPACE) != SPACE:
        raise InputError(f"--space {values['space']}: adapt works in {SPACE} only. Leave it out.")
    return values | {name: _convert(name, given[name]) for name in OPTIONS if name in given}


def _convert(name: str, value: Any) -> Any:
    value = parse_value(flag(name), type(OPTIONS[name].default), value)
    low, high = OPTIONS[name].metadata["range"]
    if name == "distance":
        if value not in DISTANCES:
            raise InputError(f"--distance is {value!r}. Use one of: {', '.join(DISTANCES)}.")
    elif not low <= value <= high:
        raise InputError(f"{flag(name)} is {value}, but must be from {low:g} to {high:g}.")
    return value


def inherit(earlier: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """`given`, with what an earlier call was given where `given` says nothing of the matter."""
    replaced = {"steps": "epochs", "retrain_steps": "retrain_epochs", "test_data": "data"}
    kept = {
        name: value
        for name, value in earlier.items()
        if name not in LOCAL and replaced.get(name) not in given
    }
    return kept | dict(given)


def shared(given: Mapping[str, Any]) -> dict[str, Any]:
    """The part of `given` that `search` has too."""
    return {name: value for name, value in given.items() if name not in OPTIONS}


def resolve(given: Mapping[str, Any], images: int) -> tuple[Settings, Options]:
    """Fill in from the preset, for this many training images."""
    preset = _paper() if given.get("preset") == "paper" else _quick(images)
    chosen = before_loading(shared(given))
    reading = {"resized_crops": chosen.resized_crops, "flip": chosen.flip}
    values = override({"space": SPACE, "method": "none"} | reading | preset, given)
    options = {name: values[name] for name in OPTIONS if name in values}
    return Settings(**shared(values)), Options(**options)


def _quick(images: int) -> dict[str, Any]:
    """Minutes on a small CPU."""
    batch_size = 64 if images >= 1000 else 32

    def steps(epochs: int, most: int) -> int:
        return max(200, min(epochs * images // batch_size, most))

    retrain_steps = steps(epochs=30, most=1200)
    return {
        "channels": 4,
        "batch_size": batch_size,
        "steps": steps(epochs=15, most=300),
        "lr": 0.035,
        "warmup": 0.05,
        "nesterov": True,
        "weight_decay": 5e-5,
        "shift": 1 / 8 if retrain_steps * batch_size >= 20 * images else 1 / 24,
        "padding": "reflect",
        "candidates": 240,
        "screen_images": 128,
        "calibration_batches": 1,
        "finalists": 6,
        "final_images": 2000,
        "retrain_channels": 4,
        "retrain_batch_size": batch_size,
        "retrain_steps": retrain_steps,
        "retrain_lr": 0.1,
        "retrain_warmup": 0.1,
        "retrain_nesterov": True,
        "retrain_weight_decay": 5e-4,
        "label_smoothing": 0.1,
        "balance": 0.5,
        "recalibrate": True,
        "undo_harm": True,
    }


def _paper() -> dict[str, Any]:
    """Sections A and B of the paper's supplement."""
    return {
        "channels": 16,
        "batch_size": 256,
        "epochs": 180,
        "lr": 0.045,
        "weight_decay": 5e-5,
        "candidates": 6000,
        "screen_images": 256,
        "finalists": 1,
        "retrain_channels": 16,
        "retrain_batch_size": 256,
        "retrain_epochs": 180,
        "retrain_lr": 0.1,
        "retrain_weight_decay": 5e-5,
        "undo_harm": True,
        "check_images": 2**61,
        "controller_batch": 1,
        "controller_lr": 2e-4,
        "controller_weight_decay": 5e-4,
    }
