"""Ops that give an array's elements another shape or order."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from minigrad.arrays import REAL_ARRAYS, Array, Axis, Function, Shape
from minigrad.errors import ShapeError, UnsupportedError
from minigrad.ops.op import op
from minigrad.ops.operand import Operand, as_array, plain
from minigrad.ops.registry import NUMPY_FUNCTIONS, implements
from minigrad.ops.stand_in import StandIn


@op(views=True, saves=False, complex=True)
def reshape(x: Array, *, shape: Shape) -> Array:
    return x.reshape(shape)


@op(views=True, saves=False, complex=True)
def ravel(x: Array) -> Array:
    """Unlike `reshape(-1)`, it gives a view only if `x` is contiguous."""
    return x.ravel() if type(x) is np.ndarray else x.reshape(-1)


reshape.defvjp(lambda g, out, x, *, shape: g.reshape(x.shape))
ravel.defvjp(lambda g, out, x: g.reshape(x.shape))


@op(views=True, saves=False, complex=True)
def transpose(x: Array, *, axes: Shape | None) -> Array:
    return x.transpose(axes)


transpose.defvjp(lambda g, out, x, *, axes: g.transpose(axes and sorted(range(x.ndim), key=lambda i: axes[i] % x.ndim)))


@op(broadcasts=True, views=True, complex=True)
def broadcast_to(x: Array, *, shape: Shape) -> Array:
    # Every sum's rule comes here. A small copy is quicker to make than NumPy's view: by a tenth of the line's step.
    if type(x) not in REAL_ARRAYS or x.ndim > len(shape) or math.prod(shape) > 4096:
        return np.broadcast_to(x, shape)
    filled = np.empty(shape, x.dtype)
    filled[...] = x
    return filled


broadcast_to.defvjp(lambda g, out, x, *, shape: g)


@op(views=True, complex=True)
def flip(x: Array, *, axis: Axis) -> Array:
    axes = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim)
    return x[tuple([slice(None, None, -1 if i in axes else None) for i in range(x.ndim)])]


flip.defvjp(lambda g, out, x, *, axis: flip(g, axis=axis))


@op(saves=False, complex=True)
def copy(x: Array, *, order: Any = "C") -> Array:
    """The same values as a separate Tensor. They can share memory, as that is never written to."""
    if type(x) is np.ndarray:
        return x if x.flags.c_contiguous else x.copy(order)
    return x if order == "K" or not isinstance(x, StandIn) else x.copy()  # type: ignore[attr-defined]


copy.defvjp(lambda g, out, x, **settings: g)


def along(axis: int, ndim: int, index: Any) -> tuple[Any, ...]:
    """The index that applies `index` to one axis."""
    return (slice(None),) * normalize_axis_index(axis, ndim) + (index,)


def end_to_end(lengths: Sequence[int]) -> list[slice]:
    """Where pieces of these lengths lie when each follows the last."""
    return [slice(end - length, end) for length, end in zip(lengths, itertools.accumulate(lengths))]


def as_shape(shape: Any) -> Shape:
    return tuple(shape) if np.iterable(shape) else (shape,)


@implements(np.reshape)
def reshaped(a: Array, shape: Any = None, order: str = "C", *, newshape: Any = None) -> Array:
    shape = newshape if shape is None else shape
    if order == "C":
        return reshape(a, shape=shape)
    if order == "F":
        return reshape(a.T, shape=as_shape(shape)[::-1]).T
    raise UnsupportedError(
        f"order={order!r} is not supported: use 'C' or 'F'. To keep the first axis, write x.reshape(len(x), -1)."
    )


@implements(np.ravel)
def _ravel(a: Array, order: str = "C") -> Array:
    return ravel(a.T if order == "F" else a) if order in ("C", "F") else reshaped(a, -1, order)


def _by_reshaping(function: Function) -> Function:
    """For functions that only add or drop axes of length 1: NumPy works out the new shape."""
    return lambda a, *args, **options: reshape(a, shape=function(plain(a), *args, **options).shape)


NUMPY_FUNCTIONS.update({np.squeeze: _by_reshaping(np.squeeze), np.expand_dims: _by_reshaping(np.expand_dims)})


def _at_least(function: Function) -> Function:
    def each(*arrays: Array) -> Array:
        results = tuple(reshape(a, shape=function(plain(a)).shape) for a in map(as_array, arrays))
        return results[0] if len(results) == 1 else results

    return each


NUMPY_FUNCTIONS.update({function: _at_least(function) for function in (np.atleast_1d, np.atleast_2d, np.atleast_3d)})


@implements(np.transpose)
def transposed(a: Array, axes: Sequence[int] | None = None) -> Array:
    axes = None if axes is None else as_shape(axes)
    if axes is not None and len(axes) != a.ndim:
        raise ShapeError(
            f"transpose needs an order for all {a.ndim} axes, but got {axes}. To exchange two, use swapaxes."
        )
    return transpose(a, axes=axes)


@implements(np.swapaxes)
def swapaxes(a: Array, axis1: int, axis2: int) -> Array:
    axes = list(range(a.ndim))
    first, second = normalize_axis_index(axis1, a.ndim), normalize_axis_index(axis2, a.ndim)
    axes[first], axes[second] = second, first
    return transpose(a, axes=tuple(axes))


@implements(np.moveaxis)
def moveaxis(a: Array, source: Any, destination: Any) -> Array:
    source, destination = normalize_axis_tuple(source, a.ndim), normalize_axis_tuple(destination, a.ndim)
    moved = dict(zip(destination, source, strict=True))
    others = (axis for axis in range(a.ndim) if axis not in source)
    return transpose(a, axes=tuple(moved[i] if i in moved else next(others) for i in range(a.ndim)))


@implements(np.broadcast_to)
def _broadcast_to(array: Array, shape: Any) -> Array:
    return broadcast_to(array, shape=as_shape(shape))


@implements(np.flip)
def _flip(m: Array, axis: Axis = None) -> Array:
    return flip(m, axis=axis)


@implements(np.flipud)
def _flipud(m: Array) -> Array:
    return flip(m, axis=0)


@implements(np.fliplr)
def _fliplr(m: Array) -> Array:
    return flip(m, axis=1)


@implements(np.rot90)
def _rot90(m: Array, k: int = 1, axes: Any = (0, 1)) -> Array:
    first, second = normalize_axis_tuple(axes, m.ndim)
    for _ in range(k % 4):
        m = swapaxes(flip(m, axis=second), first, second)
    return m[...]


@implements(np.copy)
def _copy(a: Array) -> Array:
    return copy(a, order="K")


def in_dtype(x: Array, dtype: Any) -> Array:
    """NumPy's `dtype=` keyword."""
    return x if dtype is None else x.astype(dtype)


