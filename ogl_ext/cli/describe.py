"""`ogl describe`: an architecture's size and its drawing."""

import argparse
import json
import re
from dataclasses import astuple, replace
from pathlib import Path

from ogl_ext.engine.display import Display
from ogl_ext.errors import InputError
from ogl_ext.runs import read_text
from ogl_ext.spaces import Size, Task, draw_svg, draw_text, get_space, read_architecture
from ogl_ext.spaces.parsing import architecture_file

CIFAR10 = Task(classes=10, channels=3, height=32, width=32)
LIMIT = 100_000


def _count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text) or not 1 <= int(text) <= LIMIT:
        raise argparse.ArgumentTypeError(f"give a whole number from 1 to {LIMIT}, not {text!r}")
    return int(text)


def _shape(text: str) -> dict[str, int]:
    height, cross, width = text.lower().replace("×", "x").partition("x")
    return {"height": _count(height), "width": _count(width if cross else height)}


def _recorded(source: str) -> tuple[Task, Size] | None:
    """The task and size that a run wrote beside its architecture."""
    file = architecture_file(source)
    try:
        record = json.loads(read_text(file)) if file else {}
        task, size = Task(**record["task"]), Size(**record["size"])
    except ValueError, KeyError, TypeError, RecursionError:
        return None
    if any(type(count) is not int for count in (*astuple(task), *astuple(size))):
        raise InputError(
            f"{file}: its task and size must be whole numbers. Correct or remove them."
        )
    return task, size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("architecture", metavar="ARCH", help="a run folder, a file, text, or a published name")
    add("--space", help="needed only for a space of your own, as module:factory")
    add("--cells", type=_count, help="default: the run's, or the space's published number")
    add("--channels", type=_count, help="default: the run's, or the space's published number")
    add("--classes", type=_count, help="default: the run's, or 10")
    add("--image-size", type=_shape, help="N or HxW; default: the run's, or 32")
    add("--image-channels", type=_count, help="default: the run's, or 3")
    add("--svg", type=Path, metavar="FILE", help="also write the drawing to this file")
    add("--json", action="store_true", help='print only {"params": ..., "madds": ...}')


def run(args: argparse.Namespace) -> None:
    space, architecture = read_architecture(args.architecture, args.space and get_space(args.space))
    task, size = _recorded(args.architecture) or (CIFAR10, None)
    given = {"classes": args.classes, "channels": args.image_channels, **(args.image_size or {})}
    task = replace(task, **{name: value for name, value in given.items() if value})
    size = size or space.default_size(task)
    size = Size(args.cells or size.cells, args.channels or size.channels)
    cost = space.cost(architecture, task, size)
    if args.svg:
        try:
            args.svg.write_text(draw_svg(space, architecture) + "\n", encoding="utf-8")
        except OSError as error:
            raise InputError(f"--svg {args.svg}: {error.strerror}. Give another path.") from None
    if args.json:
        print(json.dumps(cost._asdict()))
        return
    cut_off = cost.params - space.live_params(architecture, task, size)
    display = Display()
    display.line(draw_text(space, architecture) + "\n")
    display.table(
        f"Stand-alone network in the {space.name} space",
        ({"Size": f"--cells {size.cells} --channels {size.channels}"} if space.has_size else {})
        | {
            "Images": f"{task.channels}×{task.height}×{task.width}, {task.classes} classes",
            "Parameters": f"{cost.params:,}" + f" ({cut_off:,} cut off)" * (cut_off > 0),
            "Multiply-adds": f"{cost.madds:,}",
        },
    )
    if warning := space.collapse_warning(architecture):
        display.warn(warning)
