"""Conditions under which a function would read the same values again.

Globals and closure variables are found in its code. Attributes of objects and classes are seen as the function looks
them up. Anything else that it can reach, such as a list, is guarded whole, or refused.
"""

from __future__ import annotations

import builtins
import functools
import inspect
import math
import types
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from minigrad.arrays import is_sparse
from minigrad.compiler.capture import allowed, hooks
from minigrad.compiler.capture.allowed import impure, is_pure, refusal
from minigrad.compiler.capture.bytecode import references
from minigrad.compiler.capture.hooks import ABSENT
from minigrad.compiler.source import Namespace, is_true
from minigrad.errors import CompileError
from minigrad.nn.module import members
from minigrad.ops.op import Op
from minigrad.state import Stateful
from minigrad.transforms.reachable import is_the_users

MAX_ARRAY_BYTES = 16 << 20
MAX_GUARDS = 20_000

_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8  # Bits of a class's __flags__.
_LAZY_IMPORT = getattr(types, "LazyImportType", None)  # From Python 3.15, what `lazy import` leaves in a module.


_EXPOSE_EVERYTHING = ("__dict__", "__getstate__", "__reduce__", "__reduce_ex__")
# Python takes these straight from a class's dict, where a hook would be in the way.
_UNHOOKABLE = ("__get__", "__getattribute__")


class _Watched(NamedTuple):
    instance: Any
    path: str
    attributes: dict[str, Any]  # Its dict, or an empty one.
    before: dict[str, Any]  # Its attributes and slots when it was first reached.


@dataclass
class Guard:
    condition: str
    path: str  # What the user calls the thing.
    undo: Callable[[], object] | None = None  # Puts it back, if the traced function changed it.


