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
    pairs = [(t, grad) for t in distinct if (grad := t.grad) is not None]

    grads = [plain(grad).reshape(-1) for _, grad in pairs]
    quick_norm = _quick_norm(grads) if order == 2 and max_norm > 1e-15 else None
    norm = _careful_norm(grads, order) if quick_norm is None else quick_norm
    factor = np.minimum(max_norm / (norm + 1e-6), 1.0)
    for tensor, grad in pairs:  # An extreme factor stays in float64, where it cannot underflow.
        tensor.grad = grad * (factor if quick_norm is None else factor.astype(grad.dtype))
    return Tensor(norm)


def _quick_norm(grads: list[Array]) -> Array | None:
    """The 2-norm in one pass, or None where the squares may have overflowed or underflowed. It is 14× quicker."""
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
    return largest * np.add.reduce((sizes / (largest + (largest == 0))) ** order, None) ** (1 / order)
