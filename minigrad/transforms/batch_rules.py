"""How each kind of NumPy call runs on all the examples at once. Ops and their rules are made of such calls."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from minigrad import tree
from minigrad.arrays import Array, F, Function, Shape
from minigrad.ops import assemble, elementwise, guard, index, linalg, shape, windows
from minigrad.ops.registry import NUMPY_FUNCTIONS
from minigrad.ops.science import grids, matrices
from minigrad.ops.sums import total
from minigrad.transforms import facade
from minigrad.transforms.batched import RULES, Batched, Levels, advanced, aligned, filled, levels_of, sizes


def rule(*functions: Any) -> Callable[[F], F]:
    def register(given: F) -> F:
        RULES.update(dict.fromkeys(functions, given))
        return given

    return register


@rule("any composed function")
def _as_on_tensors(function: Function, *args: Any, **options: Any) -> Any:
    """Most of NumPy, such as einsum, has been composed from a few ops already."""
    return NUMPY_FUNCTIONS[function](*args, **options)


def _view(values: Array, x: Batched, levels: Levels | None = None) -> Batched:
    result = Batched(values, levels or x.levels)
    result.is_shared = x.is_shared = True
    return result


# Arithmetic.


@rule(
    "any ufunc",
    *facade.OPERATORS,
    facade.astype,
    elementwise.keep.forward,
    np.clip,
    np.round,
    np.isclose,
    np.isposinf,
    np.isneginf,
)
def _elementwise(function: Function, *args: Any, **options: Any) -> Any:
    given = (*args, *options.values())
    levels, ndim = levels_of(*given), max(map(_ndim, given))
    opened = [aligned(arg, levels, ndim) if type(arg) is Batched else arg for arg in given]
    result = guard.call(function, opened[: len(args)], options and dict(zip(options, opened[len(args) :])))
    if isinstance(result, tuple):
        return tree.rebuilt(result, [Batched(part, levels) for part in result])
    return Batched(result, levels)


def _ndim(value: Any) -> int:
    return np.ndim(value) if type(value) in (list, tuple) else getattr(value, "ndim", 0)


@rule(np.full_like)
def _full_like(function: Function, a: Batched, fill_value: Any, dtype: Any = None) -> Any:
    if not levels_of(fill_value):
        return np.full_like(a.example, fill_value, dtype)
    return np.broadcast_to(fill_value, a.shape).astype(dtype or a.dtype)


@rule(np.real, np.imag)
def _part(function: Function, x: Batched) -> Any:
    return _view(function(x.values), x)


@rule(np.where)
def _where(function: Function, condition: Array, x: Array, y: Array) -> Any:
    return _elementwise(function, condition, x, y)


@rule(operator.matmul, np.matmul)
def _matmul(function: Function, a: Array, b: Array) -> Any:
    if not (_ndim(a) and _ndim(b)) or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise ValueError
    if type(b) is not Batched and b.ndim <= 2:  # One large product, rather than many small ones.
        rows = linalg.product(linalg.as_rows(a.values), b)
        return Batched(rows.reshape(a.values.shape[:-1] + b.shape[1:]), a.levels)
    if type(a) is not Batched and a.ndim <= 2 and b.ndim <= 2:
        return b @ a.T if b.ndim == 1 else (b.T @ a.T).T
    if b.ndim == 1:
        return (a @ b[:, None])[..., 0].snapshot()
    if a.ndim == 1:
        return (a[None] @ b)[..., 0, :].snapshot()
    return a * b if a.shape[-1] == 1 else _elementwise(np.matmul, a, b)


@rule(np.linalg.inv, np.linalg.cholesky, np.linalg.solve, np.linalg.det, np.linalg.slogdet, matrices.cofactors.forward)
@rule(np.linalg.eigh, np.linalg.svd, np.linalg.svdvals, np.linalg.qr, np.linalg.pinv)
def on_matrices(function: Function, *args: Any, **options: Any) -> Any:
    """For a function that takes stacks of matrices, and then any settings."""
    stacks = [arg for arg in args if _ndim(arg) or type(arg) is Batched]
    if function is np.linalg.solve and _ndim(args[1]) == 1:
        return _as_on_tensors(function, *args)
    if min(map(_ndim, stacks)) < 2:
        raise ValueError
    return _elementwise(function, *args, **options)


@rule(linalg.sparse_product.forward)
def _times_sparse(function: Function, x: Batched, **options: Any) -> Any:
    return Batched(guard.call(function, [x.values], options), x.levels)


@rule(np.searchsorted)
def _searchsorted(function: Function, a: Array, v: Array, side: str = "left") -> Any:
    if type(a) is not Batched:
        return Batched(np.searchsorted(a, v.values, side), v.levels)  # type: ignore[call-overload]
    v = Batched(filled(v, a.levels), a.levels)[..., None] if type(v) is not Batched else v[..., None]
    is_before = (a <= v) | np.isnan(v) if side == "right" else (a < v) | (np.isnan(v) & ~np.isnan(a))
    return np.sum(is_before, -1)


# Along axes.


def _axes(x: Batched, axis: Any) -> Shape:
    is_all = axis is None or (not x.ndim and axis in (0, -1))
    return tuple([len(x.levels) + i for i in (range(x.ndim) if is_all else normalize_axis_tuple(axis, x.ndim))])


@rule(np.mean, np.any, np.all, np.count_nonzero)
def _reduce(function: Function, a: Batched, axis: Any = None, *rest: Any, **options: Any) -> Any:
    if levels_of(*rest, *options.values()):
        raise ValueError
    if function == np.add.reduce and not rest and options.keys() <= {"keepdims"}:
        function = total
    return Batched(function(a.values, _axes(a, axis), *rest, **options), a.levels)


@rule("any ufunc.reduce")
def _ufunc_reduce(function: Function, a: Batched, axis: Any = 0, **options: Any) -> Any:
    return _reduce(function, a, axis, **options)


@rule(np.cumsum, np.cumprod, np.argmax, np.argmin)
def _along(function: Function, a: Batched, axis: int | None = None, *rest: Any, **options: Any) -> Any:
    if axis is None and options.get("keepdims"):
        return _along(function, a.reshape(-1), 0).reshape((1,) * a.ndim)
    if axis is None:
        a, axis = a.reshape(-1), 0
    return Batched(function(a.values, len(a.levels) + normalize_axis_index(axis, a.ndim), *rest, **options), a.levels)


@rule(np.sort, np.argsort)
def _sorted(function: Function, a: Batched, axis: int | None = -1, *rest: Any, **options: Any) -> Any:
    return _along(function, a, axis, *rest, **options)


@rule(np.partition)
def _partitioned(function: Function, a: Batched, kth: Any, axis: int | None = -1) -> Any:
    if levels_of(kth):
        raise ValueError
    return _along(lambda values, axis: function(values, kth, axis), a, axis)


@rule(np.fft.fft, np.fft.ifft, np.fft.rfft, np.fft.irfft)
def _transformed(function: Function, a: Batched, n: int | None = None, axis: int = -1, norm: Any = None) -> Any:
    return _along(lambda values, axis: function(values, n, axis, norm), a, axis)


@rule(grids.convolve.forward)
def _convolved(function: Function, long: Array, short: Array, *, mode: str) -> Any:
    if len(short) > 32:  # Then NumPy's call on each example is quicker than a pass for each weight.
        raise ValueError
    return grids.convolved_by_shifts(long, short, mode)


@rule(np.concatenate, np.stack)
def _joined(function: Function, arrays: Sequence[Array], axis: Any = 0) -> Any:
    if axis is None and function is np.concatenate:
        arrays, axis = list(map(np.ravel, arrays)), 0
    levels = levels_of(*arrays)
    parts = [filled(part, levels) for part in arrays]
    axis = normalize_axis_index(axis, parts[0].ndim - len(levels) + (function is np.stack))
    return Batched(function(parts, len(levels) + axis), levels)


# Shapes.


@rule(facade.reshape, np.squeeze, np.expand_dims, np.atleast_1d, np.atleast_2d, np.atleast_3d)
def _reshaped(function: Function, x: Batched, *args: Any, **options: Any) -> Any:
    if levels_of(*args):
        raise ValueError
    each = args[0] if function is facade.reshape else function(x.example, *args, **options).shape
    return _view(x.values.reshape(sizes(x.levels) + each), x)


@rule(facade.transpose)
def _transposed(function: Function, x: Batched, axes: Shape) -> Any:
    return _view(x.values.transpose((*range(len(x.levels)), *_axes(x, axes))), x)


@rule(np.broadcast_to)
def _broadcast(function: Function, x: Batched, to: Any) -> Any:
    to = shape.as_shape(to)
    return _view(shape.broadcast_to(aligned(x, x.levels, len(to)), shape=sizes(x.levels) + to), x)


def _positions(function: Function, of: Shape, *args: Any, first: int = 0, **options: Any) -> Array:
    """A function that only moves elements about shows how, when it is given their positions."""
    if tree.leaves((args, options), facade.ArrayFacade):
        raise ValueError
    return function(np.arange(first, first + math.prod(of)).reshape(of), *args, **options)


@rule(np.tile, np.roll, np.repeat, np.diagonal, windows.unfold.forward)
def _rearranged(function: Function, x: Batched, *args: Any, **options: Any) -> Any:
    positions = _positions(function, x.shape, *args, **options)
    return Batched(x.reshape(-1).values.take(positions, -1), x.levels)


@rule(assemble.pad.forward, index.on_diagonal.forward)
def _surrounded(function: Function, x: Batched, **options: Any) -> Any:
    positions = _positions(function, x.shape, first=1, **options | ({"value": 0} if "value" in options else {}))
    return np.concatenate([np.full(1, options.get("value", 0), x.dtype), x.reshape(-1)])[positions]


@rule(windows.fold.forward)
def _folded(function: Function, patches: Batched, *, window: windows.Window, lengths: Shape) -> Any:
    images = (patches.shape[-1], len(patches), *lengths)
    positions = _positions(windows.unfold.forward, images, window=window)
    return index.scatter_add(patches, indices=[(positions,)], shape=(math.prod(images),)).reshape(images)


# Indexing. The batch axes are indexed too, so that each example uses its own indices on its own values.


def _whole_index(parts: index.Index, ndim: int, lead: Shape, levels: Levels) -> tuple[index.Index, Function, Function]:
    """An index for values with the leading axes `lead`, and the ways from its result to NumPy's order and back."""
    count = len(levels)
    if index.is_basic(parts):
        return (slice(None),) * count + parts, lambda values: values, lambda values: values
    flat, start, rank = advanced(parts, ndim)
    examples = [np.arange(n).reshape((n,) + (1,) * (count - 1 - i + rank)) for i, n in enumerate(lead)]
    whole = (*examples, *[aligned(part, levels, rank) if type(part) is Batched else part for part in flat])
    first, wanted = tuple(range(count, count + rank)), tuple(range(count + start, count + start + rank))
    if not start:
        return whole, lambda values: values, lambda values: values
    move = shape.moveaxis
    return whole, lambda values: move(values, first, wanted), lambda values: move(values, wanted, first)


