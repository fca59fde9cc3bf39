"""The policy in a pretrained space, whose decisions depend on the model."""

import torch
from torch import nn
from torch.nn import functional

from ogl_ext.adaxpert.controller import Proposals
from ogl_ext.spaces.pretrained import PretrainedSpace
from ogl_ext.spaces.pretrained.network import Slice

_MOST_STEPS = 2  # along a decision's options, in either direction
_RELUCTANCE = 1.5  # how far the logit of a move starts below that of one step less
# Logits need steps of about 0.1, and the controller's rate is made for an LSTM's weights.
_GAIN = 20.0


class SliceController(nn.Module):
    """Learns how far to move each of the previous slice's widths, and its end.

    The distance between old and new data acts through the reward alone.
    """

    def __init__(self, space: PretrainedSpace) -> None:
        super().__init__()
        self._space = space
        self.moves = nn.Parameter(torch.zeros(len(space.decisions), 2 * _MOST_STEPS + 1))

    def forward(
        self,
        previous: Slice,
        distance: float,
        count: int = 1,
        generator: torch.Generator | None = None,
    ) -> Proposals:
        """Draw `count` architectures. Without `generator`, take the likeliest moves."""
        space, steps = self._space, torch.arange(-_MOST_STEPS, _MOST_STEPS + 1)
        targets = torch.tensor(space.encode(previous))[:, None] + steps
        counts = torch.tensor([len(options) for _, options in space.decisions])[:, None]
        logits = _GAIN * self.moves - _RELUCTANCE * steps.abs()
        log_p = logits.masked_fill((targets < 0) | (targets >= counts), -1e4).log_softmax(1)
        noise = torch.zeros(count, *log_p.shape)
        if generator is not None:
            noise = -noise.exponential_(generator=generator).log()  # Gumbel
        taken = functional.one_hot((log_p.detach() + noise).argmax(2), len(steps))
        return Proposals(
            [space.decode(choices) for choices in (taken * targets).sum(2).tolist()],
            (taken * log_p).sum((1, 2)),
            -(log_p.exp() * log_p).sum().expand(count),
        )
