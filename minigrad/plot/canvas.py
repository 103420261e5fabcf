"""What all the pictures share."""

from typing import Any

from matplotlib.axes import Axes


def axes(ax: Axes | None, size: tuple[float, float] = (6.0, 4.2)) -> Axes:
    if ax is not None:
        return ax
    import matplotlib.pyplot as plt  # Only now, since it picks a display.

    return plt.subplots(figsize=size, layout="constrained")[1]


def label(ax: Axes, x: Any, y: Any) -> None:
    """Labels come from users' names, so a `$` in one is not mathematics."""
    ax.set_xlabel(str(x), parse_math=False)
    ax.set_ylabel(str(y), parse_math=False)


def legend(ax: Axes) -> None:
    """Above the axes, where it covers nothing."""
    handles = [artist for artist in (*ax.collections, *ax.lines) if artist.get_gid() == "legend"]
    drawn = ax.legend(handles, ["?"] * len(handles), loc="lower left", bbox_to_anchor=(0, 1), ncols=3, frameon=False)
    for text, handle in zip(drawn.get_texts(), handles):
        text.set(text=str(handle.get_label()), parse_math=False)
