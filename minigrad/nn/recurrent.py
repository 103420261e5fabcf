"""Recurrent networks. A cell takes one step of a sequence, and a layer goes through all of it with `scan`."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from minigrad import mistakes, ops, settings
from minigrad.arrays import Shape
from minigrad.autograd import Tensor, as_tensor
from minigrad.errors import SettingError, ShapeError
from minigrad.nn.activations import relu, sigmoid, tanh
from minigrad.nn.layers import dropout, linear, uniform_parameter
from minigrad.nn.module import Module
from minigrad.transforms import scan

State: TypeAlias = tuple[Tensor, ...]  # (h,), or (h, c) for an LSTM.


def gru_step(from_input: Tensor, from_state: Tensor, h: Tensor) -> Tensor:
    """The new state, given the input and the old state after their linear layers."""
    n = h.shape[-1]
    gates = sigmoid(from_input[..., : 2 * n] + from_state[..., : 2 * n])
    reset, update = gates[..., :n], gates[..., n:]
    candidate = tanh(from_input[..., 2 * n :] + reset * from_state[..., 2 * n :])
    return candidate + update * (h - candidate)


def _with_bias(from_input: Tensor, bias: Tensor | None) -> Tensor:
    """An LSTM's second bias does not depend on the state, so it can be added for all the steps at once."""
    return from_input if bias is None else from_input + bias


class _Recurrent(Module):
    _gates: int

    def __init__(self, input_size: int, hidden_size: int) -> None:
        self.input_size = settings.count("input_size", input_size)
        self.hidden_size = settings.count("hidden_size", hidden_size)

    def _add_weights(self, suffix: str, inputs: int, state: int, bias: bool, dtype: Any) -> None:
        rows, shapes = self._gates * self.hidden_size, {"weight_ih": (inputs,), "weight_hh": (state,)}
        for name, shape in (shapes | {"bias_ih": (), "bias_hh": ()}).items():
            parameter = uniform_parameter((rows, *shape), self.hidden_size, dtype) if shape or bias else None
            setattr(self, name + suffix, parameter)

    def _state(self, given: Any, shapes: Sequence[Shape], x: Tensor) -> State:
        """It starts at zero if it is left out."""
        if given is None:
            return tuple([as_tensor(np.zeros(shape, x.dtype)) for shape in shapes])
        if len(shapes) == 2 and not (isinstance(given, tuple | list) and len(given) == 2):
            raise ShapeError(f"{type(self).__name__}'s state is a pair: pass (h, c).")
        parts = [given] if len(shapes) == 1 else given
        parts = [np.zeros(shape) if part is None else part for part, shape in zip(parts, shapes)]
        state = tuple([as_tensor(part, x.dtype) for part in parts])
        for part, shape in zip(state, shapes):
            if part.shape != shape:
                raise ShapeError(f"For input {x.shape}, {self} needs a state of shape {shape}, not {part.shape}.")
        return state


class _Cell(_Recurrent):
    weight_ih: Tensor
    weight_hh: Tensor
    bias_ih: Tensor | None
    bias_hh: Tensor | None

    def __init__(self, input_size: int, hidden_size: int, bias: bool = True, *, dtype: Any = np.float32) -> None:
        super().__init__(input_size, hidden_size)
        self._add_weights("", input_size, hidden_size, bias, dtype)

    def _prepared(self, x: Any, hx: Any, parts: int) -> tuple[Tensor, State]:
        """The input after its linear layer, and the state."""
        x = as_tensor(x, self.weight_ih.dtype)
        if x.ndim not in (1, 2) or x.shape[-1] != self.input_size:
            raise ShapeError(
                f"{self} expects one time step, of shape (batch, {self.input_size}) or ({self.input_size},), "
                f"but got {x.shape}."
            )
        state = self._state(hx, [(*x.shape[:-1], self.hidden_size)] * parts, x)
        return linear(x, self.weight_ih, self.bias_ih), state


class GRUCell(_Cell):
    """`h = cell(x, h)`. The state starts at zero if it is left out."""

    _gates = 3

    def forward(self, x: Any, hx: Any = None) -> Tensor:
        from_input, (h,) = self._prepared(x, hx, parts=1)
        return gru_step(from_input, linear(h, self.weight_hh, self.bias_hh), h)


class LSTMCell(_Cell):
    """`h, c = cell(x, (h, c))`. The state starts at zero if it is left out."""

    _gates = 4

    def forward(self, x: Any, hx: tuple[Any, Any] | None = None) -> tuple[Tensor, Tensor]:
        from_input, (h, c) = self._prepared(x, hx, parts=2)
        return ops.lstm_step(_with_bias(from_input, self.bias_hh), h, c, self.weight_hh)


