"""The second phase of a search: all candidates on a few images, then the best on more."""

import math
from typing import Any

import torch

from ogl_ext.spaces import Architecture, Network
from ogl_ext.training import DivergedError, Score, Scorer
from ogl_ext.workflows.candidates import is_degenerate
from ogl_ext.workflows.job import Job
from ogl_ext.workflows.session import Session

_TIE_BREAK = 1e-6


def selection_score(job: Job, architecture: Architecture, score: Score) -> float:
    """What selection maximises: accuracy, with ties going to the lower loss.

    A degenerate cell loses 1 unless the run allows it, and a non-finite score is -inf.
    """
    if math.isnan(score.accuracy):
        return -math.inf
    penalised = not job.settings.allow_degenerate and is_degenerate(job.space, architecture)
    return score.accuracy - _TIE_BREAK * score.loss / (1 + score.loss) - penalised


def select(session: Session, supernet: Network) -> list[dict[str, Any]]:
    """Score the session's candidates, and describe each; exactly one is marked as selected."""
    job, settings = session.job, session.job.settings
    listed = session.state["candidates"]
    candidates = [job.space.from_json(entry["architecture"]) for entry in listed]
    available = len(job.search_splits[1])
    final_images = min(settings.final_images or available, available)
    screen_images = min(settings.screen_images, final_images)

    def ranked(indices: list[int], scores: list[Score]) -> list[int]:
        pairs = zip(indices, scores, strict=True)
        values = {index: selection_score(job, candidates[index], score) for index, score in pairs}
        return sorted((i for i in indices if values[i] > -math.inf), key=lambda i: -values[i])

    screened = _score_all(session, "Candidates", job.scorer(supernet, screen_images), candidates)
    finalists = ranked(list(range(len(candidates))), screened)[: settings.finalists]
    final = [screened[index] for index in finalists]
    if final_images > screen_images:
        best = [candidates[index] for index in finalists]
        final = _score_all(session, "Finalists", job.scorer(supernet, final_images), best)
    winners = ranked(finalists, final)
    if not winners:
        raise DivergedError(
            "No candidate has a finite score: the supernet's weights have overflowed. "
            "Start a new run with a lower --lr."
        )
    final_accuracy = {index: score.accuracy for index, score in zip(finalists, final, strict=True)}
    return [
        entry
        | job.space.cost(architecture, job.task, job.network_size)._asdict()
        | score._asdict()
        | {"final_accuracy": final_accuracy.get(index), "selected": index == winners[0]}
        for index, (entry, architecture, score) in enumerate(
            zip(listed, candidates, screened, strict=True)
        )
    ]


def _score_all(
    session: Session, title: str, scorer: Scorer, architectures: list[Architecture]
) -> list[Score]:
    """The processes take one architecture each in turn. Scores so far are in the checkpoint."""
    group = session.job.group
    done: list[list[float]] = session.state.setdefault("scores", {}).setdefault(title, [])
    with session.display.progress(title, len(architectures), len(done)) as advance:
        while turn := architectures[len(done) : len(done) + group.size]:
            scores = torch.zeros(len(turn), 2, dtype=torch.float64)
            if group.rank < len(turn):
                scores[group.rank] = scores.new_tensor(scorer.score(turn[group.rank]))
            group.sum_(scores)
            done += scores.tolist()
            advance(len(done))
            session.checkpoint(due=False)
    return [Score(*values) for values in done]
