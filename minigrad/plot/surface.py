"""The loss over two numbers as a contour map, with the paths that training took across it."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from matplotlib.axes import Axes

from minigrad import settings
from minigrad.arrays import Array, to_array
from minigrad.autograd import Tensor, as_tensor, borrowed_values, no_grad
from minigrad.errors import DataError, SettingError, ShapeError
from minigrad.nn import Module
from minigrad.plot import canvas
from minigrad.train.data import as_features, checked_examples, with_fitted_columns
from minigrad.train.history import History

# A parameter's name, or its name and the index of one element: "bias", ("0.weight", (0, 2)).
Scalar: TypeAlias = str | tuple[str, Any]
Range: TypeAlias = tuple[float, float]
Height: TypeAlias = Callable[[float, float], float]


@dataclass
class _Map:
    """What an Axes remembers, so that another run can join those on it."""

    points: Array  # All that must be in view.
    ranges: Any = None
    limits: Any = None
    samples: dict[tuple[float, float], float] = field(default_factory=dict)
    artists: list[Any] = field(default_factory=list)
    bar: Any = None


def loss_surface(
    model: Module | Callable[[float, float], Any],
    x: Any = None,
    y: Any = None,
    *,
    loss: Callable[[Any, Any], Tensor] | None = None,
    parameters: Sequence[Scalar] | None = None,
    ranges: tuple[Range, Range] | None = None,
    history: History | None = None,
    path: Any = None,
    label: str | None = None,
    resolution: int = 40,
    ax: Axes | None = None,
) -> Axes:
    """Contours of the loss over two scalars, and its minimum. Reuse `ax`, with a `label` each time, to compare runs.

    model: a Module, with its data and loss, or just a function of two numbers. A Module is left unchanged.
    parameters: two names, each with an index if it holds several numbers. A model with just two needs none.
    ranges: (low, high) for the first, drawn across, and for the second. For a line those are bias, then weight.
    history, path: the descent to draw, from `fit(..., record_path=True)` or as an array with a row for each step.
        One that diverges leaves the frame.
    """
    if path is not None and (history is not None or (path := to_array(path, float, "path")).shape[1:] != (2,)):
        raise ShapeError("Give the descent either as a history, or as a path with two numbers in each row.")
    resolution, has_descent = settings.count("resolution", resolution, low=2), path is not None or history is not None
    with contextlib.ExitStack() as stack:
        if isinstance(model, Module):
            if x is None or y is None or loss is None:
                raise SettingError("A model's loss needs its data: loss_surface(model, x, y, loss=...).")
            height, names, visited = stack.enter_context(_over_parameters(model, x, y, loss, parameters, history))
        elif x is not None or history is not None or (path is None and ranges is None):
            raise SettingError("A function of two numbers takes no data and no history. Give it a path, or ranges.")
        else:
            stack.enter_context(no_grad())
            height, names, visited = lambda a, b: as_tensor(model(a, b)).item(), parameters or ("φ₀", "φ₁"), None
        path = visited if path is None else path
        ax = canvas.axes(ax, (7.8, 5.4))
        _draw_map(ax, height, np.empty((0, 2)) if path is None else path, ranges, resolution)

    style = canvas.next_style(ax)
    if has_descent:
        options = style if len(path) <= 60 else {"color": style["color"]}
        width = 2 if len(path) <= 200 else 1.3
        depth = 2 if ax.viewLim.contains(*path[-1]) else 1.8  # A run that swings out of view must not hide the others.
        ax.plot(*path.T, markersize=4, lw=width, zorder=depth, label=label or "descent", gid="legend", **options)
        first = "" if any(line.get_label() == "start" for line in ax.lines) else "legend"
        ax.plot(*path[0], "ko", fillstyle="none", markersize=11, label="start", gid=first)
    if path is not None:
        end: dict[str, Any] = {} if has_descent else {"label": label or "model", "gid": "legend"}
        ax.plot(*path[-1], linestyle="", markersize=9, markeredgecolor="w", zorder=3, **style, **end)
    ax.locator_params(nbins=5)  # Long tick labels would run into each other.
    ax.ticklabel_format(scilimits=(-3, 4))
    canvas.label(ax, *names)
    canvas.legend(ax)
    return ax


@contextlib.contextmanager
def _over_parameters(
    model: Module, x: Any, y: Any, loss: Any, parameters: Sequence[Scalar] | None, history: History | None
) -> Iterator[tuple[Height, Sequence[Scalar], Array]]:
    """The loss as a function of two of a model's numbers, their names, and the values that they have had."""
    x, y = with_fitted_columns(model, x, y)
    (x, y), named = checked_examples({"x": x, "y": y}), dict(model.named_parameters())
    x, y = Tensor(as_features(x, model)), Tensor(y)
    if parameters is None and sum(p.size for p in named.values()) == 2:  # The bias first, as in φ₀ + φ₁x.
        parameters = [(name, i) for name in sorted(named) for i in np.ndindex(named[name].shape)]
    chosen = [_element(each, named) for each in parameters or ()]
    if len(set(chosen)) != 2 or len(chosen) != 2:
        raise SettingError(f"Choose two different scalars from {list(named)}, as in parameters=[(name, index), ...].")
    if history is not None and not history.path:
        raise DataError("This history has no path. Train with fit(..., record_path=True).")
    visited = {name: [p.numpy()] for name, p in named.items()} if history is None else history.path
    path = np.array([[values[index] for values in visited[name]] for name, index in chosen], float).T

    def height(*point: float) -> float:
        moved = {name: named[name].numpy().copy() for name, _ in chosen}
        for (name, index), value in zip(chosen, point):
            moved[name][index] = value
        with borrowed_values([(named[name], Tensor(values)) for name, values in moved.items()]):
            return float(loss(model(x), y).item())

    with canvas.evaluating(model):
        yield height, [name + (str(list(index)) if named[name].size > 1 else "") for name, index in chosen], path


