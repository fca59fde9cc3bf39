"""Reopens a search's supernet and data, to score any architecture as selection did."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ogl_ext.config.command import Command, Invocation
from ogl_ext.config.settings import FLAGS
from ogl_ext.engine.confinement import confined
from ogl_ext.engine.record import data_differences, read_config, stored_settings
from ogl_ext.engine.setup import Setup
from ogl_ext.engine.start import prepare
from ogl_ext.errors import InputError
from ogl_ext.phases.supernet import SUPERNET_FILE, load_supernet
from ogl_ext.selection import selector_of
from ogl_ext.selection.evidence import Evidence, gather
from ogl_ext.spaces import Architecture, Network

# How the run used its own machine says nothing about this one.
_THIS_MACHINE = {
    "device": "auto",
    "backend": "auto",
    "bf16": False,
    "channels_last": False,
    "cuda_graphs": True,
    "quiet": True,
}


class ReopenedSearch:
    """`setup` has the run's settings, space and data. The run's limits play no part in scores."""

    def __init__(self, setup: Setup, supernet: Network) -> None:
        self.setup = setup
        self.scorer = setup.scorer(supernet)  # on the images that the finalists were scored on
        self._screen = setup.screening_scorer(supernet)

    def supernet_score(self, architecture: Architecture) -> float:
        """Validation accuracy with the supernet's weights; NaN if the outputs are not finite."""
        return self.scorer.score(architecture).accuracy

    def evidence(self, architecture: Architecture) -> Evidence:
        """What the first round of selection can measure, on the images that it used."""
        return gather(self.setup, self._screen, True, architecture)

    def selection_scores(self, pool: Sequence[Evidence]) -> list[float]:
        """The scores that selection would give if these were its candidates."""
        return selector_of(self.setup).scores(pool)


def reopen_search(run: str | os.PathLike[str], **settings: Any) -> ReopenedSearch:
    """Load a run whose supernet is trained. Nothing in its folder is changed.

    `settings` override the run's: `data` if it has moved, `device`, `backend`, `final_images`,
    and `space`, which is required if it is the user's own code.
    """
    run = Path(run)
    if not (run / SUPERNET_FILE).is_file():
        raise InputError(f"{run} has no {SUPERNET_FILE}. Give the folder of a finished search.")
    config, asked = read_config(run), Command("search", reopen_search, FLAGS).invocation(**settings)
    given = stored_settings(run, config, _THIS_MACHINE | {"cost": None} | asked.given)
    setup = prepare(Invocation(asked.command, given, objects=asked.objects))
    for difference in data_differences(config, setup.data):
        remedy = "Give the images" if "data" in asked.given else "With --data, give the images"
        raise InputError(f"{run} cannot be reopened: {difference}. {remedy} that it searched on.")
    setup = confined(setup, config)
    return ReopenedSearch(setup, load_supernet(setup, run))
