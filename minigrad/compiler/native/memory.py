"""Giving each array that kernels compute its memory. There are three places for it.

The arena is scratch memory that a program keeps from call to call. A bank holds state, such as the parameters: a call
reads the "old" one and writes a "new" one. Any other array that outlives the call is made fresh, and passed in.
"""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from minigrad.arrays import Array
from minigrad.compiler.native.fusion import Group
from minigrad.compiler.native.lowering import Lowering
from minigrad.compiler.program import Variable
from minigrad.compiler.trace.recording import Recording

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
        """A bank for state that was set from outside."""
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


class Memory:
    """Which place each variable has."""

    def __init__(self, recording: Recording, lowering: Lowering, groups: list[Group]) -> None:
        self.lowering = lowering
        stored = {variable for group in groups if not group.is_call for variable in group.stored}
        state = [v for v in dict.fromkeys(recording.state_variables()) if v in stored and lowering.is_in_c_order(v)]
        self.new = {variable: position for position, variable in enumerate(state)}
        self.old = self._predecessors(recording)
        outputs = {lowering.root(variable) for variable in recording.outputs()}
        self.fresh = {v for v in stored & outputs if v not in self.new and v.kind is np.ndarray}
        self.offsets: dict[Variable, int] = {}
        self._size = 0
        self._lay_out_arena(groups, stored - self.fresh - set(state), lasting=outputs)

    def _predecessors(self, recording: Recording) -> dict[Variable, int]:
        """The inputs that the last call will have written, with their positions in its bank."""
        written = {key: value for key, value in recording.written_expressions() if type(value) is Variable}
        by_position: dict[int, Variable] = {}
        for variable, load in recording.inputs.loads.items():
            successor = written.get(load.expression)
            is_state = variable.is_array and not load.is_argument and self.lowering.is_in_c_order(variable)
            if is_state and successor in self.new and successor.form == variable.form:
                by_position.setdefault(self.new[successor], variable)
        return {variable: position for position, variable in by_position.items()}

    def _lay_out_arena(self, groups: list[Group], scratch: set[Variable], lasting: set[Variable]) -> None:
        """Scratch memory is reused as soon as its last reader has run, which keeps it in the cache."""
        root, constants = self.lowering.root, self.lowering.constants
        last_reader = {root(operand): group for group in groups for operand in group.operands}
        for variable in [*constants, *(each for each in last_reader if each.weak)]:
            self._append(variable)
        free: dict[int, list[int]] = defaultdict(list)
        for group in groups:
            for variable in (each for each in group.stored if each in scratch):
                if free[_room(variable)]:
                    self.offsets[variable] = free[_room(variable)].pop()
                else:
                    self._append(variable)
            for variable in dict.fromkeys(map(root, group.operands)):
                if variable in scratch and variable not in lasting and last_reader[variable] is group:
                    free[_room(variable)].append(self.offsets[variable])
        memory = np.empty(self._size + _ALIGNMENT, np.uint8)
        self.arena = memory[-memory.ctypes.data % _ALIGNMENT :]
        for variable, values in constants.items():
            self.in_arena(variable)[...] = values

    def _append(self, variable: Variable) -> None:
        self.offsets[variable] = self._size
        self._size += _room(variable)

    def in_arena(self, variable: Variable) -> Array:
        return variable.laid_out(np.ndarray(variable.size, variable.dtype, self.arena.data, self.offsets[variable]))


def _room(variable: Variable) -> int:
    return -(-variable.size * variable.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
