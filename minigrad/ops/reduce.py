"""Ops that combine the elements along some axes."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from minigrad.arrays import FLOATS, Array, Axis, Shape
from minigrad.errors import ShapeError, UnsupportedError
from minigrad.ops.elementwise import cast, keep, nonzero
from minigrad.ops.index import diagonal
from minigrad.ops.op import Function, as_array, implements, op, plain
from minigrad.ops.shape import along, broadcast_to, flip, in_dtype, moveaxis

# These start twice as fast as np.sum and its kin.
_add: Function = np.add.reduce
_multiply: Function = np.multiply.reduce
_greatest: Function = np.maximum.reduce
_least: Function = np.minimum.reduce


def _axes(x: Array, axis: Axis) -> Shape:
    ndim = x.ndim
    if axis is None or ndim == 0:
        return tuple(range(ndim))
    return tuple([normalize_axis_index(i, ndim) for i in (axis if isinstance(axis, tuple) else (axis,))])


def total(x: Array, axis: Axis, keepdims: bool = False) -> Array:
    """np.add.reduce. Over short rows or down columns that is slow, and a product with ones is several times quicker."""
    if type(x) is np.ndarray and x.size > 8192 and axis is not None and x.flags.c_contiguous and x.dtype in FLOATS:
        axes, count = _axes(x, axis), _count(x, axis)
        is_leading = axes == tuple(range(len(axes))) and 1 < count < x.size
        if is_leading or (axes == tuple(range(x.ndim - len(axes), x.ndim)) and 1 < count <= 256):
            ones = np.empty(count, x.dtype)
            ones.fill(1)
            sums = ones.dot(x.reshape(count, -1)) if is_leading else x.reshape(-1, count).dot(ones)
            return sums.reshape([1 if i in axes else n for i, n in enumerate(x.shape) if keepdims or i not in axes])
    return _add(x, axis, keepdims=keepdims)


def _count(x: Array, axis: Axis) -> int:
    return x.size if axis is None else math.prod(x.shape[i] for i in _axes(x, axis))


def _restore(reduced: Array, x: Array, axis: Axis, keepdims: bool) -> Array:
    """Put the reduced axes back with length 1, so that the result broadcasts against `x`."""
    if keepdims or axis is None:
        return reduced
    axes = _axes(x, axis)
    return reduced.reshape([1 if i in axes else n for i, n in enumerate(x.shape)])


@op
def sum(x: Array, *, axis: Axis = None, keepdims: bool = False) -> Array:
    return total(x, axis, keepdims=keepdims)


sum.defvjp(lambda g, out, x, *, axis=None, keepdims=False: broadcast_to(_restore(g, x, axis, keepdims), shape=x.shape))


def sum_to_shape(g: Array, shape: Shape) -> Array:
    """Undo broadcasting: an element that was used many times receives the sum of their gradients."""
    extra = g.ndim - len(shape)
    if g.shape[extra:] == shape:
        return total(g, tuple(range(extra)))
    stretched = [extra + i for i, n in enumerate(shape) if n == 1]
    return total(g, (*range(extra), *stretched)).reshape(shape)


@op
def mean(x: Array, *, axis: Axis = None, keepdims: bool = False) -> Array:
    if x.dtype.kind != "f" or x.dtype.itemsize < 4:
        return np.mean(x, axis, keepdims=keepdims)
    return total(x, axis, keepdims=keepdims) / _count(x, axis)


mean.defvjp(
    lambda g, out, x, *, axis=None, keepdims=False: broadcast_to(
        _restore(g, x, axis, keepdims) / (_count(x, axis) or 1), shape=x.shape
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
    winners = plain(x) == _restore(plain(out), x, axis, keepdims)
    ties = np.count_nonzero(winners) if axis is None else _add(winners, axis, keepdims=keepdims)
    return keep(_restore(g / cast(ties, g.dtype), x, axis, keepdims), winners)


max.defvjp(_extreme_rule)
min.defvjp(_extreme_rule)


@op
def prod(x: Array, *, axis: Axis = None, keepdims: bool = False) -> Array:
    return _multiply(x, axis, keepdims=keepdims)


def _product_of_others(x: Array) -> Array:
    """Along the first axis. Pairing halves needs no division, so zeros and underflow come out right."""
    half, odd = divmod(len(x), 2)
    if half == 0:
        return np.ones_like(x)
    first, second = x[:half], x[half : 2 * half]
    if len(x) == 2:
        return x[::-1]
    others = _product_of_others(np.concatenate([first * second, x[-1:]]) if odd else first * second)
    pairs = others[:half]
    return np.concatenate([pairs * second, pairs * first, others[half:]])


def _prod_rule(g: Array, out: Array, x: Array, *, axis: Axis = None, keepdims: bool = False) -> Array:
    if axis is None:
        return g * _product_of_others(x.reshape(-1)).reshape(x.shape)
    axes = _axes(x, axis)
    front = tuple(range(len(axes)))
    moved = moveaxis(x, axes, front)
    others = _product_of_others(moved.reshape((_count(x, axis), *moved.shape[len(axes) :])))
    return _restore(g, x, axis, keepdims) * moveaxis(others.reshape(moved.shape), front, axes)


prod.defvjp(_prod_rule)


@op
def var(x: Array, *, axis: Axis, keepdims: bool, ddof: float) -> Array:
    squares = np.square(abs(_centred(x, axis)) if x.dtype.kind == "c" else _centred(x, axis))
    return total(squares, axis, keepdims=keepdims) / _freedom(x, axis, ddof)


def _centred(x: Array, axis: Axis) -> Array:
    return x - mean(x, axis=axis, keepdims=True)


def _freedom(x: Array, axis: Axis, ddof: float) -> float:
    return _count(x, axis) - float(ddof) if _count(x, axis) > ddof else 0


var.defvjp(
    lambda g, out, x, *, axis, keepdims, ddof: (
        _centred(x, axis) * _restore(2 * g / _freedom(x, axis, ddof), x, axis, keepdims)
    )
)


@op
def root(x: Array, *, degree: float = 2) -> Array:
    """The root of a sum of powers. At 0, where that has a kink, the gradient is 0 rather than NaN."""
    return np.sqrt(x) if degree == 2 else x ** (1 / degree)


root.defvjp(lambda g, out, x, *, degree=2: g * (out / (degree * nonzero(x))))


@op
def length(x: Array, *, axis: Axis, keepdims: bool) -> Array:
    """The Euclidean norm. At 0, where it has a kink, the gradient is 0 rather than NaN."""
    if axis is None:
        return np.linalg.norm(x, axis=None, keepdims=keepdims)
    return np.sqrt(total(x * x, axis, keepdims=keepdims))


length.defvjp(lambda g, out, x, *, axis, keepdims: x * _restore(g / nonzero(out), x, axis, keepdims))


@op
def cumsum(x: Array, *, axis: int) -> Array:
    return x.cumsum(axis)


cumsum.defvjp(lambda g, out, x, *, axis: flip(cumsum(flip(g, axis=axis), axis=axis), axis=axis))


def shifted_exp(x: Array, axis: Axis) -> tuple[Array, Array, Array]:
    """(top, x - top, exp(x - top)), where top is the maximum, kept finite so that -inf gives no NaN."""
    top = _greatest(x, axis, keepdims=True, initial=_LOWEST[x.dtype.itemsize])
    shifted = x - top
    return top, shifted, np.exp(shifted)


_LOWEST = {np.dtype(t).itemsize: float(np.finfo(t).min) for t in (np.float16, np.float32, np.float64)}


@op
def softmax(x: Array, *, axis: Axis) -> Array:
    """A row of nothing but -inf gives zeros. Every other row's sum is at least 1 already."""
    powers = shifted_exp(x, axis)[2]
    powers /= np.maximum(total(powers, axis, keepdims=True), 1)
    return powers


