"""Every setting of a search. Flags, help, settings files and `config.json` follow from it.

A preset replaces most of these defaults. A new setting's default must do what runs did before it
existed, since stored runs are given it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from math import inf, sqrt
from typing import Any, Self, get_type_hints

from ogl_ext.config.flags import Section, Values, checked, setting
from ogl_ext.data.versions import FIRST, NEWEST
from ogl_ext.kernels import BACKENDS, MAX_RANK
from ogl_ext.methods import OPTIMIZERS
from ogl_ext.spaces import SPACES, Size
from ogl_ext.spaces.pretrained import DEFAULT_MODEL
from ogl_ext.training import Recipe

SOURCES = ("data", "test_data")
# These describe one call and its machine, and not what is computed.
LOCAL = ("device", "backend", "bf16", "channels_last", "cuda_graphs", "quiet", "checkpoint_seconds")


@dataclass(frozen=True)
class RunSettings(Section):
    title = "run"
    preset: str = setting("quick", "sizes and schedules", choices=("quick", "paper"))
    seed: int = setting(0, "seed of every random choice", low=0, high=2**32 - 1)
    device: str = setting("auto", "auto, cpu, cuda or cuda:N")
    backend: str = setting("auto", "kernels", choices=BACKENDS)
    bf16: bool = setting(False, "bfloat16 autocast (CUDA only)")
    channels_last: bool = setting(False, "channels-last memory format (CUDA only)")
    cuda_graphs: bool = setting(True, "on a GPU, replay steps as CUDA graphs (default: on)")
    checkpoint_seconds: float = setting(45.0, "longest time between checkpoints", low=0)
    quiet: bool = setting(False, "print nothing but errors")
    space: str = setting("darts", f"{', '.join(SPACES)} or module:factory")
    pretrained: str | None = setting(
        None,
        f"search among parts of this timm model (default: {DEFAULT_MODEL})",
        bare=DEFAULT_MODEL,
        metavar="NAME",
    )
    weights: str | None = setting(
        None, "that model's weights (default: from the model hub)", metavar="FILE"
    )


@dataclass(frozen=True)
class DataSettings(Section):
    title = "data"
    source: str = setting(
        "digits", "a data set's name, or a folder, table or .npz file", name="data", metavar="PATH"
    )
    test_data: str | None = setting(None, "test images (default: the data's own)", metavar="PATH")
    class_level: int | None = setting(
        None, "level of folders that names the classes; 1 is the first", low=1, high=100
    )
    reader_version: int = setting(
        FIRST, "way of reading files (default: the newest)", low=FIRST, high=NEWEST
    )
    image_size: int | None = setting(None, "resize images to this side", low=1)
    flip: bool | None = setting(None, "mirror training images (default: if known safe)")
    resized_crops: bool = setting(False, "ImageNet's resized crops and colour jitter")


@dataclass(frozen=True)
class AugmentationSettings(Section):
    title = "augmentation"
    shift: float = setting(0.125, "largest random move, as a share of the side", low=0, high=0.5)
    padding: str = setting("black", "what a move brings into view", choices=("reflect", "black"))


@dataclass(frozen=True)
class TrainingSettings(Section):
    """A network's size and how it trains. The supernet and the retrained network have one each."""

    cells: int | None = setting(None, "depth, in cells", low=1, high=1000)
    channels: int | None = setting(None, "channels of the first cell", low=1, high=1e6)
    epochs: int = setting(1, "passes over the training images", low=1)
    steps: int | None = setting(None, "exactly this many steps, not epochs", low=1)
    batch_size: int = setting(64, "images a step, over all processes", low=2)
    optimizer: str = setting("sgd", "the rule for a step", choices=OPTIMIZERS)
    lr: float = setting(0.025, "peak learning rate", low=0)
    lr_falls_above: int | None = setting(
        None, "lower that rate for a network with more parameters", low=1, metavar="N"
    )
    warmup: float = setting(0.0, "share of steps with a rising rate", low=0, high=1)
    nesterov: bool = setting(False, "Nesterov momentum")
    weight_decay: float = setting(3e-4, "weight decay", low=0)
    grad_clip: float = setting(5.0, "largest gradient norm; 0 for no limit", low=0)

    def size(self, published: Size) -> Size:
        return Size(self.cells or published.cells, self.channels or published.channels)

    def lr_for(self, params: float) -> float:
        """Adam moves every weight by about the rate, so a step's length grows with their root."""
        return self.lr * min(1, sqrt((self.lr_falls_above or inf) / max(params, 1)))

    def recipe(self, steps_per_epoch: int, bf16: bool = False) -> Recipe:
        """Each setting that has the name of a field of `Recipe` goes into that field."""
        values = {f.name: getattr(self, f.name) for f in fields(Recipe) if f.name in vars(self)}
        values["steps"] = self.steps or self.epochs * steps_per_epoch
        return Recipe(**values, steps_per_epoch=steps_per_epoch, bf16=bf16)


