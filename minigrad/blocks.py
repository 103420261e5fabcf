"""Making the temporaries of large arrays cheap."""

from collections.abc import Callable, Sequence

import numpy as np

from minigrad.arrays import Array

BLOCK = 1 << 15

# glibc hands large freed blocks back to the system, and a training step then spends up to half its time
# faulting them in again. Once it has seen a block this large freed, it keeps smaller ones for reuse.
np.empty(30 << 20, np.uint8)


def is_large(array: Array) -> bool:
    return type(array) is np.ndarray and array.size > 2 * BLOCK


def in_blocks(function: Callable[..., Sequence[Array]], *arrays: Array) -> list[Array]:
    """`function(*arrays)` for elementwise code, a cache-sized block at a time.

    The arrays have one shape. Results that are not arrays must be the same for every block.
    """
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
