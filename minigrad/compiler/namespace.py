"""Generated code: naming the objects that it refers to, and writing values and conditions as text."""

from __future__ import annotations

import builtins
import keyword
import math
import re
from typing import Any

import numpy as np

from minigrad import tree
from minigrad.compiler.program import CheckFailed, Variable
from minigrad.errors import ignoring_errors, raise_if_interruption
from minigrad.randomness import generator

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
