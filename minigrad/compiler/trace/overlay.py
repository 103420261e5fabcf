"""The state of Tensors, Modules and optimizers as the traced function sees it. The real state is never touched."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from minigrad import tree
from minigrad.autograd import Tensor
from minigrad.autograd.leaves import Leaf
from minigrad.autograd.views import View, base_of
from minigrad.compiler.capture import hooks
from minigrad.compiler.namespace import Namespace
from minigrad.compiler.trace.tracer import symbolic
from minigrad.errors import CompileError
from minigrad.state import Stateful

_SHARED = "It writes into a Tensor that is, or has, a view made outside. Use a .copy() for the view."
_NEW_NODE = "It sets requires_grad, or stores a graph. Store t.detach(), or do it outside."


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


class Overlay:
    def __init__(
        self, names: Namespace, traced: Callable[[Any, str, str], Any], require: Callable[[str, str], None]
    ) -> None:
        self.names, self._traced, self._require = names, traced, require
        self.owners: dict[int, Owner] = {}
        self._made: set[int] = set()  # The objects that the function has made itself.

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
            value = hooks.unheard(lambda: self._first_read(owner, name, real(instance)))
            owner.values[name], owner.as_read[name] = value, tree.mapped(symbolic, value)
        return owner.values[name]

    def get_real(self, instance: Any, name: str, real: Callable[[Any], Any]) -> Any:
        """For an op that runs as one call. A program writes state only at its end, so that op sees the old values."""
        owner = self.owners.get(id(instance))
        if owner is not None and name in owner.values:
            now, before = tree.mapped(symbolic, owner.values[name]), owner.as_read.get(name, hooks.ABSENT)
            if tree.mapped(id, now) != tree.mapped(id, before):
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

    def writes(self) -> Iterator[Write]:
        """What the function has changed."""
        for owner in self.owners.values():
            for name, value in owner.values.items():
                new, old = tree.mapped(symbolic, value), owner.as_read.get(name, hooks.ABSENT)
                if tree.mapped(id, new) == tree.mapped(id, old):
                    continue
                if name == "_node":
                    raise CompileError(_NEW_NODE)
                target = expression = f"{owner.expression}.{name}"
                if not isinstance(owner.instance, Tensor | Leaf):
                    target = f"{self.names.name(vars(owner.instance))}[{name!r}]"
                path = owner.path if name == "_storage" else f"{owner.path}.{name}"
                yield Write(expression, target, path, new, old is hooks.ABSENT or _form(old) == _form(new))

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


def _form(value: Any) -> Any:
    def of_leaf(leaf: Any) -> Any:
        return (leaf.shape, leaf.dtype, getattr(leaf, "weak", False)) if hasattr(leaf, "shape") else leaf

    return tree.mapped(of_leaf, value)
