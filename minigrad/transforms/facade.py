"""How a stand-in passes for an ndarray. Every operator, method and NumPy function ends in one call of `handle`."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np

from minigrad import tree
from minigrad.arrays import Array, Function, Settings
from minigrad.ops.operand import Operand, plain
from minigrad.ops.registry import WRITERS
from minigrad.ops.stand_in import StandIn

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

# What to advise when a stand-in refuses a write.
WRITE_ADVICE = {
    "Writing into an ndarray": "Write `a = a + x` rather than `a += x`, or work on a Tensor.",
    "Assignment into an ndarray": "Assign into a Tensor instead.",
}

_ABOUT_SHAPES = {np.shape, np.ndim, np.size, np.result_type, np.iscomplexobj, np.isrealobj}
_ABOUT_SHAPES |= {np.zeros_like, np.ones_like, np.empty_like}
_METHODS = {"sum", "mean", "prod", "max", "min", "var", "std", "any", "all", "argmax", "argmin", "argsort", "cumsum"}
_METHODS |= {"cumprod", "conj", "conjugate"}
_METHODS |= {"ravel", "squeeze", "swapaxes", "dot", "clip", "round", "take", "repeat", "trace", "diagonal"}


# ndarray's methods as functions, so that `handle` can be told of them.


def reshape(x: Array, shape: Any) -> Array:
    return x.reshape(shape)


def transpose(x: Array, axes: Any) -> Array:
    return x.transpose(axes)


def astype(x: Array, dtype: Any) -> Array:
    return x.astype(dtype)


class ArrayFacade(StandIn):
    __slots__ = ()
    __hash__ = None  # type: ignore[assignment]
    __pandas_priority__ = 5000

    # What a subclass provides, besides the methods of StandIn.

    example: Any  # A real value of the type, shape and dtype that this stands for.

    def handle(self, function: Function, args: Sequence[Any], options: Settings) -> Any:
        """The result of a NumPy call with stand-ins among its arguments."""
        raise NotImplementedError

    def refuse(self, action: str) -> NoReturn:
        """Raise UnknownValueError, for an action that needs real numbers or real memory."""
        raise NotImplementedError

    def copy(self) -> Any:
        raise NotImplementedError

    def become(self, new: Any) -> None:
        """Take on the result of `+=` or one of its kin."""
        raise NotImplementedError

    # Shapes and dtypes come from the example.

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance` answers as it would for the real value."""
        return type(self.example)

    def __getattr__(self, name: str) -> Any:
        if name in ("shape", "dtype", "ndim", "size", "itemsize", "nbytes"):
            return getattr(self.example, name)
        if name in _METHODS:
            return partial(getattr(np, name), self)
        if name in ("real", "imag"):
            return getattr(np, name)(self)
        if name.startswith("_") or not hasattr(self.example, name):
            raise AttributeError(f"{type(self.example).__name__!r} object has no attribute {name!r}")
        self.refuse(f".{name}")

    def __len__(self) -> int:
        return len(self.example)

    # Numbers are not given out.

    def __array__(self, *args: Any, **options: Any) -> NoReturn:
        self.refuse("Conversion to an ndarray")

    def __bool__(self) -> NoReturn:
        self.refuse("A condition")

    def __float__(self, *args: Any) -> NoReturn:
        self.refuse("Conversion to a Python number or to text")

    __int__ = __index__ = __complex__ = __format__ = __str__ = __repr__ = __round__ = __float__

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        self.refuse("Assignment into an ndarray")

    # All else is handed on. A Tensor among the arguments goes first, so that it records the call.

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **options: Any) -> Any:
        if any(isinstance(arg, Operand) for arg in args):
            return NotImplemented
        if method == "at" or "out" in options:
            self.refuse("Writing into an ndarray")
        return self.handle(ufunc if method == "__call__" else getattr(ufunc, method), args, options)

    def __array_function__(self, function: Function, types: Any, args: Any, options: Settings) -> Any:
        if any(issubclass(kind, Operand) for kind in types):
            return NotImplemented
        if function in _ABOUT_SHAPES:
            return function(*[arg.example if isinstance(arg, ArrayFacade) else arg for arg in args], **options)
        if options.get("out") is not None or function in WRITERS:
            self.refuse("Writing into an ndarray")
        if function is np.count_nonzero and len(args) == 1 and not options:
            return self.handle(np.add.reduce, (args[0].astype(bool),), {"axis": None})
        return self.handle(function, args, options)

    def __getitem__(self, index: Any) -> Any:
        index = tree.mapped(plain, index)
        for part in tree.leaves(index):
            if isinstance(part, ArrayFacade) and np.result_type(part.example) == np.bool_:
                part.refuse("Indexing with a mask")  # The result's shape would depend on the values.
            if type(part) is slice and tree.leaves((part.start, part.stop, part.step), StandIn | Operand):
                self.refuse("A slice's bound")
        return self.handle(operator.getitem, (self, index), {})

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def reshape(self, *shape: Any) -> Any:
        new = self.example.reshape(*shape).shape
        return self if new == self.shape else self.handle(reshape, (self, new), {})

    def transpose(self, *axes: Any) -> Any:
        order = axes[0] if len(axes) == 1 else axes or None
        order = range(self.ndim)[::-1] if order is None else np.atleast_1d(order).tolist()
        return self.handle(transpose, (self, tuple(order)), {}) if self.ndim else self

    @property
    def T(self) -> Any:
        return self.transpose()

    @property
    def mT(self) -> Any:
        return self.transpose(*range(self.ndim - 2), -1, -2)

    def astype(self, dtype: Any, copy: bool = True) -> Any:
        if self.dtype != dtype:
            return self.handle(astype, (self, np.dtype(dtype)), {})
        return self.snapshot() if copy else self

    def flatten(self) -> Any:
        return self.reshape(-1).copy()


def _operate(function: Function, facade: ArrayFacade, *operands: Any) -> Any:
    if any(isinstance(operand, Operand) for operand in operands):
        return NotImplemented
    return facade.handle(function, operands, {})


def _operate_in_place(function: Function, facade: ArrayFacade, other: Any) -> Any:
    new = _operate(function, facade, facade, other)
    if new is NotImplemented or type(facade.example) is not np.ndarray:
        return new
    if new.shape != facade.shape or not np.can_cast(new.dtype, facade.dtype, "same_kind"):
        facade.refuse("Writing into an ndarray")
    facade.become(new.astype(facade.dtype, copy=False))
    return facade


def _define_operator(function: Function, ufunc: np.ufunc) -> None:
    name = function.__name__.rstrip("_")
    setattr(ArrayFacade, f"__{name}__", lambda self, *others: _operate(function, self, self, *others))
    if ufunc.nin == 2 and name not in ("lt", "le", "gt", "ge", "eq", "ne"):
        setattr(ArrayFacade, f"__r{name}__", lambda self, other: _operate(function, self, other, self))
        setattr(ArrayFacade, f"__i{name}__", lambda self, other: _operate_in_place(function, self, other))


for _function, (_, _ufunc) in OPERATORS.items():
    _define_operator(_function, _ufunc)
