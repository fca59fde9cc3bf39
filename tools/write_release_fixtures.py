"""Writes what python_tests/release compares later versions with: a release's files and results.

Run it once, on the release's own code, and never again to make a failing test pass:

    git worktree add ../release 54c3c31
    export PYTHONPATH=../release OMP_NUM_THREADS=1
    python tools/write_release_fixtures.py python_tests/release/0.1/stored.tar.xz
    python python_tests/release/interface.py > python_tests/release/0.1/interface.json

In the archive, `NAME/finished` is an unbroken run, and the folders beside it are copies taken
while it ran, as a kill would have left them.
"""

import argparse
import json
import math
import shutil
import subprocess
import tarfile
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file

import ogl_ext
from ogl_ext import FilteredSGD, GradientSpace, OrthogonalSGD, load_model
from ogl_ext.cli import main as ogl
from ogl_ext.runs import RunFolder

RELEASE = "54c3c3100f6ef11e40e48f1f34476848a1e82ff1"
# Stands for the folder that the files were written in.
NEUTRAL = "/moved"

State = Mapping[str, Any]
Moment = Callable[[State], bool]


def training(step: int, retraining: bool = False) -> Moment:
    return lambda state: (
        ("curve_point" in state) == retraining and state.get("trainer", {}).get("index") == step
    )


MOMENTS: dict[str, Moment] = {
    "supernet": training(3),
    # By now ogl-filter has refreshed some layers' filters, and others are about to follow.
    "late": training(100),
    "candidates": lambda state: len(state.get("scores", {}).get("Candidates", ())) == 2,
    "trials": lambda state: "trial" in state and len(state["trials"]) == 1,
    "retraining": training(3, retraining=True),
}

NB201 = "--space nb201 --channels 2 --retrain-cells 1 --retrain-channels 2"
SHORT = "--steps 8 --batch-size 16 --retrain-steps 6"
FEW = "--candidates 3 --finalists 1"
BRIEF = f"{NB201} {SHORT} {FEW} --no-retrain"
# Flags, and where each is stopped. "config" is before the first checkpoint.
SEARCHES = {
    # With this seed, a larger or a smaller share of fast learners would give another winner.
    "default": (
        f"{NB201} {SHORT} --candidates 8 --finalists 5 --trial-steps 4 --seed 6",
        "config supernet candidates trials retraining",
    ),
    "darts": (
        f"--cells 2 --channels 2 --retrain-cells 3 --retrain-channels 2 {SHORT} --auxiliary 0 "
        "--candidates 3 --finalists 2 --trial-steps 2",
        "config retraining",
    ),
    "filter": (f"{BRIEF} --steps 125 --min-lr 0.05", "late"),
    "ogl": (f"{BRIEF} --method ogl", "supernet"),
    "di": (f"{BRIEF} --method di", "supernet"),
    "nsas": (f"{BRIEF} --method nsas", "supernet"),
    "wpl": (f"{BRIEF} --method wpl", "supernet"),
    "paper": (f"{NB201} {SHORT} --preset paper --cells 1 --sampler gdas", "supernet"),
}
PHOTOS = f"{NB201} --steps 4 --retrain-steps 4 --batch-size 4 --candidates 3 --finalists 2"
PHOTOS += " --trial-steps 2 --trial-batch-size 4"
ADAPT = "--channels 1 --steps 4 --batch-size 16 --candidates 4 --controller-batch 2 --finalists 2"
ADAPT += " --screen-images 8 --retrain-channels 1 --retrain-steps 4"
FORGETTING = "--space nb201 --channels 2 --stages 2 --steps 4 --points 1 --batch-size 16"
FORGETTING += " --methods none,ogl,ogl-filter --seeds 1"


def run(*arguments: object, flags: str = "") -> None:
    if status := ogl([*map(str, arguments), *flags.split(), "--device", "cpu", "--quiet"]):
        raise SystemExit(status)


def stripes(label: int, index: int, side: int = 8) -> np.ndarray:
    noise = np.random.default_rng([label, index]).integers(0, 150, (side, side))
    return (noise + 100 * (np.arange(side)[:, None] % (label + 2) == 0)).astype(np.uint8)