@dataclass(frozen=True)
class SupernetSettings(TrainingSettings):
    title = "supernet"
    min_lr: float = setting(0.0, "final learning rate", low=0)
    sampler: str = setting("random", "how each step's architecture is drawn")
    sampler_options: str = setting("", "the sampler's own, as 'name=value ...'")
    method: str = setting(
        "ogl", "the method against forgetting (default: ogl, or none with --pretrained)"
    )
    method_options: str = setting("", "the method's own, as 'name=value ...'")
    rank: int = setting(4, "gradient directions kept per operation", low=0, high=MAX_RANK)
    spare: int | None = setting(
        None, "further directions that are tracked but not protected", low=0, high=MAX_RANK
    )
    align: bool = setting(False, "start every option close to the identity")
    plain_pools: bool = setting(False, "in darts, no batch norm after a pool")
    half_resolution: bool | None = setting(None, "train and score on half-size images")
    shift: float | None = setting(
        None, "--shift, for the supernet alone", low=0, high=0.5, name="supernet_shift"
    )
    half_split: bool = setting(False, "validate on half of all non-test images")


@dataclass(frozen=True)
class SelectionSettings(Section):
    title = "selection"
    selector: str = setting("combined", "what the candidates are judged by", name="selection")
    candidates: int = setting(100, "architectures scored", low=1, high=1e6)
    generations: int = setting(
        0, "rounds that breed candidates from the best; 0 only draws", low=0, high=1e6
    )
    oversample: int = setting(
        1, "draw this many times as many, and keep the largest", low=1, high=100
    )
    finalists: int = setting(5, "best candidates, which get a second round", low=1)
    trial_steps: int = setting(100, "steps of a finalist's trial; 0 for none", low=0)
    playoff: int = setting(0, "finalists that get a second trial, five times as long", low=0)
    trial_batch_size: int = setting(32, "images a step in a trial", low=2)
    screen_images: int = setting(640, "validation images for all candidates", low=1)
    final_images: int | None = setting(
        None, "validation images for the finalists (default: all)", low=1
    )
    calibration_batches: int = setting(
        2, "training batches that batch-norm statistics come from", low=1
    )
    allow_degenerate: bool = setting(False, "let cells with dead nodes or few convolutions compete")
    valid_genotypes: bool = setting(
        False, "in darts, no 'none' edges, and no node that takes an input twice"
    )
    max_params: int | None = setting(None, "limit on the model's parameters", low=0)
    max_madds: int | None = setting(None, "limit on its multiply-adds for one image", low=0)
    max_latency: float | None = setting(
        None, "limit on its time for one image, in ONNX Runtime on one thread", low=0, metavar="MS"
    )
    max_skips: int | None = setting(None, "limit on a cell's skips", low=0)
    cost: str | None = setting(None, "file.py:function giving a network's cost")
    max_cost: float | None = setting(None, "limit on that cost")
    retrain: bool = setting(True, "retrain and test the selected architecture")
    frontier: int = setting(1, "models to train, from small up to the limits", low=1, high=20)
    minutes: float | None = setting(
        None, "plan the whole command to take this long", low=0, high=1e6
    )


@dataclass(frozen=True)
class RetrainingSettings(TrainingSettings):
    title, prefix = "retraining", "retrain_"
    batch_size: int = setting(96, "images a step, over all processes", low=2)
    on_valid: bool = setting(False, "train on the validation images too", name="retrain_on_valid")
    epoch_decay: float | None = setting(
        None, "factor on the rate after each epoch (default: cosine)", low=0, high=1
    )
    muon: float = setting(
        0.0, "train convolutions with Muon, at this factor on the rate; 0 for SGD", low=0, high=100
    )
    zoom: float = setting(0.0, "grow or shrink images by a factor of up to 1 + this", low=0, high=3)
    turn: float = setting(0.0, "largest rotation, in degrees", low=0, high=180)
    balance: float = setting(
        0.0, "from 0, classes as they come, to 1, all equally often", low=0, high=1
    )
    cutout: float = setting(
        0.0, "side of the blanked square, as a share of the image's", low=0, high=1
    )
    drop_path: float = setting(0.0, "final drop-path probability", low=0, high=0.9)
    auxiliary: float = setting(0.0, "weight of the auxiliary head's loss", low=0)
    recalibrate: bool = setting(False, "recompute batch-norm statistics on plain images at the end")
    undo_harm: bool = setting(False, "undo --recalibrate if it lowers validation accuracy")
    label_smoothing: float = setting(0.0, "label smoothing", low=0, high=1)


@dataclass(frozen=True)
class Settings:
    run: RunSettings
    data: DataSettings
    augmentation: AugmentationSettings
    supernet: SupernetSettings
    selection: SelectionSettings
    retraining: RetrainingSettings

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        """From values by the flags' names. What they leave out has its default."""
        return cls(*(section.of(values) for section in _SECTIONS))

    def values(self) -> Values:
        return {name: v for part in vars(self).values() for name, v in part.values().items()}

    def but(self, **changes: Any) -> Self:
        """A copy with other values for these flags."""
        return self.of(self.values() | checked(changes, FLAGS))


_SECTIONS = list(get_type_hints(Settings).values())
FLAGS = {name: flag for section in _SECTIONS for name, flag in section.flags().items()}
# All that the training of one given architecture reads.
RETRAIN_FLAGS = {
    n: flag for n, flag in FLAGS.items() if flag.group not in ("supernet", "selection")
}


def with_defaults(stored: Mapping[str, Any]) -> Values:
    """A run's stored settings, checked, and the defaults of those that are newer than the run."""
    return Settings.of(checked(stored, FLAGS)).values()
