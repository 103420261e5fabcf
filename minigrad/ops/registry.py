"""What to call instead when NumPy is handed a Tensor."""

import importlib
import sys
from collections.abc import Callable

import numpy as np

from minigrad.arrays import F, Function

NUMPY_FUNCTIONS: dict[Function, Function] = {}

# Every entry in the order of its making. Its length tells whether the table has changed.
HISTORY: list[Function] = []

# NumPy functions that write into their first argument.
WRITERS = (np.copyto, np.fill_diagonal, np.place, np.put, np.putmask, np.put_along_axis)


def for_ufunc(ufunc: Function) -> Function | None:
    """A ufunc can only be one of SciPy's if the user has imported those, so only then are their rules loaded."""
    if ufunc in NUMPY_FUNCTIONS or "scipy.special" not in sys.modules:
        return NUMPY_FUNCTIONS.get(ufunc)
    return importlib.import_module("minigrad.ops.science.special").OPS.get(ufunc)  # type: ignore[no-any-return]


def register(numpy_function: Function, ours: Function) -> None:
    NUMPY_FUNCTIONS[numpy_function] = ours
    HISTORY.append(numpy_function)


def implements(*numpy_functions: Function) -> Callable[[F], F]:
    """Stand in for NumPy functions with a composition of ops, which needs no rule of its own."""

    def decorate(function: F) -> F:
        for numpy_function in numpy_functions:
            register(numpy_function, function)
        return function

    return decorate
