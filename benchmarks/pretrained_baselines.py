"""What users can do without a search: fine-tune a whole timm model, or one uniform slice of it.

    python benchmarks/pretrained_baselines.py slice --data photos --weights lite0.safetensors \\
        --max-params 200000 --minutes 10 --out runs/slice

Both are timm's own modules, channels-last, with torch's fused AdamW and a tuned allocator. They get
the search's splits, and train until their minutes are over. Tune `--lr`, `--light` and `--stages`
by the validation accuracy.
"""

import argparse
import copy
import math
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

import searches
import timm
import torch
from machine import keep_freed_memory
from searches import TIMING_SECONDS, Figures
from torch import Tensor, nn
from torch.nn import functional

from ogl_ext.data import Data, Split, TrainingBatches, evaluation_batches, load_data
from ogl_ext.deploy.export import onnx_bytes
from ogl_ext.deploy.latency import latency_ms
from ogl_ext.spaces.cost import count_params
from ogl_ext.spaces.pretrained import DEFAULT_MODEL

BATCH, WARMUP = 32, 0.05
RATES = {"slice": 6e-3, "whole": 1e-3}


def whole_network(weights: str | None) -> Any:
    local = {"checkpoint_path": weights} if weights else {"pretrained": True}
    return timm.create_model(DEFAULT_MODEL, **local)


def keep(layer: Any, channels: Tensor) -> None:
    """Cut a convolution's or a batch norm's outputs down to `channels`."""
    for name, weight in list(layer.named_parameters(recurse=False)):
        setattr(layer, name, nn.Parameter(weight[channels]))
    for name in ("running_mean", "running_var"):
        if hasattr(layer, name):
            setattr(layer, name, getattr(layer, name)[channels])
    if getattr(layer, "groups", 1) > 1:
        layer.groups = len(channels)


def narrow(block: Any, x: Tensor, share: float) -> None:
    """Keep the channels with the most spread times outgoing weight, and refit the projection."""
    hidden = block.bn2(block.conv_dw(block.bn1(block.conv_pw(x)))).movedim(1, 3).flatten(0, 2)
    weight, centred = block.conv_pwl.weight.flatten(1), (hidden - hidden.mean(0)).double()
    width = max(8, round(share * weight.shape[1] / 8) * 8)
    kept = (hidden.std(0) * weight.norm(dim=0)).topk(width).indices.sort().values
    products = centred[:, kept].T @ centred
    gram = products[:, kept] + 1e-4 * products[:, kept].diagonal().mean() * torch.eye(width)
    refitted = torch.linalg.solve(gram, products @ weight.double().T).T.float()
    for layer in (block.conv_pw, block.bn1, block.conv_dw, block.bn2):
        keep(layer, kept)
    block.conv_pwl.weight = nn.Parameter(refitted[:, :, None, None].contiguous())


@torch.no_grad()
def uniform_slice(model: Any, images: Tensor, stages: int, share: float, classes: int) -> nn.Module:
    """The first stages of an EfficientNet-Lite, with the same share of every block."""
    front = copy.deepcopy(nn.Sequential(model.conv_stem, model.bn1, model.blocks[0])).train()
    x, blocks = front(images), []
    for wide in (block for stage in model.blocks[1:stages] for block in stage):
        blocks.append(copy.deepcopy(wide).train())
        narrow(blocks[-1], x, share)
        x = copy.deepcopy(wide).train()(x)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.1), nn.Linear(x.shape[1], classes)
    return nn.Sequential(*front, *blocks, *head)


def build(arguments: argparse.Namespace, model: Any, images: Tensor, classes: int) -> nn.Module:
    if arguments.baseline == "whole":
        model.reset_classifier(classes)
        return model
    sliced = partial(uniform_slice, model, stages=arguments.stages, classes=classes)
    shares = (percent / 100 for percent in range(100, 0, -1))
    share = next(
        each
        for each in shares
        if count_params(sliced(images[:2, :, :64, :64], share=each)) <= arguments.max_params
    )
    return sliced(images, share=share)


