import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from ogl_ext.layers import Chain


@pytest.mark.parametrize("isa", ["AVX2", "DEFAULT"])
def test_no_layer_exposes_torchs_strided_convolution_fault(isa):
    done = subprocess.run(
        [sys.executable, "-m", "python_tests.layers.strided_convolutions"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"ONEDNN_MAX_CPU_ISA": isa},
        capture_output=True,
        text=True,
        timeout=120,  # the fault can also hang
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("inputs", [1, 4])
def test_an_exposed_convolution_meets_no_channels_last_strides(inputs):
    """Holds also where the processor, or this version of torch, does not show the fault."""
    layer, seen = nn.Conv2d(inputs, 8, 1, stride=2), []
    layer.register_forward_pre_hook(
        lambda _, x: seen.append((x[0].stride(), layer.weight.stride()))
    )
    chain, weight = Chain(layer).to(memory_format=torch.channels_last), layer.weight.clone()
    chain(torch.randn(2, inputs, 5, 5).to(memory_format=torch.channels_last))
    assert seen == [((25 * inputs, 25, 5, 1), (inputs, 1, 1, 1))]
    assert torch.equal(layer.weight, weight)
