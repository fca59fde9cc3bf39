"""Weights for narrow blocks that compute nearly what the pretrained wide ones do.

A few images pass through the wide model. A narrow block keeps the hidden channels from which the
wide block's output can best be rebuilt, and its next convolution is refitted by least squares.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from ogl_ext.spaces.pretrained.backbone import Backbone
from ogl_ext.spaces.pretrained.blocks import Excite, Head, Layers, mixing_positions
from ogl_ext.spaces.pretrained.network import SlicedNetwork

_MOST_PIXELS = 2**14
_RIDGE = 1e-4  # as a share of the mean variance
# A first classifier from few images: strongly shrunk, and scaled from class shares to logits.
_CLASSIFIER_RIDGE, _LOGIT_SCALE = 0.5, 8.0
_TINY = 1e-12


class Moments:
    """The mean and covariance of a map's channels."""

    def __init__(self, maps: Tensor) -> None:
        pixels = maps.permute(0, 2, 3, 1).flatten(0, 2)
        if len(pixels) > _MOST_PIXELS:
            generator = torch.Generator().manual_seed(0)
            pixels = pixels[torch.randint(len(pixels), (_MOST_PIXELS,), generator=generator)]
        self.mean = pixels.mean(0).double()
        centred = pixels.double() - self.mean
        self.covariance = centred.T @ centred / len(pixels)
        self.ridge = _RIDGE * float(self.covariance.diagonal().mean()) + _TINY

    def ranking(self, readers: Tensor) -> Tensor:
        """The channels, each being the one that adds most to rebuilding `readers @ channels`."""
        count = len(self.mean)
        variance, reach = self.covariance.diagonal().clone(), self.covariance @ readers.double().T
        factors, order = variance.new_zeros(count, count), torch.zeros(count, dtype=torch.int64)
        for step in range(count):
            gains = torch.linalg.vecdot(reach, reach) / (variance.clamp(min=0) + self.ridge)
            order[step] = best = gains.index_fill_(0, order[:step], -1).argmax()
            # One step of a Cholesky factorisation takes out what this channel explains.
            root = (variance[best].clamp(min=0) + self.ridge).sqrt()
            factors[step] = (self.covariance[best] - factors[:step, best] @ factors[:step]) / root
            reach.addr_(factors[step], reach[best] / root, alpha=-1)
            variance -= factors[step].square()
        return order

    def refitted(self, weight: Tensor, kept: Tensor) -> Tensor:
        """A convolution's weight for the kept inputs, which also stand in for the others."""
        rows = self.covariance[kept]
        rows[torch.arange(len(kept)), kept] += self.ridge  # so a kept channel stands for itself
        stand_ins = torch.linalg.solve(rows[:, kept], rows)
        return torch.einsum("oihw,ki->okhw", weight.double(), stand_ins)

    def spread(self, weight: Tensor, kept: Tensor) -> Tensor:
        """Each output's deviation, as if the kernel's taps were independent."""
        taps = weight.double().flatten(2).mT
        variance = (taps @ self.covariance[kept][:, kept] * taps).sum((1, 2))
        return variance.clamp(min=_TINY).sqrt()


