"""A model's buffers (its batch-norm statistics) in one block, to save and restore at once."""

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm


class BufferBlocks:
    """Moves every buffer of `model` into one flat tensor per dtype.

    A supernet has thousands of small buffers, and copying them one by one would show in every
    step. The buffers stay the same tensor objects. Make this after the model is on its device;
    making a second one for the same model shares the first one's blocks.
    """

    def __init__(self, model: nn.Module) -> None:
        by_dtype: dict[torch.dtype, list[Tensor]] = {}
        for buffer in model.buffers():
            if buffer.layout == torch.strided:
                by_dtype.setdefault(buffer.dtype, []).append(buffer)
        self.blocks = [_as_block(buffers) for buffers in by_dtype.values()]
        self._assignable = [
            (module, name, buffer)
            for module in model.modules()
            if module._buffers and not isinstance(module, _BatchNorm)
            for name, buffer in module.named_buffers(recurse=False)
            if buffer.layout == torch.strided
        ]

    def snapshot(self) -> list[Tensor]:
        self.reclaim()
        return [block.clone() for block in self.blocks]

    def restore(self, snapshot: list[Tensor]) -> None:
        self.reclaim()
        for block, saved in zip(self.blocks, snapshot, strict=True):
            block.copy_(saved)

    def restore_if_spoilt(self, snapshot: list[Tensor], spoilt: Tensor) -> None:
        """Go back if the device's flag `spoilt` is true, or if any statistic overflowed.

        Only what changed is judged: a constant, such as an attention mask, may be infinite.
        """
        self.reclaim()
        for block, saved in zip(self.blocks, snapshot, strict=True):
            if block.is_floating_point():
                spoilt = spoilt | (~block.isfinite() & (block != saved) & ~saved.isnan()).any()
        for block, saved in zip(self.blocks, snapshot, strict=True):
            torch.where(spoilt, saved, block, out=block)

    def reclaim(self) -> None:
        """`self.mean = 0.9 * self.mean + ...` replaces a buffer by a tensor outside the block."""
        for module, name, buffer in self._assignable:
            new = module._buffers.get(name)
            if new is None or new is buffer:
                continue
            if (new.shape, new.dtype) == (buffer.shape, buffer.dtype):
                module._buffers[name] = buffer.copy_(new.detach())


def learning_norms(model: nn.Module) -> list[_BatchNorm]:
    """The batch norms whose statistics training moves. A module's own `train` may freeze some."""
    modes = {module: module.training for module in model.modules()}
    norms = [module for module in modes if isinstance(module, _BatchNorm)]
    if all(type(module).train is nn.Module.train for module in modes):
        return norms
    model.train()
    norms = [norm for norm in norms if norm.training]
    model.train(modes[model])
    for module, mode in modes.items():
        module.training = mode
    return norms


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
