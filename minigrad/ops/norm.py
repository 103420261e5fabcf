"""np.linalg.norm."""

from typing import Any

import numpy as np

from minigrad.arrays import Array, Axis, Shape
from minigrad.errors import UnsupportedError
from minigrad.ops import quick
from minigrad.ops.elementwise import one_for_zero
from minigrad.ops.op import implements, op, plain
from minigrad.ops.reduce import axes_of, max, min, restored, root, sum


@op
def length(x: Array, *, axis: Axis, keepdims: bool) -> Array:
    """The Euclidean norm. At 0, where it has a kink, the gradient is 0 rather than NaN."""
    if axis is None:
        return np.linalg.norm(x, axis=None, keepdims=keepdims)
    return np.sqrt(quick.total(x * x, axis, keepdims))


length.defvjp(lambda g, out, x, *, axis, keepdims: x * restored(g / one_for_zero(out), x, axis, keepdims))


@implements(np.linalg.norm)
def _norm(x: Array, ord: Any = None, axis: Axis = None, keepdims: bool = False) -> Array:
    if x.dtype.kind != "f":
        x = abs(x).astype(float)
    if not x.size:
        np.linalg.norm(plain(x), ord, axis)  # Which empty norms are errors depends on NumPy's version.
    if ord is None and axis is None:
        return length(x, axis=None, keepdims=keepdims)
    axes = axes_of(x, axis)
    if (len(axes), ord) in ((1, None), (1, 2), (2, None), (2, "fro")):
        return length(x, axis=axes, keepdims=keepdims)
    if len(axes) == 2 and ord in (1, -1, np.inf, -np.inf):
        sums = sum(abs(x), axis=axes[0] if abs(ord) == 1 else axes[1], keepdims=True)
        return _extreme(sums, ord, axes, keepdims)
    if len(axes) != 1 or isinstance(ord, str):
        raise UnsupportedError(
            f"np.linalg.norm has no rule for ord={ord!r} over {len(axes)} axes. Write one with @mg.op."
        )
    if abs(ord) == np.inf:
        return _extreme(abs(x), ord, axes, keepdims)
    if ord in (0, 1):
        return sum(abs(x if ord else np.sign(x)), axis=axes, keepdims=keepdims)
    return root(sum(abs(x) ** float(ord), axis=axes, keepdims=keepdims), degree=float(ord))


def _extreme(sizes: Array, ord: float, axes: Shape, keepdims: bool) -> Array:
    if ord < 0:
        return min(sizes, axis=axes, keepdims=keepdims)
    return (max if all(sizes.shape[axis] for axis in axes) else sum)(sizes, axis=axes, keepdims=keepdims)
