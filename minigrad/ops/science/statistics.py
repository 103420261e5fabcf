"""Summaries of data: weighted means, covariances, medians, counts, and sums that leave out NaN."""

import operator
from typing import Any

import numpy as np

from minigrad.arrays import Array, Axis
from minigrad.errors import DataError, ShapeError, UnsupportedError
from minigrad.ops.elementwise import cast, keep
from minigrad.ops.index import SparseGradient, along_axis, scatter_add, take_along_axis
from minigrad.ops.op import op
from minigrad.ops.operand import as_array, plain
from minigrad.ops.reduce import across, axes_of, count
from minigrad.ops.registry import implements
from minigrad.ops.shape import in_dtype, moveaxis
from minigrad.ops.stand_in import holds


def as_inexact(*values: Array, dtype: Any = None) -> list[Array]:
    """In their common dtype, which is float64 if they are all whole numbers."""
    arrays = list(map(as_array, values))
    common = np.result_type(*[each.dtype for each in arrays], 1.0) if dtype is None else np.dtype(dtype)
    return [cast(each, common) for each in arrays]


@implements(np.average)
def _average(
    a: Array, axis: Axis = None, weights: Array = None, returned: bool = False, *, keepdims: bool = False
) -> Any:
    if weights is None:
        mean = np.mean(a, axis, keepdims=keepdims)
        return (mean, np.full_like(mean, count(a, axis))) if returned else mean
    a, weights = as_inexact(a, weights)
    if weights.shape != a.shape:
        axes = axes_of(a, axis)
        if axis is None or weights.shape != tuple([a.shape[i] for i in axes]):
            raise ShapeError(f"Weights of shape {weights.shape} fit neither shape {a.shape} nor its axis={axis}.")
        weights = across(weights.transpose(np.argsort(axes).tolist()), a, tuple(set(range(a.ndim)) - set(axes)))
    total = np.sum(weights, axis, keepdims=keepdims)
    if not holds(plain(total) != 0):
        raise ZeroDivisionError("The weights add up to 0, so there is no average.")
    mean = np.sum(a * weights, axis, keepdims=keepdims) / total
    return (mean, np.broadcast_to(total, mean.shape).copy()) if returned else mean


@implements(np.cov)
def _cov(
    m: Array,
    y: Array = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: Array = None,
    aweights: Array = None,
    *,
    dtype: Any = None,
) -> Array:
    tables = [as_array(each) for each in (m, y) if each is not None]
    if any(each.ndim > 2 for each in tables):
        raise ShapeError(f"np.cov takes vectors or matrices, but got shapes {[each.shape for each in tables]}.")
    dtype = np.result_type(*[each.dtype for each in tables], np.float64) if dtype is None else np.dtype(dtype)
    x = np.concatenate([np.atleast_2d(each if rowvar else each.T) for each in as_inexact(*tables, dtype=dtype)])
    real = np.finfo(dtype).dtype
    counts = np.ones(x.shape[1], real) if fweights is None else cast(as_array(fweights), real)
    reliability = np.ones(x.shape[1], real) if aweights is None else cast(as_array(aweights), real)
    if not counts.shape == reliability.shape == x.shape[1:]:
        raise ShapeError(f"np.cov needs one weight for each of the {x.shape[1]} observations.")
    if not holds((plain(counts) >= 0) & (plain(counts) % 1 == 0) & (plain(reliability) >= 0)):
        raise DataError("np.cov's weights cannot be negative, and fweights must be whole numbers.")
    weights = counts * reliability
    total, lost = np.sum(weights), (0 if bias else 1) if ddof is None else ddof
    deviations = x - np.sum(x * weights, 1, keepdims=True) / total
    freedom = np.maximum(total - lost * np.sum(weights * reliability) / total, 0)
    return np.squeeze(deviations @ np.conjugate(deviations * weights).T / freedom)


@implements(np.nansum)
def _nansum(a: Array, axis: Axis = None, dtype: Any = None, *, keepdims: bool = False) -> Array:
    return np.sum(keep(a, ~np.isnan(a)), axis, dtype, keepdims=keepdims)


@implements(np.nanmean)
def _nanmean(a: Array, axis: Axis = None, dtype: Any = None, *, keepdims: bool = False) -> Array:
    (total,) = as_inexact(_nansum(a, axis, dtype, keepdims=keepdims))
    counts = np.sum(~np.isnan(a), axis, keepdims=keepdims)
    return in_dtype(np.where(counts == 0, np.nan, total / np.maximum(counts, 1).astype(total.dtype))[()], dtype)


@implements(np.nan_to_num)
def _nan_to_num(x: Array, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Array:
    if not copy or x.dtype.kind == "c":
        raise UnsupportedError(
            "np.nan_to_num on a Tensor takes real values, and gives a copy. Write t = np.nan_to_num(t)."
        )
    if x.dtype.kind != "f":
        return x.copy()
    limit, values = np.finfo(x.dtype).max, plain(x)
    for is_there, new in ((values != values, nan), (values == np.inf, posinf), (values == -np.inf, neginf)):
        new = np.where(values > 0, limit, -limit) if new is None else cast(as_array(new), x.dtype)
        x = np.where(is_there, new, x)
    return x


@implements(np.median)
def _median(a: Array, axis: Axis = None, *, overwrite_input: bool = False, keepdims: bool = False) -> Array:
    axes, size = axes_of(a, axis), count(a, axis)
    moved = moveaxis(a, axes, range(len(axes)))
    ordered = np.sort(moved.reshape((size, *moved.shape[len(axes) :])), 0)
    middle = np.mean(ordered[(size - 1) // 2 : size // 2 + 1], 0)
    if size:  # A NaN sorts last, and makes the median NaN.
        middle = middle + keep(plain(ordered)[-1], np.isnan(plain(ordered)[-1]))
    return across(middle, a, axes) if keepdims else middle


@op
def partition(x: Array, *, kth: Any, axis: int) -> Array:
    return np.partition(x, kth, axis)


def _partition_rule(g: Array, out: Array, x: Array, *, kth: Any, axis: int) -> SparseGradient:
    """The smallest value in the result is the smallest in `x`, and so on."""
    in_order = take_along_axis(g, np.argsort(plain(out), axis), axis)
    return SparseGradient(along_axis(x.shape, np.argsort(plain(x), axis), axis), in_order)


partition.defvjp(_partition_rule)


@implements(np.partition)
def _partition(a: Array, kth: Any, axis: int | None = -1) -> Array:
    return partition(np.ravel(a) if axis is None else a, kth=kth, axis=axis or 0)


@implements(np.bincount)
def _bincount(x: Array, weights: Array = None, minlength: int = 0) -> Array:
    """To compile it, or to map over `x`, give a `minlength` that covers every bin."""
    bins = plain(as_array(x))
    if weights is None:
        return np.bincount(bins, minlength=minlength)
    weights = as_array(weights)
    if bins.ndim != 1 or bins.shape != weights.shape:
        raise ShapeError(f"np.bincount needs two vectors of one length, but got {bins.shape} and {weights.shape}.")
    if (bins.dtype.kind not in "biu" and bins.size) or weights.dtype.kind == "c" or not holds(bins >= 0):
        raise DataError("np.bincount needs bins that are integers from 0 up, and real weights.")
    bins, length = bins.astype(np.intp), operator.index(minlength)
    if bins.size and not (length and holds(bins < length)):
        length = int(bins.max()) + 1
    return scatter_add(cast(weights, np.dtype(float)), indices=((bins,),), shape=(length,))