class Observed:
    """Wide layers after one batch has passed through them, ready to be copied."""

    def __init__(self, layers: Layers, x: Tensor) -> None:
        self._layers, self._moments = layers, dict[int, Moments]()
        self._readers = mixing_positions(layers)[1:]
        for position, layer in enumerate(layers):
            if position in self._readers or isinstance(layer, Excite):
                self._moments[position] = Moments(x)
            if isinstance(layer, nn.BatchNorm2d):
                # Training normalises by these images' statistics too.
                layer.train().momentum = 1.0
            x = layer(x)
        self.output = x

    @cached_property
    def _rankings(self) -> dict[int, Tensor]:
        """By the position of each mixing convolution but the last: its outputs, best first."""
        rankings = {}
        for writer, reader in zip(mixing_positions(self._layers), self._readers, strict=False):
            weight = cast(nn.Conv2d, self._layers[reader]).weight
            norm = cast(nn.BatchNorm2d, self._layers[reader + 1])
            gain = norm.weight / (cast(Tensor, norm.running_var) + norm.eps).sqrt()
            taps = (weight * gain[:, None, None, None]).flatten(2).mT.flatten(0, 1)
            # A triangular factor has the same products, with no more rows than columns.
            rankings[writer] = self._moments[reader].ranking(torch.linalg.qr(taps, mode="r").R)
        return rankings

    @cached_property
    def _output_ranking(self) -> Tensor:
        return self.output.mean((2, 3)).std(0).argsort(descending=True, stable=True)

    def copy_to(self, narrow: Layers) -> None:
        """`narrow` has the same layers, or the first of them, with no more channels."""
        kept: Tensor | None = None  # of the wide channels at this point; None for all
        shrinkage: Tensor | float = 1.0
        for position, (wide, layer) in enumerate(zip(self._layers, narrow, strict=False)):
            if isinstance(wide, nn.Conv2d) and wide.groups == 1:
                kept, shrinkage = self._copy_mixing(position, cast(nn.Conv2d, layer), kept)
            elif isinstance(wide, Excite) and kept is not None:
                self._copy_excite(position, cast(Excite, layer), kept)
            else:
                state = wide.state_dict().items()
                layer.load_state_dict({n: _rows(v, kept) if v.dim() else v for n, v in state})
                if isinstance(layer, nn.BatchNorm2d):
                    # Batch norm would blow the part that is explained up to the whole.
                    layer.weight.mul_(shrinkage)
                    shrinkage = 1.0

    def _copy_mixing(
        self, position: int, layer: nn.Conv2d, inputs: Tensor | None
    ) -> tuple[Tensor | None, Tensor | float]:
        """Returns the outputs that are kept, and the share of their deviation that is left."""
        weight, outputs = cast(nn.Conv2d, self._layers[position]).weight, None
        if layer.out_channels < len(weight):
            ranking = self._rankings.get(position, self._output_ranking)
            outputs = ranking[: layer.out_channels].sort().values
        wide = _rows(weight, outputs)
        if inputs is None:
            layer.weight.copy_(wide)
            return outputs, 1.0
        moments = self._moments[position]
        layer.weight.copy_(moments.refitted(wide, inputs))
        whole = moments.spread(wide, torch.arange(wide.shape[1]))
        return outputs, (moments.spread(layer.weight, inputs) / whole).float()

    def _copy_excite(self, position: int, layer: Excite, kept: Tensor) -> None:
        wide, moments = cast(Excite, self._layers[position]), self._moments[position]
        weight = moments.refitted(wide.reduce.weight, kept)
        lost = wide.reduce.weight.flatten(1).double() @ moments.mean
        lost -= weight.flatten(1) @ moments.mean[kept]
        bias = cast(Tensor, wide.reduce.bias) + lost
        layer.reduce.load_state_dict({"weight": weight, "bias": bias})
        layer.expand.load_state_dict({n: v[kept] for n, v in wide.expand.state_dict().items()})


def _rows(tensor: Tensor, kept: Tensor | None) -> Tensor:
    return tensor if kept is None else tensor[kept]


@torch.no_grad()
def fill_from(
    backbone: Backbone, network: SlicedNetwork, images: Tensor, labels: Tensor, std: Sequence[float]
) -> None:
    """Give every option of `network` its slice of the backbone, which is used up by this.

    All is on the CPU. `images` were divided by `std`.
    """
    _fit_first_convolution(backbone, std)
    stem = Observed(backbone.stem, images)
    stem.copy_to(list(network.stem))
    x = stem.output
    for place, template in enumerate(backbone.blocks):
        blocks, heads = network.options_at(place)
        body = Observed(template.body, x)
        shortcut = Observed(template.shortcut or (), x)
        for block in blocks:
            body.copy_to(list(block.body))
            shortcut.copy_to(list(block.shortcut.children()) if block.shortcut else ())
        for head in heads:
            _fill_head(head, body, x, labels)
        if not any(int(key.partition("_")[0]) > place for key in network.heads):
            return
        x = body.output if template.shortcut is None else body.output + shortcut.output
        x = nn.Sequential(*template.after)(x)
    last = Observed(backbone.ends[len(backbone.blocks)], x)
    for head in network.options_at(len(backbone.blocks))[1]:
        _fill_head(head, last, x, labels)


def _fit_first_convolution(backbone: Backbone, std: Sequence[float]) -> None:
    """For this data's channels and scale. The batch norm behind it takes out any offset."""
    from timm.models import adapt_input_conv

    first = cast(nn.Conv2d, (backbone.stem or backbone.blocks[0].body)[0])
    weight = adapt_input_conv(len(std), first.weight / torch.tensor(backbone.std)[:, None, None])
    first.weight = nn.Parameter(weight * torch.tensor(std)[:, None, None])


def _fill_head(head: Head, wide: Observed, x: Tensor, labels: Tensor) -> None:
    """A ridge regression gives each head a fair start, however seldom it is trained."""
    wide.copy_to(list(head.front))
    features = head.norm.train()(head.front.train()(x).mean((2, 3))).double()
    targets = functional.one_hot(labels, head.classifier.out_features).double()
    gram = features.T @ features
    gram.diagonal().add_(_CLASSIFIER_RIDGE * len(features))
    head.classifier.weight.copy_(_LOGIT_SCALE * torch.linalg.solve(gram, features.T @ targets).T)
    head.classifier.bias.zero_()
