"""Loss functions, each with its Module. A target is cast to the dtype of the prediction."""

from typing import Any

import numpy as np

from minigrad import advice, mistakes, ops, settings
from minigrad.arrays import Array, Shape, broadcasts_to
from minigrad.autograd import Tensor, as_tensor, is_grad_enabled
from minigrad.errors import DataError, ShapeError
from minigrad.nn.activations import log_softmax
from minigrad.nn.layers import as_float
from minigrad.nn.module import Module
from minigrad.nn.reduction import REDUCTIONS, divisor, noted, reduced
from minigrad.ops import holds, plain


def _differ_by_a_column(a: Shape, b: Shape) -> bool:
    return a == (*b, 1) or b == (*a, 1)


def _paired(prediction: Any, target: Any) -> tuple[Tensor, Tensor]:
    """Both in one shape and dtype. (N, 1) and (N,) pair up; nothing is broadcast."""
    prediction = as_float(prediction)
    target, shape = as_tensor(target, prediction.dtype), prediction.shape
    if target.shape == shape:
        return prediction, target
    if not _differ_by_a_column(shape, target.shape):
        raise ShapeError(
            f"The prediction has shape {shape}, but the target has {target.shape}. "
            "Give one target for each predicted number."
        )
    return prediction, target.reshape(shape)


def _weighted(losses: Tensor, weight: Any, reduction: str) -> Tensor:
    """With weights, the mean divides by their sum."""
    if weight is None:
        return reduced(losses, reduction)
    losses, weight = _paired(losses, weight)
    return reduced(losses * weight, reduction, weight.sum())


def mse_loss(prediction: Any, target: Any, *, reduction: str = "mean", weight: Any = None) -> Tensor:
    """(prediction - target)². The mean is over every element, and has no factor of ½."""
    prediction, target = _paired(prediction, target)
    if reduction == "mean" and weight is None:
        return noted(ops.mean_squared_error(prediction, target), plain(target).size)
    return _weighted(ops.square(prediction - target), weight, reduction)


def l1_loss(prediction: Any, target: Any, *, reduction: str = "mean", weight: Any = None) -> Tensor:
    """|prediction - target|."""
    prediction, target = _paired(prediction, target)
    return _weighted(abs(prediction - target), weight, reduction)


def huber_loss(
    prediction: Any, target: Any, *, reduction: str = "mean", delta: float = 1.0, weight: Any = None
) -> Tensor:
    """Half the squared error up to `delta`, and a straight line beyond."""
    prediction, target = _paired(prediction, target)
    delta = settings.number("delta", delta, low=1e-300)
    losses = ops.huber(prediction - target, delta=delta)
    return reduced(losses if weight is None else losses * _paired(losses, weight)[1], reduction)


def _check_probabilities(values: Tensor, what: str, remedy: str) -> None:
    outside = (plain(values) < 0) | (plain(values) > 1)
    if not holds(~outside):
        raise DataError(
            f"{what} must lie between 0 and 1, but one is {ops.first_where(outside, plain(values))}. {remedy}"
        )


def _binary(prediction: Any, target: Any) -> tuple[Tensor, Tensor]:
    prediction, target = _paired(prediction, target)
    _check_probabilities(target, "Binary targets", "Encode the two classes as 0 and 1.")
    return prediction, target


def _weights(weight: Any, like: Tensor, name: str) -> Tensor:
    weight = as_tensor(weight, like.dtype)
    if _differ_by_a_column(weight.shape, like.shape):
        return weight.reshape(like.shape)  # type: ignore[no-any-return]
    if not broadcasts_to(weight.shape, like.shape):
        raise ShapeError(f"{name} has shape {weight.shape}, which does not broadcast to {like.shape}.")
    return weight  # type: ignore[no-any-return]


def binary_cross_entropy(probability: Any, target: Any, weight: Any = None, *, reduction: str = "mean") -> Tensor:
    """-target * log(probability) - (1 - target) * log(1 - probability)."""
    p, target = _binary(probability, target)
    _check_probabilities(p, "BCELoss's predictions", "For logits, use BCEWithLogitsLoss.")
    is_zero, is_one = plain(p) == 0, plain(p) == 1
    missed = is_zero * plain(target) + is_one * (1 - plain(target))  # The share of a target that p rules out.
    if is_grad_enabled() and not holds(missed == 0):
        raise advice.swapped(p, target) or DataError(
            "A wrong prediction has rounded to exactly 0 or 1, so its loss and gradient are lost. "
            "Drop the final sigmoid and use BCEWithLogitsLoss, which is exact for any logit."
        )
    losses = ops.log_loss(p, target)
    if not is_grad_enabled():  # No gradient is at stake, so take PyTorch's value: log(0) counts as -100.
        losses = losses + 100 * missed
    return reduced(losses if weight is None else losses * _weights(weight, p, "weight"), reduction)


