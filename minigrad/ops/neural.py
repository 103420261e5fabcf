"""The few primitives that networks need for speed or stability. Layers compose everything else."""

import numpy as np

from minigrad.arrays import Array, Shape
from minigrad.ops.elementwise import keep, one_for_zero, sigmoid
from minigrad.ops.linalg import as_rows, linear, product
from minigrad.ops.op import op
from minigrad.ops.operand import Operand, plain
from minigrad.ops.reduce import across
from minigrad.ops.softmaxes import softmax
from minigrad.ops.sums import average, total


@op
def variance(x: Array, mean: Array, *, axes: Shape) -> Array:
    """The variance of `x`, given its mean."""
    squares = x - mean
    squares *= squares
    return average(squares, axes)


variance.defvjp(lambda g, out, x, mean, *, axes: (x - average(x, axes)) * (g * (2 * out.size / (x.size or 1))), None)


@op
def standardize(x: Array, mean: Array, variance: Array, *, axes: Shape, eps: float) -> Array:
    """(x - mean) / √(variance + eps), given x's own mean and variance. The rule for x covers their share too."""
    centred = x - mean
    centred *= 1 / np.sqrt(variance + eps)
    return centred


def _standardize_rule(
    g: Array, out: Array, x: Array, mean: Array, variance: Array, *, axes: Shape, eps: float
) -> Array:
    return (g - average(g, axes) - out * average(g * out, axes)) * (1 / np.sqrt(variance + eps))


standardize.defvjp(_standardize_rule, None, None)


@op
def affine(x: Array, weight: Array, bias: Array, *, axes: Shape) -> Array:
    """x * weight + bias, where those are the same all along `axes`. Either may be None."""
    out = x if weight is None else x * across(weight, x, axes)
    return out if bias is None else out + across(bias, x, axes)


affine.defvjp(
    lambda g, out, x, weight, bias, *, axes: g if weight is None else g * across(weight, x, axes),
    lambda g, out, x, weight, bias, *, axes: total(g * x, axes),
    lambda g, out, x, weight, bias, *, axes: total(g, axes),
)


@op
def relu(x: Array) -> Array:
    # Against one number, np.maximum has no vector loop and clip has. That saves a tenth of lenet's step.
    return x.clip(0, np.inf) if type(x) is np.ndarray and x.size > 3000 else np.maximum(x, 0)


relu.defvjp(lambda g, out, x: keep(g, plain(x) > 0))


def _slopes(x: Array, below: float) -> Array:
    """1 where x > 0, and `below` elsewhere."""
    above = (plain(x) > 0).astype(x.dtype)
    return above + below * (1 - above)


@op
def leaky_relu(x: Array, *, slope: float) -> Array:
    return x * _slopes(x, slope)


leaky_relu.defvjp(lambda g, out, x, *, slope: g * _slopes(x, slope))


@op
def elu(x: Array, *, alpha: float) -> Array:
    return np.maximum(x, 0) + alpha * np.expm1(np.minimum(x, 0))


elu.defvjp(lambda g, out, x, *, alpha: g * np.exp(keep(x, plain(x) <= 0)) * (1 if alpha == 1 else _slopes(x, alpha)))


@op
def softplus(x: Array, *, threshold: float) -> Array:
    """log(1 + exp(x)), and x itself above the threshold."""
    excess = np.log1p(np.exp(-abs(x)))
    if threshold < 0:
        return np.where(x > threshold, x, np.maximum(x, 0) + excess)
    return np.maximum(x, 0) + (excess if threshold == np.inf else excess * (x <= threshold))


softplus.defvjp(
    lambda g, out, x, *, threshold: (
        g * (sigmoid(x) if threshold == np.inf else np.maximum(sigmoid(x), plain(x) > threshold))
    )
)


@op
def huber(error: Array, *, delta: float) -> Array:
    clipped = error.clip(-delta, delta)
    return (clipped * -0.5 + error) * clipped


huber.defvjp(lambda g, out, error, *, delta: g * error.clip(-delta, delta))


@op
def log_loss(p: Array, target: Array) -> Array:
    """Binary cross-entropy, where 0 * log(0) is 0."""
    return (target - 1) * np.log1p((p == 1) - p) - target * np.log(one_for_zero(p))


log_loss.defvjp(
    lambda g, out, p, target: g * ((1 - target) / one_for_zero(1 - p) - target / one_for_zero(p)),
    lambda g, out, p, target: g * (np.log1p((plain(p) == 1) - p) - np.log(one_for_zero(p))),
)


@op
def logistic_loss(z: Array, target: Array) -> Array:
    """`log_loss(sigmoid(z), target)`. An infinite z on the side of its target costs nothing."""
    slope = (z > 0) - target
    return keep(z, slope != 0) * slope + np.log1p(np.exp(-abs(z)))


def _logistic_loss_rule(g: Array, out: Array, z: Array, target: Array) -> Array:
    """sigmoid(z) - target, with the sigmoid taken on the side where it is small and so keeps its digits."""
    is_positive = (plain(z) > 0).astype(z.dtype)
    flip = 1 - 2 * is_positive
    return g * (is_positive - target + flip * sigmoid(flip * z))


