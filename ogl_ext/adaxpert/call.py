"""One call of `adapt`, and its runs, each of which is resumed if it is still the same work."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from ogl_ext.adaxpert.first_model import FIRST_SHARE, modest
from ogl_ext.adaxpert.history import History
from ogl_ext.adaxpert.settings import AdaptSettings
from ogl_ext.config.command import Invocation
from ogl_ext.config.effort import EFFORTS, effort_on
from ogl_ext.config.flags import Values
from ogl_ext.config.settings import LOCAL, SOURCES, Settings
from ogl_ext.deploy.model_file import Classifier, load_model
from ogl_ext.engine.confinement import confined, describe_confinement
from ogl_ext.engine.memory import check_memory
from ogl_ext.engine.record import CONFIG, is_run, read_config
from ogl_ext.engine.run import Phase, Result, Run
from ogl_ext.engine.setup import Setup
from ogl_ext.errors import InputError
from ogl_ext.phases.pretrained import check_weights
from ogl_ext.phases.supernet import SUPERNET_FILE
from ogl_ext.runs import read_json, unused_path
from ogl_ext.runs.checkpoints import remove_checkpoints
from ogl_ext.spaces import Architecture
from ogl_ext.spaces.pretrained import PretrainedSpace
from ogl_ext.training import DivergedError

# The data may move, since its content is compared. The threshold only decides whether to begin.
_FREE = (*LOCAL, *SOURCES, "threshold", "weights")


@dataclass(frozen=True)
class Call:
    setup: Setup
    options: AdaptSettings
    history: History
    given: Values  # which the next call inherits
    start: Architecture  # the first model's architecture
    elsewhere: tuple[Settings, ...]  # what the preset gives on other kinds of device

    @classmethod
    def prepare(
        cls, invocation: Invocation, setup: Setup, history: History, start: Architecture | None
    ) -> Self:
        """Fit the preset to the splits that `setup` now has, and refuse what could not finish."""
        fixed: Values = {"reader_version": setup.data.preprocessing.reader_version}
        if history.current is not None:
            fixed["channels"] = channels = read_config(history.current)["settings"]["channels"]
            if (asked := invocation.given.get("channels", channels)) != channels:
                raise InputError(
                    f"--channels is {asked}, but the supernet in {history.path} has {channels}, "
                    "and it persists. Leave it out, or choose another --out."
                )
        fitted = {
            each: invocation.fitted_to(setup.space, setup.data, each) | fixed for each in EFFORTS
        }
        values = fitted.pop(effort_on(setup.device, setup.data))
        setup = replace(setup, settings=Settings.of(values))
        setup.limits.check()
        if isinstance(setup.space, PretrainedSpace):
            setup = _with_lasting_menu(setup, setup.space, history, start)
        start = modest(setup) if start is None else start
        if history.current is None and not setup.limits.allows(start):
            raise InputError("--start is over --max-params or --max-madds. Raise the limit.")
        check_memory(setup, setup.limits.largest(), start)
        elsewhere = tuple(map(Settings.of, fitted.values()))
        return cls(setup, AdaptSettings.of(values), history, invocation.given, start, elsewhere)

    def load_model(self, folder: Path) -> Classifier:
        return load_model(folder, self.setup.device, backend=self.setup.backend_request)

    def begun(self, folder: Path, architecture: Any = None) -> Run | None:
        """The run in `folder`, if it is this very work, finished or not, from whichever device."""
        if not is_run(folder):
            return None
        stored = read_json(folder / CONFIG)
        # Settings that are newer than the folder keep their old behaviour, unless given.
        known = stored.get("settings", {}).keys() | self.given.keys()
        for settings in (self.setup.settings, *self.elsewhere):
            values = {name: v for name, v in settings.values().items() if name in known}
            run = self._run(replace(self.setup, settings=Settings.of(values)), folder, architecture)
            if _identity(stored) == _identity(run.config):
                run.stored = stored
                return run
        return None

    def complete(
        self, folder: Path, phases: Mapping[str, Phase], architecture: Any = None, title: str = ""
    ) -> Result:
        """`architecture` is in its JSON form, if it is fixed in advance."""
        run = self.begun(folder, architecture) or self._run(self.setup, folder, architecture)
        if not run.stored and folder.exists():
            self._set_aside(folder)
        heading = title or f"Resuming {folder}" * bool(run.stored)
        announce = (lambda _: run.display.line(heading, style="bold")) if heading else None
        try:
            return run.complete(phases, announce, report="retraining" in phases)
        except DivergedError as error:
            # Nothing is resumed from weights that led here, and earlier models stay.
            remove_checkpoints(folder)
            (folder / SUPERNET_FILE).unlink(missing_ok=True)
            raise DivergedError(f"{error} Nothing of this attempt is kept.") from None

    def _run(self, setup: Setup, folder: Path, architecture: Any) -> Run:
        run = Run(setup, "adapt", folder, needs_resume_flag=False)
        own = {"architecture": architecture, "options": self.options.values(), "given": self.given}
        run.config |= own | describe_confinement(setup)
        return run

    def _set_aside(self, folder: Path) -> None:
        aside = unused_path(folder.with_name(f"{folder.name}-abandoned"))
        try:
            folder.rename(aside)
        except OSError as error:
            raise InputError(f"{folder}: cannot be moved ({error.strerror}). Move it.") from None
        self.setup.display.warn(
            f"{folder} was begun with other data or settings, so it starts again. "
            f"What it held is now in {aside}, which you can delete."
        )


def _with_lasting_menu(setup: Setup, space: PretrainedSpace, history: History, start: Any) -> Setup:
    """The supernet persists, so the first call's menu must leave room to grow and to shrink."""
    if history.current is not None:
        return confined(setup, read_config(history.current))
    check_weights(setup)
    ladder = [
        setup.limits.scaled(share) for share in (1, 2 * FIRST_SHARE, FIRST_SHARE, FIRST_SHARE / 2)
    ]
    loads = [rung.share_used for rung in ladder]
    return replace(setup, space=space.confined_to(loads, needed=[start] if start else []))


def _identity(config: Values) -> tuple[Any, ...]:
    values = Settings.of({}).values() | config.get("settings", {}) | config.get("options", {})
    fixed = {name: value for name, value in values.items() if name not in _FREE}
    return fixed, config.get("data", {}).get("fingerprint"), config.get("architecture")
