from collections import Counter
from itertools import combinations
from xml.etree import ElementTree

import pytest
from torch import nn

from ogl_ext.spaces import Choice, draw_svg, draw_text, get_space, parse_architecture
from ogl_ext.spaces.choice_space import ChoiceSpace
from python_tests.torch_helpers import rng


def find(element, tag):
    return element.findall(f".//{{http://www.w3.org/2000/svg}}{tag}")


def overlap(a, b):
    return all(
        float(p.get(start)) < float(q.get(start)) + float(q.get(extent))
        for start, extent in (("x", "width"), ("y", "height"))
        for p, q in ((a, b), (b, a))
    )


@pytest.mark.parametrize("name", ["darts", "nb201"])
@pytest.mark.parametrize("seed", range(5))
def test_every_edge_is_drawn_once_and_no_boxes_overlap(name, seed):
    space = get_space(name)
    architecture = space.sample(rng(seed))
    panels = find(ElementTree.fromstring(draw_svg(space, architecture)), "g")
    for graph, panel in zip(architecture, panels, strict=True):
        drawn = Counter(text.text for text in find(panel, "text") if text.text in space.operations)
        assert drawn == Counter(e.operation for _, e in graph.edges() if e.operation != "none")
        assert not any(overlap(a, b) for a, b in combinations(find(panel, "rect"), 2))


def test_names_stay_text():
    label, option = "<b>größe</b> & co", '"/><i>'
    options = {option: nn.Identity(), "other": nn.ReLU()}
    space = ChoiceSpace("mine", lambda task, size: Choice(label, options))
    texts = [text.text for text in find(ElementTree.fromstring(draw_svg(space, (0,))), "text")]
    assert texts == ["Choices", label, option, "other"]
    assert draw_text(space, (0,)) == f"{label}  {option}"


def test_text_drawing():
    text = "|nor_conv_3x3~0|+|none~0|avg_pool_3x3~1|+|skip_connect~0|nor_conv_1x1~1|none~2|"
    assert draw_text(*parse_architecture(text)).splitlines() == [
        "Cell",
        "  input 0 -- nor_conv_3x3 --+--> node 1",
        "  input 0 -- none ----------+",
        "   node 1 -- avg_pool_3x3 --+--> node 2  (cut off)",
        "  input 0 -- skip_connect --+",
        "   node 1 -- nor_conv_1x1 --+",
        "   node 2 -- none ----------+--> node 3",
        "  output: node 3",
    ]
