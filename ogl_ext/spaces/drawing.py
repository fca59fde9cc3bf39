"""Drawings of an architecture, as SVG and as text."""

from collections.abc import Hashable
from html import escape
from typing import NamedTuple, cast

from ogl_ext.spaces.arrangement import Link, arrange
from ogl_ext.spaces.base import Architecture, Space
from ogl_ext.spaces.cell_space import CellSpace
from ogl_ext.spaces.graph import Genotype, Graph
from ogl_ext.spaces.mobilenet import MobileNetSpace, block_name
from ogl_ext.spaces.mobilenet_network import Stages
from ogl_ext.spaces.operations import NONE, SKIP
from ogl_ext.spaces.pretrained import PretrainedSpace
from ogl_ext.spaces.pretrained.network import Slice

MARGIN, TITLE, GAP, BOX, ROW, LANE, LETTER = 14, 26, 38, 22, 32, 14, 7.3
INK, LINE, FAINT = "#1c2430", "#66707f", "#8b94a1"
INPUT, NODE, OUTPUT = "#c9e8cf", "#ffffff", "#f6e3a1"
CONVOLUTION, POOL, PLAIN = "#cfe2fb", "#fbdcc8", "#eceef1"
STAGES_TITLE = "Blocks (k: kernel, e: expansion)"
SLICE_TITLE = "Hidden channels kept"


class _Box(NamedTuple):
    label: str
    fill: str
    rounded: bool = False
    dashed: bool = False

    @property
    def width(self) -> float:
        return max(BOX, LETTER * len(self.label) + 14)

    def svg(self, x: float, y: float) -> str:
        """The box, centred on (x, y)."""
        dashes = ' stroke-dasharray="3 3"' * self.dashed
        label = "".join(c if c.isprintable() else "?" for c in self.label)
        return (
            f'<rect x="{x - self.width / 2:.1f}" y="{y - BOX / 2:.1f}" width="{self.width:.1f}"'
            f' height="{BOX}" rx="{BOX // 2 if self.rounded else 3}" fill="{self.fill}"'
            f' stroke="{LINE}"{dashes}/><text x="{x:.1f}" y="{y + 4:.1f}" text-anchor="middle"'
            f' fill="{FAINT if self.dashed else INK}">{escape(label)}</text>'
        )


class _Panel(NamedTuple):
    title: str
    body: str
    width: float
    height: float


def draw_svg(space: Space, architecture: Architecture) -> str:
    """One self-contained `<svg>` element, safe to put in a page."""
    if isinstance(space, CellSpace):
        panels = [_cell_panel(*pair) for pair in _titled_cells(space, architecture)]
    elif isinstance(space, MobileNetSpace):
        panels = [_stages_panel(cast(Stages, architecture))]
    elif isinstance(space, PretrainedSpace):
        panels = [_slice_panel(space.shares(cast(Slice, architecture)))]
    else:
        panels = [_choices_panel(space, architecture)]
    parts, top = [], float(MARGIN)
    for panel in panels:
        parts.append(
            f'<text x="{MARGIN}" y="{top + 12:.1f}" font-weight="bold" fill="{INK}">{panel.title}'
            f'</text><g transform="translate({MARGIN} {top + TITLE:.1f})">{panel.body}</g>'
        )
        top += TITLE + panel.height + MARGIN
    width = max(panel.width for panel in panels) + 2 * MARGIN
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" role="img" aria-label="The architecture"'
        f' width="{width:.0f}" height="{top:.0f}" viewBox="0 0 {width:.0f} {top:.0f}"'
        ' style="max-width:100%;height:auto" font-family="monospace" font-size="12">'
        f'<rect width="100%" height="100%" rx="6" fill="#ffffff"/>{"".join(parts)}</svg>'
    )


