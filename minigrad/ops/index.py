"""Indexing and assignment. Gathering and scattering are each other's gradient."""

import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from minigrad.arrays import Array, Shape
from minigrad.errors import ShapeError
from minigrad.ops.elementwise import keep
from minigrad.ops.op import op
from minigrad.ops.operand import Operand, as_array, plain
from minigrad.ops.registry import implements
from minigrad.ops.shape import along, copy, moveaxis
from minigrad.ops.stand_in import StandIn

Index: TypeAlias = tuple[Any, ...]

_BASIC = frozenset([int, slice, type(None), type(Ellipsis)])
# Up to this length a stable sort costs no more, so compiled code and eager code can agree on which tie goes where.
SHORT_SORT = 32


class SparseGradient:
    """A gradient that is zero outside `index`."""

    __slots__ = ("index", "values")

    def __init__(self, index: Index, values: Array) -> None:
        self.index, self.values = index, values


class SparseGradientSum:
    """A sum of gradients, some of which are pieces. Those are kept apart, so that they can share one array of zeros."""

    __slots__ = ("others", "pieces", "shape")

    def __init__(self, piece: SparseGradient, shape: Shape) -> None:
        self.pieces, self.shape = [piece], shape
        self.others: Array = None

    def __add__(self, other: Any) -> "SparseGradientSum":
        """Only a backward pass holds these, so this may change one in place. It adds one new piece at a time."""
        if type(other) is SparseGradientSum:
            other.pieces += self.pieces
            return other
        self.others = other if self.others is None else self.others + other
        return self

    def put_together(self) -> Array:
        indices = tuple([piece.index for piece in self.pieces])
        whole = scatter_add(*[piece.values for piece in self.pieces], indices=indices, shape=self.shape)
        return whole if self.others is None else self.others + whole


@op(views=True, saves=False, complex=True)
def getitem(x: Array, *, index: Index) -> Array:
    part = x[index]
    if type(part) is np.ndarray and part.size * 8 < x.size and part.base is not None:
        return part.copy("K")  # A graph that saves a small slice must not keep all of `x` alive with it.
    return part


@op(selects=True, saves=False, complex=True)
def masked(x: Array, *, index: Index) -> Array:
    return x[index]


for _op in (getitem, masked):
    _op.defvjp(lambda g, out, x, *, index: SparseGradient(index, g))


def as_index(index: Any) -> Index:
    """An index as a tuple of integers, slices, None, Ellipsis and arrays."""
    parts = index if type(index) is tuple else (index,)
    return tuple(map(_index_part, parts))


def _index_part(part: Any) -> Any:
    if type(part) is slice:  # A bound that is an array could change before the slice is used again.
        bounds = part.start, part.stop, part.step
        is_plain = _BASIC.issuperset(map(type, bounds))
        return part if is_plain else slice(*[bound if bound is None else operator.index(bound) for bound in bounds])
    if type(part) in _BASIC:
        return part
    if isinstance(part, Operand | StandIn):
        return plain(part) if isinstance(part, Operand | np.integer) else part.snapshot()
    if isinstance(part, np.integer):
        return int(part)
    array = np.asarray(part)
    return array.astype(np.intp) if array.size == 0 and array.dtype != bool else array


def is_basic(index: Index) -> bool:
    """Whether an index has only plain integers, slices, None and Ellipsis in it."""
    return _BASIC.issuperset(map(type, index))


def has_arrays(index: Index) -> bool:
    """Whether NumPy copies for this index, where it would otherwise give a view."""
    return not all(type(part) in _BASIC or isinstance(part, np.integer) for part in index)


def has_mask(index: Index) -> bool:
    return any(type(part) not in _BASIC and part.dtype == bool for part in index)


def where_arrays_go(index: Sequence[Any], ndim: int) -> int:
    """The place in the result at which the axes of an index's arrays start. NumPy itself shows it."""
    empty = np.zeros(0, np.intp)
    probe = [part if part is None or part is ... else slice(None) if type(part) is slice else empty for part in index]
    return np.empty((1,) * ndim)[tuple(probe)].shape.index(0)


def _may_repeat(index: Index) -> bool:
    return not is_basic(index) and any(type(part) not in _BASIC and part.dtype != bool for part in index)


@op(saves=False, complex=True)
def scatter_add(*values: Array, indices: Sequence[Index], shape: Shape) -> Array:
    """Zeros, with each of `values` added at its index. An element that is named twice receives twice."""
    total = np.zeros(shape, values[0].dtype)
    for index, value in zip(indices, values):
        if not _may_repeat(index):
            total[index] += value
        elif value.size * 32 < total.size:
            np.add.at(total, index, value)
        else:  # np.add.at is much quicker on one axis than on several: 5× on a large Embedding.
            positions = np.arange(total.size).reshape(shape)[index]
            np.add.at(total.reshape(-1), positions.reshape(-1), value.reshape(-1))
    return total


scatter_add.defvjp_joint(lambda g, out, *values, indices, shape: [getitem(g, index=index) for index in indices])


