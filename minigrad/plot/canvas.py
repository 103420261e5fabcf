"""What all the pictures share."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from minigrad.autograd import no_grad
from minigrad.nn import Module
from minigrad.state import Snapshot, with_parts
from minigrad.train.modes import borrowed_in_mode, parts_of

# Okabe and Ito's colours, which stay apart under the common kinds of colour blindness. Markers differ too.
COLOURS = ("#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
MARKERS = "os^DvPX"

_SLIDE_FONT = 15


def axes(ax: Axes | None, size: tuple[float, float] = (7.5, 4.8)) -> Axes:
    """A new figure gets type that can be read from the back of a room. The user's own keeps theirs."""
    if ax is not None:
        return ax
    import matplotlib.pyplot as plt  # Only now, since it picks a display.

    ax = plt.subplots(figsize=size, layout="constrained")[1]
    set_font(ax, _SLIDE_FONT)
    return ax


def font_of(ax: Axes) -> float:
    return float(ax.xaxis.label.get_fontsize())


def set_font(ax: Axes, size: float) -> None:
    ax.tick_params(which="both", labelsize=0.87 * size)
    for axis in (ax.xaxis, ax.yaxis):
        axis.label.set_fontsize(size)
        axis.offsetText.set_fontsize(0.87 * size)


def style(number: int) -> dict[str, Any]:
    """The colour and the marker of the nth run or class."""
    return {"color": COLOURS[number % len(COLOURS)], "marker": MARKERS[(number + number // 7) % len(MARKERS)]}


def next_style(ax: Axes) -> dict[str, Any]:
    """One that no line in the legend has yet."""
    return style(len({line.get_color() for line in ax.lines if line.get_gid() == "legend"} - {"k"}))


def label(ax: Axes, x: Any, y: Any) -> None:
    """Labels come from users' names, so a `$` in one is not mathematics."""
    ax.set_xlabel(str(x), parse_math=False)
    ax.set_ylabel(str(y), parse_math=False)


def legend(ax: Axes) -> None:
    """Above the axes, where it covers nothing, in as many columns as fit."""
    handles = [artist for artist in (*ax.collections, *ax.lines) if artist.get_gid() == "legend"]
    if not handles:
        return
    size = 0.87 * font_of(ax)
    spec: Any = ax.get_subplotspec()  # A colour bar has narrowed the axes, but only until the figure is laid out.
    share = (spec.get_position(ax.figure) if spec else ax.get_position()).width
    room = 0.9 * share * ax.figure.bbox.width / ax.figure.dpi * 72 / size  # In letter heights.
    handles.sort(key=lambda handle: isinstance(handle, Line2D) and handle.get_color() == "k")  # Black marks go last.
    widths = [3 + 0.55 * len(str(handle.get_label())) for handle in handles]
    spans = {n: sum(map(max, np.array_split(widths, n))) / room for n in range(1, len(widths) + 1)}
    columns = min((n for n in spans if spans[n] <= 1), key=lambda n: math.ceil(len(widths) / n), default=1)
    # Its width is a share of the axes'. If it could stick out, each layout would narrow the axes to make room for it.
    place: dict[str, Any] = {"loc": "lower left", "bbox_to_anchor": (0, 1, min(spans[columns], 1), 0), "mode": "expand"}
    spacing: dict[str, Any] = {"borderaxespad": 0.2, "frameon": False, "handlelength": 1.6, "handletextpad": 0.5}
    drawn = ax.legend(handles, ["?"] * len(handles), ncols=columns, fontsize=size, **place, **spacing)
    for text, handle in zip(drawn.get_texts(), handles):
        text.set(text=str(handle.get_label()), parse_math=False)


@contextlib.contextmanager
def evaluating(model: Module) -> Iterator[None]:
    """Use the model, and leave it as it was. A copy would not do, as a closure in it still leads to the original."""
    with borrowed_in_mode(*parts_of(model), training=False), no_grad():
        before = Snapshot(with_parts([model]))
        try:
            yield
        finally:
            before.restore()
