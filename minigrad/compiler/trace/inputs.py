"""What a program reads afresh on every call: its arguments, and the state of Tensors, Modules and optimizers.

The traced function sees that state through an overlay, so the real state is never touched.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from minigrad import tree
from minigrad.arrays import Array, column_names, to_array
from minigrad.autograd import Tensor
from minigrad.autograd.leaves import Leaf
from minigrad.autograd.views import View, base_of
from minigrad.columns import labels_of
from minigrad.compiler.capture import hooks
from minigrad.compiler.capture.guards import Captured
from minigrad.compiler.program import Variable
from minigrad.compiler.source import Namespace
from minigrad.compiler.trace.tracer import Trace, Tracer, symbolic
from minigrad.errors import CompileError
from minigrad.ops.stand_in import StandIn
from minigrad.state import Stateful

_SHARED = "It writes into a Tensor that is, or has, a view made outside. Use a .copy() for the view."
_NEW_NODE = "It sets requires_grad, or stores a graph. Store t.detach(), or do it outside."


class Slot(NamedTuple):
    """One array or number of state: `owner.attribute[key][key]...`."""

    owner: int  # Its id.
    attribute: str
    keys: tree.Path


def slots(owner: object, attribute: str, value: Any) -> dict[Slot, Any]:
    """The leaves of an attribute's value, in order."""
    found = tree.walk(value, tree.branches)
    return {Slot(id(owner), attribute, keys): leaf for keys, leaf in found if not tree.is_container(leaf)}


@dataclass
class WriteLog:
    """What the step of a loop assigns to, in objects that were there before it."""

    before: dict[tuple[int, str], tuple[Any, str, Any]] = field(default_factory=dict)  # The object, name and old value.
    made: set[int] = field(default_factory=set)


class Write(NamedTuple):
    expression: str  # How the attribute is read.
    target: str  # How it is assigned, which skips any __setattr__.
    path: str
    value: Any
    keeps_form: bool


@dataclass
class Owner:
    """An object with state, and an expression that finds it on a later call."""

    instance: Any
    expression: str
    path: str
    is_captured: bool
    values: dict[str, Any] = field(default_factory=dict)
    as_read: dict[str, Any] = field(default_factory=dict)

    def has_changed(self, name: str) -> bool:
        now, before = tree.mapped(symbolic, self.values[name]), self.as_read.get(name, hooks.ABSENT)
        return bool(tree.mapped(id, now) != tree.mapped(id, before))


