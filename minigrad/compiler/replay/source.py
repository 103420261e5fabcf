"""Writing a program out as Python that calls NumPy. The same text is what users read and what replays."""

from __future__ import annotations

import operator
import re
import weakref
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from minigrad.arrays import Array, Function
from minigrad.compiler.namespace import Namespace, fits
from minigrad.compiler.program import Instruction, Program, Variable, check, draw
from minigrad.compiler.replay import tuning
from minigrad.ops import facade


@dataclass
class Body:
    """The computing part of a replay. It leaves each variable that is written or returned under its name."""

    lines: list[str]
    borrowed: set[Variable]  # Those whose memory someone else may go on to write to.
    self_checked: frozenset[Variable] = frozenset()  # Inputs whose shapes `lines` checks.
    unshared: frozenset[Variable] = frozenset()  # Results that the caller can have as they are, with no copy.


class NumPySource:
    """Statements for instructions. They are `tuned` to be run, and otherwise plain, to be read."""

    def __init__(self, names: Namespace, tuned: bool) -> None:
        self.names, self.tuned = names, tuned
        self._inlined: dict[Variable, str] = {}

    def body(self, program: Program) -> list[str]:
        """A result that is used once is written into the expression that uses it, as a person would."""
        instructions, kept = program.instructions, set(program.results)
        uses = Counter(variable for instruction in instructions for variable in instruction.variables)
        lines: list[str] = []
        for instruction in instructions:
            out, text = instruction.out, self.expression(instruction)
            if instruction.is_movable and uses[out] == 1 and out not in kept and len(text) < 60:
                self._inlined[out] = text
            else:
                lines += self.statement(instruction, text)
        return freeing(lines, uses.keys() - kept) if self.tuned else lines

    def statement(self, instruction: Instruction, text: str | None = None) -> list[str]:
        text, out = text or self.expression(instruction), instruction.out
        if instruction.function is check:
            return [f"if not {text}: raise CheckFailed"]
        if not (instruction.shape_may_vary and self.tuned):
            return [f"{out.name} = {text}"]
        return [f"{out.name} = {text}", f"if not ({fits(out.name, out, self.names)}): raise CheckFailed"]

    def expression(self, instruction: Instruction) -> str:
        instruction = tuning.tuned(instruction) if self.tuned else instruction
        function, args, names = instruction.function, instruction.args, self.names
        if function is operator.getitem:
            parts = args[1] if type(args[1]) is tuple and args[1] else [args[1]]
            return f"{self._operand(args[0])}[{', '.join(map(self._index, parts))}]"
        if function is facade.transpose and args[1] == (1, 0):
            return f"{self._operand(args[0])}.T"
        if function in (facade.reshape, facade.transpose, facade.astype):
            return f"{self._operand(args[0])}.{function.__name__}({names.code(args[1])})"
        if function is check:
            return self._operand(args[0]) if args[0].size == 1 else f"{self._operand(args[0])}.all()"
        if function in facade.OPERATORS:
            symbol = facade.OPERATORS[function][0]
            if symbol == "abs":
                return f"abs({names.code(args[0], self._inlined)})"
            return symbol + self._operand(args[0]) if len(args) == 1 else f" {symbol} ".join(map(self._operand, args))
        head, args = (f"generator().{args[0]}", args[1:]) if function is draw else (names.function(function), args)
        written = [names.code(arg, self._inlined) for arg in args]
        written += [f"{name}={names.code(value, self._inlined)}" for name, value in instruction.options.items()]
        return f"{head}({', '.join(written)})"

    def _operand(self, value: Any) -> str:
        if not self.tuned and isinstance(value, np.generic):
            return f"np.{value.dtype}({value})"
        text = bare = self.names.code(value, self._inlined)
        while (shorter := re.sub(r"\([^()]*\)|\[[^][]*\]", "", bare)) != bare:
            bare = shorter  # What is inside brackets needs no more of them.
        return text if re.fullmatch(r"[\w.]+", bare) else f"({text})"

    def _index(self, part: Any) -> str:
        if type(part) is not slice:
            return self.names.code(part, self._inlined)
        bounds = ["" if bound is None else self.names.code(bound) for bound in (part.start, part.stop, part.step)]
        return ":".join(bounds if bounds[2] else bounds[:2])


def freeing(lines: list[str], variables: Iterable[Variable]) -> list[str]:
    """Delete each large array after its last use. That saves memory, and the next one finds it still in the cache."""
    remaining, result = {v.name for v in variables if v.size >= 2048 or not (v.is_array or v.weak)}, []
    for statement in reversed(re.split(r"\n(?! )", "\n".join(lines))):  # A loop counts as one statement.
        last = sorted(remaining.intersection(re.findall(r"\w+", statement)))
        remaining.difference_update(last)
        result += [f"del {', '.join(last)}"] * bool(last) + statement.splitlines()[::-1]
    return result[::-1]


def step_source(step: Program, name: str, names: Namespace, tuned: bool) -> list[str]:
    """A loop's step as a function from the carry, the xs and what it captures, to the new carry and the ys."""
    inputs = [*step.reads.values(), *step.inputs]
    # A Python number that was stacked comes back as a NumPy one, which would promote float32.
    lines = [f"{v.name} = {v.kind.__name__}({v.name})" for v in inputs if v.weak and tuned]
    lines += [*NumPySource(names, tuned).body(step), f"return {names.code((*step.writes.values(), *step.outputs))}"]
    return [f"def {name}({', '.join(v.name for v in inputs)}):", *(f"    {line}" for line in lines)]


_STEP_FUNCTIONS: weakref.WeakKeyDictionary[Program, Function] = weakref.WeakKeyDictionary()


def run_loop(step: Program, length: int, is_reversed: bool, carry: Any, xs: Any, captured: Any) -> tuple[Array, ...]:
    """The last carry and the stacked ys. If the xs have more than `length` rows, so do the ys."""
    if step not in _STEP_FUNCTIONS:
        source = "\n".join(step_source(step, "step", names := Namespace(), tuned=True))
        exec(source, scope := dict(names))
        _STEP_FUNCTIONS[step] = scope["step"]
    function, count = _STEP_FUNCTIONS[step], len(carry)
    ys = [np.empty((len(xs[0]) if xs else length, *y.shape), y.dtype) for y in step.outputs]
    for position in range(length)[:: -1 if is_reversed else 1]:
        results = function(*carry, *[x[position] for x in xs], *captured)
        carry = results[:count]
        for stacked, y in zip(ys, results[count:]):
            stacked[position] = y
    return (*[leaf if v.weak else np.array(leaf, order="C")[()] for v, leaf in zip(step.reads.values(), carry)], *ys)
