"""Where an optimizer's state dictionary keeps the bases or filters, and checks on saved state.

`torch.distributed.checkpoint` keeps only each parameter's state and the groups. So from format 2,
a basis or filter lies in the state of its first parameter, as nested tensors and whole numbers.
Format 1 had them all under the top-level key, which now holds only the header.

Every check is made before any of the state is taken.
"""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ogl_ext.errors import InputError
from ogl_ext.kernels.bases import SlotShape
from ogl_ext.kernels.rules import COUNT, MOMENTS

FORMAT_VERSION = 2
KEY = "protection"
# Those tools also drop the state of frozen parameters, so a trainable one repeats theirs.
_FROZEN = "of_frozen"
# They refuse a flattened state in which a parameter has no entry, so such a one gets this mark.
_STATELESS = "stateless"

# The state of each basis or filter, under the parameter that it is saved with.
Protections = dict[Tensor, dict[str, Any]]


def check_header(saved: Any, what: str, newest: int, **expected: Any) -> None:
    """Refuse a state of a format after `newest`, or one whose `expected` entries differ."""
    version = saved.get("format_version") if isinstance(saved, Mapping) else None
    if not isinstance(version, int):
        raise InputError(f"This is not a saved {what}: it has no format_version.")
    if version > newest:
        raise InputError(f"The saved {what} has the newer format {version}; upgrade ogl_ext.")
    check_entries(saved, what, **expected)


def check_entries(saved: Mapping[str, Any], what: str, **expected: Any) -> None:
    for key, value in expected.items():
        if saved.get(key) != value:
            found, wanted = (f"{entry!r:.80}" for entry in (saved.get(key), value))
            raise InputError(f"The saved {what} has {key} {found}, but this one has {wanted}.")


def check_tensor(saved: Any, like: Tensor, what: str) -> None:
    if not isinstance(saved, Tensor) or (saved.shape, saved.dtype) != (like.shape, like.dtype):
        raise InputError(f"The saved {what} must be {like.dtype} of shape {tuple(like.shape)}.")
    if not saved.isfinite().all():
        raise InputError(f"The saved {what} is damaged: it has values that are not finite.")


def check_counts(counts: list[int], shape: SlotShape) -> None:
    tracked, in_effect, _ = counts
    if min(counts) < 0 or tracked > shape.capacity or in_effect > min(tracked, shape.limit):
        raise InputError("The saved gradient space is damaged: its counts are impossible.")


def spare_entry(spare: int | None) -> dict[str, int]:
    """The default is left out, so that such a state is laid out as release 0.1's are."""
    return {} if spare is None else {"spare": spare}


def check_spare(
    saved: Mapping[str, Any], shapes: list[SlotShape], rank: int, spare: int | None
) -> None:
    found = saved.get("spare")
    if not isinstance(found, int | None) or any(
        SlotShape.of(shape.size, rank, found) != shape for shape in shapes
    ):
        theirs, ours = (
            "the default spare" if n is None else f"spare={n!r:.80}" for n in (found, spare)
        )
        raise InputError(f"The saved bases have {theirs}, but these have {ours}.")


def packed(
    usual: dict[str, Any], parameters: list[Tensor], protections: Protections, commit: str
) -> dict[str, Any]:
    """Torch's `usual` state dictionary, with the protections added."""
    positions = {parameter: position for position, parameter in enumerate(parameters)}
    state = {key: _without_protection(entry) for key, entry in usual["state"].items()}
    header = {"format_version": FORMAT_VERSION, "manual": int(commit == "manual")}
    frozen = {}
    for owner, protection in protections.items():
        state[positions[owner]][KEY] = header | protection
        if not owner.requires_grad:
            frozen[str(positions[owner])] = header | protection
    if protections:
        state = {key: entry or {KEY: {_STATELESS: 1}} for key, entry in state.items()}
    trainable = next((positions[p] for p in parameters if p.requires_grad), None)
    if frozen and trainable is not None:
        state[trainable].setdefault(KEY, {})[_FROZEN] = frozen
    return usual | {"state": state, KEY: {"format_version": FORMAT_VERSION, "commit": commit}}


def version_of(saved: Mapping[str, Any], what: str, commit: str) -> int:
    """The format of `saved`. Without a header, each protection is checked for its own."""
    if KEY not in saved:
        return FORMAT_VERSION
    check_header(saved[KEY], what, FORMAT_VERSION, commit=commit)
    return saved[KEY]["format_version"]


def protections_in(
    saved: Mapping[str, Any], parameters: list[Tensor], owners: list[Tensor], what: str, commit: str
) -> list[dict[str, Any]]:
    """The saved protection of each of `owners`. No other parameter may have one."""
    entries = [entry.get(KEY) or {} for entry in _entries(saved, parameters).values()]
    frozen = {key: one for entry in entries for key, one in entry.get(_FROZEN, {}).items()}
    found, expected = {}, set(owners)
    for position, (parameter, entry) in enumerate(zip(parameters, entries, strict=True)):
        protection = entry if entry.keys() - {_FROZEN, _STATELESS} else frozen.get(str(position))
        if (protection is None) == (parameter in expected):
            raise InputError(
                f"The saved state {'protects' if protection else 'does not protect'} parameter "
                f"{position}, unlike this {what}. Create the optimizer of the same class, and "
                "with the same rank and protected tensors, as the one that was saved."
            )
        if protection is not None:
            check_header(protection, what, FORMAT_VERSION, manual=int(commit == "manual"))
            found[parameter] = protection
    return [found[owner] for owner in owners]


def usual_part(saved: Mapping[str, Any], parameters: list[Tensor]) -> dict[str, Any]:
    """What torch's own `load_state_dict` takes."""
    state, entries = {}, _entries(saved, parameters)
    for parameter, (key, entry) in zip(parameters, entries.items(), strict=True):
        moments = {name: entry[name] for name in MOMENTS if entry.get(name) is not None}
        for buffer in moments.values():
            if buffer.shape != parameter.shape:
                raise InputError(
                    f"The saved momentum of parameter {key} has shape {tuple(buffer.shape)}, "
                    f"but the parameter has {tuple(parameter.shape)}."
                )
        # Copies keep two optimizers from sharing a buffer.
        state[key] = _without_protection(entry) | {name: m.clone() for name, m in moments.items()}
        if COUNT in entry:
            state[key][COUNT] = _checked_count(entry[COUNT], key)
    return {"state": state, "param_groups": saved["param_groups"]}


def _checked_count(saved: Any, key: Any) -> float:
    count = saved.item() if isinstance(saved, Tensor) and saved.numel() == 1 else saved
    if not isinstance(count, int | float) or not 0 <= count < math.inf:
        raise InputError(f"The saved count of steps of parameter {key} is damaged: {saved!r:.80}.")
    return count


def _entries(saved: Mapping[str, Any], parameters: list[Tensor]) -> dict[Any, Mapping[str, Any]]:
    """Each parameter's saved state, under its number or its name."""
    keys = [key for group in saved["param_groups"] for key in group["params"]]
    if len(keys) != len(parameters):
        raise InputError(
            f"The saved optimizer has {len(keys)} parameters, but this one has {len(parameters)}."
        )
    state = {str(key): entry for key, entry in saved["state"].items()}  # JSON makes keys text
    return {key: state.get(str(key), {}) for key in keys}


def _without_protection(entry: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in entry.items() if key != KEY}