def write_data(folder: Path) -> None:
    folder.mkdir()
    # The second is the first, grown by a class.
    for name, classes in (("stripes.npz", 3), ("grown.npz", 4)):
        pairs = [(label, index) for label in range(classes) for index in range(60)]
        images = np.stack([stripes(*pair) for pair in pairs])
        np.savez(folder / name, images=images, labels=[f"every {n + 2}" for n, _ in pairs])
    for label, name in enumerate(("narrow", "wide")):
        (folder / "photos" / name).mkdir(parents=True)
        for index in range(10):
            colours = np.stack([stripes(label, 3 * index + n) for n in range(3)], axis=2)
            image = Image.fromarray(colours).resize((160, 136), Image.Resampling.NEAREST)
            image.save(folder / "photos" / name / f"{index}.png")


@contextmanager
def stopping(out: Path, stops: str) -> Iterator[None]:
    """Leaves a copy of `out` beside it, for each of the moments that `stops` names."""
    waiting, save = stops.split(), RunFolder.save_checkpoint

    def save_and_copy(folder: RunFolder, state: State) -> None:
        save(folder, state)
        for name in [name for name in waiting if name in MOMENTS and MOMENTS[name](state)]:
            waiting.remove(name)
            copy = shutil.copytree(out, out.with_name(name))
            # The older checkpoint would double the size, and hide a failure to read the newer.
            for older in sorted(copy.rglob("checkpoints/*"))[:-1]:
                older.unlink()

    with patch.object(RunFolder, "save_checkpoint", save_and_copy):
        yield
    if "config" in waiting:
        waiting.remove("config")
        out.with_name("config").mkdir()
        shutil.copy(out / "config.json", out.with_name("config"))
    if waiting:
        raise SystemExit(f"{out} never reached {waiting}.")


def write_run(home: Path, stops: str, *arguments: object, flags: str) -> None:
    out = home / "finished"
    with stopping(out, stops):
        run(*arguments, "--out", out, "--checkpoint-seconds", 0, flags=flags)
    if (out / "model.safetensors").exists():
        model = load_model(out)
        shape = model.preprocessing
        size = (2, shape.channels, shape.height, shape.width)
        # A pattern that the tests can repeat without storing it.
        images = (torch.arange(math.prod(size)) ** 2 % 251 / 251).view(size)
        with torch.no_grad():
            save_file({"logits": model(images)}, home / "logits.safetensors")


def write_predictions(root: Path, name: str) -> None:
    with (root / name / "predictions.jsonl").open("w") as file, patch("sys.stdout", file):
        images = root / "data/photos/wide"
        status = ogl(["predict", str(root / name / "finished"), str(images), "--json", "--top=2"])
    if status:
        raise SystemExit(status)


def write_rankings(home: Path) -> None:
    """One from retraining, whose runs the folder keeps, and one from a table."""
    finished = home / "finished"
    listed = json.loads((finished / "candidates.json").read_text())["candidates"]
    rows = [f"{entry['architecture']},{60 + 7 * n % 11}\n" for n, entry in enumerate(listed)]
    (home / "truth.csv").write_text("".join(["architecture,accuracy\n", *rows]))
    run("ranking", finished, "--truth", home / "truth.csv", flags="--architectures 6")
    shutil.copy(finished / "ranking.csv", home)
    run("ranking", finished, flags="--architectures 2")


def write_forgetting(home: Path, data: Path) -> None:
    write = RunFolder.write_json

    def write_and_copy(folder: RunFolder, name: str, content: State) -> None:
        write(folder, name, content)
        if name == "trials.json" and len(content["seeds"].get("0", {}).get("curves", ())) == 1:
            shutil.copytree(folder.path, home / "stopped")

    with patch.object(RunFolder, "write_json", write_and_copy):
        run("forgetting", "--data", data, "--out", home / "finished", flags=FORGETTING)


