"""Giving each array that kernels compute its memory. There are three places for it.

The arena is scratch memory that a program keeps from call to call. A bank holds state, such as the parameters: a call
reads the last one and writes another. Any other array that outlives the call is made fresh.
"""

from __future__ import annotations

import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from minigrad import tree
from minigrad.arrays import Array
from minigrad.compiler.native.fusion import Group
from minigrad.compiler.native.layout import Layout
from minigrad.compiler.native.tasks import Repeat
from minigrad.compiler.program import Program, Variable

_ALIGNMENT = 64  # A vector that straddles two cache lines takes twice as long to load or store.

# All memory that a kernel is given comes from these two, so that tests can put guard bytes around it.
allocate, contiguous = np.empty, np.ascontiguousarray


def room(variable: Variable) -> int:
    return -(-variable.size * variable.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT


class Banks:
    """New state goes into arrays that nothing refers to any more, so a value once read never changes."""

    def __init__(self, variables: Sequence[Variable]) -> None:
        self.variables = variables
        self.banks: list[tuple[tuple[Array, ...], int]] = []  # Each with its count of references when it is idle.
        self.latest: tuple[Array, ...] = (None,) * len(variables)

    def take(self) -> tuple[Array, ...]:
        for arrays, idle in self.banks:
            if arrays is not self.latest and sum(map(sys.getrefcount, arrays)) == idle:
                break
        else:
            arrays = tuple([allocate(variable.shape, variable.dtype) for variable in self.variables])
            self.banks = [(arrays, sum(map(sys.getrefcount, arrays))), *self.banks[:3]]
        self.latest = arrays
        return arrays


class Memory:
    """Which place each variable has."""

    def __init__(self, program: Program, layout: Layout, groups: list[Group]) -> None:
        self.layout = layout
        every = [each for group in groups for each in group.flattened()]
        # What Python makes stays its own array. In a loop, it is copied to the arena if machine code reads it.
        outside = {root for group in groups if not group.is_native for root in group.stored}
        read = {root for group in every if group.is_native and not group.body for root in group.reads}
        self.computed = {r for group in every for r in group.stored if group.is_native or r in read} - outside
        arrays = {variable for variable in self.computed if variable.is_array}
        written = dict.fromkeys(tree.leaves(list(program.writes.values()), Variable))
        state = [v for v in written if v in arrays and layout.is_in_c_order(v)]
        self.new = {variable: position for position, variable in enumerate(state)}
        self.old = self._predecessors(program)
        outputs = dict.fromkeys(map(layout.root, program.results))
        self.fresh = [v for v in outputs if v in arrays and v not in self.new and v.kind is np.ndarray]
        # What only one function of a kernel uses can stay in its registers. The caller counts as a user too.
        self.uses = Counter([*outputs, *layout.constants, *(home for group in every for home in self.used_by(group))])

        self.offsets: dict[Variable, int] = {}
        self._size = 0
        self._free: dict[int, list[int]] = defaultdict(list)
        self._scratch = self.computed - {*state, *self.fresh, *layout.homes}
        constants = {variable: values for variable, values in layout.constants.items() if self.uses[variable] > 1}
        for variable in constants:
            self._give_room(variable)
        self._lay_out(groups, lasting=outputs)
        memory = allocate(self._size + _ALIGNMENT, np.uint8)
        self.arena = memory[-memory.ctypes.data % _ALIGNMENT :]
        for variable, values in constants.items():
            self.in_arena(variable)[...] = values

    def used_by(self, group: Group) -> list[Variable]:
        """The memory that a group itself reads or writes, leaving out the body of a loop."""
        task = group.tasks[0]
        if type(task) is Repeat:
            return [task.counter, *([task.length] if isinstance(task.length, Variable) else [])]
        return list(map(self.layout.home, group.reads | group.writes))

    def _predecessors(self, program: Program) -> dict[Variable, int]:
        """The inputs that the last call will have written, with their positions in its bank."""
        by_position: dict[int, Variable] = {}
        for slot, variable in program.reads.items():
            successor = program.writes.get(slot)
            is_in_a_bank = type(successor) is Variable and successor in self.new and successor.form == variable.form
            if is_in_a_bank and variable.is_array and self.layout.is_in_c_order(variable):
                by_position.setdefault(self.new[program.writes[slot]], variable)
        return {variable: position for position, variable in by_position.items()}

    def _lay_out(self, groups: list[Group], lasting: Any = ()) -> None:
        """Scratch memory is reused as soon as its last user has run, which keeps it in the cache."""
        last_user = {root: group for group in groups for root in group.reads | group.writes}
        own = set()  # A loop's body must not give away what is from outside it, as the next turn needs that again.
        for group in groups:
            for root in group.stored:
                if root in self._scratch and root not in self.offsets:
                    self._give_room(root)
                    own.add(root)
            self._lay_out(group.body)
            for root in group.reads | group.writes:
                if root in own and root not in lasting and last_user[root] is group:
                    self._free[room(root)].append(self.offsets[root])

    def _give_room(self, variable: Variable) -> None:
        if free := self._free[room(variable)]:
            self.offsets[variable] = free.pop()
        else:
            self.offsets[variable] = self._size
            self._size += room(variable)

    def in_arena(self, variable: Variable) -> Array:
        return variable.laid_out(np.ndarray(variable.size, variable.dtype, self.arena.data, self.offsets[variable]))
