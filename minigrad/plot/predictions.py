"""A model over its data: a curve for one feature, and the regions of its classes for two."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from matplotlib.axes import Axes

from minigrad import nn, settings
from minigrad.arrays import Array, column_names, to_array
from minigrad.autograd import Tensor
from minigrad.errors import DataError, DTypeError, SettingError, ShapeError
from minigrad.plot import canvas
from minigrad.train.data import as_features, checked_examples, layer_at, with_fitted_columns

Model: TypeAlias = nn.Module | Callable[[Array], Any]


def _as_module(model: Model) -> nn.Module:
    """A plain function gets an ndarray, as it may use a library that takes nothing else."""
    if isinstance(model, type) or not callable(model):
        raise DTypeError(f"This plot needs an nn.Module or a function of x, not {model!r:.60}.")
    return model if isinstance(model, nn.Module) else nn.Sequential(lambda x: model(np.array(x)))


def _outputs(model: nn.Module, x: Array) -> Array:
    with canvas.evaluating(model):
        outputs = to_array(model(Tensor(as_features(x, model))), float, "The model's output")
    if outputs.shape[:1] != x.shape[:1]:
        raise ShapeError(f"The model must give a row for each of {len(x)} points, but gave shape {outputs.shape}.")
    return outputs.reshape(len(x), -1)


def fitted_curve(
    model: Model, x: Any, y: Any, *, label: str = "model", residuals: bool = False, ax: Axes | None = None
) -> Axes:
    """A model or a function of one feature and one output, over its data. Reuse `ax` to compare models.

    residuals: draw a line from each point to the curve.
    """
    x, y = with_fitted_columns(model := _as_module(model), x, y)
    points, targets = checked_examples({"x": x, "y": y})
    if points.size != len(points) or targets.size != len(targets):
        raise ShapeError(
            f"fitted_curve draws one feature against one target, but got {points.shape} and {targets.shape}."
        )
    grid: Array = np.linspace(points.min(), points.max(), 300).reshape(-1, *points.shape[1:])
    curve, ax = _outputs(model, grid), canvas.axes(ax)
    colour = canvas.next_style(ax)["color"]
    if not any(np.array_equal(drawn.get_offsets(), np.column_stack([points, targets])) for drawn in ax.collections):
        ax.scatter(points, targets, s=26, color="0.3", alpha=0.75, linewidths=0, label="data", gid="legend", zorder=1.5)
    if residuals:
        ax.vlines(points.ravel(), targets.ravel(), _outputs(model, points).ravel(), colour, lw=1.2, alpha=0.7, zorder=1)
    ax.plot(grid.ravel(), curve.ravel(), color=colour, linewidth=2.5, label=label, gid="legend")
    canvas.label(ax, _name(x, "x"), _name(y, "y"))
    canvas.legend(ax)
    return ax


def _name(data: Any, default: str) -> Any:
    name = (column_names(data) or [getattr(data, "name", None)])[0]
    return default if name is None else name


def decision_boundary(
    model: Model,
    x: Any,
    y: Any,
    *,
    classes: Sequence[Any] | None = None,
    threshold: float | None = None,
    resolution: int = 200,
    ax: Axes | None = None,
) -> Axes:
    """Where a classifier of two features chooses each class, with the examples on top.

    model: a Module, or a function from an array of points to a score for each class, one score, or a class number.
    classes: the classes' names, in the order of the scores. y may hold names too: by default, in sorted order.
    threshold: for a model with one output, the value that divides the two classes. The legend shows it. By default
        it is 0.5 for outputs that all lie from 0 to 1, as a sigmoid's do, and otherwise 0, as for a logit or a tanh.
    """
    x, y = with_fitted_columns(model := _as_module(model), x, y)
    names = None if classes is None else list(classes)
    if all(isinstance(each, str) for each in np.asarray(y).flat):
        names = names or np.unique(np.asarray(y)).tolist()
        y = [names.index(settings.choice("Each class in y", str(each), names)) for each in np.asarray(y).flat]
    points, labels = checked_examples({"x": x, "y": y})
    if points.shape[1:] != (2,) or labels.ndim > 2:
        raise ShapeError(
            f"decision_boundary draws two features and a class, but got {points.shape} and {labels.shape}."
        )
    labels = labels.ravel() if labels.size == len(labels) else labels.argmax(1)
    count = settings.count("resolution", resolution, low=2)
    ends = [(column.min(), column.max(), 0.15 * (np.ptp(column) or 1)) for column in points.T.astype(float)]
    across, up = np.meshgrid(*[np.linspace(low - margin, high + margin, count) for low, high, margin in ends])
    scores, codes = _outputs(model, np.column_stack([across.ravel(), up.ravel()])), np.unique(labels)

    boundary = "boundary"
    if scores.shape[1] == 1 and threshold is None and len(codes) > 1 and np.isin(scores, codes).all():
        scores = (scores == codes).astype(float)  # The model gives the class itself.
    elif scores.shape[1] == 1:
        if len(codes) != 2:
            raise DataError(f"A model with one output tells two classes apart, but y has {len(codes)}.")
        if threshold is None:
            threshold = _threshold(model, scores, _outputs(model, points).ravel(), labels == codes[1])
        scores, boundary = np.column_stack([np.full(len(scores), threshold), scores]), f"output = {threshold:g}"
    elif not np.isin(codes, range(scores.shape[1])).all():
        raise DataError(f"The model scores the classes 0 to {scores.shape[1] - 1}, but y has {codes.tolist()[:9]}.")
    else:
        codes = np.arange(scores.shape[1])
    if names is not None and len(names) != len(codes):
        raise DataError(f"The model tells {len(codes)} classes apart, but the names are {names}. Give classes=[...].")

    ax = canvas.axes(ax, (7.0, 5.4))
    for number, code in enumerate(codes):
        style = canvas.style(number)
        lead = (scores[:, number] - np.delete(scores, number, 1).max(1)).reshape(across.shape)
        ax.contourf(across, up, lead, [0, np.inf], colors=[style["color"]], alpha=0.22)
        if lead.min() < 0 < lead.max():
            ax.contour(across, up, lead, [0], colors="k", linewidths=1.5)
        size, (first, second) = 110 if len(points) < 20 else 36, points[labels == code].T
        style |= {"edgecolors": "w", "linewidths": 0.6, "zorder": 3}
        ax.scatter(first, second, s=size, label=str(names[number]) if names else f"{code:g}", gid="legend", **style)
    ax.plot([], [], "k", label=boundary, gid="legend")
    canvas.label(ax, *column_names(x) or ("x₁", "x₂"))
    canvas.legend(ax)
    return ax


def _threshold(model: nn.Module, everywhere: Array, outputs: Array, is_second_class: Array) -> float:
    if type(layer_at(model, -1)) not in (nn.Linear, nn.Tanh) and 0 <= everywhere.min() <= everywhere.max() <= 1:
        return 0.5
    as_logit, as_estimate = (np.mean((outputs > level) == is_second_class) for level in (0, 0.5))
    if as_estimate > max(0.75, as_logit + 0.1):
        raise SettingError(
            "This model's one output may be a logit, which divides the classes at 0, or an estimate of a 0 or a 1, as "
            "with MSELoss, which divides them at 0.5. Say which, with threshold=0 or threshold=0.5."
        )
    return 0.0