softmax.defvjp(lambda g, out, x, *, axis: out * (g - total(g * out, axis, keepdims=True)))


@op
def log_sum_exp(x: Array, *, axis: Axis, keepdims: bool) -> Array:
    top, _, powers = shifted_exp(np.minimum(x, -_LOWEST[x.dtype.itemsize]), axis)
    summed = total(powers, axis, keepdims=keepdims)
    # The true maximum carries the infinities, so that log never sees 0.
    top = _greatest(x, axis, keepdims=keepdims, initial=-np.inf)
    return top + np.log(np.maximum(summed, 1))


log_sum_exp.defvjp(lambda g, out, x, *, axis, keepdims: _restore(g, x, axis, keepdims) * softmax(x, axis=axis))


def logsumexp(x: Array, axis: Axis = None, keepdims: bool = False) -> Array:
    """log(sum(exp(x))) without overflow."""
    x = as_array(x)
    return log_sum_exp(x if x.dtype.kind == "f" else x.astype(float), axis=axis, keepdims=keepdims)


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


@implements(np.std)
def _std(a: Array, axis: Axis = None, dtype: Any = None, **options: Any) -> Array:
    return root(_var(a, axis, dtype, **options))


@implements(np.cumsum)
def _cumsum(a: Array, axis: int | None = None, dtype: Any = None) -> Array:
    if axis is None or a.ndim == 0:
        a, axis = np.ravel(a), 0
    return in_dtype(cumsum(in_dtype(a, dtype), axis=axis), dtype)