class Captured:
    """Everything that a function can reach. Objects with state are also reported to `on_state`."""

    def __init__(self, names: Namespace, on_state: Callable[[Stateful, str], None]) -> None:
        self.names, self.on_state = names, on_state
        self._watched: dict[int, _Watched] = {}
        self.guards: dict[str, Guard] = {}
        self._visited: dict[Hashable, Any] = {}  # The values keep the ids in the keys from being reused.

    def require(self, condition: str, path: str, undo: Callable[[], object] | None = None) -> None:
        self.guards.setdefault(condition, Guard(condition, path, undo))
        if len(self.guards) > MAX_GUARDS:
            problem = f"takes the values to check past {MAX_GUARDS:,}"
            raise refusal(path, problem, "Keep numbers in an array or a Tensor")

    def bind(
        self, expression: str, value: Any, path: str, undo: Callable[[], object] | None = None, then: Sequence[str] = ()
    ) -> None:
        """Guard that an expression keeps its value. Go on to the value, or `then` to the attributes looked up on it."""
        name = self.names.name(value)
        if _is_plain(value) or (type(value) is tuple and all(map(_is_plain, value))):
            condition = f"({expression} is {name} or {self.names.name(same_value)}({expression}, {name}))"
        else:
            condition = f"{expression} is {name}"
        self.require(condition, path, undo)
        self.follow(value, then, path)

    def entry(self, holder: dict[str, Any], key: str, value: Any, path: str, then: Sequence[str] = ()) -> None:
        """Guard one name in the dict of a module or an object, where it has this value or is ABSENT."""
        name = self.names.name(holder)
        if type(value) is _LAZY_IMPORT:  # Its first use would replace it, and so look like a change.
            value = holder[key] = value.resolve()
        if value is ABSENT:
            self.require(f"{key!r} not in {name}", path, functools.partial(holder.pop, key, None))
        else:
            self.bind(f"{name}[{key!r}]", value, path, functools.partial(holder.__setitem__, key, value), then)

    def undo_changes(self, scope: dict[str, Any]) -> list[str]:
        """Put back what has changed since it was guarded, and return the paths of those things."""
        changed = []
        for instance, path, attributes, before in self._watched.values():
            now, slots = _attributes_now(instance), _slots(type(instance))
            for key in [key for key in before | now if not same_value(before.get(key, ABSENT), now.get(key, ABSENT))]:
                changed.append(f"{path}.{key}")
                if key not in before:
                    slots[key].__delete__(instance) if key in slots else attributes.pop(key)
                else:
                    slots[key].__set__(instance, before[key]) if key in slots else attributes.update({key: before[key]})
        return changed + self.undo_guarded_changes(scope)

    def undo_guarded_changes(self, scope: dict[str, Any]) -> list[str]:
        broken = [guard for guard in self.guards.values() if guard.undo and not is_true(guard.condition, scope)]
        for guard in reversed(broken):
            if guard.undo:
                guard.undo()
        return [guard.path for guard in broken]

    def is_new(self, thing: Any, aspect: Hashable = None) -> bool:
        count = len(self._visited)
        self._visited[id(thing), aspect] = thing
        return len(self._visited) > count

    def follow(self, value: Any, attributes: Sequence[str], path: str) -> None:
        """Code that says `config.scale` or `np.linalg.solve` reaches only that much of a module or a namespace."""
        if not attributes or attributes[0].startswith("__"):
            return self.visit(value, path)
        key, rest, longer = attributes[0], attributes[1:], f"{path}.{attributes[0]}"
        if isinstance(value, types.ModuleType) and is_pure(value.__name__):
            self.follow(getattr(value, key, None), rest, longer)
        elif isinstance(value, types.ModuleType) or type(value) is types.SimpleNamespace:
            held = vars(value)
            self.entry(held, key, held.get(key, ABSENT), longer, rest)
            if key not in held:
                self.entry(held, "__getattr__", held.get("__getattr__", ABSENT), longer)
            if not is_pure(type(value).__module__):
                self.visit_class(type(value), path)
        else:
            self.visit(value, path)

    def visit(self, value: Any, path: str) -> None:
        kind = type(value)
        if allowed.is_immutable(value) or (isinstance(value, Op) and value.built_in) or not self.is_new(value):
            return
        if kind in (np.ndarray, np.void) and not value.dtype.hasobject:
            self._array(value, path)
        elif kind in (list, set, dict, OrderedDict, defaultdict):
            self._container(value, path)
        elif kind in (tuple, frozenset):
            for position, item in enumerate(value):
                self.visit(item, f"{path}[{position}]")
        elif is_sparse(value):
            self._sparse(value, path)
        elif kind is types.SimpleNamespace:
            self._container(vars(value), path, dotted=True)
        elif kind is types.FunctionType:
            self._function(value, path)
        elif isinstance(value, type):
            self.visit_class(value, path)
        elif isinstance(value, types.ModuleType):
            hooks.watch_module(value)
        elif kind in _WRAPPERS or (isinstance(value, functools.partial) and is_pure(kind.__module__)):
            for name in _WRAPPERS.get(kind, ("func", "args", "keywords")):
                self.visit(getattr(value, name), path)
            if kind is functools.partial:
                self._own_attributes(value, path)
        elif isinstance(value, Stateful) or (_is_watchable(kind) and not hasattr(kind, "iloc")):
            self.visit_instance(value, path)
        elif inspect.isroutine(value) or inspect.isgetsetdescriptor(value) or kind in (type(np.sum), np.ufunc):
            self._opaque_function(value, path)
        elif "random" in kind.__module__.split("."):
            raise impure(path, kind.__module__)
        else:
            raise refusal(path, f"is a {kind.__name__}, whose changes cannot be seen", "Pass its data as an argument")

    def _sparse(self, matrix: Any, path: str) -> None:
        """Comparing its entries costs less than a product with it, so it may have any size."""
        if matrix.format in ("lil", "dok"):
            raise refusal(path, f"is in {matrix.format} format, which is slow to check", "Convert it with .tocsr()")
        for key in vars(matrix).keys() & {"data", "indices", "indptr", "coords", "offsets"}:
            held = vars(matrix)[key]
            self.require(
                f"{self.names.name(matrix)}.{key} is {self.names.name(held)}",
                path,
                functools.partial(setattr, matrix, key, held),
            )
            for array in held if type(held) is tuple else [held]:
                self._array(array, path, most_bytes=math.inf)
        self.require(f"{self.names.name(matrix)}.shape == {matrix.shape}", path)

    def _array(self, array: Any, path: str, most_bytes: float = MAX_ARRAY_BYTES) -> None:
        if array.nbytes > most_bytes:
            raise refusal(path, "is too large to compare on each call", "Pass it as an argument, or make it a Tensor")
        name, content, dtype = map(self.names.name, (array, before := array.tobytes("A"), array.dtype))
        # Where the array is in one piece, `startswith` compares its memory as it is, with no copy.
        view = name if array.flags.c_contiguous else f"{name}.T" if array.flags.f_contiguous else f"{name}.tobytes()"
        same = f"{name}.shape == {array.shape} and {name}.dtype == {dtype} and {content}.startswith({view})"
        old = np.ndarray(array.shape, array.dtype, before, order="F" if view.endswith(".T") else "C")
        self.require(same, path, functools.partial(np.copyto, np.asarray(array), old))

    def _container(self, container: Any, path: str, dotted: bool = False) -> None:
        name, before = self.names.name(container), container.copy()

        def undo() -> None:
            container.clear()
            (container.extend if type(container) is list else container.update)(before)

        if type(container) is list:
            self.require(f"len({name}) == {len(container)}", path, undo)
        else:
            self.require(f"[*{name}] == {self.names.name(list(container))}", path, undo)
            self.visit(tuple(container), path)
        if type(container) is defaultdict:
            self.bind(f"{name}.default_factory", container.default_factory, path)
        if type(container) is not set:
            for key, item in container.items() if isinstance(container, dict) else enumerate(container):
                item_path = f"{path}.{key}" if dotted else f"{path}[{key!r}]"
                self.bind(f"{name}[{self.names.code(key)}]", item, item_path, undo)

    def _own_attributes(self, function: Any, path: str) -> None:
        name, held = self.names.name(function), vars(function)
        if held:
            self.require(f"{name}.__dict__ is {self.names.name(held)}", path)
            self._container(held, path, dotted=True)
        else:
            self.require(f"not {name}.__dict__", f"{path}'s attributes", held.clear)

    def _function(self, function: types.FunctionType, path: str) -> None:
        name, scope, cells = self.names.name(function), function.__globals__, _cells(function)
        module = scope.get("__name__")
        if not is_the_users(module):  # A library's code is not read. It is known to be pure, or else refused.
            self._opaque_function(function, path, module)
            for key, cell in cells.items():  # A library's decorator keeps the user's function here.
                self.visit(None if cell == _EMPTY_CELL else cell.cell_contents, key)
            return
        self.require(f"{name}.__code__ is {self.names.name(function.__code__)}", path)
        for attribute in ("__defaults__", "__kwdefaults__"):
            if defaults := getattr(function, attribute):
                self.bind(f"{name}.{attribute}", defaults, f"{path}.{attribute}")
        self._own_attributes(function, path)
        for kind, key, attributes in references(function.__code__):
            try:
                self._reference(kind, key, attributes, scope, cells, path)
            except CompileError as error:  # The code has not run, so the traceback does not show the user's line.
                vars(error).setdefault("being_read", (function.__code__, [key.lstrip("."), *attributes]))
                raise

    def _reference(self, kind: str, key: str, attributes: Sequence[str], scope: Any, cells: Any, path: str) -> None:
        if kind == "global":
            self.entry(scope, key, scope.get(key, ABSENT), key, attributes)
            self.follow(None if key in scope else getattr(builtins, key, None), attributes, key)
        elif kind == "closure" and key in cells:
            self._cell(cells[key], key, attributes)
        elif kind == "hidden":
            raise refusal(f"{key} in {path}", "reads what a program cannot check", "Do that outside the function")
        elif kind == "import" and (not is_pure(key) or key.startswith(("numpy", "minigrad", "builtins"))):
            raise refusal(f"`import {key}` in {path}", "hides what it uses", "Import at the top of the file")

    def _cell(self, cell: types.CellType, path: str, then: Sequence[str]) -> None:
        name = self.names.name(cell)
        if cell == _EMPTY_CELL:
            empty = functools.partial(delattr, cell, "cell_contents")
            self.require(f"{name} == {self.names.name(_EMPTY_CELL)}", path, empty)
        else:
            undo = functools.partial(setattr, cell, "cell_contents", cell.cell_contents)
            self.bind(f"{name}.cell_contents", cell.cell_contents, path, undo, then)

    def _opaque_function(self, function: Any, path: str, module: str | None = None) -> None:
        """A function whose code is not read must come from a library that is known to be pure."""
        owner = getattr(function, "__self__", None)
        if owner is None or isinstance(owner, types.ModuleType):
            home = getattr(function, "__objclass__", object).__module__
            module = module or getattr(function, "__module__", None) or home
        else:  # A built-in method is as pure as the built-in class that has it.
            self.visit(owner, path)
            bases = (owner if isinstance(owner, type) else type(owner)).__mro__
            module = next((base for base in bases if function.__name__ in vars(base)), object).__module__
        is_impure = type(function) is np.ufunc or getattr(function, "__qualname__", "") in allowed.IMPURE_NAMES
        if is_impure or not is_pure(module):
            raise impure(path, module)

    # Objects and classes are guarded for just the attributes that the function is seen to look up.

    def visit_instance(self, instance: Any, path: str) -> None:
        kind = type(instance)
        if isinstance(instance, Stateful):
            self.on_state(instance, path)
            if is_pure(kind.__module__) and not hasattr(instance, "__dict__"):
                return  # A Tensor has nothing but its state.
        self.visit_class(kind, path)
        name, attributes = self.names.name(instance), getattr(instance, "__dict__", {})
        self.require(f"type({name}) is {self.names.name(kind)}", path)
        if hasattr(instance, "__dict__"):
            self.require(f"{name}.__dict__ is {self.names.name(attributes)}", f"{path}'s attributes")
        self._watched[id(instance)] = _Watched(instance, path, attributes, _attributes_now(instance))
        if isinstance(instance, tuple):
            self.visit(tuple.__getitem__(instance, slice(None)), path)
        hooks.watch_instances(kind)

    def visit_class(self, kind: type, path: str) -> None:
        """From now on, hear of each attribute that is taken from it or from its bases."""
        if kind.__name__ in allowed.IMPURE_NAMES and is_pure(kind.__module__):
            raise impure(path, kind.__module__)
        for base in (*kind.__mro__, *type(kind).__mro__):
            if is_pure(base.__module__) or not self.is_new(base, "class"):
                continue
            if not is_in_python(base):
                raise impure(path, base.__module__)
            attributes = hooks.attributes_of(base)
            undo = functools.partial(_remove_other_attributes, base, set(attributes))
            self.require(f"len({self.names.name(vars(base))}) == {len(attributes)}", base.__name__, undo)
            for key, value in attributes.items():
                if key in _UNHOOKABLE:
                    self.on_class_lookup(base, key, value)
                elif _may_be_used(key, value):
                    hooks.watch_attribute(base, key)

    def on_class_lookup(self, kind: type, name: str, value: Any) -> None:
        """The traced function has come to an attribute in this class: through an instance, `super()` or an operator."""
        undo = functools.partial(type.__setattr__, kind, name, value)
        self.bind(f"{self.names.name(vars(kind))}[{name!r}]", value, f"{kind.__name__}.{name}", undo)

    def on_lookup(self, instance: Any, name: str, caller: types.FrameType) -> None:
        """The traced function is about to read `instance.name`."""
        watched = self._watched.get(id(instance))
        if isinstance(instance, types.ModuleType):
            return self._on_module_lookup(instance, name, caller)
        lists_members = name == "__dict__" and caller.f_globals.get("__name__") == members.__module__
        is_state = name in getattr(type(instance), "state_attributes", ())
        if watched is None or is_state or name == "__class__" or not self.is_new(instance, (name, lists_members)):
            return None
        if lists_members:
            self._members(watched)
        elif name in _EXPOSE_EVERYTHING:
            self._keys(watched)
            for key in watched.before:
                self._attribute(watched, key)
        else:
            self._attribute(watched, name)
        return None

    def _on_module_lookup(self, module: types.ModuleType, name: str, caller: types.FrameType) -> None:
        is_within_a_library = is_pure(module.__name__) and is_pure(caller.f_globals.get("__name__"))
        if name in ("__class__", "__name__") or is_within_a_library:
            return
        if name == "__dict__":
            raise refusal(f"vars({module.__name__})", "reads what a program cannot check", "Name the attribute")
        self.follow(module, [name], module.__name__)

    def _attribute(self, watched: _Watched, key: str) -> None:
        instance, value, path = watched.instance, watched.before.get(key, ABSENT), f"{watched.path}.{key}"
        if key not in _slots(type(instance)):
            if hasattr(instance, "__dict__"):
                self.entry(watched.attributes, key, value, path)
        elif value is ABSENT:
            self.require(f"not hasattr({self.names.name(instance)}, {key!r})", path)
        else:
            self.bind(f"{self.names.name(instance)}.{key}", value, path)
        for base in type(instance).__mro__:  # The user may have put a function of their own into a library's class.
            found = hooks.attribute_of(base, key)
            is_the_users = inspect.isfunction(found) and not is_pure(found.__globals__.get("__name__"))
            if is_the_users and is_pure(base.__module__):
                self.on_class_lookup(base, key, found)

    def _keys(self, watched: _Watched) -> None:
        state = getattr(type(watched.instance), "state_attributes", ())
        keys = [key for key in watched.attributes if key in watched.before or key in state]
        condition = f"[*{self.names.name(watched.attributes)}] == {self.names.name(keys)}"
        self.require(condition, f"{watched.path}'s attributes")

    def _members(self, watched: _Watched) -> None:
        """`parameters()` and its kin look at every attribute, but only to see which hold layers and weights."""
        self._keys(watched)
        for key, value in watched.before.items():
            entry, path = f"{self.names.name(watched.attributes)}[{key!r}]", f"{watched.path}.{key}"
            if not _has_no_members(value):
                self._attribute(watched, key)
            elif key in watched.attributes:
                unchanged = f"{entry} is {self.names.name(value)} or " if allowed.is_immutable(value) else ""
                self.require(f"({unchanged}{self.names.name(_has_no_members)}({entry}))", path)


