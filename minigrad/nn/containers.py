"""Modules that only hold others. A Module also finds the layers in a plain list or dict, under the same keys."""

from __future__ import annotations

from collections.abc import Iterable, MutableMapping, MutableSequence
from typing import Any, Self, TypeVar

from minigrad.errors import DTypeError
from minigrad.nn.module import Module

T = TypeVar("T")


class Identity(Module):
    """Returns its input. It takes any settings and ignores them, so that it can stand in for another layer."""

    def __init__(self, *args: Any, **options: Any) -> None:
        pass

    def forward(self, x: T) -> T:
        return x


class _Container(Module):
    _items: Any

    def forward(self, *args: Any, **options: Any) -> Any:
        raise DTypeError(f"A {type(self).__name__} only holds layers. Loop over them, or use nn.Sequential.")

    def _attributes(self) -> Iterable[tuple[str, Any]]:
        items = self._items.items() if isinstance(self._items, dict) else enumerate(self._items)
        return [*(item for item in super()._attributes() if item[0] != "_items"), *items]

    def __delitem__(self, key: Any) -> None:
        del self._items[key]

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Any:
        return iter(self._items)

    def _checked(self, layer: Any) -> Any:
        if layer is not None and not isinstance(layer, Module):
            raise DTypeError(f"A {type(self).__name__} holds Modules, not {layer!r:.40}. Use a plain list or dict.")
        return layer


class ModuleList(_Container, MutableSequence[Any]):
    """A list of layers."""

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        self._items = list(map(self._checked, modules or ()))

    def __getitem__(self, position: Any) -> Any:
        return ModuleList(self._items[position]) if isinstance(position, slice) else self._items[position]

    def __setitem__(self, position: Any, value: Any) -> None:
        self._items[position] = ModuleList(value) if isinstance(position, slice) else self._checked(value)

    def insert(self, index: int, value: Module) -> None:
        self._items.insert(index, self._checked(value))

    def __add__(self, others: Iterable[Module]) -> Self:
        return type(self)([*self, *others])


class ModuleDict(_Container, MutableMapping[str, Any]):
    """Layers by name."""

    __eq__, __hash__ = object.__eq__, object.__hash__  # Like any Module, and unlike a dict, it is equal only to itself.

    def __init__(self, modules: Any = None) -> None:
        self._items = {}
        self.update(modules or ())

    def __getitem__(self, name: str) -> Any:
        return self._items[name]

    def __setitem__(self, name: str, layer: Module) -> None:
        self._items[name] = self._checked(layer)

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("_items", ()):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return self._items[name]

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Module):
            self[name] = value
        else:
            super().__setattr__(name, value)
