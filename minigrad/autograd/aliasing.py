"""Whether NumPy would give a view or a copy. The answer comes from ops, shapes and axis order, never from addresses."""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from minigrad import tree
from minigrad.arrays import Array, Function, Settings, Shape
from minigrad.ops import complex_parts, guard, index, shape
from minigrad.ops.op import Op


class Alias(enum.Enum):
    """How a result is tied to the Tensor that it was cut from."""

    WRITABLE = enum.auto()  # An ordinary view.
    READ_ONLY = enum.auto()  # A view that repeats elements, or has only one part of each complex one.
    SNAPSHOT = enum.auto()  # Such as one element, which NumPy copies and PyTorch does not. A write is refused.
    COPY = enum.auto()
    DOUBTFUL = enum.auto()  # A copy, but only because the base is not in C order, which its owner may not know.


@dataclass(slots=True, eq=False)
class Link:
    """One op on the way from a base to a view."""

    op: Op
    settings: Settings
    before: Link | None

    def from_the_base(self) -> list[Link]:
        links = [self]
        while links[-1].before is not None:
            links.append(links[-1].before)
        return links[::-1]

    def taken_on(self, array: Array, prepared: Function = lambda settings: settings) -> Array:
        """What NumPy gives for all the links so far."""
        for link in self.from_the_base():
            forward = _AS_IN_NUMPY.get(link.op, getattr(link.op.forward, "function", link.op.forward))
            array = guard.call(forward, [array], prepared(link.settings))
        return array

    def gives_a_view_of(self, array: Array) -> bool:
        # For this question, any position will do in place of one that is a stand-in.
        result = self.taken_on(array, partial(tree.mapped, lambda value: getattr(value, "example", value)))
        return result is array or result.base is array

    def positions(self, base_shape: Shape) -> Array:
        """Follow the links on an array of flat indices, to find which elements of the base the view covers."""
        return self.taken_on(np.arange(math.prod(base_shape)).reshape(base_shape))


def of(link: Link, inherited: Alias, base: Array, source_shape: Shape, out: Array) -> Alias:
    """The tie between a base and `out`, given the tie of the view that the last link starts from."""
    if inherited is Alias.SNAPSHOT or not out.size or isinstance(base, np.generic):
        return Alias.COPY
    if isinstance(out, np.generic):
        return Alias.SNAPSHOT
    if link.op in (shape.broadcast_to, complex_parts.real, complex_parts.imag):
        return Alias.READ_ONLY
    if link.op is index.getitem:
        return Alias.COPY if index.has_arrays(link.settings["index"]) else inherited
    if link.op in _ALWAYS_VIEWS or (link.op is shape.reshape and _long_axes(source_shape) == _long_axes(out.shape)):
        return inherited

    # Whether a reshape copies depends on the order of the axes in memory. An empty array in that order will tell.
    is_in_c_order = base.ndim < 2 or base.flags.c_contiguous
    if is_in_c_order and link.before is None and link.op.built_in:
        return inherited
    if link.gives_a_view_of(np.empty_like(base, bool)):
        return inherited
    return Alias.DOUBTFUL if not is_in_c_order and link.gives_a_view_of(np.empty(base.shape, bool)) else Alias.COPY


def _long_axes(sizes: Shape) -> list[int]:
    return [size for size in sizes if size != 1]


_ALWAYS_VIEWS = (index.getitem, index.last_diagonal, shape.transpose, shape.flip)
# Our versions of these copy where that saves memory or time.
_AS_IN_NUMPY: dict[Op, Any] = {index.getitem: lambda x, index: x[index], shape.broadcast_to: np.broadcast_to}
