"""A traced program: a list of NumPy calls on variables of known shape and dtype."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from minigrad.arrays import Array
from minigrad.ops.op import Function, Settings, holds
from minigrad.randomness import generator

# Python's operators, with the symbol and the ufunc of each.
OPERATORS: dict[Any, tuple[str, np.ufunc]] = {
    operator.add: ("+", np.add),
    operator.sub: ("-", np.subtract),
    operator.mul: ("*", np.multiply),
    operator.truediv: ("/", np.divide),
    operator.floordiv: ("//", np.floor_divide),
    operator.mod: ("%", np.remainder),
    operator.pow: ("**", np.power),
    operator.matmul: ("@", np.matmul),
    operator.and_: ("&", np.bitwise_and),
    operator.or_: ("|", np.bitwise_or),
    operator.xor: ("^", np.bitwise_xor),
    operator.lt: ("<", np.less),
    operator.le: ("<=", np.less_equal),
    operator.gt: (">", np.greater),
    operator.ge: (">=", np.greater_equal),
    operator.eq: ("==", np.equal),
    operator.ne: ("!=", np.not_equal),
    operator.neg: ("-", np.negative),
    operator.pos: ("+", np.positive),
    operator.invert: ("~", np.invert),
    operator.abs: ("abs", np.absolute),
}


def reshape(x: Array, shape: Any) -> Array:
    return x.reshape(shape)


def transpose(x: Array, axes: Any) -> Array:
    return x.transpose(axes)


def astype(x: Array, dtype: Any) -> Array:
    return x.astype(dtype)


VIEWS = {reshape, transpose, operator.getitem, np.broadcast_to, np.flip}


class Variable:
    """An input or a result. A Python number is `weak`: it adopts the dtype of the array that it meets."""

    def __init__(self, name: str, example: Any) -> None:
        self.name = name
        self.kind = type(example)
        self.weak = self.kind in (bool, int, float)
        self.is_array = isinstance(example, np.ndarray | np.generic)
        array = np.asarray(example if self.weak or self.is_array else 0.0)
        self.shape, self.dtype, self.size = array.shape, array.dtype, array.size
        # The axes from slowest to fastest in memory, as NumPy laid the example out.
        self.order = tuple(sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]) or -math.inf))
        if array.flags.c_contiguous:
            self.order = tuple(range(array.ndim))

    @property
    def form(self) -> tuple[Any, ...]:
        return self.shape, self.dtype

    def laid_out(self, flat: Any) -> Any:
        """Flat memory as an array of this shape and order."""
        return flat.reshape([self.shape[axis] for axis in self.order]).transpose(np.argsort(self.order))


@dataclass(eq=False)
class Instruction:
    function: Function
    args: tuple[Any, ...]
    options: Settings
    out: Variable
    is_view: bool = False  # The result shares memory with an argument.
    shape_may_vary: bool = False  # Nothing says that values do not decide the result's shape.

    @property
    def variables(self) -> list[Variable]:
        return leaves((self.args, self.options), Variable)

    @property
    def ufunc(self) -> Any:
        """The elementwise ufunc that it calls, on plain arguments, or else None."""
        function: Any = OPERATORS.get(self.function, (None, self.function))[1]
        is_elementwise = isinstance(function, np.ufunc) and function.nout == 1 and function.signature is None
        is_plain = not self.options and not any(isinstance(arg, list | tuple | dict) for arg in self.args)
        return function if is_elementwise and is_plain else None

    def loop_dtypes(self) -> tuple[np.dtype[Any], ...]:
        """The dtypes that its ufunc casts the arguments to, and that of the result."""
        kinds = [
            arg.kind if type(arg) is Variable and arg.weak else getattr(arg, "dtype", type(arg)) for arg in self.args
        ]
        return tuple(self.ufunc.resolve_dtypes((*[np.dtype(bool) if kind is bool else kind for kind in kinds], None)))

    @property
    def has_effect(self) -> bool:
        return self.function in (check, draw)

    @property
    def is_movable(self) -> bool:
        """Whether it can run at another point in the program, or not at all."""
        return not (self.has_effect or self.shape_may_vary)

    @property
    def runs_users_code(self) -> bool:
        if not self.shape_may_vary:
            return False
        module = str(getattr(self.function, "__module__", ""))
        is_given_code = any(callable(each) and not isinstance(each, type) for each in leaves((self.args, self.options)))
        return is_given_code or not module.startswith(("numpy", "_operator", "minigrad.compiler"))


class CheckFailed(BaseException):
    """These values take a path that the program does not have. The call then runs eagerly instead."""


def check(condition: Any) -> bool:
    if not holds(condition):
        raise CheckFailed
    return True


def draw(method: str, *args: Any, **options: Any) -> Any:
    return getattr(generator(), method)(*args, **options)


def without_dead_work(instructions: list[Instruction], results: Iterable[Variable]) -> list[Instruction]:
    """Constants are folded and repeats are merged while tracing. This drops what nothing reads."""
    needed, kept = set(results), []
    for instruction in reversed(instructions):
        if instruction.out in needed or not instruction.is_movable:
            needed.update(instruction.variables)
            kept.append(instruction)
    return kept[::-1]


def is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_make")


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """The same tuples, lists, dicts and slices, with `function` applied to everything else in them."""
    kind: Any = type(tree)
    if kind is dict:
        return {key: mapped(function, item) for key, item in tree.items()}
    if kind is slice:
        return slice(*mapped(function, (tree.start, tree.stop, tree.step)))
    if kind is tuple or kind is list:
        return kind([mapped(function, item) for item in tree])
    if is_named_tuple(kind):
        return kind._make([mapped(function, item) for item in tree])
    return function(tree)


def leaves(tree: Any, kind: Any = object) -> list[Any]:
    of = type(tree)
    if of is dict or of is slice:
        tree = tree.values() if of is dict else (tree.start, tree.stop, tree.step)
    elif of is not tuple and of is not list and not is_named_tuple(of):
        return [tree] if isinstance(tree, kind) else []
    return [leaf for item in tree for leaf in leaves(item, kind)]
