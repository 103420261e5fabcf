"""How training goes: the loss and the metrics by epoch, and the gradient by layer."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from minigrad.errors import GraphError
from minigrad.nn import Module
from minigrad.plot import canvas
from minigrad.train.data import aligned
from minigrad.train.history import History


def loss_curve(history: Any, *, label: str = "training", metrics: bool = True, ax: Axes | None = None) -> Axes:
    """The loss against the epoch, on a log scale if it falls a long way. Reuse `ax` to compare runs.

    history: from `fit` or from `oracles.train_delta_rule`, or a list of losses.
    metrics: whether to draw each of a history's metrics too, on axes of its own beside `ax`.
    """
    name = "MSE" if hasattr(history, "mse") else "loss"
    if not isinstance(history, History):
        history = History(loss=aligned({"The list of losses": getattr(history, "mse", history)})[0].ravel().tolist())
    drawn = history.metrics if metrics else {}
    rows, columns = _grid(1 + len(drawn))
    ax = canvas.axes(ax, (7.5 if columns == 1 else 5.2 * columns, 4.8 if rows == 1 else 3.4 * rows))

    def curve(on: Axes, values: list[float], style: dict[str, Any], **options: Any) -> None:
        options |= style if len(values) <= 40 else {"color": style["color"]}
        on.plot(range(1, len(values) + 1), values, markersize=5, lw=2, **options)
        on.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=True))

    panels, style = _panels(ax, list(drawn)), canvas.next_style(ax)
    curve(ax, history.loss, style, label=label, gid="legend")
    if history.val_loss:  # A run with a name keeps one colour.
        style = canvas.next_style(ax) if label == "training" else style
        validation = "validation" if label == "training" else f"{label}, validation"
        curve(ax, history.val_loss, style, linestyle="--", label=validation, gid="legend")
    for metric, values in drawn.items():
        curve(panels[metric], values, style, linestyle="--" if history.val_loss else "-")
    losses = np.concatenate([line.get_ydata() for line in ax.lines if line.get_gid() == "legend"])
    if losses.size:
        ax.set_yscale("log" if 0 < 50 * np.nanmin(losses) < np.nanmax(losses) else ax.get_yscale())
    canvas.label(ax, "epoch", name)
    canvas.legend(ax)
    return ax


def _grid(count: int) -> tuple[int, int]:
    rows = 1 if count < 3 else max(2, round(math.sqrt(count / 1.5)))
    return rows, math.ceil(count / rows)


def _panels(ax: Axes, names: list[str]) -> dict[str, Axes]:
    """The axes of each metric. They share the place that `ax` had to itself, and later runs use them again."""
    whole, panels = vars(ax).setdefault("minigrad_panels", (ax.get_subplotspec(), {}))
    if new := [name for name in names if name not in panels]:
        grid = (whole or ax.figure.add_gridspec()[0]).subgridspec(*_grid(1 + len(panels) + len(new)))
        for name in new:
            panels[name] = ax.figure.add_subplot(grid[1 + len(panels)], sharex=ax)
            canvas.set_font(panels[name], canvas.font_of(ax))
            canvas.label(panels[name], "epoch", name)
        for place, each in enumerate([ax, *panels.values()]):
            each.set_subplotspec(grid[place])
    return panels  # type: ignore[no-any-return]


def gradient_flow(model: Module, *, label: str | None = None, ax: Axes | None = None) -> Axes:
    """The root mean square of each layer's gradient, after `backward()`. Reuse `ax` to compare models."""
    layers: dict[str, list[Any]] = {}
    for name, parameter in model.named_parameters():
        if parameter.grad is not None and parameter.size:
            layers.setdefault(name.rpartition(".")[0] or name, []).append(parameter.grad.numpy().ravel().astype(float))
    if not layers:
        raise GraphError("No parameter has a gradient. Call backward() on a loss first; fit leaves none behind.")
    sizes = np.array([np.hypot.reduce(g, initial=0) / math.sqrt(g.size) for g in map(np.concatenate, layers.values())])
    ax, places = canvas.axes(ax), np.arange(1, len(sizes) + 1)
    style = canvas.next_style(ax)
    heights = np.where(sizes > 0, sizes, np.nan)
    ax.plot(places, heights, lw=2, markersize=8, label=label or "gradient", gid="legend", **style)
    for place in places[sizes == 0]:  # A log scale has no place for these.
        font = {"color": style["color"], "size": canvas.font_of(ax)}
        ax.text(place, 0.02, "0", ha="center", transform=ax.get_xaxis_transform(), **font)
    if sizes.any():
        ax.set_yscale("log")
    ax.set_xlim(0.5, max(len(line.get_xdata()) for line in ax.lines) + 0.5)  # type: ignore[arg-type]
    ax.xaxis.set_major_locator(MaxNLocator(12, integer=True, min_n_ticks=1))
    canvas.label(ax, "layer, from the input", "size of the gradient")
    if label is not None:
        canvas.legend(ax)
    return ax
