"""The figures come from quark0/darts and D-X-Y/AutoDL-Projects."""

from dataclasses import astuple

import pytest
import torch

from ogl_ext.spaces import Size, Task, get_space, parse_architecture
from ogl_ext.spaces.cost import count_params, measure
from ogl_ext.spaces.operations import OPERATIONS

CIFAR10 = Task(10, 3, 32, 32)
CIFAR100 = Task(100, 3, 32, 32)
IMAGENET = Task(1000, 3, 224, 224)
# name, task, size, parameters, parameters with the auxiliary head, multiply-adds
DARTS = [
    ("DARTS_V1", CIFAR10, Size(20, 36), 3_169_414, 3_645_840, 500_987_520),
    ("DARTS_V1", CIFAR100, Size(20, 36), 3_221_344, 3_766_980, 501_039_360),
    ("DARTS_V1", IMAGENET, Size(14, 48), 4_510_432, 5_771_208, 505_864_704),
    ("DARTS_V2", CIFAR10, Size(20, 36), 3_349_342, 3_825_768, 528_359_040),
    ("DARTS_V2", CIFAR100, Size(20, 36), 3_401_272, 3_946_908, 528_410_880),
    ("DARTS_V2", IMAGENET, Size(14, 48), 4_718_752, 5_979_528, 529_911_552),
    ("RandomNAS", CIFAR10, Size(20, 36), 3_856_078, 4_332_504, 611_828_352),
    ("RandomNAS", CIFAR100, Size(20, 36), 3_908_008, 4_453_644, 611_880_192),
    ("RandomNAS", IMAGENET, Size(14, 48), 5_367_424, 6_628_200, 603_999_552),
    ("GDAS_V1", CIFAR10, Size(20, 36), 3_368_782, 3_845_208, 519_428_736),
    ("GDAS_V1", CIFAR100, Size(20, 36), 3_420_712, 3_966_348, 519_480_576),
    ("GDAS_V1", IMAGENET, Size(14, 48), 4_969_216, 6_229_992, 537_597_888),
    ("GDAS_V1", IMAGENET, Size(14, 50), 5_345_075, 6_609_947, 581_009_000),
]
# One letter per edge: none, skip, 1×1, 3×3 or pool.
NB201 = [
    ("000000", 73_306, 7_783_040),
    ("ssssss", 73_306, 7_783_040),
    ("111111", 241_306, 31_376_000),
    ("333333", 1_531_546, 220_119_680),
    ("pppppp", 73_306, 7_783_040),
    ("333s31", 1_073_466, 153_272_960),
    ("333s33", 1_288_506, 184_730_240),
    ("303s0s", 559_386, 78_561_920),
    ("p1s1ss", 129_306, 15_647_360),
]


@pytest.mark.parametrize(("name", "task", "size", "params", "with_auxiliary", "madds"), DARTS)
def test_darts_counts(name, task, size, params, with_auxiliary, madds):
    space, architecture = parse_architecture(name)
    assert space.cost(architecture, task, size) == (params, madds)
    network = space.network(architecture, task, size, auxiliary=True)
    assert count_params(network) == with_auxiliary
    assert with_auxiliary - count_params(network.auxiliary) == params
    assert measure(network, *astuple(task)[1:]).madds == madds


@pytest.mark.parametrize(("edges", "params", "madds"), NB201)
def test_nb201_counts(edges, params, madds):
    space = get_space("nb201")
    architecture = space.decode(["0s13p".index(letter) for letter in edges])
    size = space.default_size(CIFAR10)
    assert space.cost(architecture, CIFAR10, size) == (params, madds)
    network = space.network(architecture, CIFAR10, size)
    assert measure(network, *astuple(CIFAR10)[1:]) == (params, madds)


@pytest.mark.parametrize(("channels", "params"), [(16, 1_930_618), (24, 3_998_194)])
def test_darts_supernet_counts(channels, params):
    space = get_space("darts")
    assert count_params(space.supernet(CIFAR10, Size(8, channels))) == params
    assert sum(len(options) for _, options in space.decisions) == 224


def test_nb201_supernet_lacks_only_the_biases_that_batch_norm_cancels():
    space = get_space("nb201")
    supernet = space.supernet(CIFAR10, space.search_size)
    layers = [layer for operation in supernet.candidates() for layer in operation.modules()]
    filters = sum(layer.out_channels for layer in layers if isinstance(layer, torch.nn.Conv2d))
    assert filters == 6_720
    assert count_params(supernet) + filters == 1_692_826
    assert count_params(supernet) + 2 * filters == 1_699_546  # with affine batch norm


@pytest.mark.parametrize(
    ("name", "plain", "strided"),
    [
        ("max_pool_3x3", 0, 0),
        ("avg_pool_3x3", 0, 0),
        ("skip_connect", 0, 256),
        ("sep_conv_3x3", 800, 800),
        ("sep_conv_5x5", 1312, 1312),
        ("dil_conv_3x3", 400, 400),
        ("dil_conv_5x5", 656, 656),
    ],
)
def test_operation_counts(name, plain, strided):
    assert [count_params(OPERATIONS[name](16, s, False)) for s in (1, 2)] == [plain, strided]