class _Layers(_Recurrent):
    """The input is (time, batch, features), or (batch, time, features) with `batch_first`, or just (time, features).

    A state is (layers × directions, batch, size), whatever `batch_first` is.
    """

    proj_size = 0
    weight_ih_l0: Tensor

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        dtype: Any = np.float32,
    ) -> None:
        super().__init__(input_size, hidden_size)
        self.num_layers = settings.count("num_layers", num_layers)
        self.dropout = settings.number("dropout", dropout, 0, 1)
        self.batch_first, self.bidirectional = bool(batch_first), bool(bidirectional)
        outputs = self.proj_size or hidden_size
        for layer in range(num_layers):
            for suffix in self._suffixes(layer):
                inputs = outputs * (1 + self.bidirectional) if layer else input_size
                self._add_weights(suffix, inputs, outputs, bias, dtype)
                if self.proj_size:
                    setattr(self, f"weight_hr{suffix}", uniform_parameter((outputs, hidden_size), hidden_size, dtype))

    def _suffixes(self, layer: int) -> list[str]:
        return [f"_l{layer}", f"_l{layer}_reverse"][: 1 + self.bidirectional]

    def _step(self, from_input: Tensor, from_state: Tensor, h: Tensor) -> Tensor:
        raise NotImplementedError

    def _steps(self, from_inputs: Tensor, start: State, suffix: str) -> tuple[State, Any]:
        """The last state, and h after each step."""
        weight, bias = getattr(self, f"weight_hh{suffix}"), getattr(self, f"bias_hh{suffix}")

        def step(h: Tensor, from_input: Tensor) -> tuple[Tensor, Tensor]:
            h = self._step(from_input, linear(h, weight, bias), h)
            return h, h

        end, outputs = scan(step, start[0], from_inputs)
        return (end,), outputs

    def _run(self, x: Any, hx: Any, sizes: Sequence[int]) -> tuple[Tensor, State]:
        x = as_tensor(x, self.weight_ih_l0.dtype)
        is_swapped = self.batch_first and x.ndim == 3
        if x.ndim not in (2, 3) or x.shape[-1] != self.input_size or not x.shape[is_swapped]:
            layout = "(batch, time" if self.batch_first else "(time, batch"
            raise ShapeError(f"{self} expects {layout}, {self.input_size}), with one step or more, but got {x.shape}.")
        x, count = x.swapaxes(0, 1) if is_swapped else x, self.num_layers * (1 + self.bidirectional)
        mistakes.note_sequence(self, len(x))
        starts = self._state(hx, [(count, *x.shape[1:-1], size) for size in sizes], x)
        ends: list[State] = []
        for layer in range(self.num_layers):
            x, outputs = dropout(x, self.dropout, self.training) if layer else x, []
            for suffix in self._suffixes(layer):
                end, output = self._pass(x, tuple([part[len(ends)] for part in starts]), suffix)
                ends.append(end)
                outputs.append(output)
            x = np.concatenate(outputs, -1) if self.bidirectional else outputs[0]
        return x.swapaxes(0, 1) if is_swapped else x, tuple([as_tensor(np.stack(parts)) for parts in zip(*ends)])

    def _pass(self, x: Tensor, start: State, suffix: str) -> tuple[State, Any]:
        """One layer in one direction."""
        # The inputs do not depend on the state, so one large product serves all the steps.
        from_inputs = linear(x, getattr(self, f"weight_ih{suffix}"), getattr(self, f"bias_ih{suffix}"))
        if not suffix.endswith("reverse"):
            return self._steps(from_inputs, start, suffix)
        end, outputs = self._steps(from_inputs[::-1], start, suffix)
        return end, outputs[::-1]


class RNN(_Layers):
    """`outputs, h = rnn(x, h)`, where each step is h = tanh(W_ih x + b_ih + W_hh h + b_hh)."""

    _gates = 1

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        *rest: Any,
        **options: Any,
    ) -> None:
        super().__init__(input_size, hidden_size, num_layers, *rest, **options)
        self.nonlinearity = settings.choice("nonlinearity", nonlinearity, ("tanh", "relu"))

    def _step(self, from_input: Tensor, from_state: Tensor, h: Tensor) -> Tensor:
        return (tanh if self.nonlinearity == "tanh" else relu)(from_input + from_state)

    def forward(self, x: Any, hx: Any = None) -> tuple[Tensor, Tensor]:
        outputs, (h,) = self._run(x, hx, [self.hidden_size])
        return outputs, h


class GRU(_Layers):
    """`outputs, h = gru(x, h)`."""

    _gates = 3

    def _step(self, from_input: Tensor, from_state: Tensor, h: Tensor) -> Tensor:
        return gru_step(from_input, from_state, h)

    def forward(self, x: Any, hx: Any = None) -> tuple[Tensor, Tensor]:
        outputs, (h,) = self._run(x, hx, [self.hidden_size])
        return outputs, h


class LSTM(_Layers):
    """`outputs, (h, c) = lstm(x, (h, c))`. With `proj_size`, a linear layer shrinks h to that size after each step."""

    _gates = 4

    def __init__(self, input_size: int, hidden_size: int, *rest: Any, proj_size: int = 0, **options: Any) -> None:
        self.proj_size = settings.count("proj_size", proj_size, low=0)
        if proj_size >= settings.count("hidden_size", hidden_size):
            raise SettingError(f"proj_size must be less than hidden_size, {hidden_size}, but it is {proj_size}.")
        super().__init__(input_size, hidden_size, *rest, **options)

    def _steps(self, from_inputs: Tensor, start: State, suffix: str) -> tuple[State, Any]:
        weight, bias = getattr(self, f"weight_hh{suffix}"), getattr(self, f"bias_hh{suffix}")
        from_inputs = _with_bias(from_inputs, bias)
        if not self.proj_size and type(ops.plain(from_inputs)) is np.ndarray:  # Compiled, the op's loop would unroll.
            states = ops.lstm_steps(from_inputs, *start, weight)
            return (states[0, -1], states[1, -1]), states[0].copy()

        def step(state: State, from_input: Tensor) -> tuple[State, Tensor]:
            h, c = ops.lstm_step(from_input, state[0], state[1], weight)
            h = linear(h, getattr(self, f"weight_hr{suffix}")) if self.proj_size else h
            return (h, c), h

        return scan(step, start, from_inputs)

    def forward(self, x: Any, hx: tuple[Any, Any] | None = None) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        outputs, (h, c) = self._run(x, hx, [self.proj_size or self.hidden_size, self.hidden_size])
        return outputs, (h, c)
