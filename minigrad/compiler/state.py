"""What a program reads afresh on every call and writes back at its end: arguments, Tensors and optimizer state.

Each piece lives in a slot, named by a Python expression such as `weight._data`.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from minigrad.arrays import Array, to_array
from minigrad.autograd.graph import Leaf
from minigrad.autograd.tensor import Tensor
from minigrad.compiler.guards import Captured
from minigrad.compiler.program import Variable, is_named_tuple, leaves
from minigrad.compiler.tracer import Trace, Tracer
from minigrad.errors import CompileError
from minigrad.ops.op import Op, Operand, Settings

UNSET: Any = object()


@dataclass
class Slot:
    expression: str
    path: str
    is_gradient: bool = False

    def get(self, scope: dict[str, Any]) -> Any:
        try:
            return eval(_parsed(self.expression, "eval"), scope)
        except AttributeError:
            return UNSET

    def set(self, scope: dict[str, Any], value: Any) -> None:
        if value is not UNSET:
            exec(_parsed(f"{self.expression} = value", "exec"), scope, {"value": value})
        elif self.get(scope) is not UNSET:
            exec(_parsed(f"del {self.expression}", "exec"), scope)


class Table(Operand):
    """A list or a pandas object among the arguments. It can go wherever data goes, and has no methods of its own."""

    __slots__ = ("kind", "tracer")
    __hash__ = None  # type: ignore[assignment]
    __array_ufunc__ = None

    def __init__(self, tracer: Tracer, kind: type) -> None:
        self.tracer, self.kind = tracer, kind

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.kind

    def __eq__(self, other: Any) -> Any:
        return NotImplemented if isinstance(other, Tensor) else self.tracer._unknown("Comparing a list or a table")

    __ne__ = __eq__

    def _plain(self) -> Array:
        return self.tracer._plain()

    def _apply(self, op: Op, args: Sequence[Any], settings: Settings) -> Any:
        return op(*[arg.tracer if type(arg) is Table else arg for arg in args], **settings)

    def __len__(self) -> int:
        return len(self.tracer)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.kind, name):
            raise AttributeError(name)
        self.tracer.trace.fail(CompileError(f"A list or pandas argument has no .{name} here. Pass an ndarray."))


class Load(NamedTuple):
    expression: str
    path: str
    is_argument: bool  # A bare array, which the caller may go on to change.


class Inputs:
    """Puts Tracers in place of the arguments and the state, and notes how to fetch each on a later call."""

    def __init__(self, captured: Captured, trace: Trace, lists_are_data: bool) -> None:
        self.captured, self.names, self.trace = captured, captured.names, trace
        self.lists_are_data = lists_are_data
        self.slots: list[Slot] = []
        self.loads: dict[Variable, Load] = {}
        self.conditions: list[tuple[str, str]] = []  # With the path of what each is about.
        self.tensors: dict[int, tuple[Tensor, str]] = {}  # With an expression for each.
        self._counters: dict[int, tuple[Tracer, str]] = {}
        self._arguments: list[tuple[Tensor, str]] = []

    def argument(self, value: Any, expression: str, path: str) -> Any:
        """What the traced function gets in place of one argument."""
        kind, names = type(value), self.names
        if isinstance(value, Tensor):
            self._arguments.append((value, expression))
            self.conditions.append((f"type({expression}) is {names.name(kind, kind.__name__)}", path))
            return value
        if isinstance(value, np.ndarray | np.generic) and kind in (np.ndarray, np.memmap, value.dtype.type):
            if kind is np.memmap or not value.dtype.isnative:
                return self._converted(value, expression, path)
            return self._tracer(value, expression, path, is_argument=True)
        if hasattr(kind, "iloc") or (self.lists_are_data and _is_list_of_numbers(value)):
            return Table(self._converted(value, expression, path), kind)
        if kind in (tuple, list, dict) or is_named_tuple(kind):
            keys = list(value) if kind is dict else range(len(value))
            same = f"len({expression}) == {len(value)}"
            if kind is dict and value:
                same = f"[*{expression}] == {names.code(keys)}"
            if expression not in ("args", "kwargs"):
                same = f"type({expression}) is {names.name(kind, kind.__name__)} and {same}"
            self.conditions.append((same, path))
            items = [self.argument(value[key], f"{expression}[{names.code(key)}]", f"{path}[{key!r}]") for key in keys]
            return dict(zip(keys, items)) if kind is dict else getattr(kind, "_make", kind)(items)
        self.captured.bind(expression, value, path)
        self.captured.walk(value, path)
        return value

    def _converted(self, value: Any, expression: str, path: str) -> Tracer:
        self.conditions.append((f"type({expression}) is {self.names.name(type(value))}", path))
        return self._tracer(to_array(value), f"{self.names.name(to_array, 'to_array')}({expression})", path)

    def _tracer(self, value: Any, expression: str, path: str, is_argument: bool = False) -> Tracer:
        if type(value) is int and value in self._counters:  # Step counts usually agree, and so share their work.
            tracer, first = self._counters[value]
            self.conditions.append((f"{expression} == {first}", path))
            return tracer
        variable = self.trace.variable(value, (re.findall(r"[A-Za-z]\w*", path) or ["x"])[-1] + "_")
        self.loads[variable] = Load(expression, path, is_argument)
        tracer = Tracer(self.trace, variable, value, is_shared=True)
        if type(value) is int:
            self._counters[value] = tracer, expression
        return tracer

    def find_slots(self) -> None:
        """Call this once the arguments and everything captured are known."""
        names, captured = self.names, self.captured
        for key, (tensor, expression, path) in self._distinct_tensors().items():
            self.tensors[key] = tensor, expression
            self.slots.append(Slot(f"{expression}._data", path))
            leaf = names.name(tensor._node, "n") if key in captured.tensors else f"{expression}._node"
            if type(tensor._node) is Leaf:
                fields = ("grad", "applied", "stale")
                self.slots += [Slot(f"{leaf}.{field}", f"{path}.{field}", is_gradient=True) for field in fields]
        for optimizer, path in captured.optimizers:
            values, states = names.name(vars(optimizer)), names.name(optimizer.state)
            self.slots += [Slot(f"{values}[{key!r}]", f"{path}.{key}") for key in ("lr", "steps")]
            self.conditions.append((f"{values}['state'] is {states}", f"{path}.state"))
            self.slots += [Slot(f"{states}[{i}]", f"{path}.state[{i}]") for i in range(len(optimizer.state))]
        for module in captured.modules:
            self.slots.append(Slot(f"{names.name(vars(module))}['training']", "the training mode"))

    def _distinct_tensors(self) -> dict[int, tuple[Tensor, str, str]]:
        """Each Tensor once, with its expression and path. Which arguments are the same Tensor is guarded."""
        names, captured = self.names, self.captured
        known = {key: (tensor, names.name(tensor, "t"), path) for key, (tensor, path) in captured.tensors.items()}
        for tensor, expression, path in known.values():
            if tensor._node is not None and type(tensor._node) is not Leaf:
                raise CompileError(f"Cannot compile this function: {path} has a graph from outside it. Use .detach().")
            self.conditions.append((f"{expression}._node is {names.name(tensor._node)}", f"{path}.requires_grad"))
        for tensor, expression in self._arguments:
            if id(tensor) in known:
                self.conditions.append((f"{expression} is {known[id(tensor)][1]}", expression))
                continue
            others = [f"{expression} is not {each}" for _, each, _ in list(known.values())[len(captured.tensors) :]]
            others.append(f"id({expression}) not in {names.name(frozenset(captured.tensors))}")
            others.append(f"type({expression}._node) is {names.name(type(tensor._node))}")
            self.conditions.append((" and ".join(others), expression))
            known[id(tensor)] = tensor, expression, "argument"
        return known

    def stand_in(self, value: Any, expression: str, path: str) -> Any:
        """What a slot holds while tracing. Arrays and numbers are traced; the structure around them is guarded."""
        if isinstance(value, np.ndarray | np.generic) or type(value) in (int, float):
            return self._tracer(value, expression, path)
        if type(value) in (dict, tuple, list):
            keys = list(value) if type(value) is dict else range(len(value))
            self.conditions.append((f"len({expression}) == {len(value)}", path))  # A missing key fails the load.
            items = [self.stand_in(value[key], f"{expression}[{key!r}]", f"{path}[{key!r}]") for key in keys]
            return dict(zip(keys, items)) if type(value) is dict else type(value)(items)
        if value is not None and type(value) not in (bool, str):
            raise CompileError(f"Cannot compile this function: {path} is a {type(value).__name__}. Keep arrays there.")
        self.conditions.append((f"{expression} {'==' if type(value) is str else 'is'} {value!r}", path))
        return value

    @contextmanager
    def restored_on_error(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[None]:
        """A step that raises leaves the state as it was."""
        scope = {**self.names, "args": args, "kwargs": kwargs}
        saved = [slot.get(scope) for slot in self.slots]
        try:
            yield
        except BaseException:
            for slot, value in zip(self.slots, saved):
                slot.set(scope, value)
            raise


def _is_list_of_numbers(value: Any) -> bool:
    return type(value) is list and bool(value) and all(type(item) in (int, float, bool) for item in leaves(value))


@functools.lru_cache(maxsize=4096)
def _parsed(code: str, mode: str) -> Any:
    return compile(code, "<slot>", mode)
