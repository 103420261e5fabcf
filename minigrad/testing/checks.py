"""The two public checks. Each turns what it is given into a strategy for arguments, and hands that to the search."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from hypothesis import strategies as st

from minigrad.arrays import Function, Settings
from minigrad.errors import DTypeError, SettingError
from minigrad.nn.module import Module
from minigrad.testing import strategies
from minigrad.testing.borrowing import Borrowed
from minigrad.testing.search import BATCH_SIZES, Search
from minigrad.testing.subject import Subject
from minigrad.testing.verdict import Judge


def check_gradients(
    function: Function,
    *inputs: Any,
    argnums: int | Sequence[int] | None = None,
    settings: Settings | None = None,
    order: int = 1,
    oracle: Function | None = None,
    rtol: float = 0.0,
    dtype: Any = np.float32,
    seed: int = 0,
    examples: int = 150,
) -> None:
    """Raise AssertionError unless autograd's derivatives of `function` match finite differences.

    inputs: nothing, to generate an array for each positional parameter; or for each one a strategy, a shape
        or a fixed value; or one strategy that draws all the arguments as a tuple. Floats are differentiated.
    argnums: check only the inputs at these positions. Each must have a gradient, so a rule of None fails.
    settings: a value or a strategy for keyword arguments. Those left out are tried at their defaults and near them.
    order: check derivatives up to this order.
    oracle: compare with this formula instead. It takes the same arguments, as arrays, and returns the
        gradient of the sum of the output: one array, or a tuple with one for each input that is checked.
    rtol: the relative error to allow, for a function that iterates to a tolerance.
    dtype: np.float64 leaves out the checks in float32, for overflow and for promotion.
    """
    __tracebackhide__ = True
    with Borrowed() as borrowed:
        subject = Subject(function, borrowed, False, oracle, settings or {}, argnums)
        count = len(subject.required)
        if not inputs and not count:
            raise SettingError(
                f"Cannot tell how many arrays {subject.name} takes. Pass a shape or a strategy for each."
            )
        given = inputs or [strategies._any_arguments(count, getattr(function, "broadcasts", True))]
        given = [strategies.arrays(x) if _is_shape(x) else x for x in given]
        search = Search(subject, settings or {}, Judge(order, rtol, dtype, guesses_shapes=not inputs))
        search.run(lambda batch: _arguments(given, count), seed, examples)


def check_module(
    module: Module,
    *inputs: Any,
    settings: Settings | None = None,
    order: int = 1,
    rtol: float = 0.0,
    dtype: Any = np.float32,
    seed: int = 0,
    examples: int = 40,
) -> None:
    """Raise AssertionError unless the gradients of a module's inputs and of every parameter are right.

    inputs: for each argument of `forward`, the shape of one example, a strategy for a batch, or a fixed batch.
    The options are those of `check_gradients`. A module's float attributes count as settings too.

    It checks both modes and several batch sizes in float64, and leaves the module as it was.
    """
    __tracebackhide__ = True
    if not isinstance(module, Module) or not inputs:
        raise DTypeError("Pass a module and the shape of one example, as in check_module(nn.Linear(3, 5), (3,)).")
    with Borrowed() as borrowed:
        subject = Subject(module, borrowed, True, None, settings or {})
        sizes = BATCH_SIZES if all(map(_is_shape, inputs)) else None
        search = Search(subject, settings or {}, Judge(order, rtol, dtype), sizes)
        search.run(lambda batch: _arguments(inputs, len(subject.required), batch), seed, examples)


def _arguments(inputs: Sequence[Any], needed: int, batch: int | None = None) -> Any:
    """A strategy for the list of arguments, or just that list if nothing is left to choose."""
    if not any(isinstance(x, st.SearchStrategy) or _is_shape(x) for x in inputs):
        return list(inputs)

    @st.composite
    def arguments(draw: st.DrawFn) -> list[Any]:
        drawn = [draw(x) if isinstance(x, st.SearchStrategy) else x for x in inputs]
        if shapes := [x for x in inputs if _is_shape(x)]:  # Each is one example's. The other arguments say how many.
            rows = batch or next((len(x) for x in drawn if getattr(x, "shape", ()) or type(x) is list), 2)
            arrays = iter(draw(strategies.arrays_like(*[(rows, *shape) for shape in shapes])))
            drawn = [next(arrays) if _is_shape(given) else x for given, x in zip(inputs, drawn)]
        if len(inputs) == 1 and isinstance(drawn[0], tuple):
            return list(drawn[0])
        for _ in range(needed - 1 if len(inputs) == 1 else 0):  # One strategy or shape serves for each argument.
            drawn += draw(_arguments(inputs, 1, batch))
        return drawn

    return arguments()


def _is_shape(value: Any) -> bool:
    return type(value) is tuple and all(type(n) is int for n in value)
