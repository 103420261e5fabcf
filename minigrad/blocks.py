"""Running elementwise code on a large array piece by piece, so that its temporaries stay in the cache."""

from collections.abc import Callable, Sequence

import numpy as np

from minigrad.arrays import Array

BLOCK = 1 << 15


def is_large(array: Array) -> bool:
    return type(array) is np.ndarray and array.size > 2 * BLOCK


def in_blocks(function: Callable[..., Sequence[Array]], *arrays: Array) -> list[Array]:
    """`function(*arrays)` for arrays of one shape. Results that are not arrays must not vary by block."""
    shape, size = arrays[0].shape, arrays[0].size
    flat = [array.reshape(-1) for array in arrays]
    results: list[Array] = []
    for start in range(0, size, BLOCK):
        block = slice(start, start + BLOCK)
        parts = function(*[array[block] for array in flat])
        results = results or [np.empty(size, part.dtype) if np.ndim(part) else part for part in parts]
        for result, part in zip(results, parts):
            if type(part) is np.ndarray and part.ndim:
                result[block] = part
    return [result.reshape(shape) if np.ndim(result) else result for result in results]
