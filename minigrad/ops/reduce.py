"""Ops that combine the elements along some axes."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from minigrad.arrays import FLOATS, Array, Axis, Function, Shape
from minigrad.errors import DTypeError
from minigrad.ops.elementwise import cast, keep
from minigrad.ops.index import diagonal
from minigrad.ops.op import op
from minigrad.ops.operand import as_array, plain
from minigrad.ops.registry import implements
from minigrad.ops.shape import along, broadcast_to, in_dtype, moveaxis
from minigrad.ops.softmaxes import HIGHEST, row_sums, softmax
from minigrad.ops.sums import exact_average, total

# These start twice as fast as np.sum and its kin.
_add: Function = np.add.reduce
_multiply: Function = np.multiply.reduce
_greatest: Function = np.maximum.reduce
_least: Function = np.minimum.reduce


def axes_of(x: Array, axis: Axis) -> Shape:
    ndim = x.ndim
    if axis is None or ndim == 0:
        return tuple(range(ndim))
    return tuple([normalize_axis_index(i, ndim) for i in (axis if isinstance(axis, tuple) else (axis,))])


def count(x: Array, axis: Axis) -> int:
    return x.size if axis is None else math.prod([x.shape[i] for i in axes_of(x, axis)])


def across(values: Array, x: Array, axes: Shape) -> Array:
    """Values for each place outside `axes`, shaped to broadcast against `x`."""
    return values.reshape([1 if axis in axes else n for axis, n in enumerate(x.shape)])


def restored(reduced: Array, x: Array, axis: Axis, keepdims: bool) -> Array:
    """Put the reduced axes back with length 1, so that the result broadcasts against `x`."""
    if keepdims or axis is None:
        return reduced
    return across(reduced, x, axes_of(x, axis))


@op(saves=False, complex=True)
def sum(x: Array, *, axis: Axis = None, keepdims: bool = False) -> Array:
    return total(x, axis, keepdims)


sum.defvjp(lambda g, out, x, *, axis=None, keepdims=False: broadcast_to(restored(g, x, axis, keepdims), shape=x.shape))


def sum_to_shape(g: Array, shape: Shape) -> Array:
    """Undo broadcasting: an element that was used many times receives the sum of their gradients."""
    extra = g.ndim - len(shape)
    if g.shape[extra:] == shape:
        return total(g, tuple(range(extra)))
    stretched = [extra + i for i, n in enumerate(shape) if n == 1]
    return total(g, (*range(extra), *stretched)).reshape(shape)


@op(saves=False, complex=True)
def mean(x: Array, *, axis: Axis = None, keepdims: bool = False) -> Array:
    if x.dtype not in FLOATS:
        return np.mean(x, axis, keepdims=keepdims)
    return total(x, axis, keepdims) / count(x, axis)


mean.defvjp(
    lambda g, out, x, *, axis=None, keepdims=False: broadcast_to(
        restored(g, x, axis, keepdims) / (count(x, axis) or 1), shape=x.shape
    )
)


@op
def max(x: Array, *, axis: Axis = None, keepdims: bool = False) -> Array:
    return _greatest(x, axis, keepdims=keepdims)


@op
def min(x: Array, *, axis: Axis = None, keepdims: bool = False) -> Array:
    return _least(x, axis, keepdims=keepdims)


def _extreme_rule(g: Array, out: Array, x: Array, *, axis: Axis = None, keepdims: bool = False) -> Array:
    """Elements that tie for the extreme share the gradient equally."""
    winners = plain(x) == restored(plain(out), x, axis, keepdims)
    ties = np.count_nonzero(winners) if axis is None else _add(winners, axis, keepdims=keepdims)
    return keep(restored(g / cast(ties, g.dtype), x, axis, keepdims), winners)


max.defvjp(_extreme_rule)
min.defvjp(_extreme_rule)


@op(complex=True)
def prod(x: Array, *, axis: Axis = None, keepdims: bool = False) -> Array:
    return _multiply(x, axis, keepdims=keepdims)


def product_of_others(x: Array) -> Array:
    """Along the first axis. Pairing halves needs no division, so zeros and underflow come out right."""
    half, odd = divmod(len(x), 2)
    if half == 0:
        return np.ones_like(x)
    first, second = x[:half], x[half : 2 * half]
    if len(x) == 2:
        return x[::-1]
    others = product_of_others(np.concatenate([first * second, x[-1:]]) if odd else first * second)
    pairs = others[:half]
    return np.concatenate([pairs * second, pairs * first, others[half:]])


def _prod_rule(g: Array, out: Array, x: Array, *, axis: Axis = None, keepdims: bool = False) -> Array:
    if axis is None:
        return g * product_of_others(x.reshape(-1)).reshape(x.shape)
    axes = axes_of(x, axis)
    front = tuple(range(len(axes)))
    moved = moveaxis(x, axes, front)
    others = product_of_others(moved.reshape((count(x, axis), *moved.shape[len(axes) :])))
    return restored(g, x, axis, keepdims) * moveaxis(others.reshape(moved.shape), front, axes)


prod.defvjp(_prod_rule)


@op
def var(x: Array, *, axis: Axis, keepdims: bool, ddof: float) -> Array:
    squares = abs(centred(x, axis)) if x.dtype.kind == "c" else centred(x, axis)
    squares *= squares
    return total(squares, axis, keepdims) / freedom(x, axis, ddof)


def centred(x: Array, axis: Axis) -> Array:
    return x - (exact_average(x, axis) if x.dtype in FLOATS else mean(x, axis=axis, keepdims=True))


def freedom(x: Array, axis: Axis, ddof: float) -> float:
    return count(x, axis) - float(ddof) if count(x, axis) > ddof else 0


var.defvjp(
    lambda g, out, x, *, axis, keepdims, ddof: (
        centred(x, axis) * restored(2 * g / freedom(x, axis, ddof), x, axis, keepdims)
    )
)


@op(complex=True)
def cumsum(x: Array, *, axis: int) -> Array:
    return x.cumsum(axis)


def _cumsum_rule(g: Array, out: Array, x: Array, *, axis: int) -> Array:
    backwards = along(axis, x.ndim, slice(None, None, -1))
    return g[backwards].cumsum(axis)[backwards]


cumsum.defvjp(_cumsum_rule)


@op(complex=True)
def cumprod(x: Array, *, axis: int) -> Array:
    return np.cumprod(x, axis)


def _cumprod_rule(g: Array, out: Array, x: Array, *, axis: int) -> Array:
    """The product before each element, times s[i] = g[i] + x[i + 1] * s[i + 1]. With no division, zeros are right."""
    sums, factors, out = (moveaxis(each, axis, 0) for each in (g, x, out))
    factors, reach = factors[1:], 1
    while reach < len(sums):  # Each round doubles how many terms each sum has.
        sums = np.concatenate([sums[:-reach] + factors * sums[reach:], sums[-reach:]])
        factors, reach = factors[:-reach] * factors[reach:], 2 * reach
    return moveaxis(np.concatenate([sums[:1], sums[1:] * out[:-1]]), 0, axis)


cumprod.defvjp(_cumprod_rule)


@op
def log_sum_exp(x: Array, *, axis: Axis, keepdims: bool) -> Array:
    top, limit = _greatest(x, axis, keepdims=keepdims, initial=-np.inf), HIGHEST[x.dtype]
    shift = restored(np.minimum(np.maximum(top, -limit), limit), x, axis, keepdims)  # Finite, to avoid inf - inf.
    return top + np.log(row_sums(np.exp(x - shift), axis, keepdims))


log_sum_exp.defvjp(lambda g, out, x, *, axis, keepdims: restored(g, x, axis, keepdims) * softmax(x, axis=axis))


def logsumexp(x: Array, axis: Axis = None, keepdims: bool = False) -> Array:
    """log(sum(exp(x))) without overflow."""
    x = as_array(x)
    if x.dtype.kind == "c":
        raise DTypeError("logsumexp takes real values, and these are complex. Write np.log(np.sum(np.exp(z))).")
    return log_sum_exp(x if x.dtype in HIGHEST else x.astype(float), axis=axis, keepdims=keepdims)


@implements(np.sum)
def _sum(a: Array, axis: Axis = None, dtype: Any = None, *, keepdims: bool = False) -> Array:
    return in_dtype(sum(in_dtype(a, dtype), axis=axis, keepdims=keepdims), dtype)


@implements(np.mean)
def _mean(a: Array, axis: Axis = None, dtype: Any = None, *, keepdims: bool = False) -> Array:
    return in_dtype(mean(in_dtype(a, dtype), axis=axis, keepdims=keepdims), dtype)


@implements(np.prod)
def _prod(a: Array, axis: Axis = None, dtype: Any = None, *, keepdims: bool = False) -> Array:
    return in_dtype(prod(in_dtype(a, dtype), axis=axis, keepdims=keepdims), dtype)


@implements(np.max, np.amax)
def _max(a: Array, axis: Axis = None, *, keepdims: bool = False) -> Array:
    return max(a, axis=axis, keepdims=keepdims)


@implements(np.min, np.amin)
def _min(a: Array, axis: Axis = None, *, keepdims: bool = False) -> Array:
    return min(a, axis=axis, keepdims=keepdims)


@implements(np.var)
def _var(
    a: Array, axis: Axis = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False, correction: float = 0
) -> Array:
    return var(in_dtype(a, dtype), axis=axis, keepdims=keepdims, ddof=ddof or correction)


def _running(total: Function, a: Array, axis: int | None = None, dtype: Any = None) -> Array:
    if axis is None or a.ndim == 0:
        a, axis = np.ravel(a), 0
    return in_dtype(total(in_dtype(a, dtype), axis=axis), dtype)


@implements(np.cumsum)
def _cumsum(a: Array, axis: int | None = None, dtype: Any = None) -> Array:
    return _running(cumsum, a, axis, dtype)


@implements(np.cumprod)
def _cumprod(a: Array, axis: int | None = None, dtype: Any = None) -> Array:
    return _running(cumprod, a, axis, dtype)


@implements(np.trace)
def _trace(a: Array, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Array:
    return _sum(diagonal(a, offset, axis1, axis2), -1, dtype)


# What `ufunc.reduce` does on a Tensor.
REDUCTIONS: dict[Any, Function] = {
    np.add: _sum,
    np.multiply: _prod,
    np.maximum: _max,
    np.minimum: _min,
    np.logaddexp: logsumexp,
}
