"""Finding everything that a function can read, as conditions to check before each replay.

The walk follows closures, defaults, globals, container items, and the attributes and methods that the code
names. What it does not recognise, it refuses.
"""

from __future__ import annotations

import builtins
import contextlib
import dis
import enum
import functools
import inspect
import types
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from minigrad.autograd.tensor import Tensor
from minigrad.compiler.allowed import (
    FILE_METHODS,
    IMMUTABLE,
    IMPURE_NAMES,
    PLAIN_CLASSES,
    impure,
    is_pure,
    refusal,
)
from minigrad.compiler.namespace import Namespace, is_true
from minigrad.nn.module import Module, members
from minigrad.ops.op import Op, is_ours
from minigrad.optim import Optimizer

MAX_ARRAY_BYTES = 16 << 20
MAX_GUARDS = 20_000

_REFLECTION = {"getattr", "setattr", "hasattr", "vars", "__dict__", "attrgetter", "methodcaller", "__getattribute__"}
_CONSTRUCTORS = {"__init__", "__post_init__"}
_NEVER_IN_A_STEP = {
    *("__new__", "__repr__", "__del__", "__getstate__", "__setstate__", "__init_subclass__", "__reduce__"),
    *("__reduce_ex__", "__annotate__", "__annotate_func__", "__replace__"),
}
_WRITTEN_IN_PYTHON = 1 << 9  # A bit of a class's __flags__.


@dataclass
class Guard:
    condition: str
    path: str  # What the user calls the thing.
    undo: Callable[[], object] | None = None  # Puts it back, if the traced function changed it.


