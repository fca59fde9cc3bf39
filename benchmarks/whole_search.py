"""The default search on a data set: its accuracy and time, and whether the saved model keeps both.

    python benchmarks/whole_search.py --data photos --max-params 200000 --flip --out runs/photos

For class folders under `test/`, the test files also go through `predict` and the ONNX export.
"""

import argparse
from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np
import onnxruntime
import searches
from searches import Figures

from ogl_ext import load_model
from ogl_ext.data import read_inputs
from ogl_ext.deploy.export import INPUT, export_onnx
from ogl_ext.deploy.predict import Prediction, predict
from ogl_ext.runs import read_json
from ogl_ext.runs.metrics import read_metrics


def on_files(run: Path, folder: Path) -> Figures:
    model, exported = load_model(run), run / "model.onnx"
    predictions = [each for each in predict(model, [folder]) if isinstance(each, Prediction)]
    export_onnx(run, exported)
    session = onnxruntime.InferenceSession(exported)

    def exported_class(pixels: np.ndarray) -> str:
        images = (pixels.astype(np.float32) / 255).transpose(2, 0, 1)[None]
        return model.classes[session.run(None, {INPUT: images})[0].argmax()]

    return {
        "Test files": len(predictions),
        "Accuracy of `predict` on them": fmean(
            each.ranking[0][0] == Path(each.file).parent.name for each in predictions
        ),
        "Accuracy of the ONNX file on them": fmean(
            exported_class(pixels) == Path(file).parent.name
            for file, pixels in read_inputs([folder], model.preprocessing)
            if isinstance(pixels, np.ndarray)
        ),
    }


def measure(arguments: argparse.Namespace, seed: int) -> Figures:
    settings = {name: getattr(arguments, name) for name in ("data", "max_params", "flip")}
    run = searches.search(arguments.out / f"seed{seed}", seed=seed, **settings)
    result, files = read_json(run / "result.json"), arguments.data / "test"
    curve = [row["valid_accuracy"] for row in read_metrics(run) if "valid_accuracy" in row]
    return {
        "Parameters": result["params"],
        "Seconds": result["seconds"],
        "Validation accuracy at the end of training": curve[-1],
        "Validation accuracy of the saved model": result["valid_accuracy"],
        "Test images": result["data"]["test"],
        "Test accuracy": result["test_accuracy"],
        "Test macro-F1": result["macro_f1"],
    } | (on_files(run, files) if files.is_dir() else {})


def main() -> None:
    parser = searches.common_parser(__doc__, seeds=[0])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--max-params", type=int)
    parser.add_argument("--flip", action="store_true", default=None)
    arguments = parser.parse_args()
    jobs = [partial(measure, arguments, seed) for seed in arguments.seeds]
    searches.print_table({arguments.data.name: searches.run_all(jobs, arguments.workers)})


if __name__ == "__main__":
    main()
