"""Convolution and pooling: cut the input into patches, then multiply or reduce them."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from minigrad import ops, settings
from minigrad.arrays import Shape
from minigrad.autograd import Tensor, as_tensor
from minigrad.errors import SettingError, ShapeError
from minigrad.nn.layers import as_float, uniform_parameter
from minigrad.nn.module import Module
from minigrad.ops import Window

Size: TypeAlias = int | Sequence[int]
Padding: TypeAlias = tuple[tuple[int, int], ...]


def _per_axis(name: str, value: Size, axes: int, low: int = 1) -> Shape:
    if type(value) is int and value >= low:
        return (value,) * axes
    values = value if isinstance(value, (tuple, list)) else (value,)
    if len(values) not in (1, axes):
        raise SettingError(f"{name} must be one number or {axes}, but it is {value!r}.")
    return tuple([settings.count(name, each, low) for each in values]) * (axes // len(values))


def _window(size: Size, stride: Size, dilation: Size, axes: int) -> Window:
    size, stride = _per_axis("kernel_size", size, axes), _per_axis("stride", stride, axes)
    return Window(size, stride, _per_axis("dilation", dilation, axes))


def _padding(padding: Size | str, window: Window) -> Padding:
    if not isinstance(padding, str):
        widths = _per_axis("padding", padding, len(window.size), low=0)
        return tuple(zip(widths, widths))
    if settings.choice("padding", padding, ("same", "valid")) == "same" and max(window.stride) > 1:
        raise SettingError('padding="same" needs a stride of 1. Give the padding as a number.')
    totals = [d * (k - 1) if padding == "same" else 0 for k, d in zip(window.size, window.dilation)]
    return tuple((total // 2, total - total // 2) for total in totals)


def _patches(name: str, x: Tensor, window: Window, padding: Padding, fill: float = 0.0) -> Tensor:
    """From ([batch,] channels, *lengths) to (channels, taps, *positions, batch)."""
    axes = len(window.size)
    if x.ndim not in (axes + 1, axes + 2):
        layout = "channels, length" if axes == 1 else "channels, height, width"
        raise ShapeError(f"{name} expects (batch, {layout}) or ({layout}), but got shape {x.shape}.")
    padded = x[None] if x.ndim == axes + 1 else x
    if any(map(any, padding)):
        padded = ops.pad(padded, widths=((0, 0), (0, 0), *padding), value=fill)
    if min(window.positions(padded.shape[2:])) < 1:
        raise ShapeError(
            f"{name}'s kernel {window.size} with dilation {window.dilation} does not fit in shape {x.shape}. "
            "Use a smaller kernel or more padding."
        )
    return ops.unfold(padded, window=window)


def _batched_like(x: Tensor, axes: int, out: Tensor) -> Tensor:
    return out if x.ndim == axes + 2 else out[0]


def _conv(
    axes: int, x: Any, weight: Any, bias: Any, stride: Size, padding: Size | str, dilation: Size, groups: int
) -> Tensor:
    name, weight, groups = f"Conv{axes}d", as_float(weight), settings.count("groups", groups)
    x = as_tensor(x, weight.dtype)
    if weight.ndim != axes + 2 or len(weight) % groups:
        raise ShapeError(
            f"{name}'s weight is (outputs, inputs / groups, *kernel), with outputs a multiple of "
            f"groups={groups}, but it has shape {weight.shape}."
        )
    outputs, inputs = len(weight), weight.shape[1] * groups
    window = _window(weight.shape[2:], stride, dilation, axes)
    if x.ndim in (axes + 1, axes + 2) and x.shape[-axes - 1] != inputs:
        raise ShapeError(
            f"{name}({inputs}, {outputs}) expects {inputs} channels on axis {x.ndim - axes - 1}, but got shape "
            f"{x.shape}. If channels come last, use np.moveaxis(x, -1, 1); if there are none, x[:, None]."
        )
    patches = _patches(name, x, window, _padding(padding, window))
    if bias is not None:
        bias = as_tensor(bias, weight.dtype)
        if bias.shape != (outputs,):
            raise ShapeError(f"{name} with {outputs} outputs needs a bias of shape ({outputs},), not {bias.shape}.")
    return _batched_like(x, axes, ops.filtered(patches, weight, bias, groups=groups))


def conv1d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Tensor:
    """Cross-correlate ([batch,] channels, length) with weights of shape (outputs, channels / groups, k)."""
    return _conv(1, x, weight, bias, stride, padding, dilation, groups)


def conv2d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Tensor:
    """Cross-correlate ([batch,] channels, height, width) with weights (outputs, channels / groups, kh, kw)."""
    return _conv(2, x, weight, bias, stride, padding, dilation, groups)


class _Conv(Module):
    _axes: int

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size | str = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        dtype: Any = np.float32,
    ) -> None:
        self.in_channels = settings.count("in_channels", in_channels)
        self.out_channels = settings.count("out_channels", out_channels)
        self.kernel_size, self.stride, self.dilation = window = _window(kernel_size, stride, dilation, self._axes)
        _padding(padding, window)
        self.padding, self.groups = padding, settings.count("groups", groups)
        if in_channels % groups or out_channels % groups:
            raise SettingError(f"groups={groups} must divide both {in_channels} and {out_channels} channels.")
        filter_shape = (in_channels // groups, *window.size)
        self.weight = uniform_parameter((out_channels, *filter_shape), math.prod(filter_shape), dtype)
        self.bias = uniform_parameter((out_channels,), math.prod(filter_shape), dtype) if bias else None

    def forward(self, x: Any) -> Tensor:
        return _conv(self._axes, x, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups)


class Conv1d(_Conv):
    """Slides trainable filters along a sequence."""

    _axes = 1


class Conv2d(_Conv):
    """Slides trainable filters over an image."""

    _axes = 2


def _pooling(kernel_size: Size, stride: Size | None, padding: Size, dilation: Size) -> tuple[Window, Padding]:
    window = _window(kernel_size, kernel_size if stride is None else stride, dilation, 2)
    widths = _per_axis("padding", padding, 2, low=0)
    if any(widths) and any(2 * width > size for width, size in zip(widths, window.size)):
        raise SettingError(f"Pooling's padding {widths} must be at most half its kernel {window.size}.")
    return window, tuple(zip(widths, widths))


def max_pool2d(x: Any, kernel_size: Size, stride: Size | None = None, padding: Size = 0, dilation: Size = 1) -> Tensor:
    """The maximum of each window. The stride defaults to the kernel's size."""
    x, (window, widths) = as_float(x), _pooling(kernel_size, stride, padding, dilation)
    patches, is_padding = _patches("MaxPool2d", x, window, widths, fill=-np.inf), None
    if any(map(any, widths)):
        is_padding = _patches("MaxPool2d", Tensor(np.zeros((1, *x.shape[-2:]), bool)), window, widths, fill=True)
    return _batched_like(x, 2, ops.best_tap(patches, is_padding))


