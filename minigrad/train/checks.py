"""Checking that the model, the loss and the optimizer that `fit` is given belong together."""

import warnings
from collections.abc import Mapping
from typing import Any

from minigrad import settings, tree
from minigrad.autograd import Tensor
from minigrad.errors import DTypeError, SettingError
from minigrad.nn import Module
from minigrad.optim import Optimizer
from minigrad.optim.lr_scheduler import ReduceLROnPlateau


def check_parts(
    model: Any, loss: Any, optimizer: Any, scheduler: Any, validation: Any, metrics: Any, patience: Any
) -> None:
    if not isinstance(model, Module) or not isinstance(optimizer, Optimizer):
        raise DTypeError("fit needs an nn.Module, and an optimizer such as optim.SGD(model.parameters(), lr=0.1).")
    if isinstance(loss, type) or not callable(loss):
        raise DTypeError(f"loss must be a function or a module such as nn.MSELoss(), but it is {loss!r}.")
    if getattr(loss, "reduction", None) == "none":
        raise SettingError('fit needs one number from the loss. Use reduction="mean" or "sum".')
    if {id(param) for param in optimizer.params}.isdisjoint(map(id, model.parameters())):
        raise SettingError("The optimizer holds none of this model's parameters. Make it from model.parameters().")
    if scheduler is not None and getattr(scheduler, "optimizer", None) is not optimizer:
        raise SettingError("The scheduler must be made from the optimizer that fit is given.")
    if isinstance(scheduler, ReduceLROnPlateau) and scheduler.mode != "min":
        raise SettingError(
            'fit gives ReduceLROnPlateau the loss, so use mode="min". For a metric, step it in a callback.'
        )
    if validation is not None and not (isinstance(validation, tuple | list) and len(validation) == 2):
        raise SettingError("validation must be a pair: (x, y).")
    if metrics is not None and not (isinstance(metrics, Mapping) and all(map(callable, metrics.values()))):
        raise SettingError('metrics must be functions by name, such as {"mae": lambda p, y: abs(p - y).mean()}.')
    if metrics and not {"loss", "val_loss", "lr"}.isdisjoint(metrics):
        raise SettingError("The names loss, val_loss and lr are taken. Give the metric another.")
    if patience is not None and settings.count("patience", patience) and validation is None:
        raise SettingError("Early stopping watches the validation loss, so patience needs validation=(x, y).")


def check_what_is_trained(model: Module, loss: Any, optimizer: Optimizer) -> None:
    """Call this after the first backward pass."""
    known = {id(param) for part in (model, loss) if isinstance(part, Module) for param in part.parameters()}
    stepped = set(map(id, optimizer.params))
    for position, param in enumerate(optimizer.params):
        if id(param) not in known and param.requires_grad and param.grad is None:
            raise SettingError(
                f"The optimizer's parameter {position}, of shape {param.shape}, is not in the model and gets no "
                "gradient. If you replaced a layer, make the optimizer again, so that it trains the new one."
            )
    for path, module in model.named_modules():
        for name, value in vars(module).items():
            for tensor in tree.leaves(value, Tensor):
                if tensor.requires_grad and tensor.is_leaf and id(tensor) not in known | stepped:
                    where = f"model.{path}".rstrip(".")
                    advice = "To train it, make it an nn.Parameter."
                    warnings.warn(
                        f"{where}.{name} requires a gradient, but the optimizer lacks it. {advice}", stacklevel=2
                    )
