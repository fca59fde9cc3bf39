"""Which columns of a table hold the labels and the splits, and what their cells mean."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from ogl_ext.data.labels import are_integers, class_name
from ogl_ext.data.readers.common import SPLIT_WORDS, split_in_name, words_in
from ogl_ext.data.readers.tables.sheet import LABEL_WORDS, NoLabelsError, Sheet
from ogl_ext.data.wording import listed
from ogl_ext.errors import InputError

_SUBJECT_WORDS = {"diagnosis", "dx", "species", "breed", "tag", "tags", "y"}
_QUALIFIERS = {"id", "idx", "index", "name", "num", "number", "code", "text", "str", "true"}
_SPLIT_HEADINGS = {"split", "set", "subset", "partition", "usage", "phase", "dataset"}
# Bookkeeping, which is never taken for labels.
_ASIDE_WORDS = {"fold", "kfold", "width", "height", "url", "unnamed", "caption", "license"}
_MISSING = {"", "nan", "NaN", "NA", "N/A", "n/a", "#N/A", "null", "NULL", "<NA>"}
_TRUTHS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
_WHOLE = re.compile(r"(-?\d+)[.,]0+", re.ASCII)
_FRACTION = re.compile(r"-?\d*[.,]\d+(e-?\d+)?", re.ASCII | re.IGNORECASE)
_ONE_CLASS = "Give each image one class; multi-label and soft targets are not supported."
_RENAME = "Name the column of labels 'label', and no other."


class Reading(NamedTuple):
    labels: list[str]  # empty where a row has none
    splits: list[str | None]
    headings: tuple[str, ...]  # of the columns that the labels came from
    notes: list[str]


def interpret(sheet: Sheet, like: Sequence[str] = ()) -> Reading:
    """`like` has the headings of the training table's labels, if this is another split's."""
    columns = {
        index: [_value(cell) for cell in sheet.column(index)]
        for index in range(len(sheet.header))
        if index != sheet.file_column
    }
    splits = _take_splits(sheet, columns)
    chosen, notes = _label_columns(sheet, columns, like)
    if len(chosen) > 1:
        labels = _one_hot(sheet, {index: columns[index] for index in chosen})
    else:
        labels = columns[chosen[0]]
        notes += _check_single(sheet, sheet.header[chosen[0]], labels)
    return Reading(labels, splits, tuple(sheet.header[index] for index in chosen), notes)


def _value(cell: str) -> str:
    whole = _WHOLE.fullmatch(cell)
    return "" if cell in _MISSING else whole[1] if whole else class_name(cell)


def _rank(heading: str) -> int:
    """How surely a heading means labels, from 0 to 3."""
    words = set(words_in(heading))
    if words in ({"label"}, {"labels"}):
        return 3
    core = words - _QUALIFIERS - {"image"}
    if core and core <= LABEL_WORDS:
        return 2
    return int(bool(words & LABEL_WORDS or (core and core <= _SUBJECT_WORDS)))


def _take_splits(sheet: Sheet, columns: dict[int, list[str]]) -> list[str | None]:
    """Each row's split. Its column is removed from `columns`."""
    found = {}
    for index, values in columns.items():
        words, distinct = words_in(sheet.header[index]), {value.casefold() for value in values}
        flagged = split_in_name(sheet.header[index]) if words[:1] == ["is"] else None
        if flagged and distinct <= _TRUTHS.keys():
            other = "test" if flagged == "train" else "train"
            found[index] = [flagged if _TRUTHS[value.casefold()] else other for value in values]
        elif _SPLIT_HEADINGS.intersection(words) and any(map(split_in_name, distinct)):
            found[index] = [_split(sheet, row, value) for row, value in enumerate(values)]
        elif len(distinct) > 1 and distinct <= SPLIT_WORDS.keys() and not _rank(" ".join(words)):
            found[index] = [SPLIT_WORDS[value.casefold()] for value in values]
    if len(set(map(tuple, found.values()))) > 1:
        names = listed(sheet.header[index] for index in found)
        raise InputError(f"{sheet.path}: each of {names} could give the splits. Keep one.")
    for index in found:
        del columns[index]
    return list(next(iter(found.values()))) if found else [None] * len(sheet.rows)


def _split(sheet: Sheet, row: int, value: str) -> str:
    if split := split_in_name(" ".join(words_in(value))):
        return split
    raise InputError(f"{sheet.at(row)}: its split is {value!r}. Write train, val or test.")


