"""A matrix product, a tile at a time. Each tile is added up in registers, and then handed to the tasks that follow."""

import math
import operator
from collections.abc import Iterator
from typing import Any, TypeAlias

from minigrad.arrays import Shape
from minigrad.compiler.native import machine
from minigrad.compiler.native.code import Cell, Value, joined
from minigrad.compiler.native.places import Place, Position, Spot, blocks, lanes_for

Rows: TypeAlias = Iterator[tuple[Spot, Value]]


def product(left: Place, right: Place, shape: Shape, inner: int, batch: tuple[Position, ...] = ()) -> Rows:
    """Yields each piece of a row of the result. The factors' last axes are (row, inner, column)."""
    if len(batch) < len(shape) - 2:
        for position, _ in blocks(left.code, shape[len(batch)], 1):
            yield from product(left, right, shape, inner, (*batch, position))
    else:
        tiles = _along_rows if right.strides[-1] == 1 else _along_the_inner_axis
        yield from tiles(left, right, batch, shape[-2], shape[-1], inner)


def _even_share(length: int, most: int) -> int:
    return math.ceil(length / math.ceil(length / most))


def _along_rows(left: Place, right: Place, batch: Any, rows: int, columns: int, inner: int) -> Rows:
    """A tile is a few rows by two vectors. Each number from the left scales a piece of a row from the right."""
    code, vector_bytes = left.code, machine.CPU.vector_bytes
    height = _even_share(rows, 8 if vector_bytes == 64 else 6)  # As many as there are registers for.
    for column, width in blocks(code, columns, 2 * vector_bytes // left.dtype.itemsize):
        lanes = lanes_for(width)
        for top, count in blocks(code, rows, height):
            tile = {top.plus(i): Cell(code.constant(0, left.dtype, lanes)) for i in range(count)}
            for k, _ in blocks(code, inner, 1):
                factors = right.load(Spot((*batch, top, k, column), width, lanes))
                for row, total in tile.items():
                    total.set(left.load(Spot((*batch, row, k, column), width, lanes)).times_plus(factors, total.get()))
            for row, total in tile.items():
                yield Spot((*batch, row, column), width, lanes), total.get()


def _along_the_inner_axis(left: Place, right: Place, batch: Any, rows: int, columns: int, inner: int) -> Rows:
    """For long rows times long columns. Each element of a tile has a vector, whose lanes are summed at the end."""
    code, vector_bytes = left.code, machine.CPU.vector_bytes
    lanes, side = vector_bytes // left.dtype.itemsize, 5 if vector_bytes == 64 else 3

    def load(place: Place, row: Position, k: Position, column: Position, count: int) -> Value:
        numbers = code.load(place.address((*batch, row, k, column)), place.dtype, count)
        return numbers.first(count, lanes).padded(count, 0)

    for first, width in blocks(code, columns, _even_share(columns, side)):
        for top, height in blocks(code, rows, _even_share(rows, 4)):
            tile = [[Cell(code.constant(0, left.dtype, lanes)) for _ in range(width)] for _ in range(height)]
            for k, count in blocks(code, inner, lanes):
                factors = [load(right, top, k, first.plus(j), count) for j in range(width)]
                for i, totals in enumerate(tile):
                    row = load(left, top.plus(i), k, first, count)
                    for factor, total in zip(factors, totals):
                        total.set(row.times_plus(factor, total.get()))
            for i, totals in enumerate(tile):
                sums = joined([total.get().across_lanes(operator.add) for total in totals], lanes_for(width))
                yield Spot((*batch, top.plus(i), first), width, sums.lanes), sums
