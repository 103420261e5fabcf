"""A kernel: loop nests, small products and checks, one after another in a numba function."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import llvmlite.binding
import numba
import numpy as np
import scipy.linalg.cython_blas  # noqa: F401  # The products' BLAS. Without it, this import must fail too.
from llvmlite import ir
from numba.core import cgutils
from numba.extending import get_cython_function_address, intrinsic

from minigrad.compiler.native.loops import INDEX, Access, Loop, LoopWriter, numba_type


class Pointer(NamedTuple):
    """Where a kernel finds an array. The homes are described in memory.py."""

    home: str  # "arena", "old", "new" or "argument"
    at: int  # An offset in bytes for the arena, and otherwise a position.
    dtype: Any


class Factor(NamedTuple):
    pointer: Pointer
    offset: int
    is_transposed: bool


class Gemm(NamedTuple):
    rows: int
    inner: int
    columns: int
    left: Factor
    right: Factor
    out: Pointer


class Require(NamedTuple):
    """The kernel returns False unless this boolean is True."""

    pointer: Pointer


@functools.lru_cache(maxsize=256)
def build(
    work: tuple[Loop | Gemm | Require, ...], arrays: tuple[tuple[Any, int], ...], numbers: tuple[Pointer, ...]
) -> Any:
    """`kernel(arena, old, new, *arrays, *numbers)`, for each array's dtype and rank, and each number's place."""
    array_types = [(np.uint8, 1), (np.intp, 1), (np.intp, 1), *arrays]
    types = [numba.types.Array(numba_type(dtype), ndim, "C") for dtype, ndim in array_types]
    types += [numba_type(pointer.dtype) for pointer in numbers]

    def generate(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
        values = cgutils.unpack_tuple(builder, packed[0])
        structures = zip(types, values[: len(array_types)])
        writer = _Writer(
            context, builder, [context.make_array(kind)(context, builder, v).data for kind, v in structures]
        )
        for pointer, value in zip(numbers, values[len(array_types) :]):
            context.pack_value(builder, numba_type(pointer.dtype), value, writer.address(pointer))
        passed = cgutils.true_bit
        for item in work:
            if isinstance(item, Require):
                passed = builder.and_(
                    passed, context.unpack_value(builder, numba.boolean, writer.address(item.pointer))
                )
            elif isinstance(item, Gemm):
                writer.gemm(item)
            else:
                writer.loop(item)
        return passed

    scope = {"body": intrinsic(lambda typing_context, packed: (numba.boolean(packed), generate))}
    parameters = ", ".join(f"p{i}" for i in range(len(types)))
    exec(f"def kernel({parameters}): return body(({parameters}))", scope)
    compiled = numba.njit(tuple(types), error_model="numpy", _nrt=False, no_cfunc_wrapper=True)(scope["kernel"])
    # The replay has checked every type, so it can skip numba's dispatch.
    return compiled.overloads[tuple(types)].entry_point


class _Writer:
    def __init__(self, context: Any, builder: Any, data: list[Any]) -> None:
        self.context, self.builder = context, builder
        self.arena, old, new, *self.arguments = data
        self.tables = {"old": old, "new": new}
        self.functions: dict[Loop, Any] = {}

    def address(self, pointer: Pointer, offset: int = 0) -> Any:
        builder, kind = self.builder, self.context.get_data_type(numba_type(pointer.dtype)).as_pointer()
        if pointer.home in self.tables:
            start = builder.inttoptr(builder.load(builder.gep(self.tables[pointer.home], [INDEX(pointer.at)])), kind)
        elif pointer.home == "arena":
            start = builder.bitcast(builder.gep(self.arena, [INDEX(pointer.at)]), kind)
        else:
            start = builder.bitcast(self.arguments[pointer.at], kind)
        return builder.gep(start, [INDEX(offset)]) if offset else start

    def gemm(self, gemm: Gemm) -> None:
        """BLAS is column-major, so it is asked for the transposed product, with the factors swapped."""
        builder, name = self.builder, "sgemm" if gemm.out.dtype == np.float32 else "dgemm"
        llvmlite.binding.add_symbol(f"minigrad_{name}", get_cython_function_address("scipy.linalg.cython_blas", name))
        kinds = {str: ir.IntType(8), int: ir.IntType(32), float: self.context.get_data_type(numba_type(gemm.out.dtype))}

        def by_reference(value: Any) -> Any:
            return cgutils.alloca_once_value(builder, kinds[type(value)](ord(value) if type(value) is str else value))

        a, b = gemm.left, gemm.right
        arguments: list[Any] = [
            *("NT"[b.is_transposed], "NT"[a.is_transposed], gemm.columns, gemm.rows, gemm.inner, 1.0),
            *(self.address(b.pointer, b.offset), gemm.inner if b.is_transposed else gemm.columns),
            *(self.address(a.pointer, a.offset), gemm.rows if a.is_transposed else gemm.inner),
            *(0.0, self.address(gemm.out), gemm.columns),
        ]
        arguments = [each if isinstance(each, ir.Value) else by_reference(each) for each in arguments]
        kind = ir.FunctionType(ir.VoidType(), [each.type for each in arguments])
        builder.call(cgutils.get_or_insert_function(builder.module, kind, f"minigrad_{name}"), arguments)

    def loop(self, loop: Loop) -> None:
        """Each nest is a function whose arrays are known not to overlap, so it vectorises with no checks."""
        starts: dict[Pointer, int] = {}  # Passing these in lets nests that differ only by them share a function.
        for access in loop.accesses:
            starts.setdefault(access.array, access.offset)
        pointers, addresses = list(starts), [self.address(*start) for start in starts.items()]
        relative = [Access(pointers.index(a.array), a.offset - starts[a.array], a.strides) for a in loop.accesses]
        pattern = loop.with_accesses(relative)
        if pattern not in self.functions:
            kind = ir.FunctionType(ir.VoidType(), [address.type for address in addresses])
            self.functions[pattern] = function = ir.Function(self.builder.module, kind, f"loop{len(self.functions)}")
            function.linkage = "internal"
            function.attributes.add("noinline" if loop.sizes else "alwaysinline")
            for argument in function.args:
                argument.add_attribute("noalias")
            LoopWriter(self.context, function).write(pattern)
        self.builder.call(self.functions[pattern], addresses)
