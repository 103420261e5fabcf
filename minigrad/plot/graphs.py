"""The computation graph, from left to right, with each node's value and gradient."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from minigrad.autograd import Tensor, diagnose
from minigrad.autograd.gradients import graph_of, node_of
from minigrad.autograd.graph import Node
from minigrad.errors import SettingError
from minigrad.nn import Module
from minigrad.ops import plain
from minigrad.ops.operand import Unsaved
from minigrad.plot import canvas

MAX_BOXES = 40
_FONT_SIZE, _CHARACTER, _GAP, _ROW = 9, 0.076, 0.55, 0.85  # The last three are in inches.
_COLOURS = {"leaf": "#fde8c8", "constant": "#eeeeee", "op": "#d9e8f7"}


@dataclass(eq=False)
class _Box:
    """A node or, with no text, a point that a long edge passes through, so that it crosses no box."""

    lines: list[str]
    kind: str
    inputs: list["_Box"] = field(default_factory=list)
    column: int = 0
    y: float = 0.0


def graph(output: Tensor, names: Mapping[str, Tensor] | Module | None = None, *, ax: Axes | None = None) -> Axes:
    """Draw how `output` was computed. After `backward()` the gradients show too.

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
    columns = _arranged(_boxes(nodes, named))

    widths = [_CHARACTER * max(len(line) for box in column for line in box.lines or [""]) + 0.12 for column in columns]
    centres = np.cumsum(np.add(widths, _GAP)) - np.divide(widths, 2) - _GAP / 2
    heights = [box.y for column in columns for box in column]
    width, bottom, top = sum(widths) + _GAP * len(columns), min(heights) - _ROW / 2, max(heights) + _ROW / 2
    ax = canvas.axes(ax, (width + 0.1, top - bottom + 0.1))
    ax.set(xlim=(0, width), ylim=(bottom, top))
    ax.set_axis_off()
    ax.figure.draw_without_rendering()  # type: ignore[union-attr]
    room = np.divide(ax.get_window_extent().size, ax.figure.dpi)
    scale = min(1.0, room[0] / width, room[1] / (top - bottom))

    for box in (box for column in columns for box in column):
        x, half = centres[box.column], widths[box.column] / 2
        for source in box.inputs:
            start = (centres[source.column] + widths[source.column] / 2, source.y)
            arrow = {"arrowstyle": "-|>" if box.lines else "-", "color": "0.4", "shrinkA": 0, "shrinkB": 0}
            ax.annotate("", (x - half, box.y), start, arrowprops=arrow | {"mutation_scale": 10 * scale})
        if not box.lines:
            ax.plot([x - half, x + half], [box.y, box.y], color="0.4", linewidth=1)
            continue
        text = "\n".join(line.center(round((widths[box.column] - 0.12) / _CHARACTER)) for line in box.lines)
        frame = {"boxstyle": "round,pad=0.4", "facecolor": _COLOURS[box.kind], "edgecolor": "0.4"}
        style: dict[str, Any] = {"ha": "center", "va": "center", "family": "monospace", "size": _FONT_SIZE * scale}
        ax.text(x, box.y, text, bbox=frame, parse_math=False, **style)
    return ax


def _boxes(nodes: list[Node], named: Mapping[str, Tensor]) -> list[_Box]:
    """Oldest first."""
    titles = {
        id(node_of(t) or plain(t)): " ".join(str(name).split())[:30]
        for name, t in named.items()
        if isinstance(t, Tensor)
    }
    values = {parent: x for node in nodes if node.parents for parent, x in zip(node.parents, node.inputs)}
    boxes: dict[Any, _Box] = {}
    for node in nodes:
        name, inputs = titles.get(id(node)), []
        for parent, value in zip(node.parents, node.inputs) if node.parents else ():
            if parent is None and value is not None:
                title = [titles[id(value)]] if id(value) in titles else []
                boxes[object()] = constant = _Box([*title, _shown(value)], "constant")
                inputs.append(constant)
            elif parent is not None:
                inputs.append(boxes[parent])
        title = [": ".join(filter(None, [name, node.op.name])) if node.parents else name or "leaf"]
        value = node.out if node.parents else values.get(node)
        lines = title + [f"{what} {_shown(x)}" for what, x in (("=", value), ("grad", node.grad)) if x is not None]
        boxes[node] = _Box(lines, "op" if node.parents else "leaf", inputs)
    return list(boxes.values())


def _shown(value: Any) -> str:
    shape = value if type(value) is tuple else np.shape(value)  # Backward leaves only the shape of a large array.
    if type(value) in (tuple, Unsaved) or math.prod(shape) > 4:
        return f"shape {shape}"
    numbers = ", ".join(f"{number:.3g}" for number in np.ravel(value).tolist())
    return numbers if math.prod(shape) == 1 else f"[{numbers}]"


def _arranged(boxes: list[_Box]) -> list[list[_Box]]:
    """Each box goes just left of the first that reads it, and as level with its readers as there is room for."""
    for box in reversed(boxes):
        for source in box.inputs:
            source.column = min(source.column, box.column - 1)
    first = min(box.column for box in boxes)
    columns: list[list[_Box]] = [[] for _ in range(1 - first)]
    for box in boxes:
        box.column -= first
        columns[box.column].append(box)

    for index in range(len(columns) - 1, 0, -1):
        wishes: dict[_Box, list[float]] = defaultdict(list)
        passing: dict[_Box, _Box] = {}
        for box in columns[index]:
            for position, source in enumerate(box.inputs):
                if source.column < index - 1:
                    box.inputs[position] = source = passing.setdefault(source, _Box([], "", [source], index - 1))
                wishes[source].append(box.y - _ROW * (position - (len(box.inputs) - 1) / 2))
        column = columns[index - 1] = sorted(wishes, key=lambda box: -np.mean(wishes[box]))
        for above, box in zip([None, *column], column):
            box.y = min(float(np.mean(wishes[box])), math.inf if above is None else above.y - _ROW)
    return columns