class Captured:
    """What a function can reach: guards for what must stay the same, and the state that is read afresh."""

    def __init__(self, names: Namespace) -> None:
        self.names = names
        self.guards: list[Guard] = []
        self.tensors: dict[int, tuple[Tensor, str]] = {}
        self.optimizers: list[tuple[Optimizer, str]] = []
        self.modules: list[Module] = []
        self._mentioned = {"forward"}
        self._waiting: dict[str, list[Callable[[], None]]] = {}  # Attributes that no code has named yet.
        self._visited: dict[Hashable, Any] = {}  # The values keep the ids in the keys from being reused.

    def walk(self, value: Any, path: str) -> None:
        self._visit(value, path)
        while ready := [key for key in self._waiting if key in self._mentioned or self._mentioned & _REFLECTION]:
            for follow in [each for key in ready for each in self._waiting.pop(key)]:
                follow()
        if methods := self._mentioned & FILE_METHODS:
            raise impure(f".{min(methods)}", None)

    def require(self, condition: str, path: str, undo: Callable[[], object] | None = None) -> None:
        self.guards.append(Guard(condition, path, undo))
        if len(self.guards) > MAX_GUARDS:
            problem = f"takes the values to check past {MAX_GUARDS:,}"
            raise refusal(path, problem, "Keep numbers in an array or a Tensor")

    def bind(self, expression: str, value: Any, path: str, undo: Callable[[], object] | None = None) -> None:
        """Guard that an expression keeps its value, and go on to what that value can reach."""
        name = self.names.name(value)
        if type(value) in (int, float, str) or isinstance(value, np.number):
            condition = f"({expression} is {name} or {self.names.name(_same_value)}({expression}, {name}))"
        elif type(value) is tuple and all(type(item) in (int, float, str) for item in value):
            condition = f"({expression} is {name} or repr({expression}) == {repr(value)!r})"
        else:
            condition = f"{expression} is {name}"
        self.require(condition, path, undo)
        self._visit(value, path)

    def undo_changes(self, scope: dict[str, Any]) -> list[str]:
        """Put back what has changed since the walk, and return the paths of those things."""
        changed = [guard for guard in self.guards if not is_true(guard.condition, scope)]
        for guard in changed:
            if guard.undo:
                guard.undo()
        return [guard.path for guard in changed]

    def _is_new(self, thing: Any, aspect: Hashable = None) -> bool:
        count = len(self._visited)
        self._visited[id(thing), aspect] = thing
        return len(self._visited) > count

    def _once_named(self, key: str, follow: Callable[..., None], *args: Any) -> None:
        self._waiting.setdefault(key, []).append(functools.partial(follow, *args))

    def _visit(self, value: Any, path: str) -> None:
        if isinstance(value, enum.Enum):  # Its own methods may read other things.
            for key, method in vars(type(value)).items():
                if isinstance(method, types.FunctionType | property) and not key.startswith("_"):
                    self._once_named(key, self._visit, method, f"{path}.{key}")
        if isinstance(value, np.ufunc) and "vectorized" in value.__name__:
            raise impure(path, None)
        if isinstance(value, IMMUTABLE) or not self._is_new(value):
            return
        kind = type(value)
        if isinstance(value, Tensor):
            self.tensors[id(value)] = value, path
        elif kind is np.ndarray and not value.dtype.hasobject:
            self._array(value, path)
        elif kind in (list, set, dict, OrderedDict, defaultdict) or isinstance(value, tuple):
            self._container(value, path)
        elif isinstance(value, types.ModuleType):
            self._module(value, path)
        elif hasattr(kind, "_guarded_attributes"):  # What `mg.compile` returns, which would pass for a routine below.
            self._instance(value, path)
        elif isinstance(value, functools.cached_property):
            self._visit(value.func, path)
        elif isinstance(value, functools.partial):
            self._visit((value.func, value.args, value.keywords), path)
        elif isinstance(value, staticmethod | classmethod | types.MethodType):
            self._visit(value.__func__, path)
            self._visit(getattr(value, "__self__", None), path)
        elif isinstance(value, property):
            self._visit(value.fget, path)
            self._visit(value.fset, path)
        elif isinstance(value, types.FunctionType):
            self._function(value, path)
        elif isinstance(value, type):
            self._class(value, path, is_called=True)
        elif inspect.isroutine(value) or kind is type(np.sum):
            self._opaque_function(value, path)
        elif not (isinstance(value, Op) and value.built_in):
            self._instance(value, path)

    def _array(self, array: Any, path: str) -> None:
        if array.nbytes > MAX_ARRAY_BYTES:
            raise refusal(path, "is too large to compare on each call", "Pass it as an argument, or make it a Tensor")
        name, content, dtype = map(self.names.name, (array, array.tobytes(), array.dtype))
        same = f"{name}.shape == {array.shape} and {name}.tobytes() == {content} and {name}.dtype == {dtype}"
        self.require(same, path, functools.partial(np.copyto, array, array.copy()))

    def _container(self, container: Any, path: str) -> None:
        name = self.names.name(container)
        if isinstance(container, tuple):
            self._class(type(container), path)
            for position, item in enumerate(container):
                self._visit(item, f"{path}[{position}]")
            return
        before = container.copy()

        def undo() -> None:
            container.clear()
            (container.extend if type(container) is list else container.update)(before)

        if type(container) is list:
            self.require(f"len({name}) == {len(container)}", path, undo)
        else:
            self.require(f"[*{name}] == {self.names.name(list(container))}", path, undo)
            self._visit((*container, getattr(container, "default_factory", None)), path)
        if type(container) is not set:
            for key, item in container.items() if isinstance(container, dict) else enumerate(container):
                self.bind(f"{name}[{self.names.code(key)}]", item, f"{path}[{key!r}]", undo)

    def _entry(self, holder: dict[str, Any], key: str, path: str) -> None:
        """One name in a module's or an object's dict, which may be absent."""
        name = self.names.name(holder)
        if key in holder:
            self.bind(f"{name}[{key!r}]", holder[key], path, functools.partial(holder.__setitem__, key, holder[key]))
        else:
            self.require(f"{key!r} not in {name}", path, functools.partial(holder.pop, key))

    def _module(self, module: types.ModuleType, path: str) -> None:
        """Reached only when a module is passed around whole, so any name in the code may be looked up on it."""
        for key in vars(module).keys() | ({"random"} if module is np else set()):
            if not key.startswith("__"):
                self._once_named(key, self._attributes_of, module, [key], path)

    def _attributes_of(self, value: Any, chain: list[str], path: str) -> None:
        """Follow `np.linalg.solve` or `config.scale` through modules."""
        while chain and isinstance(value, types.ModuleType):
            module, key, chain = value, chain[0], chain[1:]
            value, path = getattr(module, key, None), f"{path}.{key}"
            if not is_pure(module.__name__) and not isinstance(value, types.ModuleType):
                return self._entry(vars(module), key, path)
        self._visit(value, path)

    def _function(self, function: types.FunctionType, path: str) -> None:
        name, scope, cells = self.names.name(function), function.__globals__, _filled_cells(function)
        if is_pure(scope.get("__name__")):
            self._opaque_function(function, path, scope["__name__"])
            if scope["__name__"].startswith(("minigrad", "contextlib", "functools")):  # These wrap users' functions.
                for key, cell in cells.items():
                    self._visit(cell.cell_contents, key)
            return
        self.require(f"{name}.__code__ is {self.names.name(function.__code__)}", path)
        for attribute in ("__defaults__", "__kwdefaults__", "__dict__"):
            if getattr(function, attribute):
                self.bind(f"{name}.{attribute}", getattr(function, attribute), f"{path}.{attribute}")
        for kind, key, chain in _references(function.__code__, self._mentioned):
            if kind == "global":
                self._global(scope, key, chain)
            elif kind == "free" and key in cells and key != "__class__":
                self._cell(cells[key], key, chain)
            elif kind == "import" and (not is_pure(key) or key.split(".")[0] == "numpy"):
                raise refusal(f"`import {key}` in {path}", "hides what it uses", "Import at the top of the file")

    def _global(self, scope: dict[str, Any], key: str, chain: list[str]) -> None:
        value, is_new = scope.get(key, vars(builtins).get(key)), self._is_new(scope, key)
        if isinstance(value, types.ModuleType):
            self._attributes_of(value, chain, key)
            if is_new:
                self.require(f"{self.names.name(scope)}[{key!r}] is {self.names.name(value)}", key)
        elif is_new:
            self._entry(scope, key, key)
            self._visit(value, key)

    def _cell(self, cell: types.CellType, key: str, chain: list[str]) -> None:
        value = cell.cell_contents
        if isinstance(value, types.ModuleType):
            self._attributes_of(value, chain, key)
        elif self._is_new(cell):
            undo = functools.partial(setattr, cell, "cell_contents", value)
            self.bind(f"{self.names.name(cell)}.cell_contents", value, key, undo)

    def _opaque_function(self, function: Any, path: str, module: str | None = None) -> None:
        """A function whose code is not walked must come from a library that is known to be pure."""
        owner = getattr(function, "__self__", None)
        if owner is not None and not isinstance(owner, types.ModuleType):
            return self._visit(owner, path)
        module = module or getattr(function, "__module__", None) or getattr(function, "__objclass__", type).__module__
        if not is_pure(module) or getattr(function, "__name__", None) in IMPURE_NAMES:
            raise impure(path, module)

    def _class(self, kind: type, path: str, is_called: bool = False) -> None:
        for base in kind.__mro__:
            module = base.__module__
            if is_pure(module) and not (is_called and base.__name__ in IMPURE_NAMES):
                continue
            if not base.__flags__ & _WRITTEN_IN_PYTHON or "__module__" not in vars(base) or module.startswith("numpy"):
                raise impure(path, module)
            if self._is_new(base, is_called):
                self._class_attributes(base, _NEVER_IN_A_STEP if is_called else _NEVER_IN_A_STEP | _CONSTRUCTORS)

    def _class_attributes(self, kind: type, never_run: set[str]) -> None:
        name = self.names.name(vars(kind))
        self.require(f"len({name}) == {len(vars(kind))}", kind.__name__)
        for key, value in vars(kind).items():
            binding = f"{name}[{key!r}]", value, f"{kind.__name__}.{key}", functools.partial(setattr, kind, key, value)
            if key.startswith("__") and inspect.isfunction(value) and key not in never_run:
                self.bind(*binding)  # Python calls special methods without their being named.
            elif not key.startswith(("__", "_abc")) and not inspect.ismemberdescriptor(value):
                self._once_named(key, self.bind, *binding)

    def _instance(self, instance: Any, path: str) -> None:
        kind = type(instance)
        slots = [key for base in kind.__mro__ for key, value in vars(base).items() if inspect.ismemberdescriptor(value)]
        foreign = {base.__name__ for base in kind.__mro__ if is_pure(base.__module__) and not is_ours(base)}
        if not foreign <= PLAIN_CLASSES or hasattr(kind, "iloc") or not (hasattr(instance, "__dict__") or slots):
            if kind.__module__.startswith("numpy.random"):
                raise impure(path, kind.__module__)
            raise refusal(path, f"is a {kind.__name__}, whose changes cannot be seen", "Pass its data as an argument")
        self._class(kind, path)
        self._attributes(instance, path, skipped=self._unguarded_attributes(instance, path))
        for key in (key for key in slots if key != "__dict__" and hasattr(instance, key)):
            undo = functools.partial(object.__setattr__, instance, key, getattr(instance, key))
            self.bind(f"{self.names.name(instance)}.{key}", getattr(instance, key), f"{path}.{key}", undo)

    def _unguarded_attributes(self, instance: Any, path: str) -> set[str]:
        """In our own objects, those that are read afresh on each call or that do not affect the result."""
        if isinstance(instance, Module):
            self.modules.append(instance)
            vars(instance).setdefault("training", instance.training)
            return {"training"}
        if isinstance(instance, Optimizer):
            self.optimizers.append((instance, path))
            return {"lr", "steps", "state", "_setting_names", "_joined"}
        if isinstance(instance, Op):
            return set(vars(instance)) - {"forward", "rules", "joint_rule"}
        guarded = getattr(type(instance), "_guarded_attributes", None)
        return set() if guarded is None else set(vars(instance)) - guarded

    def _attributes(self, instance: Any, path: str, skipped: set[str]) -> None:
        kind, attributes = type(instance), getattr(instance, "__dict__", {})
        keys = set(attributes)
        defaults = {} if is_pure(kind.__module__) else vars(kind)
        for key, value in defaults.items():
            if key not in keys and not key.startswith("_") and not callable(value):  # It may come to be shadowed.
                self._once_named(key, self._entry, attributes, key, f"{path}.{key}")

        def drop_new_ones() -> None:
            for key in set(attributes) - keys:
                del attributes[key]

        self.require(f"len({self.names.name(attributes)}) == {len(attributes)}", f"{path}'s attributes", drop_new_ones)
        # Our own code is not walked, so everything that it might read counts as named.
        has_our_code = any(is_ours(base) and base is not Module for base in kind.__mro__)
        for key in (key for key in attributes if key not in skipped):
            if has_our_code or (isinstance(instance, Module) and any(members(attributes[key]))):
                self._entry(attributes, key, f"{path}.{key}")
            else:
                self._once_named(key, self._entry, attributes, key, f"{path}.{key}")


def _filled_cells(function: types.FunctionType) -> dict[str, types.CellType]:
    """The closure's variables that have a value yet."""
    cells = {}
    for key, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):
            _ = cell.cell_contents
            cells[key] = cell
    return cells


def _references(code: types.CodeType, mentioned: set[str]) -> Iterator[tuple[str, str, list[str]]]:
    """(kind, name, the attributes looked up on it) for each global, free variable and import in some code."""
    mentioned.update(code.co_names)
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for position, instruction in enumerate(instructions):
        kind = {"GLOBAL": "global", "DEREF": "free"}.get(instruction.opname.rpartition("_")[2])
        if instruction.opname == "IMPORT_NAME":
            yield "import", instruction.argval, []
        elif kind:
            chain: list[str] = []
            while instructions[position + len(chain) + 1].opname in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR"):
                chain.append(instructions[position + len(chain) + 1].argval)
            yield kind, instruction.argval, chain
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _references(constant, mentioned)


def _same_value(a: Any, b: Any) -> bool:
    return type(a) is type(b) and repr(a) == repr(b)
