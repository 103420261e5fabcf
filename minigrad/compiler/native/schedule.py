"""Cutting a program into kernels and the NumPy calls between them, and writing the Python that runs them in turn."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from minigrad.compiler.namespace import fits
from minigrad.compiler.native import kernels
from minigrad.compiler.native.fusion import Group, fuse, loops
from minigrad.compiler.native.kernels import Factor, Gemm, Pointer, Require
from minigrad.compiler.native.lowering import Call, Check, Lowering, Product
from minigrad.compiler.native.memory import Banks, Memory
from minigrad.compiler.program import Variable
from minigrad.compiler.replay.source import Body, NumPySource
from minigrad.compiler.trace.recording import Recording


def kernel_body(recording: Recording) -> Body:
    lowering, outputs, loads = Lowering(recording.instructions), recording.outputs(), recording.inputs.loads
    groups = _numbers_first(fuse(lowering, outputs), set(loads))
    memory = Memory(recording, lowering, groups)
    writer = _Writer(recording, lowering, memory)
    writer.open_banks()
    for is_call, run in itertools.groupby(groups, key=lambda group: group.is_call):
        if is_call:
            for group in run:
                writer.call(group.steps[0])
        else:
            writer.kernel(list(run))
    for variable in outputs:
        writer.expose(variable)

    reused = {*memory.offsets, *(variable for variable, load in loads.items() if load.is_argument)}
    borrowed = {variable for variable in outputs if variable.kind is np.ndarray and lowering.root(variable) in reused}
    return Body(writer.lines, borrowed, frozenset(memory.old))


def _numbers_first(groups: list[Group], known: set[Variable]) -> list[Group]:
    """Arithmetic on Python numbers, such as step counts, goes first, so that it splits no kernel."""
    early, rest = [], []
    for group in groups:
        step = group.steps[0]
        is_arithmetic = group.is_call and step.out.weak and step.instruction.is_movable
        if is_arithmetic and all(operand.weak and operand in known for operand in step.operands):
            known.add(step.out)
            early.append(group)
        else:
            rest.append(group)
    return early + rest


class _Writer:
    def __init__(self, recording: Recording, lowering: Lowering, memory: Memory) -> None:
        self.names, self.lowering, self.memory = recording.inputs.names, lowering, memory
        self.source = NumPySource(self.names, tuned=True)
        self.in_python = {*recording.inputs.loads, *memory.new}
        self.lines: list[str] = []

    def open_banks(self) -> None:
        old, new = self.memory.old, list(self.memory.new)
        banks = self.names.name(Banks(new), "banks")
        self.lines.append(f"old = {banks}.latest")
        if old:
            by_position = {position: variable.name for variable, position in old.items()}
            self.lines += [
                "held = old.arrays",
                f"if not ({' and '.join(f'{name} is held[{position}]' for position, name in by_position.items())}):",
                f"    if not ({' and '.join(fits(v.name, v, self.names) for v in old)}): return MISS",
                f"    old = {banks}.adopt({', '.join(by_position.get(i, 'None') for i in range(len(new)))})",
            ]
        self.lines += (
            [f"new = {banks}.take()", f"{', '.join(v.name for v in new)}, = new.arrays"] if new else ["new = old"]
        )

    def expose(self, variable: Variable) -> None:
        """Give a variable its name in Python."""
        if variable in self.in_python:
            return
        self.in_python.add(variable)
        if variable in self.lowering.aliases:
            instruction = self.lowering.aliases[variable].instruction
            self.expose(instruction.args[0])
            self.lines += self.source.statement(instruction)
        elif variable in self.memory.fresh:
            shape = tuple(variable.shape[axis] for axis in variable.order)
            array = f"np.empty({shape}, {self.names.code(variable.dtype)})"
            self.lines.append(f"{variable.name} = {_transposed(array, np.argsort(variable.order).tolist())}")
        else:
            scalar = "" if variable.kind is np.ndarray else "[()]"
            self.lines.append(f"{variable.name} = {self.names.name(self.memory.in_arena(variable))}{scalar}")

    def call(self, call: Call) -> None:
        for operand in call.operands:
            self.expose(operand)
        self.lines += self.source.statement(call.instruction)
        if call.instruction.is_view:  # Of scratch memory, perhaps, which will be reused.
            self.lines.append(f"{call.out.name} = {self.names.function(copy.deepcopy)}({call.out.name})")
        self.in_python.add(call.out)

    def kernel(self, groups: list[Group]) -> None:
        memory, names = self.memory, self.names
        arrays: dict[Variable, Pointer] = {}
        numbers: dict[Variable, Pointer] = {}

        def pointer(root: Variable) -> Pointer:
            for home, places in (("old", memory.old), ("new", memory.new), ("arena", memory.offsets)):
                if root in places:
                    found = Pointer(home, places[root], root.dtype)
                    return numbers.setdefault(root, found) if root.weak else found
            self.expose(root)
            return arrays.setdefault(root, Pointer("argument", len(arrays), root.dtype))

        work = tuple(item for group in groups for item in self._work(group, pointer))
        ranks = tuple((variable.dtype, max(len(variable.shape), 1)) for variable in arrays)
        kernel, contiguous = kernels.build(work, ranks, tuple(numbers.values())), np.ascontiguousarray
        passed = [names.name(memory.arena), "old.table", "new.table"]
        passed += [f"{names.name(contiguous, 'contiguous')}({_transposed(v.name, list(v.order))})" for v in arrays]
        passed += [variable.name for variable in numbers]
        self.lines.append(f"if not {names.name(kernel, 'kernel')}({', '.join(passed)}): raise CheckFailed")

    def _work(self, group: Group, pointer: Callable[[Variable], Pointer]) -> list[Any]:
        step, lowering = group.steps[0], self.lowering
        if type(step) is Check:
            return [Require(pointer(step.operands[0]))]
        if type(step) is not Product:
            return loops(group, lowering, pointer)
        a, b = (variable.shape for variable in step.operands)
        left, right = (
            Factor(pointer(lowering.root(x)), lowering.offset(x), not lowering.is_in_c_order(x)) for x in step.operands
        )
        return [Gemm(a[0] if len(a) == 2 else 1, a[-1], b[1] if len(b) == 2 else 1, left, right, pointer(step.out))]


def _transposed(array: str, axes: list[int]) -> str:
    return array if axes == sorted(axes) else f"{array}.transpose({axes})"
