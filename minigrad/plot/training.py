"""The loss against the epoch, the loss over two parameters, and the fitted curve."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from minigrad import settings
from minigrad.arrays import Array, column_names
from minigrad.autograd.mode import no_grad
from minigrad.autograd.tensor import Tensor
from minigrad.errors import DataError, DTypeError, SettingError, ShapeError
from minigrad.nn.module import Module, set_mode
from minigrad.plot import canvas
from minigrad.train.data import aligned, checked_examples
from minigrad.train.history import History
from minigrad.train.run import as_features

# A parameter's name, or its name and the index of one element: "bias", ("0.weight", (0, 2)).
Scalar: TypeAlias = str | tuple[str, Any]
Range: TypeAlias = tuple[float, float]


def loss_curve(history: History | Sequence[float], *, label: str = "training", ax: Axes | None = None) -> Axes:
    """The loss against the epoch, on a log scale if it falls a long way. Reuse `ax` to compare runs."""
    if not isinstance(history, History):
        history = History(loss=aligned({"The list of losses": history})[0].ravel().tolist())
    ax = canvas.axes(ax)
    validation = "validation" if label == "training" else f"{label}, validation"
    for name, values in ((label, history.loss), (validation, history.val_loss)):
        if values:
            ax.plot(range(1, len(values) + 1), values, "." * (len(values) <= 40) + "-", label=name, gid="legend")
    if history.loss and 0 < 50 * min(history.loss) < max(history.loss):
        ax.set_yscale("log")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    canvas.label(ax, "epoch", "loss")
    canvas.legend(ax)
    return ax


def loss_surface(
    model: Module,
    x: Any,
    y: Any,
    *,
    loss: Callable[[Any, Any], Tensor],
    parameters: Sequence[Scalar] | None = None,
    ranges: tuple[Range, Range] | None = None,
    history: History | None = None,
    resolution: int = 40,
    ax: Axes | None = None,
) -> Axes:
    """Contours of the loss over two scalar parameters, with the others as they are. The model is left unchanged.

    parameters: two names, each with an index if it holds several numbers. A model with just two needs none.
    ranges: (low, high) for the first, drawn across, and for the second. For a line those are bias, then weight.
    history: from `fit(..., record_path=True)`, to draw the descent.
    """
    twin, (x, y) = _evaluating_copy(model), checked_examples({"x": x, "y": y})
    x, y, named = Tensor(as_features(x, model)), Tensor(y), dict(twin.named_parameters())
    if parameters is None and sum(p.size for p in named.values()) == 2:  # The bias first, as in φ₀ + φ₁x.
        parameters = [(name, i) for name in sorted(named) for i in np.ndindex(named[name].shape)]
    chosen = [_element(each, named) for each in parameters or ()]
    if len(set(chosen)) != 2 or len(chosen) != 2:
        raise SettingError(f"Choose two different scalars from {list(named)}, as in parameters=[(name, index), ...].")
    if history is not None and not history.path:
        raise DataError("This history has no path. Train with fit(..., record_path=True).")
    visited = {name: [p.numpy()] for name, p in named.items()} if history is None else history.path
    paths = [np.array([values[index] for values in visited[name]]) for name, index in chosen]
    margins = [0.3 * np.ptp(path) or max(1, abs(path[0]) / 2) for path in paths]
    limits = ranges or [(path.min() - margin, path.max() + margin) for path, margin in zip(paths, margins)]
    across, up = (np.linspace(low, high, settings.count("resolution", resolution, low=2)) for low, high in limits)

    def loss_at(*values: float) -> float:
        for (name, index), value in zip(chosen, values):
            named[name].data[index] = value
        return float(loss(twin(x), y).item())

    with no_grad():
        heights = np.array([[loss_at(a, b) for a in across] for b in up])
    ax = canvas.axes(ax)
    # Levels by area, or a bowl's floor would have no contours.
    levels = np.unique(np.nanquantile(heights, np.linspace(0, 1, 11) ** 1.5))
    filled = ax.contourf(across, up, heights, levels if len(levels) > 1 else None, colors=_shades(len(levels) - 1))
    ax.contour(across, up, heights, filled.levels, colors="0.45", linewidths=0.5)
    ax.figure.colorbar(filled, ax=ax, label="loss", format="%.3g")
    start, end = np.transpose(paths)[[0, -1]]
    if history is not None:
        ax.plot(*paths, "." * (len(paths[0]) <= 100) + "-", color="tab:red", label="descent", gid="legend")
        ax.plot(*start, "o", color="tab:red", fillstyle="none", markersize=10, label="start", gid="legend")
    ax.plot(*end, "k*", markersize=11, label="model" if history is None else "end", gid="legend")
    ax.set(xlim=limits[0], ylim=limits[1])
    ax.locator_params(axis="x", nbins=4)  # Long tick labels would run into each other.
    ax.ticklabel_format(scilimits=(-3, 4))
    canvas.label(ax, *(name + (str(list(index)) if named[name].size > 1 else "") for name, index in chosen))
    canvas.legend(ax)
    return ax


def _evaluating_copy(model: Module) -> Module:
    if not isinstance(model, Module):
        raise DTypeError("This plot needs an nn.Module. For the line φ₀ + φ₁x that is nn.Linear(1, 1).")
    twin = copy.deepcopy(model)
    set_mode(twin, training=False)
    return twin


def _shades(count: int) -> list[tuple[float, float, float]]:
    return [(1 - 0.62 * t, 1 - 0.42 * t, 1 - 0.2 * t) for t in np.linspace(0, 1, max(count, 1))]


def _element(scalar: Scalar, named: dict[str, Any]) -> tuple[str, tuple[int, ...]]:
    name, index = (scalar, ...) if isinstance(scalar, str) else scalar
    shape = named[settings.choice("A parameter's name", name, named)].shape
    picked = np.arange(named[name].size).reshape(shape)[index]
    if picked.size != 1:
        raise ShapeError(f"{name} has shape {shape}. Pick one element, as in ({name!r}, {(0,) * len(shape)}).")
    return name, tuple(map(int, np.unravel_index(picked.item(), shape)))


def fitted_curve(model: Module, x: Any, y: Any, *, label: str = "model", ax: Axes | None = None) -> Axes:
    """A model of one feature and one output, over its data. Reuse `ax` to compare models."""
    points, targets = checked_examples({"x": x, "y": y})
    if points.size != len(points) or targets.size != len(targets):
        raise ShapeError(
            f"fitted_curve draws one feature against one target, but got {points.shape} and {targets.shape}."
        )
    grid: Array = np.linspace(points.min(), points.max(), 300).reshape(-1, *points.shape[1:])
    with no_grad():
        curve = _evaluating_copy(model)(Tensor(as_features(grid, model))).numpy()
    ax = canvas.axes(ax)
    if not any(np.array_equal(drawn.get_offsets(), np.column_stack([points, targets])) for drawn in ax.collections):
        ax.scatter(points, targets, s=14, color="0.45", alpha=0.7, linewidths=0, label="data", gid="legend")
    ax.plot(grid.ravel(), curve.ravel(), linewidth=2, label=label, gid="legend")
    canvas.label(ax, _name(x, "x"), _name(y, "y"))
    canvas.legend(ax)
    return ax


def _name(data: Any, default: str) -> Any:
    name = (column_names(data) or [getattr(data, "name", None)])[0]
    return default if name is None else name
