"""Writing a program out as Python that calls NumPy. The same text is what users read and what replays."""

from __future__ import annotations

import operator
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from minigrad.compiler.namespace import Namespace, fits
from minigrad.compiler.program import Instruction, Variable, check, draw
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

    def body(self, instructions: Sequence[Instruction], results: Iterable[Variable]) -> list[str]:
        """A result that is used once is written into the expression that uses it, as a person would."""
        kept = set(results)
        uses = Counter(variable for instruction in instructions for variable in instruction.variables)
        pending: dict[Variable, list[Variable]] = {}  # What each inlined expression reads.
        statements: list[tuple[list[str], list[Variable]]] = []
        for instruction in instructions:
            out = instruction.out
            reads = [each for variable in instruction.variables for each in pending.pop(variable, [variable])]
            text = self.expression(instruction)
            if instruction.is_movable and uses[out] == 1 and out not in kept and len(text) < 60:
                self._inlined[out], pending[out] = text, reads
            else:
                statements.append((self.statement(instruction, text), reads))

        lines: list[str] = []
        for statement, reads in reversed(statements):
            # Freeing an array after its last use lets the next one reuse memory that is still in the cache.
            last = [v.name for v in dict.fromkeys(reads) if v not in kept and v.size >= 2048 and self.tuned]
            kept.update(reads)
            lines += [f"del {', '.join(last)}"] * bool(last) + statement[::-1]
        return lines[::-1]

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
            parts = args[1] if type(args[1]) is tuple and len(args[1]) > 1 else [args[1]]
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
