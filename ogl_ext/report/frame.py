"""What every page has: its head and style, a row of headline figures, and the skipped files."""

from collections.abc import Iterable, Mapping, Sequence
from importlib.resources import files
from pathlib import Path

from ogl_ext.report.markup import Markup, folded, remark, table, tag
from ogl_ext.runs import write_bytes

_SKIPPED_LISTED = 200
# The policy forbids scripts and requests, as a second guard behind escaping.
_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy" '
    "content=\"default-src 'none'; style-src 'unsafe-inline'; img-src data:\">"
)


def write_page(path: Path, title: str, *parts: object) -> None:
    style = Markup(files(__package__).joinpath("style.css").read_text("utf-8"))
    head = tag("head", _HEAD, tag("title", title), tag("style", style))
    body = tag("body", tag("main", tag("h1", title), *parts))
    write_bytes(path, f"<!doctype html>\n{tag('html', head, body, lang='en')}\n".encode())


def card_row(cards: Iterable[tuple[str, str, str]]) -> Markup:
    """Each card has a name, a figure and a detail."""
    boxes = (tag("div", tag("span", a), tag("b", b), tag("small", c)) for a, b, c in cards)
    return tag("div", *boxes, class_="cards")


def skipped_files(skipped: Sequence[Mapping[str, str]], full_list: str) -> Markup | None:
    if not skipped:
        return None
    entries = [(entry["file"], entry["reason"]) for entry in skipped[:_SKIPPED_LISTED]]
    more = remark(f"{full_list} lists the rest.") if len(skipped) > len(entries) else None
    return folded(f"Files skipped: {len(skipped):,}", table(("File", "Reason"), entries), more)
