"""The section that shows a model's most confident mistakes, and `mistakes.json`, its source."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ogl_ext.data import Split
from ogl_ext.errors import InputError
from ogl_ext.report import pictures
from ogl_ext.report.markup import Markup, remark, section, tag
from ogl_ext.runs.files import read_record

FILE = "mistakes.json"


def gallery(mistakes: Sequence[Mapping[str, Any]], images: Split, shown: int) -> dict[str, Any]:
    """The content of `mistakes.json`. `images` has the image of each mistake, in their order."""
    preprocessing = images.pool.preprocessing
    pixels = list(images.pool.read(images.positions[:shown])) if mistakes else []
    return {
        "count": len(mistakes),
        "explanation": pictures.explanation(preprocessing),
        "mistakes": [
            {**mistake, "picture": pictures.embed(image, preprocessing)}
            for mistake, image in zip(mistakes[:shown], pixels, strict=True)
        ],
    }


def stored_mistakes_section(run: Path) -> Markup | None:
    """Runs of release 0.1 stored none."""
    if not (run / FILE).exists():
        return None
    stored = read_record(run / FILE, count=int, explanation=str, mistakes=list)
    try:
        return mistakes_section(stored)
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{run / FILE}: a mistake is damaged. Restore or delete it.") from error


def mistakes_section(content: Mapping[str, Any]) -> Markup:
    count, shown = content["count"], content["mistakes"]
    if not count:
        return section("Mistakes", remark("The model got every image right."))
    which = f"The {len(shown):,} most confident of {count:,} mistakes"
    if len(shown) == count:
        which = "Every mistake, the most confident first"
    return section(
        "Mistakes",
        remark(f"{which}. Check their labels: a confident mistake is often a wrong label."),
        tag("ul", *map(_tile, shown), class_="mistakes"),
        remark(content["explanation"]),
    )


def _tile(mistake: Mapping[str, Any]) -> Markup:
    file, address = mistake["file"], mistake["picture"]
    if not pictures.is_embedded(address):
        raise ValueError("a page makes no requests")
    coarse = "coarse" if address.startswith("data:image/png") else None
    # The end of a path tells files apart; an array's image is told by its number.
    numbered = re.match(r"image \d+(?= of )", file)
    short = numbered[0] if numbered else "/".join(Path(file).parts[-2:])
    return tag(
        "li",
        tag("img", src=address, alt=short, class_=coarse),
        tag("div", "Labelled ", tag("bdi", mistake["class"])),
        tag("div", "Taken for ", tag("bdi", mistake["predicted"]), f" {mistake['confidence']:.1%}"),
        tag("small", short),
        title=file,
    )
