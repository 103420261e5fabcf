"""Grouping elementwise steps and reductions into loop nests, so that intermediate values stay in registers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from minigrad.arrays import Shape
from minigrad.compiler.kernels import Access, Loop, Pointer
from minigrad.compiler.lowering import Lowering, Map, Reduce
from minigrad.compiler.program import Variable


@dataclass(eq=False)
class Group:
    """Steps that run in one loop nest over `shape`, or a single step of any other kind."""

    position: int
    shape: Shape | None
    steps: list[Any]
    stored: list[Variable]  # The results that outlive it.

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


def loops(group: Group, lowering: Lowering, pointer: Callable[[Variable], Pointer]) -> list[Loop]:
    """A group as a loop nest, after one that sets a reduction's starting values."""
    shape = group.shape or ()
    statements: list[tuple[Any, ...]] = []
    values: dict[Variable, int] = {}
    before: list[Loop] = []

    def emit(*statement: Any) -> int:
        statements.append(statement)
        return len(statements) - 1

    def access(variable: Variable, reduced: Shape | None = None) -> Access:
        model = lowering.model(variable)
        if reduced is not None and model.ndim < len(shape):
            model = np.expand_dims(model, reduced)
        strides = tuple(stride // model.itemsize for stride in np.broadcast_to(model, shape).strides)
        return Access(pointer(lowering.root(variable)), lowering.offset(variable), strides)

    def value(operand: Any, dtype: Any) -> int:
        if type(operand) is not Variable:
            return emit("constant", dtype, repr(operand.item()))
        if operand not in values:
            values[operand] = emit("load", operand.dtype, access(operand))
        return values[operand] if operand.dtype == dtype else emit("cast", dtype, values[operand])

    for step in group.steps:
        out = step.out
        if type(step) is Reduce:
            start = ("constant", out.dtype, repr(out.dtype.type(step.initial).item()))
            before = [Loop((out.size,), (start, ("store", out.dtype, Access(pointer(out), 0, (1,)), 0)))]
            emit("reduce", out.dtype, access(out, step.axes), value(step.operands[0], out.dtype), step.function)
            continue
        operands = [value(operand, dtype) for operand, dtype in zip(step.operands, step.dtypes)]
        values[out] = operands[0] if step.function is None else emit("call", out.dtype, step.function, *operands)
        if out in group.stored:
            emit("store", out.dtype, access(out), values[out])
    return [*before, _in_memory_order(shape, statements)]


def _in_memory_order(shape: Shape, statements: list[tuple[Any, ...]]) -> Loop:
    """Put the axis with the shortest steps innermost, and merge axes that every array crosses evenly."""
    accesses = [statement[2] for statement in statements if type(statement[2]) is Access]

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

    def reordered(part: Any) -> Any:
        return part._replace(strides=tuple(part.strides[axis] for axis in axes)) if type(part) is Access else part

    return Loop(tuple(sizes), tuple(tuple(map(reordered, statement)) for statement in statements))