@op
def filled_like(x: Array, *, value: float, dtype: Any, shape: Any) -> Array:
    filled = np.empty_like(x, dtype, shape=shape)
    np.copyto(filled, value, casting="unsafe")
    return filled


@implements(np.full_like)
def _full_like(a: Array, fill_value: Array, dtype: Any = None, *, shape: Any = None) -> Array:
    """The result is a Tensor, so that recorded values can be assigned into it."""
    if isinstance(a, StandIn):  # A traced ndarray, which cannot be assigned into.
        ones = np.ones_like(a, dtype, shape=shape)
        return ones * np.broadcast_to(as_array(fill_value), ones.shape).astype(ones.dtype)
    if isinstance(fill_value, Operand | StandIn):
        filled = _full_like(a, 0, dtype, shape=shape)
        filled[...] = fill_value
        return filled
    return filled_like(a.detach(), value=fill_value, dtype=dtype, shape=shape)


@implements(np.zeros_like, np.empty_like)
def _zeros_like(a: Array, dtype: Any = None, *, shape: Any = None) -> Array:
    return _full_like(a, 0, dtype, shape=shape)


@implements(np.ones_like)
def _ones_like(a: Array, dtype: Any = None, *, shape: Any = None) -> Array:
    return _full_like(a, 1, dtype, shape=shape)
