"""`search`: train the supernet, select an architecture, retrain it and test it."""

import os
import time
from functools import partial
from typing import Any

from ogl_ext.config.command import PYTHON_OBJECT, Command, FolderFlags
from ogl_ext.config.flags import Values
from ogl_ext.config.plugins import import_cost
from ogl_ext.config.settings import FLAGS
from ogl_ext.data.readers import DataSource
from ogl_ext.engine.confinement import confined, describe_confinement
from ogl_ext.engine.memory import check_memory
from ogl_ext.engine.run import RESULT, Phase, Result, Run
from ogl_ext.engine.setup import Setup
from ogl_ext.engine.start import start
from ogl_ext.errors import InputError
from ogl_ext.methods import METHODS
from ogl_ext.phases.pretrained import check_weights
from ogl_ext.phases.result import chosen_architecture, result_of, write_result
from ogl_ext.phases.standalone import train_and_test
from ogl_ext.phases.supernet import supernet_trainer, train_supernet
from ogl_ext.samplers import SAMPLERS, RandomSampler, Sampler
from ogl_ext.selection import SELECTORS
from ogl_ext.selection.candidates import CandidatePool, CostFunction, is_degenerate
from ogl_ext.selection.rounds import select
from ogl_ext.spaces.pretrained import PretrainedSpace
from ogl_ext.training import seeded_generator
from ogl_ext.workflows.budget import plan_minutes, settle_retraining
from ogl_ext.workflows.frontier import entry_of, train_smaller
from ogl_ext.workflows.summary import print_plan, print_result, search_plan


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
    began = time.monotonic()
    invocation = COMMAND.invocation(
        data=data, test_data=test_data, out=out, resume=resume, cost=cost, **settings
    )
    cost = invocation.objects.get("cost", invocation.given.get("cost"))
    if cost == PYTHON_OBJECT:
        raise InputError("--cost: that run's function was passed in Python. Pass it again there.")
    cost_function = import_cost(cost) if isinstance(cost, str) else cost
    with start(invocation) as run:
        _check_request(run, invocation.given)
        run.setup = confined(run.setup, run.stored)
        run.config |= describe_confinement(run.setup)
        pool = CandidatePool(run.setup, cost_function)
        run.setup.group.from_leader(pool.check)
        _check_sizes(run.setup)
        plan_minutes(run, invocation, began)
        phases = _phases(run.setup, pool.under(run.setup), cost_function)
        # Building a trainer for the plan also refuses bad options before anything is written.
        plan = search_plan(run.setup, supernet_trainer(run.setup))
        result = run.complete(phases, announce=partial(print_plan, search=plan))
    print_result(run, result)
    return result


def _phases(setup: Setup, pool: CandidatePool, cost: CostFunction | None) -> dict[str, Phase]:
    asked = setup.settings.selection
    phases: dict[str, Phase] = {
        "supernet": partial(_train_and_draw, pool=pool),
        "selection": partial(_select, pool=pool),
    }
    if asked.retrain:
        phases["retraining"] = _retrain
    if asked.frontier == 1:
        return phases | {"result": write_result}
    smaller = partial(train_smaller, phases_for=partial(_smaller_phases, cost=cost))
    return phases | {"frontier": smaller, "result": _write_frontier}


def _smaller_phases(setup: Setup, cost: CostFunction | None) -> dict[str, Phase]:
    """A frontier's smaller model only draws its candidates where a search trains a supernet."""
    pool, sampler = CandidatePool(setup, cost), RandomSampler(setup.space, setup.device)
    setup.group.from_leader(pool.check)
    return _phases(setup, pool, cost) | {"supernet": partial(_draw, pool=pool, sampler=sampler)}


_TABLES = {"sampler": SAMPLERS, "method": METHODS, "selection": SELECTORS}
COMMAND = Command(
    "search",
    run_search,
    FolderFlags.flags() | FLAGS | {n: FLAGS[n].but(choices=table) for n, table in _TABLES.items()},
    common=("data", "out", "pretrained", "max_latency", "max_params", "minutes", "flip", "resume"),
)


def _check_request(run: Run, given: Values) -> None:
    asked = run.setup.settings.selection
    if asked.frontier > 1 and not asked.retrain:
        raise InputError("--frontier trains its models, so leave out --no-retrain.")
    if not run.stored:
        check_weights(run.setup)
        is_off_by_default = run.setup.settings.supernet.method == "none" and "method" not in given
        if is_off_by_default and "rank" in given:
            run.display.warn("--rank has no effect, since OGL is off here. Also give --method ogl.")
    is_guided = any((asked.max_params, asked.max_madds, asked.max_latency))
    if isinstance(run.setup.space, PretrainedSpace) and asked.cost and not is_guided:
        run.display.warn(
            "--max-cost only filters candidates, so the supernet trains nearly whole networks. "
            "To train slices of the right size, also give a matching --max-madds."
        )


def _check_sizes(setup: Setup) -> None:
    space, task, settings = setup.space, setup.task, setup.settings
    typical = space.sample(seeded_generator(0, "typical"))
    if settings.selection.retrain:
        space.check(task, setup.network_size)
    check_memory(setup, typical, typical if settings.selection.retrain else None)
    if settings.supernet.half_resolution and not setup.takes_halved_images(
        space.covering(), setup.supernet_size
    ):
        raise InputError(
            f"--half-resolution: the network does not take half of {task.height}×{task.width} "
            "pixels. Give --no-half-resolution."
        )


def _train_and_draw(run: Run, pool: CandidatePool) -> None:
    """The sampler may have learnt what to propose, so the first candidates are drawn here."""
    setup, space, trainer = run.setup, run.setup.space, supernet_trainer(run.setup)
    train_supernet(run, trainer)
    _draw(run, pool, trainer.sampler)
    favourite, listed = trainer.sampler.favourite(), run.state["candidates"]
    if favourite is None or favourite in (space.from_json(e["architecture"]) for e in listed):
        return
    collapsed = is_degenerate(space, favourite) and not setup.settings.selection.allow_degenerate
    reason = "collapsed to a cell with a dead node or few convolutions"
    remedy = " To keep it, give --allow-degenerate." if collapsed else ""
    run.display.warn(
        f"GDAS {reason if collapsed else 'derived an architecture that is over a limit'}, so "
        f"another is taken in its place. It was {space.to_text(favourite)}.{remedy}"
    )


def _draw(run: Run, pool: CandidatePool, sampler: Sampler) -> None:
    # A measured cost can differ between processes, so the leader alone draws.
    run.state["candidates"] = run.setup.group.from_leader(lambda: pool.entries(pool.draw(sampler)))


def _retrain(run: Run) -> None:
    settle_retraining(run)
    train_and_test(run)


def _write_frontier(run: Run) -> None:
    result = result_of(run)
    run.write_json(RESULT, result | {"frontier": [*run.state["smaller"], entry_of(result, ".")]})


def _select(run: Run, pool: CandidatePool) -> None:
    select(run, pool)
    if warning := run.setup.space.collapse_warning(chosen_architecture(run)):
        run.display.warn(warning)
    elif is_degenerate(run.setup.space, chosen_architecture(run)):
        run.display.warn(
            "The selected cell has a dead node or few convolutions, and may retrain badly. "
            + (
                "Search for longer, or give --no-allow-degenerate."
                if run.setup.settings.selection.allow_degenerate
                else "No other was found within the limits, so raise them if you can."
            )
        )
