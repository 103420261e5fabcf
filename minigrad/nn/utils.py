"""Helpers for a training step."""

import math
from collections.abc import Iterable

import numpy as np

from minigrad import settings
from minigrad.arrays import Array
from minigrad.autograd import Tensor
from minigrad.errors import NonFiniteError
from minigrad.ops import holds, plain


def clip_grad_norm_(parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0) -> Tensor:
    """Scale all the gradients together so that their norm is at most `max_norm`. Returns the norm before."""
    max_norm = settings.number("max_norm", max_norm, low=0)
    order = settings.number("norm_type", norm_type, low=1)
    distinct = {id(t): t for t in ([parameters] if isinstance(parameters, Tensor) else parameters)}.values()
    pairs = [(t, plain(grad)) for t in distinct if (grad := t.grad) is not None]

    # In float64, where the squares of float32 values cannot overflow, and an extreme factor cannot underflow.
    norm = _norm(np.concatenate([np.zeros(1), *[grad.reshape(-1) for _, grad in pairs]]), order)
    factor = np.minimum(max_norm / (norm + 1e-6), 1.0)
    for tensor, grad in pairs:
        tensor.grad = grad * factor
    return Tensor(norm)


def _norm(values: Array, order: float) -> Array:
    """Relative to the largest element, so that the powers neither overflow nor underflow."""
    sizes = abs(values)
    largest = np.maximum.reduce(sizes, None)
    if not holds(np.isfinite(largest)):
        raise NonFiniteError("A gradient is NaN or infinite, so it cannot be clipped. Try a lower learning rate.")
    if order == math.inf:
        return largest
    return largest * np.add.reduce((sizes / (largest + (largest == 0))) ** order, None) ** (1 / order)