class Overlay:
    def __init__(
        self, names: Namespace, traced: Callable[[Any, str, str], Any], require: Callable[[str, str], None]
    ) -> None:
        self.names, self._traced, self._require = names, traced, require
        self.owners: dict[int, Owner] = {}
        self._made: set[int] = set()  # The objects that the function has made itself.
        self._logs: list[WriteLog] = []

    def add_captured(self, instance: Stateful, path: str) -> None:
        name = self.names.name(instance, "t" if isinstance(instance, Tensor) else "c")
        if (owner := self.owners.get(id(instance))) is not None:  # It is an argument too.
            self._require(f"{owner.expression} is {name}", owner.path)
            owner.is_captured = True
        else:
            self._add(Owner(instance, name, path, is_captured=True))

    def add_argument(self, tensor: Tensor, expression: str, path: str) -> None:
        if (owner := self.owners.get(id(tensor))) is not None:
            self._require(f"{expression} is {owner.expression}", path)
        else:
            self._require(f"type({expression}) is {self.names.name(type(tensor), type(tensor).__name__)}", path)
            self._add(Owner(tensor, expression, path, is_captured=False))

    def _add(self, owner: Owner) -> None:
        self.owners[id(owner.instance)] = owner
        hooks.intercept_state(type(owner.instance))

    def get(self, instance: Any, name: str, real: Callable[[Any], Any]) -> Any:
        owner = self.owners.get(id(instance))
        if owner is None:
            return real(instance)
        if name not in owner.values:
            value = hooks.without_hooks(lambda: self._first_read(owner, name, real(instance)))
            owner.values[name], owner.as_read[name] = value, tree.mapped(symbolic, value)
        return owner.values[name]

    def get_real(self, instance: Any, name: str, real: Callable[[Any], Any]) -> Any:
        """For an op that runs as one call. A program writes state only at its end, so that op sees the old values."""
        owner = self.owners.get(id(instance))
        if owner is not None and name in owner.values and owner.has_changed(name):
            raise CompileError(f"An op reads {owner.path} after the function has changed it. Pass it as an input.")
        return real(instance)

    def _first_read(self, owner: Owner, name: str, value: Any) -> Any:
        expression = f"{owner.expression}.{name}"
        if name != "_node":
            return self._traced(value, expression, owner.path if name == "_storage" else f"{owner.path}.{name}")
        if value is not None and type(value) is not Leaf:
            if owner.is_captured:
                raise CompileError(f"{owner.path} has a graph from outside the function. Use its .detach().")
            self._require(f"type({expression}) is {self.names.name(type(value))}", owner.path)
            return value
        same = f"{expression} is {self.names.name(value, 'n')}" if owner.is_captured or value is None else None
        self._require(same or f"type({expression}) is {self.names.name(Leaf, 'Leaf')}", f"{owner.path}.requires_grad")
        if value is not None:
            self._add(Owner(value, self.names.name(value) if same else expression, owner.path, owner.is_captured))
        return value

    def set(self, instance: Any, name: str, value: Any, hook: hooks.StateHook) -> None:
        for log in self._logs:
            if id(instance) not in log.made and (id(instance), name) not in log.before:
                try:
                    log.before[id(instance), name] = instance, name, self.get(instance, name, hook.real)
                except AttributeError:
                    log.made.add(id(instance))
        if (owner := self.owners.get(id(instance))) is not None:
            if name == "_node":  # nn.functional_call changes it for a while. `writes` sees that it is put back.
                self.get(instance, name, hook.real)
                if type(value) is Leaf and value is not owner.as_read[name]:
                    raise CompileError(_NEW_NODE)
            owner.values[name] = value
            return
        if id(instance) not in self._made and isinstance(instance, Tensor | Leaf) and type(instance) is not View:
            try:
                hook.real(instance)
            except AttributeError:
                self._made.add(id(instance))
            else:  # It existed before, yet the function was not given it: it is the base of a view that was.
                raise CompileError(_SHARED)
        hook.set_real(instance, value)

    @contextlib.contextmanager
    def undoing_writes(self) -> Iterator[WriteLog]:
        self._logs.append(log := WriteLog())
        try:
            yield log
        finally:
            self._logs.pop()
            for instance, name, value in log.before.values():
                object.__setattr__(instance, name, value)

    def state(self) -> tuple[dict[Hashable, Variable], dict[Hashable, Any]]:
        """The slots that the function has read, and those that it has written."""
        reads: dict[Any, Any] = {}
        writes: dict[Any, Any] = {}
        for owner in self.owners.values():
            for name, value in owner.values.items():
                reads |= slots(owner.instance, name, owner.as_read.get(name))
                writes |= slots(owner.instance, name, tree.mapped(symbolic, value)) if owner.has_changed(name) else {}
        return {slot: value for slot, value in reads.items() if type(value) is Variable}, writes

    def writes(self) -> Iterator[Write]:
        """What the function has changed."""
        for owner in self.owners.values():
            for name in filter(owner.has_changed, owner.values):
                new, old = tree.mapped(symbolic, owner.values[name]), owner.as_read.get(name, hooks.ABSENT)
                if name == "_node":
                    raise CompileError(_NEW_NODE)
                target = expression = f"{owner.expression}.{name}"
                if not isinstance(owner.instance, Tensor | Leaf):
                    target = f"{self.names.name(vars(owner.instance))}[{name!r}]"
                path = owner.path if name == "_storage" else f"{owner.path}.{name}"
                yield Write(expression, target, path, new, old is hooks.ABSENT or form_of(old) == form_of(new))

    def guard_aliasing(self, writes: list[Write]) -> None:
        """A later call must have the same Tensors in common, and nothing that is written may have an outside view."""
        names, changed = self.names, {write.expression for write in writes}
        tensors = [owner for owner in self.owners.values() if isinstance(owner.instance, Tensor)]
        captured = names.name(frozenset(id(owner.instance) for owner in tensors if owner.is_captured))
        arguments = [owner for owner in tensors if not owner.is_captured]
        for position, owner in enumerate(arguments):
            others = [f"{owner.expression} is not {earlier.expression}" for earlier in arguments[:position]]
            self._require(" and ".join([*others, f"id({owner.expression}) not in {captured}"]), owner.path)
        written = [owner for owner in tensors if f"{owner.expression}._storage" in changed]
        for view in (owner for owner in tensors if type(owner.instance) is View):
            if any(base_of(view.instance) is owner.instance or owner is view for owner in written):
                raise CompileError(_SHARED)
            if written and not (view.is_captured and all(owner.is_captured for owner in written)):
                bases = "".join(f"id({owner.expression}), " for owner in written)
                self._require(f"id({names.name(base_of)}({view.expression})) not in ({bases})", view.path)


def form_of(value: Any) -> Any:
    """What a program for this value takes for granted: its structure, shapes and dtypes, and all that is no number."""

    def of_leaf(leaf: Any) -> Any:
        leaf = Variable("", leaf) if type(leaf) in (int, float) else symbolic(leaf)
        return (leaf.shape, leaf.dtype, getattr(leaf, "weak", False)) if hasattr(leaf, "shape") else leaf

    return tree.mapped(of_leaf, value)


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
            found = hooks.without_hooks(labels_of, value)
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
