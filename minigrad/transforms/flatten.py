"""A tree as one vector, which is what SciPy's optimizers want."""

from typing import Any

import numpy as np

from minigrad import tree
from minigrad.arrays import Array, Function
from minigrad.errors import ShapeError
from minigrad.ops.operand import as_array
from minigrad.ops.shape import end_to_end
from minigrad.transforms.calls import is_branch


def flatten(values: Any) -> tuple[Array, Function]:
    """All the numbers in a tree, in order, and a function that turns such a vector back into a tree.

    >>> vector, unflatten = flatten({"w": [1.0, 2.0], "b": 3.0})
    >>> unflatten(2 * vector)["w"]
    array([2., 4.])
    """
    arrays = tree.converted(as_array, values, is_branch)
    leaves = [leaf for leaf in tree.leaves(arrays) if leaf is not None]
    forms = [(leaf.shape, leaf.dtype if leaf.dtype.kind not in "biu" else np.dtype(float)) for leaf in leaves]
    places, size = end_to_end([leaf.size for leaf in leaves]), sum(leaf.size for leaf in leaves)

    def unflatten(vector: Array) -> Any:
        vector = as_array(vector)
        if vector.shape != (size,):
            raise ShapeError(f"This tree takes a vector of {size} numbers, but got shape {vector.shape}.")
        parts = [vector[place].reshape(shape).astype(dtype) for place, (shape, dtype) in zip(places, forms)]
        return tree.refilled(arrays, parts)

    parts = [leaf.reshape(-1).astype(dtype, copy=False) for leaf, (_, dtype) in zip(leaves, forms)]
    return np.concatenate(parts) if parts else np.zeros(0), unflatten
