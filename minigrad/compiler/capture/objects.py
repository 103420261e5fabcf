"""Guards on objects and classes, for just the attributes that the traced function is seen to look up."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, NamedTuple

from minigrad.compiler.capture import allowed, hooks
from minigrad.compiler.capture.allowed import impure, is_pure, refusal
from minigrad.compiler.capture.guards import Guards, is_in_python, same_value
from minigrad.compiler.capture.hooks import ABSENT
from minigrad.compiler.namespace import Namespace
from minigrad.nn.module import members
from minigrad.state import Stateful

_EXPOSE_EVERYTHING = ("__dict__", "__getstate__", "__reduce__", "__reduce_ex__")
# Python takes these straight from a class's dict, where a hook would be in the way.
_UNHOOKABLE = ("__get__", "__getattribute__")


class _Watched(NamedTuple):
    instance: Any
    path: str
    attributes: dict[str, Any]  # Its dict, or an empty one.
    before: dict[str, Any]  # Its attributes and slots when it was first reached.


class Captured(Guards):
    """Everything that a function can reach. Objects with state are also reported to `on_state`."""

    def __init__(self, names: Namespace, on_state: Callable[[Stateful, str], None]) -> None:
        super().__init__(names)
        self.on_state = on_state
        self._watched: dict[int, _Watched] = {}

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

    def undo_changes(self, scope: dict[str, Any]) -> list[str]:
        changed = []
        for instance, path, attributes, before in self._watched.values():
            now, slots = _attributes_now(instance), _slots(type(instance))
            for key in [key for key in before | now if not same_value(before.get(key, ABSENT), now.get(key, ABSENT))]:
                changed.append(f"{path}.{key}")
                if key not in before:
                    slots[key].__delete__(instance) if key in slots else attributes.pop(key)
                else:
                    slots[key].__set__(instance, before[key]) if key in slots else attributes.update({key: before[key]})
        return changed + super().undo_changes(scope)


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
