"""The built-in optimizers: each is an update rule with PyTorch's defaults."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from minigrad import settings
from minigrad.arrays import Array, Shape
from minigrad.autograd import Tensor
from minigrad.errors import SettingError
from minigrad.optim import updates
from minigrad.optim.optimizer import Optimizer
from minigrad.optim.updates import Job, State


class _BuiltIn(Optimizer):
    """Our own rules are pure and elementwise. We know their settings and state, and so can check those."""

    def _updated(self, jobs: list[Job]) -> list[tuple[Array, State]]:
        update, options = self.update, self.settings
        return [update(*job, **options) for job in jobs]

    def _misfits(self, state: State, shape: Shape) -> list[str]:
        return [name for name, value in state.items() if name != "step" and np.shape(value) != shape]

    def _checked(self, name: str, value: Any) -> Any:
        if name in ("nesterov", "centered"):
            return bool(settings.choice(name, value, (False, True)))
        if name != "betas":
            return settings.number(name, value, 0, 1 if name in ("alpha", "rho") else settings.FINITE)
        if not isinstance(value, tuple | list) or len(value) != 2:
            raise SettingError(f"betas must be a pair, such as (0.9, 0.999), but it is {value!r}.")
        return tuple(settings.number("Each of betas", beta, 0, math.nextafter(1, 0)) for beta in value)


class SGD(_BuiltIn):
    """Gradient descent, with optional momentum."""

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 1e-3,
        momentum: float = 0.0,
        *,
        weight_decay: float = 0.0,
        nesterov: bool = False,
    ) -> None:
        if nesterov and not momentum:
            raise SettingError("nesterov=True needs a momentum above 0, such as 0.9.")
        super().__init__(params, updates.sgd, lr=lr, momentum=momentum, weight_decay=weight_decay, nesterov=nesterov)


class Adam(_BuiltIn):
    """Scales each element's step by the recent size of its gradient."""

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(params, updates.adam, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)


class AdamW(_BuiltIn):
    """Adam, with weight decay applied to the parameter rather than added to its gradient."""

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
    ) -> None:
        super().__init__(params, updates.adamw, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)


class RMSprop(_BuiltIn):
    """Divides the gradient by a running mean of its size."""

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 0.01,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
    ) -> None:
        options = {"alpha": alpha, "eps": eps, "weight_decay": weight_decay, "momentum": momentum}
        super().__init__(params, updates.rmsprop, lr=lr, centered=centered, **options)


class Adagrad(_BuiltIn):
    """Divides the gradient by the root of all its squares so far, so that rarely used weights take larger steps."""

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 0.01,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
    ) -> None:
        options = {"lr_decay": lr_decay, "weight_decay": weight_decay, "eps": eps}
        super().__init__(params, updates.adagrad, lr=lr, initial_accumulator_value=initial_accumulator_value, **options)


class Adadelta(_BuiltIn):
    """Scales the gradient by the recent size of the steps over that of the gradients."""

    def __init__(
        self, params: Iterable[Tensor], lr: float = 1.0, rho: float = 0.9, eps: float = 1e-6, weight_decay: float = 0.0
    ) -> None:
        super().__init__(params, updates.adadelta, lr=lr, rho=rho, eps=eps, weight_decay=weight_decay)
