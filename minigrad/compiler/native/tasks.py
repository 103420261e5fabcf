"""The few kinds of task that a program comes down to. Each operand is a Variable, broadcast as NumPy would."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from minigrad.compiler.program import Instruction, Variable

# Arrays of up to this many elements can stay in registers.
SMALL = 16


@dataclass(eq=False)
class Map:
    """An elementwise function: a ufunc, np.where, or None for a copy. Each operand is first cast to its dtype."""

    out: Variable
    operands: list[Variable]
    function: Any
    dtypes: list[np.dtype[Any]]


@dataclass(eq=False)
class Reduce:
    out: Variable
    operands: list[Variable]
    function: np.ufunc
    part: Variable  # A view of the result, with length 1 on each axis that is reduced.
    initial: Any


@dataclass(eq=False)
class Store:
    """Puts its operand into a part of an array, or adds it there."""

    out: Variable
    operands: list[Variable]
    part: Variable
    is_added: bool


@dataclass(eq=False)
class Require:
    """The kernel fails unless its operand is true everywhere."""

    operands: list[Variable]
    out = None


@dataclass(eq=False)
class Product:
    """A matrix product, of operands shaped (..., rows, inner, 1) and (..., 1, inner, columns)."""

    out: Variable
    operands: list[Variable]


@dataclass(eq=False)
class InPython:
    """Left to Python."""

    out: Variable
    operands: list[Variable]
    instruction: Instruction

    def __post_init__(self) -> None:
        self.callback = Variable(f"make_{self.out.name}", object())  # In a loop, the Python function that does it.


@dataclass(eq=False)
class Repeat:
    """A scan. `counter` goes through `range(length)`, and after each turn every carry gets its new value."""

    counter: Variable
    length: Variable | int
    is_reversed: bool
    tasks: list[Task]
    carries: dict[Variable, Variable]
    stacks: list[Variable]  # Those that its tasks write a row into on each turn.
    origin: str
    out = None

    @property
    def operands(self) -> list[Variable]:
        return [*self.carries, *([self.length] if isinstance(self.length, Variable) else [])]


Task: TypeAlias = Map | Reduce | Store | Require | Product | InPython | Repeat
