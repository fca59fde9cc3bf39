"""The processes that train together under `torchrun`. One process alone is a group of one."""

import io
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, distributed

from ogl_ext.errors import InputError


@dataclass(frozen=True)
class Group:
    """Collective operations. Every process must call the same ones in the same order."""

    rank: int = 0
    size: int = 1

    @property
    def is_leader(self) -> bool:
        """Whether this is the one process that prints and writes files."""
        return self.rank == 0

    def sum_(self, tensor: Tensor) -> None:
        if self.size > 1:
            distributed.all_reduce(tensor)

    def average_(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor by its mean over the processes, in one message."""
        if self.size == 1 or not tensors:
            return
        flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
        self.sum_(flat)
        parts = flat.div_(self.size).split([tensor.numel() for tensor in tensors])
        for tensor, part in zip(tensors, parts, strict=True):
            tensor.copy_(part.view(tensor.shape))

    def broadcast_(self, tensor: Tensor) -> None:
        """Overwrite `tensor` with the leader's."""
        if self.size > 1:
            distributed.broadcast(tensor, src=0)

    def largest(self, value: int) -> int:
        """The maximum over the processes. It travels by CPU, so no GPU is waited for."""
        if self.size == 1:
            return value
        tensor = torch.tensor(value)
        distributed.all_reduce(tensor, distributed.ReduceOp.MAX)
        return int(tensor)

    def from_leader[T](self, compute: Callable[[], T]) -> T:
        """Call `compute` in the leader alone; every process gets its result or its InputError.

        The result may hold tensors and plain Python values.
        """
        if self.size == 1:
            return compute()
        buffer = io.BytesIO()
        if self.is_leader:
            try:
                torch.save({"result": compute()}, buffer)
            except InputError as error:
                torch.save({"error": str(error)}, buffer)
        message = bytearray(buffer.getvalue()).ljust(self.largest(buffer.tell()))
        self.broadcast_(torch.frombuffer(message, dtype=torch.uint8))
        received = torch.load(io.BytesIO(message), map_location="cpu", weights_only=True)
        if "error" in received:
            raise InputError(received["error"])
        return received["result"]


@contextmanager
def join_group(device: torch.device) -> Iterator[Group]:
    """Join the processes that `torchrun` started, or the caller's own process group."""
    joins = int(os.environ.get("WORLD_SIZE", "1")) > 1 and not distributed.is_initialized()
    if joins:
        distributed.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    try:
        if distributed.is_available() and distributed.is_initialized():
            yield Group(distributed.get_rank(), distributed.get_world_size())
        else:
            yield Group()
    finally:
        if joins:
            distributed.destroy_process_group()


def resolve_device(name: str) -> torch.device:
    """The device that `--device` names. Under `torchrun`, `cuda` is this process's own GPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, colon, number = name.partition(":")
    if kind == "cpu" and not colon:
        return torch.device("cpu")
    if kind != "cuda" or (colon and not number.isdecimal()):
        raise InputError(f"--device {name!r} is not known. Use auto, cpu, cuda or cuda:N.")
    index = int(number or os.environ.get("LOCAL_RANK", "0"))
    count = torch.cuda.device_count()
    if index >= count:
        raise InputError(
            f"--device {name} needs GPU {index}, but torch sees {count} GPUs. "
            "Use --device cpu, or see `ogl info`."
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)
