"""Starting weights. Each function refills a Tensor in place and returns it.

For a neuron with n inputs, the textbook's three schemes are `uniform_(w, -1, 1)`, `fan_in_uniform_(w)` and
`fan_in_normal_(w)`.
"""

import math
from typing import Any

import numpy as np

from minigrad import settings
from minigrad.autograd import Tensor
from minigrad.errors import DTypeError, ShapeError
from minigrad.randomness import generator


def _fill(tensor: Tensor, values: Any) -> Tensor:
    if not isinstance(tensor, Tensor) or tensor.dtype.kind != "f":
        raise DTypeError("nn.init fills a floating-point Tensor, such as layer.weight.")
    tensor.data = values
    return tensor


def constant_(tensor: Tensor, val: float) -> Tensor:
    """Every element `val`."""
    return _fill(tensor, np.full(tensor.shape, val))


def zeros_(tensor: Tensor) -> Tensor:
    """Every element 0."""
    return constant_(tensor, 0)


def ones_(tensor: Tensor) -> Tensor:
    """Every element 1."""
    return constant_(tensor, 1)


def uniform_(tensor: Tensor, a: float = 0.0, b: float = 1.0) -> Tensor:
    """Uniform from a to b."""
    return _fill(tensor, generator().uniform(a, settings.number("b", b, low=a), tensor.shape))


def normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0) -> Tensor:
    """Normal, with this mean and standard deviation."""
    return _fill(tensor, generator().normal(mean, settings.number("std", std, low=0), tensor.shape))


def fan_in_uniform_(tensor: Tensor) -> Tensor:
    """Uniform on ±1/√n, for n inputs. Layers start this way, as in PyTorch."""
    return _uniform_with_std(tensor, 1 / math.sqrt(3 * _fans(tensor)["fan_in"]))


def fan_in_normal_(tensor: Tensor) -> Tensor:
    """Normal with standard deviation 1/√n, for n inputs."""
    return normal_(tensor, std=1 / math.sqrt(_fans(tensor)["fan_in"]))


def xavier_uniform_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    """Uniform with variance gain² · 2 / (inputs + outputs). Suits tanh and sigmoid."""
    return _uniform_with_std(tensor, _xavier_std(tensor, gain))


def xavier_normal_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    """Normal, with the variance of `xavier_uniform_`."""
    return normal_(tensor, std=_xavier_std(tensor, gain))


def kaiming_uniform_(tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu") -> Tensor:
    """Uniform with variance gain² / inputs. Suits ReLU, and leaky ReLU with slope `a`."""
    return _uniform_with_std(tensor, _kaiming_std(tensor, a, mode, nonlinearity))


def kaiming_normal_(tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu") -> Tensor:
    """Normal, with the variance of `kaiming_uniform_`."""
    return normal_(tensor, std=_kaiming_std(tensor, a, mode, nonlinearity))


def calculate_gain(nonlinearity: str, param: float = 0.01) -> float:
    """The factor that makes up for how much an activation shrinks its input."""
    gains = dict.fromkeys(["linear", "conv1d", "conv2d", "sigmoid"], 1.0)
    gains |= {"tanh": 5 / 3, "relu": math.sqrt(2), "leaky_relu": math.sqrt(2 / (1 + param**2))}
    return gains[settings.choice("nonlinearity", nonlinearity, gains)]


def _fans(tensor: Tensor) -> dict[str, int]:
    """Weights are laid out (outputs, inputs, *kernel). A vector is the weights of one neuron."""
    if tensor.ndim == 0 or tensor.size == 0:
        raise ShapeError(f"Weights of shape {tensor.shape} have no inputs to count. Use uniform_ or normal_.")
    outputs, inputs, *kernel = (1, *tensor.shape) if tensor.ndim == 1 else tensor.shape
    return {"fan_in": inputs * math.prod(kernel), "fan_out": outputs * math.prod(kernel)}


def _xavier_std(tensor: Tensor, gain: float) -> float:
    return gain * math.sqrt(2 / sum(_fans(tensor).values()))


def _kaiming_std(tensor: Tensor, slope: float, mode: str, nonlinearity: str) -> float:
    fans = _fans(tensor)
    return calculate_gain(nonlinearity, slope) / math.sqrt(fans[settings.choice("mode", mode, fans)])


def _uniform_with_std(tensor: Tensor, std: float) -> Tensor:
    return uniform_(tensor, -math.sqrt(3) * std, math.sqrt(3) * std)
