"""One adjustment: fine-tune the supernet, train the controller on it, choose an architecture."""

from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from ogl_ext.adaxpert.controller import Controller
from ogl_ext.adaxpert.reinforce import Reinforce
from ogl_ext.adaxpert.reward import Outcome, Reward, has_diverged
from ogl_ext.adaxpert.settings import Options
from ogl_ext.runs import load_tensors, read_json, save_tensors
from ogl_ext.spaces import Network
from ogl_ext.spaces.mobilenet import LARGEST, SMALLEST
from ogl_ext.spaces.mobilenet_network import Stages
from ogl_ext.training import DivergedError, Trainer, derive_seed, seeded
from ogl_ext.workflows import supernet as supernet_file
from ogl_ext.workflows.job import Job
from ogl_ext.workflows.session import Session

CONTROLLER_FILE, _KIND = "controller.safetensors", "controller"


def fine_tuner(job: Job, earlier: Path | None) -> Trainer:
    """A trainer at its first step, for the supernet in the folder `earlier` or else a new one."""
    # Under one seed, every growth would train the same sequence of architectures.
    seed = derive_seed(job.settings.seed, job.data.fingerprint) % 2**32
    reseeded = replace(job, settings=replace(job.settings, seed=seed))
    trainer = supernet_file.supernet_trainer(reseeded)
    if earlier is not None:
        inherit_weights(trainer.model, earlier)
    return trainer


def check_supernet(job: Job, supernet: Network) -> None:
    """Refuse one that overflowed in its last steps, since every later call would start from it."""
    scorer = job.scorer(supernet, job.screen_images)
    finite = all(tensor.isfinite().all() for tensor in supernet.state_dict().values())
    if not finite or any(has_diverged(scorer.score(each)) for each in (SMALLEST, LARGEST)):
        raise DivergedError(supernet_file.OVERFLOW)


def inherit_weights(supernet: Network, earlier: Path) -> None:
    """New classes come last, so the classifier keeps its old rows and has fresh ones below."""
    weights, _ = load_tensors(earlier / supernet_file.FILE, "supernet")
    for name, tensor in supernet.state_dict().items():
        if name.startswith("classifier."):
            tensor = tensor[: len(weights[name])]
        tensor.copy_(weights[name])


def adjust(
    session: Session, options: Options, supernet: Network, earlier: Path, distance: float
) -> dict[str, Any]:
    """Go on from the architecture and controller in `earlier`. Returns the chosen finalist."""
    job, settings = session.job, session.job.settings
    previous = job.space.from_json(read_json(earlier / "architecture.json")["architecture"])
    seed = derive_seed(settings.seed, "controller", job.data.fingerprint)
    policy = Reinforce(_load_controller(earlier, seed), previous, distance, options, seed)
    reward = Reward(job, supernet, previous, distance, options.trade_off)
    _train(session, policy, reward, -(-settings.candidates // options.controller_batch))
    save_tensors(session.path / CONTROLLER_FILE, policy.controller.state_dict(), _KIND, {})

    # The previous architecture competes too, with a reward of 0, and wins ties.
    finalists = list(dict.fromkeys([previous, *policy.proposals(settings.finalists)]))
    images = settings.final_images or len(job.data.valid)
    outcomes = dict(zip(finalists, reward.on_images(finalists, 0, images), strict=True))
    if not any(outcome.allowed for outcome in outcomes.values()):
        (outcomes[SMALLEST],) = reward.on_images([SMALLEST], 0, images)
    best = max(outcomes, key=lambda each: (outcomes[each].allowed, outcomes[each].reward))
    if not outcomes[best].allowed:
        raise DivergedError(supernet_file.OVERFLOW)
    entries = [
        {"architecture": job.space.to_json(each), **outcome._asdict(), "selected": each == best}
        for each, outcome in outcomes.items()
    ]
    session.write_json("finalists.json", {"finalists": entries})
    return next(entry for entry in entries if entry["selected"])


def _load_controller(folder: Path, seed: int) -> Controller:
    """The first model's folder has none, since nothing was adjusted there."""
    with seeded(seed, "weights"):
        controller = Controller()
    if (folder / "finalists.json").exists():
        controller.load_state_dict(load_tensors(folder / CONTROLLER_FILE, _KIND)[0])
    return controller


def _train(session: Session, policy: Reinforce, reward: Reward, steps: int) -> None:
    if "policy" in session.state:
        policy.load_state_dict(session.state.pop("policy"))
    latest: list[Outcome] = []

    def rewards(architectures: list[Stages]) -> list[float]:
        latest[:] = reward.on_batch(architectures, policy.index)
        return [outcome.reward for outcome in latest]

    def log(record: dict[str, Any]) -> None:
        record["accuracy"] = fmean(outcome.accuracy for outcome in latest)
        record["madds"] = fmean(outcome.madds for outcome in latest)
        session.write(lambda run: run.log({"phase": "controller", "step": policy.index} | record))

    with session.display.progress("Controller", steps, policy.index) as advance:
        while policy.index < steps:
            record = policy.step(rewards)
            log(record)
            advance(policy.index, f"reward {record['reward']:+.3f}")
            session.checkpoint(lambda: {"policy": policy.state_dict()}, due=False)
