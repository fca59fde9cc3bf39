"""Reopens a search's supernet and data, to score any architecture as selection did."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ogl_ext.errors import InputError
from ogl_ext.spaces import Architecture, Network, get_space
from ogl_ext.training import Scorer, resolve_device
from ogl_ext.workflows import config, supernet
from ogl_ext.workflows.display import Display
from ogl_ext.workflows.evidence import Evidence, gather, selection_scores
from ogl_ext.workflows.job import Job, prepare_job
from ogl_ext.workflows.lifecycle import Request


@dataclass(frozen=True)
class ReopenedSearch:
    """`job` has the run's settings, space and data. The run's limits play no part in scores."""

    job: Job
    supernet: Network
    scorer: Scorer  # on the images that the finalists were scored on

    def supernet_score(self, architecture: Architecture) -> float:
        """Validation accuracy with the supernet's weights; NaN if the outputs are not finite."""
        return self.scorer.score(architecture).accuracy

    def evidence(self, architectures: Iterable[Architecture]) -> list[Evidence]:
        """What the first round of selection measures, on the images that it used."""
        return [gather(self.job, self._screen, architecture) for architecture in architectures]

    @cached_property
    def _screen(self) -> Scorer:
        return self.job.scorer(self.supernet, self.job.screen_images)

    def selection_scores(self, architectures: Iterable[Architecture]) -> list[float]:
        """The scores that selection would give if these were its candidates."""
        return selection_scores(self.job.settings.selection, self.evidence(architectures))


def reopen_search(
    run: str | os.PathLike[str], display: Display | None = None, **settings: Any
) -> ReopenedSearch:
    """Load a run whose supernet is trained. Nothing in its folder is changed.

    `settings` override the run's: `data` if it has moved, `device`, `backend`, `final_images`,
    and `space`, which is required if it is the user's own code.
    """
    run = Path(run)
    if not (run / supernet.FILE).is_file():
        raise InputError(f"{run} has no {supernet.FILE}. Give the folder of a finished search.")
    stored = config.read_config(run)
    request = Request.of("search", run, False, **settings)
    # How the run used its own machine says nothing about this one.
    local = {"device": "auto", "backend": "auto", "bf16": False, "channels_last": False}
    given = config.stored_settings(run, stored, local | {"cost": None} | request.given)
    device, display = resolve_device(given["device"]), display or Display(quiet=True)
    job = prepare_job(given, get_space(given["space"]), device, display, datasets=request.objects)
    for difference in config.data_differences(stored["data"], config.describe_data(job.data)):
        remedy = "Give the images" if "data" in request.given else "With --data, give the images"
        raise InputError(f"{run} cannot be reopened: {difference}. {remedy} that it searched on.")
    network = supernet.load_supernet(run, job)
    return ReopenedSearch(job, network, job.scorer(network, job.settings.final_images))
