"""`fit`: the training loop."""

import contextlib
import math
import os
import re
from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np

from minigrad import settings
from minigrad.arrays import Array, column_names
from minigrad.autograd.mode import grad_mode
from minigrad.errors import DataError, DivergenceError, DTypeError, NonFiniteError, SettingError, ShapeError
from minigrad.nn import CrossEntropyLoss, Linear, Module, NLLLoss, Sequential, Softmax, functional
from minigrad.optim import Optimizer
from minigrad.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from minigrad.train.data import FITTED_COLUMNS, checked_examples, scale_report, with_columns
from minigrad.train.history import History
from minigrad.train.progress import Progress
from minigrad.train.run import Run, as_features, in_mode, keeper_of_columns, last_layer, set_modes
from minigrad.train.step import Loss


def fit(
    model: Module,
    x: Any,
    y: Any,
    *,
    loss: Loss,
    optimizer: Optimizer,
    epochs: int,
    batch_size: int | None = None,
    validation: tuple[Any, Any] | None = None,
    metrics: Mapping[str, Callable[[Array, Array], Any]] | None = None,
    scheduler: LRScheduler | None = None,
    patience: int | None = None,
    callback: Callable[[History], Any] | None = None,
    progress: bool | None = None,
    record_path: bool | Literal["step"] = False,
    checkpoint: str | os.PathLike[str] | None = None,
    compile: bool | None = None,
) -> History:
    """Train `model` to predict `y` from `x`, and return what happened in each epoch.

    batch_size: None takes one step per epoch on all the data. Otherwise each epoch is shuffled.
    validation: `(x, y)` to measure the loss and the metrics on after each epoch.
    metrics: functions of `(prediction, target)` as ndarrays, by name. With no validation, they use `x` and `y`.
    scheduler: stepped after each epoch.
    patience: stop after this many epochs with no lower validation loss, and end with the best weights.
    callback: called with the history after each epoch. Return True to stop.
    progress: None shows it for long runs only.
    record_path: keep the parameters after every epoch in `history.path`, or with "step" after every step.
    checkpoint: a file to save to along the way. The same call resumes from it.
    compile: None compiles a long run made wholly of minigrad's own classes. True compiles your code too.

    If an error or Ctrl-C ends the run, the model is left as after the last whole epoch, and the exception's
    `history` attribute has the epochs so far.
    """
    _check_parts(model, loss, optimizer, scheduler, validation, metrics, patience)
    epochs = settings.count("epochs", epochs, low=0)
    batch_size = None if batch_size is None else settings.count("batch_size", batch_size)
    columns, earlier = column_names(x), keeper_of_columns(model).get(FITTED_COLUMNS) or []
    if any(name in earlier and [name] != earlier[i : i + 1] for i, name in enumerate(columns or ())):
        x, columns = with_columns(earlier, x, "x"), earlier  # To train on, each weight must meet the same feature.
    training, held_out = _examples(model, x, y, validation)
    _check_last_layer(last_layer(model) if type(model) is Sequential else None, loss, training[1])
    run = Run(model, loss, optimizer, scheduler, training, held_out, metrics or {}, batch_size)
    run.choose_step(epochs, compile, is_mapped=isinstance(x, np.memmap))
    if settings.choice("record_path", record_path or False, (False, True, "step")):
        run.records_steps = record_path == "step"
        run.history.path = {name: [] for name, _ in model.named_parameters()}
        run.record_path()
    options = {"epochs": epochs, "patience": patience, "record_path": record_path, "compile": compile}
    with in_mode(run.modules, training=True), grad_mode(True):
        file = None
        if checkpoint is not None:
            from minigrad.train.resume import RunFile  # Only now, as its libraries are slow to import.

            file = RunFile(checkpoint, run, options, callback)
        is_finished = (file is not None and file.resume()) or epochs == 0
        if columns or earlier:  # After an array, whose order is unknown, earlier names no longer hold.
            keeper_of_columns(model)[FITTED_COLUMNS] = columns
        try:
            if not is_finished:
                _train(run, epochs, patience, callback, Progress(epochs, progress), file)
            _end_with_the_best(run, validation)
        except NonFiniteError as error:
            raise _divergence(error, run, x, y) from error
        finally:
            if file is not None:
                file.close()
    return run.history


