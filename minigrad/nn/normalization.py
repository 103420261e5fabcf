"""Layers that rescale their input to mean 0 and variance 1."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from minigrad import ops, settings
from minigrad.arrays import Array, Shape
from minigrad.autograd import Tensor, as_tensor
from minigrad.errors import BatchSizeError, DTypeError, SettingError, ShapeError
from minigrad.nn.layers import as_float
from minigrad.nn.module import Buffer, Module, Parameter
from minigrad.ops import plain


def _input(x: Any, *state: Any) -> Tensor:
    """The input, in the dtype of the layer's first parameter or buffer."""
    for each in state:
        if each is not None:
            return as_tensor(x, as_float(each).dtype)
    return as_float(x)


def _shaped(name: str, values: Any, shape: Shape, x: Tensor) -> Tensor | None:
    tensor = None if values is None else as_tensor(values, x.dtype)
    if tensor is not None and tensor.shape != shape:
        raise ShapeError(f"For input of shape {x.shape}, {name} needs shape {shape}, but it has {tensor.shape}.")
    return tensor


def _as_shape(shape: int | Sequence[int]) -> Shape:
    sizes = shape if isinstance(shape, (tuple, list)) else [shape]
    return tuple([settings.count("normalized_shape", size) for size in sizes])


def _standardized(x: Tensor, axes: Shape, eps: float) -> tuple[Tensor, Array, Array]:
    """With the mean and the variance that it used."""
    mean = ops.exact_average(plain(x), axes)
    variance = ops.variance(x, mean, axes=axes)
    return ops.standardize(x, mean, variance, axes=axes, eps=eps), mean, plain(variance)


def layer_norm(
    x: Any, normalized_shape: int | Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    """Normalise each example over its last axes, which have `normalized_shape`."""
    x, shape = _input(x, weight, bias), _as_shape(normalized_shape)
    if not shape or x.shape[-len(shape) :] != shape:
        raise ShapeError(f"LayerNorm({shape}) expects those sizes on the last axes, but got shape {x.shape}.")
    weight, bias = _shaped("weight", weight, shape, x), _shaped("bias", bias, shape, x)
    out = _standardized(x, tuple(range(-len(shape), 0)), settings.number("eps", eps, low=0))[0]
    return ops.affine(out, weight, bias, axes=tuple(range(x.ndim - len(shape))))


class LayerNorm(Module):
    """Normalises each example over its last axes, then scales and shifts it."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        *,
        dtype: Any = np.float32,
    ) -> None:
        self.normalized_shape = shape = _as_shape(normalized_shape)
        self.eps = settings.number("eps", eps, low=0)
        self.weight = Parameter(np.ones(shape, dtype)) if elementwise_affine else None
        self.bias = Parameter(np.zeros(shape, dtype)) if elementwise_affine and bias else None

    def forward(self, x: Any) -> Tensor:
        return layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)


def batch_norm(
    x: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: Any = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise each channel (axis 1). In training, use the batch's statistics and update the running ones."""
    x = _input(x, weight, running_mean)
    if x.ndim < 2:
        raise ShapeError(f"Batch norm expects (batch, channels, ...), but got shape {x.shape}.")
    channels, axes, eps = x.shape[1:2], (0, *range(2, x.ndim)), settings.number("eps", eps, low=0)
    weight, bias = _shaped("weight", weight, channels, x), _shaped("bias", bias, channels, x)
    mean = _shaped("running_mean", running_mean, channels, x)
    variance = _shaped("running_var", running_var, channels, x)
    if training:
        samples = x.size // x.shape[1]
        if samples < 2:
            raise BatchSizeError(
                f"Batch norm needs more than one value per channel in training, but got shape {x.shape}. "
                "Use a larger batch, or model.eval() to predict."
            )
        out, batch_mean, batch_variance = _standardized(x, axes, eps)
        if mean is not None and variance is not None:
            _track(running_mean, running_var, batch_mean, batch_variance * (samples / (samples - 1)), momentum)
    elif mean is not None and variance is not None:
        centred = ops.affine(x, None, -mean, axes=axes)
        out = ops.affine(centred, (variance + eps) ** -0.5, None, axes=axes)
    else:
        raise SettingError("Outside training, batch_norm needs a running_mean and a running_var.")
    return ops.affine(out, weight, bias, axes=axes)


def _track(running_mean: Any, running_var: Any, mean: Array, variance: Array, momentum: Any) -> None:
    if not (isinstance(running_mean, Tensor) and isinstance(running_var, Tensor)):
        raise DTypeError("In training, batch_norm updates running_mean and running_var, so they must be Tensors.")
    for running, seen in ((running_mean, mean), (running_var, variance)):
        running.data = (1 - momentum) * plain(running) + momentum * seen.reshape(-1)


class _BatchNorm(Module):
    _ranks: tuple[int, ...]
    _is_frozen = False

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *,
        dtype: Any = np.float32,
    ) -> None:
        self.num_features = settings.count("num_features", num_features)
        self.eps = settings.number("eps", eps, low=0)
        self.momentum = None if momentum is None else settings.number("momentum", momentum, 0, 1)
        self.weight = Parameter(np.ones(num_features, dtype)) if affine else None
        self.bias = Parameter(np.zeros(num_features, dtype)) if affine else None
        self.running_mean = Buffer(np.zeros(num_features, dtype)) if track_running_stats else None
        self.running_var = Buffer(np.ones(num_features, dtype)) if track_running_stats else None
        self.num_batches_tracked = Buffer(0, dtype=np.int64) if track_running_stats else None

    @property
    def track_running_stats(self) -> bool:
        """Set it to False to stop updating the running statistics. Evaluation still uses them."""
        return self.running_mean is not None and not self._is_frozen

    @track_running_stats.setter
    def track_running_stats(self, wanted: bool) -> None:
        if wanted and self.running_mean is None:
            raise SettingError("This layer has no running statistics. Make it with track_running_stats=True.")
        self._is_frozen = not wanted

    def forward(self, x: Any) -> Tensor:
        x = _input(x, self.weight, self.running_mean)
        if x.ndim not in self._ranks or x.shape[1] != self.num_features:
            raise ShapeError(
                f"{type(self).__name__}({self.num_features}) expects {' or '.join(map(str, self._ranks))} axes, "
                f"with {self.num_features} channels on axis 1, but got shape {x.shape}."
            )
        counter, momentum = self.num_batches_tracked, self.momentum
        if not self.training and self.running_mean is not None:
            return batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)
        if not self.track_running_stats or counter is None:
            return batch_norm(x, None, None, self.weight, self.bias, training=True, eps=self.eps)
        if momentum is None:  # A plain average over all batches.
            momentum = (1 / (plain(counter) + 1)).astype(x.dtype)
        out = batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, True, momentum, self.eps)
        counter.data = plain(counter) + 1
        return out


class BatchNorm1d(_BatchNorm):
    """For (batch, channels) or (batch, channels, length)."""

    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    """For (batch, channels, height, width)."""

    _ranks = (4,)
