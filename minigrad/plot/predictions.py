"""A model over its data: a curve for one feature, and the regions of its classes for two."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from minigrad import nn, settings
from minigrad.arrays import Array, column_names
from minigrad.autograd import Tensor
from minigrad.errors import DataError, SettingError, ShapeError
from minigrad.plot import canvas
from minigrad.train.data import as_features, checked_examples, layer_at, with_fitted_columns


def _outputs(model: nn.Module, x: Array) -> Array:
    with canvas.evaluating(model):
        return model(Tensor(as_features(x, model))).numpy().reshape(len(x), -1)


def fitted_curve(
    model: nn.Module, x: Any, y: Any, *, label: str = "model", residuals: bool = False, ax: Axes | None = None
) -> Axes:
    """A model of one feature and one output, over its data. Reuse `ax` to compare models.

    residuals: draw a line from each point to the curve.
    """
    x, y = with_fitted_columns(model, x, y)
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
    model: nn.Module, x: Any, y: Any, *, threshold: float | None = None, resolution: int = 200, ax: Axes | None = None
) -> Axes:
    """Where a classifier of two features chooses each class, with the examples on top.

    threshold: for a model with one output, the value that divides the two classes. The legend shows it. By default
        it is 0.5 for outputs that all lie from 0 to 1, as a sigmoid's do, and otherwise 0, as for a logit or a tanh.
    """
    x, y = with_fitted_columns(model, x, y)
    points, labels = checked_examples({"x": x, "y": y})
    if points.shape[1:] != (2,) or labels.ndim > 2:
        raise ShapeError(
            f"decision_boundary draws two features and a class, but got {points.shape} and {labels.shape}."
        )
    labels = labels.ravel() if labels.size == len(labels) else labels.argmax(1)
    count = settings.count("resolution", resolution, low=2)
    ends = [(column.min(), column.max(), 0.15 * (np.ptp(column) or 1)) for column in points.T.astype(float)]
    across, up = np.meshgrid(*[np.linspace(low - margin, high + margin, count) for low, high, margin in ends])
    scores, classes = _outputs(model, np.column_stack([across.ravel(), up.ravel()])), np.unique(labels)

    boundary = "boundary"
    if scores.shape[1] == 1:
        if len(classes) != 2:
            raise DataError(f"A model with one output tells two classes apart, but y has {len(classes)}.")
        if threshold is None:
            threshold = _threshold(model, scores, _outputs(model, points).ravel(), labels == classes[1])
        scores, boundary = np.column_stack([np.full(len(scores), threshold), scores]), f"output = {threshold:g}"
    elif not np.isin(classes, range(scores.shape[1])).all():
        raise DataError(f"The model scores the classes 0 to {scores.shape[1] - 1}, but y has {classes.tolist()[:9]}.")
    else:
        classes = np.arange(scores.shape[1])

    ax = canvas.axes(ax, (7.0, 5.4))
    for number, name in enumerate(classes):
        style = canvas.style(number)
        lead = (scores[:, number] - np.delete(scores, number, 1).max(1)).reshape(across.shape)
        ax.contourf(across, up, lead, [0, np.inf], colors=[style["color"]], alpha=0.22)
        if lead.min() < 0 < lead.max():
            ax.contour(across, up, lead, [0], colors="k", linewidths=1.5)
        size, (first, second) = 110 if len(points) < 20 else 36, points[labels == name].T
        style |= {"edgecolors": "w", "linewidths": 0.6, "zorder": 3}
        ax.scatter(first, second, s=size, label=f"{name:g}", gid="legend", **style)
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
