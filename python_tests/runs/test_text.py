import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ogl_ext.errors import InputError
from ogl_ext.runs import read_table, read_text, text
from python_tests.data.samples import seeded

COLUMNS = ["architecture", "accuracy"]


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_newlines(tmp_path, encoding, newline):
    (tmp_path / "a").write_bytes(f"café{newline}b{newline}".encode(encoding))
    assert read_text(tmp_path / "a") == "café\nb\n"


@seeded
@given(
    st.lists(st.sampled_from(["|nor_conv_3x3~0|", "+", "lr = 0,1", "é", "€", "ÀÉÎ", "{}", ";"])),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]),
)
def test_short_text_that_is_not_prose_is_read_exactly(tmp_path, pieces, encoding):
    content = "|none~0|" + "".join(pieces)
    (tmp_path / "a").write_bytes(content.encode(encoding))
    assert read_text(tmp_path / "a") == content


def test_what_is_not_text_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "MAX_TEXT_BYTES", 20)
    (tmp_path / "binary").write_bytes(b"PK\x03\x04\0\0")
    (tmp_path / "long").write_bytes(b"a" * 21)
    causes = {"binary": "not a text", "long": "limit", "absent": "No such", ".": "cannot be read"}
    for name, cause in causes.items():
        with pytest.raises(InputError, match=cause):
            read_text(tmp_path / name)


@pytest.mark.parametrize(
    "content",
    [
        "architecture,accuracy\n|a~0|,93.5\n|b~0|,7\n",
        "\ufeffArchitecture;ACCURACY\r\n|a~0|;93,5\r\n|b~0|;7,0",
        "accuracy\tnote\tarchitecture\n9.35e1\tx, y\t|a~0|\n7\t\t|b~0|\n",
        'sep=,\nResults, May\n\narchitecture, accuracy,,\n|a~0|, "93,5",,\n,,,\n|b~0| , 7 %,,\n',
        ",architecture,accuracy\n0,|a~0|,93.5\n# more\n,architecture,accuracy\n1,|b~0|,+7\n",
    ],
)
def test_spreadsheet_forms_give_the_same_table(tmp_path, content):
    (tmp_path / "a.csv").write_bytes(content.encode())
    table = read_table(tmp_path / "a.csv", COLUMNS)
    assert table.columns["architecture"] == ["|a~0|", "|b~0|"]
    assert table.numbers("accuracy") == [93.5, 7]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("a,93.5\n", "no header row"),
        ("architecture,accuracy\n", "no rows"),
        ("architecture,accuracy,accuracy\na,1,2\n", "two columns"),
        ("architecture,accuracy\na,93,5\n", "line 2: 3 values"),
        ("architecture,accuracy\n\na,1\nb\n", "line 4: accuracy is ''"),
        ("architecture;accuracy\na;1.234,5\n", "line 2.*thousands"),
        ("architecture,accuracy\na,nan\n", "not a number"),
        ("architecture,accuracy\na,1e999\n", "not a number"),
    ],
)
def test_bad_tables_are_refused_with_the_line(tmp_path, content, cause):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(InputError, match=cause):
        read_table(tmp_path / "a.csv", COLUMNS).numbers("accuracy")


@seeded
@given(st.binary(max_size=30) | st.text('01,;."\n\r\t e-%#a').map(str.encode), st.booleans())
def test_any_bytes_give_a_table_or_a_clear_error(tmp_path, body, with_header):
    (tmp_path / "a.csv").write_bytes(b"architecture;accuracy\na;" * with_header + body)
    with contextlib.suppress(InputError):
        table = read_table(tmp_path / "a.csv", COLUMNS)
        assert len(table.numbers("accuracy")) == len(table.columns["architecture"]) > 0
