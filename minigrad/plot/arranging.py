"""Where the boxes of a graph go. Lengths are in heights of a letter, and y runs downwards."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field

import numpy as np

LETTER, LINE, PADDING, GAP = 0.64, 1.25, 0.45, 2.4
_SPACING = 0.9  # Between boxes in a column.
LANE = 0.9  # Between edges that turn together.


@dataclass(eq=False)
class Box:
    """A node or, with no text, a point that a long edge passes through, so that it crosses no box."""

    lines: list[tuple[str, str]]  # Each with its role.
    kind: str
    inputs: list[Box] = field(default_factory=list)
    outputs: list[tuple[Box, int]] = field(default_factory=list)  # Each reader and its input's position, top first.
    column: int = 0
    x: float = 0.0
    y: float = 0.0
    room: float = 0.0  # The width of its column.
    lane: float = 0.0  # How far beyond that its lowest edge goes, to turn onto the next row.
    direction: int = 1  # 1 in a row that is read from left to right, and -1 in one that comes back.

    def port(self, position: int, count: int) -> float:
        """The y at which one of `count` edges meets a side."""
        return self.y + (position + 0.5 - count / 2) * min(1.2, self.height / count)

    @property
    def width(self) -> float:
        return LETTER * max(len(line) for _, line in self.lines) + 2 * PADDING if self.lines else 0

    @property
    def height(self) -> float:
        return LINE * len(self.lines) + 2 * PADDING if self.lines else 0


def arrange(boxes: list[Box], slide: tuple[float, ...]) -> tuple[list[Box], float, float]:
    """Place the boxes, in as many rows as it takes to fit a slide of this size. Returns all, and the size."""
    columns = _columns(boxes)
    rows = _best_rows(columns, slide)
    width, height = _size(rows)
    bottom = height - GAP / 4
    for number, row in reversed(list(enumerate(rows))):  # From the result backwards, so that readers are in place.
        direction, tallest = (-1) ** number, max(map(_height, row))
        x = GAP / 2 + _turns(rows, -1) if direction > 0 else width - GAP / 2 - _turns(rows, 1)
        for column in row:
            room = max(box.width for box in column)
            for box in column:
                box.x, box.room, box.direction = x + direction * room / 2, room, direction
            x += direction * _width(column)
        for column in reversed(row):
            _stack(column, bottom - tallest, bottom, is_last=column is row[-1])
        bottom -= tallest + GAP / 2
    return [box for column in columns for box in column], width, height


def _columns(boxes: list[Box]) -> list[list[Box]]:
    """Each box goes just before the first that reads it. A longer edge gets a point of its own in each column."""
    for box in reversed(boxes):
        for source in box.inputs:
            source.column = min(source.column, box.column - 1)
    columns: list[list[Box]] = [[] for _ in range(1 - min(box.column for box in boxes))]
    for box in boxes:
        columns[-box.column].append(box)
    for column, earlier in itertools.pairwise(columns):
        for box in column:
            for position, source in enumerate(box.inputs):
                if source.column < box.column - 1:
                    box.inputs[position] = Box([], "", [source], column=box.column - 1)
                    earlier.append(box.inputs[position])
                box.inputs[position].outputs.append((box, position))
    return columns[::-1]


def _stack(column: list[Box], top: float, bottom: float, is_last: bool) -> None:
    """Put a column's boxes in the order of their readers, and as level with them as there is room for."""

    def landing(edge: tuple[Box, int]) -> float:
        return edge[0].port(edge[1], len(edge[0].inputs))

    wishes = {box: np.mean([*map(landing, box.outputs)] or [0]) for box in column}
    column.sort(key=wishes.__getitem__)
    packed = np.array([top + _height(column[: i + 1]) - box.height / 2 for i, box in enumerate(column)])
    slack = bottom - top - _height(column)
    shifts = np.full(len(column), slack / 2) if is_last else np.clip([wishes[box] for box in column] - packed, 0, slack)
    # Boxes stay apart as long as each moves down at least as far as the one above it.
    shifts = (np.maximum.accumulate(shifts) + np.minimum.accumulate(shifts[::-1])[::-1]) / 2
    for i, box in enumerate(column):
        box.outputs.sort(key=landing)
        box.y, box.lane = packed[i] + shifts[i], LANE * (2 + _edges(column[i + 1 :]))


def _best_rows(columns: list[list[Box]], slide: tuple[float, ...]) -> list[list[list[Box]]]:
    """Try every way to cut the columns into up to three rows, of at least two columns each."""

    def cost(rows: list[list[list[Box]]]) -> float:
        """How much the picture must shrink. Each edge that must turn counts against it too."""
        width, height = _size(rows)
        return max(1, width / slide[0], height / slide[1]) * (1 + 0.05 * sum(_edges(row[-1]) for row in rows[:-1]))

    cuts = (each for count in range(3) for each in itertools.combinations(range(1, len(columns)), count))
    ways = ([columns[a:b] for a, b in itertools.pairwise([0, *each, None])] for each in cuts)
    return min((rows for rows in ways if len(rows) == 1 or min(map(len, rows)) > 1), key=cost)


def _edges(column: list[Box]) -> int:
    return sum(len(box.outputs) for box in column)


def _width(column: list[Box]) -> float:
    """With the gap after it. Many edges need a wider gap, or they would run too steeply to be told apart."""
    return max(box.width for box in column) + GAP * max(1, _edges(column) / 3)


def _height(column: list[Box]) -> float:
    return sum(box.height + _SPACING for box in column) - _SPACING


def _turns(rows: list[list[list[Box]]], side: int) -> float:
    """The room for edges to turn in, on the right (1) or the left (-1)."""
    return max((LANE * _edges(row[-1]) for row in rows[side < 0 : -1 : 2]), default=0)


def _size(rows: list[list[list[Box]]]) -> tuple[float, float]:
    width = max(sum(map(_width, row)) for row in rows)
    return width + _turns(rows, 1) + _turns(rows, -1), sum(max(map(_height, row)) + GAP / 2 for row in rows)
