"""Ops that move elements about without changing them."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from minigrad.arrays import Array, Axis, Shape
from minigrad.errors import ShapeError, UnsupportedError
from minigrad.ops.op import NUMPY_FUNCTIONS, Function, Operand, as_array, implements, op, plain


@op(views=True)
def reshape(x: Array, *, shape: Shape) -> Array:
    return x.reshape(shape)


reshape.defvjp(lambda g, out, x, *, shape: g.reshape(x.shape))


@op(views=True)
def transpose(x: Array, *, axes: Shape | None) -> Array:
    return x.transpose(axes)


transpose.defvjp(lambda g, out, x, *, axes: g.transpose(axes and sorted(range(x.ndim), key=lambda i: axes[i] % x.ndim)))


@op(broadcasts=True, views=True)
def broadcast_to(x: Array, *, shape: Shape) -> Array:
    if type(x) not in (np.float32, np.float64, np.ndarray) or x.ndim > len(shape) or math.prod(shape) > 4096:
        return np.broadcast_to(x, shape)
    filled = np.empty(shape, x.dtype)  # Every sum's gradient comes here, and np.broadcast_to is slow to start.
    filled[...] = x
    return filled


broadcast_to.defvjp(lambda g, out, x, *, shape: g)


@op(views=True)
def flip(x: Array, *, axis: Axis) -> Array:
    return np.flip(x, axis)


flip.defvjp(lambda g, out, x, *, axis: flip(g, axis=axis))


@op
def roll(x: Array, *, shift: Any, axis: Axis) -> Array:
    return np.roll(x, shift, axis)


roll.defvjp(lambda g, out, x, *, shift, axis: roll(g, shift=np.negative(shift), axis=axis))


@op
def copy(x: Array) -> Array:
    """The same values as a separate Tensor. They can share memory, as that is never written to."""
    return x.copy() if type(x) is np.ndarray and not x.flags.c_contiguous else x


copy.defvjp(lambda g, out, x: g)


@op
def concatenate(*parts: Array, axis: int) -> Array:
    return np.concatenate(parts, axis)


concatenate.defvjp_joint(
    lambda g, out, *parts, axis: _cut(g, [0, *itertools.accumulate(p.shape[axis] for p in parts)], axis)
)


@op
def stack(*parts: Array, axis: int) -> Array:
    return np.stack(parts, axis)


stack.defvjp_joint(lambda g, out, *parts, axis: [g[along(axis, g.ndim, i)] for i in range(len(parts))])


def along(axis: int, ndim: int, index: Any) -> tuple[Any, ...]:
    """The index that applies `index` to one axis."""
    return (slice(None),) * normalize_axis_index(axis, ndim) + (index,)


def _cut(x: Array, edges: Sequence[int | None], axis: int) -> list[Array]:
    return [x[along(axis, x.ndim, slice(start, stop))] for start, stop in itertools.pairwise(edges)]


def _as_shape(shape: Any) -> Shape:
    return tuple(shape) if np.iterable(shape) else (shape,)


@implements(np.reshape)
def reshaped(a: Array, shape: Any = None, order: str = "C", *, newshape: Any = None) -> Array:
    shape = newshape if shape is None else shape
    if order == "C":
        return reshape(a, shape=shape)
    if order == "F":
        return reshape(a.T, shape=_as_shape(shape)[::-1]).T
    raise UnsupportedError(
        f"order={order!r} is not supported: use 'C' or 'F'. To keep the first axis, write x.reshape(len(x), -1)."
    )


@implements(np.ravel)
def ravel(a: Array, order: str = "C") -> Array:
    return reshaped(a, -1, order)


def _by_reshaping(function: Function) -> Function:
    """For functions that only add or drop axes of length 1: NumPy works out the new shape."""
    return lambda a, *args, **options: reshape(a, shape=function(plain(a), *args, **options).shape)


NUMPY_FUNCTIONS.update({np.squeeze: _by_reshaping(np.squeeze), np.expand_dims: _by_reshaping(np.expand_dims)})


def _at_least(function: Function) -> Function:
    def each(*arrays: Array) -> Array:
        results = tuple(reshape(a, shape=function(plain(a)).shape) for a in map(as_array, arrays))
        return results[0] if len(results) == 1 else results

    return each


NUMPY_FUNCTIONS.update({np.atleast_1d: _at_least(np.atleast_1d), np.atleast_2d: _at_least(np.atleast_2d)})


@implements(np.transpose)
def transposed(a: Array, axes: Sequence[int] | None = None) -> Array:
    axes = None if axes is None else _as_shape(axes)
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
    return broadcast_to(array, shape=_as_shape(shape))


@implements(np.flip)
def _flip(m: Array, axis: Axis = None) -> Array:
    return flip(m, axis=axis)


@implements(np.roll)
def _roll(a: Array, shift: Any, axis: Axis = None) -> Array:
    return roll(a, shift=shift, axis=axis)


@implements(np.copy)
def _copy(a: Array) -> Array:
    return copy(a)


@implements(np.concatenate)
def _concatenate(arrays: Sequence[Array], axis: int | None = 0, *, dtype: Any = None) -> Array:
    if axis is None:
        arrays, axis = [np.ravel(part) for part in arrays], 0
    return in_dtype(concatenate(*arrays, axis=axis), dtype)


@implements(np.stack)
def _stack(arrays: Sequence[Array], axis: int = 0, *, dtype: Any = None) -> Array:
    return in_dtype(stack(*arrays, axis=axis), dtype)


def in_dtype(x: Array, dtype: Any) -> Array:
    """NumPy's `dtype=` keyword."""
    return x if dtype is None else x.astype(dtype)


