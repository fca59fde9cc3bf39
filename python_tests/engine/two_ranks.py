"""Run by torchrun: a search that is stopped in one process, resumed, and recorded by each."""

import json
import signal
import sys
from pathlib import Path

import torch

from ogl_ext import run_retrain, run_search
from ogl_ext.engine.signals import Interrupted
from ogl_ext.errors import InputError
from ogl_ext.runs import RunFolder
from ogl_ext.training import Trainer

folder, settings = Path(sys.argv[1]), json.loads(sys.argv[2])
torch.distributed.init_process_group("gloo")
rank = torch.distributed.get_rank()
seen = {"states": [], "images": [], "folders": 0}
step, open_folder = Trainer._step, RunFolder.__init__


def recorded_step(trainer):
    step(trainer)
    weights = torch.nn.utils.parameters_to_vector(trainer.model.parameters())
    space = trainer.method.optimizer.space
    bases = [space.basis(slot).flatten() for slot in range(len(space))]
    seen["states"].append(torch.cat([weights.detach(), *bases]))
    seen["images"].append(trainer.feed.train(trainer.index)[0])
    if rank == 1 and len(seen["states"]) == 2:
        signal.raise_signal(signal.SIGTERM)


def counted_open(*arguments, **options):
    seen["folders"] += 1
    open_folder(*arguments, **options)


Trainer._step, RunFolder.__init__ = recorded_step, counted_open
try:
    run_search(out=folder / "search", **settings)
except Interrupted:
    seen["stopped_after"] = len(seen["states"])
seen["result"] = run_search(out=folder / "search", resume=True)
run_retrain(folder / "search", out=folder / "retrain", device="cpu")
try:
    run_search(out=folder / "search", **settings)
except InputError as error:
    seen["refusal"] = str(error)
torch.save(seen, folder / f"{rank}.pt")
torch.distributed.destroy_process_group()