# Objects that only hold others, with the attributes that they hold them in.
_WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
    functools.cached_property: ("func",),
    slice: ("start", "stop", "step"),
}


def is_in_python(kind: type) -> bool:
    """Whether a class itself is written in Python, so that it has no state or code that a hook would miss."""
    methods = [value for value in hooks.attributes_of(kind).values() if type(value) in _COMPILED]
    has_compiled_methods = any(method.__objclass__ is kind for method in methods)
    return kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE and not has_compiled_methods


_COMPILED = (types.MethodDescriptorType, types.WrapperDescriptorType)


def _is_watchable(kind: type) -> bool:
    bases = [base for base in kind.__mro__[1:] if base not in allowed.WATCHABLE_BASES and base.__module__ != "typing"]
    return all(map(is_in_python, [kind, *bases]))


_EMPTY_CELL = types.CellType()  # It equals the cell of any closure variable that has no value yet.


def _cells(function: types.FunctionType) -> dict[str, types.CellType]:
    """The closure's variables, but for the one that `super()` uses."""
    pairs = zip(function.__code__.co_freevars, function.__closure__ or ())
    return {key: cell for key, cell in pairs if key != "__class__"}


def _is_plain(value: Any) -> bool:
    return type(value) in (int, float, str) or (isinstance(value, np.number) and allowed.is_immutable(value))