@implements(np.trace)
def _trace(a: Array, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Array:
    return _sum(diagonal(a, offset, axis1, axis2), -1, dtype)


@implements(np.diff)
def _diff(a: Array, n: int = 1, axis: int = -1, prepend: Array = None, append: Array = None) -> Array:
    if n < 0:
        raise ShapeError(f"np.diff needs an order of 0 or more, but got {n}.")
    if n and (prepend is not None or append is not None):
        a = as_array(a)
        edge = list(a.shape)
        edge[axis] = 1
        parts = [as_array(part) for part in (prepend, a, append) if part is not None]
        a = np.concatenate([part if part.ndim else np.broadcast_to(part, edge) for part in parts], axis)
    for _ in range(n):
        later, earlier = a[along(axis, a.ndim, slice(1, None))], a[along(axis, a.ndim, slice(-1))]
        a = later != earlier if a.dtype == bool else later - earlier
    return a


@implements(np.linalg.norm)
def _norm(x: Array, ord: Any = None, axis: Axis = None, keepdims: bool = False) -> Array:
    if x.dtype.kind != "f":
        x = abs(x).astype(float)
    if not x.size:
        np.linalg.norm(plain(x), ord, axis)  # Which empty norms are errors depends on NumPy's version.
    if ord is None and axis is None:
        return length(x, axis=None, keepdims=keepdims)
    axes = _axes(x, axis)
    if (len(axes), ord) in ((1, None), (1, 2), (2, None), (2, "fro")):
        return length(x, axis=axes, keepdims=keepdims)
    if len(axes) == 2 and ord in (1, -1, np.inf, -np.inf):
        sums = sum(abs(x), axis=axes[0] if abs(ord) == 1 else axes[1], keepdims=True)
        return _extreme(sums, ord, axes, keepdims)
    if len(axes) != 1 or isinstance(ord, str):
        raise UnsupportedError(
            f"np.linalg.norm has no rule for ord={ord!r} over {len(axes)} axes. Write one with @mg.op."
        )
    if abs(ord) == np.inf:
        return _extreme(abs(x), ord, axes, keepdims)
    if ord in (0, 1):
        return sum(abs(x if ord else np.sign(x)), axis=axes, keepdims=keepdims)
    return root(sum(abs(x) ** float(ord), axis=axes, keepdims=keepdims), degree=float(ord))


def _extreme(sizes: Array, ord: float, axes: Shape, keepdims: bool) -> Array:
    if ord < 0:
        return min(sizes, axis=axes, keepdims=keepdims)
    return (max if _count(sizes, axes) else sum)(sizes, axis=axes, keepdims=keepdims)


# What `ufunc.reduce` does on a Tensor.
REDUCTIONS: dict[Any, Function] = {
    np.add: _sum,
    np.multiply: _prod,
    np.maximum: _max,
    np.minimum: _min,
    np.logaddexp: logsumexp,
}