def binary_cross_entropy_with_logits(
    logits: Any, target: Any, weight: Any = None, *, reduction: str = "mean", pos_weight: Any = None
) -> Tensor:
    """`binary_cross_entropy(sigmoid(logits), target)`, exact however large the logits are."""
    z, target = _binary(logits, target)
    mistakes.check_input_of("BCEWithLogitsLoss", z)
    losses = ops.logistic_loss(z, target)
    if pos_weight is not None:
        if_positive = ops.logistic_loss(ops.keep(z, (plain(target) > 0) | (plain(z) > -np.inf)), np.ones_like(target))
        losses = losses + (_weights(pos_weight, z, "pos_weight") - 1) * target * if_positive
    return reduced(losses if weight is None else losses * _weights(weight, z, "weight"), reduction)


def _class_axis(scores: Tensor) -> int:
    if scores.ndim == 0:
        raise ShapeError("A classifier's output needs one score per class, as (N, classes), but it is a scalar.")
    return min(1, scores.ndim - 1)


def _one_hot(labels: Array, shape: Shape, axis: int, ignore_index: int) -> tuple[Array, Array]:
    """A mask of the labelled class of each example, and how many examples are not ignored."""
    classes, expected = shape[axis], shape[:axis] + shape[axis + 1 :]
    if labels.shape != expected and labels.shape != (*expected, 1):
        raise ShapeError(
            f"Scores of shape {shape} need labels of shape {expected}, but the target has {labels.shape}. "
            "The classes go on axis 1, after the batch."
        )
    labels = labels.reshape((*shape[:axis], 1, *shape[axis + 1 :]))
    chosen, ignored = ops.one_hot(labels, classes, axis), labels == ignore_index
    if 0 <= ignore_index < classes:
        chosen = chosen & ~ignored
    used = np.count_nonzero(chosen)
    if not holds(used + np.count_nonzero(ignored) == labels.size):
        wrong = ops.first_where(~(chosen.any(axis, keepdims=True) | ignored), labels)
        hint = "For one output, use BCEWithLogitsLoss." if classes == 1 else "Number the classes from 0."
        raise DataError(f"The label {wrong} is not a whole number from 0 to {classes - 1}. {hint}")
    return chosen, used


def _class_weights(weight: Any, scores: Tensor, axis: int) -> Tensor:
    weight = as_tensor(weight, scores.dtype)
    if weight.shape != (scores.shape[axis],):
        raise ShapeError(f"weight needs one number for each of {scores.shape[axis]} classes, not {weight.shape}.")
    return weight.reshape((-1,) + (1,) * (scores.ndim - axis - 1))  # type: ignore[no-any-return]


def _label_loss(
    log_p: Tensor, labels: Tensor, weight: Any, ignore_index: int, reduction: str, smoothing: float = 0.0
) -> Tensor:
    axis, dtype = _class_axis(log_p), log_p.dtype
    chosen, used = _one_hot(plain(labels), log_p.shape, axis, ignore_index)
    total = ops.cast(used, dtype)
    if weight is not None:
        weight = _class_weights(weight, log_p, axis)
        log_p, total = log_p * weight, (weight * chosen).sum()
    elif reduction == "mean" and not smoothing:
        return noted(ops.pick(log_p, chosen, -divisor(total)), total)
    losses = -ops.keep(log_p, chosen).sum(axis)
    if smoothing:
        losses = (1 - smoothing) * losses - smoothing * ops.keep(log_p.mean(axis), chosen.any(axis))
    return reduced(losses, reduction, total)


