"""Activation functions, each with its Module."""

import math
from typing import Any

from minigrad import ops, settings
from minigrad.autograd import Tensor, as_tensor
from minigrad.errors import SettingError
from minigrad.nn.layers import as_float
from minigrad.nn.module import Module


def sigmoid(x: Any) -> Tensor:
    """1 / (1 + exp(-x))."""
    return ops.sigmoid(as_float(x))


def tanh(x: Any) -> Tensor:
    """The hyperbolic tangent."""
    return as_float(x).tanh()


def relu(x: Any) -> Tensor:
    """max(x, 0). Its derivative at 0 is 0."""
    return ops.relu(as_float(x))


def leaky_relu(x: Any, negative_slope: float = 0.01) -> Tensor:
    """x above 0, and `negative_slope * x` elsewhere. Its derivative at 0 is `negative_slope`."""
    return ops.leaky_relu(as_float(x), slope=settings.number("negative_slope", negative_slope))


def elu(x: Any, alpha: float = 1.0) -> Tensor:
    """x above 0, and alpha * (exp(x) - 1) elsewhere."""
    return ops.elu(as_float(x), alpha=settings.number("alpha", alpha))


def silu(x: Any) -> Tensor:
    """x * sigmoid(x)."""
    h = as_float(x)
    return sigmoid(h) * h


def gelu(x: Any, approximate: str = "none") -> Tensor:
    """x * Φ(x), where Φ is the normal distribution function. "tanh" gives the common approximation."""
    h = as_float(x)
    if settings.choice("approximate", approximate, ("none", "tanh")) == "none":
        return h * ops.normal_cdf(h)
    scale = 2 * math.sqrt(2 / math.pi)  # (1 + tanh(u)) / 2 is sigmoid(2u).
    return sigmoid(h * (scale + scale * 0.044715 * h**2)) * h


def softplus(x: Any, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """log(1 + exp(beta * x)) / beta, and x itself where beta * x is above the threshold."""
    beta, threshold = settings.number("beta", beta), settings.number("threshold", threshold)
    if beta == 0:
        raise SettingError("softplus divides by beta, so it cannot be 0.")
    if beta == 1:
        return ops.softplus(as_float(x), threshold=threshold)
    return as_tensor(ops.softplus(as_float(x) * beta, threshold=threshold)) / beta


def softmax(x: Any, axis: int = -1) -> Tensor:
    """exp(x), scaled to add up to 1 along an axis. A row that is all -inf gives zeros."""
    return ops.softmax(as_float(x), axis=axis)


def log_softmax(x: Any, axis: int = -1) -> Tensor:
    """log(softmax(x)), without overflow or underflow."""
    return ops.log_softmax(as_float(x), axis=axis)


class Sigmoid(Module):
    """1 / (1 + exp(-x))."""

    def forward(self, x: Any) -> Tensor:
        return sigmoid(x)


class Tanh(Module):
    """The hyperbolic tangent."""

    def forward(self, x: Any) -> Tensor:
        return tanh(x)


class ReLU(Module):
    """max(x, 0)."""

    def forward(self, x: Any) -> Tensor:
        return relu(x)


class LeakyReLU(Module):
    """x above 0, and `negative_slope * x` elsewhere."""

    def __init__(self, negative_slope: float = 0.01) -> None:
        self.negative_slope = settings.number("negative_slope", negative_slope)

    def forward(self, x: Any) -> Tensor:
        return leaky_relu(x, self.negative_slope)


class ELU(Module):
    """x above 0, and alpha * (exp(x) - 1) elsewhere."""

    def __init__(self, alpha: float = 1.0) -> None:
        self.alpha = settings.number("alpha", alpha)

    def forward(self, x: Any) -> Tensor:
        return elu(x, self.alpha)


class SiLU(Module):
    """x * sigmoid(x)."""

    def forward(self, x: Any) -> Tensor:
        return silu(x)


class GELU(Module):
    """x * Φ(x), where Φ is the normal distribution function."""

    def __init__(self, approximate: str = "none") -> None:
        self.approximate = settings.choice("approximate", approximate, ("none", "tanh"))

    def forward(self, x: Any) -> Tensor:
        return gelu(x, self.approximate)


class Softplus(Module):
    """log(1 + exp(beta * x)) / beta."""

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        self.beta, self.threshold = settings.number("beta", beta), settings.number("threshold", threshold)

    def forward(self, x: Any) -> Tensor:
        return softplus(x, self.beta, self.threshold)


class Softmax(Module):
    """exp(x), scaled to add up to 1 along an axis."""

    def __init__(self, axis: int = -1) -> None:
        self.axis = axis

    def forward(self, x: Any) -> Tensor:
        return softmax(x, self.axis)


class LogSoftmax(Module):
    """log(softmax(x)), without overflow or underflow."""

    def __init__(self, axis: int = -1) -> None:
        self.axis = axis

    def forward(self, x: Any) -> Tensor:
        return log_softmax(x, self.axis)
