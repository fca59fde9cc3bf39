"""The one training loop. Retraining is this loop with a fixed sampler."""

import weakref
from collections.abc import Iterator, Mapping
from functools import cache, partial
from itertools import compress
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from ogl_ext.errors import InputError
from ogl_ext.layers.modules import running_cells_with
from ogl_ext.methods import Method
from ogl_ext.replay import capture
from ogl_ext.replay.cells import OperationGraphs
from ogl_ext.replay.whole_step import State, WholeStep
from ogl_ext.samplers import Batch, FixedSampler, Path, Sampler, Step
from ogl_ext.spaces import Architecture, DropPath
from ogl_ext.training.buffers import BufferBlocks
from ogl_ext.training.distributed import Group
from ogl_ext.training.graphs import allows_operation_graphs, allows_step_graph
from ogl_ext.training.inputs import Feed
from ogl_ext.training.recipe import Recipe
from ogl_ext.training.seeds import derive_seed, seed_device, seeded_generator

MAX_SKIPS_IN_A_ROW = 10
_LOG_LINES = 100
_MAX_STEPS_BETWEEN_LOGS = 50
_MIN_STEPS_BETWEEN_LOGS_ON_A_GPU = 10  # each line waits for the device
_LAST_SKIPPED = "last_skipped_step", "last_skipped_architecture"


class DivergedError(InputError):
    """The loss keeps being non-finite, so training on would give a useless network."""


def name_last_skipped(record: Mapping[str, Any]) -> str:
    """A sentence, after a space, on the latest skipped step of a log line."""
    number, architecture = map(record.get, _LAST_SKIPPED)
    return f" The last was step {number}, which trained {architecture}." if number else ""