def draw_text(space: Space, architecture: Architecture) -> str:
    """A drawing for a terminal or a log."""
    if isinstance(space, CellSpace):
        return "\n\n".join(_cell_text(*pair) for pair in _titled_cells(space, architecture))
    if isinstance(space, MobileNetSpace):
        rows = (" --> ".join(map(block_name, blocks)) for blocks in cast(Stages, architecture))
        return "\n".join([STAGES_TITLE, *(f"  stage {n}  {row}" for n, row in enumerate(rows, 1))])
    if isinstance(space, PretrainedSpace):
        parts = space.shares(cast(Slice, architecture))
        lines = (
            f"  {name:<9} {'#' * round(20 * n / max(of, 1)):.<20} {n} of {of}"
            for name, n, of in parts
        )
        return "\n".join([f"{SLICE_TITLE} of {space.model}", *lines])
    width = max(len(label) for label, _ in space.decisions)
    pairs = zip(space.decisions, space.encode(architecture), strict=True)
    return "\n".join(f"{label:<{width}}  {options[index]}" for (label, options), index in pairs)


def _titled_cells(space: CellSpace, architecture: Architecture) -> list[tuple[str, Graph]]:
    titles = ["Cell"] if len(space.kinds) == 1 else ["Normal cell", "Reduction cell"]
    return list(zip(titles, cast(Genotype, architecture), strict=True))


def _state_name(graph: Graph, state: int) -> str:
    return f"{'input' if state < graph.inputs else 'node'} {state}"


def _cell_text(title: str, graph: Graph) -> str:
    width = max(len(edge.operation) for _, edge in graph.edges())
    live = set(graph.live().edges())
    lines = [title]
    for target, node in enumerate(graph.nodes, graph.inputs):
        for index, edge in enumerate(node, 1):
            line = (
                f"  {_state_name(graph, edge.source):>7} -- {edge.operation + ' ':-<{width + 3}}+"
            )
            line += f"--> node {target}" if index == len(node) else ""
            dead = edge.operation != NONE and (target, edge) not in live
            lines.append(line + "  (cut off)" * dead)
    outputs = ", ".join(map(str, graph.outputs))
    joined = f"node {outputs}" if len(graph.outputs) == 1 else f"nodes {outputs}, concatenated"
    return "\n".join([*lines, f"  output: {joined}"])


def _cell_parts(graph: Graph) -> tuple[dict[Hashable, int], dict[Hashable, _Box], list[Link]]:
    """Each item's column, the boxes, and the links. An item with no box is a bend in a line."""
    column: dict[Hashable, int] = dict.fromkeys(range(graph.inputs), 0)
    boxes: dict[Hashable, _Box] = {
        state: _Box(_state_name(graph, state), INPUT, True) for state in range(graph.inputs)
    }
    links: dict[Link, None] = {}
    live = set(graph.live().edges())

    def connect(source: int, item: Hashable) -> None:
        # All lines that leave a state share one trunk.
        previous: Hashable = source
        for index in range(column[source] + 1, column[item]):
            column["bend", source, index] = index
            links[previous, ("bend", source, index)] = None
            previous = "bend", source, index
        links[previous, item] = None

    for target, node in enumerate(graph.nodes, graph.inputs):
        edges = [edge for edge in node if edge.operation != NONE]
        column[target] = 2 + max((column[edge.source] for edge in edges), default=0)
        boxes[target] = _Box(str(target), NODE, True, dashed=not edges)
        for index, edge in enumerate(edges):
            item, dead = (target, index), (target, edge) not in live
            fill = POOL if "pool" in edge.operation else CONVOLUTION
            fill = NODE if dead else PLAIN if edge.operation == SKIP else fill
            column[item], boxes[item] = column[target] - 1, _Box(edge.operation, fill, dashed=dead)
            connect(edge.source, item)
            links[item, target] = None
    column["output"] = 1 + max(column.values())
    boxes["output"] = _Box("concat" if len(graph.outputs) > 1 else "output", OUTPUT, True)
    for state in graph.outputs:
        connect(state, "output")
    return column, boxes, list(links)


