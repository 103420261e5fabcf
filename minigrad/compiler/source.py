"""Writing a program out as Python that calls NumPy. The same text is what users read and what replays."""

from __future__ import annotations

import builtins
import keyword
import math
import operator
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from minigrad.compiler import program
from minigrad.compiler.program import CheckFailed, Instruction, Variable, check, draw, leaves
from minigrad.ops import quick
from minigrad.randomness import generator

_TAKEN = {*dir(builtins), *keyword.kwlist, "run", "args", "kwargs", "old", "new", "held", "stream", "is_guarded"}
_ARRAYS = (np.ndarray, np.generic)


class Code(str):
    """Text that is already an expression."""


class Namespace(dict[str, Any]):
    """The objects that generated code refers to, by name."""

    def __init__(self) -> None:
        super().__init__(np=np, CheckFailed=CheckFailed, generator=generator)
        self._names: dict[int, str] = {}

    def name(self, value: Any, hint: str = "c") -> str:
        if id(value) not in self._names:
            name = re.sub(r"\W|\d", "", hint).strip("_") or "f"
            name = name if len(name) > 2 and name not in self and name not in _TAKEN else f"{name}{len(self)}_"
            self._names[id(value)], self[name] = name, value
        return self._names[id(value)]

    def code(self, value: Any, texts: dict[Variable, str] | None = None) -> str:
        """An expression for a value, or for nested containers of them."""
        kind = type(value)
        if kind is Variable:
            return texts.pop(value, value.name) if texts else value.name
        if kind is Code:
            return str(value)
        if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
            return repr(value)
        if kind is dict:
            return "{" + ", ".join(f"{self.code(key)}: {self.code(item, texts)}" for key, item in value.items()) + "}"
        if kind in (tuple, list, slice) or hasattr(kind, "_fields"):
            parts = (value.start, value.stop, value.step) if kind is slice else value
            items = ", ".join(self.code(item, texts) for item in parts)
            if kind is tuple:
                return f"({items}{',' * (len(value) == 1)})"
            return (
                f"[{items}]"
                if kind is list
                else f"{'slice' if kind is slice else self.name(kind, kind.__name__)}({items})"
            )
        if isinstance(value, np.dtype) and value.isnative and getattr(np, value.name, None) is value.type:
            return f"np.{value.name}"
        return "..." if value is Ellipsis else self.name(value)

    def function(self, function: Any) -> str:
        owner, name = getattr(function, "__self__", None), getattr(function, "__name__", "f")
        if isinstance(owner, np.ufunc):
            return f"{self.function(owner)}.{name}"
        for prefix, module in (("np", np), ("np.linalg", np.linalg)):
            if vars(module).get(name) is function:
                return f"{prefix}.{name}"
        return self.name(function, name)


