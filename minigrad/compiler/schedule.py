"""Cutting a program into kernels and the NumPy calls between them, and giving each array its memory.

A kernel finds an array in one of four places: the program's own scratch arena, the bank of state that the last
call wrote, the bank that this call writes, or an argument.
"""

from __future__ import annotations

import copy
import itertools
import sys
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from minigrad.arrays import Array
from minigrad.compiler import kernels
from minigrad.compiler.fusion import Group, fuse, loops
from minigrad.compiler.kernels import Gemm, Pointer
from minigrad.compiler.lowering import Call, Check, Lowering, Product
from minigrad.compiler.program import Variable, draw
from minigrad.compiler.recording import Recording
from minigrad.compiler.source import NumPySource, fits

_ALIGNMENT = 64


class Bank:
    """Arrays, with the table of their addresses that a kernel reads."""

    def __init__(self, arrays: tuple[Array, ...]) -> None:
        self.arrays = arrays
        self.table = np.array([0 if array is None else array.ctypes.data for array in arrays] + [0], np.intp)
        self.idle = sum(map(sys.getrefcount, arrays))


class Banks:
    """New state goes into arrays that nothing refers to any more, so a value once read never changes."""

    def __init__(self, variables: Sequence[Variable]) -> None:
        self.variables = variables
        self.banks: list[Bank] = []
        self.latest = Bank((None,) * len(variables))

    def adopt(self, *arrays: Array) -> Bank:
        return Bank(tuple(None if array is None else np.require(array, requirements=["C", "A"]) for array in arrays))

    def take(self) -> Bank:
        for bank in self.banks:
            if bank is not self.latest and sum(map(sys.getrefcount, bank.arrays)) == bank.idle:
                break
        else:
            bank = Bank(tuple([np.empty(variable.shape, variable.dtype) for variable in self.variables]))
            self.banks = [bank, *self.banks[:3]]
        self.latest = bank
        return bank


def kernel_body(recording: Recording) -> tuple[list[str], set[Variable], frozenset[Variable]]:
    """The lines of a replay that uses kernels, the outputs that are borrowed, and the inputs that it checks."""
    schedule = _Schedule(recording)
    return schedule.lines, schedule.borrowed, frozenset(schedule.carried)