def _label_columns(
    sheet: Sheet, columns: dict[int, list[str]], like: Sequence[str]
) -> tuple[list[int], list[str]]:
    """One column of labels or several one-hot ones, and a note if there was a choice."""
    header, filled = sheet.header, [index for index in columns if any(columns[index])]
    same = [index for index in filled if header[index] in like]
    if like and len(same) == len(like) and not sheet.headless:
        return same, []
    if sheet.headless and filled:
        note = f"{sheet.path} has no header, so its {header[filled[0]]} is taken for the labels."
        # Tiny ImageNet's further columns are the corners of a box.
        plain = all(are_integers(columns[index]) for index in filled[1:]) and len(filled) in (1, 5)
        return filled[:1], [] if plain else [f"{note} {_RENAME}"]
    binary = [i for i in filled if {v.casefold() for v in columns[i]} - {""} <= _TRUTHS.keys()]
    rivals = [i for i in filled if _could_be_labels(header[i], columns[i])]
    best = max((_rank(header[index]) for index in filled), default=0)
    chosen = [index for index in filled if _rank(header[index]) == best] if best else rivals
    if len(binary) > 1 and (best < 2 or (best == 2 and len(chosen) > 1)):
        rows = zip(*(columns[index] for index in binary), strict=True)
        exact = all(sum(map(_is_set, row)) == 1 for row in rows)
        if set(chosen) <= set(binary) or (exact and not best):
            return binary, _rival_notes(sheet, binary, [i for i in rivals if i not in binary])
    if like and best < 2:
        raise NoLabelsError(f"{sheet.path}: it has no labels under {listed(like)}.")
    if not chosen:
        raise NoLabelsError(f"{sheet.path}: has no column of labels. {_RENAME}")
    if not all(_alike(columns[chosen[0]], columns[index]) for index in chosen):
        names = listed(header[index] for index in chosen)
        raise InputError(f"{sheet.path}: each of {names} could hold the labels. {_RENAME}")
    # Of a number and a name for each class, the name says more.
    twins = [i for i in filled if _rank(header[i]) and _alike(columns[chosen[0]], columns[i])]
    pick = next((i for i in (*chosen, *twins) if not are_integers(set(columns[i]) - {""})), None)
    pick = chosen[0] if pick is None else pick
    others = [i for i in rivals if not _alike(columns[pick], columns[i])]
    return [pick], _rival_notes(sheet, [pick], others)


def _could_be_labels(heading: str, values: list[str]) -> bool:
    distinct = set(values) - {""}
    aside = not heading or _ASIDE_WORDS.intersection(words_in(heading))
    repeated = 1 < len(distinct) < sum(map(bool, values))
    return repeated and not aside and not any(map(_FRACTION.fullmatch, distinct))


def _alike(first: list[str], second: list[str]) -> bool:
    """Whether two columns sort the rows into the same classes."""
    return len(set(first)) == len(set(second)) == len(set(zip(first, second, strict=True)))


def _rival_notes(sheet: Sheet, chosen: list[int], rivals: list[int]) -> list[str]:
    if not rivals:
        return []
    ours, others = (listed(sheet.header[index] for index in some) for some in (chosen, rivals))
    return [
        f"{sheet.path}: the labels come from {ours}, and not from {others}. To use another "
        "column, name it 'label', and no other."
    ]


def _is_set(value: str) -> bool:
    return _TRUTHS.get(value.casefold(), False)


def _one_hot(sheet: Sheet, columns: dict[int, list[str]]) -> list[str]:
    names = [class_name(sheet.header[index]) for index in columns]
    prefix = names[0].partition("_")[0] + "_"  # as pandas's `get_dummies` adds
    if _rank(prefix) and all(name.startswith(prefix) and name != prefix for name in names):
        names = [name.removeprefix(prefix) for name in names]
    labels = []
    for row, values in enumerate(zip(*columns.values(), strict=True)):
        marked = [name for name, value in zip(names, values, strict=True) if _is_set(value)]
        if len(marked) > 1:
            raise InputError(f"{sheet.at(row)}: is marked as {listed(marked)}. {_ONE_CLASS}")
        labels.append(marked[0] if marked else "")
    return labels


def _check_single(sheet: Sheet, heading: str, labels: list[str]) -> list[str]:
    """Refuse what is not a class, and note what may not be one."""
    distinct, notes = dict.fromkeys(labels), []
    for label in distinct:
        pieces = [piece.strip() for piece in re.split(r"[|;,]", label)]
        joined = len(pieces) > 1 and all(piece in distinct for piece in pieces)
        if joined or _FRACTION.fullmatch(label) or re.fullmatch(r"\[.*,.*\]|\{.*\}", label):
            raise InputError(
                f"{sheet.at(labels.index(label))}: {heading} is {label[:60]!r}. {_ONE_CLASS}"
            )
    lists = [
        label
        for label in distinct
        if len(words := re.split(r"[ |;]+", label)) > 1
        and ("|" in label or heading.casefold() == "tags" or all(w in distinct for w in words))
    ]
    if lists:
        notes.append(
            f"{sheet.path}: {listed(lists)} may be lists of labels, but each is read as one "
            f"class. {_ONE_CLASS}"
        )
    spellings: dict[str, list[str]] = {}
    for label in distinct:
        spellings.setdefault(label.casefold(), []).append(label)
    if twins := [one for key, some in spellings.items() if key[1:] and some[1:] for one in some]:
        notes.append(
            f"{sheet.path}: {listed(twins)} differ only in letter case, and are separate classes. "
            "If they are the same, spell them alike."
        )
    return notes
