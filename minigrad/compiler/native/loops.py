"""A loop nest, and its machine code.

Loops are written with numba's code generator rather than as Python source. That skips type inference, which would
take several times as long and would promote float32. Each ufunc's scalar form is numba's own.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.np import ufunc_db

from minigrad.arrays import Shape
from minigrad.compiler.native import elementary

_CHEAP = {np.add, np.subtract, np.multiply, np.negative, np.positive, np.absolute, np.square, np.maximum, np.minimum}
_CHEAP |= {np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal, np.isfinite, np.isnan}
_CHEAP |= {np.logical_and, np.logical_or, np.logical_not, np.bitwise_and, np.bitwise_or, np.invert}
_CHEAP_FOR_FLOATS = {np.divide, np.reciprocal, np.sqrt, np.sign, np.floor, np.ceil, *elementary.FORMS}
# A loop calls the C library for each element of these, while NumPy has vector code.
_COSTLY = {np.log, np.log1p, np.expm1, np.sin, np.cos}
_FEW = 128

# From this length on, a row is worth vectorising by itself. Shorter ones are unrolled, and vectorised across rows.
_LONG_ROW = 16

# How many terms a sum adds up in plain arithmetic.
_BLOCK = 256

INDEX = ir.IntType(64)


class Access(NamedTuple):
    """Where a loop nest finds each element of an array."""

    array: Any
    offset: int
    strides: Shape


class Statement(NamedTuple):
    kind: str  # "constant", "load", "cast", "call", "store" or "reduce"
    dtype: Any
    inputs: tuple[int, ...] = ()  # Earlier statements, by position.
    access: Access | None = None
    function: Any = None
    text: str = ""  # A constant, as text because 0.0 == -0.0 and loops are cached.


class Loop(NamedTuple):
    sizes: Shape
    statements: tuple[Statement, ...]

    @property
    def accesses(self) -> list[Access]:
        return [statement.access for statement in self.statements if statement.access]

    def with_accesses(self, accesses: Sequence[Access]) -> Loop:
        new = iter(accesses)
        return Loop(self.sizes, tuple(s._replace(access=next(new)) if s.access else s for s in self.statements))


def numba_type(dtype: Any) -> Any:
    return numba.from_dtype(np.dtype(dtype))


def _scalar_form(ufunc: np.ufunc, dtypes: Any) -> Any:
    codes = "".join(np.dtype(dtype.str).char for dtype in dtypes)
    return ufunc_db.get_ufunc_info(ufunc).get(f"{codes[:-1]}->{codes[-1]}")


def is_worth_a_loop(ufunc: np.ufunc, dtypes: Any, size: int) -> bool:
    for_floats = ufunc in _CHEAP_FOR_FLOATS or (ufunc in _COSTLY and size <= _FEW)
    is_known = ufunc in _CHEAP or (for_floats and dtypes[0].kind == "f")
    return is_known and np.float16 not in dtypes and _scalar_form(ufunc, dtypes) is not None


class LoopWriter:
    """Fills in a function that takes the arrays of a loop nest, which its accesses give by position."""

    def __init__(self, context: Any, function: Any) -> None:
        self.context, self.arrays = context, function.args
        self.builder = ir.IRBuilder(function.append_basic_block())
        self.indices: list[Any] = []
        self.values: list[tuple[Any, Any]] = []  # Of each statement so far, with its dtype.

    def write(self, loop: Loop) -> None:
        last, outer = loop.statements[-1], len(loop.sizes)
        if last.kind == "reduce" and last.dtype.kind == "f" and last.access:
            while outer and not last.access.strides[outer - 1]:
                outer -= 1
        with self._nested(loop.sizes[:outer]):
            if outer == len(loop.sizes):
                self._statements(loop.statements)
            elif last.function is np.add and math.prod(loop.sizes[outer:]) > _BLOCK:
                self._value(last, [(self._long_sum(loop, loop.sizes[outer:]), last.dtype)])
            else:
                self._value(last, [(self._reduced(loop, self._nested(loop.sizes[outer:])), last.dtype)])
        self.builder.ret_void()

    @contextlib.contextmanager
    def _nested(self, sizes: Shape) -> Iterator[None]:
        with contextlib.ExitStack() as loops:
            for size in sizes:
                loops.enter_context(self._axis(INDEX(0), INDEX(size), may_unroll=size < _LONG_ROW))
            yield

    @contextlib.contextmanager
    def _axis(self, start: Any, count: Any, may_unroll: bool) -> Iterator[None]:
        builder = self.builder
        with cgutils.for_range(builder, count) as counter:
            self.indices.append(builder.add(start, counter.index))
            yield
            end = builder.block
        if not may_unroll:
            hint = builder.module.add_metadata([ir.MetaDataString(builder.module, "llvm.loop.unroll.disable")])
            itself = builder.module.add_metadata([ir.MetaDataString(builder.module, str(len(builder.module.metadata)))])
            itself.operands = (itself, hint)  # LLVM knows a loop's hints by their pointing at themselves.
            end.terminator.set_metadata("llvm.loop", itself)

    def _statements(self, statements: Sequence[Statement]) -> None:
        for statement in statements:
            inputs = [self.values[position] for position in statement.inputs]
            self.values.append((self._value(statement, inputs), statement.dtype))

    def _value(self, statement: Statement, inputs: list[tuple[Any, Any]]) -> Any:
        dtype, values = statement.dtype, [value for value, _ in inputs]
        match statement.kind:
            case "constant":
                number = statement.text == "True" if dtype.kind == "b" else dtype.type(statement.text).item()
                return self.context.get_constant(numba_type(dtype), number)
            case "load":
                return self.context.unpack_value(self.builder, numba_type(dtype), self._element(statement.access))
            case "cast":
                return self._cast(*inputs[0], dtype)
            case "call":
                return self._call(statement.function, values, [each for _, each in inputs] + [dtype])
            case "reduce":
                so_far = self._value(statement._replace(kind="load"), [])
                values = [self._combined(statement.function, so_far, values[0], dtype)]
        return self.context.pack_value(self.builder, numba_type(dtype), values[0], self._element(statement.access))

    def _reduced(self, loop: Loop, axes: contextlib.AbstractContextManager[None]) -> Any:
        """Combine floats over the innermost axes, in a register and in a form that vectorises."""
        *statements, last = loop.statements
        builder, ufunc, dtype, start = self.builder, last.function, last.dtype, last.function.identity
        is_ordering = ufunc in (np.maximum, np.minimum)
        if is_ordering:
            dtype = np.dtype(f"i{last.dtype.itemsize}")
            start, nan = (np.iinfo(dtype).min, np.iinfo(dtype).max)[:: 1 if ufunc is np.maximum else -1]
        running = cgutils.alloca_once_value(builder, self.context.get_constant(numba_type(dtype), start))
        with axes:
            self._statements(statements)
            term = value = self.values[last.inputs[0]][0]
            if is_ordering:
                key = _order_key(builder, builder.bitcast(value, running.type.pointee))
                term = builder.select(builder.fcmp_unordered("uno", value, value), key.type(nan), key)
            builder.store(self._combined(ufunc, builder.load(running), term, dtype), running)
        result = builder.load(running)
        return builder.bitcast(_order_key(builder, result), value.type) if is_ordering else result

    def _long_sum(self, loop: Loop, sizes: Shape) -> Any:
        """Add up short blocks, then add their totals without rounding, so that no digits depend on vector width."""
        builder, dtype, length = self.builder, loop.statements[-1].dtype, sizes[-1]
        total, lost = (cgutils.alloca_once_value(builder, ir.DoubleType()(0)) for _ in range(2))
        with self._nested(sizes[:-1]), cgutils.for_range(builder, INDEX(-(-length // _BLOCK))) as block:
            start = builder.mul(block.index, INDEX(_BLOCK))
            left = builder.sub(INDEX(length), start)
            count = builder.select(builder.icmp_signed("<", left, INDEX(_BLOCK)), left, INDEX(_BLOCK))
            part = self._reduced(loop, self._axis(start, count, may_unroll=length < _LONG_ROW))
            rounded, error = _two_sum(builder, builder.load(total), self._cast(part, dtype, float))
            builder.store(rounded, total)
            builder.store(builder.fadd(builder.load(lost), error), lost)
        rounded, error = builder.load(total), builder.load(lost)
        has_overflowed = builder.fcmp_unordered("uno", error, error)  # An infinite total makes the error NaN.
        return self._cast(builder.select(has_overflowed, rounded, builder.fadd(rounded, error)), float, dtype)

    def _element(self, access: Any) -> Any:
        position = INDEX(access.offset)
        for index, stride in zip(self.indices, access.strides):
            if stride:
                position = self.builder.add(position, self.builder.mul(index, INDEX(stride)))
        return self.builder.gep(self.arrays[access.array], [position], inbounds=True)

    def _cast(self, value: Any, old: Any, new: Any) -> Any:
        return self.context.cast(self.builder, value, numba_type(old), numba_type(new))

    def _call(self, function: Any, values: list[Any], dtypes: list[Any]) -> Any:
        """`dtypes` has those of the values, and then that of the result."""
        if function is np.where:
            return self.builder.select(*values)
        if function in elementary.FORMS:
            return elementary.FORMS[function](self.builder, values[0], dtypes[0])
        signature = numba_type(dtypes[-1])(*map(numba_type, dtypes[:-1]))
        return _scalar_form(function, dtypes)(self.context, self.builder, signature, values)

    def _combined(self, ufunc: np.ufunc, a: Any, b: Any, dtype: Any) -> Any:
        if ufunc is np.add and dtype.kind == "f":  # Free to reorder, and nothing more: NaN checks must survive.
            return self.builder.fadd(a, b, flags=["reassoc"])
        return self._call(ufunc, [a, b], [dtype] * 3)


def _two_sum(builder: Any, a: Any, b: Any) -> tuple[Any, Any]:
    """a + b as it rounds, and exactly what the rounding dropped."""
    rounded = builder.fadd(a, b)
    kept_of_b = builder.fsub(rounded, a)
    kept_of_a = builder.fsub(rounded, kept_of_b)
    return rounded, builder.fadd(builder.fsub(a, kept_of_a), builder.fsub(b, kept_of_b))


def _order_key(builder: Any, bits: Any) -> Any:
    """From a float's bits to an integer that sorts as the float does, and back. The extreme integers are NaNs."""
    sign = builder.ashr(bits, bits.type(bits.type.width - 1))
    return builder.xor(bits, builder.lshr(sign, bits.type(1)))
