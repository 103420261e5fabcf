"""Where each variable's elements lie. A view has no memory of its own: a kernel reads that of its root."""

from __future__ import annotations

import copy
import itertools
import math
import mmap
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from minigrad.arrays import Array, Shape
from minigrad.compiler.program import Instruction, Variable
from minigrad.ops.index import Index, is_basic, where_arrays_go

# An array of indices, and how many elements each unit in it moves an access along. This is how `x[i]` is a view.
Shift: TypeAlias = tuple[Variable, int]


class Alias(NamedTuple):
    root: Variable
    shifts: tuple[Shift, ...]
    instruction: Instruction | None  # What makes it in Python, if Python can ask for it.


class Layout:
    def __init__(self) -> None:
        self.aliases: dict[Variable, Alias] = {}
        self.constants: dict[Variable, Array] = {}
        self.homes: dict[Variable, Variable] = {}  # A new carry that is written straight over the old one.
        self._models: dict[Variable, Array] = {}
        self._numbers = itertools.count()
        self._memory = np.empty(0, np.uint8)  # A model's values never matter, so they all share this.

    def new(self, shape: Shape, dtype: Any) -> Variable:
        """A variable in C order."""
        return self.renamed(Variable("made", self._empty(math.prod(shape), np.dtype(dtype)).reshape(shape)))

    def _empty(self, size: int, dtype: np.dtype[Any]) -> Array:
        if size * dtype.itemsize > len(self._memory):
            self._memory = np.frombuffer(mmap.mmap(-1, size * dtype.itemsize), np.uint8)  # Addresses, but no pages.
        return self._memory[: size * dtype.itemsize].view(dtype)

    def renamed(self, variable: Variable) -> Variable:
        twin = copy.copy(variable)
        twin.name = f"{variable.name}_{next(self._numbers)}_"
        return twin

    def variable(self, value: Any) -> Variable:
        """Constants are kept in memory, so that programs which differ only by them have the same machine code."""
        if type(value) is Variable:
            return value
        variable = self.new(np.shape(value), np.asarray(value).dtype)
        self.constants[variable] = value
        return variable

    def model(self, variable: Variable) -> Array:
        """An array that is laid out as the variable will be. NumPy then does all the arithmetic on strides."""
        if variable not in self._models:
            self._models[variable] = variable.laid_out(self._empty(variable.size, variable.dtype))
        return self._models[variable]

    def view(
        self,
        source: Variable,
        model: Array,
        shifts: tuple[Shift, ...] = (),
        instruction: Instruction | None = None,
    ) -> Variable:
        """The variable for a view of the source's model. An instruction brings its own."""
        variable = instruction.out if instruction else Variable("view", model)
        self._models[variable] = model
        self.aliases[variable] = Alias(self.root(source), self.shifts(source) + shifts, instruction)
        return variable

    def root(self, variable: Variable) -> Variable:
        return self.aliases[variable].root if variable in self.aliases else variable

    def shifts(self, variable: Variable) -> tuple[Shift, ...]:
        return self.aliases[variable].shifts if variable in self.aliases else ()

    def roots(self, variable: Variable) -> list[Variable]:
        """All the memory that reading a variable involves."""
        return [self.root(variable), *(self.root(indices) for indices, _ in self.shifts(variable))]

    def home(self, root: Variable) -> Variable:
        return self.homes.get(root, root)

    def offset(self, variable: Variable) -> int:
        """How many elements into its root's memory a variable starts, before any shift."""
        if variable not in self.aliases:
            return 0
        model, root = self.model(variable), self.model(self.root(variable))
        return int((model.ctypes.data - root.ctypes.data) // model.itemsize)

    def strides(self, variable: Variable, ndim: int = 0) -> Shape:
        """In elements, and 0 along each axis that it is broadcast over to have `ndim` of them."""
        model = self.model(variable)
        own = [stride // model.itemsize if size > 1 else 0 for size, stride in zip(model.shape, model.strides)]
        return (*[0] * (ndim - model.ndim), *own)

    def is_in_c_order(self, variable: Variable) -> bool:
        return bool(self.model(variable).flags.c_contiguous)


def is_supported_index(part: Any) -> bool:
    if type(part) is slice:
        return is_basic((part.start, part.stop, part.step))
    return is_basic((part,)) or (type(part) in (Variable, np.ndarray) and part.dtype.kind in "iu")


def as_view(parts: Index) -> Index:
    """An index that gives a 0-d view where it would give a scalar."""
    return parts if any(part is ... for part in parts) else (*parts, ...)


def indexed_view(layout: Layout, x: Variable, parts: Index, checked: Callable[[Variable, int], Variable]) -> Variable:
    """`checked(indices, length)` gives indices that are certain to lie along an axis of that length."""
    parts = as_view(parts)
    arrays = {place: part for place, part in enumerate(parts) if type(part) in (Variable, np.ndarray)}
    model = layout.model(x)[tuple([0 if place in arrays else part for place, part in enumerate(parts)])]
    if not arrays:
        return layout.view(x, model)

    shape, start = np.broadcast_shapes(*[part.shape for part in arrays.values()]), where_arrays_go(parts, x.ndim)
    shifts = []
    for place, part in arrays.items():
        axis = _axis_of(parts, place, x.ndim)
        length = x.shape[axis]
        indices = checked(part, length) if type(part) is Variable else layout.variable(part.astype(np.int64) % length)
        aligned = layout.model(indices)[..., *[None] * (model.ndim - start)]
        shifts.append((layout.view(indices, aligned), layout.strides(x)[axis]))
    spread = np.expand_dims(model, tuple(range(start, start + len(shape))))
    return layout.view(x, np.broadcast_to(spread, (*model.shape[:start], *shape, *model.shape[start:])), tuple(shifts))


def _axis_of(parts: Index, place: int, ndim: int) -> int:
    """The axis that a part indexes. After the Ellipsis, axes count from the end."""
    if any(part is ... for part in parts[:place]):
        return ndim - sum(part is not None for part in parts[place:])
    return sum(part is not None for part in parts[:place])
