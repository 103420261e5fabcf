"""Rewriting instructions as the tasks that a kernel can do. Whatever does not fit stays a NumPy call."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from minigrad import tree
from minigrad.arrays import FLOATS, Function, Shape
from minigrad.compiler.native import ufuncs
from minigrad.compiler.native.code import BOOL, INDEX
from minigrad.compiler.native.layout import Layout, as_view, indexed_view, is_supported_index
from minigrad.compiler.native.tasks import InPython, Map, Product, Reduce, Repeat, Require, Store, Task
from minigrad.compiler.program import VIEWS, Instruction, Program, Variable, check
from minigrad.ops import index
from minigrad.ops.elementwise import keep
from minigrad.ops.shape import along, end_to_end
from minigrad.ops.sums import LONG_SUM
from minigrad.transforms import facade

# Past this many multiplications, or for a matrix times a vector past this many, NumPy's BLAS is quicker.
_SMALL_PRODUCT, _SMALL_MATRIX = 10_000_000, 1 << 16
_LONG_INNER = 256
_VIEWS = {*VIEWS, np.diagonal, np.squeeze, np.expand_dims, np.atleast_1d, np.atleast_2d, np.atleast_3d}
_REDUCTIONS = (np.add, np.multiply, np.maximum, np.minimum)
_ON_NUMBERS = (operator.add, operator.sub, operator.mul, operator.neg, operator.truediv, operator.pow)


class Unsupported(Exception):
    """A kernel cannot do this instruction."""


def _needs(condition: Any) -> None:
    if not condition:
        raise Unsupported


class Lowering:
    """The tasks for a program, or for the body of a loop, which uses the `captured` variables of an `outer` one."""

    def __init__(
        self,
        instructions: Sequence[Instruction],
        layout: Layout,
        outer: Lowering | None = None,
        captured: Collection[Variable] = (),
    ) -> None:
        self.layout, self._outer, self._captured = layout, outer, captured
        self.tasks: list[Task] = []
        self._made: dict[tuple[Any, ...], Variable] = {}
        self._items: dict[Variable, dict[int, Variable]] = {}  # The variables that unpack each loop's results.
        for each in instructions:
            if each.step:
                self._items[each.out] = {}
            elif self._unpacks_a_loop(each):
                self._items[each.args[0]][each.args[1]] = each.out
        for each in instructions:
            try:
                self._lower(each)
            except Unsupported:
                self._items.pop(each.out, None)
                self.tasks.append(InPython(each.out, each.variables, each))

    def _unpacks_a_loop(self, each: Instruction) -> bool:
        return each.function is operator.getitem and type(each.args[0]) is Variable and each.args[0] in self._items

    def _lower(self, instruction: Instruction) -> None:
        function, args, options, out = instruction.function, instruction.args, instruction.options, instruction.out
        if self._unpacks_a_loop(instruction):
            return
        if instruction.step:
            return self._loop(self._items[out], instruction.origin, *args)
        if function is np.concatenate and type(args[0]) in (list, tuple):
            args = [piece for piece in args[0] if getattr(piece, "size", 1)], *args[1:]  # Without the empty ones.
        _needs(all(map(_is_native, [out, *tree.leaves((args, options), Variable | np.ndarray | np.generic)])))
        if function is check:
            self.tasks.append(Require([self._map(None, args[0], dtype=BOOL)]))
        elif out.weak:
            self._on_numbers(instruction)
        elif function is operator.getitem and type(args[0]) is Variable:
            self._getitem(instruction, args[1] if type(args[1]) is tuple else (args[1],))
        elif function is index.getitem.forward:
            self._map(None, self._indexed(self.layout.variable(args[0]), options["index"]), out=out)
        elif function in _VIEWS:
            self._view(instruction)
        elif function in (operator.matmul, np.matmul) and not options:
            self._product(out, *args)
        elif getattr(function, "__self__", None) in _REDUCTIONS and function.__name__ == "reduce":
            self._reduce(out, function.__self__, *args, **options)  # type: ignore[attr-defined]
        elif function is facade.astype and args[0].dtype in FLOATS and out.dtype.kind == "i":
            self.tasks.append(Require([self._map(np.less, self._map(np.absolute, args[0]), np.iinfo(out.dtype).max)]))
            self.tasks.append(Map(out, [args[0]], None, [out.dtype]))
        elif function is facade.astype or (function is np.asarray and len(args) == 1 and not options):
            self._map(None, args[0], out=out)
        elif function is keep.forward:
            self._map(np.where, args[1], args[0], 0, out=out)
        elif function is np.where and len(args) == 3:
            self._map(np.where, *args, out=out)
        elif function is index.scatter_add.forward:
            self._map(None, 0, out=out)
            self._write(out, args, options["indices"], is_added=True)
        elif function is index.setitem.forward:
            self._map(None, args[0], out=out)
            self._write(out, args[1:], [options["index"]])
        elif function in (np.concatenate, np.stack) and len(args) == 2 and not options:
            self._join(out, function, *args)
        else:
            self._ufunc(instruction)

    # Elementwise work.

    def _map(self, function: Any, *args: Any, out: Variable | None = None, dtype: Any = None) -> Variable:
        """The operands are cast to `dtype`, which is by default that of `out`, or else of the first."""
        dtype = np.dtype(dtype if dtype is not None else out.dtype if out else args[0].dtype)
        dtypes = [BOOL, dtype, dtype] if function is np.where else [dtype] * len(args)
        operands = list(map(self._operand, args, dtypes))
        if out is None:
            shape = np.broadcast_shapes(*[each.shape for each in operands])
            out = self.layout.new(shape, BOOL if function in (np.less, np.equal) else dtype)
        self.tasks.append(Map(out, operands, function, dtypes))
        return out

    def _operand(self, arg: Any, dtype: np.dtype[Any]) -> Variable:
        _needs(isinstance(arg, Variable | np.ndarray | np.generic | int | float))
        if type(arg) is Variable:
            # NumPy raises if a Python integer does not fit, and a float out of range has no certain integer.
            _needs(dtype.kind in "fb" or (arg.dtype.kind != "f" and (dtype == INDEX or not arg.weak)))
            return arg
        _needs(type(arg) is not int or (abs(arg) < 2**63 and np.array(arg).astype(dtype) == arg))
        with np.errstate(over="ignore", invalid="ignore"):
            values = np.asarray(arg).astype(dtype)
        bits = values.view(f"u{dtype.itemsize}")
        return self.layout.variable(values.flat[0] if (bits == bits.flat[0]).all() else values)

    def _ufunc(self, instruction: Instruction) -> None:
        ufunc, args, out = instruction.ufunc, instruction.args, instruction.out
        _needs(ufunc is not None)
        dtypes = instruction.loop_dtypes()[:-1]
        exponent = args[1] if ufunc is np.power and out.dtype in FLOATS and type(args[1]) in (int, float) else None
        if exponent == 0.5 and out.shape:  # NumPy takes a root too, which differs from a power at -inf.
            self._map(np.sqrt, args[0], out=out)
        elif ufunc is np.divide and not out.weak and isinstance(args[1], int | float) and args[1] in (1, 2, 4, 8):
            self._map(np.multiply, args[0], 1 / args[1], out=out)  # It is exact, and several times quicker.
        elif exponent in range(-8, 17) and not out.weak:
            self._map(None, self._power(self._map(None, args[0], dtype=out.dtype), int(args[1])), out=out)
        else:
            _needs(ufuncs.is_worth_a_kernel(ufunc, dtypes, out.size))
            self._map(ufunc, *args, out=out, dtype=dtypes[0])

    def _power(self, x: Variable, exponent: int) -> Any:
        """By repeated squaring."""
        if exponent < 2:
            return self._power(self._map(np.reciprocal, x), -exponent) if exponent < 0 else x if exponent else 1
        even = self._map(np.square, self._power(x, exponent // 2))
        return self._map(np.multiply, even, x) if exponent % 2 else even

    def _on_numbers(self, instruction: Instruction) -> None:
        """Python's own arithmetic, as on a step count. Where it would raise, or outgrow an int64, the kernel fails."""
        out = instruction.out
        _needs(instruction.function in _ON_NUMBERS and all(each.kind is not bool for each in instruction.variables))
        self._ufunc(instruction)
        if out.kind is int or instruction.function in (operator.truediv, operator.pow):
            size = self._map(np.absolute, self._map(instruction.ufunc, *instruction.args, dtype=float))
            self.tasks.append(Require([self._map(np.less, size, 2.0**53 if out.kind is int else math.inf)]))

    def _copy(self, source: Variable) -> Variable:
        """The same values in fresh memory, in C order."""
        return self._map(None, source)

    def _once(self, make: Callable[..., Variable], source: Variable, *settings: Any) -> Variable:
        """Make something from a variable only once, and outside every loop that it does not change in."""
        if self._outer and source in self._captured:
            return self._outer._once(make, source, *settings)
        key = (make, source, *settings)
        if key not in self._made:
            self._made[key] = make(self, source, *settings)
        return self._made[key]

    # Views and

    def _view(self, instruction: Instruction, *settings: Any) -> None:
        source, *rest = instruction.args
        _needs(type(source) is Variable and source.is_array and len(instruction.variables) == 1)

        def view_of(variable: Variable) -> Any:
            return instruction.function(self.layout.model(variable), *(settings or rest), **instruction.options)

        if not np.may_share_memory(view_of(source), self.layout.model(source)):
            source = self._once(Lowering._copy, source)
        _needs(type(view := view_of(source)) is np.ndarray)
        self.layout.view(source, view, instruction=replace(instruction, args=(source, *rest)))

    def _getitem(self, instruction: Instruction, parts: index.Index) -> None:
        if index.is_basic(parts):
            self._view(instruction, as_view(parts))
        else:
            self._map(None, self._indexed(instruction.args[0], parts), out=instruction.out)

    def _indexed(self, x: Variable, parts: index.Index) -> Variable:
        """`x[parts]` as a view, even if there are arrays of indices among the parts."""
        is_a_mask = [type(part) is np.ndarray and part.dtype == bool and part.ndim > 0 for part in parts]
        parts = tuple(each for part, is_one in zip(parts, is_a_mask) for each in (part.nonzero() if is_one else [part]))
        _needs(all(map(is_supported_index, parts)))
        return indexed_view(self.layout, x, parts, functools.partial(self._once, Lowering._positions))

    def _positions(self, indices: Variable, length: int) -> Variable:
        """Indices counted from 0. One that is out of range fails the kernel, and is made harmless until it does."""
        given = self._map(None, indices, dtype=INDEX)
        wanted = self._map(np.where, self._map(np.less, given, 0), self._map(np.add, given, length), given, dtype=INDEX)
        safe = self._map(np.minimum, self._map(np.maximum, wanted, 0), length - 1)
        self.tasks.append(Require([self._map(np.equal, safe, wanted)]))
        return safe

    def _write(self, out: Variable, values: Any, indices: Sequence[index.Index], is_added: bool = False) -> None:
        writes = []
        for value, parts in zip(values, indices):
            operand, part = self._operand(value, out.dtype), self._indexed(out, parts)
            _needs(operand.ndim <= part.ndim)
            writes += [Store(out, [operand], part, is_added)] if part.size else []
        self.tasks += writes

    def _join(self, out: Variable, function: Any, pieces: Any, axis: Any) -> None:
        _needs(type(axis) is int and type(pieces) in (list, tuple) and all(hasattr(p, "shape") for p in pieces))
        places = range(len(pieces)) if function is np.stack else end_to_end([p.shape[axis] for p in pieces])
        self._write(out, pieces, [along(axis, out.ndim, place) for place in places])

    def _expanded(self, variable: Variable, axes: Shape) -> Variable:
        return self.layout.view(variable, np.expand_dims(self.layout.model(variable), axes)) if axes else variable

    # Reductions and products.

    def _reduce(
        self, out: Variable, ufunc: np.ufunc, x: Any, axis: Any = 0, dtype: Any = None, *rest: Any, **options: Any
    ) -> None:
        _needs(not (rest or options.keys() - {"keepdims", "initial"} or tree.leaves((axis, options), Variable)))
        _needs(type(x) is Variable and out.dtype != bool)
        axes = normalize_axis_tuple(range(x.ndim) if axis is None or not x.ndim else axis, x.ndim)
        missing = axes if out.ndim < x.ndim else ()
        self._combine(out, ufunc, self._operand(x, out.dtype), missing, options.get("initial"))

    def _combine(self, out: Variable, ufunc: np.ufunc, x: Variable, missing: Shape, initial: Any = None) -> None:
        """Reduce `x` to the shape of `out`, which lacks the `missing` axes."""
        is_long = ufunc is np.add and out.dtype == np.float32 and x.size > out.size * LONG_SUM
        total = self.layout.new(out.shape, float) if is_long else out  # float32 would lose digits.
        initial = ufuncs.identity(ufunc, out.dtype) if initial is None else initial
        self.tasks.append(Reduce(total, [x], ufunc, self._expanded(total, missing), initial))
        if is_long:
            self._map(None, total, out=out)

    def _product(self, out: Variable, a: Any, b: Any) -> None:
        _needs(
            out.dtype in FLOATS and all(isinstance(x, Variable | np.ndarray) and x.dtype == out.dtype for x in (a, b))
        )
        rows, inner, columns = a.shape[-2] if a.ndim > 1 else 1, a.shape[-1], b.shape[-1] if b.ndim > 1 else 1
        if inner == 1 and min(a.ndim, b.ndim) > 1:  # An outer product is elementwise, and so can be fused.
            self._map(np.multiply, a, b, out=out)
            return
        is_by_a_vector = 1 in (rows, columns)
        _needs(rows * inner * columns <= (_SMALL_MATRIX if is_by_a_vector else _SMALL_PRODUCT))
        a, b = self.layout.variable(a), self.layout.variable(b)
        if not is_by_a_vector:
            # A tile needs the right factor's rows side by side in memory, or else both factors' long inner axes.
            are_long = inner >= _LONG_INNER and self.layout.strides(a)[-1] == self.layout.strides(b)[-2] == 1
            _needs(inner <= (32 if are_long else 4) * LONG_SUM)  # Adding more terms one by one would lose digits.
            b = b if are_long or self.layout.strides(b)[-1] == 1 else self._once(Lowering._copy, b)
            out.order = tuple(range(out.ndim))
        left = self._expanded(a, (-1,) if a.ndim > 1 else (0, -1))
        right = self._expanded(b, (-3,) if b.ndim > 1 else (0, -1))
        if is_by_a_vector:
            missing = (*[-3] * (a.ndim == 1), -2, *[-1] * (b.ndim == 1))
            self._combine(out, np.add, self._map(np.multiply, left, right), missing)
        else:
            self.tasks.append(Product(out, [left, right]))

    # Loops.

    def _loop(
        self,
        outs: dict[int, Variable],
        origin: str,
        step: Program,
        length: Any,
        is_reversed: bool,
        carry: Any,
        xs: Any,
        captured: Any,
    ) -> None:
        inputs, results = [*step.reads.values(), *step.inputs], [*step.writes.values(), *step.outputs]
        _needs(all(_is_native(x) for x in (*carry, *xs, *results, *outs.values()) if hasattr(x, "dtype")))
        layout, count = self.layout, len(carry)
        # A loop shares variables with the loop for its gradient, so each gets its own.
        names = {each: layout.renamed(each) for each in [*inputs, *(each.out for each in step.instructions)]}
        names |= zip(step.inputs[len(xs) :], captured)
        carries = [self._map(None, start, out=names[each]) for each, start in zip(inputs, carry)]

        counter = layout.renamed(Variable("turn", 0))
        rows = [self._row(names[each], x, counter) for each, x in zip(step.inputs, xs)]
        rename: Function = functools.partial(tree.mapped, lambda x: names[x] if type(x) is Variable else x)
        instructions = [
            replace(each, args=rename(each.args), options=rename(each.options), out=names[each.out])
            for each in step.instructions
        ]
        body = Lowering([*filter(None, rows), *instructions], layout, self, captured)

        results, stacks = rename(results), {i: out for i, out in outs.items() if i >= count}
        for i, stack in stacks.items():
            row = layout.view(stack, layout.model(stack)[0, ...], ((counter, layout.strides(stack)[0]),))
            body.tasks.append(Store(stack, [body._operand(results[i], stack.dtype)], row, False))
        new = {old: body._map(None, each, out=layout.new(old.shape, old.dtype)) for old, each in zip(carries, results)}
        self.tasks.append(Repeat(counter, length, is_reversed, body.tasks, new, list(stacks.values()), origin))
        for i in outs.keys() - stacks.keys():
            self._map(None, carries[i], out=outs[i])

    def _row(self, row: Variable, x: Any, counter: Variable) -> Instruction | None:
        """Make `row` stand for `x[counter]`. A Python number needs an instruction too, to become one."""
        x, view = self.layout.variable(x), self.layout.new((), row.dtype) if row.weak else row
        shift = counter, self.layout.strides(x)[0]
        in_python = Instruction(operator.getitem, (x, counter), {}, view)
        self.layout.view(x, self.layout.model(x)[0, ...], (shift,), in_python)
        return Instruction(row.kind, (view,), {}, row) if row.weak else None


def _is_native(x: Any) -> bool:
    is_numeric = type(x) is not Variable or x.is_array or x.weak
    return bool(is_numeric and x.size and x.dtype.isnative and (x.dtype.kind in "biu" or x.dtype in FLOATS))
