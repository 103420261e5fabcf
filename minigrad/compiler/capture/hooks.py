"""Seeing which attributes a function really reads, and giving it tracers for its state, in one thread only.

While a function is traced, the classes of the objects that it can reach carry these hooks. For any other thread a hook
does just what the class would have done, so no real object ever holds a tracer.
"""

from __future__ import annotations

import time
import types
from collections.abc import Callable
from contextvars import copy_context
from sys import _getframe
from typing import Any, Protocol

from minigrad.threads import ThreadVar

ABSENT: Any = object()


class Listener(Protocol):
    def on_lookup(self, instance: Any, name: str, caller: types.FrameType) -> None: ...
    def on_class_lookup(self, kind: type, name: str, value: Any) -> None: ...
    def on_get(self, instance: Any, name: str, real: Callable[[Any], Any]) -> Any: ...
    def on_set(self, instance: Any, name: str, value: Any, hook: StateHook) -> None: ...


listener: ThreadVar[Listener | None] = ThreadVar(None)

_owner: dict[str, object] = {}  # One trace at a time has the hooks. Unlike a lock, this is safe to release twice.
_replaced: dict[tuple[type, str], Any] = {}
_hooks: dict[tuple[type, str], Any] = {}
_modules: list[types.ModuleType] = []


def acquire(owner: object) -> None:
    while _owner.setdefault("trace", owner) is not owner:
        time.sleep(0.001)


def release(owner: object) -> list[str]:
    """Take every hook off again. Returns the class attributes that were assigned meanwhile, and are now put back."""
    if _owner.get("trace") is not owner:
        return []
    assigned = []
    for (kind, name), original in _replaced.items():
        if vars(kind).get(name, ABSENT) is not _hooks.get((kind, name)):  # Even if it was given the value that it had.
            assigned.append(f"{kind.__name__}.{name}")
        if original is not ABSENT:
            type.__setattr__(kind, name, original)
        elif name in vars(kind):
            type.__delattr__(kind, name)
    for module in _modules:
        module.__class__ = types.ModuleType
    _replaced.clear()
    _hooks.clear()
    _modules.clear()
    del _owner["trace"]
    return assigned


def without_hooks(function: Callable[..., Any], *args: Any) -> Any:
    """Call a function while objects behave as they do for other threads."""
    context = copy_context()  # Python itself switches back from it, so not even Ctrl-C can leave the listener off.
    context.run(listener.set, None)
    return context.run(function, *args)


def attributes_of(kind: type) -> dict[str, Any]:
    """`vars(kind)`, as it is without hooks."""
    found = {
        name: _replaced[kind, name] if _hooks.get((kind, name), ABSENT) is value else value
        for name, value in vars(kind).items()
    }
    return {name: value for name, value in found.items() if value is not ABSENT}


def attribute_of(kind: type, name: str) -> Any:
    return _replaced.get((kind, name), vars(kind).get(name, ABSENT))


def _install(kind: type, name: str, hook: Any) -> None:
    _replaced.setdefault((kind, name), vars(kind).get(name, ABSENT))
    _hooks[kind, name] = hook
    type.__setattr__(kind, name, hook)


def _lookup_hook(kind: Any, own: Any) -> Callable[[Any, str], Any]:
    def __getattribute__(instance: Any, name: str) -> Any:
        if (listening := listener.get()) is not None:
            # Any module may be watched, even `sys`. So look nothing up in one until the listener is off.
            without_hooks(listening.on_lookup, instance, name, _getframe(1))
        return super(kind, instance).__getattribute__(name) if own is ABSENT else own(instance, name)

    return __getattribute__


def _assignment_hook(kind: Any, own: Any) -> Callable[[Any, str, Any], None]:
    """A program makes no assignments. That is right only while the attribute already has the value, so guard it."""

    def __setattr__(instance: Any, name: str, value: Any) -> None:
        if (listening := listener.get()) is not None:
            without_hooks(listening.on_lookup, instance, name, _getframe(1))
        (super(kind, instance).__setattr__ if own is ABSENT else own.__get__(instance))(name, value)

    return __setattr__


def watch_instances(kind: type) -> None:
    """Report every lookup on an instance, whether by a dot, getattr, a format string, `match` or a library."""
    if (kind, "__getattribute__") not in _replaced:
        _install(kind, "__getattribute__", _lookup_hook(kind, attribute_of(kind, "__getattribute__")))
        _install(kind, "__setattr__", _assignment_hook(kind, vars(kind).get("__setattr__", ABSENT)))


class _AttributeHook:
    """Stands in a class for a method or a value, however Python comes to it."""

    def __init__(self, kind: type, name: str) -> None:
        self.kind, self.name, self.value = kind, name, vars(kind)[name]

    def _reported(self) -> Any:
        if (listening := listener.get()) is not None:
            without_hooks(listening.on_class_lookup, self.kind, self.name, self.value)
        return self.value

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        value = self._reported()
        return type(value).__get__(value, instance, owner) if hasattr(type(value), "__get__") else value


class _PropertyHook(_AttributeHook):
    """The same, for something that also takes assignments."""

    def __set__(self, instance: Any, value: Any) -> None:
        self._reported().__set__(instance, value)

    def __delete__(self, instance: Any) -> None:
        self._reported().__delete__(instance)


def watch_attribute(kind: type, name: str) -> None:
    if (kind, name) not in _replaced:
        is_property = hasattr(type(vars(kind)[name]), "__set__")
        _install(kind, name, (_PropertyHook if is_property else _AttributeHook)(kind, name))


class _WatchedModule(types.ModuleType):
    pass


def watch_module(module: types.ModuleType) -> None:
    watch_instances(_WatchedModule if type(module) is types.ModuleType else type(module))
    if type(module) is types.ModuleType:
        _modules.append(module)
        module.__class__ = _WatchedModule


class StateHook:
    """Stands in a class for one attribute of its instances' state."""

    def __init__(self, name: str, original: Any) -> None:
        self.name, self.original = name, original
        self.is_in_dict = not hasattr(original, "__set__")  # Otherwise it is a slot or a property.

    def __get__(self, instance: Any, kind: Any = None) -> Any:
        if instance is None:
            return self.original
        listening = listener.get()
        return self.real(instance) if listening is None else listening.on_get(instance, self.name, self.real)

    def __set__(self, instance: Any, value: Any) -> None:
        if (listening := listener.get()) is None:
            self.set_real(instance, value)
        else:
            listening.on_set(instance, self.name, value, self)

    def real(self, instance: Any) -> Any:
        if not self.is_in_dict:
            return self.original.__get__(instance)
        value = object.__getattribute__(instance, "__dict__").get(self.name, self.original)
        if value is ABSENT:
            raise AttributeError(self.name)
        return value

    def set_real(self, instance: Any, value: Any) -> None:
        if self.is_in_dict:
            object.__getattribute__(instance, "__dict__")[self.name] = value
        else:
            self.original.__set__(instance, value)


def intercept_state(kind: Any) -> None:
    for name in kind.state_attributes:
        current = next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), ABSENT)
        if type(current) is not StateHook:
            _install(kind, name, StateHook(name, current.value if isinstance(current, _AttributeHook) else current))
