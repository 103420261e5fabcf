"""softmax and its logarithm, computed from x minus its maximum so that nothing overflows."""

import numpy as np

from minigrad.arrays import Array, Axis
from minigrad.ops.op import op
from minigrad.ops.sums import total

HIGHEST = {np.dtype(t): float(np.finfo(t).max) for t in (np.float16, np.float32, np.float64)}


def _shifted(x: Array, axis: Axis) -> Array:
    """x minus its maximum, which is kept finite so that a row of nothing but -inf gives no NaN."""
    return x - np.maximum.reduce(x, axis, keepdims=True, initial=-HIGHEST[x.dtype])


def row_sums(powers: Array, axis: Axis, keepdims: bool = True) -> Array:
    """Each is at least 1 already, but for a row of nothing but -inf."""
    return np.maximum(total(powers, axis, keepdims), 1)


@op
def softmax(x: Array, *, axis: Axis) -> Array:
    powers = np.exp(_shifted(x, axis))
    powers /= row_sums(powers, axis)
    return powers


softmax.defvjp(lambda g, out, x, *, axis: out * (g - total(g * out, axis, True)))


@op
def log_softmax(x: Array, *, axis: Axis) -> Array:
    shifted = _shifted(x, axis)
    shifted -= np.log(row_sums(np.exp(shifted), axis))
    return shifted


log_softmax.defvjp(lambda g, out, x, *, axis: g - np.exp(out) * total(g, axis, True))
