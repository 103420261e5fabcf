"""Attention."""

import math
from typing import Any

import numpy as np

from minigrad import ops, settings
from minigrad.arrays import Shape, broadcasts_to
from minigrad.autograd import Tensor, as_tensor
from minigrad.errors import DTypeError, SettingError, ShapeError
from minigrad.nn.activations import softmax
from minigrad.nn.layers import as_float, dropout
from minigrad.ops import plain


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
    scaled = q * (1 / math.sqrt(q.shape[-1]) if scale is None else settings.number("scale", scale))
    if is_causal:
        attn_mask = np.tri(q.shape[-2], k.shape[-2], dtype=bool)
    if attn_mask is None:
        return dropout(softmax(scaled @ k.mT), dropout_p) @ v

    mask = _checked(as_tensor(attn_mask), (*np.broadcast_shapes(q.shape[:-2], k.shape[:-2]), q.shape[-2], k.shape[-2]))
    is_allowed = plain(mask) if mask.dtype.kind == "b" else plain(mask) != -np.inf
    # Padding may hold anything, and a weight of 0 does not remove a NaN. So zero the positions that no query sees.
    if not is_causal or k.shape[-2] > q.shape[-2]:
        is_seen = np.expand_dims(np.atleast_2d(is_allowed).any(-2), -1)
        k, v = ops.keep(k, is_seen), ops.keep(v, is_seen)
    scores: Any = scaled @ k.mT
    if mask.dtype.kind == "f":
        scores = scores + as_tensor(mask, q.dtype)
    return dropout(softmax(np.where(is_allowed, scores, -np.inf)), dropout_p) @ v


def _checked(mask: Tensor, scores: Shape) -> Tensor:
    if not broadcasts_to(mask.shape, scores):
        raise ShapeError(f"attn_mask has shape {mask.shape}, which does not broadcast to {scores}.")
    if mask.dtype.kind not in "bf":
        raise DTypeError("An integer attn_mask is ambiguous. Use .astype(bool) to select, or floats to add.")
    return mask
