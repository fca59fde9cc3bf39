"""The first weights of a pretrained space's networks."""

from typing import cast

import torch

from ogl_ext.engine.setup import Setup
from ogl_ext.layers import set_backend
from ogl_ext.spaces import Network
from ogl_ext.spaces.pretrained import PretrainedSpace
from ogl_ext.spaces.pretrained.backbone import load_backbone
from ogl_ext.spaces.pretrained.network import SlicedNetwork
from ogl_ext.spaces.pretrained.slicing import fill_from
from ogl_ext.training import Inputs, seeded

# The wide model sees one batch of about this many pixels, within these numbers of images.
_PIXELS, _LEAST_IMAGES, _MOST_IMAGES = 2**22, 32, 512


def check_weights(setup: Setup) -> None:
    """So that a failed download or a wrong file is reported before a folder is made."""
    if isinstance(space := setup.space, PretrainedSpace):
        file = setup.settings.run.weights
        setup.group.from_leader(lambda: bool(load_backbone(space.model, file)))


def start_from_slices(setup: Setup, network: Network) -> None:
    """In a pretrained space, give a supernet or a network its slices of the model."""
    if not isinstance(space := setup.space, PretrainedSpace):
        return

    def sliced() -> dict[str, torch.Tensor]:
        task, alone = setup.task, network.architecture
        count = min(max(_PIXELS // (task.height * task.width), _LEAST_IMAGES), _MOST_IMAGES)
        inputs = Inputs(setup.data, torch.device("cpu"))
        images, labels = next(inputs.evaluation(setup.search_splits[0], count, slice(count)))
        with seeded(setup.seed, "slices"):
            on_cpu = SlicedNetwork(*space.parts(task, alone))
        set_backend(on_cpu, setup.backend_request)
        backbone = load_backbone(space.model, setup.settings.run.weights)
        fill_from(backbone, on_cpu, images, labels, setup.data.std)
        return cast(dict[str, torch.Tensor], on_cpu.state_dict())

    setup.display.line(f"Slicing {space.model}")
    network.load_state_dict(setup.group.from_leader(sliced))


def inherit(network: Network, supernet: Network) -> None:
    """A slice's options have the names that they have in the supernet."""
    weights = supernet.state_dict()
    network.load_state_dict({name: weights[name] for name in network.state_dict()})