class NumPySource:
    """Statements for instructions. With `tuned`, some calls give way to quicker ones with the same result."""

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
            is_plain = not (instruction.has_effect or instruction.shape_may_vary)
            if is_plain and uses[out] == 1 and out not in kept and len(text) < 60:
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
        function, args, names = instruction.function, instruction.args, self.names
        if function is operator.getitem:
            parts = args[1] if type(args[1]) is tuple and len(args[1]) > 1 else [args[1]]
            return f"{self._operand(args[0])}[{', '.join(map(self._index, parts))}]"
        if function is program.transpose and args[1] == (1, 0):
            return f"{self._operand(args[0])}.T"
        if function in (program.reshape, program.transpose, program.astype):
            return f"{self._operand(args[0])}.{function.__name__}({names.code(args[1])})"
        if function is check:
            return self._operand(args[0]) if args[0].size == 1 else f"{self._operand(args[0])}.all()"
        if (
            self.tuned
            and function == np.add.reduce
            and args[1:] == (None,)
            and not instruction.options
            and args[0].dtype == bool
        ):
            return f"np.intp(np.count_nonzero({names.code(args[0], self._inlined)}))"
        if self.tuned and function is np.broadcast_to and len(args) == 2:
            return f"{names.function(quick.broadcast_to)}({self._operand(args[0])}, {instruction.out.shape})"
        if self.tuned and function in (operator.matmul, np.matmul) and not instruction.options:
            function = quick.product
        elif self.tuned and instruction.out.shape and not instruction.options:
            args = _with_typed_constants(instruction)

        if function in program.OPERATORS:
            symbol = program.OPERATORS[function][0]
            if symbol == "abs":
                return f"abs({names.code(args[0], self._inlined)})"
            return symbol + self._operand(args[0]) if len(args) == 1 else f" {symbol} ".join(map(self._operand, args))
        head = f"generator().{args[0]}" if function is draw else names.function(function)
        written = [names.code(arg, self._inlined) for arg in args[function is draw :]]
        written += [f"{name}={names.code(value, self._inlined)}" for name, value in instruction.options.items()]
        return f"{head}({', '.join(written)})"

    def _operand(self, value: Any) -> str:
        if not self.tuned and isinstance(value, np.generic):
            return f"np.{value.dtype}({value})"
        text = bare = self.names.code(value, self._inlined)
        while bare != (bare := re.sub(r"\([^()]*\)|\[[^][]*\]", "", bare)):
            pass
        return text if re.fullmatch(r"[\w.]+", bare) else f"({text})"

    def _index(self, part: Any) -> str:
        if type(part) is not slice:
            return self.names.code(part, self._inlined)
        bounds = ["" if bound is None else self.names.code(bound) for bound in (part.start, part.stop, part.step)]
        return ":".join(bounds if bounds[2] else bounds[:2])


def ufunc_of(instruction: Instruction) -> np.ufunc | None:
    """The elementwise ufunc that an instruction calls, if it calls one."""
    function: Any = program.OPERATORS.get(instruction.function, (None, instruction.function))[1]
    is_elementwise = isinstance(function, np.ufunc) and function.nout == 1 and function.signature is None
    is_plain = not instruction.options and len(leaves(instruction.args)) == len(instruction.args)
    return (
        function
        if is_elementwise and is_plain and not any(type(a) in (list, tuple) for a in instruction.args)
        else None
    )


def loop_dtypes(ufunc: np.ufunc, args: Sequence[Any]) -> tuple[np.dtype[Any], ...]:
    """The dtypes that NumPy casts the arguments to, and that of the result."""
    kinds = [
        (arg.kind if arg.weak else arg.dtype) if type(arg) is Variable else getattr(arg, "dtype", type(arg))
        for arg in args
    ]
    return ufunc.resolve_dtypes((*[np.dtype(bool) if kind is bool else kind for kind in kinds], None))


def _with_typed_constants(instruction: Instruction) -> tuple[Any, ...]:
    """NumPy spends as long converting a Python number as multiplying a small array, so convert it now."""
    ufunc = ufunc_of(instruction)
    if ufunc is None or ufunc is np.power:
        return instruction.args
    pairs = zip(instruction.args, loop_dtypes(ufunc, instruction.args))
    return tuple(np.array(a, dtype) if np.isscalar(a) and dtype.kind == "f" else a for a, dtype in pairs)


def is_true(condition: str, scope: dict[str, Any]) -> bool:
    try:
        return bool(eval(condition, scope))
    except Exception:
        return False


def fits(expression: str, variable: Variable, names: Namespace) -> str:
    """A condition that a value has the type, shape and dtype that the program was traced with."""
    kind = f"type({expression}) is {names.name(variable.kind, variable.kind.__name__)}"
    if not variable.is_array:
        return kind
    if not variable.shape:  # A 0-d array and a NumPy scalar give the same results.
        kind = f"isinstance({expression}, {names.name(_ARRAYS)})"
    return (
        f"{kind} and {expression}.shape == {variable.shape} and {expression}.dtype == {names.name(variable.dtype, 'd')}"
    )
