"""Which source of a value wins."""

from collections.abc import Mapping
from typing import Any

from ogl_ext.config.flags import Values

_TRAININGS = ("", "retrain_")
_PLANNED_BY_MINUTES = [
    *("steps", "epochs", "retrain_steps", "retrain_epochs"),
    *("candidates", "finalists", "playoff"),
]
# A rate or a decay that suits one optimizer is useless with the other.
_USUAL = {"sgd": {"lr": 0.025, "weight_decay": 3e-4}, "adamw": {"lr": 2e-3, "weight_decay": 0.05}}


def trial_batch_size(retraining: int) -> int:
    """A trial's rate follows its batch's share of the retraining's, so that share is kept."""
    return max(retraining // 2, 32)


def resolve(
    flags: Mapping[str, Any],
    *,
    file: Mapping[str, Any] | None = None,
    run: Mapping[str, Any] | None = None,
    preset: Mapping[str, Any] | None = None,
) -> Values:
    """Flags win over a file, both over an earlier run, and all over the preset.

    The file is the user's own word, like the flags. A run and a preset are whole designs, so
    what depends on a changed value is changed with it.
    """
    replaced = [f"{prefix}steps" for prefix in _TRAININGS if f"{prefix}epochs" in flags]
    replaced += [f"{prefix}lr_falls_above" for prefix in _TRAININGS if f"{prefix}lr" in flags]
    replaced += _PLANNED_BY_MINUTES * ("minutes" in flags)
    values = {name: v for name, v in (file or {}).items() if name not in replaced} | dict(flags)
    for design in filter(None, (run, preset)):
        values = {**design, **_consequences(design, values), **values}
    return values


def _consequences(design: Mapping[str, Any], given: Mapping[str, Any]) -> Values:
    values: Values = {}
    if "oversample" in given:
        values["generations"] = 0  # all candidates are then the largest of the draws
    if "shift" in given:
        values["supernet_shift"] = None
    if given.get("shift") == 0:  # the user wants the images where they are
        values |= {"zoom": 0.0, "turn": 0.0}
    if "batch_size" in given:
        values["retrain_batch_size"] = given["batch_size"]
    batch_size = {**values, **given}.get("retrain_batch_size")
    if batch_size and "trial_batch_size" in design:
        values["trial_batch_size"] = min(design["trial_batch_size"], trial_batch_size(batch_size))
    if given.get("steps") and design.get("trial_steps"):
        values["trial_steps"] = min(design["trial_steps"], given["steps"])
    for prefix in _TRAININGS:
        designed = design.get(f"{prefix}optimizer", "sgd")
        if (
            f"{prefix}lr" in design
            and (own := given.get(f"{prefix}optimizer", designed)) != designed
        ):
            values |= {prefix + name: value for name, value in _USUAL[own].items()}
            values |= {"muon": 0.0} if prefix else {"min_lr": 0.0}
        if design.get(f"{prefix}lr_falls_above") and f"{prefix}lr" in {*given, *values}:
            values[f"{prefix}lr_falls_above"] = None  # it belongs to the design's own rate
        steps, epochs, batch = (prefix + name for name in ("steps", "epochs", "batch_size"))
        if design.get(steps):
            # Another batch size changes the number of steps, not the images seen.
            scaled = design[steps] * design[batch] / {**design, **values, **given}[batch]
            values[steps] = None if epochs in given else max(1, round(scaled))
    return values