def _element(scalar: Scalar, named: dict[str, Any]) -> tuple[str, tuple[int, ...]]:
    name, index = (scalar, ...) if isinstance(scalar, str) else scalar
    shape = named[settings.choice("A parameter's name", name, named)].shape
    picked = np.arange(named[name].size).reshape(shape)[index]
    if picked.size != 1:
        raise ShapeError(f"{name} has shape {shape}. Pick one element, as in ({name!r}, {(0,) * len(shape)}).")
    return name, tuple(map(int, np.unravel_index(picked.item(), shape)))


def _draw_map(ax: Axes, height: Height, path: Array, ranges: Any, resolution: int) -> None:
    """Draw the contours, or draw them again if this path needs a wider view than those before it."""
    old = vars(ax).get("minigrad_map")
    state = old if old and old.artists[0] in ax.collections else _Map(np.empty((0, 2)))
    if not np.allclose([height(*point) for point in state.samples], list(state.samples.values()), 1e-4, equal_nan=True):
        raise DataError(
            "This run has another loss surface than the one on these axes: its data, its loss or its other parameters "
            "differ. Draw it on axes of its own, or pass its path= with the first model."
        )
    ranges = ranges or state.ranges
    points = state.points if ranges else np.concatenate([state.points, _worth_seeing(path, height)])
    limits = np.array(ranges or [_around(column) for column in points.T], float)
    if not np.array_equal(limits, state.limits):
        across, up = (np.linspace(low, high, resolution) for low, high in limits)
        heights = np.array([[height(a, b) for a in across.tolist()] for b in up.tolist()], float)
        heights[~np.isfinite(heights)] = np.nan
        if np.isnan(heights).all():
            raise DataError("The loss is NaN or infinite everywhere in view. Give other ranges.")
        row, column = divmod(int(np.nanargmin(heights)), resolution)
        lowest = _lowest_near(np.array([across[column], up[row]]), height, limits, np.ptp(limits, axis=1) / resolution)
        state.samples = {(across[i], up[j]): heights[j, i] for i, j in [(0, 0), (0, -1), (-1, 0), (column, row)]}
        _contours(ax, state, across, up, heights)
        name = "lowest in view" if np.any(lowest == limits.T) else "minimum"
        star: dict[str, Any] = {"marker": "*", "markersize": 17, "mfc": "#F0E442", "clip_on": False, "zorder": 2.5}
        state.artists += ax.plot(*lowest, color="k", linestyle="", label=name, gid="legend", **star)
    state.points, state.ranges, state.limits = points, ranges, limits
    ax.set(xlim=limits[0], ylim=limits[1])
    vars(ax)["minigrad_map"] = state