def write_optimizers(folder: Path) -> None:
    """Each file has a state, the gradients that came after it, and where they led."""
    folder.mkdir()
    torch.manual_seed(0)
    saved: dict[str, Any]
    shapes = [(6, 3, 3, 3), (5, 12), (12,)]
    for kind in (OrthogonalSGD, FilteredSGD):
        for commit in ("step", "manual"):
            weights = [torch.randn(shape, requires_grad=True) for shape in shapes]
            optimizer = kind(weights, commit=commit)
            gradients = [[torch.randn(shape) for shape in shapes] for _ in range(44)]
            # Saved between two commits, and between two refreshes of the filters.
            for step, row in enumerate(gradients):
                if step == 34:
                    saved = {"weights": weights, "state": optimizer.state_dict()}
                    torch.save(saved, file := folder / f"{kind.__name__}-{commit}.pt")
                if step in (20, 38) and commit == "manual":
                    optimizer.commit()
                for weight, gradient in zip(weights, row, strict=True):
                    weight.grad = gradient.clone()
                optimizer.step()
            after = {"gradients": gradients[34:], "commit_at": 38 - 34, "final": weights}
            torch.save(torch.load(file, weights_only=True) | after, file)

    sizes = [40, 17]
    space = GradientSpace(sizes, 3)
    for _ in range(12):
        space.update([torch.randn(size) for size in sizes])
    saved = {"sizes": sizes, "rank": 3, "state": space.state_dict()}
    torch.save(saved, file := folder / "GradientSpace.pt")
    update, vectors = ([torch.randn(size) for size in sizes] for _ in range(2))
    space.update(update)
    space.project_(projected := [vector.clone() for vector in vectors])
    values = [space.singular_values(slot) for slot in range(len(sizes))]
    after = {"update": update, "vectors": vectors, "projected": projected, "values": values}
    torch.save(torch.load(file, weights_only=True) | after, file)


def write_everything(root: Path) -> None:
    write_data(root / "data")
    small, grown, photos = (root / "data" / n for n in ("stripes.npz", "grown.npz", "photos"))
    for name, (flags, stops) in SEARCHES.items():
        write_run(root / name, stops, "search", "--data", small, flags=flags)
    write_run(root / "photos", "supernet", "search", "--data", photos, flags=PHOTOS)
    write_run(root / "retrain", "config retraining", "retrain", root / "default/finished", flags="")
    write_rankings(root / "default")
    for name in ("default", "photos"):
        write_predictions(root, name)

    run("adapt", "--data", small, "--out", root / "adapt/finished", flags=ADAPT)
    shutil.copytree(root / "adapt/finished", root / "adapt/first")
    write_run(root / "adapt", "retraining", "adapt", "--data", grown, flags="--force")
    write_forgetting(root / "forgetting", small)
    write_optimizers(root / "optimizers")


def pack(root: Path, archive: Path) -> None:
    """Files of one name are neighbours, so that xz stores their copies only once."""
    files = [path for path in root.rglob("*") if path.is_file()]
    with tarfile.open(archive, "w:xz", preset=9) as packed:
        for path in sorted(files, key=lambda path: (path.name, path)):
            if path.suffix == ".html" or (path.suffix == ".png" and "photos" not in path.parts):
                continue
            if path.suffix in (".json", ".jsonl"):
                path.write_text(path.read_text().replace(str(root), NEUTRAL))
            if root.name.encode() in path.read_bytes():
                raise SystemExit(f"{path} holds a path of this machine.")
            entry = tarfile.TarInfo(path.relative_to(root).as_posix())
            entry.size = path.stat().st_size
            with path.open("rb") as file:
                packed.addfile(entry, file)


def main() -> None:
    parser = argparse.ArgumentParser(description="Write a release's files and results.")
    parser.add_argument("archive", type=Path, help="the .tar.xz to write")
    archive, code = parser.parse_args().archive, Path(ogl_ext.__file__).parent
    unchanged = ["git", "diff", "--quiet", RELEASE, "--", "."]
    if subprocess.run(unchanged, cwd=code, capture_output=True).returncode:
        raise SystemExit(f"{code} is not the code of {RELEASE}. Set PYTHONPATH to its checkout.")
    with tempfile.TemporaryDirectory() as folder:
        write_everything(Path(folder))
        pack(Path(folder), archive)


if __name__ == "__main__":
    main()
