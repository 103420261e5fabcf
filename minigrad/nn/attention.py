"""Attention."""

import math
from typing import Any

import numpy as np

from minigrad import mistakes, ops, settings
from minigrad.arrays import Shape, broadcasts_to
from minigrad.autograd import Tensor, as_tensor
from minigrad.errors import DTypeError, SettingError, ShapeError
from minigrad.nn import init
from minigrad.nn.activations import softmax
from minigrad.nn.layers import Linear, as_float, dropout, linear
from minigrad.nn.module import Module, Parameter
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
    weights, values = _weights_and_values(query, key, value, attn_mask, is_causal, scale)
    return dropout(weights, dropout_p) @ values


def _weights_and_values(
    query: Any, key: Any, value: Any, attn_mask: Any, is_causal: bool, scale: float | None
) -> tuple[Tensor, Tensor]:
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
        return softmax(scaled @ k.mT), v

    mask = _checked(as_tensor(attn_mask), (*np.broadcast_shapes(q.shape[:-2], k.shape[:-2]), q.shape[-2], k.shape[-2]))
    is_allowed = plain(mask) if mask.dtype.kind == "b" else plain(mask) != -np.inf
    # Padding may hold anything, and a weight of 0 does not remove a NaN. So zero the positions that no query sees.
    if not is_causal or k.shape[-2] > q.shape[-2]:
        is_seen = np.expand_dims(np.atleast_2d(is_allowed).any(-2), -1)
        k, v = ops.keep(k, is_seen), ops.keep(v, is_seen)
    scores: Any = scaled @ k.mT
    if mask.dtype.kind == "f":
        scores = scores + as_tensor(mask, q.dtype)
    return softmax(np.where(is_allowed, scores, -np.inf)), v


def _checked(mask: Tensor, scores: Shape) -> Tensor:
    if not broadcasts_to(mask.shape, scores):
        raise ShapeError(f"attn_mask has shape {mask.shape}, which does not broadcast to {scores}.")
    if mask.dtype.kind not in "bf":
        raise DTypeError("An integer attn_mask is ambiguous. Use .astype(bool) to select, or floats to add.")
    return mask