def _train(run: Run, epochs: int, patience: int | None, callback: Any, display: Progress, file: Any) -> None:
    """The epochs. On an error the model goes back to the last whole one, or after divergence to the safest."""
    history, lowest, finished = run.history, math.inf, False
    latest = safest = len(history), run.snapshot()
    try:
        while not finished:
            with file.around_epoch() if file else contextlib.nullcontext():
                run.train_epoch()
            if history.loss[-1] < lowest:
                lowest, safest = history.loss[-1], latest
            if patience is not None:
                run.note_if_best()
                finished = len(history) - (history.best_epoch or 0) >= patience
            latest = len(history), run.snapshot()
            display.update(history)
            stopped = callback is not None and _asks_to_stop(callback, run)
            latest = latest if callback is None else (len(history), run.snapshot())
            finished |= stopped or len(history) == epochs
            if file is not None:
                file.save(finished, stopped)
    except BaseException as error:
        epoch, snapshot = safest if isinstance(error, NonFiniteError) else latest
        run.failed_at = run.optimizer.lr, epoch
        run.forget_after(latest[0])
        snapshot.restore()
        run.optimizer.zero_grad()
        error.history = history  # type: ignore[attr-defined]
        error.add_note(f"The model is as it was after epoch {epoch}. This exception's .history has the rest.")
        raise
    finally:
        display.close(history)


def _asks_to_stop(callback: Callable[[History], Any], run: Run) -> bool:
    modes = [module.training for module in run.modules]
    answer = callback(run.history)
    if not run.model.training:  # It called model.eval() to look at something. A part that it froze stays frozen.
        set_modes(run.modules, modes)
    return answer is True or answer is np.True_


def _end_with_the_best(run: Run, validation: Any) -> None:
    if run.best is None or run.validation is None:
        return
    if not any(map(math.isfinite, run.history.val_loss)):
        names = ("validation features", "validation targets")
        reports = [scale_report(*each) for each in zip(validation, run.validation, names)]
        error = DataError(
            "The validation loss was NaN or infinite in every epoch, so patience has no best one to choose. "
            f"Look for an extreme value in the validation data. {' '.join(filter(None, reports))}"
        )
        error.history = run.history  # type: ignore[attr-defined]
        raise error
    run.model.load_state_dict(run.best)


def _check_parts(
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


def _check_last_layer(last: Any, loss: Any, targets: Array) -> None:
    """Two classic mistakes. Each trains, but to the wrong end."""
    wants_logits = type(loss) is CrossEntropyLoss or loss is functional.cross_entropy
    wants_logarithms = type(loss) is NLLLoss or loss is functional.nll_loss
    # The classes are on axis 1. That is also the last axis, unless each example has several labels.
    has_one_label = targets.size == len(targets) or (targets.ndim == 2 and targets.dtype.kind == "f")
    is_softmax = type(last) is Softmax and (last.axis == 1 or (last.axis == -1 and has_one_label))
    if is_softmax and wants_logits:
        raise SettingError(
            "This model ends in Softmax, and CrossEntropyLoss takes a softmax itself. Twice over, the loss cannot fall "
            "far and the gradients are weak. Drop the Softmax, and apply it only when you need probabilities."
        )
    if wants_logarithms and (is_softmax or type(last) is Linear):
        raise SettingError(
            f"NLLLoss needs log-probabilities, but this model ends in {type(last).__name__}. "
            "End it with nn.LogSoftmax(), or end it with a Linear and use CrossEntropyLoss."
        )


def _examples(model: Module, x: Any, y: Any, validation: Any) -> tuple[list[Array], list[Array] | None]:
    """The training data and any validation data, as checked arrays."""
    features, targets = checked_examples({"x": x, "y": y})
    features = as_features(features, model)
    if validation is None:
        return [features, targets], None
    named = {"The validation x": (x, validation[0]), "The validation y": (y, validation[1])}
    held_out = {name: with_columns(column_names(seen), held, name) for name, (seen, held) in named.items()}
    held_x, held_y = checked_examples(held_out)
    held_x = as_features(held_x, model)
    if held_x.ndim <= 2 and held_x.shape[1:] != features.shape[1:] and held_x.dtype.kind == "f":
        raise ShapeError(f"The validation x has shape {held_x.shape}, but training has {features.shape}.")
    return [features, targets], [held_x, held_y]


def _divergence(error: Exception, run: Run, x: Any, y: Any) -> DivergenceError:
    lr, restored = run.failed_at
    if run.first_loss is None:
        cause = f"It failed before the first step, so the learning rate is not the cause. {error}"
    else:
        symptom = re.split(r"\. |\.$|, so", str(error))[0]
        cause = f"{symptom}. The learning rate, {lr:g}, is the likely cause: try a tenth of it."
    features = scale_report(x, run.training[0], "features") or "The features look well scaled."
    targets = None if hasattr(run.loss, "ignore_index") else scale_report(y, run.training[1], "targets")
    weights = f"its weights from epoch {restored}" if restored else "its starting weights"
    lines = [f"Training diverged in epoch {len(run.history) + 1}. {cause}", features, targets]
    lines.append(f"The model is back at {weights}. See this error's .history.")
    divergence = DivergenceError("\n".join(filter(None, lines)))
    divergence.history = run.history
    return divergence
