"""The textbook's table for a neuron or a network, epoch by epoch: autograd beside the closed form."""

from __future__ import annotations

import html
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from minigrad import nn, oracles, settings
from minigrad.arrays import Array, to_array
from minigrad.autograd import Tensor, grad
from minigrad.autograd.mode import grad_mode
from minigrad.errors import DTypeError, ShapeError
from minigrad.train.data import with_fitted_columns

_ACTIVATIONS = {nn.Sigmoid: "sigmoid", nn.Tanh: "tanh", nn.ReLU: "relu", nn.LeakyReLU: "leaky_relu"}
_SATURATED = 1e-3  # A slope f′(h) this small.
_VANISHED = 1e-2  # A layer's δ this small, as a fraction of the last layer's.
_HEADER = ("epoch", "", "autograd", "closed form")
_IN_ASCII = str.maketrans({"δ": "delta", "Δ": "change in ", "η": "eta", "ŷ": "y_hat", "′": "'", "≤": "<=", "…": "..."})


@dataclass(repr=False)
class Table:
    """Print it, or show it in a notebook. Each epoch is a dict of arrays: `table.autograd[0]["δ"]`.

    With several layers, the names are such as "layer 1: δ".
    """

    title: str
    autograd: list[dict[str, Array]]
    closed_form: list[dict[str, Array]]
    notes: list[str]

    @property
    def largest_difference(self) -> float:
        pairs = zip(self.autograd, self.closed_form)
        return max(float(np.max(abs(ours[name] - theirs[name]))) for ours, theirs in pairs for name in ours)

    def _rows(self) -> Iterator[tuple[str, ...]]:
        for epoch, (ours, theirs) in enumerate(zip(self.autograd, self.closed_form), 1):
            for row, name in enumerate(ours):
                for line, cells in enumerate(zip(_lines(ours[name]), _lines(theirs[name]))):
                    yield ("" if row or line else str(epoch), "" if line else name, *cells)

    def _footer(self) -> list[str]:
        return [f"The largest difference between the two is {self.largest_difference:.2g}.", *self.notes]

    def __repr__(self) -> str:
        # On Windows, output that goes to a file has an encoding that lacks some of these letters.
        spelling = {} if (getattr(sys.stdout, "encoding", None) or "utf").lower().startswith("utf") else _IN_ASCII
        rows = [[cell.translate(spelling) for cell in row] for row in (_HEADER, *self._rows())]
        widths = [max(map(len, column)) for column in zip(*rows)]
        lines = ["   ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip() for row in rows]
        return "\n".join([self.title, *lines, *self._footer()]).translate(spelling)

    def _repr_html_(self) -> str:
        def row(cells: tuple[str, ...], tag: str) -> str:
            style = 'style="white-space: pre; text-align: left; font-family: monospace"'
            return f"<tr>{''.join(f'<{tag} {style}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

        body = row(_HEADER, "th") + "".join(row(cells, "td") for cells in self._rows())
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self._footer())
        return f"<table><caption>{html.escape(self.title)}</caption>{body}</table>{notes}"


class _Layer(NamedTuple):
    linear: nn.Linear
    f: Any = None  # A linear unit has no activation.

    @property
    def kind(self) -> str:
        return _ACTIVATIONS.get(type(self.f), "linear")


def delta_rule(model: nn.Module, x: Any, y: Any, *, lr: float, epochs: int = 1) -> Table:
    """Work the delta rule through for a stack of Linear layers and activations, in float64. The model is not changed.

    The loss is the textbook's E = Σ(y − ŷ)² / 2m, and weights are shown as there, with a row for each input.
    A frozen parameter is held fixed.
    """
    layers, lr = _layers(model), settings.number("lr", lr, low=0)
    x, y = _examples(*with_fitted_columns(model, x, y), layers)
    pairs = [(layer.linear.weight, layer.linear.bias) for layer in layers]
    start = [(w.numpy().T.astype(float), np.zeros(len(w)) if b is None else b.numpy().astype(float)) for w, b in pairs]
    rates = [[lr * (p is not None and p.requires_grad) for p in pair] for pair in pairs]

    def run(method: Any) -> Iterator[dict[str, Array]]:
        weights = list(start)
        for _ in range(settings.count("epochs", epochs)):
            forward: dict[str, Array] = {}
            backward: dict[str, Array] = {}
            for i, (h, activation, slope, delta, for_w, for_b) in enumerate(method(layers, weights, x, y)):
                steps = -rates[i][0] * for_w, -rates[i][1] * for_b
                weights[i] = w, b = weights[i][0] + steps[0], weights[i][1] + steps[1]
                there = {"h": h, "ŷ" if i == len(layers) - 1 else "activation": activation}
                back = {"f′(h)": slope, "δ": delta, "Δw": steps[0], "new w": w}
                back |= {"Δb": steps[1], "new b": b} if rates[i][1] else {}
                forward |= {_key(name, i, layers): value for name, value in there.items()}
                backward = {_key(name, i, layers): value for name, value in back.items()} | backward
            yield forward | {"residual": y - activation} | backward

    ours, kinds = list(run(_by_autograd)), ", ".join(layer.kind for layer in layers)
    title = f"{'The delta rule' if len(layers) == 1 else 'Backpropagation'} for {kinds}, η = {lr:g}"
    return Table(title, ours, list(run(_by_formula)), [*_stuck_units(ours, layers), *_vanishing(ours, layers)])


def _key(name: str, position: int, layers: list[_Layer]) -> str:
    return name if len(layers) == 1 or name == "ŷ" else f"layer {position + 1}: {name}"


