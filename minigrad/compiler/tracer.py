"""Tracer: a stand-in for an array that writes down each NumPy call made on it.

It carries this call's real value along, so NumPy itself works out every shape and dtype.
"""

from __future__ import annotations

import operator
import sys
import traceback
from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from types import FrameType
from typing import Any, NoReturn

import numpy as np

from minigrad.arrays import Array, read_only
from minigrad.autograd.numpy_api import WRITERS
from minigrad.autograd.tensor import Tensor
from minigrad.compiler import program
from minigrad.compiler.program import OPERATORS, VIEWS, Instruction, Variable, check, draw, leaves, mapped
from minigrad.errors import CompileError, UnknownValueError
from minigrad.ops.index import masked
from minigrad.ops.op import Function, Op, Operand, Settings
from minigrad.randomness import drawing_from, generator

_ABOUT_SHAPES = {np.shape, np.ndim, np.size, np.result_type, np.iscomplexobj, np.isrealobj, np.may_share_memory}
_LIKE = {np.zeros_like, np.ones_like, np.empty_like}
_METHODS = {"sum", "mean", "prod", "max", "min", "var", "std", "any", "all", "argmax", "argmin", "argsort", "cumsum"}
_METHODS |= {"ravel", "squeeze", "swapaxes", "dot", "clip", "round", "take", "repeat", "trace", "diagonal"}
_REWRITES = {
    "Conversion to an ndarray": "Leave out np.asarray and .numpy(). To index an array with it, make that a Tensor.",
    "Writing into an ndarray": "Write `a = a + x` rather than `a += x`, or work on a Tensor.",
    "Assignment into an ndarray": "Assign into a Tensor instead.",
}
_FIXED_SHAPE = {*OPERATORS, *VIEWS, program.astype, check, draw, np.count_nonzero, np.stack, np.concatenate, np.clip}


class Trace:
    """The instructions so far."""

    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self.generator = generator()
        # Errors that no op recovered from. If the function returns all the same, it caught one and took a detour.
        self.errors: list[tuple[int, Exception]] = []
        self._draws: list[tuple[Instruction, list[FrameType]]] = []
        self._error_handling: Any = np.geterr()
        self._variables = 0
        self._seen: dict[Hashable, tuple[Variable, Any]] = {}

    def variable(self, example: Any, prefix: str = "v") -> Variable:
        self._variables += 1
        return Variable(f"{prefix}{self._variables}", example)

    def record(self, function: Function, args: Sequence[Any], options: Settings, *, fixed_shape: bool = False) -> Any:
        """Make the call on the real values, write it down, and return Tracers for its results."""
        args, options = mapped(_without_tensor, (args, options))
        tracers: list[Tracer] = leaves((args, options), Tracer)
        if any(tracer.trace is not self for tracer in tracers):
            raise CompileError("A value from an earlier trace was kept. Return results rather than storing them.")
        symbolic = mapped(_as_written, (tuple(args), options))
        fixed_shape |= function in _FIXED_SHAPE or isinstance(getattr(function, "__self__", function), np.ufunc)
        fixed_shape &= all(tracer.variable.is_array or tracer.variable.weak for tracer in tracers)
        is_pure = function is not draw and (fixed_shape or getattr(function, "__module__", "").startswith("numpy"))
        key = (function, repr(mapped(_identity, symbolic))) if is_pure else object()
        if key not in self._seen:
            value = self._really_call(function, args, options)
            is_view = any(_overlap(value, tracer.value) for tracer in tracers)
            out = self.variable(value)
            self.instructions.append(Instruction(function, symbolic[0], symbolic[1], out, is_view, not fixed_shape))
            self._seen[key] = out, value
            if function is draw:
                callers = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
                self._draws.append((self.instructions[-1], callers))
        return self._traced(*self._seen[key], tracers)

    def _really_call(self, function: Function, args: Sequence[Any], options: Settings) -> Any:
        if any(mode == "raise" != self._error_handling[kind] for kind, mode in np.geterr().items()):
            raise CompileError("A program cannot raise on floating-point errors. Put np.errstate around the call.")
        args, options = mapped(lambda arg: read_only(arg.value) if type(arg) is Tracer else arg, (args, options))
        try:
            with drawing_from(self.generator):
                return function(*args, **options)
        except Exception as error:
            self.fail(error)

    def forget_values(self) -> None:
        """A program outlives its trace, and must not keep every intermediate array of that one call alive."""
        self._seen, self._draws, self.errors = {}, [], []

    def fail(self, error: Exception) -> NoReturn:
        self.errors.append((len(self.instructions), error))
        raise error

    def forget_attempt(self, error: Exception) -> None:
        """A function failed part-way and will be called whole, so what it drew must not be drawn twice."""
        self.errors = [each for each in self.errors if each[0] < len(self.instructions)]
        failed = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][1:]
        abandoned = [instruction for instruction, frames in self._draws if any(frame in failed for frame in frames)]
        for instruction in abandoned:
            instruction.function, instruction.args, instruction.options = np.zeros, (instruction.out.shape,), {}

    def _traced(self, variable: Variable, value: Any, sources: list[Tracer]) -> Any:
        if variable.weak or variable.is_array:
            result = Tracer(self, variable, value)
            for source in sources:
                if _overlap(value, source.value):
                    result.is_shared = source.is_shared = True
            return result
        if isinstance(value, tuple | list | dict):
            whole = Tracer(self, variable, value)
            keys = value if isinstance(value, dict) else range(len(value))
            items = [self.record(operator.getitem, (whole, key), {}) for key in keys]
            self.record(check, (self.record(has_keys, (whole, list(keys)), {}),), {})
            if isinstance(value, dict):
                return dict(zip(value, items))
            return getattr(type(value), "_make", type(value))(items)
        if value is None:
            self.record(check, (self.record(operator.is_, (Tracer(self, variable, value), None), {}),), {})
            return None
        raise UnknownValueError(f"A call returned a {type(value).__name__}, and only arrays can be traced.")