def avg_pool2d(
    x: Any, kernel_size: Size, stride: Size | None = None, padding: Size = 0, *, count_include_pad: bool = True
) -> Tensor:
    """The mean of each window. The stride defaults to the kernel's size."""
    x, geometry = as_float(x), _pooling(kernel_size, stride, padding, 1)
    means = ops.mean_tap(_patches("AvgPool2d", x, *geometry))
    if not count_include_pad:
        ones = Tensor(np.ones((1, *x.shape[-2:]), x.dtype))
        means = means / ops.mean_tap(_patches("AvgPool2d", ones, *geometry))
    return _batched_like(x, 2, means)


class MaxPool2d(Module):
    """The maximum of each window. The stride defaults to the kernel's size."""

    def __init__(self, kernel_size: Size, stride: Size | None = None, padding: Size = 0, dilation: Size = 1) -> None:
        _pooling(kernel_size, stride, padding, dilation)
        self.kernel_size, self.stride, self.padding, self.dilation = kernel_size, stride, padding, dilation

    def forward(self, x: Any) -> Tensor:
        return max_pool2d(x, self.kernel_size, self.stride, self.padding, self.dilation)


class AvgPool2d(Module):
    """The mean of each window. The stride defaults to the kernel's size."""

    def __init__(
        self, kernel_size: Size, stride: Size | None = None, padding: Size = 0, *, count_include_pad: bool = True
    ) -> None:
        _pooling(kernel_size, stride, padding, 1)
        self.kernel_size, self.stride, self.padding = kernel_size, stride, padding
        self.count_include_pad = count_include_pad

    def forward(self, x: Any) -> Tensor:
        return avg_pool2d(x, self.kernel_size, self.stride, self.padding, count_include_pad=self.count_include_pad)
