"""Seeded parameters and steps on a target, for tests of the orthogonal optimizers."""

import copy

import numpy as np
import torch

from ogl_ext.kernels.rules import BUFFERS
from python_tests.optim.oracle import array


def parameters_of(target, *shapes):
    rng = np.random.default_rng(0)
    return [target.parameter(rng.standard_normal(shape)) for shape in shapes]


def set_gradients(parameters, seed):
    generator = torch.Generator().manual_seed(seed)
    for parameter in parameters:
        values = torch.randn(parameter.shape, generator=generator)
        parameter.grad = torch.empty_like(parameter).copy_(values)


def train(optimizer, seeds, parameters=None):
    for seed in seeds:
        optimizer.zero_grad()
        everything = [p for group in optimizer.param_groups for p in group["params"]]
        set_gradients(parameters or everything, seed)
        optimizer.step()


def flat(tensors):
    return np.concatenate([array(tensor).ravel() for tensor in tensors])


def everything_in(optimizer):
    entries = [entry for _, entry in sorted(optimizer.state_dict()["state"].items())]
    buffers = [[entry.get(key) for key in BUFFERS] for entry in entries]
    bases = [entry.get("protection") for entry in entries]
    weights = [p for group in optimizer.param_groups for p in group["params"]]
    return copy.deepcopy([weights, buffers, bases])
