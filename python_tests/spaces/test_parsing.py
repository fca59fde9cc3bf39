import json
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ogl_ext.errors import InputError
from ogl_ext.spaces import (
    SPACES,
    Size,
    Task,
    draw_svg,
    draw_text,
    get_space,
    parse_architecture,
    read_architecture,
)
from python_tests.torch_helpers import rng

DARTS, V2 = parse_architecture("DARTS_V2")
TEXT = DARTS.to_text(V2)
NB201 = "|nor_conv_3x3~0|+|none~0|nor_conv_3x3~1|+|skip_connect~0|none~1|skip_connect~2|"
seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)


def dialect(cell):
    normal, reduce = map(cell, V2)
    return f"Genotype({normal=}, normal_concat=range(2, 6), {reduce=}, reduce_concat=[2, 3, 4, 5])"


@pytest.mark.parametrize(
    "text",
    [
        dialect(lambda graph: [tuple(edge) for _, edge in graph.edges()]),
        dialect(lambda graph: [[tuple(edge) for edge in node] for node in graph.nodes]),
        dialect(lambda graph: [tuple((*edge, 0.25) for edge in node) for node in graph.nodes]),
        dialect(lambda graph: [(*edge, 0.25) for _, edge in graph.edges()]),
        dialect(lambda graph: [(*edge, 1) for _, edge in graph.edges()]),
        dialect(lambda graph: [(name, node, source) for node, (name, source) in graph.edges()]),
        re.sub(r"\w+=", "", TEXT),
        TEXT[:-1] + ", connectN=None, connects=None)",
        TEXT.replace("[2, 3, 4, 5]", "list(range(2, 6))").replace(", ", ",\r\n\t"),
        f"\ufeff10/05 03:14:15 PM genotype = Genotype(old)\nepoch 2 (50%) genotype = {TEXT} (ok)",
        json.dumps(DARTS.to_json(V2)),
        repr(DARTS.to_json(V2)),
        json.dumps({"format_version": 1, "space": "darts", "architecture": DARTS.to_json(V2)}),
    ],
    ids=lambda text: str(len(text)),
)
def test_every_dialect_gives_the_same_genotype(text):
    assert parse_architecture(text)[1] == V2


@pytest.mark.parametrize(
    "text",
    [NB201, f'"{NB201}"', f"best: '{NB201}'\r\n", json.dumps({"architecture": NB201})],
)
def test_nb201_strings(text):
    space, architecture = parse_architecture(text)
    assert (space.name, space.to_json(architecture)) == ("nb201", NB201)


def test_the_documented_forms_parse():
    page = (Path(__file__).parents[2] / "docs" / "spaces.md").read_text(encoding="utf-8")
    examples = re.findall(r"\| `((?:Genotype|\{).*)` \|", page)
    assert len(examples) == 5
    for example in examples:
        assert parse_architecture(example)[1][0].nodes == (
            (("sep_conv_3x3", 0), ("skip_connect", 1)),
        )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TEXT.replace("dil_conv_3x3", "dil_conv_9x9"), "Node 5 of the normal.*'dil_conv_9x9'"),
        (TEXT.replace("('dil_conv_3x3', 2)", "('dil_conv_3x3', 5)"), "input 5. .* 0 to 4"),
        (TEXT.replace("('dil_conv_3x3', 2)", "('dil_conv_3x3', -1)"), "input -1"),
        (TEXT.replace("('dil_conv_3x3', 2)", "('dil_conv_3x3', True)"), "input True"),
        (TEXT.replace(", ('dil_conv_3x3', 2)", ""), "7 edges"),
        (TEXT.replace("[2, 3, 4, 5]", "range(2, 7)"), "normal_concat must list nodes from 2 to 5"),
        (TEXT.replace("[2, 3, 4, 5]", "[2, 2]"), "twice"),
        (TEXT.replace("[2, 3, 4, 5]", "range(0, 999999999999)"), "not plain data"),
        (TEXT.replace("[2, 3, 4, 5]", "print(1)"), r"print\(1\)' is not plain data"),
        (TEXT[:-30], "Cannot read"),
        (NB201.replace("none~1", "conv~1"), "Node 3.*'conv'"),
        (NB201.replace("none~1", "none~3"), "input '3'"),
        (NB201.replace("|none~1", ""), "no edge from input 1"),
        ("|none~0|", "has the form"),
        ('{"format_version": 2, "architecture": {}}', "Upgrade"),
        ('{"space": "some_module:factory", "architecture": {}}', "name it with --space"),
        ('{"stage": "conv"}', "--space module:factory"),
        ("[" * 5000, "Cannot read"),
        ("[1," * 50_000, "too many"),
        ("no/such/file.json", "not a file"),
        ("", "not a file"),
    ],
    ids=lambda value: value[-20:],
)
def test_an_error_names_the_fault(text, message):
    with pytest.raises(InputError, match=message):
        read_architecture(text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_and_run_folders(tmp_path, encoding):
    with pytest.raises(InputError, match=r"architecture\.json"):
        read_architecture(str(tmp_path))
    file = tmp_path / "architecture.json"
    file.write_text(json.dumps(DARTS.to_json(V2), indent=1), encoding, newline="\r\n")
    assert read_architecture(str(file))[1] == read_architecture(str(tmp_path))[1] == V2


@seeded
@given(st.sampled_from(list(SPACES)), st.integers(0, 2**32), st.booleans())
def test_what_is_written_is_read_back(name, seed, as_path):
    space = get_space(name)
    architecture = space.sample(rng(seed))
    architecture = space.decode(space.encode(architecture)) if as_path else architecture
    assert parse_architecture(space.to_text(architecture))[1] == architecture
    assert parse_architecture(json.dumps(space.to_json(architecture)))[1] == architecture


def is_usable_or_refused(text):
    try:
        space, architecture = parse_architecture(text)
    except InputError as error:
        return 0 < len(str(error)) < 500
    assert space.cost(architecture, Task(2, 1, 8, 8), Size(3, 2)).params > 0
    assert "output" in draw_text(space, architecture)
    assert draw_svg(space, architecture).endswith("</svg>")
    return parse_architecture(space.to_text(architecture))[1] == architecture


@seeded
@given(
    st.sampled_from([TEXT, NB201, json.dumps(DARTS.to_json(V2))]),
    st.integers(0, 450),
    st.integers(0, 25),
    st.text("()[]{}|~+,-.'\"\\=*:01259e \n\0", max_size=4) | st.text(max_size=4),
)
def test_damaged_text_gives_an_architecture_or_a_clear_error(text, start, length, filler):
    start %= len(text)
    assert is_usable_or_refused(text[:start] + filler + text[start + length :])


atoms = st.sampled_from([None, True, -1, 0, 1, 2, 3, 0.5, 10**30, "none", "sep_conv_3x3", "", {}])
edges = st.tuples(st.sampled_from(["none", "skip_connect"]), st.integers(0, 3)) | st.lists(
    atoms, max_size=4
)
cells = atoms | st.lists(edges, max_size=4) | st.lists(st.lists(edges, max_size=3), max_size=3)


@seeded
@given(cells, st.none() | atoms | st.lists(atoms, max_size=3))
def test_any_structure_gives_an_architecture_or_a_clear_error(cell, concat):
    assert is_usable_or_refused(
        json.dumps({"normal": cell, "reduce": cell, "reduce_concat": concat})
    )
