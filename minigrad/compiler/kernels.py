"""Turning loop nests and small products into a numba function.

The loops are written with numba's code generator rather than as Python source. That skips type inference, which
would take several times as long and would promote float32. Each ufunc's scalar form is numba's own.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Any, NamedTuple

import llvmlite.binding
import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import get_cython_function_address, intrinsic
from numba.np import ufunc_db

from minigrad.arrays import Shape
from minigrad.compiler import elementary

_CHEAP = {np.add, np.subtract, np.multiply, np.negative, np.positive, np.absolute, np.square, np.maximum, np.minimum}
_CHEAP |= {np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal, np.isfinite, np.isnan}
_CHEAP |= {np.logical_and, np.logical_or, np.logical_not, np.bitwise_and, np.bitwise_or, np.invert}
_CHEAP_FOR_FLOATS = {np.divide, np.sqrt, np.sign, np.floor, np.ceil, *elementary.FORMS}
# A loop calls the C library for each element of these, while NumPy has vector code.
_COSTLY = {np.log, np.log1p, np.expm1, np.sin, np.cos}
_FEW = 128

_INDEX, _BYTE = ir.IntType(64), ir.IntType(8)


class Pointer(NamedTuple):
    home: str  # "arena", "old", "new" or "argument"
    at: int  # An offset in bytes for the arena, and otherwise a position.
    dtype: Any


class Access(NamedTuple):
    pointer: Any  # A Pointer or, inside a loop's function, the position of its argument.
    offset: int
    strides: Shape


class Loop(NamedTuple):
    """Each statement is (kind, dtype, ...), and refers to earlier ones by position."""

    sizes: Shape
    statements: tuple[tuple[Any, ...], ...]


class Gemm(NamedTuple):
    rows: int
    inner: int
    columns: int
    left: tuple[Pointer, int, bool]  # With its offset, and whether it is stored transposed.
    right: tuple[Pointer, int, bool]
    out: Pointer


def _scalar_form(ufunc: np.ufunc, dtypes: Any) -> Any:
    codes = "".join(np.dtype(dtype.str).char for dtype in dtypes)
    return ufunc_db.get_ufunc_info(ufunc).get(f"{codes[:-1]}->{codes[-1]}")


def is_worth_a_loop(ufunc: np.ufunc, dtypes: Any, size: int) -> bool:
    for_floats = ufunc in _CHEAP_FOR_FLOATS or (ufunc in _COSTLY and size <= _FEW)
    is_known = ufunc in _CHEAP or (for_floats and dtypes[0].kind == "f")
    return is_known and np.float16 not in dtypes and _scalar_form(ufunc, dtypes) is not None


@functools.lru_cache(maxsize=256)
def build(work: tuple[Any, ...], arrays: tuple[tuple[Any, int], ...], numbers: tuple[Pointer, ...]) -> Any:
    """`kernel(arena, old, new, *arrays, *numbers)`. It returns whether each bare Pointer in `work` held True."""
    array_types = [(np.uint8, 1), (np.intp, 1), (np.intp, 1), *arrays]
    types = [numba.types.Array(_numba_type(dtype), ndim, "C") for dtype, ndim in array_types]
    types += [_numba_type(pointer.dtype) for pointer in numbers]

    def generate(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
        values = cgutils.unpack_tuple(builder, packed[0])
        data = [
            context.make_array(kind)(context, builder, value).data
            for kind, value in zip(types, values[: len(array_types)])
        ]
        writer = _Writer(context, builder, data)
        for pointer, value in zip(numbers, values[len(array_types) :]):
            context.pack_value(builder, _numba_type(pointer.dtype), value, writer.address(pointer))
        passed = cgutils.true_bit
        for item in work:
            if type(item) is Pointer:
                passed = builder.and_(passed, context.unpack_value(builder, numba.boolean, writer.address(item)))
            else:
                (writer.gemm if type(item) is Gemm else writer.loop)(item)
        return passed

    scope = {"body": intrinsic(lambda typing_context, packed: (numba.boolean(packed), generate))}
    parameters = ", ".join(f"p{i}" for i in range(len(types)))
    exec(f"def kernel({parameters}): return body(({parameters}))", scope)
    compiled = numba.njit(tuple(types), error_model="numpy", _nrt=False, no_cfunc_wrapper=True)(scope["kernel"])
    # The replay has checked every type, so it can skip numba's dispatch.
    return compiled.overloads[tuple(types)].entry_point


def _numba_type(dtype: Any) -> Any:
    return numba.from_dtype(np.dtype(dtype))


class _Writer:
    def __init__(self, context: Any, builder: Any, data: list[Any]) -> None:
        self.context, self.builder, self.data = context, builder, data
        self.functions: dict[Loop, Any] = {}

    def address(self, pointer: Pointer, offset: int = 0) -> Any:
        builder, (arena, old, new, *arguments) = self.builder, self.data
        kind = self.context.get_data_type(_numba_type(pointer.dtype)).as_pointer()
        if pointer.home in ("old", "new"):
            start = builder.inttoptr(
                builder.load(builder.gep(old if pointer.home == "old" else new, [_INDEX(pointer.at)])), kind
            )
        else:
            raw = builder.gep(arena, [_INDEX(pointer.at)]) if pointer.home == "arena" else arguments[pointer.at]
            start = builder.bitcast(raw, kind)
        return builder.gep(start, [_INDEX(offset)]) if offset else start

    def gemm(self, gemm: Gemm) -> None:
        """BLAS is column-major, so it is asked for the transposed product, with the factors swapped."""
        builder, name = self.builder, "sgemm" if gemm.out.dtype == np.float32 else "dgemm"
        llvmlite.binding.add_symbol(f"minigrad_{name}", get_cython_function_address("scipy.linalg.cython_blas", name))
        real = self.context.get_data_type(_numba_type(gemm.out.dtype))

        def by_reference(value: Any) -> Any:
            constant = (
                _BYTE(ord(value)) if type(value) is str else (real if type(value) is float else ir.IntType(32))(value)
            )
            return cgutils.alloca_once_value(builder, constant)

        (a, a_offset, a_flipped), (b, b_offset, b_flipped) = gemm.left, gemm.right
        arguments: list[Any] = [
            *("NT"[b_flipped], "NT"[a_flipped], gemm.columns, gemm.rows, gemm.inner, 1.0),
            *(self.address(b, b_offset), gemm.inner if b_flipped else gemm.columns),
            *(self.address(a, a_offset), gemm.rows if a_flipped else gemm.inner),
            *(0.0, self.address(gemm.out), gemm.columns),
        ]
        arguments = [each if isinstance(each, ir.Value) else by_reference(each) for each in arguments]
        kind = ir.FunctionType(ir.VoidType(), [each.type for each in arguments])
        builder.call(cgutils.get_or_insert_function(builder.module, kind, f"minigrad_{name}"), arguments)

    def loop(self, loop: Loop) -> None:
        """Each nest is a function whose arrays are known not to overlap, so it vectorises with no checks."""
        pointers = list(dict.fromkeys(each[2].pointer for each in loop.statements if type(each[2]) is Access))
        addresses = [self.address(pointer) for pointer in pointers]

        def numbered(part: Any) -> Any:
            return part._replace(pointer=pointers.index(part.pointer)) if type(part) is Access else part

        pattern = Loop(loop.sizes, tuple(tuple(map(numbered, statement)) for statement in loop.statements))
        if pattern not in self.functions:
            kind = ir.FunctionType(ir.VoidType(), [address.type for address in addresses])
            self.functions[pattern] = function = ir.Function(self.builder.module, kind, f"loop{len(self.functions)}")
            function.linkage = "internal"
            function.attributes.add("noinline" if loop.sizes and len(loop.statements) > 2 else "alwaysinline")
            for argument in function.args:
                argument.add_attribute("noalias")
            _LoopWriter(self.context, function, pattern)
        self.builder.call(self.functions[pattern], addresses)


class _LoopWriter:
    def __init__(self, context: Any, function: Any, loop: Loop) -> None:
        self.context, self.pointers = context, function.args
        self.builder = builder = ir.IRBuilder(function.append_basic_block())
        self.indices: list[Any] = []
        self.values: list[tuple[Any, Any]] = []
        *statements, last = loop.statements
        # A sum along the innermost axis runs in a register. A long one runs in float64, to lose no digits.
        is_running = last[0] == "reduce" and last[4] is np.add and loop.sizes and not last[2].strides[-1]
        dtype = np.dtype(float) if is_running and last[1].kind == "f" and loop.sizes[-1] > 2048 else last[1]
        with contextlib.ExitStack() as outer:
            for size in loop.sizes[:-1]:
                self.indices.append(outer.enter_context(cgutils.for_range(builder, _INDEX(size))).index)
            total = cgutils.alloca_once_value(builder, self.constant(dtype, "0")) if is_running else None
            with contextlib.ExitStack() as inner:
                for size in loop.sizes[-1:]:
                    self.indices.append(inner.enter_context(cgutils.for_range(builder, _INDEX(size))).index)
                for kind, result, *rest in statements if is_running else loop.statements:
                    self.values.append((getattr(self, kind)(result, *rest), result))
                if is_running:
                    builder.store(self.combine(np.add, dtype, builder.load(total), self.cast(dtype, last[3])), total)
            if is_running:
                self.values.append((builder.load(total), dtype))
                self.values.append((self.cast(last[1], -1), last[1]))
                self.reduce(last[1], last[2], -1, np.add)
        builder.ret_void()

    def element(self, access: Access) -> Any:
        position = _INDEX(access.offset)
        for index, stride in zip(self.indices, access.strides):
            if stride:
                position = self.builder.add(position, self.builder.mul(index, _INDEX(stride)))
        return self.builder.gep(self.pointers[access.pointer], [position], inbounds=True)

    def constant(self, dtype: Any, text: str) -> Any:
        value = float(text) if dtype.kind == "f" else text == "True" if dtype.kind == "b" else int(text)
        return self.context.get_constant(_numba_type(dtype), value)

    def load(self, dtype: Any, access: Access) -> Any:
        return self.context.unpack_value(self.builder, _numba_type(dtype), self.element(access))

    def store(self, dtype: Any, access: Access, value: int) -> None:
        self.context.pack_value(self.builder, _numba_type(dtype), self.values[value][0], self.element(access))

    def cast(self, dtype: Any, value: int) -> Any:
        return self.context.cast(self.builder, self.values[value][0], *map(_numba_type, (self.values[value][1], dtype)))

    def call(self, dtype: Any, function: Any, *operands: int) -> Any:
        values, dtypes = zip(*[self.values[operand] for operand in operands])
        return self.builder.select(*values) if function is np.where else self.apply(function, values, (*dtypes, dtype))

    def apply(self, ufunc: np.ufunc, values: Any, dtypes: Any) -> Any:
        if ufunc in elementary.FORMS:
            return elementary.FORMS[ufunc](self.builder, values[0], dtypes[0])
        signature = _numba_type(dtypes[-1])(*map(_numba_type, dtypes[:-1]))
        return _scalar_form(ufunc, dtypes)(self.context, self.builder, signature, list(values))

    def combine(self, ufunc: np.ufunc, dtype: Any, a: Any, b: Any) -> Any:
        if ufunc is np.add and dtype.kind == "f":  # Free to reorder, and nothing more: NaN checks must survive.
            return self.builder.fadd(a, b, flags=["reassoc"])
        return self.apply(ufunc, (a, b), (dtype,) * 3)

    def reduce(self, dtype: Any, access: Access, value: int, ufunc: np.ufunc) -> None:
        combined = self.combine(ufunc, dtype, self.load(dtype, access), self.values[value][0])
        self.context.pack_value(self.builder, _numba_type(dtype), combined, self.element(access))