def nll_loss(
    log_probabilities: Any, target: Any, weight: Any = None, *, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    """Minus the log-probability of each example's class. Shapes are as for `cross_entropy`."""
    log_p = as_float(log_probabilities)
    mistakes.check_input_of("NLLLoss", log_p, _class_axis(log_p))
    return _label_loss(log_p, as_tensor(target), weight, ignore_index, reduction)


def cross_entropy(
    logits: Any,
    target: Any,
    weight: Any = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`nll_loss(log_softmax(logits))`, for logits of shape (C,), (N, C) or (N, C, ...).

    The target is class numbers, shaped like the logits without C, or probabilities shaped like the logits.
    """
    logits, target = as_float(logits), as_tensor(target)
    axis = _class_axis(logits)
    mistakes.check_input_of("CrossEntropyLoss", logits, axis)
    smoothing = label_smoothing and settings.number("label_smoothing", label_smoothing, 0, 1)
    has_labels = target.shape != logits.shape or logits.shape[axis] == 1
    is_usual = has_labels and weight is None and reduction == "mean" and not smoothing
    if is_usual and plain(logits).size:  # It is one node.
        chosen, used = _one_hot(plain(target), logits.shape, axis, ignore_index)
        count = ops.cast(used, logits.dtype)
        shares, log_p = chosen * (1 / divisor(count)), ops.log_softmax(plain(logits), axis=axis)
        return noted(ops.cross_entropy(logits, shares, log_p=log_p, axis=axis), count)
    log_p = log_softmax(logits, axis)
    if has_labels:
        return _label_loss(log_p, target, weight, ignore_index, reduction, smoothing)

    target = as_tensor(target, logits.dtype)
    _check_probabilities(target, "Targets shaped like the logits", "For class numbers, logits are (N, classes).")
    if smoothing:
        target = (1 - smoothing) * target + smoothing / logits.shape[axis]
    if weight is not None:
        target = target * _class_weights(weight, logits, axis)
    counted = (plain(target) != 0) | (plain(log_p) != -np.inf)  # An impossible class may have probability 0.
    return reduced(-(ops.keep(log_p, counted) * target).sum(axis), reduction)


class _Loss(Module):
    def __init__(self, *, reduction: str = "mean") -> None:
        self.reduction = settings.choice("reduction", reduction, REDUCTIONS)


class _WeightedLoss(_Loss):
    weight: Tensor | None

    def __init__(self, weight: Any = None, *, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)
        self.register_buffer("weight", weight)


class MSELoss(_Loss):
    """(prediction - target)², with no factor of ½."""

    def forward(self, prediction: Any, target: Any) -> Tensor:
        return mse_loss(prediction, target, reduction=self.reduction)


class L1Loss(_Loss):
    """|prediction - target|."""

    def forward(self, prediction: Any, target: Any) -> Tensor:
        return l1_loss(prediction, target, reduction=self.reduction)


class HuberLoss(_Loss):
    """Half the squared error up to `delta`, and a straight line beyond."""

    def __init__(self, *, reduction: str = "mean", delta: float = 1.0) -> None:
        super().__init__(reduction=reduction)
        self.delta = settings.number("delta", delta, low=1e-300)

    def forward(self, prediction: Any, target: Any) -> Tensor:
        return huber_loss(prediction, target, reduction=self.reduction, delta=self.delta)


class BCELoss(_WeightedLoss):
    """Binary cross-entropy of probabilities. `BCEWithLogitsLoss` is safer."""

    def forward(self, probability: Any, target: Any) -> Tensor:
        return binary_cross_entropy(probability, target, self.weight, reduction=self.reduction)


class BCEWithLogitsLoss(_WeightedLoss):
    """Binary cross-entropy of sigmoid(logits), exact however large they are."""

    pos_weight: Tensor | None

    def __init__(self, weight: Any = None, *, reduction: str = "mean", pos_weight: Any = None) -> None:
        super().__init__(weight, reduction=reduction)
        self.register_buffer("pos_weight", pos_weight)

    def forward(self, logits: Any, target: Any) -> Tensor:
        return binary_cross_entropy_with_logits(
            logits, target, self.weight, reduction=self.reduction, pos_weight=self.pos_weight
        )


class NLLLoss(_WeightedLoss):
    """Minus the log-probability of each example's class."""

    def __init__(self, weight: Any = None, *, ignore_index: int = -100, reduction: str = "mean") -> None:
        super().__init__(weight, reduction=reduction)
        self.ignore_index = ignore_index

    def forward(self, log_probabilities: Any, target: Any) -> Tensor:
        return nll_loss(
            log_probabilities, target, self.weight, ignore_index=self.ignore_index, reduction=self.reduction
        )


class CrossEntropyLoss(_WeightedLoss):
    """For logits (N, classes, ...), against class numbers or probabilities."""

    def __init__(
        self, weight: Any = None, *, ignore_index: int = -100, reduction: str = "mean", label_smoothing: float = 0.0
    ) -> None:
        super().__init__(weight, reduction=reduction)
        self.ignore_index = ignore_index
        self.label_smoothing = settings.number("label_smoothing", label_smoothing, 0, 1)

    def forward(self, logits: Any, target: Any) -> Tensor:
        return cross_entropy(
            logits,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )
