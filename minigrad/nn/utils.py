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

    sizes = abs(np.concatenate([np.float32(0), *[node.grad for node in nodes]], None))
    largest = np.maximum.reduce(sizes, None)
    if not holds(np.isfinite(largest)):
        raise NonFiniteError("A gradient is NaN or infinite, so it cannot be clipped. Try a lower learning rate.")
    norm = largest.astype(np.float64)
    if order < math.inf:
        sizes /= largest + (largest == 0)  # So that the powers cannot overflow.
        sizes **= order
        norm = norm * np.add.reduce(sizes, None).astype(np.float64) ** (1 / order)
    factor = np.minimum(max_norm / (norm + 1e-6), 1.0)
    for node in nodes:
        node.grad = (node.grad * factor).astype(node.grad.dtype)  # In float32 the factor could underflow.
    return wrap(norm)
