"""A program written against release 0.1 finds the same names, arguments and flags."""

import json
from pathlib import Path

import pytest

from python_tests.release.interface import breaks, describe


def test_the_interface_of_the_release_remains():
    released = json.loads((Path(__file__).with_name("0.1") / "interface.json").read_text())
    assert list(breaks(released, describe())) == []


def call(positional="a b", keywords="a b c", required="a"):
    parts = {"positional": positional, "keywords": keywords, "required": required}
    return {"f": {name: text.split() for name, text in parts.items()}}


@pytest.mark.parametrize(
    "changed",
    [{}, {"f": {}}, call("b a"), call("a d b"), call(keywords="a b"), call(required="a b")],
)
def test_a_break_is_noticed(changed):
    assert list(breaks(call(), changed))


def test_additions_are_allowed():
    assert not list(breaks(call(), call("a b d", "a b c d", "") | {"g": {}}))
