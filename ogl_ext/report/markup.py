"""HTML that is escaped unless it says otherwise, so that users' text always stays text."""

import re
from collections.abc import Iterable, Sequence
from html import escape

# Control characters, and the surrogates in file names that are not valid Unicode.
_UNSHOWABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f\ud800-\udfff]")


class Markup(str):
    """Finished HTML. Any other value is escaped on its way into a page."""

    __slots__ = ()


def join(children: Iterable[object]) -> Markup:
    """The children in order, leaving out any that is None."""
    return Markup(
        "".join(
            child if isinstance(child, Markup) else escape(_UNSHOWABLE.sub("\ufffd", str(child)))
            for child in children
            if child is not None
        )
    )


def tag(element: str, /, *children: object, **attributes: object) -> Markup:
    """An element. In attribute names, `class_` is class and `aria_label` is aria-label."""
    written = "".join(
        f' {name.rstrip("_").replace("_", "-")}="{join([str(value)])}"'
        for name, value in attributes.items()
        if value is not None
    )
    end = "" if element == "img" else f"{join(children)}</{element}>"
    return Markup(f"<{element}{written}>{end}")


def table(header: Sequence[str], rows: Iterable[Sequence[object]], class_: str = "") -> Markup:
    """Each row's first cell is its heading."""
    head = tag("thead", tag("tr", *(tag("th", name) for name in header))) if header else None
    body = (
        tag("tr", tag("th", first, scope="row"), *(tag("td", cell) for cell in others))
        for first, *others in rows
    )
    return tag("div", tag("table", head, tag("tbody", *body), class_=class_), class_="scroll")


def section(title: str, *children: object) -> Markup:
    return tag("section", tag("h2", title), *children)


def folded(summary: str, *children: object) -> Markup:
    return tag("details", tag("summary", summary), *children)


def remark(*text: object) -> Markup:
    return tag("p", *text, class_="remark")
