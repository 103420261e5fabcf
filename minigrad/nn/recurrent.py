"""Recurrent cells: one step of a sequence each. Loop over time in Python."""

from typing import Any

import numpy as np

from minigrad import settings
from minigrad.autograd import Tensor, as_tensor
from minigrad.errors import ShapeError
from minigrad.nn.activations import sigmoid, tanh
from minigrad.nn.layers import linear, uniform_parameter
from minigrad.nn.module import Module


class _Cell(Module):
    _gates: int

    def __init__(self, input_size: int, hidden_size: int, bias: bool = True, *, dtype: Any = np.float32) -> None:
        self.input_size = settings.count("input_size", input_size)
        self.hidden_size = settings.count("hidden_size", hidden_size)
        rows = self._gates * hidden_size
        self.weight_ih = uniform_parameter((rows, input_size), hidden_size, dtype)
        self.weight_hh = uniform_parameter((rows, hidden_size), hidden_size, dtype)
        self.bias_ih = uniform_parameter((rows,), hidden_size, dtype) if bias else None
        self.bias_hh = uniform_parameter((rows,), hidden_size, dtype) if bias else None

    def _input(self, x: Any) -> Tensor:
        tensor = as_tensor(x, self.weight_ih.dtype)
        if tensor.ndim not in (1, 2) or tensor.shape[-1] != self.input_size:
            raise ShapeError(
                f"{self} expects one time step, of shape (batch, {self.input_size}) or ({self.input_size},), "
                f"but got {tensor.shape}."
            )
        return tensor

    def _state(self, state: Any, x: Tensor) -> Tensor:
        shape = (*x.shape[:-1], self.hidden_size)
        tensor = as_tensor(np.zeros(shape) if state is None else state, x.dtype)
        if tensor.shape != shape:
            raise ShapeError(f"For input {x.shape}, {self} needs a state of shape {shape}, not {tensor.shape}.")
        return tensor


class GRUCell(_Cell):
    """`h = cell(x, h)`. The state starts at zero if it is left out."""

    _gates = 3

    def forward(self, x: Any, hx: Any = None) -> Tensor:
        x, n = self._input(x), self.hidden_size
        h = self._state(hx, x)
        from_input, from_state = linear(x, self.weight_ih, self.bias_ih), linear(h, self.weight_hh, self.bias_hh)
        gates = sigmoid(from_input[..., : 2 * n] + from_state[..., : 2 * n])
        reset, update = gates[..., :n], gates[..., n:]
        candidate = tanh(from_input[..., 2 * n :] + reset * from_state[..., 2 * n :])
        return candidate + update * (h - candidate)


class LSTMCell(_Cell):
    """`h, c = cell(x, (h, c))`. The state starts at zero if it is left out."""

    _gates = 4

    def forward(self, x: Any, hx: tuple[Any, Any] | None = None) -> tuple[Tensor, Tensor]:
        if hx is not None and not (isinstance(hx, tuple | list) and len(hx) == 2):
            raise ShapeError("LSTMCell's state is a pair: call cell(x, (h, c)).")
        x, n = self._input(x), self.hidden_size
        h, c = (self._state(state, x) for state in hx or (None, None))
        scores = linear(x, self.weight_ih, self.bias_ih) + linear(h, self.weight_hh, self.bias_hh)
        gates = sigmoid(scores)
        write, forget, read = gates[..., :n], gates[..., n : 2 * n], gates[..., 3 * n :]
        c = forget * c + write * tanh(scores[..., 2 * n : 3 * n])
        return read * tanh(c), c
