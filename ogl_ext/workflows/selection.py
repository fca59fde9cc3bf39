"""The second phase of a search: score all candidates, then choose among the best."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from ogl_ext.spaces import Architecture, Network
from ogl_ext.training import DivergedError, Score
from ogl_ext.workflows.evidence import Evidence, gather, selection_scores, supernet_order
from ogl_ext.workflows.session import Session
from ogl_ext.workflows.trials import run_trials

# The share of the finalists that their trials leave in the running.
_FAST_SHARE = 1 / 4


def select(session: Session, supernet: Network) -> list[dict[str, Any]]:
    """Score the session's candidates, and describe each; exactly one is marked as selected."""
    job, settings = session.job, session.job.settings
    listed = session.state["candidates"]
    candidates = [job.space.from_json(entry["architecture"]) for entry in listed]
    available = len(job.search_splits[1])
    final_images = min(settings.final_images or available, available)

    screen = partial(gather, job, job.scorer(supernet, min(settings.screen_images, final_images)))
    pool = [Evidence(*row) for row in _measure_all(session, "Candidates", screen, candidates, 3)]
    scores = selection_scores(settings.selection, pool)
    finalists = _best_first(dict(enumerate(scores)))[: settings.finalists]

    trials: dict[int, float] = {}
    if settings.selection == "combined":
        if settings.trial_steps and len(finalists) > 1:
            losses = run_trials(session, [candidates[index] for index in finalists])
            trials = dict(zip(finalists, losses, strict=True))
            finalists = fast_learners(trials)
        finalists = finalists[:1]
    best = [candidates[index] for index in finalists]
    rows = _measure_all(session, "Finalists", job.scorer(supernet, final_images).score, best, 2)
    final = {index: Score(*row) for index, row in zip(finalists, rows, strict=True)}
    winner = _best_first({index: supernet_order(score) for index, score in final.items()})[0]
    return [
        entry
        | job.space.cost(candidates[index], job.task, job.network_size)._asdict()
        | pool[index]._asdict()
        | {
            "score": scores[index],
            "trial_loss": trials.get(index),
            "final_accuracy": final[index].accuracy if index in final else None,
            "selected": index == winner,
        }
        for index, entry in enumerate(listed)
    ]


def fast_learners(losses: dict[int, float]) -> list[int]:
    """The finalists with the lowest trial losses, in the order given.

    Trials only rule out. A small network always starts faster, so they do not pick the winner.
    """
    limit = sorted(losses.values())[math.ceil(_FAST_SHARE * len(losses)) - 1]
    return [index for index, loss in losses.items() if loss <= limit]


def _best_first(scores: dict[int, float]) -> list[int]:
    finite = [index for index, score in scores.items() if score > -math.inf]
    if not finite:
        raise DivergedError(
            "No candidate has a finite score: the supernet's weights have overflowed. "
            "Start a new run with a lower --lr."
        )
    return sorted(finite, key=lambda index: -scores[index])


def _measure_all(
    session: Session,
    title: str,
    measure: Callable[[Architecture], Sequence[float]],
    architectures: list[Architecture],
    width: int,
) -> list[list[float]]:
    """The processes take one architecture each in turn. Rows so far are in the checkpoint."""
    group = session.job.group
    done: list[list[float]] = session.state.setdefault("scores", {}).setdefault(title, [])
    with session.display.progress(title, len(architectures), len(done)) as advance:
        while turn := architectures[len(done) : len(done) + group.size]:
            rows = torch.zeros(len(turn), width, dtype=torch.float64)
            if group.rank < len(turn):
                rows[group.rank] = rows.new_tensor(measure(turn[group.rank]))
            group.sum_(rows)
            done += rows.tolist()
            advance(len(done))
            session.checkpoint(due=False)
    return done
