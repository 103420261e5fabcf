"""A kernel: groups one after another in machine code, with a scan as a loop around some of them."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from minigrad.arrays import Function
from minigrad.compiler.native import machine
from minigrad.compiler.native.code import BYTE, INDEX, Routine
from minigrad.compiler.native.fusion import Group
from minigrad.compiler.native.memory import Memory
from minigrad.compiler.native.nests import Nest
from minigrad.compiler.native.places import Locator
from minigrad.compiler.native.tasks import SMALL, Product, Repeat
from minigrad.compiler.program import Variable

# LLVM takes more than proportionally longer over a longer function, so a long kernel is cut into several.
_TASKS_IN_A_FUNCTION = 400
# About how many operations a loop does before it looks for Ctrl-C: a few milliseconds' worth.
_WORK_BETWEEN_SIGNAL_CHECKS = 1 << 24


def build(groups: Sequence[Group], memory: Memory) -> tuple[Function, list[Variable]]:
    """`kernel(arena, *arguments)`, which returns whether its requirements held, and those arguments."""
    writer = _Writer(memory)
    writer.function("run", groups)
    kinds = [np.ndarray, *(each.kind if each.weak or not each.is_array else np.ndarray for each in writer.arguments)]
    return machine.kernel([*writer.declarations.values(), *map(str, writer.functions)], kinds), list(writer.arguments)


def _length(groups: Iterable[Group]) -> int:
    return sum(len(each.tasks) for group in groups for each in group.flattened())


def _pieces(groups: Sequence[Group]) -> list[list[Group]]:
    pieces: list[list[Group]] = []
    room = 0
    for group in groups:
        if (length := _length([group])) > room:
            pieces.append([])
            room = _TASKS_IN_A_FUNCTION
        pieces[-1].append(group)
        room -= length
    return pieces


def _work(group: Group) -> int:
    task = group.tasks[0]
    if type(task) is Repeat:
        return (task.length if type(task.length) is int else 1) * max(1, sum(map(_work, group.body)))
    return math.prod(group.shape or ()) * (task.operands[0].shape[-2] if type(task) is Product else len(group.tasks))


class _Writer:
    def __init__(self, memory: Memory) -> None:
        self.memory, self.layout = memory, memory.layout
        self.functions: list[Routine] = []
        self.declarations: dict[str, str] = {}
        self.arguments: dict[Variable, int] = {}  # With their places in the table, where the arena comes first.

    def function(self, name: str, groups: Sequence[Group]) -> None:
        code = Routine(name, self.declarations)
        self.functions.append(code)
        memory, uses = self.memory, Counter(self._used_here(groups))

        @functools.cache
        def from_the_table(place: int) -> str:
            slot = code.result(f"getelementptr ptr, ptr %table, i64 {place}", at_entry=True)
            return code.result(f"load ptr, ptr {slot}", at_entry=True)

        @functools.cache
        def local(home: Variable) -> str:
            return code.local(home.dtype, home.size)

        def locate(root: Variable) -> str:
            home = self.layout.home(root)
            if home not in memory.offsets:
                return from_the_table(self.arguments.setdefault(home, len(self.arguments) + 1))
            if home.size <= SMALL and uses[home] == memory.uses[home]:
                return local(home)
            return code.moved(from_the_table(0), BYTE, memory.offsets[home])

        self._block(code, groups, locate)

    def _used_here(self, groups: Sequence[Group]) -> list[Variable]:
        """What `_block` uses in its own function, once for each group that does."""
        if len(_pieces(groups)) > 1:
            return []
        native = [group for group in groups if group.is_native]
        return [home for group in native for home in (*self.memory.used_by(group), *self._used_here(group.body))]

    def _block(self, code: Routine, groups: Sequence[Group], locate: Locator) -> None:
        if len(pieces := _pieces(groups)) > 1:
            for piece in pieces:
                self.function(name := f"piece{len(self.functions)}", piece)
                code.require_call(name, "ptr %table")
            return
        for group in groups:
            if type(group.tasks[0]) is Repeat:
                self._repeat(code, group, locate)
            elif not group.is_native:
                self.declarations["call_back"] = machine.CALL_BACK
                code.require_call("call_back", f"ptr {locate(group.tasks[0].callback)}")
            else:
                Nest(code, group, self.layout, locate).write()

    def _repeat(self, code: Routine, group: Group, locate: Locator) -> None:
        loop = group.tasks[0]
        is_fixed = type(loop.length) is int
        length = code.constant(loop.length, INDEX) if is_fixed else code.load(locate(loop.length), INDEX)
        turns = max(1, _WORK_BETWEEN_SIGNAL_CHECKS // max(1, sum(map(_work, group.body))))
        with code.loop(length) as turn:
            code.store(locate(loop.counter), length - 1 - turn if loop.is_reversed else turn)
            self._block(code, group.body, locate)
            if not is_fixed or loop.length > turns:
                self.declarations["check_signals"] = machine.CHECK_SIGNALS
                with code.unless(((turn + 1) & (2 ** int(math.log2(turns)) - 1)).differs(0)):
                    code.require_call("check_signals", "")
