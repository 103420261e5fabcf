"""Ops that join, split, repeat or pad arrays."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from minigrad.arrays import Array, Axis, Function, Shape
from minigrad.errors import ShapeError, UnsupportedError
from minigrad.ops.op import op
from minigrad.ops.operand import as_array, plain
from minigrad.ops.registry import implements, register
from minigrad.ops.shape import along, as_shape, copy, in_dtype


@op(saves=False, complex=True)
def concatenate(*parts: Array, axis: int) -> Array:
    return np.concatenate(parts, axis)


concatenate.defvjp_joint(
    lambda g, out, *parts, axis: _cut(g, [0, *itertools.accumulate(p.shape[axis] for p in parts)], axis)
)


@op(complex=True)
def stack(*parts: Array, axis: int) -> Array:
    return np.stack(parts, axis)


stack.defvjp_joint(lambda g, out, *parts, axis: [g[along(axis, g.ndim, i)] for i in range(len(parts))])


def _cut(x: Array, edges: Sequence[int | None], axis: int) -> list[Array]:
    return [x[along(axis, x.ndim, slice(start, stop))] for start, stop in itertools.pairwise(edges)]


@implements(np.concatenate)
def _concatenate(arrays: Sequence[Array], axis: int | None = 0, *, dtype: Any = None) -> Array:
    if axis is None:
        arrays, axis = [np.ravel(part) for part in arrays], 0
    return in_dtype(concatenate(*arrays, axis=axis), dtype)


@implements(np.stack)
def _stack(arrays: Sequence[Array], axis: int = 0, *, dtype: Any = None) -> Array:
    return in_dtype(stack(*arrays, axis=axis), dtype)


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


@implements(np.dstack)
def _dstack(tup: Sequence[Array]) -> Array:
    return _concatenate([np.atleast_3d(as_array(part)) for part in tup], 2)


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


def _split_along(axis: int, least_rank: int) -> Function:
    def split(ary: Array, indices_or_sections: Any) -> list[Array]:
        if ary.ndim < least_rank:
            raise ShapeError(f"This split needs {least_rank} or more axes, but got shape {ary.shape}. Use np.split.")
        return _split(ary, indices_or_sections, min(axis, ary.ndim - 1))

    return split


register(np.vsplit, _split_along(0, least_rank=2))
register(np.hsplit, _split_along(1, least_rank=1))
register(np.dsplit, _split_along(2, least_rank=3))


@op(complex=True)
def tile(x: Array, *, counts: Shape) -> Array:
    return np.tile(x, counts)


def _tile_rule(g: Array, out: Array, x: Array, *, counts: Shape) -> Array:
    counts, sizes = (((1,) * g.ndim + shape)[len(shape) :] for shape in (counts, x.shape))
    copies = g.reshape([n for pair in zip(counts, sizes) for n in pair])
    return np.add.reduce(copies, tuple(range(0, copies.ndim, 2))).reshape(x.shape)


tile.defvjp(_tile_rule)


@implements(np.tile)
def _tile(A: Array, reps: Any) -> Array:
    return tile(A, counts=as_shape(reps))


@implements(np.repeat)
def _repeat(a: Array, repeats: Any, axis: int | None = None) -> Array:
    if axis is None or a.ndim == 0:
        a, axis = np.ravel(a), 0
    axis = normalize_axis_index(axis, a.ndim)
    if type(repeats) is not int and np.ndim(repeats):
        return a[along(axis, a.ndim, np.repeat(np.arange(a.shape[axis]), plain(repeats)))]
    return repeat(a, times=int(repeats), axis=axis)


@op(complex=True)
def repeat(x: Array, *, times: int, axis: int) -> Array:
    return x.repeat(times, axis)


repeat.defvjp(
    lambda g, out, x, *, times, axis: np.add.reduce(
        g.reshape((*x.shape[: axis + 1], times, *x.shape[axis + 1 :])), axis + 1
    )
)


@op(complex=True)
def pad(x: Array, *, widths: tuple[tuple[int, int], ...], value: float) -> Array:
    x = np.asarray(x)
    padded = np.full([n + sum(width) for n, width in zip(x.shape, widths)], value, x.dtype, "F" if x.flags.fnc else "C")
    padded[interior(x, widths)] = x
    return padded


pad.defvjp(lambda g, out, x, *, widths, value: g[interior(x, widths)])


def interior(x: Array, widths: Sequence[tuple[int, int]]) -> tuple[slice, ...]:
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
    is_in_fortran_order = plain(array).flags.fnc  # NumPy keeps that order, and turns any other into C order.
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
    return copy(array.T).T if is_in_fortran_order else copy(array)


def _pair_per_axis(value: Any, ndim: int) -> tuple[Any, ...]:
    if type(value) is int:
        return ((value, value),) * ndim
    return tuple(map(tuple, np.broadcast_to(np.asarray(value), (ndim, 2)).tolist()))


@op(complex=True)
def roll(x: Array, *, shift: Any, axis: Axis) -> Array:
    return np.roll(x, shift, axis)


roll.defvjp(
    lambda g, out, x, *, shift, axis: roll(g, shift=-shift if type(shift) is int else -np.array(shift), axis=axis)
)


@implements(np.roll)
def _roll(a: Array, shift: Any, axis: Axis = None) -> Array:
    return roll(a, shift=shift, axis=axis)