def _overlap(a: Any, b: Any) -> bool:
    if type(a) is np.ndarray and a.base is None:  # The usual case: a result in memory of its own.
        return a is b or (type(b) is not np.ndarray and any(a is item for item in leaves(b)))
    return any(np.may_share_memory(x, y) for x in leaves(a, np.ndarray) for y in leaves(b, np.ndarray))


def has_keys(container: Any, keys: list[Any]) -> bool:
    return list(container if isinstance(container, dict) else range(len(container))) == keys


def _as_written(argument: Any) -> Any:
    if type(argument) is Tracer:
        return argument.variable
    return np.array(argument) if isinstance(argument, np.ndarray) else argument  # The caller may go on to change it.


def _identity(argument: Any) -> Any:
    """Equal for arguments that are interchangeable."""
    if type(argument) is np.ndarray and argument.size <= 64:
        return argument.dtype.str, argument.shape, argument.tobytes()
    is_plain = argument is None or isinstance(argument, int | float | str | np.generic | np.dtype | type)
    return (type(argument), argument) if is_plain else id(argument)


class RecordingGenerator:
    """What `mg.generator()` returns while tracing. Each draw becomes an instruction."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace

    def __getattr__(self, method: str) -> Function:
        if method in ("bit_generator", "spawn", "shuffle", "bytes"):
            raise CompileError(f"generator().{method} cannot be compiled. Seed outside, and shuffle by permutation.")
        return lambda *args, **options: self._trace.record(draw, (method, *args), options)


class Tracer(Operand):
    __slots__ = ("is_shared", "trace", "value", "variable")
    __hash__ = None  # type: ignore[assignment]
    __pandas_priority__ = 5000
    base = None

    def __init__(self, trace: Trace, variable: Variable, value: Any, is_shared: bool = False) -> None:
        self.trace, self.variable, self.value = trace, variable, value
        self.is_shared = is_shared  # With the caller or with a view, so that `+=` on it would show elsewhere.

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance` answers as it would for the real value."""
        return type(self.value)

    def __getattr__(self, name: str) -> Any:
        if name in ("shape", "dtype", "ndim", "size", "itemsize", "nbytes"):
            return getattr(self.value, name)
        if name in _METHODS:
            return partial(getattr(np, name), self)
        if name.startswith("__") or not hasattr(self.value, name):
            raise AttributeError(f"{type(self.value).__name__!r} object has no attribute {name!r}")
        self._unknown(f".{name}")

    def _unknown(self, action: str) -> NoReturn:
        rewrite = _REWRITES.get(action, "Return the value and read it outside, or choose with np.where.")
        message = f"{action} needs the numbers in an array, which change from call to call. {rewrite}"
        self.trace.fail(UnknownValueError(message, self))

    def __array__(self, *args: Any, **options: Any) -> NoReturn:
        self._unknown("Conversion to an ndarray")

    def __bool__(self) -> NoReturn:
        self._unknown("A condition")

    def __float__(self, *args: Any) -> NoReturn:
        self._unknown("Conversion to a Python number or to text")

    __int__ = __index__ = __complex__ = __format__ = __str__ = __round__ = __float__

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        self._unknown("Assignment into an ndarray")

    def __repr__(self) -> str:
        return f"<traced {self.variable.dtype}{list(self.variable.shape)}>"

    # As an Operand.

    def _plain(self) -> Array:
        """A snapshot: a later `+=` on this Tracer must not show in a Tensor made from it."""
        if self.variable.weak:
            return self.trace.record(np.asarray, (self,), {}, fixed_shape=True)
        return Tracer(self.trace, self.variable, self.value, is_shared=True)

    def _holds(self) -> bool:
        self.trace.record(check, (self,), {})
        return True

    def _apply(self, op: Op, args: Sequence[Any], settings: Settings) -> Any:
        for arg in args:
            if isinstance(arg, Tensor):
                return arg._apply(op, args, settings)
        return op.run(args, settings)

    def call(self, function: Function, args: Sequence[Any], options: Settings, error: Exception | None = None) -> Any:
        """Record a function that reads values as one instruction, to be run as it is."""
        if function is masked.forward:
            self._unknown("Indexing with a mask")
        if leaves(args, Tensor):
            self._unknown("A rule that is differentiated again")
        if error is not None:
            self.trace.forget_attempt(error)
        is_our_op = getattr(function, "__module__", "").startswith("minigrad.ops")
        return self.trace.record(function, args, options, fixed_shape=is_our_op)

    # As an ndarray.

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **options: Any) -> Any:
        if any(isinstance(arg, Tensor) for arg in args):
            return NotImplemented
        if method == "at" or "out" in options:
            self._unknown("Writing into an ndarray")
        return self.trace.record(ufunc if method == "__call__" else getattr(ufunc, method), args, options)

    def __array_function__(self, function: Function, types: Any, args: Any, options: Settings) -> Any:
        if leaves((args, options), Tensor):
            return NotImplemented
        if function in _ABOUT_SHAPES or function in _LIKE:
            return function(*mapped(lambda a: a.value if type(a) is Tracer else a, args), **options)
        if options.get("out") is not None or function in WRITERS:
            self._unknown("Writing into an ndarray")
        if function is np.count_nonzero and len(args) == 1 and not options:
            return self.trace.record(np.add.reduce, (args[0].astype(bool), None), {})
        return self.trace.record(function, args, options, fixed_shape=function is np.where and len(args) == 3)

    def __len__(self) -> int:
        return len(self.value)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        index = mapped(_without_tensor, index)
        if any(part.variable.dtype == bool for part in leaves(index, Tracer)):
            self._unknown("Indexing with a mask")
        if leaves([part for part in (index if type(index) is tuple else [index]) if type(part) is slice], Tracer):
            self._unknown("A slice's bound")
        return self.trace.record(operator.getitem, (self, index), {})

    def reshape(self, *shape: Any) -> Any:
        new = self.value.reshape(*shape).shape
        return self if new == self.shape else self.trace.record(program.reshape, (self, new), {})

    def transpose(self, *axes: Any) -> Any:
        order = (axes[0] if len(axes) == 1 else axes) or range(self.ndim)[::-1]
        return (
            self.trace.record(program.transpose, (self, tuple(np.atleast_1d(order).tolist())), {})
            if self.ndim
            else self
        )

    @property
    def T(self) -> Any:
        return self.transpose()

    @property
    def mT(self) -> Any:
        return self.transpose(*range(self.ndim - 2), -1, -2)

    def astype(self, dtype: Any, copy: bool = True) -> Any:
        if self.dtype != dtype:
            return self.trace.record(program.astype, (self, np.dtype(dtype)), {})
        return self.copy() if copy else self

    def copy(self) -> Tracer:
        return Tracer(self.trace, self.variable, self.value)

    def flatten(self) -> Any:
        return self.copy().reshape(-1).copy()


