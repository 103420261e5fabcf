"""Values on a grid: its points, differences, slopes, areas, convolutions, interpolation and polynomials."""

import math
from typing import Any

import numpy as np

from minigrad import settings
from minigrad.arrays import Array
from minigrad.errors import DataError, SettingError, ShapeError, UnsupportedError
from minigrad.ops.elementwise import cast, keep, one_for_zero
from minigrad.ops.index import scatter_add, take
from minigrad.ops.op import op
from minigrad.ops.operand import as_array, as_operand, plain
from minigrad.ops.reduce import axes_of
from minigrad.ops.registry import implements
from minigrad.ops.science.statistics import as_inexact
from minigrad.ops.shape import along, in_dtype, moveaxis
from minigrad.ops.stand_in import all_finite, holds


@implements(np.linspace)
def _linspace(
    start: Array,
    stop: Array,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
) -> Any:
    start, stop = as_operand(start), as_operand(stop)
    (span,) = as_inexact(stop * 1.0 - start)
    if num < 0:
        raise SettingError(f"np.linspace needs 0 or more points, but got {num}.")
    gaps = num - bool(endpoint)
    counts, step = np.arange(num).reshape(-1, *[1] * span.ndim), span / max(gaps, 1)
    points = counts.astype(span.dtype) * step + start
    if endpoint and gaps:
        points = np.where(counts == gaps, stop, points)  # Exactly, whatever the rounding.
    points = in_dtype(moveaxis(np.floor(points) if np.dtype(dtype).kind in "iu" else points, 0, axis), dtype)
    return (points, step if gaps > 0 else np.nan) if retstep else points


