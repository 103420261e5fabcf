"""Writing a group as a loop nest, whose last axis goes a vector at a time. A matrix product goes a tile at a time."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np

from minigrad.arrays import Shape
from minigrad.compiler.native import machine, ufuncs
from minigrad.compiler.native.code import BOOL, Cell, Routine, Value, joined
from minigrad.compiler.native.fusion import Group
from minigrad.compiler.native.layout import Layout
from minigrad.compiler.native.places import Locator, Place, Position, Spot, arranged, blocks, lanes_for
from minigrad.compiler.native.tasks import SMALL, Map, Product, Reduce, Require, Store
from minigrad.compiler.program import Variable
from minigrad.ops.sums import LONG_SUM


class Nest:
    def __init__(self, code: Routine, group: Group, layout: Layout, locate: Locator) -> None:
        self.code, self.group, self.shape = code, group, group.shape or ()
        self.place_of = functools.partial(Place, code, locate, layout)
        self.tasks = [task for task in group.tasks if type(task) is not Product]
        loaded = [operand for task in self.tasks for operand in task.operands if operand not in group.in_registers]
        self.kept = [root for root in group.in_registers if root in group.stored]
        self.written = [*self.kept, *(task.part for task in self.tasks if type(task) in (Reduce, Store))]
        self.places = {each: self.place_of(each, len(self.shape)) for each in dict.fromkeys(loaded + self.written)}
        self.totals: dict[Reduce, _Total] = {}

    def write(self) -> None:
        if type(first := self.group.tasks[0]) is Product:
            left, right = (self.place_of(operand, len(self.shape) + 1) for operand in first.operands)
            for spot, value in _product(left, right, self.shape, first.operands[0].shape[-2]):
                self._write_tasks(spot, {first.out: value})
        else:
            places = self.places
            # Where an index repeats in an assignment, the last value in C order must be written last.
            in_order = any(
                type(task) is Store and not task.is_added and places[task.part].shifts for task in self.tasks
            )
            self.shape = arranged(self.shape, list(places.values()), [places[each] for each in self.written], in_order)
            self.lanes = self._choose_lanes()
            self._write_axes((), self.shape[-1])

    def _choose_lanes(self) -> int:
        maps = [task for task in self.tasks if type(task) is Map]
        # Of a product of many numbers, one lane's share could overflow though the whole does not.
        has_product = any(type(task) is Reduce and task.function is np.multiply for task in self.tasks)
        if has_product or any(task.function in ufuncs.ONE_AT_A_TIME for task in maps):
            return 1
        dtypes = [place.dtype for place in self.places.values()] + [task.out.dtype for task in maps]
        lanes = machine.CPU.vector_bytes // max(dtypes, key=lambda dtype: (dtype.kind == "f", dtype.itemsize)).itemsize
        if any(place.is_scattered() for place in self.places.values()):
            return min(lanes, 8, lanes_for(self.shape[-1]))
        # A short row goes whole, so that it needs no loop and its running totals can stay in registers.
        return lanes_for(self.shape[-1]) if self.shape[-1] <= 2 * lanes else lanes

    def _write_axes(self, positions: tuple[Position, ...], count: int) -> None:
        """The loops over the axes that have no position yet."""
        depth = len(positions)
        starting = [task for task in self.tasks if type(task) is Reduce and self._depth_of(task) == depth]
        for task in starting:
            self.totals[task] = _Total(task, self.code, self.lanes)
        if depth == len(self.shape):
            self._write_tasks(Spot(positions, count, self.lanes), {})
        else:
            is_last = depth == len(self.shape) - 1
            # With constant positions, small arrays can live in registers.
            is_unrolled = math.prod(self.shape) <= SMALL and len(self.tasks) * math.prod(self.shape[:-1]) <= 4 * SMALL
            for position, size in blocks(self.code, self.shape[depth], self.lanes if is_last else 1, is_unrolled):
                self._write_axes((*positions, position), size if is_last else count)
        for task in starting:
            self._finish(task, positions, count)

    def _depth_of(self, task: Reduce) -> int:
        """How many loops are around those that all add into the same vector."""
        strides, depth = self.places[task.part].strides, len(self.shape)
        while depth and (not strides[depth - 1] or (depth == len(self.shape) and self.shape[-1] <= self.lanes)):
            depth -= 1
        return depth

    def _finish(self, task: Reduce, positions: tuple[Position, ...], count: int) -> None:
        place, total = self.places[task.part], self.totals[task]
        value = total.result(across_lanes=not place.strides[-1])
        whole = (*positions, *[Position(None, 0)] * (len(self.shape) - len(positions)))
        spot = Spot(whole, min(count, value.lanes), value.lanes)
        before = value.like(task.initial)
        # The loops around this one may come back to the same elements. Only their first visit starts afresh.
        returning = [position for position, stride in zip(positions, place.strides) if not stride]
        if any(offset for _, offset in returning):
            before = place.load(spot)
        elif counters := [counter for counter, _ in returning if counter]:
            before = before.where(functools.reduce(operator.or_, counters).equals(0), place.load(spot))
        place.store(spot, total.combine(before, value))

    def _write_tasks(self, spot: Spot, values: dict[Variable, Value]) -> None:
        def value_of(operand: Variable) -> Value:
            if operand not in values:
                values[operand] = self.places[operand].load(spot)
            return values[operand]

        for task in self.tasks:
            operands = list(map(value_of, task.operands))
            if type(task) is Map:
                values[task.out] = ufuncs.applied(task.function, [*map(Value.cast, operands, task.dtypes)], spot.count)
            elif type(task) is Require:
                self.code.require(operands[0].cast(BOOL).first(spot.count))
            elif type(task) is Reduce:
                self.totals[task].take_in(operands[0].cast(task.out.dtype), spot.count)
            else:
                self.places[task.part].store(spot, operands[0].cast(task.out.dtype), task.is_added)
        for root in self.kept:  # Last, as a new carry may be written over the old one.
            self.places[root].store(spot, values[root])


class _Total:
    """A reduction in progress, with a running result in each lane."""

    def __init__(self, task: Reduce, code: Routine, lanes: int) -> None:
        self.combine = ufuncs.our_form(task.function, task.out.dtype)
        self.identity = code.constant(ufuncs.identity(task.function, task.out.dtype), task.out.dtype, lanes)
        self.running = Cell(self.identity)
        # A long sum in float64 also adds up what rounding drops. One in float32 has been given a float64 result.
        (terms,) = task.operands
        is_long = task.function is np.add and terms.dtype == float and terms.size > task.out.size * LONG_SUM
        self.lost = Cell(self.identity) if is_long and task.out.dtype == float else None

    def take_in(self, term: Value, count: int) -> None:
        term = term.padded(count, self.identity)
        before = self.running.get()
        self.running.set(after := self.combine(before, term))
        if self.lost:
            taken = after - before
            self.lost.set(self.lost.get() + ((before - (after - taken)) + (term - taken)))

    def result(self, across_lanes: bool) -> Value:
        value = self.running.get()
        if self.lost:
            lost = self.lost.get()
            value += lost.where(lost.equals(lost), 0)  # An infinite total makes it NaN.
        return value.across_lanes(self.combine) if across_lanes else value


Rows: TypeAlias = Iterator[tuple[Spot, Value]]


def _product(left: Place, right: Place, shape: Shape, inner: int, batch: tuple[Position, ...] = ()) -> Rows:
    """Yields each piece of a row of the result. The factors' last axes are (row, inner, column)."""
    if len(batch) < len(shape) - 2:
        for position, _ in blocks(left.code, shape[len(batch)], 1):
            yield from _product(left, right, shape, inner, (*batch, position))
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