class Trainer:
    """Trains `method.model`. A step depends only on the seed, its index and `state_dict`.

    To train in stages, give one staged method to a new trainer for each stage, and call
    `method.end_stage()` in between.
    """

    def __init__(
        self,
        sampler: Sampler,
        method: Method,
        recipe: Recipe,
        feed: Feed,
        seed: int,
        group: Group = Group(),  # noqa: B008 (immutable)
        cuda_graphs: bool = True,
    ) -> None:
        self.model = method.model
        self.sampler = sampler
        self.method = method
        self.recipe = recipe
        self.group = group
        self.index = 0
        self.feed = feed
        self._seed = seed
        self._weights = list(self.model.parameters())
        self._device = self._weights[0].device
        self._buffers = BufferBlocks(self.model)
        least = 1 if self._device.type == "cpu" else _MIN_STEPS_BETWEEN_LOGS_ON_A_GPU
        self._log_every = min(max(recipe.steps // _LOG_LINES, least), _MAX_STEPS_BETWEEN_LOGS)
        # Since the last log line: summed loss, accuracy and gradient norm, and steps taken.
        self._window = torch.zeros(4, device=self._device)
        # Of each forward pass in this step. The first is taken to be the sampled path's.
        self._accuracies: list[Tensor] = []
        # Skipped steps: in all, in the current row, and in the longest row.
        self._skips = torch.zeros(3, dtype=torch.int64, device=self._device)
        # Steps whose flag, on the device, has not been read: number, architecture and flag.
        self._unread: list[tuple[int, Architecture, Tensor]] = []
        self._last_skipped: dict[str, Any] = {}
        graphs = cuda_graphs and capture.is_available(self._device)
        self._replays_steps = graphs and allows_step_graph(sampler, method, group)
        by_operation = (
            graphs and not self._replays_steps and allows_operation_graphs(sampler, method)
        )
        self._operation_graphs = OperationGraphs() if by_operation else None
        self._whole_step: tuple[Architecture, WholeStep] | None = None

    def run(self) -> Iterator[dict[str, Any] | None]:
        """Take the remaining steps. After each, yield its log line if it has one."""
        self.model.train()
        while self.index < self.recipe.steps:
            self._step()
            self.index += 1
            logged = self.index % self._log_every == 0 or self.index == self.recipe.steps
            yield self._read_metrics() if logged else None

    def synchronise_buffers(self) -> None:
        """Give every process the leader's batch-norm statistics, which are the ones saved."""
        for block in self._buffers.blocks:
            self.group.broadcast_(block)

    def state_dict(self) -> dict[str, Any]:
        return {
            "index": self.index,
            # A few large tensors are saved far faster than a supernet's thousands of small ones.
            "weights": torch.cat([weight.detach().reshape(-1) for weight in self._weights]),
            "buffers": self._buffers.blocks,
            "sampler": self.sampler.state_dict(),
            "method": self.method.state_dict(),
            "window": self._window,
            "skips": self._skips,
        } | self._read_last_skipped()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.index = state["index"]
        parts = state["weights"].split([weight.numel() for weight in self._weights])
        with torch.no_grad():
            for weight, part in zip(self._weights, parts, strict=True):
                weight.copy_(part.view(weight.shape))
        self._buffers.restore(state["buffers"])
        self.sampler.load_state_dict(state["sampler"])
        self.method.load_state_dict(state["method"])
        self._window.copy_(state["window"])
        self._skips.copy_(state["skips"])
        self._unread.clear()
        self._whole_step = None  # the optimizer's state is in new tensors
        self._last_skipped = {name: state[name] for name in _LAST_SKIPPED if name in state}

    def _step(self) -> None:
        """Nothing in here reads a value from the device, except the check of a new CUDA graph."""
        index, recipe = self.index, self.recipe
        # Dropout and drop-path draw from the device's own generator.
        masks = derive_seed(self._seed, "masks", index, self.group.rank)
        seed = partial(seed_device, self._device, masks)
        seed()
        inputs = (
            *self.feed.train(index),
            recipe.rate(index),
            recipe.drop_path * index / recipe.steps,
        )
        # Autograd's own thread for a GPU would add a hand-over to each backward pass.
        with torch.autograd.set_multithreading_enabled(False):
            # The first step drops no path, and makes whatever a network or torch makes lazily.
            if self._replays_steps and index and (whole := self._whole()).fits(inputs):
                architecture, skipped = self._fixed_architecture, whole(inputs, seed)
                self._set_rate(inputs[2])  # what is saved holds a number
            else:
                architecture, skipped = self._train(*inputs)
        self._unread.append((index + 1, architecture, skipped))

    @property
    def _fixed_architecture(self) -> Architecture:
        return cast(FixedSampler, self.sampler).architecture

    def _whole(self) -> WholeStep:
        if self._whole_step is None or self._whole_step[0] != self._fixed_architecture:
            # A cycle would keep the graph's memory until a collection.
            trainer = weakref.proxy(self)
            whole = WholeStep(
                lambda *inputs: trainer._train(*inputs)[1], lambda: trainer._state(), self._device
            )
            self._whole_step = self._fixed_architecture, whole
        return self._whole_step[1]

    def _state(self) -> State:
        self._buffers.reclaim()
        saved = [x for x in tree_leaves(self.method.state_dict()) if isinstance(x, Tensor)]
        weights: list[Tensor] = list(self._weights)
        return State([weights, self._buffers.blocks, [self._window]], [self._skips, *saved])

    def _train(
        self, images: Tensor, labels: Tensor, rate: float | Tensor, dropping: float | Tensor
    ) -> tuple[Architecture, Tensor]:
        """Gives the path that it trained, and a flag on the device for a skipped step."""
        step = self._new_step((images, labels), DropPath(dropping if self.recipe.drop_path else 0))
        statistics = self._buffers.snapshot()
        path = self.sampler.sample(step)
        with running_cells_with(self._operation_graphs):
            values = self._learn(path, step, rate)
        self._buffers.restore_if_spoilt(statistics, step.skipped)
        self._record(values, step.skipped)
        return path.architecture, step.skipped

    def _learn(self, path: Path, step: Step, rate: float | Tensor) -> list[Tensor]:
        """Gives the loss, the accuracy and the gradient's norm."""
        for weight in self._weights:
            if weight.grad is not None:
                weight.grad = None
        self._accuracies.clear()
        loss = self.method.backward(path, step).detach().clone()
        accuracy = self._accuracies[0]
        gradients = [weight.grad for weight in self._weights if weight.grad is not None]
        # Every process runs the same path, so their lists line up.
        self.group.average_([loss, accuracy, *gradients])
        norm = torch.nn.utils.get_total_norm(gradients, foreach=True)
        step.skipped = ~torch.isfinite(loss + norm)
        self.method.before_update(path, step)
        self._set_rate(rate)
        self._update(norm, step.skipped)
        self.method.after_update(path, step)
        self.sampler.after_update(step)
        return [loss, accuracy, norm]

    def _new_step(self, batch: Batch, drop_path: DropPath) -> Step:
        index, recipe = self.index, self.recipe
        return Step(
            index=index,
            total=recipe.steps,
            epoch=index // recipe.steps_per_epoch,
            epochs=recipe.epochs,
            generator=seeded_generator(self._seed, "path", index),
            batch=batch,
            valid_batch=cache(partial(self.feed.valid, index)),
            loss=partial(self._loss, drop_path=drop_path),
            average_=self.group.average_,
            skipped=torch.zeros((), dtype=torch.bool, device=self._device),
        )

    def _loss(self, path: Path, batch: Batch, drop_path: DropPath) -> Tensor:
        (images, labels), recipe = batch, self.recipe
        with torch.autocast(self._device.type, torch.bfloat16, enabled=recipe.bf16):
            logits, auxiliary = self.model.outputs(images, path.architecture, path.gates, drop_path)
        self._accuracies.append((logits.argmax(1) == labels).float().mean())
        entropy = partial(functional.cross_entropy, label_smoothing=recipe.label_smoothing)
        loss = entropy(logits.float(), labels)
        if auxiliary is not None:
            loss = loss + recipe.auxiliary * entropy(auxiliary.float(), labels)
        return loss

    def _set_rate(self, rate: float | Tensor) -> None:
        for group in self.method.optimizer.param_groups:
            group["lr"] = rate

    def _update(self, norm: Tensor, skipped: Tensor) -> None:
        optimizer: Any = self.method.optimizer
        # GradScaler's protocol: the optimizer divides by the scale, which clips in the same pass.
        optimizer.found_inf = skipped
        if self.recipe.grad_clip:
            optimizer.grad_scale = (norm / self.recipe.grad_clip).clamp_(min=1)
        optimizer.step()

    def _record(self, values: list[Tensor], skipped: Tensor) -> None:
        self._window += torch.stack([*values, torch.ones_like(values[0])]).masked_fill_(skipped, 0)
        total, row, longest = self._skips
        row = (row + 1) * skipped
        self._skips.copy_(torch.stack([total + skipped, row, torch.maximum(longest, row)]))

    def _read_last_skipped(self) -> dict[str, Any]:
        """The number and the architecture of the latest skipped step; empty if there was none."""
        flags = torch.stack([flag for *_, flag in self._unread]).tolist() if self._unread else []
        for number, architecture, _ in compress(self._unread, flags):
            found = number, self.sampler.space.to_text(architecture)
            self._last_skipped = dict(zip(_LAST_SKIPPED, found, strict=True))
        self._unread.clear()
        return self._last_skipped

    def _read_metrics(self) -> dict[str, Any]:
        loss, accuracy, norm, taken = self._window.tolist()
        skipped, _, longest = self._skips.tolist()
        self._window.zero_()
        last = self._read_last_skipped()
        if longest >= MAX_SKIPS_IN_A_ROW or 2 * skipped > self.recipe.steps:
            raise DivergedError(
                f"The loss was not finite in {skipped} of {self.index} steps, so training stopped."
                + name_last_skipped(last)
            )
        extra = self.sampler.metrics() | self.method.metrics()
        return {
            "step": self.index,
            "epoch": self.index / self.recipe.steps_per_epoch,
            "lr": self.recipe.rate(self.index - 1),
            "loss": loss / taken if taken else None,
            "accuracy": accuracy / taken if taken else None,
            "grad_norm": norm / taken if taken else None,
            "skipped_steps": skipped,
            **last,
        } | {name: float(value) for name, value in extra.items()}
