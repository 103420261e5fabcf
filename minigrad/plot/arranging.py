"""Where the boxes of a graph go. Lengths are in heights of a letter, and y runs downwards."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

LETTER, LINE, PADDING, GAP = 0.64, 1.25, 0.45, 2.4
_SPACING = 0.9  # Between boxes in a column.
_LANE = 0.9  # Between edges that turn together.
_WIDEST = 2.4  # Width over height. Anything wider would be a strip across a slide.


@dataclass(eq=False)
class Box:
    """A node or, with no text, a point that a long edge passes through, so that it crosses no box."""

    lines: list[tuple[str, str]]  # Each with its role.
    kind: str
    inputs: list[Box] = field(default_factory=list)
    column: int = 0
    x: float = 0.0
    y: float = 0.0
    room: float = 0.0  # The width of its column.
    lane: float = 0.0  # How far beyond that an edge from it goes, to turn onto the next row.
    direction: int = 1  # 1 in a row that is read from left to right, and -1 in one that comes back.

    @property
    def width(self) -> float:
        return LETTER * max(len(line) for _, line in self.lines) + 2 * PADDING if self.lines else 0

    @property
    def height(self) -> float:
        return LINE * len(self.lines) + 2 * PADDING if self.lines else 0


def arrange(boxes: list[Box], slide: tuple[float, ...]) -> tuple[list[Box], float, float]:
    """Place the boxes, in as many rows as make them largest on a slide of this shape. Returns all, and the size."""
    columns = _columns(boxes)
    rows = _best_rows(columns, slide)
    width, height = _size(rows)
    top = (max(height, width / _WIDEST) - height) / 2 + GAP / 4
    for number, row in enumerate(rows):
        direction, (highest, lowest) = (-1) ** number, _extent(row)
        x = GAP / 2 + _turns(rows, -1) if direction > 0 else width - GAP / 2 - _turns(rows, 1)
        for column in row:
            room = max(box.width for box in column)
            for box in column:
                box.x, box.y, box.room, box.direction = x + direction * room / 2, box.y - highest + top, room, direction
            x += direction * (room + GAP)
        for lane, box in enumerate(reversed(row[-1])):
            box.lane = _LANE * (lane + 2)
        top += lowest - highest + GAP / 2
    return [box for column in columns for box in column], width, max(height, width / _WIDEST)


def _columns(boxes: list[Box]) -> list[list[Box]]:
    """Each box goes just before the first that reads it, and as level with its readers as there is room for."""
    for box in reversed(boxes):
        for source in box.inputs:
            source.column = min(source.column, box.column - 1)
    first = min(box.column for box in boxes)
    columns: list[list[Box]] = [[] for _ in range(1 - first)]
    for box in boxes:
        box.column -= first
        columns[box.column].append(box)

    for index in range(len(columns) - 1, 0, -1):
        wishes: dict[Box, list[float]] = defaultdict(list)
        passing: dict[Box, Box] = {}
        for box in columns[index]:
            for position, source in enumerate(box.inputs):
                if source.column < index - 1:
                    box.inputs[position] = source = passing.setdefault(source, Box([], "", [source], index - 1))
                wishes[source].append(box.y + position / 100)
        column = columns[index - 1] = sorted(wishes, key=lambda box: np.mean(wishes[box]))
        edge = 0.0
        for box in column:
            box.y, edge = edge + box.height / 2, edge + box.height + _SPACING
        for box in column:  # Each column is centred on the same line, which keeps the picture low.
            box.y -= (edge - _SPACING) / 2
    return columns


def _best_rows(columns: list[list[Box]], slide: tuple[float, ...]) -> list[list[list[Box]]]:
    """Try every way to cut the columns into up to three rows. Each edge that must turn counts against a way."""

    def cost(rows: list[list[list[Box]]]) -> float:
        width, height = _size(rows)
        return max(width / slide[0], height / slide[1]) * (1 + 0.05 * sum(len(row[-1]) for row in rows[:-1]))

    cuts = (each for count in range(3) for each in itertools.combinations(range(1, len(columns)), count))
    return min(([columns[a:b] for a, b in itertools.pairwise([0, *each, None])] for each in cuts), key=cost)


def _turns(rows: list[list[list[Box]]], side: int) -> float:
    """The room for edges to turn in, on the right (1) or the left (-1)."""
    return max((_LANE * len(row[-1]) for row in rows[side < 0 : -1 : 2]), default=0)


def _extent(row: list[list[Box]]) -> tuple[float, float]:
    edges = [box.y + side * box.height / 2 for column in row for box in column for side in (-1, 1)]
    return min(edges), max(edges)


def _size(rows: list[list[list[Box]]]) -> tuple[float, float]:
    width = max(sum(max(box.width for box in column) + GAP for column in row) for row in rows)
    turns = _turns(rows, 1) + _turns(rows, -1)
    return width + turns, math.fsum(lowest - highest + GAP / 2 for highest, lowest in map(_extent, rows))
