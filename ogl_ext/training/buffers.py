"""A model's buffers (its batch-norm statistics) in one block, to save and restore at once."""

import torch
from torch import Tensor, nn


class BufferBlocks:
    """Moves every buffer of `model` into one flat tensor per dtype.

    A supernet has thousands of small buffers, and copying them one by one would show in every
    step. The buffers stay the same tensor objects. Make this after the model is on its device;
    making a second one for the same model shares the first one's blocks.
    """

    def __init__(self, model: nn.Module) -> None:
        by_dtype: dict[torch.dtype, list[Tensor]] = {}
        for buffer in model.buffers():
            by_dtype.setdefault(buffer.dtype, []).append(buffer)
        self.blocks = [_as_block(buffers) for buffers in by_dtype.values()]

    def snapshot(self) -> list[Tensor]:
        return [block.clone() for block in self.blocks]

    def restore(self, snapshot: list[Tensor]) -> None:
        for block, saved in zip(self.blocks, snapshot, strict=True):
            block.copy_(saved)

    def restore_if_spoilt(self, snapshot: list[Tensor], spoilt: Tensor) -> None:
        """Go back if the device's flag `spoilt` is true, or if any statistic is not finite."""
        for block in self.blocks:
            spoilt = spoilt | ~block.sum().isfinite()
        for block, saved in zip(self.blocks, snapshot, strict=True):
            torch.where(spoilt, saved, block, out=block)


def _as_block(buffers: list[Tensor]) -> Tensor:
    sizes = [buffer.numel() for buffer in buffers]
    storage = buffers[0].untyped_storage()
    if all(buffer.untyped_storage().data_ptr() == storage.data_ptr() for buffer in buffers):
        return buffers[0].new_empty(0).set_(storage)
    block = torch.cat([buffer.reshape(-1) for buffer in buffers])
    for buffer, part in zip(buffers, block.split(sizes), strict=True):
        # Assigning `data` leaves each buffer its own version counter, which autograd checks.
        buffer.data = part.view(buffer.shape)
    return block
