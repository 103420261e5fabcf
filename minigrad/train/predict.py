"""`predict`: a trained model's outputs for a table or an array."""

import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minigrad import settings
from minigrad.arrays import Array
from minigrad.autograd import Tensor
from minigrad.autograd.mode import grad_mode
from minigrad.errors import DTypeError, GraphError, ShapeError
from minigrad.nn import Module
from minigrad.train.data import FITTED_COLUMNS, checked_examples, with_columns
from minigrad.train.run import MOST_ROWS, as_features, in_mode, keeper_of_columns, rows_per_piece

# A model's mode is shared, so one thread must not switch it back to training while another is predicting.
_switching_modes = threading.RLock()


def predict(model: Module, x: Any, *, batch_size: int | None = None) -> NDArray[Any]:
    """The model's output for each row of `x`, in evaluation mode and with no graph. The model keeps its own mode.

    The data is checked as by `fit`, and a table's columns are matched by name to those that `fit` saw. Rows go through
    the model `batch_size` at a time: by default up to 1,024. If one row's output depends on the others, give `len(x)`.
    """
    if not isinstance(model, Module):
        raise DTypeError(f"predict needs an nn.Module, not a {type(model).__name__}.")
    (features,) = checked_examples({"x": with_columns(keeper_of_columns(model).get(FITTED_COLUMNS), x, "x")})
    features, modules = as_features(features, model), list(model.modules())
    size = min(rows_per_piece(features), MOST_ROWS) if batch_size is None else settings.count("batch_size", batch_size)
    with _switching_modes:
        if any(module.training for module in modules):
            with in_mode(modules, training=False):
                return _in_batches(model, features, size)
    return _in_batches(model, features, size)


def _in_batches(model: Module, x: Array, size: int) -> NDArray[Any]:
    first = _outputs(model, x[:size])
    outputs = np.empty((len(x), *first.shape[1:]), first.dtype)
    for start in range(0, len(x), size):
        outputs[start : start + size] = _outputs(model, x[start : start + size]) if start else first
    return outputs


def _outputs(model: Module, x: Array) -> Array:
    try:
        with grad_mode(False):
            result = model(Tensor(x))
    except GraphError:  # The model takes gradients itself.
        with grad_mode(True):
            result = model(Tensor(x))
    if not isinstance(result, Tensor) or result.shape[:1] != x.shape[:1]:
        found = f"shape {result.shape}" if isinstance(result, Tensor) else f"a {type(result).__name__}"
        raise ShapeError(
            f"predict needs one Tensor with a row for each example, but for {len(x)} the model gave {found}."
        )
    return result.numpy()
