"""Textbook gradients in closed form, to test autograd against.

This module imports nothing from the rest of minigrad, so it cannot share a bug with it.

**A line by least squares.** f(x) = φ₀ + φ₁x, and the loss is the *sum* L = Σ (f(xᵢ) − yᵢ)².

**A neuron by the delta rule.** ŷ = f(x·w + b), and the loss over m examples is E = Σ (y − ŷ)² / (2m).
`x` is one example (inputs,) or many (m, inputs). `w` is (inputs,), or (inputs, outputs) for several outputs.

**A network by backpropagation.** Layers of such neurons, one after another, with the same E. Each is (W, b), with W
laid out (inputs, outputs).
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats: TypeAlias = NDArray[np.float64]

ACTIVATIONS = ("sigmoid", "tanh", "relu", "leaky_relu")


def line_loss(phi: ArrayLike, x: ArrayLike, y: ArrayLike) -> float:
    """L = Σ rᵢ², where rᵢ = φ₀ + φ₁xᵢ − yᵢ."""
    return float(np.sum(_line_residuals(phi, x, y) ** 2))


def line_point_gradients(phi: ArrayLike, x: ArrayLike, y: ArrayLike) -> Floats:
    """∂lᵢ/∂φ = (2rᵢ, 2xᵢrᵢ), one row per point."""
    r = _line_residuals(phi, x, y)
    return np.stack([2 * r, 2 * _points(x) * r], axis=-1)


def line_gradient(phi: ArrayLike, x: ArrayLike, y: ArrayLike) -> Floats:
    """∂L/∂φ = Σ ∂lᵢ/∂φ."""
    return _floats(line_point_gradients(phi, x, y).reshape(-1, 2).sum(axis=0))


def line_update(phi: ArrayLike, x: ArrayLike, y: ArrayLike, lr: float) -> Floats:
    """φ − ε ∂L/∂φ: one step of descent on the given points."""
    return _floats(phi) - lr * line_gradient(phi, x, y)


def activate(h: ArrayLike, activation: str, alpha: float = 0.01) -> Floats:
    """f(h), for f named in `ACTIVATIONS`, or "linear". `alpha` is leaky ReLU's slope below 0."""
    h = _floats(h)
    if activation == "sigmoid":
        return _floats(np.exp(-np.logaddexp(0, -h)))
    if activation == "tanh":
        return np.tanh(h)
    return _floats(h * activation_derivative(h, activation, alpha))


def activation_derivative(h: ArrayLike, activation: str, alpha: float = 0.01) -> Floats:
    """f′(h). At h = 0 it is 0 for ReLU and α for leaky ReLU."""
    h = _floats(h)
    match activation:
        case "sigmoid":
            return activate(h, "sigmoid") * (1 - activate(h, "sigmoid"))
        case "tanh":
            return _floats(1 - np.tanh(h) ** 2)
        case "relu":
            return np.where(h > 0, 1.0, 0.0)
        case "leaky_relu":
            return np.where(h > 0, 1.0, alpha)
        case "linear":
            return np.ones_like(h)
    raise ValueError(f"Unknown activation {activation!r}. Choose 'linear' or one of {ACTIVATIONS}.")


def delta(h: ArrayLike, y: ArrayLike, activation: str, alpha: float = 0.01) -> Floats:
    """The error term δ = (y − f(h)) f′(h). It points downhill: for one example, ∂E/∂h = −δ."""
    residual = _shaped_like(y, _floats(h)) - activate(h, activation, alpha)
    return residual * activation_derivative(h, activation, alpha)


def neuron_gradient(
    w: ArrayLike, b: ArrayLike, x: ArrayLike, y: ArrayLike, activation: str, alpha: float = 0.01
) -> tuple[Floats, Floats]:
    """(∂E/∂w, ∂E/∂b): the means over the examples of −δ·xᵢ and of −δ."""
    examples = np.atleast_2d(_floats(x))
    deltas = delta(examples @ _floats(w) + _floats(b), y, activation, alpha)
    return _mean_gradient(examples, deltas)


def _mean_gradient(examples: Floats, deltas: Floats) -> tuple[Floats, Floats]:
    total = sum(np.multiply.outer(example, d) for example, d in zip(examples, deltas, strict=True))
    return _floats(-total / len(examples)), _floats(-deltas.mean(axis=0))


