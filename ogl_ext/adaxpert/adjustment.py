"""One adjustment: fine-tune the supernet, train the controller on it, choose an architecture."""

from pathlib import Path
from statistics import fmean

from torch import nn

from ogl_ext.adaxpert.controller import Controller
from ogl_ext.adaxpert.reinforce import Reinforce
from ogl_ext.adaxpert.reward import Outcome, Reward, has_diverged
from ogl_ext.adaxpert.settings import AdaptSettings
from ogl_ext.adaxpert.slice_controller import SliceController
from ogl_ext.engine.run import Run
from ogl_ext.phases.result import record_choice
from ogl_ext.phases.supernet import (
    OVERFLOW,
    SUPERNET_FILE,
    SUPERNET_KIND,
    load_supernet,
    supernet_trainer,
    train_supernet,
)
from ogl_ext.runs import load_tensors, read_json, save_tensors
from ogl_ext.spaces import Architecture, Network, Space
from ogl_ext.spaces.pretrained import PretrainedSpace
from ogl_ext.training import DivergedError, derive_seed, seeded

CONTROLLER_FILE, _KIND = "controller.safetensors", "controller"


def fine_tune(run: Run, earlier: Path | None) -> None:
    """Train the supernet in the folder `earlier`, or else a new one."""
    setup = run.setup
    # Under one seed, every growth would train the same sequence of architectures.
    seed = derive_seed(setup.seed, setup.data.fingerprint) % 2**32
    trainer = supernet_trainer(setup.but(seed=seed))
    if earlier is not None:
        inherit_weights(trainer.model, earlier)

    def is_sound(supernet: Network) -> bool:
        """A closer look than a search takes, since every later call would start from it."""
        scores = map(
            setup.screening_scorer(supernet).score,
            (setup.limits.smallest(), setup.limits.largest()),
        )
        finite = all(buffer.isfinite().all() for buffer in supernet.buffers())
        return finite and not any(map(has_diverged, scores))

    train_supernet(run, trainer, is_sound, is_new=earlier is None)


def inherit_weights(supernet: Network, earlier: Path) -> None:
    """New classes come last, so the classifier keeps its old rows and has fresh ones below."""
    weights, _ = load_tensors(earlier / SUPERNET_FILE, SUPERNET_KIND)
    for name, tensor in supernet.state_dict().items():
        if "classifier." in name:
            tensor = tensor[: len(weights[name])]
        tensor.copy_(weights[name])


def adjust(run: Run, options: AdaptSettings, current: Path, earlier: Path, distance: float) -> None:
    """Go on from the architecture and controller in `earlier`, on the supernet in `current`."""
    setup, settings = run.setup, run.setup.settings.selection
    previous = setup.space.from_json(read_json(earlier / "architecture.json")["architecture"])
    seed = derive_seed(setup.seed, "controller", setup.data.fingerprint)
    policy = Reinforce(
        _load_controller(setup.space, earlier, seed), previous, distance, options, seed
    )
    reward = Reward(setup, load_supernet(setup, current), previous, distance, options.trade_off)
    _train(run, policy, reward, -(-settings.candidates // options.controller_batch))
    save_tensors(run.path / CONTROLLER_FILE, policy.controller.state_dict(), _KIND, {})

    # The previous architecture competes too, with a reward of 0, and wins ties.
    finalists = list(dict.fromkeys([previous, *policy.proposals(settings.finalists)]))
    images = settings.final_images or len(setup.data.valid)
    outcomes = dict(zip(finalists, reward.on_images(finalists, 0, images), strict=True))
    if not any(outcome.allowed for outcome in outcomes.values()):
        (outcomes[setup.limits.smallest()],) = reward.on_images(
            [setup.limits.smallest()], 0, images
        )
    best = max(outcomes, key=lambda each: (outcomes[each].allowed, outcomes[each].reward))
    if not outcomes[best].allowed:
        raise DivergedError(OVERFLOW)
    entries = [
        {"architecture": setup.space.to_json(each), **outcome._asdict(), "selected": each == best}
        for each, outcome in outcomes.items()
    ]
    run.write_json("finalists.json", {"finalists": entries})
    record_choice(run, **next(entry for entry in entries if entry["selected"]))


def _load_controller(space: Space, folder: Path, seed: int) -> nn.Module:
    """The first model's folder has none, since nothing was adjusted there."""
    with seeded(seed, "weights"):
        controller = SliceController(space) if isinstance(space, PretrainedSpace) else Controller()
    if (folder / "finalists.json").exists():
        controller.load_state_dict(load_tensors(folder / CONTROLLER_FILE, _KIND)[0])
    return controller


def _train(run: Run, policy: Reinforce, reward: Reward, steps: int) -> None:
    if "policy" in run.state:
        policy.load_state_dict(run.state.pop("policy"))
    latest: list[Outcome] = []

    def rewards(architectures: list[Architecture]) -> list[float]:
        latest[:] = reward.on_batch(architectures, policy.index)
        return [outcome.reward for outcome in latest]

    with run.progress("Controller", steps, policy.index) as reached:
        while policy.index < steps:
            line = policy.step(rewards)
            line["accuracy"] = fmean(outcome.accuracy for outcome in latest)
            line["madds"] = fmean(outcome.madds for outcome in latest)
            run.log({"phase": "controller", "step": policy.index} | line)
            note = f"reward {line['reward']:+.3f}"
            reached(policy.index, note, lambda: {"policy": policy.state_dict()})
