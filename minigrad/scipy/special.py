"""The special functions that are not ufuncs. For the others, use `scipy.special` itself."""

from typing import Any

import numpy as np
import scipy.special

from minigrad.arrays import FLOATS, Array, Axis
from minigrad.errors import DataError
from minigrad.ops import holds, plain
from minigrad.ops.elementwise import keep
from minigrad.ops.op import op
from minigrad.ops.operand import as_array, as_operand
from minigrad.ops.reduce import log_sum_exp
from minigrad.ops.science import special
from minigrad.ops.science.statistics import as_inexact
from minigrad.ops.sums import total

__all__ = ["logsumexp", "polygamma"]


@op
def unweighted_logsumexp(x: Array, *, axis: Axis, keepdims: bool) -> Array:
    """The largest term is 1 after the shift. Leaving it to log1p keeps the digits of a small rest."""
    top = np.maximum.reduce(x, axis, keepdims=True)
    is_top = x == top
    with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
        rest = total(np.where(is_top, 0, np.exp(x - top)), axis, True)
        result = top + np.log1p(rest + (total(np.where(is_top, x.dtype.type(1), 0), axis, True) - 1))
    return result if keepdims else np.squeeze(result, axis)[()]


unweighted_logsumexp.defvjp(*log_sum_exp.rules)


def logsumexp(a: Array, axis: Axis = None, b: Array = None, keepdims: bool = False, return_sign: bool = False) -> Any:
    """log(sum(b * exp(a))) without overflow. With `return_sign`, the logarithm of its size, and its sign."""
    a = as_array(a)
    if b is None and not return_sign and a.ndim and a.size and a.dtype in FLOATS:  # A quarter of the work.
        return unweighted_logsumexp(a, axis=axis, keepdims=keepdims)
    b = as_operand(1.0 if b is None else b)
    a = a.astype(np.result_type(a.dtype, getattr(b, "dtype", b), 1.0), copy=False)
    a = np.broadcast_to(a, np.broadcast_shapes(a.shape, np.shape(b)) or (1,))
    counts = plain(b) != 0
    top = np.maximum.reduce(np.where(counts, plain(a), -np.inf), axis, keepdims=True, initial=-np.inf)
    shift = keep(top, np.isfinite(top))
    # A term whose weight is 0 still has a slope by that weight. It stops at about the largest that a float holds.
    limit, is_empty = int(np.log(np.finfo(a.dtype).max)), top == -np.inf
    exponents = np.where(counts | (plain(a) - shift < limit), a - shift, limit)
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        # The largest terms are added apart from the others, so that log1p can keep the digits of a small rest.
        powers, is_top = np.exp(exponents), (plain(a) == top) & counts & np.isfinite(top)
        excess = np.sum(b * np.where(is_top, np.expm1(keep(a - shift, is_top)), powers), axis, keepdims=True)
        weight = np.sum(b * is_top.astype(a.dtype), axis, keepdims=True)
        whole, is_near_1 = weight + excess, (plain(weight) == 1) & (abs(plain(excess)) < 0.5)
        size = np.where(is_near_1 | is_empty, 1, abs(whole) if return_sign else whole)
        result = np.log(size) + np.log1p(keep(weight - 1 + excess, is_near_1)) + np.where(is_empty, top, shift)
    result, sign = (each if keepdims else np.squeeze(each, axis)[()] for each in (result, np.sign(plain(whole))))
    return (result, sign) if return_sign else result


def polygamma(n: Array, x: Array) -> Array:
    """The nth derivative of the digamma function."""
    n, (x,) = plain(as_operand(n)), as_inexact(x)
    if not holds(np.greater_equal(n, 0) & np.equal(n % 1, 0)):
        raise DataError("polygamma's order must be a whole number, 0 or more.")
    if isinstance(n, int | float) and not hasattr(n, "shape"):
        return special.polygamma(n, x) if n else scipy.special.psi(x)
    return np.where(n == 0, scipy.special.psi(x), special.polygamma(np.maximum(n, 1), x))
