"""`ogl predict`."""

import argparse
import json

from ogl_ext.cli.model_flags import add_model_flags
from ogl_ext.deploy.predict import Prediction, predict
from ogl_ext.deploy.predictor import open_model
from ogl_ext.engine.display import Display, printable
from ogl_ext.engine.memory import naming_flags_when_out_of_memory
from ogl_ext.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser, onnx_too=True)
    add = parser.add_argument
    add("images", nargs="+", metavar="IMAGE", help="image files, folders of them, or .npz files")
    add("--top", type=int, default=1, metavar="N", help="classes to show per image (default: 1)")
    add("--json", action="store_true", help="print one JSON object per image")
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N")


@naming_flags_when_out_of_memory(flags=())
def run(arguments: argparse.Namespace) -> None:
    if arguments.top < 1:
        raise InputError(f"--top {arguments.top} shows no class. Give 1 or more.")
    model = open_model(arguments.run, arguments.device, arguments.space)
    display, unreadable = Display(), 0
    for outcome in predict(model, arguments.images, arguments.top):
        if isinstance(outcome, InputError):
            display.warn(str(outcome))
            unreadable += 1
        else:
            print(_as_json(outcome) if arguments.json else _as_text(outcome))
    if unreadable:
        raise InputError(f"Files that could not be read, and have no prediction: {unreadable:,}.")


def _as_text(prediction: Prediction) -> str:
    cells = [prediction.file]
    for name, probability in prediction.ranking:
        cells += [name, f"{probability:.4f}"]
    return "\t".join(printable(cell).replace("\n", "\\n") for cell in cells)


def _as_json(prediction: Prediction) -> str:
    top = [{"class": name, "probability": round(value, 6)} for name, value in prediction.ranking]
    return json.dumps({"file": prediction.file, **top[0], "top": top})
