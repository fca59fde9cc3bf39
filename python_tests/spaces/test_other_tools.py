"""Architectures as NumPy, torch, NNI and AutoDL print them."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ogl_ext.errors import InputError
from ogl_ext.spaces import get_space, parse_architecture
from ogl_ext.spaces.graph import Edge
from python_tests.torch_helpers import rng

DARTS, NB201 = get_space("darts"), get_space("nb201")
V2 = parse_architecture("DARTS_V2")[1]
KINDS = ("normal", "reduce")
EXAMPLE = {
    "max_pool_3x3": "maxpool",
    "avg_pool_3x3": "avgpool",
    "skip_connect": "skipconnect",
    "sep_conv_3x3": "sepconv3x3",
    "sep_conv_5x5": "sepconv5x5",
    "dil_conv_3x3": "dilconv3x3",
    "dil_conv_5x5": "dilconv5x5",
}


def drawn(space, seed):
    return space.sample(rng(seed))


def cells(genotype, edge, concat=(2, 3, 4, 5)):
    nodes = {
        kind: [tuple(edge(*each) for each in node) for node in graph.nodes]
        for kind, graph in zip(KINDS, genotype, strict=True)
    }
    return nodes | {f"{kind}_concat": concat for kind in KINDS}


def with_numpy(genotype):
    fields = cells(
        genotype, lambda name, i: (np.str_(name), np.int64(i)), np.arange(2, 6, dtype="i4")
    )
    return f"Genotype({', '.join(f'{name}={value!r}' for name, value in fields.items())})"


def with_tensors(genotype):
    weight = torch.tensor(0.2, requires_grad=True) * 2
    return repr(cells(genotype, lambda name, source: (name, torch.tensor(source), weight)))


def autodl(genotype):
    def edge(name, source):
        name = name.replace("sep_conv", "dua_sepc").replace("dil_conv", "dil_sepc")
        return name, source, np.float32(0.14)

    return (
        f"model-config : {{'name': 'GDAS'}}\n<<<--->>> The 000-250-th epoch : {cells(V2, edge)}\n"
        f"GDAS : run 250 epochs, cost 9.1 s, last-geno is {cells(genotype, edge)}.\n"
    )


def nni(genotype, wrap=lambda source: [source]):
    export = {"width": 16, "depth": 8}
    for kind, graph in zip(KINDS, genotype, strict=True):
        for node, edges in enumerate(graph.nodes, 2):
            for index, (name, source) in enumerate(edges):
                export[f"{kind}/op_{node}_{index}"] = name
                export[f"{kind}/input_{node}_{index}"] = wrap(source)
    return export


@pytest.mark.filterwarnings("ignore:The text holds several")
@pytest.mark.parametrize(
    "write",
    [
        with_numpy,
        with_tensors,
        autodl,
        lambda genotype: json.dumps(nni(genotype), sort_keys=True, indent=2),
        lambda genotype: json.dumps([nni(genotype, int)]),
        lambda genotype: f"[2024-01-02 10:00:00] Final architecture: {nni(genotype, np.int64)}",
    ],
)
@given(seed=st.integers(0, 10**6))
def test_a_genotype_reads_back(write, seed):
    genotype = drawn(DARTS, seed)
    assert parse_architecture(write(genotype))[1] == genotype


@pytest.mark.parametrize(
    "spell",
    [
        lambda chosen, among: chosen[0] if len(chosen) == 1 else chosen,
        lambda chosen, among: [among.index(each) for each in chosen],
        lambda chosen, among: [each in chosen for each in among],
    ],
)
def test_the_export_of_nnis_darts_example(spell):
    export = {}
    genotype = tuple(
        graph._replace(nodes=tuple(tuple(sorted(n, key=lambda e: e.source)) for n in graph.nodes))
        for graph in V2
    )
    for kind, graph in zip(KINDS, genotype, strict=True):
        for node, edges in enumerate(graph.nodes, 2):
            keys = [f"{kind}_n{node}_p{source}" for source in range(node)]
            export |= {key: [] for key in keys}
            export |= {keys[i]: spell([EXAMPLE[name]], [*EXAMPLE.values()]) for name, i in edges}
            export[f"{kind}_n{node}_switch"] = spell([keys[i] for _, i in edges], keys)
    assert parse_architecture(json.dumps(export))[1] == genotype
    with pytest.raises(InputError, match="'reduce_n2_p0' is 7"):
        parse_architecture(json.dumps(export | {"reduce_n2_p0": 7}))


def test_nb201_from_nni_and_from_a_log():
    first, last = drawn(NB201, 1), drawn(NB201, 2)
    export = {f"cell/{i}_{j}": name.removeprefix("nor_") for j, (name, i) in last[0].edges()}
    assert parse_architecture(json.dumps(export))[1] == last
    lines = [
        f"| {{'epoch': 1}} | last-geno is Structure(4 nodes with {NB201.to_text(each)}). | 93.1 |"
        for each in (first, last)
    ]
    with pytest.warns(UserWarning, match="The last is read"):
        assert parse_architecture("\n".join(lines))[1] == last


def test_the_edges_keep_their_meaning():
    export = nni(V2) | {"normal/op_3_1": "none", "normal/input_3_1": [2]}
    assert parse_architecture(json.dumps(export))[1][0].nodes[1][1] == Edge("none", 2)
    del export["reduce/op_4_1"]
    with pytest.raises(InputError, match="lacks 'reduce/op_4_1'"):
        parse_architecture(json.dumps(export))


@pytest.mark.parametrize("call", ["np.load('x')", "np.int64(open('x'))", "np.float64(1.0)"])
def test_only_plain_values_are_unwrapped(call):
    with pytest.raises(InputError, match=r"not plain data|the input 1\.0"):
        parse_architecture(DARTS.to_text(V2).replace(", 1)", f", {call})", 1))
