"""Update rules: pure functions from (param, grad, state) to (param, state). The state starts as {}."""

from typing import Any, TypeAlias

import numpy as np

from minigrad.arrays import Array

State: TypeAlias = dict[str, Any]


def sgd(
    param: Array, grad: Array, state: State, *, lr: float, momentum: float, weight_decay: float, nesterov: bool
) -> tuple[Array, State]:
    """velocity = momentum * velocity + grad; param -= lr * velocity."""
    if weight_decay:
        grad = grad + weight_decay * param
    if not momentum:
        return param - lr * grad, state
    velocity = momentum * state["momentum_buffer"] + grad if state else grad
    direction = grad + momentum * velocity if nesterov else velocity
    return param - lr * direction, {"momentum_buffer": velocity}


def adam(
    param: Array, grad: Array, state: State, *, lr: float, betas: tuple[float, float], eps: float, weight_decay: float
) -> tuple[Array, State]:
    """param -= lr * mean / (√square + eps), for bias-corrected running means of grad and grad²."""
    if weight_decay:
        grad = grad + weight_decay * param
    beta1, beta2 = betas
    step = state.get("step", 0) + 1
    mean = beta1 * state.get("exp_avg", 0.0) + (1 - beta1) * grad
    square = beta2 * state.get("exp_avg_sq", 0.0) + (1 - beta2) * grad * grad
    # The corrections go into the scalars, which spares two passes over the arrays.
    correction = (1 - beta2**step) ** 0.5
    rate = lr * correction / (1 - beta1**step)
    param = param - rate * mean / (np.sqrt(square) + eps * correction)
    return param, {"step": step, "exp_avg": mean, "exp_avg_sq": square}


def adamw(
    param: Array, grad: Array, state: State, *, lr: float, weight_decay: float, **settings: Any
) -> tuple[Array, State]:
    """Shrink the parameter by lr * weight_decay, then take an Adam step."""
    return adam(param * (1 - lr * weight_decay), grad, state, lr=lr, weight_decay=0, **settings)


def rmsprop(
    param: Array,
    grad: Array,
    state: State,
    *,
    lr: float,
    alpha: float,
    eps: float,
    weight_decay: float,
    momentum: float,
    centered: bool,
) -> tuple[Array, State]:
    """param -= lr * grad / (√square + eps), for a running mean of grad²."""
    if weight_decay:
        grad = grad + weight_decay * param
    spread = alpha * state.get("square_avg", 0.0) + (1 - alpha) * grad * grad
    new = {"square_avg": spread}
    if centered:
        mean = new["grad_avg"] = alpha * state.get("grad_avg", 0.0) + (1 - alpha) * grad
        spread = np.maximum(spread - mean * mean, 0)  # Rounding can take it just below 0.
    direction = grad / (np.sqrt(spread) + eps)
    if momentum:
        direction = new["momentum_buffer"] = momentum * state.get("momentum_buffer", 0.0) + direction
    return param - lr * direction, new