@rule(operator.getitem, index.getitem.forward, index.masked.forward)
def _getitem(function: Function, x: Array, *key: Any, **options: Any) -> Any:
    parts = index.as_index(key[0] if key else options["index"])
    levels = levels_of(x, *parts)
    values = aligned(x, levels)
    whole, in_order, _ = _whole_index(parts, x.ndim, values.shape[: len(levels)], levels)
    result = in_order(index.getitem(values, index=whole))
    return _view(result, x, levels) if type(x) is Batched else Batched(result, levels)


@rule(index.scatter_add.forward)
def _scatter_add(function: Function, *values: Array, indices: Sequence[index.Index], shape: Shape) -> Any:
    levels = levels_of(*values, *tree.leaves(indices))
    wholes, _, backs = zip(*[_whole_index(parts, len(shape), sizes(levels), levels) for parts in indices])
    values = tuple([back(filled(value, levels)) for value, back in zip(values, backs)])
    return Batched(index.scatter_add(*values, indices=wholes, shape=sizes(levels) + shape), levels)


@rule(index.setitem.forward)
def _setitem(function: Function, x: Array, value: Any, **options: Any) -> Any:
    parts = options["index"]
    if len(parts) == 1 and index.has_mask(parts) and parts[0].shape == x.shape and not _ndim(value):
        return np.where(parts[0], value.astype(x.dtype) if hasattr(value, "astype") else x.dtype.type(value), x)
    levels = levels_of(x, value, *parts)
    whole, _, back = _whole_index(parts, x.ndim, sizes(levels), levels)
    if hasattr(value, "shape"):
        rank = np.broadcast_to(0, x.shape)[tuple([getattr(part, "example", part) for part in parts])].ndim
        value = back(aligned(value.reshape(value.shape[max(value.ndim - rank, 0) :]), levels, rank))
    return Batched(index.setitem(shape.copy(filled(x, levels)), value, index=whole), levels)
