"""Quicker routes to NumPy's results, for calls that NumPy is slow at.

Each takes its route only for plain ndarrays. On Tensors and while tracing, it makes the ordinary call.
"""

import functools
import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from minigrad.arrays import FLOATS, Array, Axis, Shape

LONG = 3000  # From this many elements on, a route that is slow to start can win.

_add: Any = np.add.reduce
_greatest: Any = np.maximum.reduce
_ONES = {dtype: np.ones(1024, dtype) for dtype in FLOATS}


def product(a: Array, b: Array) -> Array:
    """a @ b."""
    if type(a) is not np.ndarray or type(b) is not np.ndarray or a.ndim != 2 or b.ndim != 2:
        return a @ b
    rows, inner = a.shape
    if inner != len(b):
        return a @ b
    if inner == 1 and 1 in (a.size, b.size):  # dot would scale by 0 without seeing a NaN.
        return a * b
    if inner > 500 and rows < b.shape[1] <= inner // 4:  # BLAS is up to twice as quick with the taller factor first.
        return b.T.dot(a.T).T.copy()
    return a.dot(b)  # It starts sooner than @, and uses BLAS for outer products too.


def total(x: Array, axis: Axis, keepdims: bool = False) -> Array:
    """np.add.reduce. Down columns or along short rows, a product with ones is several times quicker."""
    if type(x) is not np.ndarray or type(axis) not in (int, tuple) or not _is_packed_floats(x):
        return _add(x, axis, keepdims=keepdims)
    before, after, shape = _as_rows(x.shape, axis, keepdims)
    if (before < 4 and after == 1) or after > 256:  # NumPy adds a long row in pairs, which loses fewer digits.
        return _add(x, axis, keepdims=keepdims)
    if before > 1:
        x = _ones(before, x.dtype).dot(x if x.ndim == 2 else x.reshape(before, -1))
    if after > 1:
        x = x.reshape(-1, after).dot(_ones(after, x.dtype))
    return x.reshape(shape)


def greatest(x: Array, axis: Axis, keepdims: bool = False, **initial: float) -> Array:
    """np.maximum.reduce, which is slow to start on each of many short rows."""
    if type(x) is np.ndarray and x.size > LONG and type(axis) in (int, tuple) and _is_packed_floats(x):
        before, after, shape = _as_rows(x.shape, axis, keepdims)
        if before == 1 < after < 256:
            tops = np.maximum.reduceat(x.reshape(-1), np.arange(0, x.size, after)).reshape(shape)
            return maximum(tops, x.dtype.type(*initial.values())) if initial else tops
    return _greatest(x, axis, keepdims=keepdims, **initial)


def _is_packed_floats(x: Array) -> bool:
    return x.dtype in FLOATS and x.flags.c_contiguous


@functools.lru_cache(maxsize=1024)
def _as_rows(shape: Shape, axis: int | Shape, keepdims: bool) -> tuple[int, int, Shape]:
    """How many elements a reduction combines before and after the axes that it keeps, and its result's shape.

    The counts are (1, 1) unless the kept axes are all together, and hold more than one element.
    """
    axes = normalize_axis_tuple(axis, len(shape)) if shape else ()
    kept = [i for i in range(len(shape)) if i not in axes]
    if math.prod([shape[i] for i in kept]) < 2 or 0 in shape or kept[-1] - kept[0] >= len(kept):
        return 1, 1, ()
    reduced = tuple(1 if i in axes else n for i, n in enumerate(shape) if keepdims or i in kept)
    return math.prod(shape[: kept[0]]), math.prod(shape[kept[-1] + 1 :]), reduced


def _ones(count: int, dtype: np.dtype[np.floating]) -> Array:
    return _ONES[dtype][:count] if count <= 1024 else np.ones(count, dtype)


def maximum(x: Array, y: Array) -> Array:
    """np.maximum. Against one number it has no vector loop, and clip has."""
    return x.clip(y, np.inf) if _is_long_against_one(x, y) else np.maximum(x, y)


def minimum(x: Array, y: Array) -> Array:
    return x.clip(-np.inf, y) if _is_long_against_one(x, y) else np.minimum(x, y)


def _is_long_against_one(x: Array, y: Array) -> bool:
    return type(x) is np.ndarray and x.size > LONG and x.dtype in FLOATS and type(y) in (int, float, x.dtype.type)


def broadcast_to(x: Array, shape: Shape) -> Array:
    """Every sum's gradient comes here, and for a small array a copy is quicker to make than NumPy's view."""
    if type(x) not in (np.float32, np.float64, np.ndarray) or x.ndim > len(shape) or math.prod(shape) > 4096:
        return np.broadcast_to(x, shape)
    filled = np.empty(shape, x.dtype)
    filled[...] = x
    return filled


def one_hot(labels: Array, classes: int, axis: int) -> Array:
    """labels == np.arange(classes) along an axis, where `labels` has length 1."""
    trailing = labels.ndim - 1 - axis
    if type(labels) is np.ndarray and labels.size > 1000 > 10 * classes and labels.dtype == np.intp and not trailing:
        return np.eye(classes + 2, classes, -1, bool).take(labels[..., 0] + 1, 0, mode="clip")
    return labels == (np.arange(classes).reshape((-1,) + (1,) * trailing) if trailing else np.arange(classes))
