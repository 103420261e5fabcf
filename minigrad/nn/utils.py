"""Helpers for a training step."""

import math
from collections.abc import Iterable

import numpy as np

from minigrad import settings
from minigrad.arrays import Array
from minigrad.autograd.tensor import Tensor, wrap
from minigrad.errors import NonFiniteError
from minigrad.ops.elementwise import one_for_zero
from minigrad.ops.op import holds


def clip_grad_norm_(parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0) -> Tensor:
    """Scale all the gradients together so that their norm is at most `max_norm`. Returns the norm before."""
    max_norm = settings.number("max_norm", max_norm, low=0)
    order = settings.number("norm_type", norm_type, low=1)
    tensors = [parameters] if isinstance(parameters, Tensor) else parameters
    nodes = list(dict.fromkeys(t._node for t in tensors if t._node is not None and t._node.grad is not None))

    grads = [node.grad.reshape(-1) for node in nodes]
    quick_norm = _quick_norm(grads) if order == 2 and max_norm > 1e-15 else None
    norm = _careful_norm(grads, order) if quick_norm is None else quick_norm
    factor = np.minimum(max_norm / (norm + 1e-6), 1.0)
    for node in nodes:
        dtype = node.grad.dtype  # In float32, an extreme factor would underflow.
        node.grad = (node.grad * (factor if quick_norm is None else factor.astype(dtype))).astype(dtype, copy=False)
    return wrap(norm)


def _quick_norm(grads: list[Array]) -> Array | None:
    """The 2-norm, or None where the squares may have overflowed or underflowed."""
    with np.errstate(over="ignore"):
        squares = sum([grad @ grad for grad in grads], np.float64(0))
    return np.sqrt(squares) if holds((squares > 1e-20) & (squares < 1e30)) else None


def _careful_norm(grads: list[Array], order: float) -> Array:
    """In float64 and relative to the largest element, so that the powers neither overflow nor underflow."""
    sizes = abs(np.concatenate([np.zeros(1), *grads]))
    largest = np.maximum.reduce(sizes, None)
    if not holds(np.isfinite(largest)):
        raise NonFiniteError("A gradient is NaN or infinite, so it cannot be clipped. Try a lower learning rate.")
    if order == math.inf:
        return largest
    return largest * np.add.reduce((sizes / one_for_zero(largest)) ** order, None) ** (1 / order)
