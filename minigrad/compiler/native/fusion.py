"""Grouping elementwise steps and reductions into loop nests, so that intermediate values stay in registers."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from minigrad.arrays import Shape
from minigrad.compiler.native.loops import Access, Loop, Statement
from minigrad.compiler.native.lowering import Assemble, Call, Lowering, Map, Reduce
from minigrad.compiler.program import Variable

Locator: TypeAlias = Callable[[Variable], Any]  # Says where a kernel finds a root.


@dataclass(eq=False)
class Group:
    """Steps that run in one loop nest over `shape`, or a single step of any other kind."""

    position: int
    shape: Shape | None
    steps: list[Any]
    stored: list[Variable]  # The results that outlive it.

    @property
    def is_call(self) -> bool:
        return type(self.steps[0]) is Call

    @property
    def operands(self) -> list[Variable]:
        made = {step.out for step in self.steps}
        return [x for step in self.steps for x in step.operands if type(x) is Variable and x not in made]


def fuse(lowering: Lowering, outputs: Collection[Variable]) -> list[Group]:
    """Going backwards, an elementwise step joins the first group that reads it, if their shapes agree."""
    readers: dict[Variable, list[tuple[Group, Variable]]] = defaultdict(list)
    kept, groups = set(map(lowering.root, outputs)), []
    for position, step in reversed(list(enumerate(lowering.steps))):
        uses = readers[step.out]  # type: ignore[index]
        group = min((each for each, _ in uses), key=lambda each: each.position, default=None)
        is_direct = all(seen is step.out for each, seen in uses if each is group)
        if not (type(step) is Map and group and group.shape == step.out.shape and is_direct):
            shape = step.out.shape if type(step) is Map else step.operands[0].shape if type(step) is Reduce else None
            groups.append(group := Group(position, shape, [], []))
        group.steps.insert(0, step)
        if step.out and (step.out in kept or not uses or any(each is not group for each, _ in uses)):
            group.stored.append(step.out)
        for operand in step.operands:
            if type(operand) is Variable:
                readers[lowering.root(operand)].append((group, operand))
    return groups[::-1]


def loops(group: Group, lowering: Lowering, pointer: Locator) -> list[Loop]:
    """A group as a loop nest, after one that sets a reduction's starting values."""
    if type(group.steps[0]) is Assemble:
        return _assembly(group.steps[0], lowering, pointer)
    shape = group.shape or ()
    statements: list[Statement] = []
    values: dict[Variable, int] = {}
    before: list[Loop] = []

    def emit(statement: Statement) -> int:
        statements.append(statement)
        return len(statements) - 1

    access = functools.partial(_access, lowering, pointer, shape)

    def value(operand: Any, dtype: Any) -> int:
        if type(operand) is not Variable:
            return emit(_constant(operand, dtype))
        if operand not in values:
            values[operand] = emit(Statement("load", operand.dtype, access=access(operand)))
        return values[operand] if operand.dtype == dtype else emit(Statement("cast", dtype, (values[operand],)))

    for step in group.steps:
        out, dtype = step.out, step.out.dtype
        if type(step) is Reduce:
            before = [_fill(out, step.initial, pointer)]
            emit(Statement("reduce", dtype, (value(step.operands[0], dtype),), access(out, step.axes), step.function))
            continue
        inputs = tuple(map(value, step.operands, step.dtypes))
        values[out] = emit(Statement("call", dtype, inputs, function=step.function)) if step.function else inputs[0]
        if out in group.stored:
            emit(Statement("store", dtype, (values[out],), access(out)))
    return [*before, _in_memory_order(Loop(shape, tuple(statements)))]


def _assembly(step: Assemble, lowering: Lowering, pointer: Locator) -> list[Loop]:
    nests, dtype = [_fill(step.out, 0, pointer)] if step.added else [], step.out.dtype
    for operand, part in zip(step.operands, step.parts):
        source, target = (_access(lowering, pointer, part.shape, each) for each in (operand, part))
        write = Statement("reduce" if step.added else "store", dtype, (0,), target, np.add)
        nests.append(_in_memory_order(Loop(part.shape, (Statement("load", dtype, access=source), write))))
    return nests


def _access(lowering: Lowering, pointer: Locator, shape: Shape, variable: Variable, reduced: Shape = ()) -> Access:
    """A variable as a loop nest over `shape` meets it."""
    model = lowering.model(variable)
    if reduced and model.ndim < len(shape):
        model = np.expand_dims(model, reduced)
    strides = tuple(stride // model.itemsize for stride in np.broadcast_to(model, shape).strides)
    return Access(pointer(lowering.root(variable)), lowering.offset(variable), strides)


def _fill(out: Variable, number: Any, pointer: Locator) -> Loop:
    store = Statement("store", out.dtype, (0,), Access(pointer(out), 0, (1,)))
    return Loop((out.size,), (_constant(number, out.dtype), store))


def _constant(number: Any, dtype: Any) -> Statement:
    return Statement("constant", dtype, text=repr(dtype.type(number).item()))


def _in_memory_order(loop: Loop) -> Loop:
    """Put the axis with the shortest steps innermost, and merge axes that every array crosses evenly."""
    shape, accesses = loop.sizes, loop.accesses

    def spread(axis: int) -> float:
        moving = [abs(each.strides[axis]) for each in accesses if each.strides[axis]]
        return sum(moving) / max(len(moving), 1)

    axes: list[int] = []
    sizes: list[int] = []
    for axis in sorted((axis for axis, size in enumerate(shape) if size > 1), key=spread, reverse=True):
        if axes and all(each.strides[axes[-1]] == each.strides[axis] * shape[axis] for each in accesses):
            axes[-1], sizes[-1] = axis, sizes[-1] * shape[axis]
        else:
            axes.append(axis)
            sizes.append(shape[axis])
    reordered = [each._replace(strides=tuple(each.strides[axis] for axis in axes)) for each in accesses]
    return loop._replace(sizes=tuple(sizes)).with_accesses(reordered)