class _Schedule:
    def __init__(self, recording: Recording) -> None:
        self.names, loads = recording.inputs.names, recording.inputs.loads
        self.source = NumPySource(self.names, tuned=True)
        self.lowering = lowering = Lowering(recording.instructions)
        computed = {step.out for step in lowering.steps if type(step) is not Call}
        state = list(dict.fromkeys(recording.state_variables()))
        outputs = state + recording.result_variables()
        # A kernel writes new state straight into a bank, where the next call's kernels find it.
        self.banked = [v for v in state if v in computed and lowering.model(v).flags.c_contiguous]
        successors = {v: load.expression for v, load in loads.items() if not load.is_argument and v.is_array}
        written = {key: value for key, value in recording.written_expressions() if type(value) is Variable}
        self.carried: dict[Variable, int] = {}
        for variable, expression in successors.items():
            new: Any = written.get(expression)
            is_alike = new in self.banked and (new.shape, new.dtype) == (variable.shape, variable.dtype)
            if (
                is_alike
                and lowering.model(variable).flags.c_contiguous
                and self.banked.index(new) not in self.carried.values()
            ):
                self.carried[variable] = self.banked.index(new)

        groups = fuse(lowering, outputs)
        self.in_python = set(loads)
        self.lines = self._opening()
        groups = [group for group in groups if not self._hoisted(group)]
        self._allocate(groups, outputs)
        self.borrowed = {v for v in outputs if v.kind is np.ndarray and self._is_borrowed(v, recording)}
        for is_call, run in itertools.groupby(groups, key=lambda group: type(group.steps[0]) is Call):
            if is_call:
                for group in run:
                    self._call(group.steps[0])
            else:
                self._kernel(list(run))
        for variable in outputs:
            self._expose(variable)

    def _opening(self) -> list[str]:
        banks = self.names.name(Banks(self.banked), "banks")
        lines = [f"old = {banks}.latest"]
        if self.carried:
            by_position = {position: variable.name for variable, position in self.carried.items()}
            arrays = ", ".join(by_position.get(position, "None") for position in range(len(self.banked)))
            shapes = " and ".join(fits(v.name, v, self.names) for v in self.carried)
            lines += [
                "held = old.arrays",
                f"if not ({' and '.join(f'{v.name} is held[{i}]' for v, i in self.carried.items())}):",
                f"    if not ({shapes}): return MISS",
                f"    old = {banks}.adopt({arrays})",
            ]
        if not self.banked:
            return [*lines, "new = old"]
        self.in_python.update(self.banked)
        return [*lines, f"new = {banks}.take()", f"{', '.join(v.name for v in self.banked)}, = new.arrays"]

    def _hoisted(self, group: Group) -> bool:
        """Arithmetic on Python numbers, such as step counts, goes first, so that it splits no kernel."""
        step = group.steps[0]
        is_early = type(step) is Call and step.operands and all(x.weak and x in self.in_python for x in step.operands)
        if is_early and step.out.weak and not step.instruction.shape_may_vary and step.instruction.function is not draw:
            self._call(step)
            return True
        return False

    def _allocate(self, groups: list[Group], outputs: list[Variable]) -> None:
        """Scratch memory is reused as soon as its last reader has run, which keeps it in the cache."""
        root = self.lowering.root
        last_read = {root(x): group for group in groups for x in group.operands}
        lasting = {*map(root, outputs), *self.lowering.constants}
        free: dict[int, list[int]] = defaultdict(list)
        self.offsets: dict[Variable, int] = {}
        end = 0

        def room(variable: Variable) -> int:
            return -(-variable.size * variable.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT

        def place(variable: Variable, reuse: bool) -> None:
            nonlocal end
            if reuse and free[room(variable)]:
                self.offsets[variable] = free[room(variable)].pop()
            else:
                self.offsets[variable], end = end, end + room(variable)

        for variable in [*self.lowering.constants, *(x for x in last_read if x.weak)]:
            place(variable, reuse=False)
        for group in groups:
            for variable in group.stored if type(group.steps[0]) is not Call else ():
                if variable not in self.banked:
                    place(variable, reuse=True)
            for variable in dict.fromkeys(map(root, group.operands)):
                if (
                    last_read[variable] is group
                    and variable in self.offsets
                    and variable not in lasting
                    and not variable.weak
                ):
                    free[room(variable)].append(self.offsets[variable])
        memory = np.empty(end + _ALIGNMENT, np.uint8)
        self.arena = memory[-memory.ctypes.data % _ALIGNMENT :]
        for variable, values in self.lowering.constants.items():
            self._in_arena(variable)[...] = values

    def _in_arena(self, variable: Variable) -> Array:
        return variable.laid_out(np.ndarray(variable.size, variable.dtype, self.arena.data, self.offsets[variable]))

    def _is_borrowed(self, variable: Variable, recording: Recording) -> bool:
        root, loads = self.lowering.root(variable), recording.inputs.loads
        return root in self.offsets or (root in loads and loads[root].is_argument)

    def _expose(self, variable: Variable) -> None:
        """Give a variable its name in Python."""
        if variable in self.in_python:
            return
        self.in_python.add(variable)
        if variable in self.lowering.aliases:
            instruction = self.lowering.aliases[variable].instruction
            self._expose(instruction.args[0])
            self.lines += self.source.statement(instruction)
        else:
            scalar = "" if variable.kind is np.ndarray else "[()]"
            self.lines.append(f"{variable.name} = {self.names.name(self._in_arena(variable))}{scalar}")

    def _call(self, call: Call) -> None:
        for operand in call.operands:
            self._expose(operand)
        self.lines += self.source.statement(call.instruction)
        if call.instruction.is_view:  # Of scratch memory, perhaps, which will be reused.
            self.lines.append(f"{call.out.name} = {self.names.function(copy.deepcopy)}({call.out.name})")
        self.in_python.add(call.out)

    def _kernel(self, groups: list[Group]) -> None:
        arrays: list[Variable] = []
        numbers: list[Variable] = []

        def pointer(root: Variable) -> Pointer:
            if root in self.carried or root in self.banked:
                home = ("old", self.carried[root]) if root in self.carried else ("new", self.banked.index(root))
                return Pointer(*home, root.dtype)
            passed = numbers if root.weak else None if root in self.offsets else arrays
            if passed is not None and root not in passed:
                passed.append(root)
            return Pointer(
                *(("argument", arrays.index(root)) if passed is arrays else ("arena", self.offsets[root])), root.dtype
            )

        work: list[Any] = []
        for group in groups:
            step = group.steps[0]
            if type(step) is Product:
                work.append(self._gemm(step, pointer))
            else:
                work += [pointer(step.operands[0])] if type(step) is Check else loops(group, self.lowering, pointer)
        signature = tuple((variable.dtype, max(len(variable.shape), 1)) for variable in arrays)
        kernel = kernels.build(tuple(work), signature, tuple(map(pointer, numbers)))
        passed = [self.names.name(self.arena), "old.table", "new.table"]
        for variable in arrays:
            in_order = variable.order == tuple(sorted(variable.order))
            flat = variable.name if in_order else f"{variable.name}.transpose({variable.order})"
            passed.append(f"{self.names.name(np.ascontiguousarray, 'contiguous')}({flat})")
        call = f"{self.names.name(kernel, 'kernel')}({', '.join(passed + [variable.name for variable in numbers])})"
        self.lines.append(f"if not {call}: raise CheckFailed")

    def _gemm(self, step: Product, pointer: Any) -> Gemm:
        lowering = self.lowering
        left, right = (
            (pointer(lowering.root(x)), lowering.offset(x), not lowering.model(x).flags.c_contiguous)
            for x in step.operands
        )
        a, b = (variable.shape for variable in step.operands)
        return Gemm(a[0] if len(a) == 2 else 1, a[-1], b[1] if len(b) == 2 else 1, left, right, pointer(step.out))
