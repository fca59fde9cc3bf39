"""The phase of selection: score candidates, breed more from the best, try them, and choose one."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from ogl_ext.engine.run import Run
from ogl_ext.phases.result import record_choice
from ogl_ext.phases.supernet import OVERFLOW, load_supernet
from ogl_ext.selection import selector_of
from ogl_ext.selection.base import Selector
from ogl_ext.selection.candidates import CandidatePool
from ogl_ext.selection.evidence import Evidence, gather
from ogl_ext.selection.timing import first_fast_enough
from ogl_ext.selection.trials import run_trials
from ogl_ext.spaces import Architecture, Network
from ogl_ext.training import DivergedError


def select(run: Run, pool: CandidatePool) -> None:
    """Starts from the candidates in `run.state`, and describes all in `candidates.json`."""
    setup, asked, selector = run.setup, run.setup.settings.selection, selector_of(run.setup)
    supernet = load_supernet(setup, run.supernet_folder or run.path)
    candidates, evidence = _evolve(run, supernet, pool)
    if "finalists" not in run.state:
        ranked = {index: candidates[index] for index in selector.shortlist(evidence)}
        run.state["finalists"] = setup.group.from_leader(partial(first_fast_enough, setup, ranked))
    finalists = run.state["finalists"]

    trials: dict[int, float] = {}
    playoff: dict[int, float] = {}
    if selector.uses_trials:
        if asked.trial_steps and len(finalists) > 1:
            trials = run_trials(run, {index: candidates[index] for index in finalists}, supernet)
            finalists = selector.after_trials(evidence, trials)
        if trials and len(leaders := finalists[: asked.playoff]) > 1:
            playoff = run_trials(
                run, {index: candidates[index] for index in leaders}, supernet, playoff=True
            )
            finalists = sorted(playoff, key=playoff.__getitem__)
        finalists = finalists[:1]
    rows, best = _rows(run, "Finalists"), [candidates[index] for index in finalists]
    with run.progress("Finalists", len(best), len(rows)) as reached:
        _measure_rest(
            run, partial(gather, setup, setup.scorer(supernet), False), best, rows, reached
        )
    final = [Evidence(*row) for row in rows]
    if not (final and (order := Selector().shortlist(final))):
        raise DivergedError(f"No candidate has a finite score. {OVERFLOW}")

    winner, scores = finalists[order[0]], selector.scores(evidence)
    accuracies = {index: each.accuracy for index, each in zip(finalists, final, strict=True)}
    entries = [
        entry
        | setup.cost(candidates[index])._asdict()
        | evidence[index]._asdict()
        | {
            "score": scores[index],
            "trial_loss": trials.get(index),
            "playoff_loss": playoff.get(index),
            "final_accuracy": accuracies.get(index),
            "selected": index == winner,
        }
        for index, entry in enumerate(run.state["candidates"])
    ]
    run.write_json("candidates.json", {"candidates": entries})
    run.state.clear()
    record_choice(run, **entries[winner])


def _evolve(
    run: Run, supernet: Network, pool: CandidatePool
) -> tuple[list[Architecture], list[Evidence]]:
    """Measure the run's candidates, and add generations until there are enough."""
    setup, asked, selector = run.setup, run.setup.settings.selection, selector_of(run.setup)
    listed, rows = run.state["candidates"], _rows(run, "Candidates")
    measure = partial(gather, setup, setup.screening_scorer(supernet), selector.uses_capacity)
    total = asked.candidates if asked.generations else len(listed)
    with run.progress("Candidates", total, len(rows)) as reached:
        while True:
            candidates = [setup.space.from_json(entry["architecture"]) for entry in listed]
            _measure_rest(run, measure, candidates, rows, lambda done: reached(min(done, total)))
            evidence = [Evidence(*row) for row in rows]
            if run.state.get("evolved"):
                break
            parents = [candidates[index] for index in selector.shortlist(evidence)] or candidates
            # A measured cost varies, so the leader alone breeds, and a resumed run never again.
            children = setup.group.from_leader(partial(pool.next_generation, listed, parents))
            if is_last := not children:
                children = setup.group.from_leader(
                    partial(pool.thinned_generation, listed, parents)
                )
            listed += children
            run.state["evolved"] = is_last
        if len(listed) < total:
            reached(total, f"only {len(listed):,} were found")
    return candidates, evidence


def _rows(run: Run, title: str) -> list[list[float]]:
    """The measurements so far, which are part of every checkpoint."""
    return run.state.setdefault("scores", {}).setdefault(title, [])


def _measure_rest(
    run: Run,
    measure: Callable[[Architecture], Evidence],
    architectures: Sequence[Architecture],
    done: list[list[float]],
    reached: Callable[[int], None],
) -> None:
    """Extend `done` to all the architectures. The processes take one each in turn."""
    group = run.setup.group
    while turn := architectures[len(done) : len(done) + group.size]:
        rows = torch.zeros(len(turn), len(Evidence._fields), dtype=torch.float64)
        if group.rank < len(turn):
            rows[group.rank] = rows.new_tensor(measure(turn[group.rank]))
        group.sum_(rows)
        done += rows.tolist()
        reached(len(done))
