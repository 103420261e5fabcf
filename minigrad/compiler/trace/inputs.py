"""What a program reads afresh on every call: its arguments, and the state of Tensors, Modules and optimizers."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from minigrad import tree
from minigrad.arrays import Array, column_names, to_array
from minigrad.autograd import Tensor
from minigrad.columns import labels_of
from minigrad.compiler.capture import hooks
from minigrad.compiler.capture.objects import Captured
from minigrad.compiler.namespace import Namespace
from minigrad.compiler.program import Variable
from minigrad.compiler.trace.overlay import Overlay
from minigrad.compiler.trace.tracer import Trace, Tracer
from minigrad.errors import CompileError
from minigrad.ops.stand_in import StandIn


class Table(StandIn):
    """A list or a table among the arguments. It can go wherever data goes, and has no methods of its own."""

    __slots__ = ("kind", "labels", "tracer")
    __hash__ = None  # type: ignore[assignment]
    __array_ufunc__ = None

    def __init__(self, tracer: Tracer, kind: type, labels: Callable[[], Any]) -> None:
        self.tracer, self.kind, self.labels = tracer, kind, labels  # type: ignore[method-assign]

    def with_columns(self, positions: list[int]) -> Table:
        return Table(self.tracer[..., np.array(positions)], self.kind, lambda: [self.labels()[i] for i in positions])  # type: ignore[index]

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.kind

    def snapshot(self) -> Array:
        return self.tracer.snapshot()

    def __len__(self) -> int:
        return len(self.tracer)

    def _refuse(self, other: Any = None, *rest: Any, **options: Any) -> Any:
        if isinstance(other, Tensor):
            return NotImplemented
        self.tracer.trace.fail(CompileError("A list or a table can only be passed on as data here. Pass an ndarray."))

    __eq__ = __ne__ = __iter__ = __getitem__ = __repr__ = __array__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = _refuse

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.kind, name):
            raise AttributeError(name)
        self.tracer.trace.fail(CompileError(f"A list or a table has no .{name} here. Pass an ndarray."))


class Load(NamedTuple):
    expression: str
    path: str
    strides: tuple[int, ...]


class Inputs:
    """Makes Tracers for the arguments and the state, and notes how to fetch each on a later call."""

    def __init__(self, trace: Trace, lists_are_data: bool, data_floats: frozenset[int]) -> None:
        self.data_floats = data_floats
        self.names, self.trace, self.lists_are_data = Namespace(), trace, lists_are_data
        self.overlay = Overlay(self.names, self.state, self.require)
        self.captured = Captured(self.names, self.overlay.add_captured)
        self.loads: dict[Variable, Load] = {}
        self.conditions: list[tuple[str, str]] = []  # With the path of what each is about.
        self._counters: dict[int, Tracer] = {}

    def require(self, condition: str, path: str) -> None:
        self.conditions.append((condition, path))

    def arguments(self, given: Any, name: str) -> Any:
        """What the traced function gets in place of `args` or `kwargs`."""

        def is_branch(value: Any) -> bool:
            return tree.is_container(value) and not (self.lists_are_data and _is_list_of_numbers(value))

        return self._traced_tree(given, name, name, self._argument, is_branch)

    def state(self, value: Any, expression: str, path: str) -> Any:
        """What the traced function gets for one attribute of state."""
        return self._traced_tree(value, expression, path, self._state, tree.is_container)

    def _traced_tree(self, value: Any, expression: str, path: str, leaf: Any, is_branch: tree.Test) -> Any:
        """The leaves are traced, and the structure around them is guarded."""
        names, first = self.names, len(self.conditions)

        def at(keys: tree.Path) -> tuple[str, str]:
            return expression + "".join(f"[{names.code(key)}]" for key in keys), path + tree.subscripts(keys)

        def join(container: Any, items: list[Any], keys: tree.Path) -> Any:
            (where, what), kind = at(keys), type(container)
            same = f"len({where}) == {len(container)}"  # In state, a missing key fails the load.
            if leaf == self._argument and (keys or container):
                same = f"[*{where}] == {names.code(list(container))}" if isinstance(container, dict) else same
                same = f"type({where}) is {names.name(kind, kind.__name__)} and {same}" if keys else same
            self.conditions.insert(first, (same, what))
            if kind not in (tuple, list, dict):
                self.captured.visit(kind, what)
            return tree.rebuilt(container, items)

        return tree.fold(value, lambda item, keys: leaf(item, *at(keys)), join, is_branch)

    def _argument(self, value: Any, expression: str, path: str) -> Any:
        kind = type(value)
        if isinstance(value, Tensor) and not hasattr(value, "__dict__"):
            self.overlay.add_argument(value, expression, path)
            return value
        if id(value) in self.data_floats:
            return self._tracer(value, expression, path)
        if isinstance(value, np.ndarray | np.generic) and kind in (np.ndarray, np.memmap, value.dtype.type):
            if kind is np.memmap or not value.dtype.isnative:
                return self._converted(value, expression, path)
            return self._tracer(value, expression, path)
        is_a_column = hasattr(kind, "iloc") or hasattr(kind, "null_count")
        if kind is list or is_a_column or (hasattr(kind, "schema") and column_names(value)):
            return self._table(value, expression, path)
        self.captured.bind(expression, value, path)
        return value

    def _table(self, value: Any, expression: str, path: str) -> Table:
        def labels() -> Any:
            """They are guarded only once a model has asked for them."""
            found = hooks.unheard(labels_of, value)
            self.require(f"{self.names.name(labels_of)}({expression}) == {self.names.name(found)}", f"{path}'s columns")
            return found

        return Table(self._converted(value, expression, path), type(value), labels)

    def _state(self, value: Any, expression: str, path: str) -> Any:
        if isinstance(value, np.ndarray | np.generic) or type(value) in (int, float):
            return self._tracer(value, expression, path)
        if value is not None and type(value) not in (bool, str):
            raise CompileError(f"Cannot compile this function: {path} is a {type(value).__name__}. Keep arrays there.")
        self.require(f"{expression} {'==' if type(value) is str else 'is'} {value!r}", path)
        return value

    def _converted(self, value: Any, expression: str, path: str) -> Tracer:
        self.require(f"type({expression}) is {self.names.name(type(value))}", path)
        return self._tracer(to_array(value), f"{self.names.name(to_array, 'to_array')}({expression})", path)

    def _tracer(self, value: Any, expression: str, path: str) -> Tracer:
        if type(value) is int and value in self._counters:  # Step counts usually agree, and so share their work.
            tracer = self._counters[value]
            self.require(f"{expression} == {self.loads[tracer.variable].expression}", path)
            return tracer
        variable = self.trace.variable(value, (re.findall(r"[A-Za-z]\w*", path) or ["x"])[-1] + "_")
        self.loads[variable] = Load(expression, path, getattr(value, "strides", ()))
        tracer = Tracer(self.trace, variable, value, is_shared=True)
        if type(value) is int:
            self._counters[value] = tracer
        return tracer


def _is_list_of_numbers(value: Any) -> bool:
    return type(value) is list and bool(value) and all(type(item) in (int, float, bool) for item in tree.leaves(value))
