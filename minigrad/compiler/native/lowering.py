"""Rewriting instructions as the few things that a kernel can do. Whatever does not fit stays a NumPy call."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from minigrad import tree
from minigrad.arrays import FLOATS, Array, Shape
from minigrad.compiler import program
from minigrad.compiler.native import loops
from minigrad.compiler.program import Instruction, Variable, check
from minigrad.ops import facade
from minigrad.ops.elementwise import keep
from minigrad.ops.index import Index, is_basic, scatter_add
from minigrad.ops.shape import along, end_to_end
from minigrad.ops.sums import LONG_SUM

# Past this many multiplications BLAS may start threads, and those should be NumPy's rather than SciPy's.
_SMALL_PRODUCT = 1 << 18
_BOOL = np.dtype(bool)
_REDUCTIONS = (np.add, np.multiply, np.maximum, np.minimum)


@dataclass(eq=False)
class Map:
    """An elementwise step: a ufunc, np.where, or None for a copy. Each operand is first cast to its dtype."""

    out: Variable
    function: Any
    operands: list[Any]  # Variables and NumPy scalars.
    dtypes: list[np.dtype[Any]]


@dataclass(eq=False)
class Reduce:
    out: Variable
    function: np.ufunc
    operands: list[Any]
    axes: Shape
    initial: Any


@dataclass(eq=False)
class Assemble:
    """Each operand goes to a part of the result. Those that are `added` start from zeros, and may overlap."""

    out: Variable
    operands: list[Any]
    parts: list[Variable]  # Views of the result.
    added: bool


@dataclass(eq=False)
class Product:
    out: Variable
    operands: list[Any]


@dataclass(eq=False)
class Check:
    operands: list[Any]
    out = None


@dataclass(eq=False)
class Call:
    instruction: Instruction
    out: Variable
    operands: list[Any]


@dataclass
class Alias:
    """A view. Kernels read it straight from its root's memory, with other strides."""

    root: Variable
    instruction: Any  # What makes it in Python.