@op(broadcasts=True, selects=True, saves=False, complex=True)
def setitem(x: Array, value: Array, *, index: Index) -> Array:
    """A copy of `x` with `x[index] = value`. Where an index repeats, the last value in C order stays."""
    changed = np.array(x)
    if _may_repeat(index):  # NumPy goes through these in memory order, which would decide who writes last.
        index = tuple([part if type(part) in _BASIC else np.asarray(part, order="C") for part in index])
        value = np.asarray(value, order="C") if np.ndim(value) else value
    changed[index] = value
    return changed


@op
def last_writes(written: Array, *, index: Index, shape: Shape) -> Array:
    """Which of the written values survive: where an index repeats, only the last does."""
    writers = np.arange(written.size).reshape(written.shape)
    return getitem(setitem(np.empty(shape, np.intp), writers, index=index), index=index) == writers


def _setitem_value_rule(g: Array, out: Array, x: Array, value: Array, *, index: Index) -> Array:
    g = getitem(g, index=index)
    if _may_repeat(index):
        g = keep(g, last_writes(plain(g), index=index, shape=x.shape))
    return g.reshape((1,) * (value.ndim - g.ndim) + g.shape)  # NumPy lets a value have spare leading axes.


setitem.defvjp(lambda g, out, x, value, *, index: setitem(g, 0, index=index), _setitem_value_rule)


@implements(np.take)
def take(a: Array, indices: Array, axis: int | None = None) -> Array:
    if axis is None:
        a, axis = np.ravel(a), 0
    positions = _index_part(indices)
    if getattr(positions, "dtype", None) == np.bool_:
        positions = positions.astype(np.intp)
    return copy(getitem(as_array(a), index=along(axis, np.ndim(a), positions)))


@implements(np.take_along_axis)
def take_along_axis(arr: Array, indices: Array, axis: int | None = -1) -> Array:
    if axis is None:
        arr, axis = np.ravel(arr), 0
    if indices.ndim != arr.ndim or indices.dtype.kind not in "iu":
        raise ShapeError(
            f"take_along_axis needs integer indices with {arr.ndim} axes, "
            f"but got {indices.dtype} of shape {indices.shape}."
        )
    return getitem(as_array(arr), index=along_axis(arr.shape, plain(indices), axis))


def along_axis(shape: Shape, indices: Array, axis: int) -> Index:
    axis, last = normalize_axis_index(axis, len(shape)), len(shape) - 1
    return tuple([indices if i == axis else np.arange(n)[:, *[None] * (last - i)] for i, n in enumerate(shape)])


@op
def in_order(x: Array, *, axis: int, kind: str | None) -> Array:
    return np.sort(x, axis)


in_order.defvjp(
    lambda g, out, x, *, axis, kind: SparseGradient(along_axis(x.shape, np.argsort(plain(x), axis, kind), axis), g)
)


@implements(np.sort)
def sort(a: Array, axis: int | None = -1, kind: Any = None, *, stable: bool | None = None) -> Array:
    a, axis = (np.ravel(a), 0) if axis is None else (a, axis)
    is_short = a.shape[normalize_axis_index(axis, a.ndim)] <= SHORT_SORT
    return in_order(a, axis=axis, kind="stable" if stable or is_short else kind)


@op(views=True, complex=True)
def last_diagonal(x: Array, *, offset: int) -> Array:
    return x.diagonal(offset, -2, -1)


@op(complex=True)
def on_diagonal(values: Array, *, offset: int, shape: Shape) -> Array:
    """Matrices of zeros with `values` on one diagonal."""
    out, count, columns = np.zeros(shape, values.dtype), values.shape[-1], shape[-1]
    if values.size:
        start = offset if offset >= 0 else -offset * columns
        out.reshape((*shape[:-2], -1))[..., start :: columns + 1][..., :count] = values
    return out


last_diagonal.defvjp(lambda g, out, x, *, offset: on_diagonal(g, offset=offset, shape=x.shape))
on_diagonal.defvjp(lambda g, out, values, *, offset, shape: last_diagonal(g, offset=offset))


@implements(np.diagonal)
def diagonal(a: Array, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    if (a.ndim, axis1, axis2) != (2, 0, 1):
        a = moveaxis(a, (axis1, axis2), (-2, -1))
    return last_diagonal(a, offset=offset)


@implements(np.diag)
def _diag(v: Array, k: int = 0) -> Array:
    if v.ndim == 2:
        return diagonal(v, k)
    if v.ndim != 1:
        raise ShapeError(f"np.diag takes a vector or a matrix, but got shape {v.shape}.")
    size = len(v) + abs(k)
    return on_diagonal(v, offset=k, shape=(size, size))


def _triangle(m: Array, k: int) -> Array:
    if not m.ndim:
        raise ShapeError("np.tril and np.triu take a matrix, but got a scalar.")
    rows, columns = m.shape[-2:] if m.ndim > 1 else (m.size, m.size)  # NumPy repeats a vector in every row.
    return np.arange(k, rows + k)[:, None] >= np.arange(columns)


@implements(np.tril)
def _tril(m: Array, k: int = 0) -> Array:
    return keep(m, _triangle(m, operator.index(k)))


@implements(np.triu)
def _triu(m: Array, k: int = 0) -> Array:
    return keep(m, ~_triangle(m, operator.index(k) - 1))
