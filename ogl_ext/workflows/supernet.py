"""The first phase of a search: training the supernet, and its file."""

from dataclasses import asdict
from pathlib import Path

from ogl_ext.errors import InputError
from ogl_ext.methods import METHODS, MethodSetup
from ogl_ext.runs import load_tensors, save_tensors
from ogl_ext.samplers import SAMPLERS
from ogl_ext.spaces import Network
from ogl_ext.training import DivergedError, Recipe, Trainer, derive_seed, seeded
from ogl_ext.workflows.job import Job
from ogl_ext.workflows.plugins import configured

FILE = "supernet.safetensors"
_KIND = "supernet"
OVERFLOW = "The supernet's weights have overflowed. Start a new run with a lower --lr."


def supernet_trainer(job: Job) -> Trainer:
    """A trainer at its first step, with a new supernet."""
    settings, seed = job.settings, derive_seed(job.settings.seed, "search")
    make_sampler = configured("sampler", SAMPLERS, settings.sampler, settings.sampler_options)
    make_method = configured("method", METHODS, settings.method, settings.method_options)
    augmentation = job.augmentation(shift=settings.supernet_shift)
    feed = job.supernet_inputs.feed(
        *job.search_splits, settings.batch_size, augmentation, seed, job.group
    )
    setup = MethodSetup(
        weight_decay=settings.weight_decay,
        nesterov=settings.nesterov,
        rank=settings.rank,
        backend=job.backend_request,
    )
    recipe = Recipe(
        steps=settings.steps or settings.epochs * feed.steps_per_epoch,
        steps_per_epoch=feed.steps_per_epoch,
        lr=settings.lr,
        min_lr=settings.min_lr,
        warmup=settings.warmup,
        grad_clip=settings.grad_clip,
        bf16=settings.bf16,
    )
    with seeded(seed, "sampler and method"):
        sampler = make_sampler(job.space, job.device)
        sampler.fit(job.task, job.supernet_size)
        method = make_method(job.new_supernet(), job.space, setup)
    return Trainer(sampler, method, recipe, feed, seed, job.group)


def check_finite(supernet: Network) -> None:
    """The guard judges a step by its loss, so it misses what the last step did to the weights."""
    if not all(weights.isfinite().all() for weights in supernet.parameters()):
        raise DivergedError(OVERFLOW)


def save_supernet(run: Path, job: Job, supernet: Network) -> None:
    metadata = {
        "space": job.settings.space,
        "task": asdict(job.task),
        "size": asdict(job.supernet_size),
    }
    save_tensors(run / FILE, supernet.state_dict(), _KIND, metadata)


def load_supernet(run: Path, job: Job) -> Network:
    supernet = job.new_supernet()
    # Other machines need not see the leader's folder.
    weights = job.group.from_leader(lambda: load_tensors(run / FILE, _KIND)[0])
    try:
        supernet.load_state_dict(weights)
    except RuntimeError as error:
        raise InputError(
            f"{run / FILE}: the weights do not fit the supernet of the {job.space.name} space. "
            "Use the space that the run searched, unchanged."
        ) from error
    return supernet
