"""Attention."""

import math
from typing import Any

import numpy as np

from minigrad import settings
from minigrad.arrays import broadcasts_to
from minigrad.autograd.tensor import Tensor, as_tensor
from minigrad.errors import DTypeError, SettingError, ShapeError
from minigrad.nn.activations import softmax
from minigrad.nn.layers import as_float, dropout


def scaled_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> Tensor:
    """softmax(query @ key.mT * scale + mask) @ value, for shapes (..., L, E), (..., S, E) and (..., S, V).

    A boolean mask is True where a query may attend; a float mask is added to the scores. A query that may
    attend to nothing gives zeros.
    """
    q = as_float(query)
    k, v = as_tensor(key, q.dtype), as_tensor(value, q.dtype)
    if min(q.ndim, k.ndim, v.ndim) < 2 or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise ShapeError(
            "Attention expects query (..., L, E), key (..., S, E) and value (..., S, V), "
            f"but got {q.shape}, {k.shape} and {v.shape}."
        )
    if is_causal and attn_mask is not None:
        raise SettingError("Give attn_mask or is_causal=True, not both. To combine them, use np.tril on the mask.")
    scores = (q * (1 / math.sqrt(q.shape[-1]) if scale is None else settings.number("scale", scale))) @ k.mT
    if is_causal:
        attn_mask = np.tri(q.shape[-2], k.shape[-2], dtype=bool)
    if attn_mask is not None:
        scores = scores + _additive(as_tensor(attn_mask), scores)
    return dropout(softmax(scores), dropout_p) @ v


def _additive(mask: Tensor, scores: Tensor) -> Any:
    if not broadcasts_to(mask.shape, scores.shape):
        raise ShapeError(f"attn_mask has shape {mask.shape}, which does not broadcast to {scores.shape}.")
    if mask.dtype.kind == "b":
        return np.where(mask._data, scores.dtype.type(0), scores.dtype.type(-np.inf))
    if mask.dtype.kind != "f":
        raise DTypeError("An integer attn_mask is ambiguous. Use .astype(bool) to select, or floats to add.")
    return as_tensor(mask, scores.dtype)
