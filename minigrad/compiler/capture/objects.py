"""Guards on objects and their classes, for just the attributes that the traced function is seen to look up."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, NamedTuple

from minigrad.compiler.capture import allowed, hooks
from minigrad.compiler.capture.allowed import impure, is_pure, refusal
from minigrad.compiler.capture.guards import Guards, same_value
from minigrad.compiler.capture.hooks import ABSENT
from minigrad.compiler.namespace import Namespace
from minigrad.nn.module import members
from minigrad.state import Stateful

# Python calls special methods without looking them up on the instance, so they are read in advance. Not these, which
# run only when a class is called or made, or which are looked up like any other method.
_NOT_IMPLICIT = {
    *("__init__", "__new__", "__post_init__", "__del__", "__init_subclass__", "__class_getitem__", "__set_name__"),
    *("__getstate__", "__setstate__", "__reduce__", "__reduce_ex__", "__copy__", "__deepcopy__", "__replace__"),
    *("__annotate__", "__annotate_func__"),
}
_EXPOSE_EVERYTHING = ("__dict__", "__getstate__", "__reduce__", "__reduce_ex__")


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
        self._classes: list[type] = []
        self._class_uses: list[str | None] = []

    def visit_instance(self, instance: Any, path: str) -> None:
        kind = type(instance)
        if isinstance(instance, Stateful):
            self.on_state(instance, path)
            if is_pure(kind.__module__) and not hasattr(instance, "__dict__"):
                return  # A Tensor has nothing but its state.
        name, attributes = self.names.name(instance), getattr(instance, "__dict__", {})
        self.require(f"type({name}) is {self.names.name(kind)}", path)
        if hasattr(instance, "__dict__"):
            self.require(f"{name}.__dict__ is {self.names.name(attributes)}", f"{path}'s attributes")
        self._watched[id(instance)] = _Watched(instance, path, attributes, _attributes_now(instance))
        if isinstance(instance, tuple):
            self.visit(tuple.__getitem__(instance, slice(None)), path)
        if self.is_new(kind, "watched"):
            self._classes.append(kind)
            self._special_methods(kind)
            for use in self._class_uses:
                self.visit_class(kind, kind.__name__, use, every_base=True)
            hooks.watch_class(kind)

    def on_lookup(self, instance: Any, name: str, caller: types.FrameType) -> None:
        """The traced function is about to read `instance.name`."""
        kind, watched = type(instance), self._watched.get(id(instance))
        if isinstance(instance, types.ModuleType):
            return self._on_module_lookup(instance, name, caller)
        if name == "__class__":  # isinstance looks this up too, but does not hand the class to anyone.
            if any("__class__" in str(word) for word in (*caller.f_code.co_names, *caller.f_code.co_consts)):
                self.visit(kind, kind.__name__)
            return None
        lists_members = name == "__dict__" and caller.f_globals.get("__name__") == members.__module__
        if name in getattr(kind, "state_attributes", ()) or not self.is_new(
            instance if watched else kind, (name, lists_members)
        ):
            return None
        if watched and lists_members:
            return self._members(watched)
        if watched and name in _EXPOSE_EVERYTHING:
            self._keys(watched)
            for key in watched.before:
                self._attribute(watched, key)
        elif watched:
            self._attribute(watched, name)
        if name.startswith("__reduce"):
            self.visit(kind, kind.__name__)
        self._class_attribute(kind, name, f"{watched.path if watched else kind.__name__}.{name}")
        return None

    def _on_module_lookup(self, module: types.ModuleType, name: str, caller: types.FrameType) -> None:
        if name in ("__class__", "__name__") or (
            is_pure(module.__name__) and is_pure(caller.f_globals.get("__name__"))
        ):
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

    def _keys(self, watched: _Watched) -> None:
        """A Module gains the attribute `training` when its mode is first set, which changes nothing else."""
        state = getattr(type(watched.instance), "state_attributes", ())
        keys = [key for key in watched.attributes if key in watched.before or key in state]
        self.require(
            f"[*{self.names.name(watched.attributes)}] == {self.names.name(keys)}", f"{watched.path}'s attributes"
        )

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

    def on_class_use(self, name: str | None) -> None:
        if name not in self._class_uses:
            self._class_uses.append(name)
            for kind in list(self._classes):
                self.visit_class(kind, kind.__name__, name, every_base=True)

    def visit_class(self, kind: type, path: str, attribute: str | None = None, every_base: bool = False) -> None:
        """Guard one attribute of a class if that is all that code takes from it, and otherwise the whole class."""
        if attribute is not None and every_base:
            for base in kind.__mro__:
                self._class_attribute(base, attribute, f"{base.__name__}.{attribute}")
            return
        if attribute is not None and is_pure(type(kind).__module__):
            found = self._class_attribute(kind, attribute, f"{path}.{attribute}")
            if inspect.isfunction(found) or (found is not ABSENT and not hasattr(found, "__get__")):
                return  # Anything else, such as a class method, is handed the class itself.
        if kind.__name__ in allowed.IMPURE_NAMES and is_pure(kind.__module__):
            raise impure(path, kind.__module__)
        for base in (*kind.__mro__, *type(kind).__mro__):
            if not is_pure(base.__module__) and self.is_new(base, "whole"):
                if not allowed.is_readable(base.__module__) or "__module__" not in vars(base):
                    raise impure(path, base.__module__)
                self._class_attributes(base, lambda key, value: not key.startswith(("__", "_abc_")) or _is_code(value))

    def _special_methods(self, kind: type) -> None:
        for base in kind.__mro__:
            if not is_pure(base.__module__) and not base.__module__.startswith(
                "pathlib"
            ):  # Its operators only join text.
                self._class_attributes(
                    base, lambda key, value: key.startswith("__") and key not in _NOT_IMPLICIT and _is_code(value)
                )

    def _class_attributes(self, kind: type, is_wanted: Callable[[str, Any], bool]) -> None:
        attributes = hooks.attributes_of(kind)
        self.require(f"len({self.names.name(vars(kind))}) == {len(attributes)}", kind.__name__)
        for key, value in attributes.items():
            if is_wanted(key, value):
                self._class_attribute(kind, key, f"{kind.__name__}.{key}")

    def _class_attribute(self, kind: type, key: str, path: str) -> Any:
        """Guard what Python finds under a name in a class and its bases, and return that."""
        for base in kind.__mro__:
            value = hooks.attribute_of(base, key)
            if key in ("__dict__", "__weakref__") or (is_pure(base.__module__) and value is ABSENT):
                continue
            if is_pure(base.__module__):
                self.visit(value, path)
                return value
            if self.is_new(base, ("entry", key)):
                entry = f"{self.names.name(base)}.__dict__"
                if value is ABSENT:
                    self.require(f"{key!r} not in {entry}", path, functools.partial(type.__delattr__, base, key))
                else:
                    self.bind(f"{entry}[{key!r}]", value, path, functools.partial(type.__setattr__, base, key, value))
            if value is not ABSENT:
                return value
        return ABSENT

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


def _slots(kind: type) -> dict[str, Any]:
    """The slots that users' classes declare."""
    bases = [base for base in kind.__mro__ if not base.__module__.startswith("minigrad.")]
    return {
        key: slot
        for base in bases
        for key, slot in vars(base).items()
        if inspect.ismemberdescriptor(slot) and key != "__dict__"
    }


def _attributes_now(instance: Any) -> dict[str, Any]:
    """All but its state, which is read afresh on each call."""
    held = getattr(instance, "__dict__", {}) | {key: getattr(instance, key, ABSENT) for key in _slots(type(instance))}
    state = getattr(type(instance), "state_attributes", ())
    return {key: value for key, value in held.items() if key not in state and value is not ABSENT}


def _has_no_members(value: Any) -> bool:
    return next(members(value), None) is None


def _is_code(value: Any) -> bool:
    return (callable(value) or isinstance(value, classmethod | property)) and not isinstance(value, type)
