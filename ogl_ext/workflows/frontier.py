"""`--frontier`: smaller models from the same supernet, each a run within the search's."""

from collections.abc import Callable, Mapping
from contextlib import suppress

from ogl_ext.config.flags import Values
from ogl_ext.engine.confinement import describe_confinement
from ogl_ext.engine.record import is_run, read_config
from ogl_ext.engine.run import Phase, Result, Run
from ogl_ext.engine.setup import Setup
from ogl_ext.errors import InputError
from ogl_ext.phases.result import chosen_architecture
from ogl_ext.spaces import Architecture

FOLDER = "frontier"
_FIGURES = ("params", "madds", "latency_ms", "valid_accuracy", "test_accuracy")
_LEAST_LATENCY_KEPT = 0.7  # since it falls more slowly than multiply-adds do


def limits_below(setup: Setup, larger: Architecture) -> Values | None:
    """The limits of the model below `larger`; None if nothing is smaller.

    They follow `setup.ladder`, since the supernet trained only the architectures near that.
    """
    least = setup.cost(setup.limits.smallest())
    above, step = setup.cost(larger), setup.frontier_step
    if least.madds >= above.madds:
        return None
    params = least.params + round(step * max(above.params - least.params, 0))
    limits: Values = {
        "max_madds": least.madds + int(step * (above.madds - least.madds)),
        "max_params": min(params, setup.settings.selection.max_params or params),
    }
    if estimate := setup.latency:
        fastest = estimate.smallest_ms
        limits["max_latency"] = fastest + max(step, _LEAST_LATENCY_KEPT) * (
            estimate(larger) - fastest
        )
    return limits


def train_smaller(run: Run, phases_for: Callable[[Setup], Mapping[str, Phase]]) -> None:
    """Leaves their figures in `run.state`, smallest first.

    `phases_for` raises `InputError` if nothing meets a setup's limits.
    """
    setup, larger, entries = run.setup, chosen_architecture(run), list[Result]()
    wanted = setup.settings.selection.frontier
    for number in range(wanted - 1, 0, -1):
        limits = limits_below(setup, larger)
        smaller = setup.but(frontier=1, minutes=None, **limits or {})
        phases: Mapping[str, Phase] = {}
        with suppress(InputError):
            phases = phases_for(smaller) if limits else {}
        if not phases:
            run.display.warn(
                f"--frontier {wanted}: nothing within the limits is smaller than model "
                f"{number + 1}, so there are only {wanted - number}."
            )
            break
        path = run.path / FOLDER / str(number)
        stored = setup.group.from_leader(lambda p=path: read_config(p) if is_run(p) else None)  # type: ignore[misc]
        own = Run(smaller, "search", path, stored)
        own.config |= describe_confinement(setup)
        own.supernet_folder = run.path
        run.display.line(f"Model {number} of {wanted}", style="bold")
        result = own.complete(phases)
        larger = setup.space.from_json(result["architecture"])
        entries.insert(0, entry_of(result, f"{FOLDER}/{number}"))
    run.state["smaller"] = entries


def entry_of(result: Result, path: str) -> Result:
    return {"path": path} | {name: result[name] for name in _FIGURES}
