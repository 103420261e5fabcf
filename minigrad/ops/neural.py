"""The few primitives that networks need for speed or stability. Layers compose everything else."""

import numpy as np

from minigrad.arrays import Array, Axis
from minigrad.ops.elementwise import keep, sigmoid
from minigrad.ops.linalg import as_rows, product
from minigrad.ops.op import op, plain
from minigrad.ops.reduce import mean, shifted_exp, total, var


@op
def linear(x: Array, weight: Array, bias: Array) -> Array:
    """x @ weight.T + bias. As one op, it gives a weight gradient that is laid out like the weight."""
    out = product(as_rows(x), weight.T)
    if bias is not None:
        out += bias
    return out if x.ndim == 2 else out.reshape((*x.shape[:-1], len(weight)))


linear.defvjp(
    lambda g, out, x, weight, bias: product(g, weight) if g.ndim == 2 else product(as_rows(g), weight).reshape(x.shape),
    lambda g, out, x, weight, bias: product(as_rows(g).T, as_rows(x)),
    lambda g, out, x, weight, bias: total(as_rows(g), 0),
)


@op
def standardize(x: Array, *, axis: Axis, eps: float) -> Array:
    """(x - mean) / √(variance + eps)."""
    centred = x - mean(x, axis=axis, keepdims=True)
    centred *= 1 / np.sqrt(mean(centred * centred, axis=axis, keepdims=True) + eps)
    return centred


def _standardize_rule(g: Array, out: Array, x: Array, *, axis: Axis, eps: float) -> Array:
    along_out = out * mean(g * out, axis=axis, keepdims=True) + mean(g, axis=axis, keepdims=True)
    return (g - along_out) / np.sqrt(var(x, axis=axis, keepdims=True, ddof=0) + eps)


standardize.defvjp(_standardize_rule)


@op
def relu(x: Array) -> Array:
    return np.maximum(x, 0)


relu.defvjp(lambda g, out, x: keep(g, plain(x) > 0))


@op
def leaky_relu(x: Array, *, slope: float) -> Array:
    return _leak(x, x, slope)


def _leak(values: Array, x: Array, slope: float) -> Array:
    """`values` where x > 0, and `slope` times them elsewhere."""
    positive = plain(x) > 0
    return values * (positive + values.dtype.type(slope) * ~positive)


leaky_relu.defvjp(lambda g, out, x, *, slope: _leak(g, x, slope))


@op
def log_softmax(x: Array, *, axis: Axis) -> Array:
    _, shifted, powers = shifted_exp(x, axis)
    shifted -= np.log(np.maximum(total(powers, axis, keepdims=True), 1))
    return shifted


log_softmax.defvjp(lambda g, out, x, *, axis: g - np.exp(out) * total(g, axis, keepdims=True))


@op
def softplus(x: Array, *, threshold: float = np.inf) -> Array:
    """log(1 + exp(x)), and x itself above the threshold."""
    smooth = np.maximum(x, 0) + np.log1p(np.exp(-abs(x)))
    return smooth if threshold == np.inf else np.where(x > threshold, x, smooth)


softplus.defvjp(
    lambda g, out, x, *, threshold=np.inf: (
        g * sigmoid(x) if threshold == np.inf else g * np.maximum(sigmoid(x), plain(x) > threshold)
    )
)


@op
def pick(x: Array, chosen: Array, divisor: Array) -> Array:
    """The sum of the chosen elements over a constant divisor: the last step of a classifier's loss."""
    return np.add.reduce(keep(x, chosen), None) / divisor


pick.defvjp(lambda g, out, x, chosen, divisor: chosen * (g / divisor), None, None)
