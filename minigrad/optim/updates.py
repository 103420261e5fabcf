"""Update rules: pure functions from (param, grad, state) to (param, state). The state starts as {}.

They work in place on arrays of their own making, which keeps those of a large parameter in the cache.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from minigrad.arrays import Array

State: TypeAlias = dict[str, Any]
Job: TypeAlias = tuple[Array, Array, State]  # A parameter, its gradient and its state.
Update: TypeAlias = Callable[..., tuple[Array, State]]


def _stepped(param: Array, rate: float, direction: Array) -> Array:
    """param - rate * direction."""
    new = direction * -rate
    new += param
    return new


def _running_mean(mean: Array, decay: float, grad: Array, squared: bool = False) -> Array:
    """decay * mean + (1 - decay) * grad, or the same for grad²."""
    new = (1 - decay) * grad
    if squared:
        new *= grad
    new += decay * mean
    return new


def _over_root(values: Array, square: Array, eps: float) -> Array:
    """values / (√square + eps)."""
    root = np.sqrt(square)
    root += eps
    return values / root


def sgd(
    param: Array, grad: Array, state: State, *, lr: float, momentum: float, weight_decay: float, nesterov: bool
) -> tuple[Array, State]:
    """velocity = momentum * velocity + grad; param -= lr * velocity."""
    if weight_decay:
        grad = grad + weight_decay * param
    if not momentum:
        return _stepped(param, lr, grad), state
    velocity = momentum * state["momentum_buffer"] + grad if state else grad
    direction = grad + momentum * velocity if nesterov else velocity
    return _stepped(param, lr, direction), {"momentum_buffer": velocity}


def adam(
    param: Array, grad: Array, state: State, *, lr: float, betas: tuple[float, float], eps: float, weight_decay: float
) -> tuple[Array, State]:
    """param -= lr * mean / (√square + eps), for bias-corrected running means of grad and grad²."""
    if weight_decay:
        grad = grad + weight_decay * param
    beta1, beta2 = betas
    step = state.get("step", 0) + 1
    mean = _running_mean(state.get("exp_avg", 0.0), beta1, grad)
    square = _running_mean(state.get("exp_avg_sq", 0.0), beta2, grad, squared=True)
    # The corrections go into the scalars, which spares two passes over the arrays.
    correction = (1 - beta2**step) ** 0.5
    rate = lr * correction / (1 - beta1**step)
    param = _stepped(param, rate, _over_root(mean, square, eps * correction))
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
    spread = _running_mean(state.get("square_avg", 0.0), alpha, grad, squared=True)
    new = {"square_avg": spread}
    if centered:
        mean = new["grad_avg"] = _running_mean(state.get("grad_avg", 0.0), alpha, grad)
        spread = np.maximum(spread - mean * mean, 0)  # Rounding can take it just below 0.
    direction = _over_root(grad, spread, eps)
    if momentum:
        direction = new["momentum_buffer"] = momentum * state.get("momentum_buffer", 0.0) + direction
    return _stepped(param, lr, direction), new


def adagrad(
    param: Array,
    grad: Array,
    state: State,
    *,
    lr: float,
    lr_decay: float,
    weight_decay: float,
    initial_accumulator_value: float,
    eps: float,
) -> tuple[Array, State]:
    """param -= lr * grad / (√total + eps), for the total of every grad² so far."""
    if weight_decay:
        grad = grad + weight_decay * param
    step, total = state.get("step", 0), state.get("sum", initial_accumulator_value) + grad * grad
    return _stepped(param, lr / (1 + step * lr_decay), _over_root(grad, total, eps)), {"step": step + 1, "sum": total}


def adadelta(
    param: Array, grad: Array, state: State, *, lr: float, rho: float, eps: float, weight_decay: float
) -> tuple[Array, State]:
    """param -= lr * grad * √(moves + eps) / √(square + eps), for running means of the squared moves and of grad²."""
    if weight_decay:
        grad = grad + weight_decay * param
    square, moves = _running_mean(state.get("square_avg", 0.0), rho, grad, squared=True), state.get("acc_delta", 0.0)
    move = grad * np.sqrt((moves + eps) / (square + eps))
    return _stepped(param, lr, move), {"square_avg": square, "acc_delta": _running_mean(moves, rho, move, squared=True)}