def _by_autograd(layers: list[_Layer], weights: list[tuple[Array, Array]], x: Array, y: Array) -> Iterator[list[Array]]:
    """For each layer: h, the activation, f′(h), δ, ∂E/∂w and ∂E/∂b."""
    passed, signal = [], x
    with grad_mode(True):
        for layer, pair in zip(layers, weights):
            w, b = (Tensor(each, requires_grad=True) for each in pair)
            h = signal @ w + b
            signal = h if layer.f is None else layer.f(h)
            passed.append((h, signal, w, b))
        error, rows = ((y - signal) ** 2).sum() / (2 * len(x)), []
        for h, activation, w, b in passed:
            (slope,) = grad(activation.sum(), h, retain_graph=True)
            for_h, for_w, for_b = grad(error, [h, w, b], retain_graph=True)
            rows.append([t.numpy() for t in (h, activation, slope, -len(x) * for_h, for_w, for_b)])
    return iter(rows)


def _by_formula(layers: list[_Layer], weights: list[tuple[Array, Array]], x: Array, y: Array) -> Iterator[list[Array]]:
    kinds, leaks = [layer.kind for layer in layers], [getattr(layer.f, "negative_slope", 0.0) for layer in layers]
    gradients = oracles.network_gradient(weights, x, y, kinds, leaks)
    return ([*each[1:], *pair] for each, pair in zip(oracles.network_signals(weights, x, y, kinds, leaks), gradients))


def _layers(model: Any) -> list[_Layer]:
    def parts(module: Any) -> list[Any]:
        is_a_stack = getattr(type(module), "forward", None) is nn.Sequential.forward
        return [part for layer in module for part in parts(layer)] if is_a_stack else [module]

    layers: list[_Layer] = []
    for part in parts(model) or [None]:
        if getattr(type(part), "forward", None) is nn.Linear.forward:
            layers.append(_Layer(part))
        elif type(part) in _ACTIVATIONS and layers and layers[-1].f is None:
            layers[-1] = layers[-1]._replace(f=part)
        else:
            raise DTypeError(
                "delta_rule takes an nn.Sequential of Linear layers, each followed by at most one Sigmoid, Tanh, ReLU "
                f"or LeakyReLU. This model has a {type(part).__name__} where that does not fit."
            )
    parameters = [id(p) for layer in layers for p in layer.linear.parameters()]
    if len(set(parameters)) < len(parameters):
        raise DTypeError("delta_rule needs each layer to have weights of its own, and these share some.")
    return layers


def _examples(x: Any, y: Any, layers: list[_Layer]) -> tuple[Array, Array]:
    x, y = to_array(x, float, "x"), to_array(y, float, "y")
    inputs, outputs = layers[0].linear.in_features, layers[-1].linear.out_features
    x = x.reshape(-1, 1) if x.ndim < 2 and inputs == 1 else np.atleast_2d(x)
    if x.shape[1:] != (inputs,) or not x.size or y.squeeze().shape != np.empty((len(x), outputs)).squeeze().shape:
        raise ShapeError(
            f"This model needs x of shape (m, {inputs}) and y of (m, {outputs}), but got {x.shape} and {y.shape}."
        )
    return x, y.reshape(len(x), outputs)


def _stuck_units(epochs: list[dict[str, Array]], layers: list[_Layer]) -> Iterator[str]:
    for position, layer in enumerate(layers):
        limit = _SATURATED if layer.kind in ("sigmoid", "tanh") else 0
        for unit in range(layer.linear.out_features):
            slopes = [np.max(abs(epoch[_key("f′(h)", position, layers)][:, unit])) for epoch in epochs]
            if (stuck := next((i for i, slope in enumerate(slopes) if slope <= limit), None)) is None:
                continue
            state = f"saturated: f′(h) is at most {slopes[stuck]:.2g}" if limit else "dead: h ≤ 0 and so f′(h) = 0"
            if layer is not layers[-1]:
                yield f"In epoch {stuck + 1}, unit {unit + 1} of layer {position + 1} is {state}."
                continue
            residual = np.max(abs(epochs[stuck]["residual"][:, unit]))
            effect = f" Its residual is as large as {residual:.2g}, yet its weights barely move." * bool(residual > 0.1)
            yield f"In epoch {stuck + 1}, output {unit + 1} is {state}.{effect}"


def _vanishing(epochs: list[dict[str, Array]], layers: list[_Layer]) -> Iterator[str]:
    for number, epoch in enumerate(epochs, 1):
        sizes = [np.max(abs(epoch[_key("δ", position, layers)])) for position in range(len(layers))]
        if faint := [position for position, size in enumerate(sizes) if size < _VANISHED * sizes[-1]]:
            listed = ", ".join(f"{size:.2g} in layer {i + 1}" for i, size in reversed(list(enumerate(sizes))))
            yield (
                f"In epoch {number}, the gradient vanishes at layer {faint[-1] + 1}, where δ is under a hundredth "
                "of the last layer's. Each layer multiplies it by its weights and by f′(h). "
                f"The largest δ is {listed}."
            )
            return


def _lines(values: Array, most: int = 6) -> list[str]:
    """A vector on one line, and a matrix on several. Long ones are cut short."""
    rows = np.atleast_2d(values.squeeze())
    lines = [" ".join([f"{v + 0.0:>12.6g}" for v in row[:most]] + ["…"] * (len(row) > most)) for row in rows[:most]]
    return lines + ["…"] * (len(rows) > most)
