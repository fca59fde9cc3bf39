"""A whole search: train the supernet, select an architecture, retrain it and test it."""

import os
from typing import Any

from ogl_ext.data.readers import DataSource
from ogl_ext.errors import InputError
from ogl_ext.methods import METHODS
from ogl_ext.samplers import SAMPLERS
from ogl_ext.spaces import Architecture
from ogl_ext.training import Trainer, seeded_generator
from ogl_ext.workflows.candidates import CandidatePool, CostFunction, is_degenerate
from ogl_ext.workflows.job import PYTHON_OBJECT, Job
from ogl_ext.workflows.lifecycle import Request, Result, launch
from ogl_ext.workflows.memory import check_memory
from ogl_ext.workflows.plugins import configured, import_cost
from ogl_ext.workflows.retraining import retrain
from ogl_ext.workflows.selection import select
from ogl_ext.workflows.session import Session
from ogl_ext.workflows.summary import build_result, print_plan
from ogl_ext.workflows.supernet import check_finite, load_supernet, save_supernet, supernet_trainer


def run_search(
    data: DataSource | None = None,
    test_data: DataSource | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    cost: CostFunction | str | None = None,
    **settings: Any,
) -> Result:
    """Do what `ogl search` does, and return the content of `result.json`.

    `data` and `test_data` may be torch `Dataset`s of (image, label). `settings` are the command's
    flags, as in `max_params=500_000`. `cost(network, image)` is held to `max_cost`.
    Raises `InputError` for bad input.
    """
    request = Request.of(
        "search", out, resume, data=data, test_data=test_data, cost=cost, **settings
    )
    for kind, table in (("sampler", SAMPLERS), ("method", METHODS)):
        if kind in request.given:
            # A misspelt name is refused before the data is read.
            configured(kind, table, request.given[kind])
    if cost == PYTHON_OBJECT:
        raise InputError("--cost: that run's function was passed in Python. Pass it again there.")
    cost_function = import_cost(cost) if isinstance(cost, str) else cost
    with launch(request) as launched:
        job = launched.job
        pool = CandidatePool(job, cost_function)
        job.group.from_leader(pool.check)
        _check_sizes(job)
        # In a list, so that the search can drop it and free the supernet before retraining.
        trainers = [supernet_trainer(job)]
        return launched.execute(lambda session: _search(session, trainers, pool))


def _check_sizes(job: Job) -> None:
    settings, typical = job.settings, job.space.sample(seeded_generator(0, "typical"))
    check_memory(job, typical, job.supernet_size, settings.batch_size)
    if settings.retrain:
        job.space.check(job.task, job.network_size)
        check_memory(job, typical, job.network_size, settings.retrain_batch_size)
    if settings.half_resolution and not job.takes_halved_images(
        job.space.covering(), job.supernet_size
    ):
        raise InputError(
            f"--half-resolution: the network does not take half of {job.task.height}×"
            f"{job.task.width} pixels. Give --no-half-resolution."
        )


def _search(session: Session, trainers: list[Trainer], pool: CandidatePool) -> Result:
    job, state = session.job, session.state
    print_plan(session.display, job, session.path, trainers[0])
    if "selected" not in state:
        _train_and_select(session, trainers[0], pool)
    trainers.clear()
    architecture = job.space.from_json(state["selected"]["architecture"])
    if warning := job.space.collapse_warning(architecture):
        session.display.warn(warning)
    elif is_degenerate(job.space, architecture):
        session.display.warn(
            "The selected cell has a dead node or few convolutions, and may retrain badly. "
            + (
                "Search for longer, or give --no-allow-degenerate."
                if job.settings.allow_degenerate
                else "No other was found within the limits, so raise them if you can."
            )
        )
    retrained = retrain(session, architecture) if job.settings.retrain else {}
    accuracy = state["selected"]["final_accuracy"]
    return build_result(job, architecture, accuracy, retrained, session.seconds)


def _train_and_select(session: Session, trainer: Trainer, pool: CandidatePool) -> None:
    job, state = session.job, session.state
    if "candidates" in state:
        supernet = load_supernet(session.path, job)
    else:
        session.train("search", trainer)
        supernet = trainer.model
        check_finite(supernet)
        session.write(lambda folder: save_supernet(folder.path, job, supernet))
        # A measured cost can differ between processes, so the leader alone draws.
        state["candidates"] = job.group.from_leader(
            lambda: pool.entries(pool.draw(trainer.sampler))
        )
        _warn_if_passed_over(session, trainer.sampler.favourite())
        session.checkpoint()
    candidates = select(session, supernet, pool)
    state.clear()
    state["selected"] = next(entry for entry in candidates if entry["selected"])
    session.write_json("candidates.json", {"candidates": candidates})
    session.write_architecture(state["selected"]["architecture"])
    session.checkpoint()


def _warn_if_passed_over(session: Session, favourite: Architecture | None) -> None:
    job, listed = session.job, session.state["candidates"]
    if favourite is None or favourite in (job.space.from_json(e["architecture"]) for e in listed):
        return
    collapsed = is_degenerate(job.space, favourite) and not job.settings.allow_degenerate
    reason = "collapsed to a cell with a dead node or few convolutions"
    remedy = " To keep it, give --allow-degenerate." if collapsed else ""
    session.display.warn(
        f"GDAS {reason if collapsed else 'derived an architecture that is over a limit'}, so "
        f"another is taken in its place. It was {job.space.to_text(favourite)}.{remedy}"
    )