def neuron_increment(
    w: ArrayLike, b: ArrayLike, x: ArrayLike, y: ArrayLike, activation: str, lr: float, alpha: float = 0.01
) -> tuple[Floats, Floats]:
    """(Δw, Δb) = (η/m Σ δ·xᵢ, η/m Σ δ), to be added to the weights and the bias."""
    for_w, for_b = neuron_gradient(w, b, x, y, activation, alpha)
    return -lr * for_w, -lr * for_b


class LayerSignals(NamedTuple):
    """What passes through one layer, with a row for each example."""

    x: Floats
    h: Floats
    activation: Floats
    slope: Floats  # f′(h)
    delta: Floats


Layers: TypeAlias = Sequence[tuple[ArrayLike, ArrayLike]]


def network_signals(
    layers: Layers, x: ArrayLike, y: ArrayLike, activations: str | Sequence[str], alpha: ArrayLike = 0.01
) -> list[LayerSignals]:
    """Go forwards, then carry δ back: δ = (δ_next Wᵀ) f′(h). Give one activation and `alpha`, or one per layer."""
    names = [activations] * len(layers) if isinstance(activations, str) else list(activations)
    if not layers or len(names) != len(layers) or any(np.ndim(w) != 2 for w, _ in layers):
        raise ValueError(
            "Give one or more layers as (W, b), with W of shape (inputs, outputs), and an activation for each."
        )
    forward, signal = [], np.atleast_2d(_floats(x))
    for (w, b), name, leak in zip(layers, names, np.broadcast_to(alpha, len(layers)).tolist()):
        h = signal @ _floats(w) + _floats(b)
        forward.append((signal, h, signal := activate(h, name, leak), activation_derivative(h, name, leak)))

    signals, error = [], _shaped_like(y, signal) - signal
    for (w, _), (inputs, h, activation, slope) in zip(layers[::-1], forward[::-1]):
        signals.append(LayerSignals(inputs, h, activation, slope, error * slope))
        error = signals[-1].delta @ _floats(w).T
    return signals[::-1]


def network_gradient(
    layers: Layers, x: ArrayLike, y: ArrayLike, activations: str | Sequence[str], alpha: ArrayLike = 0.01
) -> list[tuple[Floats, Floats]]:
    """(∂E/∂W, ∂E/∂b) for each layer. As for a neuron, they are the means of −δ·xᵢ and −δ, for that layer's δ and x."""
    return [_mean_gradient(each.x, each.delta) for each in network_signals(layers, x, y, activations, alpha)]


class DeltaRuleRun(NamedTuple):
    """The final weights and bias, and the mean squared error after each epoch."""

    w: Floats
    b: Floats
    mse: Floats


def train_delta_rule(
    x: ArrayLike,
    y: ArrayLike,
    w: ArrayLike,
    b: ArrayLike = 0.0,
    *,
    lr: float,
    epochs: int,
    activation: str = "sigmoid",
    alpha: float = 0.01,
    train_bias: bool = True,
    report: Callable[[str], object] | None = None,
) -> DeltaRuleRun:
    """Apply the delta rule once per epoch. With `report=print`, say how it goes ten times along the way."""
    x, w, b = np.atleast_2d(_floats(x)), _floats(w), _floats(b)
    mse = np.empty(epochs)
    for epoch in range(epochs):
        for_w, for_b = neuron_increment(w, b, x, y, activation, lr, alpha)
        w, b = w + for_w, b + for_b if train_bias else b
        prediction = activate(x @ w + b, activation, alpha)
        mse[epoch] = np.mean((_shaped_like(y, prediction) - prediction) ** 2)
        if report and (epoch + 1) * 10 // epochs > epoch * 10 // epochs:
            report(f"epoch {epoch + 1}: MSE {mse[epoch]:.6g}")
    return DeltaRuleRun(w, b, mse)


def _floats(values: ArrayLike) -> Floats:
    return np.array(values, dtype=np.float64)


def _points(x: ArrayLike) -> Floats:
    points = _floats(x)
    return points[:, 0] if points.shape[1:] == (1,) else points


def _line_residuals(phi: ArrayLike, x: ArrayLike, y: ArrayLike) -> Floats:
    intercept, slope = _floats(phi)
    prediction = _floats(intercept + slope * _points(x))
    return prediction - _shaped_like(y, prediction)


def _shaped_like(y: ArrayLike, prediction: Floats) -> Floats:
    targets = _floats(y)
    if targets.squeeze().shape != prediction.squeeze().shape:
        raise ValueError(f"Targets of shape {targets.shape} do not match predictions of {prediction.shape}.")
    return targets.reshape(prediction.shape)