def _cell_panel(title: str, graph: Graph) -> _Panel:
    column, boxes, links = _cell_parts(graph)
    columns = [[item for item in column if column[item] == i] for i in range(column["output"] + 1)]
    y = arrange(columns, links, {item: ROW if item in boxes else LANE for item in column})
    widths = [max((boxes[i].width for i in items if i in boxes), default=0) for items in columns]
    lefts = [sum(widths[:index]) + GAP * index for index in range(len(widths))]
    x = {item: lefts[index] + widths[index] / 2 for item, index in column.items()}
    half = {item: boxes[item].width / 2 if item in boxes else 0 for item in column}
    lines, heads = [], []
    for a, b in links:
        # Lines bend only in the gaps between columns, so that none crosses a box.
        end = lefts[column[b]] - 4
        start, tip = end + 4 - GAP, x[b] - half[b]
        middle = (start + end) / 2
        lines.append(
            f"M{x[a] + half[a]:.1f} {y[a]:.1f}H{start:.1f}C{middle:.1f} {y[a]:.1f} {middle:.1f}"
            f" {y[b]:.1f} {end:.1f} {y[b]:.1f}H{tip:.1f}"
        )
        if b in boxes:
            heads.append(f"M{tip:.1f} {y[b]:.1f}l-6 -3v6z")
    body = (
        f'<path d="{"".join(lines)}" fill="none" stroke="{LINE}" stroke-width="1.2"/>'
        f'<path d="{"".join(heads)}" fill="{LINE}"/>'
    ) + "".join(box.svg(x[item], y[item]) for item, box in boxes.items())
    return _Panel(title, body, lefts[-1] + widths[-1], max(y.values()) + ROW / 2)


def _stages_panel(stages: Stages) -> _Panel:
    """One row per stage, with its blocks in order."""
    parts, pitch = [], 90
    for row, blocks in enumerate(stages):
        y = ROW * (row + 0.5)
        boxes = [_Box(f"stage {row + 1}", INPUT, True)]
        boxes += [_Box(block_name(block), CONVOLUTION) for block in blocks]
        parts.append(f'<path d="M{pitch / 2} {y}h{pitch * len(blocks)}" stroke="{LINE}"/>')
        parts += [box.svg(pitch * (index + 0.5), y) for index, box in enumerate(boxes)]
    return _Panel(STAGES_TITLE, "".join(parts), pitch * 5, ROW * len(stages))


def _slice_panel(parts: list[tuple[str, int, int]]) -> _Panel:
    """One bar per block, filled by the share of its hidden channels that is kept."""
    rows, left, length = [], 80, 240
    for row, (name, kept, whole) in enumerate(parts):
        y, label = BOX * row, f"{kept} of {whole}" if kept else "left out"
        rows.append(
            f'<text y="{y + 12}" fill="{INK}">{name}</text>'
            f'<rect x="{left}" y="{y}" width="{length}" height="16" fill="{PLAIN}"/>'
            f'<rect x="{left}" y="{y}" width="{length * kept / max(whole, 1):.1f}" height="16"'
            f' fill="{CONVOLUTION}" stroke="{LINE}"/><text x="{left + length + 10}" y="{y + 12}"'
            f' fill="{INK if kept else FAINT}">{label}</text>'
        )
    return _Panel(SLICE_TITLE, "".join(rows), left + length + 110, BOX * len(parts))


def _choices_panel(space: Space, architecture: Architecture) -> _Panel:
    """One row per decision, with the option taken filled in."""
    labels = [_Box(label, INPUT, True) for label, _ in space.decisions]
    indent = max(box.width for box in labels) + GAP / 2
    parts, width = [], indent
    for row, taken in enumerate(space.encode(architecture)):
        left, y = indent, ROW * (row + 0.5)
        parts.append(labels[row].svg(labels[row].width / 2, y))
        for index, option in enumerate(space.decisions[row].options):
            box = _Box(option, CONVOLUTION) if index == taken else _Box(option, NODE, dashed=True)
            parts.append(box.svg(left + box.width / 2, y))
            left += box.width + 8
        width = max(width, left)
    return _Panel("Choices", "".join(parts), width, ROW * len(labels))