class Lowering:
    def __init__(self, instructions: list[Instruction]) -> None:
        self.steps: list[Map | Reduce | Assemble | Product | Check | Call] = []
        self.aliases: dict[Variable, Alias] = {}
        self.constants: dict[Variable, Array] = {}
        self._models: dict[Variable, Array] = {}
        self._copies: dict[Variable, Variable] = {}
        for instruction in instructions:
            count = len(self.steps)
            if not self._lowered(instruction):
                self.steps[count:] = [Call(instruction, instruction.out, instruction.variables)]

    def root(self, variable: Variable) -> Variable:
        return self.aliases[variable].root if variable in self.aliases else variable

    def offset(self, variable: Variable) -> int:
        """How many elements into its root's memory a variable starts."""
        model, root = self.model(variable), self.model(self.root(variable))
        return int((model.ctypes.data - root.ctypes.data) // model.itemsize)

    def model(self, variable: Variable) -> Array:
        """An array that is laid out as the variable will be. NumPy then does all the arithmetic on strides."""
        if variable not in self._models:
            self._models[variable] = variable.laid_out(np.empty(variable.size, variable.dtype))
        return self._models[variable]

    def is_in_c_order(self, variable: Variable) -> bool:
        return bool(self.model(variable).flags.c_contiguous)

    def copy(self, source: Variable) -> Variable:
        """The same values in fresh memory, in C order."""
        out = self._like(np.empty(source.shape, source.dtype))
        self.steps.append(Map(out, None, [source], [source.dtype]))
        return out

    def _like(self, example: Array) -> Variable:
        variable = Variable(f"copy_{len(self._models)}_", example)
        self._models[variable] = example
        return variable

    def _lowered(self, instruction: Instruction) -> bool:
        function, args, out, variables = instruction.function, instruction.args, instruction.out, instruction.variables
        arrays = [out, *variables, *tree.leaves(args, np.ndarray | np.generic)]
        if function is check:
            if args[0].weak or not _is_native(args[0]):
                return False
            every, axes = self._like(np.empty((), bool)), tuple(range(len(args[0].shape)))
            self.steps += [Reduce(every, np.logical_and, [args[0]], axes, True), Check([every])]
            return True
        if out.weak or not all(map(_is_native, arrays)):
            return False
        if function in program.VIEWS:
            return self._view(instruction)
        if function in (operator.matmul, np.matmul) and not instruction.options:
            return self._product(out, *args)
        if getattr(function, "__self__", None) in _REDUCTIONS and function.__name__ == "reduce":
            return self._reduce(out, function.__self__, *args, **instruction.options)  # type: ignore[attr-defined]
        if function is facade.astype:
            return (args[0].dtype.kind != "f" or out.dtype.kind in "fb") and self._map(out, None, args[:1], [out.dtype])
        if function is keep.forward or (function is np.where and len(args) == 3):
            operands = args if function is np.where else (args[1], args[0], 0)
            return self._map(out, np.where, operands, [_BOOL, out.dtype, out.dtype])
        if function is scatter_add.forward:
            return self._assemble(out, args, instruction.options["indices"], added=True)
        if function in (np.concatenate, np.stack) and len(args) == 2 and not instruction.options:
            return self._join(out, function, *args)
        if function is np.clip and len(args) == 3 and not instruction.options:
            return self._clip(out, *args)
        ufunc = instruction.ufunc
        if ufunc is None:
            return False
        dtypes = instruction.loop_dtypes()
        return loops.is_worth_a_loop(ufunc, dtypes, out.size) and self._map(out, ufunc, args, list(dtypes[:-1]))

    def _map(self, out: Variable, function: Any, args: Any, dtypes: list[np.dtype[Any]]) -> bool:
        operands = []
        for arg, dtype in zip(args, dtypes):
            if type(arg) is Variable:
                operands.append(arg)
            elif type(arg) is np.ndarray and not (arg == arg.flat[0]).all():
                operands.append(self._variable(arg))
            elif type(arg) in (list, tuple) or (type(arg) is int and np.array(arg).astype(dtype) != arg):
                return False
            else:
                operands.append(np.asarray(arg).flat[0].astype(dtype))
        self.steps.append(Map(out, function, operands, dtypes))
        return True

    def _join(self, out: Variable, function: Any, pieces: Any, axis: Any) -> bool:
        if type(axis) is not int or type(pieces) not in (list, tuple) or not all(hasattr(p, "shape") for p in pieces):
            return False
        places = range(len(pieces)) if function is np.stack else end_to_end([p.shape[axis] for p in pieces])
        return self._assemble(out, pieces, [along(axis, len(out.shape), place) for place in places], added=False)

    def _assemble(self, out: Variable, pieces: Sequence[Any], indices: Sequence[Index], added: bool) -> bool:
        if not all(map(is_basic, indices)) or any(p.dtype != out.dtype for p in pieces):
            return False
        parts = [self._like(self.model(out)[_as_view(index)]) for index in indices]
        self.aliases.update({part: Alias(out, None) for part in parts})
        self.steps.append(Assemble(out, list(map(self._variable, pieces)), parts, added))
        return True

    def _clip(self, out: Variable, x: Any, low: Any, high: Any) -> bool:
        if low is None or high is None or out.dtype not in FLOATS:
            return False
        raised, dtypes = self._like(self.model(out).copy("K")), [out.dtype] * 2
        return self._map(raised, np.maximum, (x, low), dtypes) and self._map(out, np.minimum, (raised, high), dtypes)

    def _variable(self, value: Any) -> Variable:
        if type(value) is Variable:
            return value
        variable = self._like(np.empty(np.shape(value), np.asarray(value).dtype))
        self.constants[variable] = value
        return variable

    def _view(self, instruction: Instruction) -> bool:
        source, *rest = instruction.args
        function = instruction.function
        if type(source) is not Variable or not source.is_array or len(instruction.variables) > 1:
            return False
        if function is operator.getitem:
            index = rest[0] if type(rest[0]) is tuple else (rest[0],)
            if not is_basic(index):
                return False
            rest = [_as_view(index)]
        view = function(self.model(source), *rest, **instruction.options)
        if not np.may_share_memory(view, self.model(source)):
            source = self.copy(source)
            view = function(self.model(source), *rest, **instruction.options)
        if type(view) is not np.ndarray:
            return False
        self._models[instruction.out] = view
        self.aliases[instruction.out] = Alias(
            self.root(source), replace(instruction, args=(source, *instruction.args[1:]))
        )
        return True

    def _reduce(
        self, out: Variable, ufunc: np.ufunc, x: Any, axis: Any = 0, dtype: Any = None, *rest: Any, **options: Any
    ) -> bool:
        if rest or options.keys() - {"keepdims", "initial"} or tree.leaves((axis, options), Variable):
            return False
        if type(x) is not Variable or not x.shape or out.dtype == bool:
            return False
        low, high = (-np.inf, np.inf) if out.dtype in FLOATS else (np.iinfo(out.dtype).min, np.iinfo(out.dtype).max)
        identity = low if ufunc is np.maximum else high if ufunc is np.minimum else ufunc.identity
        axes = normalize_axis_tuple(range(len(x.shape)) if axis is None else axis, len(x.shape))
        initial = identity if options.get("initial") is None else options["initial"]
        # A sum down columns runs in memory, one term at a time, so a long one needs the digits of float64.
        is_wide = ufunc is np.add and out.dtype == np.float32 and out.size > 1 and x.size > out.size * LONG_SUM
        total = self._like(self.model(out).astype(float)) if is_wide else out
        self.steps.append(Reduce(total, ufunc, [x], axes, initial))
        return not is_wide or self._map(out, None, [total], [out.dtype])

    def _product(self, out: Variable, a: Any, b: Any) -> bool:
        if not all(hasattr(x, "dtype") and x.dtype == out.dtype and len(x.shape) in (1, 2) for x in (a, b)):
            return False
        inner = a.shape[-1]
        if inner == 1 and len(out.shape) == 2:  # An outer product is elementwise, and so can be fused.
            return self._map(out, np.multiply, (a, b), [out.dtype] * 2)
        if out.dtype not in FLOATS or out.size * inner > _SMALL_PRODUCT:
            return False
        factors = [self._variable(a), self._variable(b)]
        out.order = tuple(range(len(out.shape)))
        # BLAS is a third quicker if the right factor is in C order, which repays copying a small one.
        in_order = [False, factors[1].size * 4 <= factors[0].size]
        self.steps.append(Product(out, list(map(self._for_blas, factors, in_order))))
        return True

    def _for_blas(self, variable: Variable, in_order: bool) -> Variable:
        flags = self.model(variable).flags
        if flags.c_contiguous or (flags.f_contiguous and not in_order):
            return variable
        if variable not in self._copies:
            self._copies[variable] = self.copy(variable)
        return self._copies[variable]


def _as_view(index: Index) -> Index:
    """An index that gives a 0-d view where it would give a scalar."""
    return index if ... in index else (*index, ...)


def _is_native(x: Any) -> bool:
    is_numeric = type(x) is not Variable or x.is_array or x.weak
    return bool(is_numeric and x.size and x.dtype.isnative and (x.dtype.kind in "biu" or x.dtype in FLOATS))
