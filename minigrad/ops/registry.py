"""What to call instead when NumPy is handed a Tensor."""

from collections.abc import Callable

from minigrad.arrays import F, Function

NUMPY_FUNCTIONS: dict[Function, Function] = {}

# Every entry in the order of its making. Its length tells whether the table has changed.
HISTORY: list[Function] = []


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
