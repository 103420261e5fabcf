"""Interpolation and polynomials, composed from other ops."""

import numpy as np

from minigrad.arrays import Array
from minigrad.errors import DataError, ShapeError
from minigrad.ops.elementwise import cast, keep, nonzero
from minigrad.ops.index import take
from minigrad.ops.op import as_array, holds, implements, plain


@implements(np.interp)
def _interp(
    x: Array, xp: Array, fp: Array, left: Array = None, right: Array = None, period: float | None = None
) -> Array:
    x, xp, fp = (cast(as_array(a), np.dtype(float)) for a in (x, xp, fp))
    if xp.ndim != 1 or xp.shape != fp.shape or not xp.size:
        raise ShapeError(f"np.interp needs xp and fp of one length, but got shapes {xp.shape} and {fp.shape}.")
    if period is not None:
        period, left, right = abs(period), None, None
        x, xp = x % period, xp % period
        order = np.argsort(xp)
        xp, fp = xp[order], fp[order]
        xp = np.concatenate([xp[-1:] - period, xp, xp[:1] + period])
        fp = np.concatenate([fp[-1:], fp, fp[:1]])
    gaps = xp[1:] - xp[:-1]
    if not holds(plain(gaps) >= 0):
        raise DataError("np.interp needs xp in increasing order. Sort xp and fp by np.argsort(xp).")

    # Segment 0 lies before the first point and the last segment after the last point. Both are flat.
    segment = np.searchsorted(plain(xp), plain(x), side="right")
    slopes = np.concatenate([[0.0], (fp[1:] - fp[:-1]) / nonzero(gaps), [0.0]])
    start = np.maximum(segment - 1, 0)
    result = take(fp, start) + take(slopes, segment) * keep(x - take(xp, start), ~np.isinf(x))
    if left is not None:
        result = np.where(x < xp[0], left, result)
    return result if right is None else np.where(x > xp[-1], right, result)


@implements(np.polyval)
def _polyval(p: Array, x: Array) -> Array:
    x = as_array(x)
    total = np.zeros_like(x)
    for coefficient in p if isinstance(p, list | tuple) else as_array(p):
        total = total * x + as_array(coefficient)
    return total
