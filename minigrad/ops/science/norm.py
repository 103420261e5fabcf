"""Lengths: np.linalg.norm, and np.std, which is the length of the deviations from the mean."""

from typing import Any

import numpy as np

from minigrad.arrays import Array, Axis, Shape
from minigrad.errors import SettingError
from minigrad.ops.elementwise import direction, off_the_corner, one_for_zero
from minigrad.ops.op import op
from minigrad.ops.operand import plain
from minigrad.ops.reduce import across, axes_of, centred, freedom, max, min, restored, sum
from minigrad.ops.registry import implements
from minigrad.ops.science.decompositions import singular_values
from minigrad.ops.shape import in_dtype, moveaxis
from minigrad.ops.stand_in import holds
from minigrad.ops.sums import total


def _scale(x: Array, axis: Axis) -> Array:
    """The largest magnitude. Dividing by it keeps powers from overflowing or underflowing, and it cancels out."""
    largest = np.maximum.reduce(abs(plain(x)), axis, keepdims=True, initial=0)
    return one_for_zero(np.minimum(largest, np.finfo(x.dtype).max))


@op
def length(x: Array, *, axis: Axis, keepdims: bool, name: str = "norm") -> Array:
    """The Euclidean norm. At 0, where it has a corner, the gradient is 0 rather than NaN."""
    if type(x) is np.ndarray:  # Scaling takes three more passes, and is seldom needed. Skipping it earns 1.5×.
        with np.errstate(over="ignore", under="ignore"):
            squares = total(x * x, axis, keepdims)
        if holds((squares > 1e-25) & (squares < np.inf)):
            return np.sqrt(squares)
    scale = _scale(x, axis)
    scaled = x / scale
    result = np.sqrt(total(scaled * scaled, axis, keepdims))
    return result * scale.reshape(result.shape)


length.defvjp(
    lambda g, out, x, *, axis, keepdims, name="norm": (
        restored(g, x, axis, keepdims) * direction(x, restored(out, x, axis, keepdims), name)
    )
)


@op
def root(x: Array, *, degree: float) -> Array:
    """The root of a sum of powers. At 0, where that has a corner, the gradient is 0 rather than NaN."""
    return x ** (1 / degree)


root.defvjp(lambda g, out, x, *, degree: g * (off_the_corner(out, out, name="norm") / (degree * one_for_zero(x))))


@op
def power_of_size(x: Array, *, degree: float) -> Array:
    """|x| to a power above 1. Unlike abs, it has no corner."""
    return abs(x) ** degree


power_of_size.defvjp(
    lambda g, out, x, *, degree: (
        g * degree * np.sign(x) * (power_of_size(x, degree=degree - 1) if degree > 2 else abs(x) ** (degree - 1))
    )
)


@implements(np.std)
def _std(
    a: Array, axis: Axis = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False, correction: float = 0
) -> Array:
    deviations = centred(in_dtype(a, dtype), axis)
    deviations = abs(deviations) if deviations.dtype.kind == "c" else deviations
    return length(deviations, axis=axis, keepdims=keepdims, name="std") / freedom(a, axis, ddof or correction) ** 0.5


@implements(np.linalg.norm)
def _norm(x: Array, ord: Any = None, axis: Axis = None, keepdims: bool = False) -> Array:
    if ord in (2, -2, "nuc") and len(axes := axes_of(x, axis)) == 2:
        sizes = abs(singular_values(moveaxis(x, axes, (-2, -1))))  # So that a 0 among them has the gradient 0.
        size = sum(sizes, axis=-1) if ord == "nuc" else _extreme(sizes, ord, (-1,), False)
        return across(size, x, axes) if keepdims else size
    if x.dtype.kind != "f":
        x = abs(x) if x.dtype.kind == "c" else x.astype(float)
    if not x.size:
        np.linalg.norm(np.empty(x.shape), ord, axis)  # Which empty norms are errors depends on NumPy's version.
    if ord is None and axis is None:
        return length(x, axis=None, keepdims=keepdims)
    axes = axes_of(x, axis)
    if (len(axes), ord) in ((1, None), (1, 2), (2, None), (2, "fro")):
        return length(x, axis=axes, keepdims=keepdims)
    if len(axes) == 2 and ord in (1, -1, np.inf, -np.inf):
        sums = sum(abs(x), axis=axes[0] if abs(ord) == 1 else axes[1], keepdims=True)
        return _extreme(sums, ord, axes, keepdims)
    if len(axes) != 1 or isinstance(ord, str):
        raise SettingError(f"There is no norm with ord={ord!r} over {len(axes)} axes.")
    if abs(ord) == np.inf:
        return _extreme(abs(x), ord, axes, keepdims)
    if ord in (0, 1):
        return sum(abs(x if ord else np.sign(x)), axis=axes, keepdims=keepdims)
    scale, degree = _scale(x, axes), float(ord)
    powers = power_of_size(x / scale, degree=degree) if degree > 1 else abs(x / scale) ** degree
    result = root(sum(powers, axis=axes, keepdims=keepdims), degree=degree)
    return result * scale.reshape(result.shape)


def _extreme(sizes: Array, ord: float, axes: Shape, keepdims: bool) -> Array:
    if ord < 0:
        return min(sizes, axis=axes, keepdims=keepdims)
    return (max if all(sizes.shape[axis] for axis in axes) else sum)(sizes, axis=axes, keepdims=keepdims)
