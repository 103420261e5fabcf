"""How a loop nest reaches the elements of an array, a vector's worth at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from minigrad.arrays import Shape
from minigrad.compiler.native.code import INDEX, Routine, Value, joined
from minigrad.compiler.native.layout import Layout
from minigrad.compiler.native.tasks import SMALL
from minigrad.compiler.program import Variable

Locator: TypeAlias = Callable[[Variable], str]  # Gives the pointer to a root's memory.


class Position(NamedTuple):
    """How far a nest is along one axis: a loop's counter, if there is a loop, plus a constant."""

    counter: Value | None
    offset: int

    def plus(self, distance: int) -> Position:
        return Position(self.counter, self.offset + distance)


class Spot(NamedTuple):
    """The elements in hand: `count` of them along the last axis, in a vector that has `lanes`."""

    positions: tuple[Position, ...]
    count: int  # type: ignore[assignment]
    lanes: int

    def lane(self, lane: int) -> tuple[Position, ...]:
        return (*self.positions[:-1], self.positions[-1].plus(lane))


def blocks(code: Routine, length: int, size: int, is_unrolled: bool = False) -> Iterator[tuple[Position, int]]:
    """The start and size of each block along an axis. The code that the caller writes for one may land in a loop."""
    whole = 0 if is_unrolled or length < 2 * size else length // size * size
    if whole:
        with code.loop(whole, size) as counter:
            yield Position(counter, 0), size
    for start in range(whole, length, size):
        yield Position(None, start), min(size, length - start)


def lanes_for(count: int) -> int:
    return 1 << (count - 1).bit_length()


class Place:
    def __init__(self, code: Routine, locate: Locator, layout: Layout, variable: Variable, ndim: int) -> None:
        self.code, self.dtype = code, variable.dtype
        self.strides = layout.strides(variable, ndim)
        self.pointer = code.moved(locate(layout.root(variable)), self.dtype, layout.offset(variable))
        self.root_size = layout.root(variable).size
        self.shifts: list[tuple[Place, int]] = []
        for indices, distance in layout.shifts(variable):
            place = Place(code, locate, layout, indices, ndim)
            if any(place.strides):
                self.shifts.append((place, distance))
            else:  # It is the same all through the nest.
                self.pointer = code.moved(self.pointer, self.dtype, code.load(place.pointer, INDEX) * distance)

    def with_indices(self) -> list[Place]:
        return [self, *(place for place, _ in self.shifts)]

    def is_scattered(self, axis: int = -1) -> bool:
        """Whether the elements along an axis are neither side by side nor all the same one."""
        return self.strides[axis] not in (0, 1) or any(place.strides[axis] for place, _ in self.shifts)

    def address(self, positions: Sequence[Position]) -> str:
        code, pointer, constant = self.code, self.pointer, 0
        for (counter, offset), stride in zip(positions, self.strides):
            constant += offset * stride
            if counter and stride:
                pointer = code.moved(pointer, self.dtype, counter if stride == 1 else counter * stride)
        for place, distance in self.shifts:
            pointer = code.moved(pointer, self.dtype, code.load(place.address(positions), INDEX) * distance)
        return code.moved(pointer, self.dtype, constant)

    def load(self, spot: Spot) -> Value:
        if self.is_scattered():
            numbers = [self.code.load(self.address(spot.lane(i)), self.dtype) for i in range(spot.count)]
            return joined(numbers, spot.lanes)
        if self.strides[-1]:
            return self.code.load(self.address(spot.positions), self.dtype, spot.count).first(spot.count, spot.lanes)
        return self.code.load(self.address(spot.positions), self.dtype).picked([0] * spot.lanes)

    def store(self, spot: Spot, value: Value, is_added: bool = False) -> None:
        # LLVM 22 can put several vectors together in the wrong order when it moves a small array into registers.
        is_small_part = spot.count < self.root_size <= SMALL
        if self.is_scattered() or not self.strides[-1] or is_small_part:  # One after another, as an index may repeat.
            pieces = [(spot.lane(i), value.picked([i])) for i in range(spot.count)]
        else:
            pieces = [(spot.positions, value.first(spot.count))]
        for positions, piece in pieces:
            address = self.address(positions)
            self.code.store(address, self.code.load(address, self.dtype, piece.lanes) + piece if is_added else piece)


def arranged(shape: Shape, places: Sequence[Place], written: Sequence[Place], in_order: bool) -> Shape:
    """Reorder and merge a nest's axes, so that the last suits vectors best. The places' strides change to match."""
    every = [each for place in places for each in place.with_indices()]

    def spread(axis: int) -> Any:
        moving = [abs(each.strides[axis]) for each in every if each.strides[axis]]
        scattered = sum(place.is_scattered(axis) for place in (*places, *written))
        return scattered, np.mean(moving) if moving else 0

    axes: list[int] = []
    sizes: list[int] = []
    long_axes = [axis for axis, size in enumerate(shape) if size > 1]
    for axis in sorted(long_axes, key=spread, reverse=True) if len(long_axes) > 1 and not in_order else long_axes:
        if axes and all(each.strides[axes[-1]] == each.strides[axis] * shape[axis] for each in every):
            axes[-1], sizes[-1] = axis, sizes[-1] * shape[axis]
        else:
            axes.append(axis)
            sizes.append(shape[axis])
    for each in every:
        each.strides = tuple([each.strides[axis] for axis in axes]) or (0,)
    return tuple(sizes) or (1,)
