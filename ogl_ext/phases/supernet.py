"""Training the supernet, and its file."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from statistics import median

from ogl_ext.config.plugins import configured
from ogl_ext.config.settings import SupernetSettings
from ogl_ext.engine.run import Run
from ogl_ext.engine.setup import Setup
from ogl_ext.errors import InputError
from ogl_ext.methods import METHODS, Method
from ogl_ext.phases.logged_training import train
from ogl_ext.phases.pretrained import start_from_slices
from ogl_ext.runs import load_tensors, save_tensors
from ogl_ext.samplers import SAMPLERS, Sampler
from ogl_ext.spaces import Network
from ogl_ext.training import DivergedError, Trainer, derive_seed, seeded, seeded_generator

SUPERNET_FILE, SUPERNET_KIND = "supernet.safetensors", "supernet"
OVERFLOW = "The supernet's weights have overflowed. Start a new run with a lower --lr."
_TYPICAL_DRAWS = 31


def sampler_and_method(
    asked: SupernetSettings,
) -> tuple[Callable[..., Sampler], Callable[..., Method]]:
    return (
        configured("sampler", SAMPLERS, asked.sampler, asked.sampler_options),
        configured("method", METHODS, asked.method, asked.method_options),
    )


def supernet_trainer(setup: Setup) -> Trainer:
    """A trainer at its first step, with a new supernet."""
    asked, seed = setup.settings.supernet, derive_seed(setup.seed, "search")
    make_sampler, make_method = sampler_and_method(asked)
    augmentation = setup.augmentation(shift=asked.shift)
    feed = setup.supernet_inputs.feed(
        *setup.search_splits, asked.batch_size, augmentation, seed, setup.group
    )
    with seeded(seed, "sampler and method"):
        sampler = make_sampler(setup.space, setup.device)
        sampler.fit(setup.task, setup.supernet_size)
        sampler.aim(setup.ladder)
        shared = setup.method_setup(asked, rank=asked.rank, spare=asked.spare)
        method = make_method(setup.new_supernet(), setup.space, shared)
    recipe = asked.recipe(feed.steps_per_epoch, setup.settings.run.bf16)
    if asked.lr_falls_above:
        recipe = replace(recipe, lr=asked.lr_for(_typical_params(setup)))
    return Trainer(sampler, method, recipe, feed, seed, setup.group, setup.settings.run.cuda_graphs)


def _typical_params(setup: Setup) -> float:
    """A step trains one path, so its size counts, and not the supernet's."""
    drawn = setup.limits.sample(_TYPICAL_DRAWS, seeded_generator(0, "typical size"))
    return median(setup.space.cost(each, setup.task, setup.supernet_size).params for each in drawn)


def train_supernet(
    run: Run,
    trainer: Trainer,
    is_sound: Callable[[Network], bool] = lambda _: True,
    is_new: bool = True,
) -> None:
    """Train to the end, and write the supernet's file."""
    if is_new and "trainer" not in run.state:
        start_from_slices(run.setup, trainer.model)
    train(run, "search", trainer)
    setup, supernet = run.setup, trainer.model
    # The guard judges a step by its loss, so it misses what the last step did to the weights.
    if not (all(each.isfinite().all() for each in supernet.parameters()) and is_sound(supernet)):
        raise DivergedError(OVERFLOW)
    metadata = setup.describe_network(setup.supernet_size)
    file = run.path / SUPERNET_FILE
    run.write(lambda _: save_tensors(file, supernet.state_dict(), SUPERNET_KIND, metadata))


def load_supernet(setup: Setup, folder: Path) -> Network:
    supernet, file = setup.new_supernet(), folder / SUPERNET_FILE
    # Other machines need not see the leader's folder.
    weights = setup.group.from_leader(lambda: load_tensors(file, SUPERNET_KIND)[0])
    try:
        supernet.load_state_dict(weights)
    except RuntimeError as error:
        raise InputError(
            f"{file}: the weights do not fit the supernet of the {setup.space.name} space. "
            "Use the space that the run searched, unchanged."
        ) from error
    return supernet
