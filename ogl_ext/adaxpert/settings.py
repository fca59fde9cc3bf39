"""The settings that `adapt` has besides a search's, and its presets."""

from dataclasses import dataclass

from ogl_ext.adaxpert.distances import DISTANCES
from ogl_ext.config.effort import Effort
from ogl_ext.config.flags import Section, Values, setting
from ogl_ext.config.presets import fine_tuning, quick_batch_size, quick_training
from ogl_ext.config.settings import Settings
from ogl_ext.spaces import Space, Task
from ogl_ext.spaces.pretrained import PretrainedSpace

SPACE = "mobilenet"


@dataclass(frozen=True)
class AdaptSettings(Section):
    """The defaults are the quick preset's."""

    title = "adaptation"
    threshold: float = setting(
        0.02, "adapt when accuracy drops by more than this fraction", low=0, high=1
    )
    distance: str = setting("wasserstein", "between old and new data", choices=DISTANCES)
    check_images: int = setting(10_000, "most images that the drop and distance use", low=2)
    trade_off: float = setting(
        3e-4, "lambda, the weight of multiply-adds in the reward", low=0, high=1e6
    )
    entropy: float = setting(2e-4, "weight of the entropy bonus", low=0, high=1e6)
    controller_batch: int = setting(
        4, "architectures for each update of the controller", low=1, high=4096
    )
    controller_lr: float = setting(0.005, "the controller's learning rate", low=0, high=1)
    controller_weight_decay: float = setting(0.0, "the controller's weight decay", low=0, high=1)


def adapt_preset(space: Space, task: Task, images: int, chosen: Settings, effort: Effort) -> Values:
    if isinstance(space, PretrainedSpace):
        controller = {"screen_images": effort.adapt_scoring.screen_images, "finalists": 6}
        plain = {"sampler": "random", "method": "none"}
        return fine_tuning(task, images, chosen, effort) | controller | plain
    preset = _PAPER if chosen.run.preset == "paper" else _quick(task, images, effort)
    return {"space": SPACE, "method": "none", "weight_decay": 5e-5} | preset


def _quick(task: Task, images: int, effort: Effort) -> Values:
    batch_size = quick_batch_size(task, images, effort)
    retrain_images = effort.steps(effort.adapt_retraining, images, batch_size) * batch_size
    return quick_training(images, retrain_images, batch_size) | {
        "channels": 4,
        "steps": effort.steps(effort.adapt_supernet, images, batch_size),
        "lr": 0.035,
        **effort.adapt_scoring._asdict(),
        "calibration_batches": 1,
        "finalists": 6,
        "retrain_channels": 4,
    }


# Sections A and B of the paper's supplement.
_PAPER = {
    "channels": 16,
    "batch_size": 256,
    "epochs": 180,
    "lr": 0.045,
    "candidates": 6000,
    "screen_images": 256,
    "finalists": 1,
    "retrain_channels": 16,
    "retrain_batch_size": 256,
    "retrain_epochs": 180,
    "retrain_lr": 0.1,
    "retrain_weight_decay": 5e-5,
    "undo_harm": True,
    "check_images": 2**61,
    "controller_batch": 1,
    "controller_lr": 2e-4,
    "controller_weight_decay": 5e-4,
}
