"""The textbook's table for a neuron, epoch by epoch: autograd beside the closed form."""

from __future__ import annotations

import html
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from minigrad import nn, oracles, settings
from minigrad.arrays import Array, to_array
from minigrad.autograd import Tensor, grad
from minigrad.autograd.mode import grad_mode
from minigrad.errors import DTypeError, ShapeError

_ACTIVATIONS = {nn.Sigmoid: "sigmoid", nn.Tanh: "tanh", nn.ReLU: "relu", nn.LeakyReLU: "leaky_relu"}
_SATURATED = 1e-3
_HEADER = ("epoch", "", "autograd", "closed form")


@dataclass(repr=False)
class Table:
    """Print it, or show it in a notebook. Each epoch is a dict of arrays: `table.autograd[0]["δ"]`."""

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
        rows = [_HEADER, *self._rows()]
        widths = [max(map(len, column)) for column in zip(*rows)]
        lines = ["   ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip() for row in rows]
        return "\n".join([self.title, *lines, *self._footer()])

    def _repr_html_(self) -> str:
        def row(cells: tuple[str, ...], tag: str) -> str:
            style = 'style="white-space: pre; text-align: left; font-family: monospace"'
            return f"<tr>{''.join(f'<{tag} {style}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

        body = row(_HEADER, "th") + "".join(row(cells, "td") for cells in self._rows())
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self._footer())
        return f"<table><caption>{html.escape(self.title)}</caption>{body}</table>{notes}"


def delta_rule(model: nn.Sequential, x: Any, y: Any, *, lr: float, epochs: int = 1) -> Table:
    """Work the delta rule through for `Sequential(Linear, activation)`, in float64, leaving the model unchanged.

    The loss is the textbook's E = Σ(y − ŷ)² / 2m, and weights are shown as there, with a row for each input.
    A frozen parameter is held fixed.
    """
    is_neuron = isinstance(model, nn.Sequential) and len(model) == 2 and isinstance(model[0], nn.Linear)
    if not is_neuron or type(model[1]) not in _ACTIVATIONS:
        raise DTypeError(
            "delta_rule takes nn.Sequential(nn.Linear(...), f), where f is Sigmoid, Tanh, ReLU or LeakyReLU."
        )
    layer, activation = model
    kind: tuple[str, float] = _ACTIVATIONS[type(activation)], getattr(activation, "negative_slope", 0.0)
    lr, (x, y) = settings.number("lr", lr, low=0), _examples(x, y, layer)
    w = layer.weight.numpy().T.astype(float)
    b = np.zeros(layer.out_features) if layer.bias is None else layer.bias.numpy().astype(float)
    rates = [lr * (p is not None and p.requires_grad) for p in (layer.weight, layer.bias)]

    def by_autograd(w: Array, b: Array) -> list[Array]:
        weights, bias = Tensor(w, requires_grad=True), Tensor(b, requires_grad=True)
        with grad_mode(True):
            h = x @ weights + bias
            prediction = activation(h)
            (slope,) = grad(prediction.sum(), h, retain_graph=True)
            for_h, for_w, for_b = grad(((y - prediction) ** 2).sum() / (2 * len(x)), [h, weights, bias])
        return [t.numpy() for t in (h, prediction, slope, -len(x) * for_h, for_w, for_b)]

    def by_formula(w: Array, b: Array) -> list[Array]:
        h = x @ w + b
        rest = [oracles.activation_derivative(h, *kind), oracles.delta(h, y, *kind)]
        return [h, oracles.activate(h, *kind), *rest, *oracles.neuron_gradient(w, b, x, y, *kind)]

    def run(method: Any, w: Array, b: Array) -> Iterator[dict[str, Array]]:
        for _ in range(settings.count("epochs", epochs)):
            h, prediction, slope, delta, for_w, for_b = method(w, b)
            w, b = w - rates[0] * for_w, b - rates[1] * for_b
            row = {"h": h, "ŷ": prediction, "residual": y - prediction, "f′(h)": slope, "δ": delta}
            row |= {"Δw": -rates[0] * for_w, "new w": w}
            yield row | {"Δb": -rates[1] * for_b, "new b": b} if rates[1] else row

    ours = list(run(by_autograd, w, b))
    return Table(f"The delta rule for {kind[0]}, η = {lr:g}", ours, list(run(by_formula, w, b)), _notes(ours, kind[0]))


def _examples(x: Any, y: Any, layer: nn.Linear) -> tuple[Array, Array]:
    x, y = to_array(x, float, "x"), to_array(y, float, "y")
    x = x.reshape(-1, 1) if x.ndim < 2 and layer.in_features == 1 else np.atleast_2d(x)
    targets = (len(x), layer.out_features)
    if x.shape[1:] != (layer.in_features,) or not x.size or y.squeeze().shape != np.empty(targets).squeeze().shape:
        raise ShapeError(
            f"{layer} needs x of shape (m, {layer.in_features}) and y of (m, {layer.out_features}), "
            f"but got {x.shape} and {y.shape}."
        )
    return x, y.reshape(targets)


def _notes(epochs: list[dict[str, Array]], activation: str) -> list[str]:
    notes = []
    for unit in range(epochs[0]["h"].shape[1]):
        slopes = [np.max(epoch["f′(h)"][:, unit]) for epoch in epochs]
        limit = {"sigmoid": _SATURATED, "tanh": _SATURATED}.get(activation, 0)
        stuck = next((i for i, slope in enumerate(slopes) if abs(slope) <= limit), None)
        if stuck is None:
            continue
        state = f"saturated: f′(h) is at most {slopes[stuck]:.2g}" if limit else "dead: h ≤ 0 and so f′(h) = 0"
        residual = np.max(abs(epochs[stuck]["residual"][:, unit]))
        effect = f" Its residual is as large as {residual:.2g}, yet its weights barely move." if residual > 0.1 else ""
        notes.append(f"In epoch {stuck + 1}, output {unit + 1} is {state}.{effect}")
    return notes


def _lines(values: Array, most: int = 6) -> list[str]:
    """A vector on one line, and a matrix on several. Long ones are cut short."""
    rows = np.atleast_2d(values.squeeze())
    lines = [" ".join([f"{v + 0.0:>12.6g}" for v in row[:most]] + ["…"] * (len(row) > most)) for row in rows[:most]]
    return lines + ["…"] * (len(rows) > most)
