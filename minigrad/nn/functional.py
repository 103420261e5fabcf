"""The layers and losses as plain functions: `import minigrad.nn.functional as F`."""

import functools
from typing import Any

from minigrad.advice import refuse_missing_options
from minigrad.arrays import F
from minigrad.nn import activations, convolution, layers
from minigrad.nn.activations import gelu, sigmoid, softplus, tanh
from minigrad.nn.attention import scaled_dot_product_attention
from minigrad.nn.convolution import conv1d, conv2d
from minigrad.nn.layers import linear
from minigrad.nn.losses import (
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    cross_entropy,
    huber_loss,
    l1_loss,
    mse_loss,
    nll_loss,
)
from minigrad.nn.normalization import batch_norm, layer_norm


def _with_advice(function: F) -> F:
    """The layers call the bare function, and so pay nothing for this."""

    @functools.wraps(function)
    def advised(*args: Any, **options: Any) -> Any:
        refuse_missing_options(function.__name__, function, options)
        return function(*args, **options)

    advised.__module__ = __name__  # Where pickle will look for it.
    return advised  # type: ignore[return-value]


# In PyTorch, these have options that ours lack.
softmax, log_softmax = _with_advice(activations.softmax), _with_advice(activations.log_softmax)
relu, leaky_relu = _with_advice(activations.relu), _with_advice(activations.leaky_relu)
elu, silu = _with_advice(activations.elu), _with_advice(activations.silu)
max_pool2d, avg_pool2d = _with_advice(convolution.max_pool2d), _with_advice(convolution.avg_pool2d)
dropout, embedding = _with_advice(layers.dropout), _with_advice(layers.embedding)

__all__ = [
    "avg_pool2d",
    "batch_norm",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "conv1d",
    "conv2d",
    "cross_entropy",
    "dropout",
    "elu",
    "embedding",
    "gelu",
    "huber_loss",
    "l1_loss",
    "layer_norm",
    "leaky_relu",
    "linear",
    "log_softmax",
    "max_pool2d",
    "mse_loss",
    "nll_loss",
    "relu",
    "scaled_dot_product_attention",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "tanh",
]