def _worth_seeing(path: Array, height: Height) -> Array:
    """The points that the view must hold: all of a run, or if it diverges, its way down and the bowl that it left."""
    path = path[np.isfinite(path).all(1)]
    steps = abs(np.diff(path / 2, axis=0)).max(1)  # Halved, so that not even the largest floats overflow.
    early = steps[: len(steps) // 2]
    if not len(steps) or (len(early) and steps[-1] / 3 <= early.mean()):
        return path
    with np.errstate(all="ignore"):
        start = height(*path[0].tolist())
        descent = np.array(list(itertools.takewhile(lambda point: height(*point) <= start, path.tolist())))
        if len(descent) in (0, len(path)):
            return path
        bottom = _lowest_near(descent[-1], height, np.array([_around(column) for column in path.T]), steps[[0, 0]])
    reach = np.where(np.isclose(bottom, path[0]), 0, bottom - path[0])
    return np.vstack([descent, path[0] + 2 * reach])  # As far beyond the bottom as the start is before it.


def _around(values: Array) -> Range:
    margin = 0.3 * np.ptp(values) or max(1, abs(values[0]) / 2)
    return values.min() - margin, values.max() + margin


def _contours(ax: Axes, state: _Map, across: Array, up: Array, heights: Array) -> None:
    if state.bar:
        state.bar.remove()
    for artist in state.artists:
        artist.remove()
    # Levels by area, or a bowl's floor would have no contours. The shades are pale, so that any path stands out.
    levels = np.unique(np.nanquantile(heights, np.linspace(0, 1, 11) ** 1.5))
    shades = [(1 - 0.4 * t, 1 - 0.36 * t, 1 - 0.3 * t) for t in np.linspace(0, 1, max(len(levels) - 1, 1))]
    filled = ax.contourf(across, up, heights, levels if len(levels) > 1 else None, colors=shades)
    state.artists = [filled, ax.contour(across, up, heights, filled.levels, colors="0.5", linewidths=0.6, zorder=1.5)]
    state.bar = ax.figure.colorbar(filled, ax=ax, label="loss", format=lambda value, _: f"{float(f'{value:.3g}'):g}")
    canvas.set_font(state.bar.ax, canvas.font_of(ax))


def _lowest_near(point: Array, height: Height, limits: Array, step: Array) -> Array:
    """The grid is too coarse to mark the minimum. Go downhill from its best point, with Newton's method's help."""
    for _ in range(24):
        nearby = [np.clip(point + step * move, *limits.T) for move in itertools.product((-1, 0, 1), repeat=2)]
        h = np.array([height(*each.tolist()) for each in nearby]).reshape(3, 3)
        with np.errstate(all="ignore"), contextlib.suppress(np.linalg.LinAlgError):
            mixed = (h[2, 2] + h[0, 0] - h[0, 2] - h[2, 0]) / 4
            slope = [(h[2, 1] - h[0, 1]) / 2, (h[1, 2] - h[1, 0]) / 2]
            bend = [[h[2, 1] + h[0, 1] - 2 * h[1, 1], mixed], [mixed, h[1, 2] + h[1, 0] - 2 * h[1, 1]]]
            nearby.append(np.clip(point - step * np.nan_to_num(np.linalg.solve(bend, slope)), *limits.T))
        heights = np.array([*h.ravel(), height(*nearby[-1].tolist())])[: len(nearby)]
        best = int(np.nanargmin(heights))
        point, step = (nearby[best], step) if heights[best] < h[1, 1] else (point, step / 2)
    return point
