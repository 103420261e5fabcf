"""`fit`: the training loop."""

import math
import os
import re
from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np

from minigrad import columns, settings
from minigrad.arrays import Array, column_names
from minigrad.autograd.mode import grad_mode
from minigrad.errors import DataError, DivergenceError, NonFiniteError, SettingError, ShapeError
from minigrad.nn import Module
from minigrad.optim import Optimizer
from minigrad.optim.lr_scheduler import LRScheduler
from minigrad.train.checks import check_parts
from minigrad.train.data import as_features, checked_examples, fitted_columns, remember_columns, scale_report
from minigrad.train.history import History, Progress
from minigrad.train.modes import borrowed_in_mode, parts_of, set_modes
from minigrad.train.run import Run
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
    resume: bool = False,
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
    checkpoint: a file to save to along the way. If it exists already, `fit` refuses, unless `resume` is True.
    resume: your word that the checkpoint is from this same run. It goes on from there, or starts if there is no file.
    compile: None compiles a long run if it can. True compiles any run, or raises with the reason. False never does.

    If an error or Ctrl-C ends the run, the model is left as after the last whole epoch, and the exception's
    `history` attribute has the epochs so far.
    """
    check_parts(model, loss, optimizer, scheduler, validation, metrics, patience)
    epochs = settings.count("epochs", epochs, low=0)
    batch_size = None if batch_size is None else settings.count("batch_size", batch_size)
    if settings.choice("resume", resume, (False, True)) and checkpoint is None:
        raise SettingError("resume=True needs the file to resume from: give checkpoint=path.")
    x, y = map(_as_in_the_last_fit, (x, y), fitted_columns(model), "xy")
    names = [column_names(each) and columns.labels_of(each) for each in (x, y)]
    training, held_out = _examples(model, x, y, validation)
    with borrowed_in_mode(*parts_of(model), training=True, is_long=True), grad_mode(True):
        run = Run(model, loss, optimizer, scheduler, training, held_out, metrics or {}, batch_size)
        run.choose_step(epochs, compile, is_mapped=isinstance(x, np.memmap))
        if settings.choice("record_path", record_path or False, (False, True, "step")):
            run.records_steps = record_path == "step"
            run.history.path = {name: [] for name, _ in model.named_parameters()}
            run.record_path()
        file, was_stopped = None, False
        if checkpoint is not None:
            from minigrad.train.resume import RunFile  # Only now, as its libraries are slow to import.

            options = {"epochs": epochs, "patience": patience, "record_path": record_path, "compile": compile}
            file = RunFile(checkpoint, run, options)
            was_stopped = file.open(resume)
        remember_columns(model, names)
        try:
            if not (was_stopped or _is_over(run.history, epochs, patience)):
                _train(run, epochs, patience, callback, Progress(epochs, progress), file)
            _end_with_the_best(run, validation)
            remember_columns(model, names)
        except NonFiniteError as error:
            raise _divergence(error, run, x, y) from error
        finally:
            if file is not None:
                file.close()
    return run.history


def _as_in_the_last_fit(data: Any, earlier: list[Any] | None, name: str) -> Any:
    """To train on, each weight must meet the same column. A table may bring new names only if it moves no old one."""
    labels = column_names(data) and columns.labels_of(data)
    moves_one = earlier and any(each in earlier and [each] != earlier[i : i + 1] for i, each in enumerate(labels or ()))
    return columns.matched(earlier, data, name) if moves_one else data


def _is_over(history: History, epochs: int, patience: int | None) -> bool:
    return len(history) >= epochs or (patience is not None and len(history) - (history.best_epoch or 0) >= patience)


def _train(run: Run, epochs: int, patience: int | None, callback: Any, display: Progress, file: Any) -> None:
    """The epochs. On an error the model goes back to the last whole one, or after divergence to the safest."""
    history, lowest, finished = run.history, math.inf, False
    latest = safest = len(history), run.snapshot()
    try:
        while not finished:
            run.train_epoch()
            if history.loss[-1] < lowest:
                lowest, safest = history.loss[-1], latest
            if patience is not None:
                run.note_if_best()
            latest = len(history), run.snapshot()
            display.update(history)
            stopped = callback is not None and _asks_to_stop(callback, run)
            latest = latest if callback is None else (len(history), run.snapshot())
            if (
                callback is not None
                or run.scheduler is not None
                or (run.users_parts and (run.metrics or run.validation))
            ):
                run.note_any_change()
            finished = stopped or _is_over(history, epochs, patience)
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


def _examples(model: Module, x: Any, y: Any, validation: Any) -> tuple[list[Array], list[Array] | None]:
    """The training data and any validation data, as checked arrays."""
    features, targets = checked_examples({"x": x, "y": y})
    features = as_features(features, model)
    if validation is None:
        return [features, targets], None
    named = {"The validation x": (x, validation[0]), "The validation y": (y, validation[1])}
    held_out = {name: columns.matched(column_names(seen), held, name) for name, (seen, held) in named.items()}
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
