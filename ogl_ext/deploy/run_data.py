"""The images that a model's run was given, split again as the run split them."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ogl_ext.data import Data, load_data
from ogl_ext.data.labelled import UNKNOWN, match_classes, unknown_classes
from ogl_ext.data.readers import DataSource
from ogl_ext.data.readers.named import NAMES
from ogl_ext.data.workers import Progress
from ogl_ext.deploy.model_file import MODEL_FILE
from ogl_ext.deploy.predictor import Predictor
from ogl_ext.errors import InputError
from ogl_ext.runs import load_tensors, read_json
from ogl_ext.runs.files import read_record

_CONFIG, _RESULT, _LEDGER = "config.json", "result.json", "splits.safetensors"


class StoredRun(NamedTuple):
    """What the folder of a model says of its data. For a model on its own, nothing."""

    folder: Path
    settings: dict[str, Any]
    data: dict[str, Any]
    adapted: bool = False

    @classmethod
    def of(cls, model: str | os.PathLike[str]) -> StoredRun:
        path = Path(model)
        home = path.parent if path.name == MODEL_FILE else path
        for folder in (home, *(above for above in home.resolve().parents if _lists(above, home))):
            if (folder / _CONFIG).is_file() and "command" in read_json(folder / _CONFIG):
                config = read_record(folder / _CONFIG, settings=dict, data=dict)
                return cls(folder, config["settings"], config["data"], config["command"] == "adapt")
        return cls(path, {}, {})

    def source(self, flag: str) -> str | None:
        """The run's `data` or `test_data`, if it can still be read."""
        value = self.settings.get(flag)
        found = isinstance(value, str) and (value in NAMES or os.path.exists(value))  # noqa: PTH110
        return value if found else None

    def required(self, flag: str) -> str | None:
        """As `source`, but None only if the run had none."""
        if not self.settings:
            raise InputError(
                f"{self.folder} is a model without its run, so its images are not known. Give "
                "them with --data."
            )
        if (value := self.settings.get(flag)) is not None and self.source(flag) is None:
            gone = f"The run's images are no longer at {value}"
            cause = "The run read a Dataset in Python" if str(value).startswith("<") else gone
            raise InputError(f"{cause}. Give the images with --data.")
        return value


def _lists(run: Path, model: Path) -> bool:
    """Whether `run` delivered several models, and `model` is one."""
    try:
        paths = [run / entry["path"] for entry in read_json(run / _RESULT)["frontier"]]
    except InputError, KeyError, TypeError:  # any folder above a model is asked
        return False
    return any(model.resolve() in (path.resolve(), path.resolve().parent) for path in paths)


def load_run_data(
    run: StoredRun,
    model: Predictor,
    source: DataSource | None = None,
    test_source: DataSource | None = None,
    class_level: int | None = None,
    progress: Progress | None = None,
) -> tuple[Data, list[str]]:
    """The splits, labelled with the model's classes, and warnings. `source` replaces the run's."""
    if source is None:
        source = str(run.required("data"))
        test_source = run.required("test_data") if test_source is None else test_source
    like, warnings = model.preprocessing, list[str]()
    data = load_data(
        source,
        test_source,
        resized_crops=like.centre_crop is not None,
        progress=progress,
        like=like,
        class_level=run.settings.get("class_level") if class_level is None else class_level,
    )
    indices = match_classes(data.classes, model.classes, warnings)
    if strangers := [name for name, i in zip(data.classes, indices, strict=True) if i == UNKNOWN]:
        problem = unknown_classes(data.name, strangers, model.classes)
        raise InputError(f"{problem} Name them as the model does, or remove them.")
    data.train.pool.labels = indices[data.train.pool.labels]
    if run.adapted:
        data = _in_first_splits(data, run.folder)
    elif run.data and data.fingerprint != run.data.get("fingerprint"):
        warnings.append(
            f"The images in {data.name} are not exactly the run's, so their splits may differ. If "
            "the model trained on some that are now held out, its accuracy here is too high."
        )
    return replace(data, classes=model.classes), warnings


def _in_first_splits(data: Data, folder: Path) -> Data:
    """`adapt` keeps each image in the split that it first had, and lists those beside `models`."""
    ledgers = [home / _LEDGER for home in (folder, folder.resolve().parent.parent)]
    stored, _ = load_tensors(next(filter(Path.exists, ledgers), ledgers[0]), "splits")
    keys, everything = stored["keys"].numpy().view(np.uint64), data.train + data.valid + data.test
    splits = np.repeat(range(3), [len(data.train), len(data.valid), len(data.test)])
    known = np.isin(everything.keys, keys)
    splits[known] = stored["splits"].numpy()[np.searchsorted(keys, everything.keys[known])]
    if len(np.unique(splits)) < 3:
        raise InputError(f"{data.name}: lacks one of the run's splits. Give all of its images.")
    train, valid, test = (everything.subset(splits == split).spread() for split in range(3))
    return replace(data, train=train, valid=valid, test=test)
