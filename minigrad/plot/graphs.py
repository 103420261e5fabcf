"""The computation graph, with each node's value and gradient."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import FancyArrowPatch, FancyBboxPatch
from matplotlib.path import Path

from minigrad.autograd import Tensor, diagnose
from minigrad.autograd.gradients import graph_of, node_of
from minigrad.autograd.graph import Node
from minigrad.autograd.saving import SMALL
from minigrad.errors import SettingError
from minigrad.nn import Module
from minigrad.ops import plain
from minigrad.ops.operand import Unsaved
from minigrad.ops.outputs import Outputs
from minigrad.plot import canvas
from minigrad.plot.arranging import LANE, LINE, PADDING, Box, arrange

MAX_BOXES = 40
_FONT_SIZE = 14
_SLIDE = (12, 6.75)  # In inches.
_FILLS = {"leaf": "#fde8c8", "constant": "#eeeeee", "op": "#d9e8f7"}
_TYPE: dict[str, dict[str, Any]] = {"title": {"weight": "bold"}, "value": {}, "gradient": {"color": "#9c3d00"}}


def graph(output: Tensor, names: Mapping[str, Tensor] | Module | None = None, *, ax: Axes | None = None) -> Axes:
    """Draw how `output` was computed. After `backward()` the gradients show too. A long graph turns onto more rows.

    names: Tensors to label, by name, or a model, to label its parameters.
    """
    nodes = graph_of(output)
    if not nodes:
        raise diagnose.no_graph()
    inputs = [pair for node in nodes if node.parents for pair in zip(node.parents, node.inputs)]
    count = len(nodes) + sum(parent is None and value is not None for parent, value in inputs)
    if count > MAX_BOXES:
        raise SettingError(
            f"This graph has {count} nodes, and more than {MAX_BOXES} cannot be read. Draw a part of it."
        )
    named = dict(names.named_parameters() if isinstance(names, Module) else names or {})
    inches = _SLIDE if ax is None else np.divide(ax.get_window_extent().size, ax.figure.dpi)
    boxes, width, height = arrange(_boxes(nodes, named, plain(output)), tuple(72 * x / _FONT_SIZE for x in inches))

    ax = canvas.axes(ax, (width * _FONT_SIZE / 72 + 0.1, height * _FONT_SIZE / 72 + 0.1))
    ax.set(xlim=(0, width), ylim=(height, 0), aspect="equal")
    ax.set_axis_off()
    ax.figure.draw_without_rendering()  # type: ignore[union-attr]
    # One unit of the axes is one letter's height.
    font_size = ax.get_window_extent().width / ax.figure.dpi * 72 / width
    for box in boxes:
        for number in range(len(box.outputs)):
            _draw_edge(ax, box, number, font_size)
        _draw_box(ax, box, font_size)
    return ax


def _draw_box(ax: Axes, box: Box, font_size: float) -> None:
    left, top = box.x - box.width / 2, box.y - box.height / 2
    if box.lines:
        look: dict[str, Any] = {"facecolor": _FILLS[box.kind], "edgecolor": "0.3", "zorder": 2}
        ax.add_patch(FancyBboxPatch((left, top), box.width, box.height, "round,pad=0,rounding_size=0.5", **look))
    for row, (role, line) in enumerate(box.lines):
        font: dict[str, Any] = {"va": "center_baseline", "family": "monospace", "size": font_size, **_TYPE[role]}
        ax.text(left + PADDING, top + PADDING + (row + 0.5) * LINE, line, parse_math=False, **font)


def _draw_edge(ax: Axes, source: Box, number: int, font_size: float) -> None:
    """From side to side. Between two rows of the picture, it goes out beyond both and turns back."""
    (box, position), count = source.outputs[number], len(source.outputs)
    landing = box.port(position, len(box.inputs))
    start = source.x + source.direction * source.width / 2, source.port(number, count)
    end = box.x - box.direction * box.width / 2, landing
    leaving, arriving = source.x + source.direction * source.room / 2, box.x - box.direction * box.room / 2
    if source.direction == box.direction:
        arriving -= box.direction * 0.8 * bool(box.lines)  # A straight stretch for the arrowhead.
        middle = (leaving + arriving) / 2
        points = [start, (leaving, start[1]), (middle, start[1]), (middle, landing), (arriving, landing), end]
        path = Path(points, [Path.MOVETO, Path.LINETO, *[Path.CURVE4] * 3, Path.LINETO])
    else:
        side = source.direction
        turn = side * (max(side * leaving, side * arriving) + source.lane + LANE * (count - 1 - number))
        points = [start, (turn - side, start[1]), (turn, start[1]), (turn, start[1] + 1)]
        points += [(turn, landing - 1), (turn, landing), (turn - side, landing), end]
        path = Path(points, [Path.MOVETO, *[Path.LINETO, Path.CURVE3, Path.CURVE3] * 2, Path.LINETO])
    style = "-|>" if box.lines else "-"
    arrow = FancyArrowPatch(path=path, arrowstyle=style, mutation_scale=1.3 * font_size, color="0.3", lw=font_size / 10)
    ax.add_patch(arrow)


def _boxes(nodes: list[Node], named: Mapping[str, Tensor], result: Any) -> list[Box]:
    """Oldest first."""
    titles = {
        id(node_of(t) or plain(t)): " ".join(str(name).split())[:30]
        for name, t in named.items()
        if isinstance(t, Tensor)
    }
    values = {parent: x for node in nodes if node.parents for parent, x in zip(node.parents, node.inputs)}
    boxes: dict[Any, Box] = {}
    for node in nodes:
        name, inputs = titles.get(id(node)), []
        for parent, value in zip(node.parents, node.inputs) if node.parents else ():
            if parent is None and value is not None:
                boxes[object()] = constant = Box(_lines(titles.get(id(value)), value, None, ""), "constant")
                inputs.append(constant)
            elif parent is not None:
                inputs.append(boxes[parent])
        title = ": ".join(filter(None, [name, node.op.name])) if node.parents else name or "leaf"
        value = node.out if node.parents else values.get(node, result)
        boxes[node] = Box(_lines(title, value, node.grad, "= "), "op" if node.parents else "leaf", inputs)
    return list(boxes.values())


def _lines(title: str | None, value: Any, gradient: Any, sign: str) -> list[tuple[str, str]]:
    """Each line of a box, with its role. The numbers of the value and of the gradient line up in columns."""
    grids = {role: _cells(x) for role, x in (("value", value), ("gradient", gradient)) if x is not None}
    rows = [row for grid in grids.values() for row in grid if len(row) > 1 or len(grid) > 1]
    widths = [max(len(row[i]) for row in rows if i < len(row)) for i in range(max(map(len, rows), default=0))]
    heads = {"value": sign.rjust(5 if "gradient" in grids else 0), "gradient": "grad "}
    lines = [("title", title)] if title else []
    for role, grid in grids.items():
        for number, row in enumerate(grid):
            head = " " * len(heads[role]) if number else heads[role]
            lines.append((role, head + " ".join(cell.rjust(width) for cell, width in zip(row, widths or [0]))))
    return lines


def _cells(value: Any) -> list[list[str]]:
    if type(value) is Outputs:
        return [["several"]]
    shape = value if type(value) is tuple else np.shape(value)  # Backward leaves only the shape of a large array.
    long_axes = [size for size in shape if size != 1]
    if type(value) in (tuple, Unsaved) or not 0 < math.prod(shape) <= SMALL or len(long_axes) > 2:
        return [[f"shape {shape}"]]
    numbers = np.reshape(value, shape if len(shape) == 2 else long_axes if len(long_axes) == 2 else (1, -1))
    if max(numbers.shape) > 8:
        return [[f"shape {shape}"]]
    return [[f"{x + 0:.3g}" if abs(x) >= 0.1 else f"{x + 0:.2g}" for x in row] for row in numbers.tolist()]
