"""Writing values, conditions and programs as Python source. The same text is what users read and what replays."""

from __future__ import annotations

import builtins
import keyword
import math
import operator
import re
import weakref
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from minigrad import tree
from minigrad.arrays import FLOATS, Array, Function
from minigrad.compiler.program import CheckFailed, Instruction, Program, Variable, check, draw
from minigrad.errors import ignoring_errors, raise_if_interruption
from minigrad.ops import linalg, shape, sums
from minigrad.randomness import generator
from minigrad.transforms import facade

_TAKEN = {*dir(builtins), *keyword.kwlist, "run", "args", "kwargs", "held", "stream", "error", "length", "loop"}
_ARRAYS = (np.ndarray, np.generic)


class Code(str):
    """Text that is already an expression."""


class Namespace(dict[str, Any]):
    """The objects that generated code refers to, by name."""

    def __init__(self) -> None:
        super().__init__(
            np=np, CheckFailed=CheckFailed, generator=generator, raise_if_interruption=raise_if_interruption
        )
        self._names: dict[int, str] = {}

    def name(self, value: Any, hint: str = "c") -> str:
        if id(value) not in self._names:
            name = re.sub(r"\W|\d", "", hint).strip("_") or "f"
            name = name if len(name) > 2 and name not in self and name not in _TAKEN else f"{name}{len(self)}_"
            self._names[id(value)], self[name] = name, value
        return self._names[id(value)]

    def code(self, value: Any, texts: dict[Variable, str] | None = None) -> str:
        """An expression for a value, or for a tree of them. `texts` has expressions to use in place of variables."""
        return str(tree.fold(value, lambda leaf, path: self._leaf(leaf, texts or {}), self._container))

    def _container(self, container: Any, items: list[str], path: tree.Path) -> str:
        kind = type(container)
        if isinstance(container, dict):
            text = "{" + ", ".join(f"{self.code(key)}: {item}" for key, item in zip(container, items)) + "}"
            return text if kind is dict else f"{self.name(kind, kind.__name__)}({text})"
        if kind is tuple:
            return f"({', '.join(items)}{',' * (len(items) == 1)})"
        text = f"[{', '.join(items)}]"
        return text if kind is list else f"{self.name(kind, kind.__name__)}._make({text})"

    def _leaf(self, value: Any, texts: dict[Variable, str]) -> str:
        kind = type(value)
        if kind is Variable:
            return texts.pop(value, str(value.name))
        if kind is Code:
            return str(value)
        if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
            return repr(value)
        if kind is slice:
            return f"slice{self.code((value.start, value.stop, value.step))}"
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


def is_true(condition: str, scope: dict[str, Any]) -> bool:
    with ignoring_errors():
        return bool(eval(condition, scope))
    return False


def fits(expression: str, variable: Variable, names: Namespace) -> str:
    """A condition that a value has the type, shape and dtype that the program was traced with."""
    kind = f"type({expression}) is {names.name(variable.kind, variable.kind.__name__)}"
    if not variable.is_array:
        return kind
    if not variable.shape and variable.dtype.kind == "f":  # An optimizer turns a 0-d array into a NumPy scalar.
        kind = f"isinstance({expression}, {names.name(_ARRAYS)})"
    dtype = names.name(variable.dtype, "d")
    return f"{kind} and {expression}.shape == {variable.shape} and {expression}.dtype == {dtype}"


@dataclass
class Body:
    """The computing part of a replay. It leaves each variable that is written or returned under its name."""

    lines: list[str]
    borrowed: set[Variable]  # Those whose memory someone else may go on to write to.
    self_checked: frozenset[Variable] = frozenset()  # Inputs whose shapes `lines` checks.
    unshared: frozenset[Variable] = frozenset()  # Results that the caller can have as they are, with no copy.
    report: tuple[str, ...] = ()  # If it has kernels, what is in them and what is not.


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
        instruction = _quicker(instruction) if self.tuned else instruction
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


def _quicker(instruction: Instruction) -> Instruction:
    """A NumPy call with the same result, to take this one's place in a replay."""
    function, args, options, out = instruction.function, instruction.args, instruction.options, instruction.out
    if function == np.add.reduce and options.keys() - {"keepdims"} == {"axis"} and hasattr(args[0], "dtype"):
        return _total(instruction)
    if function in (np.cumsum, np.searchsorted, np.argsort) and getattr(args[0], "kind", None) is np.ndarray:
        return replace(instruction, function=getattr(np.ndarray, function.__name__))  # Its wrapper takes a microsecond.
    if len(args) == 2 and not options:
        if function is np.broadcast_to:
            ours = shape.broadcast_to.forward
            return replace(instruction, function=ours, args=args[:1], options={"shape": out.shape})
        if function in (operator.matmul, np.matmul):
            are_small = all(_is_small_matrix(arg) for arg in args)
            return replace(instruction, function=np.ndarray.dot if are_small else linalg.product)
    if not out.shape or instruction.ufunc in (None, np.power):
        return instruction
    # NumPy spends as long converting a Python number as multiplying a small array, so convert it now.
    pairs = zip(args, instruction.loop_dtypes())
    typed = [np.array(arg, dtype) if np.isscalar(arg) and dtype.kind == "f" else arg for arg, dtype in pairs]
    return replace(instruction, args=tuple(typed))


def _is_small_matrix(x: Any) -> bool:
    """For these, choosing a route at run time would take longer than the product that it comes to."""
    sizes = getattr(x, "shape", ())
    return (
        isinstance(x, Variable | np.ndarray)
        and len(sizes) == 2
        and 1 < min(sizes) <= max(sizes) <= 256
        and x.dtype in FLOATS
    )


def _total(instruction: Instruction) -> Instruction:
    x, axis = instruction.args[0], instruction.options["axis"]
    axis = axis[0] if type(axis) is tuple and len(axis) == 1 else axis
    if axis is None and x.dtype == bool and not instruction.out.shape:
        return replace(instruction, function=count, args=(x,), options={})
    if type(axis) is not int or not _is_small_matrix(x):
        return replace(instruction, function=sums.total) if x.size > sums.LONG_SUM else instruction
    ones = np.ones((x.shape[axis], 1) if instruction.options.get("keepdims") else x.shape[axis], x.dtype)
    return replace(instruction, function=np.ndarray.dot, args=(x, ones) if axis % 2 else (ones.T, x), options={})


def count(mask: Array) -> Array:
    return np.intp(np.count_nonzero(mask))
