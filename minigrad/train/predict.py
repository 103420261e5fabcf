"""`predict`: a trained model's outputs for a table or an array."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from minigrad import loans, mistakes, settings
from minigrad.arrays import Array
from minigrad.autograd import Tensor
from minigrad.autograd.mode import grad_mode
from minigrad.errors import DTypeError, GraphError, ShapeError, ignoring_errors
from minigrad.nn import Module
from minigrad.train.data import as_features, checked_examples, with_fitted_columns
from minigrad.train.modes import borrowed_in_mode, parts_of
from minigrad.train.run import MOST_ROWS, rows_per_piece
from minigrad.train.step import may_mix_examples


def predict(model: Module, x: Any, *, batch_size: int | None = None) -> NDArray[Any]:
    """`model(x)` as an ndarray, in evaluation mode and with no graph. The model keeps its own mode.

    The data is checked as by `fit`, and a table's columns are matched by name to those that `fit` saw. To save memory,
    rows go through the model up to 1,024 at a time where that gives the same result, or else `batch_size` at a time.
    """
    if not isinstance(model, Module):
        raise DTypeError(f"predict needs an nn.Module, not a {type(model).__name__}.")
    features = as_features(checked_examples({"x": with_fitted_columns(model, x)[0]})[0], model)
    batch_size = None if batch_size is None else settings.count("batch_size", batch_size)
    modules, parts = parts_of(model)
    with loans.borrowed(parts, changes=False):  # Threads can share a model that needs no switching.
        if not any(module.training for module in modules):
            return _predicted_or_advice(model, features, batch_size)
    with borrowed_in_mode(modules, parts, training=False):
        return _predicted_or_advice(model, features, batch_size)


def _predicted_or_advice(model: Module, x: Array, batch_size: int | None) -> NDArray[Any]:
    try:
        return _predicted(model, x, batch_size)
    except (ShapeError, IndexError) as error:
        mistakes.check_for_one_example(x, lambda batch: _outputs(model, batch), error)
        raise


def _predicted(model: Module, x: Array, batch_size: int | None) -> NDArray[Any]:
    size = batch_size or min(rows_per_piece(x), MOST_ROWS)
    if size >= len(x) or not may_mix_examples(model, training=False):
        return _in_batches(model, x, size, size)
    if batch_size is not None:
        with mistakes.noting_sequences() as seen:
            outputs = _in_batches(model, x, size, size)
        mistakes.check_batch_axis(seen, size, lambda rows: _outputs(model, x[:rows]))
        return outputs
    # A row's output may depend on the other rows. If so, cutting the batches elsewhere changes it.
    with ignoring_errors():
        outputs = _in_batches(model, x, size, size)
        if _are_equal_but_for_rounding(outputs, _in_batches(model, x, size // 2, size)):
            return outputs
    return np.array(_outputs(model, x))


def _are_equal_but_for_rounding(a: Array, b: Array) -> bool:
    rounding = 64 * np.finfo(a.dtype).eps if a.dtype.kind in "fc" else 0
    return bool(np.isclose(a, b, rounding, rounding * np.median(abs(a), 0), equal_nan=True).all())


def _in_batches(model: Module, x: Array, first_size: int, size: int) -> NDArray[Any]:
    first = _outputs(model, x[:first_size])
    outputs = np.empty((len(x), *first.shape[1:]), first.dtype)
    outputs[:first_size] = first
    for start in range(first_size, len(x), size):
        outputs[start : start + size] = _outputs(model, x[start : start + size])
    return outputs


def _outputs(model: Module, x: Array) -> Array:
    x = np.ascontiguousarray(x)  # A matrix product can round differently for a table that is stored by columns.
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
