"""Differences, interpolation and polynomials."""

import math

import numpy as np

from minigrad.arrays import Array
from minigrad.errors import DataError, ShapeError, UnsupportedError
from minigrad.ops.elementwise import cast, keep, one_for_zero
from minigrad.ops.index import take
from minigrad.ops.op import op
from minigrad.ops.operand import as_array, plain
from minigrad.ops.registry import implements
from minigrad.ops.shape import along
from minigrad.ops.stand_in import all_finite, holds


@op(complex=True)
def differences(x: Array, *, axis: int) -> Array:
    later, earlier = x[along(axis, x.ndim, slice(1, None))], x[along(axis, x.ndim, slice(-1))]
    return later != earlier if x.dtype == bool else later - earlier


def _differences_rule(g: Array, out: Array, x: Array, *, axis: int) -> Array:
    if not g.size:
        return np.zeros(x.shape, x.dtype)
    before = along(axis, g.ndim, ...)[:-1]
    inner = g[*before, :-1] - g[*before, 1:]
    return np.concatenate([-g[*before, :1], inner, g[*before, -1:]], axis)


differences.defvjp(_differences_rule)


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
        a = differences(a, axis=axis)
    return a


@implements(np.interp)
def _interp(
    x: Array, xp: Array, fp: Array, left: Array = None, right: Array = None, period: float | None = None
) -> Array:
    x, xp, fp = map(as_array, (x, xp, fp))
    if "c" in (x.dtype.kind, xp.dtype.kind, fp.dtype.kind):
        raise UnsupportedError("np.interp takes real Tensors. Interpolate the real and imaginary parts apart.")
    x, xp, fp = (cast(a, np.dtype(float)) for a in (x, xp, fp))
    if xp.ndim != 1 or xp.shape != fp.shape or not xp.size:
        raise ShapeError(f"np.interp needs xp and fp of one length, but got shapes {xp.shape} and {fp.shape}.")
    if period is not None:
        period, left, right = abs(period), None, None
        x, xp = x % period, xp % period
        order = np.argsort(xp)
        xp, fp = xp[order], fp[order]
        xp = np.concatenate([xp[-1:] - period, xp, xp[:1] + period])
        fp = np.concatenate([fp[-1:], fp, fp[:1]])
    if not (all_finite(plain(xp)) and all_finite(plain(fp))):
        raise DataError("np.interp needs finite xp and fp on Tensors. Leave out the points that are not.")
    gaps = xp[1:] - xp[:-1]
    if not holds(plain(gaps) >= 0):
        raise DataError("np.interp needs xp in increasing order. Sort xp and fp by np.argsort(xp).")

    # Segment 0 lies before the first point and the last segment after the last point. Both are flat.
    segment = np.searchsorted(plain(xp), plain(x), side="right")
    slopes = np.concatenate([np.zeros(1), (fp[1:] - fp[:-1]) / one_for_zero(gaps), np.zeros(1)])
    start = np.maximum(segment - 1, 0)
    result = take(fp, start) + take(slopes, segment) * keep(x - take(xp, start), ~np.isinf(x))
    if left is not None:
        result = np.where(x < xp[0], left, result)
    return result if right is None else np.where(x > xp[-1], right, result)


@implements(np.polyval)
def _polyval(p: Array, x: Array) -> Array:
    x = as_array(x)
    coefficients = [as_array(each) for each in (p if isinstance(p, list | tuple) else as_array(p))]
    total = coefficients[0] if len(coefficients) > 1 else np.zeros_like(x)
    for coefficient in coefficients[len(coefficients) > 1 :]:
        total = total * x + coefficient
    return total


@op(numpy=np.sinc, complex=True)
def sinc(x: Array) -> Array:
    y = np.where(x == 0, 1e-20, x * np.pi)
    return np.sin(y) / y


def _sinc_rule(g: Array, out: Array, x: Array) -> Array:
    """Near 0 the quotient loses its digits, so there it is the series."""
    y = x * np.pi
    is_small = abs(plain(y)) < 0.5
    small, large, series = keep(y, is_small), np.where(is_small, 1, y), 0.0
    squares = small * small
    for n in range(16, 0, -2):
        series = -n / math.factorial(n + 1) - series * squares
    return g * np.pi * np.where(is_small, series * small, (np.cos(large) - out) / large)


sinc.defvjp(_sinc_rule)
