"""Cutting a program into kernels and the NumPy calls between them, and writing the Python that runs them in turn."""

from __future__ import annotations

import copy
import itertools
import operator
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from minigrad import tree
from minigrad.compiler.native import kernels, memory
from minigrad.compiler.native.fusion import Group, fuse
from minigrad.compiler.native.layout import Layout
from minigrad.compiler.native.lowering import Lowering
from minigrad.compiler.native.memory import Banks, Memory
from minigrad.compiler.native.tasks import InPython, Repeat
from minigrad.compiler.program import Instruction, Program, Variable, check, draw, has_keys
from minigrad.compiler.source import Body, Code, Namespace, NumPySource, fits, freeing


def kernel_body(program: Program, names: Namespace) -> Body:
    layout, outputs = Layout(), program.results
    groups = fuse(Lowering(program.instructions, layout).tasks, outputs, layout)
    places = Memory(program, layout, groups)
    writer = _Writer(program, names, places)
    writer.open_banks()
    writer.make_fresh_arrays()
    writer.block(groups)
    for variable in outputs:
        writer.expose(variable)

    reused = {*places.offsets, *program.inputs}
    borrowed = {variable for variable in outputs if variable.kind is np.ndarray and layout.root(variable) in reused}
    copies = Counter(map(layout.root, outputs))
    alone = {root for root in places.fresh if copies[root] == 1}
    unshared = {
        v for v in outputs if layout.root(v) in alone and layout.is_in_c_order(v) and v.size == layout.root(v).size
    }
    lines = freeing(writer.lines, writer.named - {*outputs})
    unshared = {variable for variable in unshared if variable.kind is np.ndarray}
    report = ("It runs as machine code.", *_report(groups))
    return Body(lines, borrowed, frozenset(places.old), frozenset(unshared), report)


def _report(groups: list[Group]) -> Iterator[str]:
    """A line for each loop, and for each call that is left to NumPy."""
    for group in groups:
        task = group.tasks[0]
        if type(task) is Repeat:
            length = task.length if type(task.length) is int else "some"
            yield f"Machine code: a loop of {length} steps {task.origin}"
            yield from (f"    {line}" for line in _report(group.body))
        elif type(task) is InPython and task.instruction.function not in (check, has_keys):
            is_unpacking = task.instruction.function is operator.getitem and not task.operands[0].is_array
            yield from (
                () if is_unpacking else [f"Left to NumPy: {_description(task.instruction)} {task.instruction.origin}"]
            )


def _description(instruction: Instruction) -> str:
    if instruction.step:
        return "a whole loop, with values that kernels do not take, such as complex ones,"
    function = instruction.function
    owner = f"{function.__self__.__name__}." if isinstance(getattr(function, "__self__", None), np.ufunc) else ""  # type: ignore[attr-defined]
    return f"generator().{instruction.args[0]}" if function is draw else owner + getattr(function, "__name__", "a call")


