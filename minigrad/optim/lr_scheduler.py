"""Schedules. Call `step()` after each epoch, and they set the optimizer's learning rate for the next."""

import functools
import inspect
import math
from abc import ABCMeta
from collections.abc import Callable, Mapping
from typing import Any

from minigrad import settings
from minigrad.errors import SettingError, StateError
from minigrad.optim.optimizer import Optimizer
from minigrad.state import Stateful


class _SetsTheFirstRate(ABCMeta):
    """`get_lr` needs the attributes of a subclass, so it can be called only when that one's `__init__` has ended."""

    def __call__(cls, *args: Any, **options: Any) -> Any:
        schedule = super().__call__(*args, **options)
        if type(schedule).get_lr is not LRScheduler.get_lr:
            schedule.optimizer.lr = schedule.get_lr()
        return schedule

    @property
    def __signature__(cls: Any) -> inspect.Signature:
        """So that `help` shows a schedule's settings, and not the arguments of the method above."""
        return inspect.signature(functools.partial(cls.__init__, None))


class LRScheduler(Stateful, metaclass=_SetsTheFirstRate):
    """Subclass it and write `get_lr`, from `self.last_epoch` and `self.base_lr`. It applies from epoch 0 on."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.base_lr = optimizer.lr
        self.last_epoch = 0

    def get_lr(self) -> float:
        raise NotImplementedError(f"{type(self).__name__} needs a method `get_lr(self)`.")

    def step(self) -> None:
        self.last_epoch += 1
        self.optimizer.lr = self.get_lr()

    def state_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "optimizer" and not callable(value)}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """The current learning rate is part of the optimizer's state, so load that too."""
        if set(saved) != set(self.state_dict()):
            raise StateError(f"{type(self).__name__} has {sorted(self.state_dict())}, not {sorted(saved)}.")
        vars(self).update(saved)


class StepLR(LRScheduler):
    """Multiplies the learning rate by `gamma` every `step_size` epochs."""

    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1) -> None:
        super().__init__(optimizer)
        self.step_size, self.gamma = settings.count("step_size", step_size), settings.number("gamma", gamma, low=0)

    def get_lr(self) -> float:
        return self.optimizer.lr * (1 if self.last_epoch % self.step_size or not self.last_epoch else self.gamma)


class CosineAnnealingLR(LRScheduler):
    """Lowers the learning rate to `eta_min` over `T_max` epochs, along half a cosine."""

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0) -> None:
        super().__init__(optimizer)
        self.T_max, self.eta_min = settings.count("T_max", T_max), settings.number("eta_min", eta_min, low=0)
        if optimizer.lr == self.eta_min:
            raise SettingError(
                f"The learning rate is already at eta_min, {eta_min:g}, as after an earlier schedule, and would stay "
                "there. To start again, set optimizer.lr first."
            )

    def get_lr(self) -> float:
        """Relative to the current rate, as in PyTorch, so that it combines with other changes to it."""
        if not self.last_epoch:
            return self.optimizer.lr
        before, now = ((1 + math.cos(math.pi * t / self.T_max)) / 2 for t in (self.last_epoch - 1, self.last_epoch))
        if (self.last_epoch - 1) % (2 * self.T_max) == self.T_max:  # Leaving the bottom, where `before` is 0.
            return self.optimizer.lr + (self.base_lr - self.eta_min) * now
        return self.eta_min + (self.optimizer.lr - self.eta_min) * now / before


class LambdaLR(LRScheduler):
    """Sets the learning rate to its first value times `lr_lambda(epoch)`, from epoch 0 on."""

    def __init__(self, optimizer: Optimizer, lr_lambda: Callable[[int], float]) -> None:
        super().__init__(optimizer)
        if not callable(lr_lambda):
            raise SettingError(f"lr_lambda must be one function of the epoch, but it is {lr_lambda!r}.")
        self.lr_lambda = lr_lambda

    def get_lr(self) -> float:
        return self.base_lr * self.lr_lambda(self.last_epoch)


class ReduceLROnPlateau(LRScheduler):
    """Multiplies the learning rate by `factor` once a metric has not improved for more than `patience` epochs.

    Call `step(metric)`. `fit` passes the validation loss, or the training loss if it has no validation.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float = 0.0,
        eps: float = 1e-8,
    ) -> None:
        super().__init__(optimizer)
        self.mode = settings.choice("mode", mode, ("min", "max"))
        self.threshold_mode = settings.choice("threshold_mode", threshold_mode, ("rel", "abs"))
        self.factor = settings.number("factor", factor, 0, math.nextafter(1, 0))
        self.patience, self.cooldown = settings.count("patience", patience, 0), settings.count("cooldown", cooldown, 0)
        self.threshold, self.min_lr = settings.number("threshold", threshold, 0), settings.number("min_lr", min_lr, 0)
        self.eps = settings.number("eps", eps, 0)
        self.best, self.num_bad_epochs, self.cooldown_counter = math.inf if mode == "min" else -math.inf, 0, 0

    def step(self, metrics: Any = None) -> None:
        if metrics is None:
            raise SettingError("ReduceLROnPlateau needs the number to watch: call scheduler.step(validation_loss).")
        value, better = float(metrics.item() if hasattr(metrics, "item") else metrics), -1 if self.mode == "min" else 1
        margin = better * self.threshold
        needed = self.best + margin
        if self.threshold_mode == "rel" and math.isfinite(self.best):  # A share of its size, whatever its sign.
            needed = self.best * (1 + margin if self.best > 0 else 1 - margin)
        self.last_epoch += 1
        self.num_bad_epochs += 1
        if better * value > better * needed:
            self.best, self.num_bad_epochs = value, 0
        if self.cooldown_counter:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown_counter - 1, 0
        if self.num_bad_epochs > self.patience:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0
            if self.optimizer.lr - (lower := max(self.optimizer.lr * self.factor, self.min_lr)) > self.eps:
                self.optimizer.lr = lower
