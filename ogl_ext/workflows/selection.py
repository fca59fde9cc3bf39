"""The second phase of a search: score candidates, breed more from the best, and choose one."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch

from ogl_ext.spaces import Architecture, Network
from ogl_ext.training import DivergedError, Score
from ogl_ext.workflows.candidates import CandidatePool
from ogl_ext.workflows.display import Advance
from ogl_ext.workflows.evidence import Evidence, gather, selection_scores, supernet_order
from ogl_ext.workflows.session import Session
from ogl_ext.workflows.trials import run_trials

# The share of the finalists that their trials leave in the running.
_FAST_SHARE = 1 / 4


def select(session: Session, supernet: Network, pool: CandidatePool) -> list[dict[str, Any]]:
    """Describe each candidate; exactly one is marked as selected."""
    job, settings = session.job, session.job.settings
    candidates, evidence = _evolve(session, supernet, pool)
    scores = selection_scores(settings.selection, evidence)
    finalists = shortlist(settings.selection, evidence)[: settings.finalists]

    trials: dict[int, float] = {}
    playoff: dict[int, float] = {}
    if settings.selection != "supernet":
        if settings.trial_steps and len(finalists) > 1:
            trials = _tried(session, candidates, finalists, playoff=False)
            finalists = after_trials(settings.selection, evidence, trials)
        if trials and len(leaders := finalists[: settings.playoff]) > 1:
            playoff = _tried(session, candidates, leaders, playoff=True)
            finalists = sorted(playoff, key=playoff.__getitem__)
        finalists = finalists[:1]
    best = [candidates[index] for index in finalists]
    measure, rows = job.scorer(supernet, settings.final_images).score, _rows(session, "Finalists")
    with session.display.progress("Finalists", len(best), len(rows)) as advance:
        _measure_rest(session, measure, best, rows, len(Score._fields), advance)
    final = {index: Score(*row) for index, row in zip(finalists, rows, strict=True)}
    if not (order := _best_first({index: supernet_order(final[index]) for index in final})):
        raise DivergedError(
            "No candidate has a finite score: the supernet's weights have overflowed. "
            "Start a new run with a lower --lr."
        )
    return [
        entry
        | job.space.cost(candidates[index], job.task, job.network_size)._asdict()
        | evidence[index]._asdict()
        | {
            "score": scores[index],
            "trial_loss": trials.get(index),
            "playoff_loss": playoff.get(index),
            "final_accuracy": final[index].accuracy if index in final else None,
            "selected": index == order[0],
        }
        for index, entry in enumerate(session.state["candidates"])
    ]


def shortlist(selection: str, evidence: Sequence[Evidence]) -> list[int]:
    """The candidates with finite scores, in the order in which they become parents or finalists."""
    by_score = _best_first(dict(enumerate(selection_scores(selection, evidence))))
    if selection != "loss":
        return by_score
    # Left to one measure, evolution finds its faults, and trials get only more of the same.
    by_capacity = sorted(by_score, key=lambda index: -evidence[index].capacity)
    in_turn = dict.fromkeys(chain.from_iterable(zip(by_score, by_capacity, strict=True)))
    # Equal capacities mark one network wired in two ways, so the copies go last.
    firsts: dict[str, int] = {}
    for index in in_turn:
        firsts.setdefault(f"{evidence[index].capacity:.6g}", index)
    return list(dict.fromkeys([*firsts.values(), *in_turn]))


def after_trials(
    selection: str, evidence: Sequence[Evidence], trials: dict[int, float]
) -> list[int]:
    """The finalists that remain, best first. `trials` is in the order of their scores."""
    if selection == "combined":
        return [index for index in fast_learners(trials) if math.isfinite(trials[index])]
    # The supernet's loss counts half: it chose the finalists, and so flatters them.
    both = [evidence[i]._replace(loss=loss * evidence[i].loss ** 0.5) for i, loss in trials.items()]
    return _best_first(dict(zip(trials, selection_scores(selection, both), strict=True)))


def fast_learners(losses: dict[int, float]) -> list[int]:
    """The finalists with the lowest trial losses, in the order given.

    Trials only rule out. A small network always starts faster, so they do not pick the winner.
    """
    limit = sorted(losses.values())[math.ceil(_FAST_SHARE * len(losses)) - 1]
    return [index for index, loss in losses.items() if loss <= limit]


def _tried(
    session: Session, candidates: Sequence[Architecture], chosen: Sequence[int], playoff: bool
) -> dict[int, float]:
    losses = run_trials(session, [candidates[index] for index in chosen], playoff)
    if not any(map(math.isfinite, losses)):
        raise DivergedError(
            "Every finalist overflowed in its trial. Start a new run with a lower --retrain-lr."
        )
    return dict(zip(chosen, losses, strict=True))


def _evolve(
    session: Session, supernet: Network, pool: CandidatePool
) -> tuple[list[Architecture], list[Evidence]]:
    """Measure the session's candidates, and add generations until there are enough."""
    job, settings = session.job, session.job.settings
    listed, rows = session.state["candidates"], _rows(session, "Candidates")
    measure = partial(gather, job, job.scorer(supernet, job.screen_images))
    total = settings.candidates if settings.generations else len(listed)
    with session.display.progress("Candidates", total, len(rows)) as advance:
        while True:
            candidates = [job.space.from_json(entry["architecture"]) for entry in listed]
            _measure_rest(session, measure, candidates, rows, len(Evidence._fields), advance)
            evidence = [Evidence(*row) for row in rows]
            if session.state.get("evolved"):
                break
            parents = [candidates[index] for index in shortlist(settings.selection, evidence)]
            # A measured cost varies, so the leader alone breeds, and a resumed run never again.
            children = job.group.from_leader(
                partial(pool.next_generation, listed, parents or candidates)
            )
            listed += children
            session.state["evolved"] = not children
        if len(listed) < total:
            advance(total, f"only {len(listed):,} were found")
    return candidates, evidence


def _best_first(scores: dict[int, float]) -> list[int]:
    finite = [index for index, score in scores.items() if score > -math.inf]
    return sorted(finite, key=lambda index: -scores[index])


def _rows(session: Session, title: str) -> list[list[float]]:
    """The measurements so far, which are part of every checkpoint."""
    return session.state.setdefault("scores", {}).setdefault(title, [])


def _measure_rest(
    session: Session,
    measure: Callable[[Architecture], Sequence[float]],
    architectures: list[Architecture],
    done: list[list[float]],
    width: int,
    advance: Advance,
) -> None:
    """Extend `done` to all the architectures. The processes take one each in turn."""
    group = session.job.group
    while turn := architectures[len(done) : len(done) + group.size]:
        rows = torch.zeros(len(turn), width, dtype=torch.float64)
        if group.rank < len(turn):
            rows[group.rank] = rows.new_tensor(measure(turn[group.rank]))
        group.sum_(rows)
        done += rows.tolist()
        advance(len(done))
        session.checkpoint(due=False)