def same_value(a: Any, b: Any) -> bool:
    """Stricter than ==, which takes 1 for 1.0 and 0.0 for -0.0."""
    if type(a) is tuple and type(b) is tuple:
        return len(a) == len(b) and all(map(same_value, a, b))
    return type(a) is type(b) and (a is b or (_is_plain(a) and (a == b or a != a) and str(a) == str(b)))


def _may_be_used(key: str, value: Any) -> bool:
    """False for the interpreter's own entries, such as slots, `__doc__` and `__module__`."""
    if key.startswith(("__", "_abc_")):
        return key != "__del__" and (callable(value) or isinstance(value, classmethod | property))
    return not (hasattr(type(value), "__get__") and allowed.is_immutable(value))


def _remove_other_attributes(kind: type, keys: set[str]) -> None:
    for key in vars(kind).keys() - keys:
        type.__delattr__(kind, key)


def _slots(kind: type) -> dict[str, Any]:
    """The slots that users' classes declare."""
    bases = [base for base in kind.__mro__ if not base.__module__.startswith("minigrad.")]
    pairs = [pair for base in bases for pair in vars(base).items()]
    return {key: slot for key, slot in pairs if inspect.ismemberdescriptor(slot) and key != "__dict__"}


def _attributes_now(instance: Any) -> dict[str, Any]:
    """All but its state, which is read afresh on each call."""
    held = getattr(instance, "__dict__", {}) | {key: getattr(instance, key, ABSENT) for key in _slots(type(instance))}
    state = getattr(type(instance), "state_attributes", ())
    return {key: value for key, value in held.items() if key not in state and value is not ABSENT}


def _has_no_members(value: Any) -> bool:
    return next(members(value), None) is None