logistic_loss.defvjp(_logistic_loss_rule, lambda g, out, z, target: -(g * z))


def one_hot(labels: Array, classes: int, axis: int) -> Array:
    """labels == np.arange(classes) along an axis, where `labels` has length 1."""
    trailing = labels.ndim - 1 - axis
    if type(labels) is np.ndarray and labels.size > 1000 > 10 * classes and labels.dtype == np.intp and not trailing:
        # Looking up many short rows is quicker than comparing them: 1.9× on a large NLLLoss.
        return np.eye(classes + 2, classes, -1, bool).take(labels[..., 0] + 1, 0, mode="clip")
    return labels == (np.arange(classes).reshape((-1,) + (1,) * trailing) if trailing else np.arange(classes))


@op
def pick(x: Array, chosen: Array, divisor: Array) -> Array:
    """The sum of the chosen elements over a constant divisor: the last step of a classifier's loss."""
    return total(keep(x, chosen), None) / divisor


pick.defvjp(lambda g, out, x, chosen, divisor: chosen * (g / divisor), None, None)


@op
def cross_entropy(logits: Array, shares: Array, *, log_p: Array, axis: int) -> Array:
    """-sum(shares * log_p), given log_p = log_softmax(logits). For a mean over N labels, each has the share 1 / N."""
    return -total(keep(log_p, shares != 0) * shares, None)


def _cross_entropy_rule(g: Array, out: Array, logits: Array, shares: Array, *, log_p: Array, axis: int) -> Array:
    # log_p has no graph, so a rule that is to be differentiated again starts from the logits.
    probabilities = softmax(logits, axis=axis) if isinstance(logits, Operand) else np.exp(log_p)
    return (probabilities * total(shares, axis, True) - shares) * g


cross_entropy.defvjp(_cross_entropy_rule, None)


@op
def mean_squared_error(prediction: Array, target: Array) -> Array:
    errors = prediction - target
    return total(errors * errors, None) / errors.size


mean_squared_error.defvjp(
    lambda g, out, prediction, target: (prediction - target) * (g * (2 / (target.size or 1))),
    lambda g, out, prediction, target: (target - prediction) * (g * (2 / (target.size or 1))),
)


def _lstm_gates(from_input: Array, h: Array, weight: Array) -> tuple[Array, ...]:
    """The gates that write, forget and read, and the candidate for c."""
    scores, n = from_input + linear(h, weight, None), len(weight) // 4
    gates = sigmoid(scores)
    return gates[..., :n], gates[..., n : 2 * n], gates[..., 3 * n :], np.tanh(scores[..., 2 * n : 3 * n])


def lstm_step(from_input: Array, h: Array, c: Array, weight: Array) -> tuple[Array, Array]:
    """The new h and c, given the input after its linear layer and both biases."""
    write, forget, read, candidate = _lstm_gates(from_input, h, weight)
    c = forget * c + write * candidate
    return read * np.tanh(c), c


@op
def lstm_steps(from_inputs: Array, h: Array, c: Array, weight: Array) -> Array:
    """h and c after each time step, as (2, time, ...). As one op, it makes an eager LSTM four times quicker."""
    hs, cs, weight = [], [], weight.T.copy().T  # Each step multiplies by its transpose, which is quicker in C order.
    for from_input in from_inputs:
        h, c = lstm_step(from_input, h, c, weight)
        hs.append(h)
        cs.append(c)
    return np.stack(hs + cs).reshape((2, len(hs), *c.shape))


def _lstm_steps_rule(g: Array, out: Array, from_inputs: Array, h: Array, c: Array, weight: Array) -> tuple[Array, ...]:
    """Backpropagation through time. The slopes within each step are worked out for all the steps at once."""
    old_h, old_c = np.concatenate([h[None], out[0, :-1]]), np.concatenate([c[None], out[1, :-1]])
    write, forget, read, candidate = _lstm_gates(from_inputs, old_h, weight)
    squashed = np.tanh(out[1])
    h_by_c = read * (1 - squashed * squashed)
    by_scores = [candidate * write * (1 - write), old_c * forget * (1 - forget), write * (1 - candidate * candidate)]
    slopes = np.concatenate([*by_scores, squashed * read * (1 - read)], -1)

    for_h, for_c, for_scores = 0, 0, []
    for t in reversed(range(len(from_inputs))):
        for_h = g[0, t] + for_h
        for_c = g[1, t] + for_c + for_h * h_by_c[t]
        for_scores.append(np.concatenate([for_c, for_c, for_c, for_h], -1) * slopes[t])
        for_h, for_c = product(for_scores[-1], weight), for_c * forget[t]
    for_inputs = np.stack(for_scores[::-1])
    return for_inputs, for_h, for_c, product(as_rows(for_inputs).T, as_rows(old_h))


lstm_steps.defvjp_joint(_lstm_steps_rule)


@op(surrogate=True)
def withhold(x: Array, mask: Array) -> Array:
    """`x` itself, with no gradient where `mask` is true."""
    return x


withhold.defvjp(lambda g, out, x, mask: keep(g, ~plain(mask)), None)
