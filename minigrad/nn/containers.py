"""Modules that only hold others. A Module also finds the layers in a plain list or dict, under the same keys."""

from __future__ import annotations

from collections.abc import Iterable, MutableMapping, MutableSequence
from typing import Any, Self, TypeVar

from minigrad.errors import DTypeError
from minigrad.nn.module import Container, Module

T = TypeVar("T")


class Identity(Module):
    """Returns its input. It takes any settings and ignores them, so that it can stand in for another layer."""

    def __init__(self, *args: Any, **options: Any) -> None:
        pass

    def forward(self, x: T) -> T:
        return x


class _Holder(Container):
    def forward(self, *args: Any, **options: Any) -> Any:
        raise DTypeError(f"A {type(self).__name__} only holds layers. Loop over them, or use nn.Sequential.")

    def __delitem__(self, key: Any) -> None:
        del self._layers[key]

    def __iter__(self) -> Any:
        return iter(self._layers)

    def _checked(self, layer: Any) -> Any:
        if layer is not None and not isinstance(layer, Module):
            raise DTypeError(f"A {type(self).__name__} holds Modules, not {layer!r:.40}. Use a plain list or dict.")
        return layer


class ModuleList(_Holder, MutableSequence[Any]):
    """A list of layers."""

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        self._layers = list(map(self._checked, modules or ()))

    def __getitem__(self, position: Any) -> Any:
        return ModuleList(self._layers[position]) if isinstance(position, slice) else self._layers[position]

    def __setitem__(self, position: Any, value: Any) -> None:
        self._layers[position] = ModuleList(value) if isinstance(position, slice) else self._checked(value)

    def insert(self, index: int, value: Module) -> None:
        self._layers.insert(index, self._checked(value))

    def __add__(self, others: Iterable[Module]) -> Self:
        return type(self)([*self, *others])


class ModuleDict(_Holder, MutableMapping[str, Any]):
    """Layers by name."""

    __eq__, __hash__ = object.__eq__, object.__hash__  # Like any Module, and unlike a dict, it is equal only to itself.

    def __init__(self, modules: Any = None) -> None:
        self._layers = {}
        self.update(modules or ())

    def __getitem__(self, name: str) -> Any:
        return self._layers[name]

    def __setitem__(self, name: str, layer: Module) -> None:
        self._layers[name] = self._checked(layer)

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Module):
            self[name] = value
        else:
            super().__setattr__(name, value)
