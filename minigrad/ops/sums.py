"""The sums that rules and ops share. They run on arrays, on Tensors and on stand-ins alike."""

import functools
import math
from typing import Any

import numpy as np
from numpy import ndarray
from numpy.lib.array_utils import normalize_axis_tuple

from minigrad.arrays import FLOATS, Array, Axis, Shape

# A float32 sum of more terms than this loses digits, unless it is added in pairs or in float64.
LONG_SUM = 1024
_BLOCK = 256

_add: Any = np.add.reduce  # It starts twice as fast as np.sum.


def total(x: Array, axis: Axis, keepdims: bool = False) -> Array:
    """np.sum, keeping its digits. NumPy adds in pairs only along a contiguous row, and otherwise one by one."""
    if x.size <= LONG_SUM or type(x) is not ndarray or x.dtype not in FLOATS:
        return _add(x, axis, keepdims=keepdims)
    before, after, shape = _as_rows(x.shape, axis, keepdims)
    if not x.flags.c_contiguous or before * after > x.size:
        is_long = x.size > LONG_SUM * math.prod(shape)
        return _add(x, axis, np.float64 if is_long else None, keepdims=keepdims).astype(x.dtype, copy=False)
    if before == 1 and after > _BLOCK:
        return _add(x, axis, keepdims=keepdims)

    # NumPy is slow down columns and along short rows. A product with ones makes the large norm layers 1.8× quicker.
    ones = _ONES[x.dtype]
    if after > 1:
        x = x.reshape(-1, after).dot(ones[:after]) if after <= _BLOCK else _add(x.reshape(-1, after), 1)
    if before > LONG_SUM:  # Short blocks first, and then their totals in float64.
        x, whole = x.reshape(before, -1), before // _BLOCK * _BLOCK
        blocks = ones[:_BLOCK] @ x[:whole].reshape(-1, _BLOCK, x.shape[1])
        x = (_add(blocks, 0, np.float64) + _add(x[whole:], 0, np.float64)).astype(x.dtype)
    elif before > 1:
        x = ones[:before].dot(x.reshape(before, -1))
    return x.reshape(shape)


_ONES = {dtype: np.ones(LONG_SUM, dtype) for dtype in FLOATS}


@functools.lru_cache(maxsize=1024)
def _as_rows(shape: Shape, axis: Axis, keepdims: bool) -> tuple[int, int, Shape]:
    """How many terms a sum takes from axes before and after the ones that it keeps, and its result's shape.

    If an axis that is summed lies between two that are kept, both counts are the size of the whole array.
    """
    axes = range(len(shape)) if axis is None or not shape else normalize_axis_tuple(axis, len(shape))
    result = tuple(1 if i in axes else n for i, n in enumerate(shape) if keepdims or i not in axes)
    kept = [i for i, n in enumerate(shape) if i not in axes and n > 1]
    terms = math.prod(shape[i] for i in axes)
    if not kept:
        return 1, terms, result
    before, after = math.prod(shape[: kept[0]]), math.prod(shape[kept[-1] + 1 :])
    return (before, after, result) if before * after == terms else (math.prod(shape), math.prod(shape), result)


def average(x: Array, axes: Axis) -> Array:
    """The mean, with the axes kept."""
    sums = total(x, axes, True)
    return sums / (x.size // (sums.size or 1) or 1)


def exact_average(x: Array, axes: Axis) -> Array:
    """`average`, corrected for its own rounding, so that equal values minus their mean are exactly 0."""
    rough = average(x, axes)
    return rough + average(x - rough, axes)
