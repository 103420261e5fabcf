"""The sums that rules and ops share. They run on arrays, on Tensors and on stand-ins alike."""

import functools
import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from minigrad.arrays import FLOATS, Array, Axis, Shape

# A float32 sum of more terms than this loses digits, unless it is added in pairs or in float64.
LONG_SUM = 1024

_add: Any = np.add.reduce  # It starts twice as fast as np.sum.


def total(x: Array, axis: Axis, keepdims: bool = False) -> Array:
    """np.sum, keeping its digits. NumPy adds in pairs only along a contiguous row, and otherwise one by one."""
    if x.size > LONG_SUM and type(x) is np.ndarray and x.dtype == np.float32:
        before, after, _ = _as_rows(x.shape, axis, keepdims)
        is_in_pairs = before == 1 and x.flags.c_contiguous
        if not is_in_pairs and before * after > LONG_SUM:
            return _add(x, axis, np.float64, keepdims=keepdims).astype(np.float32)
    return _add(x, axis, keepdims=keepdims)


def quick_total(x: Array, axis: Axis, keepdims: bool = False) -> Array:
    """`total`, by a product with ones where NumPy is slow: down columns, and along short rows.

    The last digit may differ from NumPy's. EARNS
    """
    if type(x) is np.ndarray and x.dtype in FLOATS and x.flags.c_contiguous and x.size:
        before, after, shape = _as_rows(x.shape, axis, keepdims)
        if before == 1 and after <= 256 and shape:
            return x.reshape(-1, after).dot(_ONES[x.dtype][:after]).reshape(shape)
        if after == 1 and before <= LONG_SUM:
            return _ONES[x.dtype][:before].dot(x.reshape(before, -1)).reshape(shape)
    return total(x, axis, keepdims)


_ONES = {dtype: np.ones(LONG_SUM, dtype) for dtype in FLOATS}


@functools.lru_cache(maxsize=1024)
def _as_rows(shape: Shape, axis: Axis, keepdims: bool) -> tuple[int, int, Shape]:
    """How many terms a sum takes from axes before and after the ones that it keeps, and its result's shape.

    If an axis that is summed lies between two that are kept, both counts are the whole number of terms.
    """
    axes = range(len(shape)) if axis is None or not shape else normalize_axis_tuple(axis, len(shape))
    result = tuple(1 if i in axes else n for i, n in enumerate(shape) if keepdims or i not in axes)
    kept = [i for i, n in enumerate(shape) if i not in axes and n > 1]
    terms = math.prod(shape[i] for i in axes)
    if not kept:
        return 1, terms, result
    before, after = math.prod(shape[: kept[0]]), math.prod(shape[kept[-1] + 1 :])
    return (before, after, result) if before * after == terms else (terms, terms, result)


def average(x: Array, axes: Axis) -> Array:
    """The mean, with the axes kept."""
    sums = quick_total(x, axes, True)
    return sums / (x.size // (sums.size or 1) or 1)


def exact_average(x: Array, axes: Axis) -> Array:
    """`average`, corrected for its own rounding, so that equal values minus their mean are exactly 0."""
    rough = average(x, axes)
    return rough + average(x - rough, axes)