def _with_rank(part: Array, ndim: int) -> Array:
    part = as_array(part)
    return part if part.ndim >= ndim else part.reshape((1,) * (ndim - part.ndim) + part.shape)


@implements(np.hstack)
def _hstack(tup: Sequence[Array], *, dtype: Any = None) -> Array:
    parts = [_with_rank(part, 1) for part in tup]
    return _concatenate(parts, 0 if parts[0].ndim == 1 else 1, dtype=dtype)


@implements(np.vstack)
def _vstack(tup: Sequence[Array], *, dtype: Any = None) -> Array:
    return _concatenate([_with_rank(part, 2) for part in tup], dtype=dtype)


@implements(np.column_stack)
def _column_stack(tup: Sequence[Array]) -> Array:
    return concatenate(*[p if p.ndim > 1 else p.reshape(p.size, 1) for p in map(as_array, tup)], axis=1)


@implements(np.append)
def _append(arr: Array, values: Array, axis: int | None = None) -> Array:
    return _concatenate([arr, values], axis)


@implements(np.array_split)
def _array_split(ary: Array, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    if np.iterable(indices_or_sections):
        return _cut(ary, [0, *indices_or_sections, None], axis)
    if indices_or_sections < 1:
        raise ShapeError(f"Cannot split into {indices_or_sections} sections. Ask for at least one.")
    size, longer = divmod(ary.shape[axis], indices_or_sections)
    return _cut(ary, [i * size + min(i, longer) for i in range(indices_or_sections + 1)], axis)


@implements(np.split)
def _split(ary: Array, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    parts = _array_split(ary, indices_or_sections, axis)
    if not np.iterable(indices_or_sections) and ary.shape[axis] % indices_or_sections:
        raise ShapeError(
            f"{ary.shape[axis]} items do not split into {indices_or_sections} equal parts. Use np.array_split."
        )
    return parts


@implements(np.tile)
def _tile(A: Array, reps: Any) -> Array:
    ndim = max(A.ndim, len(_as_shape(reps)))
    counts, sizes = (((1,) * ndim + shape)[len(shape) :] for shape in (_as_shape(reps), A.shape))
    spaced = reshape(A, shape=tuple(n for size in sizes for n in (1, size)))
    copies = broadcast_to(spaced, shape=tuple(n for pair in zip(counts, sizes) for n in pair))
    return copy(reshape(copies, shape=tuple(count * size for count, size in zip(counts, sizes))))


@implements(np.repeat)
def _repeat(a: Array, repeats: Any, axis: int | None = None) -> Array:
    if axis is None or a.ndim == 0:
        a, axis = np.ravel(a), 0
    axis = normalize_axis_index(axis, a.ndim)
    if type(repeats) is not int and np.ndim(repeats):
        return a[along(axis, a.ndim, np.repeat(np.arange(a.shape[axis]), plain(repeats)))]
    return repeat(a, times=int(repeats), axis=axis)


@op
def repeat(x: Array, *, times: int, axis: int) -> Array:
    return x.repeat(times, axis)


repeat.defvjp(
    lambda g, out, x, *, times, axis: np.add.reduce(
        g.reshape((*x.shape[: axis + 1], times, *x.shape[axis + 1 :])), axis + 1
    )
)


@op
def pad(x: Array, *, widths: tuple[tuple[int, int], ...], value: float) -> Array:
    padded = np.full_like(x, value, shape=[n + sum(width) for n, width in zip(x.shape, widths)])
    padded[_interior(x, widths)] = x
    return padded


pad.defvjp(lambda g, out, x, *, widths, value: g[_interior(x, widths)])


def _interior(x: Array, widths: Sequence[tuple[int, int]]) -> tuple[slice, ...]:
    return tuple(slice(before, before + n) for n, (before, _) in zip(x.shape, widths))


@implements(np.pad)
def _pad(array: Array, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Array:
    widths = _pair_per_axis(pad_width, array.ndim)
    if any(not isinstance(n, int) or n < 0 for width in widths for n in width):
        raise ShapeError(f"Pad widths must be whole numbers, 0 or more, but got {pad_width}.")
    if mode == "constant" and np.isscalar(constant_values):
        return pad(array, widths=widths, value=constant_values)
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        raise UnsupportedError(f"np.pad has no rule for mode={mode!r}. Write one with @mg.op.")
    for axis, (width, values) in enumerate(zip(widths, _pair_per_axis(constant_values, array.ndim))):
        ends = []
        if mode == "constant":
            for n, value in zip(width, values):
                ends.append(np.full((*array.shape[:axis], n, *array.shape[axis + 1 :]), value, array.dtype))
        else:
            sources = np.pad(np.arange(array.shape[axis]), width, mode)  # type: ignore[call-overload]
            for end in (sources[: width[0]], sources[len(sources) - width[1] :]):
                ends.append(array[along(axis, array.ndim, end)])
        array = concatenate(ends[0], array, ends[1], axis=axis)
    return array


def _pair_per_axis(value: Any, ndim: int) -> tuple[Any, ...]:
    if type(value) is int:
        return ((value, value),) * ndim
    return tuple(map(tuple, np.broadcast_to(np.asarray(value), (ndim, 2)).tolist()))


@op(broadcasts=True)
def triangle(x: Array, *, k: int, upper: bool) -> Array:
    return np.triu(x, k) if upper else np.tril(x, k)


triangle.defvjp(lambda g, out, x, **settings: triangle(g, **settings))


@implements(np.tril)
def _tril(m: Array, k: int = 0) -> Array:
    return triangle(m, k=k, upper=False)


@implements(np.triu)
def _triu(m: Array, k: int = 0) -> Array:
    return triangle(m, k=k, upper=True)


@op
def filled_like(x: Array, *, value: float, dtype: Any, shape: Any) -> Array:
    return np.full(x.shape if shape is None else shape, value, x.dtype if dtype is None else dtype)


@implements(np.full_like)
def _full_like(a: Array, fill_value: Array, dtype: Any = None, *, shape: Any = None) -> Array:
    """The result is a Tensor, so that recorded values can be assigned into it."""
    if isinstance(fill_value, Operand):
        values = fill_value.astype(dtype or a.dtype)  # type: ignore[attr-defined]
        return copy(broadcast_to(values, shape=a.shape if shape is None else _as_shape(shape)))
    return filled_like(a.detach(), value=fill_value, dtype=dtype, shape=shape)


@implements(np.zeros_like, np.empty_like)
def _zeros_like(a: Array, dtype: Any = None, *, shape: Any = None) -> Array:
    return _full_like(a, 0, dtype, shape=shape)


@implements(np.ones_like)
def _ones_like(a: Array, dtype: Any = None, *, shape: Any = None) -> Array:
    return _full_like(a, 1, dtype, shape=shape)