@implements(np.meshgrid)
def _meshgrid(*xi: Array, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> tuple[Array, ...]:
    if indexing not in ("xy", "ij"):
        raise SettingError(f'indexing must be "xy" or "ij", but it is {indexing!r}.')
    axes = [1, 0, *range(2, len(xi))] if indexing == "xy" and len(xi) > 1 else range(len(xi))
    lines = [as_array(x).reshape([-1 if i == axis else 1 for i in range(len(xi))]) for x, axis in zip(xi, axes)]
    shape = np.broadcast_shapes(*[line.shape for line in lines])
    grids = lines if sparse else [np.broadcast_to(line, shape) for line in lines]
    return tuple([grid.copy() if copy else grid for grid in grids])


@implements(np.trapezoid)
def _trapezoid(y: Array, x: Array = None, dx: Array = 1.0, axis: int = -1) -> Array:
    y = moveaxis(as_array(y), axis, -1)
    if x is not None:
        x = as_array(x)
        dx = np.diff(x if x.ndim == 1 else moveaxis(x, axis, -1))
    elif np.ndim(dx):
        dx = moveaxis(np.broadcast_to(dx, moveaxis(y[..., 1:], -1, axis).shape), axis, -1)
    return np.sum(dx * (y[..., 1:] + y[..., :-1]) / 2.0, -1)


@implements(np.gradient)
def _gradient(f: Array, *varargs: Array, axis: Any = None, edge_order: int = 1) -> Any:
    (f,) = as_inexact(f)
    axes = axes_of(f, tuple(axis) if np.iterable(axis) else axis)
    spacings = list(map(as_array, varargs or [1.0]))
    spacings *= len(axes) if len(spacings) == 1 and not spacings[0].ndim else 1
    if len(spacings) != len(axes) or edge_order not in (1, 2):
        raise SettingError("np.gradient takes one spacing, or one for each axis, and an edge_order of 1 or 2.")
    slopes = [moveaxis(_slopes(moveaxis(f, i, -1), each, edge_order), -1, i) for i, each in zip(axes, spacings)]
    return slopes[0] if len(slopes) == 1 else tuple(slopes)


def _slopes(f: Array, spacing: Array, edge_order: int) -> Array:
    """Along the last axis: the slope of the parabola through each point and its neighbours."""
    length = f.shape[-1]
    if length <= edge_order or spacing.shape not in ((), (length,)):
        raise ShapeError(
            f"np.gradient needs over {edge_order} points along an axis, and a position for each or one step."
        )
    (spacing,) = as_inexact(spacing)
    gaps = cast(np.diff(spacing) if spacing.ndim else np.broadcast_to(spacing, length - 1), f.dtype)
    secants, before, after = np.diff(f) / gaps, gaps[:-1], gaps[1:]
    inner = (secants[..., :-1] * after + secants[..., 1:] * before) / (before + after)
    if not spacing.ndim:  # With even steps the middle point cancels, even if it is NaN.
        inner = (f[..., 2:] - f[..., :-2]) / (before + after)
    first, last = secants[..., :1], secants[..., -1:]
    if edge_order == 2:  # A parabola's slopes at two points average to the secant between them.
        first, last = 2 * first - inner[..., :1], 2 * last - inner[..., -1:]
    return np.concatenate([first, inner, last], -1)


@op(complex=True)
def convolve(long: Array, short: Array, *, mode: Any) -> Array:
    return np.convolve(np.asarray(long), np.asarray(short), mode)


convolve.defvjp(
    lambda g, out, long, short, *, mode: np.convolve(g, short[::-1], "valid" if mode == "full" else "full"),
    lambda g, out, long, short, *, mode: np.convolve(g, long[::-1], "valid"),
)


def convolved_by_shifts(long: Array, short: Array, mode: str) -> Array:
    """The same as a sum of shifted copies, for stand-in arrays."""
    places = [(slice(i, i + len(long)),) for i in range(len(short))]
    full = scatter_add(*[long * weight for weight in short], indices=places, shape=(len(long) + len(short) - 1,))
    return full if mode == "full" else full[len(short) - 1 : len(long)].copy()


@implements(np.convolve)
def _convolve(a: Array, v: Array, mode: str = "full") -> Array:
    long, short = sorted([np.atleast_1d(as_array(a)), np.atleast_1d(as_array(v))], key=len, reverse=True)
    if settings.choice("mode", mode, ("full", "same", "valid")) != "same":
        return convolve(long, short, mode=mode)
    return convolve(long, short, mode="full")[(len(short) - 1) // 2 :][: len(long)]


@op(complex=True)
def differences(x: Array, *, axis: int) -> Array:
    later, earlier = x[along(axis, x.ndim, slice(1, None))], x[along(axis, x.ndim, slice(-1))]
    return later != earlier if x.dtype == bool else later - earlier


def _differences_rule(g: Array, out: Array, x: Array, *, axis: int) -> Array:
    if not g.size:
        return np.zeros(x.shape, x.dtype)
    before = along(axis, g.ndim, ...)[:-1]
    inner = g[*before, :-1] - g[*before, 1:]
    return np.concatenate([-g[*before, :1], inner, g[*before, -1:]], axis)


differences.defvjp(_differences_rule)


@implements(np.diff)
def _diff(a: Array, n: int = 1, axis: int = -1, prepend: Array = None, append: Array = None) -> Array:
    if n < 0:
        raise ShapeError(f"np.diff needs an order of 0 or more, but got {n}.")
    if n and (prepend is not None or append is not None):
        a = as_array(a)
        edge = list(a.shape)
        edge[axis] = 1
        parts = [as_array(part) for part in (prepend, a, append) if part is not None]
        a = np.concatenate([part if part.ndim else np.broadcast_to(part, edge) for part in parts], axis)
    for _ in range(n):
        a = differences(a, axis=axis)
    return a


@implements(np.interp)
def _interp(
    x: Array, xp: Array, fp: Array, left: Array = None, right: Array = None, period: float | None = None
) -> Array:
    x, xp, fp = map(as_array, (x, xp, fp))
    if "c" in (x.dtype.kind, xp.dtype.kind, fp.dtype.kind):
        raise UnsupportedError("np.interp takes real Tensors. Interpolate the real and imaginary parts apart.")
    x, xp, fp = (cast(a, np.dtype(float)) for a in (x, xp, fp))
    if xp.ndim != 1 or xp.shape != fp.shape or not xp.size:
        raise ShapeError(f"np.interp needs xp and fp of one length, but got shapes {xp.shape} and {fp.shape}.")
    if period is not None:
        period, left, right = abs(period), None, None
        x, xp = x % period, xp % period
        order = np.argsort(xp)
        xp, fp = xp[order], fp[order]
        xp = np.concatenate([xp[-1:] - period, xp, xp[:1] + period])
        fp = np.concatenate([fp[-1:], fp, fp[:1]])
    if not (all_finite(plain(xp)) and all_finite(plain(fp))):
        raise DataError("np.interp needs finite xp and fp on Tensors. Leave out the points that are not.")
    gaps = xp[1:] - xp[:-1]
    if not holds(plain(gaps) >= 0):
        raise DataError("np.interp needs xp in increasing order. Sort xp and fp by np.argsort(xp).")

    # Segment 0 lies before the first point and the last segment after the last point. Both are flat.
    segment = np.searchsorted(plain(xp), plain(x), side="right")
    slopes = np.concatenate([np.zeros(1), (fp[1:] - fp[:-1]) / one_for_zero(gaps), np.zeros(1)])
    start = np.maximum(segment - 1, 0)
    result = take(fp, start) + take(slopes, segment) * keep(x - take(xp, start), ~np.isinf(x))
    if left is not None:
        result = np.where(x < xp[0], left, result)
    return result if right is None else np.where(x > xp[-1], right, result)


@implements(np.polyval)
def _polyval(p: Array, x: Array) -> Array:
    x = as_array(x)
    coefficients = [as_array(each) for each in (p if isinstance(p, list | tuple) else as_array(p))]
    total = coefficients[0] if len(coefficients) > 1 else np.zeros_like(x)
    for coefficient in coefficients[len(coefficients) > 1 :]:
        total = total * x + coefficient
    return total


@op(numpy=np.sinc, complex=True)
def sinc(x: Array) -> Array:
    y = np.where(x == 0, 1e-20, x * np.pi)
    return np.sin(y) / y


def _sinc_rule(g: Array, out: Array, x: Array) -> Array:
    """Near 0 the quotient loses its digits, so there it is the series."""
    y = x * np.pi
    is_small = abs(plain(y)) < 0.5
    small, large, series = keep(y, is_small), np.where(is_small, 1, y), 0.0
    squares = small * small
    for n in range(16, 0, -2):
        series = -n / math.factorial(n + 1) - series * squares
    return g * np.pi * np.where(is_small, series * small, (np.cos(large) - out) / large)


sinc.defvjp(_sinc_rule)