def _without_tensor(value: Any) -> Any:
    return value._data if isinstance(value, Tensor) else value


def _operate(function: Function, *operands: Any) -> Any:
    if any(isinstance(operand, Tensor) for operand in operands):
        return NotImplemented
    first, last = operands[0], operands[-1]
    if function is operator.pow and type(last) is int and last == 2 and first.variable.dtype.kind == "f":
        function, operands = operator.mul, (first, first)
    return (first if type(first) is Tracer else last).trace.record(function, operands, {})


def _operate_in_place(function: Function, tracer: Tracer, other: Any) -> Any:
    """Variables never change, so the Tracer moves on to a new one."""
    new = _operate(function, tracer, other)
    if new is NotImplemented or type(tracer.value) is not np.ndarray:
        return new
    if tracer.is_shared or new.shape != tracer.shape or not np.can_cast(new.dtype, tracer.dtype, "same_kind"):
        tracer._unknown("Writing into an ndarray")
    new = new.astype(tracer.dtype)
    tracer.variable, tracer.value = new.variable, np.asarray(new.value)
    return tracer


def _define_operator(function: Function, ufunc: np.ufunc) -> None:
    name = function.__name__.rstrip("_")
    setattr(Tracer, f"__{name}__", lambda *operands: _operate(function, *operands))
    if ufunc.nin == 2 and name not in ("lt", "le", "gt", "ge", "eq", "ne"):
        setattr(Tracer, f"__r{name}__", lambda self, other: _operate(function, other, self))
        setattr(Tracer, f"__i{name}__", lambda self, other: _operate_in_place(function, self, other))


for _function, (_, _ufunc) in OPERATORS.items():
    _define_operator(_function, _ufunc)