class _Writer:
    def __init__(self, program: Program, names: Namespace, places: Memory) -> None:
        self.names, self.layout, self.memory = names, places.layout, places
        self.source = NumPySource(self.names, tuned=True)
        self.in_python = {*program.inputs, *program.reads.values(), *places.new, *places.fresh}
        self.named: set[Variable] = set()  # All that it has given a name, in a loop too.
        self.lines: list[str] = []

    def open_banks(self) -> None:
        old, new = self.memory.old, list(self.memory.new)
        banks = self.names.name(Banks(new), "banks")
        if old:  # State that the last call left is known to fit.
            self.lines += [
                f"held = {banks}.latest",
                f"if not ({' and '.join(f'{v.name} is held[{position}]' for v, position in old.items())}):",
                f"    if not ({' and '.join(fits(v.name, v, self.names) for v in old)}): return MISS",
                *(f"    {v.name} = np.asarray({v.name}, order='C')" for v in old),
            ]
        if new:
            self.lines.append(f"{', '.join(v.name for v in new)}, = {banks}.take()")

    def make_fresh_arrays(self) -> None:
        for variable in self.memory.fresh:
            shape = tuple(variable.shape[axis] for axis in variable.order)
            array = f"{self.names.name(memory.allocate, 'empty')}({shape}, {self.names.name(variable.dtype, 'd')})"
            self.lines.append(f"{variable.name} = {_transposed(array, np.argsort(variable.order).tolist())}")

    def expose(self, variable: Variable) -> None:
        """Give a variable its name in Python."""
        if variable in self.in_python:
            return
        self.in_python.add(variable)
        self.named.add(variable)
        if variable in self.layout.aliases and (instruction := self.layout.aliases[variable].instruction):
            for operand in instruction.variables:
                self.expose(operand)
            self.lines += self.source.statement(instruction)
        else:
            reading = ".item()" if variable.weak else "" if variable.kind is np.ndarray else "[()]"
            self.lines.append(f"{variable.name} = {self.names.name(self.memory.in_arena(variable))}{reading}")

    def block(self, groups: list[Group]) -> None:
        for is_native, run in itertools.groupby(groups, key=lambda group: group.is_native):
            if is_native:
                self._kernel(list(run))
            else:
                for group in run:
                    self._call(group.tasks[0])

    def _call(self, call: InPython) -> None:
        for operand in call.operands:
            self.expose(operand)
        instruction = call.instruction
        if instruction.runs_users_code and not instruction.step:  # It may keep what it is given, as in a cache.
            instruction = replace(instruction, args=tree.mapped(self._safe_to_keep, instruction.args))
        self.lines += self.source.statement(instruction)
        if call.instruction.is_view:  # Of scratch memory, perhaps, which will be reused.
            self.lines.append(f"{call.out.name} = {self.names.function(copy.deepcopy)}({call.out.name})")
        self.in_python.add(call.out)
        self.named.add(call.out)

    def _safe_to_keep(self, value: Any) -> Any:
        is_scratch = type(value) is Variable and self.layout.home(self.layout.root(value)) in self.memory.offsets
        return Code(f"{value.name}.copy('K')") if is_scratch and value.kind is np.ndarray else value

    def _define_callback(self, task: InPython) -> None:
        """The function that a loop calls on each turn. Only its result outlasts that turn."""
        out, outer = task.out, (self.lines, self.in_python, self.named)
        self.lines, self.in_python, self.named = [f"nonlocal {out.name}"], set(self.in_python), set()
        self._call(task)
        if out in self.memory.computed:
            self.lines.append(f"{self.names.name(self.memory.in_arena(out))}[...] = {out.name}")
        inner, (self.lines, self.in_python, self.named) = self.lines, outer
        self.lines += [f"{out.name} = None", f"def {task.callback.name}():", *(f"    {line}" for line in inner)]
        self.in_python.add(out)

    def _kernel(self, groups: list[Group]) -> None:
        start = len(self.lines)
        for task in [each.tasks[0] for group in groups for each in group.flattened() if not each.is_native]:
            self._define_callback(task)
        kernel, arguments = kernels.build(groups, self.memory)
        passed = ", ".join([self.names.name(self.memory.arena), *map(self._as_kernels_take_it, arguments)])
        self.lines.append(f"if not {self.names.name(kernel, 'kernel')}({passed}): raise CheckFailed")
        if len(self.lines) > start + 1:  # As one statement, so that nothing that they use is deleted in between.
            self.lines[start:] = ["if True:", *(f"    {line}" for line in self.lines[start:])]

    def _as_kernels_take_it(self, variable: Variable) -> str:
        """A kernel trusts an array to be laid out as it was when traced."""
        if not variable.is_array or variable in self.memory.computed or variable in self.memory.old:
            return str(variable.name)
        contiguous = self.names.name(memory.contiguous, "contiguous")
        return f"{contiguous}({_transposed(variable.name, list(variable.order))})"


def _transposed(array: str, axes: list[int]) -> str:
    return array if axes == sorted(axes) else f"{array}.transpose({axes})"
