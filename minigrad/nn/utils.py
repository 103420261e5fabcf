"""Helpers for a training step."""

import math
from collections.abc import Iterable

import numpy as np

from minigrad import settings
from minigrad.autograd.tensor import Tensor, wrap
from minigrad.errors import NonFiniteError
from minigrad.ops.op import holds


def clip_grad_norm_(parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0) -> Tensor:
    """Scale all the gradients together so that their norm is at most `max_norm`. Returns the norm before."""
    max_norm = settings.number("max_norm", max_norm, low=0)
    order = settings.number("norm_type", norm_type, low=1)
    tensors = [parameters] if isinstance(parameters, Tensor) else parameters
    nodes = list(dict.fromkeys(t._node for t in tensors if t._node is not None and t._node.grad is not None))

    # In float64 and relative to the largest element, so that the powers cannot overflow.
    sizes = [abs(node.grad) for node in nodes if node.grad.size]
    norm = np.float64(0)
    for size in sizes:
        norm = np.maximum(norm, np.maximum.reduce(size, None))
    if not holds(np.isfinite(norm)):
        raise NonFiniteError("A gradient is NaN or infinite, so it cannot be clipped. Try a lower learning rate.")
    if order < math.inf:
        unit = norm + (norm == 0)
        powers = [np.add.reduce((size / unit) ** order, None) for size in sizes]
        norm = norm * sum(powers) ** (1 / order)
    factor = np.minimum(max_norm / (norm + 1e-6), 1.0)
    for node in nodes:
        node.grad = (node.grad * factor).astype(node.grad.dtype)
    return wrap(norm)
