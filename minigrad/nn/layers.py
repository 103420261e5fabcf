"""Linear, Embedding, Dropout and Flatten, each with its function."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from minigrad import advice, ops, settings
from minigrad.arrays import FLOATS, Shape
from minigrad.autograd import Tensor, as_tensor
from minigrad.errors import DataError, ShapeError
from minigrad.nn import init
from minigrad.nn.module import Module, Parameter
from minigrad.ops import holds, plain
from minigrad.randomness import generator


def as_float(data: Any) -> Tensor:
    """Data as a float Tensor: float32 and float64 stay, and whole numbers become float64."""
    tensor = data if isinstance(data, Tensor) else as_tensor(data)
    return tensor if tensor.dtype in FLOATS else as_tensor(tensor, np.float64)


def uniform_parameter(shape: Shape, inputs: int, dtype: Any) -> Parameter:
    """Uniform on ±1/√inputs."""
    bound = 1 / math.sqrt(inputs)
    return Parameter(generator().uniform(-bound, bound, shape), dtype=dtype)


def linear(x: Any, weight: Any, bias: Any = None) -> Tensor:
    """x @ weight.T + bias, with `weight` laid out (outputs, inputs)."""
    weight = as_float(weight)
    dtype, shape = weight.dtype, weight.shape
    inputs = as_tensor(x, dtype)
    if len(shape) != 2 or inputs.shape[-1:] != shape[1:]:
        raise _wrong_features(inputs.shape, shape)
    if bias is not None:
        bias = as_tensor(bias, dtype)
        if bias.shape != shape[:1]:
            raise ShapeError(f"A weight of shape {shape} needs a bias of shape {shape[:1]}, not {bias.shape}.")
    return ops.linear(inputs, weight, bias)


def _wrong_features(shape: Shape, weight: Shape) -> ShapeError:
    if len(weight) != 2:
        return ShapeError(f"A linear weight has shape (outputs, inputs), but this one has {weight}.")
    outputs, inputs = weight
    hint = advice.for_linear(shape, inputs, outputs)
    return ShapeError(
        f"Linear({inputs}, {outputs}) expects {inputs} features on the last axis, but got shape {shape}. {hint}"
    )


class Linear(Module):
    """y = x @ weight.T + bias, over the last axis of x."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True, *, dtype: Any = np.float32) -> None:
        self.in_features = settings.count("in_features", in_features)
        self.out_features = settings.count("out_features", out_features)
        self.weight = uniform_parameter((out_features, in_features), in_features, dtype)
        self.bias = uniform_parameter((out_features,), in_features, dtype) if bias else None

    def forward(self, x: Any) -> Tensor:
        return linear(x, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}" + (", bias=False" if self.bias is None else "")


def embedding(indices: Any, weight: Any, padding_idx: int | None = None) -> Tensor:
    """The rows of `weight` at `indices`. The row at `padding_idx` gets no gradient."""
    weight, indices = as_float(weight), plain(as_tensor(indices))
    if weight.ndim != 2:
        raise ShapeError(f"An embedding's weight has shape (rows, features), but this one has {weight.shape}.")
    valid = (indices >= 0) & (indices < len(weight))
    if indices.dtype.kind == "f":
        valid &= indices == np.floor(indices)
    if not holds(valid):
        raise DataError(
            f"Embedding got the index {ops.first_where(~valid, indices)}, "
            f"but its rows are the whole numbers from 0 to {len(weight) - 1}."
        )
    indices = indices.astype(np.intp)
    rows = np.take(weight, indices, 0)
    if padding_idx is None:
        return as_tensor(rows)
    is_padding = indices == normalize_axis_index(padding_idx, len(weight))
    return as_tensor(ops.withhold(rows, is_padding[..., None]))


class Embedding(Module):
    """A table with a trainable vector for each index."""

    def __init__(
        self, num_embeddings: int, embedding_dim: int, padding_idx: int | None = None, *, dtype: Any = np.float32
    ) -> None:
        self.num_embeddings = settings.count("num_embeddings", num_embeddings)
        self.embedding_dim = settings.count("embedding_dim", embedding_dim)
        self.padding_idx = padding_idx
        self.weight = Parameter(np.empty((num_embeddings, embedding_dim), dtype))
        init.normal_(self.weight)
        if padding_idx is not None:
            settings.number("padding_idx", padding_idx, -num_embeddings, num_embeddings - 1)
            self.weight.data[padding_idx] = 0

    def forward(self, indices: Any) -> Tensor:
        return embedding(indices, self.weight, self.padding_idx)


def dropout(x: Any, p: float = 0.5, training: bool = True) -> Tensor:
    """Zero each element with probability `p`, and scale the rest so that the mean is unchanged."""
    x, p = as_float(x), settings.number("p", p, 0, 1)
    if not training or p == 0:
        return as_tensor(x)
    kept = generator().random(x.shape, dtype=np.float32) >= p
    return as_tensor(x * (kept * x.dtype.type(1 / (1 - p) if p < 1 else 0)))


class Dropout(Module):
    """`dropout` in training mode, and nothing in evaluation mode."""

    def __init__(self, p: float = 0.5) -> None:
        self.p = settings.number("p", p, 0, 1)

    def forward(self, x: Any) -> Tensor:
        return dropout(x, self.p, self.training)


class Flatten(Module):
    """Merges the axes from `start_axis` to `end_axis`: by default, all but the batch axis."""

    def __init__(self, start_axis: int = 1, end_axis: int = -1) -> None:
        self.start_axis, self.end_axis = start_axis, end_axis

    def forward(self, x: Any) -> Tensor:
        x = as_tensor(x)
        start, end = (axis + x.ndim if axis < 0 else axis for axis in (self.start_axis, self.end_axis))
        if not 0 <= start <= end < x.ndim:
            raise ShapeError(f"{self} does not fit shape {x.shape}. Is the batch axis missing?")
        return x.reshape((*x.shape[:start], math.prod(x.shape[start : end + 1]), *x.shape[end + 1 :]))  # type: ignore[no-any-return]
