"""The policy: an LSTM that writes an architecture, given the previous one and the distance."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ogl_ext.spaces.mobilenet import LAYERS
from ogl_ext.spaces.mobilenet_network import DEPTHS, EXPANSIONS, KERNELS, STAGES, Block, Stages

_WIDTH = 64
_OPTIONS = 3
_DEPTH, _EXPANSION, _KERNEL = range(3)
# A stage's tokens: its depth, and then each layer's expansion and kernel.
_STAGE_TOKENS = (_DEPTH, *(_EXPANSION, _KERNEL) * LAYERS)
# Distances have embeddings at 1e-4, 10^-3.5, ... 1, and are interpolated in between.
_DECADES, _PER_DECADE = 4, 2


class Proposals(NamedTuple):
    """Architectures, each with its log-probability and the summed entropy of its choices."""

    architectures: list[Any]
    log_probability: Tensor
    entropy: Tensor


class Controller(nn.Module):
    """It is small and sequential, so it always runs on the CPU."""

    def __init__(self) -> None:
        super().__init__()
        bits = 2 * STAGES * LAYERS * _OPTIONS
        hidden, encoded = nn.Linear(bits, _WIDTH), nn.Linear(_WIDTH, _WIDTH)
        self.encoder = nn.Sequential(hidden, nn.ReLU(), encoded)
        self.distances = nn.Embedding(_DECADES * _PER_DECADE + 1, _WIDTH)
        self.start = nn.Linear(2 * _WIDTH, _WIDTH)
        self.cell = nn.LSTMCell(_WIDTH, _WIDTH)
        self.tokens = nn.ModuleList(nn.Embedding(_OPTIONS, _WIDTH) for _ in range(3))
        self.heads = nn.ModuleList(nn.Linear(_WIDTH, _OPTIONS) for _ in range(3))
        # Told where it is, the LSTM need not learn to count to 45 first.
        self.positions = nn.Embedding(STAGES * len(_STAGE_TOKENS), _WIDTH)
        for part in (self.cell, self.tokens, self.heads):
            for weight in part.parameters():
                nn.init.uniform_(weight, -0.1, 0.1)
        # The conditions start as loud as the positions, or a short training would ignore them.
        for layer in (hidden, encoded, self.start):
            nn.init.kaiming_normal_(layer.weight)

    def forward(
        self,
        previous: Stages,
        distance: float,
        count: int = 1,
        generator: torch.Generator | None = None,
    ) -> Proposals:
        """Draw `count` architectures. Without `generator`, take the likeliest token each time."""
        context = torch.cat([self.encoder(_one_hot(previous)), self.embed_distance(distance)])
        positions = (self.positions.weight + self.start(context)).unbind()
        noise = torch.zeros(len(positions), count, _OPTIONS)
        if generator is not None:
            noise = -noise.exponential_(generator=generator).log()  # Gumbel
        last, state = torch.zeros(count, _WIDTH), None
        rows, choices, used = [], [], []
        for index, position in enumerate(positions):
            place = index % len(_STAGE_TOKENS)
            kind = _STAGE_TOKENS[place]
            state = self.cell(last + position, state)
            logits = self.heads[kind](state[0])
            choice = (logits.detach() + noise[index]).argmax(1)
            if kind == _DEPTH:
                depth = choice + DEPTHS[0]
            # Tokens beyond the depth change nothing, so they are blank and earn no credit.
            active = place <= 2 * depth
            last = self.tokens[kind](choice) * active[:, None]
            rows.append(logits)
            choices.append(choice)
            used.append(active)
        log_p, chosen, mask = (
            torch.stack(rows).log_softmax(2),
            torch.stack(choices),
            torch.stack(used),
        )
        return Proposals(
            [_decode(tokens) for tokens in chosen.T],
            (log_p.gather(2, chosen[..., None])[..., 0] * mask).sum(0),
            -((log_p.exp() * log_p).sum(2) * mask).sum(0),
        )

    def embed_distance(self, distance: float) -> Tensor:
        """Every distance from 1e-4 to 1, its greatest value, has an embedding of its own."""
        decades = math.log10(min(max(distance, 10.0**-_DECADES), 1.0)) + _DECADES
        nearness = 1 - (torch.arange(self.distances.num_embeddings) - decades * _PER_DECADE).abs()
        return nearness.clamp(min=0) @ self.distances.weight


def _one_hot(architecture: Stages) -> Tensor:
    """Every layer's kernel, then every layer's expansion; zeros for layers that are absent."""
    bits = torch.zeros(2, STAGES, LAYERS, _OPTIONS)
    for stage, blocks in enumerate(architecture):
        for layer, block in enumerate(blocks):
            bits[0, stage, layer, KERNELS.index(block.kernel)] = 1
            bits[1, stage, layer, EXPANSIONS.index(block.expansion)] = 1
    return bits.flatten()


def _decode(tokens: Tensor) -> Stages:
    stages = []
    for depth, *layers in tokens.reshape(STAGES, -1).tolist():
        pairs = zip(layers[::2], layers[1::2], strict=True)
        blocks = [Block(KERNELS[kernel], EXPANSIONS[expansion]) for expansion, kernel in pairs]
        stages.append(tuple(blocks[: DEPTHS[depth]]))
    return tuple(stages)