class MultiheadAttention(Module):
    """`output, weights = attention(query, key, value)`, for inputs of shape (time, batch, features).

    With `batch_first` they are (batch, time, features), and either way the batch axis may be left out. As in PyTorch,
    and unlike in `scaled_dot_product_attention`, a boolean mask is True where a query may *not* attend.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        *,
        dtype: Any = np.float32,
    ) -> None:
        self.embed_dim, self.num_heads = settings.count("embed_dim", embed_dim), settings.count("num_heads", num_heads)
        if embed_dim % num_heads:
            raise SettingError(f"The {num_heads} heads share embed_dim, {embed_dim}, so it must divide evenly.")
        self.kdim = embed_dim if kdim is None else settings.count("kdim", kdim)
        self.vdim = embed_dim if vdim is None else settings.count("vdim", vdim)
        self.dropout = settings.number("dropout", dropout, 0, 1)
        self.add_zero_attn, self.batch_first = bool(add_zero_attn), bool(batch_first)

        def started(start: Any, *shape: int) -> Parameter:
            start(parameter := Parameter(np.empty(shape, dtype)))
            return parameter

        is_joined = self.kdim == self.vdim == embed_dim
        self.in_proj_weight = started(init.xavier_uniform_, 3 * embed_dim, embed_dim) if is_joined else None
        self.q_proj_weight = None if is_joined else started(init.xavier_uniform_, embed_dim, embed_dim)
        self.k_proj_weight = None if is_joined else started(init.xavier_uniform_, embed_dim, self.kdim)
        self.v_proj_weight = None if is_joined else started(init.xavier_uniform_, embed_dim, self.vdim)
        self.in_proj_bias = started(init.zeros_, 3 * embed_dim) if bias else None
        self.bias_k = started(init.xavier_normal_, 1, 1, embed_dim) if add_bias_kv else None
        self.bias_v = started(init.xavier_normal_, 1, 1, embed_dim) if add_bias_kv else None
        self.out_proj = Linear(embed_dim, embed_dim, bias, dtype=dtype)
        if self.out_proj.bias is not None:
            init.zeros_(self.out_proj.bias)

    def forward(
        self,
        query: Any,
        key: Any,
        value: Any,
        key_padding_mask: Any = None,
        need_weights: bool = True,
        attn_mask: Any = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """key_padding_mask is (batch, keys). attn_mask is (queries, keys), or (batch × heads, queries, keys)."""
        inputs = [as_tensor(each, self.out_proj.weight.dtype) for each in (query, key, value)]
        shapes, is_batched = [each.shape for each in inputs], inputs[0].ndim == 3
        if {each.ndim for each in inputs} not in ({2}, {3}):
            raise ShapeError(f"query, key and value must all have three axes, or all two, but are {shapes}.")
        inputs = [x[None] if not is_batched else x if self.batch_first else x.swapaxes(0, 1) for x in inputs]
        if len({len(each) for each in inputs}) > 1:
            raise ShapeError(f"query, key and value need one batch size, but are {shapes}. Is batch_first right?")

        mistakes.note_sequence(self, inputs[1].shape[1])
        q, k, v = map(self._projected, inputs, range(3))
        scores = (*q.shape[:3], inputs[1].shape[1])
        mask = self._mask(attn_mask, key_padding_mask, is_causal, scores, k.shape[2], q.dtype)
        weights, v = _weights_and_values(q, k, v, mask, False, None)
        weights = dropout(weights, self.dropout, self.training)
        output = self.out_proj((weights @ v).swapaxes(1, 2).reshape(inputs[0].shape))

        output = output[0] if not is_batched else output if self.batch_first else output.swapaxes(0, 1)
        if not need_weights:
            return output, None
        weights = weights.mean(1) if average_attn_weights else weights
        return output, weights if is_batched else weights[0]

    def _projected(self, x: Tensor, which: int) -> Tensor:
        """The queries (0), keys (1) or values (2), as (batch, heads, time, features)."""
        rows = slice(which * self.embed_dim, (which + 1) * self.embed_dim)
        separate = (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight)[which]
        weight = separate if self.in_proj_weight is None else self.in_proj_weight[rows]
        parts: list[Any] = [linear(x, weight, None if self.in_proj_bias is None else self.in_proj_bias[rows])]
        learned: Any = (None, self.bias_k, self.bias_v)[which]
        if learned is not None:
            parts.append(np.broadcast_to(learned, (len(x), 1, self.embed_dim)))
        if which and self.add_zero_attn:
            parts.append(np.zeros((len(x), 1, self.embed_dim), x.dtype))
        whole = as_tensor(np.concatenate(parts, 1) if len(parts) > 1 else parts[0])
        return whole.reshape(*whole.shape[:2], self.num_heads, self.embed_dim // self.num_heads).swapaxes(1, 2)

    def _mask(self, attn_mask: Any, padding: Any, is_causal: bool, shape: Shape, all_keys: int, dtype: Any) -> Any:
        """Both masks as one that is added to the scores, or None. `shape` is (batch, heads, queries, keys)."""
        batch, heads, queries, keys = shape
        if is_causal and attn_mask is None:
            attn_mask = ~np.tri(queries, keys, dtype=bool)
        layouts: dict[str, Any] = {
            "attn_mask": (attn_mask, {(queries, keys): (1, 1, queries, keys), (batch * heads, queries, keys): shape}),
            "key_padding_mask": (
                padding,
                dict.fromkeys([(batch, keys), *[(keys,)] * (batch == 1)], (batch, 1, 1, keys)),
            ),
        }
        total: Any = None
        for name, (given, shapes) in layouts.items():
            if given is not None:
                if (mask := as_tensor(given)).shape not in shapes or mask.dtype.kind not in "bf":
                    raise ShapeError(
                        f"{name} must be booleans or floats of a shape in {list(shapes)}, "
                        f"not {mask.dtype} of shape {mask.shape}."
                    )
                added = np.where(plain(mask), dtype.type(-np.inf), dtype.type(0)) if mask.dtype.kind == "b" else mask
                added = as_tensor(added, dtype).reshape(shapes[mask.shape])
                total = added if total is None else total + added
        return total if total is None or all_keys == keys else np.pad(total, [(0, 0)] * 3 + [(0, all_keys - keys)])