def train(
    network: nn.Module, batches: Iterator[tuple[Tensor, Tensor]], lr: float, end: float
) -> int:
    """The cosine schedule follows the clock. Returns the number of steps."""
    optimizer = torch.optim.AdamW(network.train().parameters(), weight_decay=0.05, fused=True)
    start, steps = time.monotonic(), 0
    if start >= end:
        raise SystemExit("Loading and building used up --minutes, so give more.")
    while (done := (time.monotonic() - start) / (end - start)) < 1:
        optimizer.param_groups[0]["lr"] = (
            lr * min(done / WARMUP, 1) * (1 + math.cos(math.pi * done)) / 2
        )
        images, labels = next(batches)
        optimizer.zero_grad()
        functional.cross_entropy(network(images), labels, label_smoothing=0.1).backward()
        optimizer.step()
        steps += 1
    return steps


def measure(arguments: argparse.Namespace, seed: int) -> Figures:
    end, side = time.monotonic() + 60 * arguments.minutes, arguments.image_size
    keep_freed_memory()
    torch.manual_seed(seed)
    data: Data = load_data(arguments.data, image_size=side, flip=True)
    model = whole_network(arguments.weights)
    # Repeated along a row, as in the search, which makes normalising faster.
    mean, std = (torch.tensor([model.pretrained_cfg[n]] * side).T[:, None] for n in ("mean", "std"))

    def plain(split: Split, size: int = 64) -> Iterator[tuple[Tensor, Tensor]]:
        return (((x - mean) / std, y) for x, y in evaluation_batches(split, size))

    network = build(arguments, model, next(plain(data.train, 256))[0], len(data.classes))
    network.to(memory_format=torch.channels_last)
    augmentation, balance = replace(data.augmentation(), reflect=True), 0.0
    if not arguments.light:
        augmentation, balance = replace(augmentation, zoom=0.3, turn=15.0, cutout=0.25), 0.5
    source = TrainingBatches(
        data.train, BATCH, seed=seed, augmentation=augmentation, balance=balance
    )
    batches = (((x - mean) / std, y) for x, y in map(source.batch, count()))
    steps = train(network, batches, arguments.lr or RATES[arguments.baseline], end)
    torch.optim.swa_utils.update_bn(plain(data.train.subset(slice(512))), network)

    @torch.no_grad()
    def accuracy(split: Split) -> float:
        network.eval()
        return sum(int((network(x).argmax(1) == y).sum()) for x, y in plain(split)) / len(split)

    return {
        "Parameters": count_params(network),
        "Steps": steps,
        "Latency, ms": latency_ms(onnx_bytes(network, (3, side, side)), TIMING_SECONDS),
        "Validation accuracy": accuracy(data.valid),
    } | ({} if arguments.tuning else {"Test accuracy": accuracy(data.test)})


def main() -> None:
    parser = searches.common_parser(__doc__, seeds=[31, 32, 33])
    parser.add_argument("baseline", choices=RATES)
    parser.add_argument("--data", required=True)
    parser.add_argument("--weights", help="default: from the model hub")
    parser.add_argument("--max-params", type=int, default=200_000, help="of the slice")
    parser.add_argument("--stages", type=int, default=5, help="of the slice")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--image-size", type=int, default=128)
    parser.add_argument("--lr", type=float)
    parser.add_argument(
        "--light", action="store_true", help="only shift and flip, and draw all images equally"
    )
    parser.add_argument("--tuning", action="store_true", help="leave the test images alone")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    jobs = [
        partial(
            searches.kept, arguments.out / f"seed{seed}.json", partial(measure, arguments, seed)
        )
        for seed in arguments.seeds
    ]
    searches.print_table({arguments.baseline: searches.run_all(jobs, arguments.workers)})


if __name__ == "__main__":
    main()
