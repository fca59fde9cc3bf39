"""Where the images are kept, and what the user is told when the GPU's memory runs out."""

import re
from importlib import import_module

import pytest
import torch

from ogl_ext import run_search
from ogl_ext.cli import JOBS
from ogl_ext.data import Augmentation, TrainingBatches, evaluation_batches, load_data
from ogl_ext.deploy.model_file import Classifier
from ogl_ext.training import Trainer
from python_tests.gpu.samples import ogl

GPU = torch.device("cuda", 0)


@pytest.mark.parametrize("place", ["gpu", "host", "source"])
def test_batches_are_the_same_and_need_no_wait_wherever_images_are(gpu, tiny, monkeypatch, place):
    def batches_on(device, split):
        moves = Augmentation(shift=0.25, flip=True)
        training = TrainingBatches(split, 16, seed=0, augmentation=moves, device=device)
        gpu.waits.clear()
        with gpu.watching():
            return [*map(training.batch, range(5)), *evaluation_batches(split, 16, device)]

    expected = batches_on("cpu", load_data(tiny["data"]).train)
    if place == "host":  # the images take 5,760 bytes
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (10_000, 2**30))
        monkeypatch.setattr(torch.cuda, "memory_reserved", torch.cuda.memory_allocated)
    if place == "source":
        monkeypatch.setattr("ogl_ext.data.loading.MAX_HELD_BYTES", 0)
    split = load_data(tiny["data"]).train
    found = batches_on(GPU, split)
    assert gpu.waits == []
    assert (GPU in split.pool._held) == (place == "gpu")
    assert all(tensor.is_cuda for batch in found for tensor in batch)
    torch.testing.assert_close([tuple(each.cpu() for each in batch) for batch in found], expected)


def exhaust(*_):
    torch.empty(2**40, device="cuda")


@pytest.fixture(scope="module")
def finished(tiny, tmp_path_factory):
    run_search(out=(out := tmp_path_factory.mktemp("run")), device="cpu", **tiny)
    return out


@pytest.mark.parametrize("job", JOBS)
def test_each_job_names_flags_that_it_has(gpu, tiny, finished, tmp_path, monkeypatch, capsys, job):
    monkeypatch.setattr(Trainer, "run", exhaust)
    own, out = ("--space", tiny["space"], "--data", tiny["data"]), ("--out", tmp_path)
    arguments = {
        "retrain": (finished, *own, *out),
        "ranking": (finished, *own),
        "adapt": (*own[2:], *out, "--channels", 1, "--retrain-channels", 1),
    }
    ogl(job, *arguments.get(job, (*own, *out)), "--device", "cuda", "--quiet", status=2)
    message = " ".join(capsys.readouterr().err.split())
    assert re.search(r"Out of memory on the GPU.*batch-size.*channels.*--no-cuda-graphs", message)
    named = {name.replace("-", "_") for name in re.findall(r"--(?:no-)?([\w-]+)", message)}
    assert named <= import_module(f"ogl_ext.workflows.{job}").COMMAND.flags.keys()


@pytest.mark.parametrize("tool", ["predict", "evaluate"])
def test_a_tool_names_the_cpu(gpu, tiny, finished, monkeypatch, capsys, tool):
    monkeypatch.setattr(Classifier, "forward", exhaust)
    ogl(tool, finished, *[tiny["data"]] * (tool == "predict"), "--space", tiny["space"], status=2)
    assert re.search(
        r"Out of memory on the GPU\. You can try --device cpu", capsys.readouterr().err
    )
