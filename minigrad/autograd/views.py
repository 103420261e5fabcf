"""Views: `z[0][1] = v` changes `z`, as in NumPy, though no Tensor's array is ever written to.

A view remembers its base, and the links that led from there to it. A write through the view is a write to the base.
When the base has changed, the view follows those links again.
"""

from __future__ import annotations

import enum
import math
import weakref
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from minigrad import tree
from minigrad.arrays import Array, Function, Settings, Shape
from minigrad.autograd import diagnose
from minigrad.autograd.graph import Node
from minigrad.autograd.mode import grad_mode, grad_on
from minigrad.autograd.tensor import Tensor, wrap
from minigrad.errors import GraphError
from minigrad.loans import usual_type
from minigrad.ops import assemble, complex_parts, guard, index, shape
from minigrad.ops.op import Op


class Alias(enum.Enum):
    """How a result is tied to the Tensor that it was cut from."""

    WRITABLE = enum.auto()  # An ordinary view.
    READ_ONLY = enum.auto()  # A view that repeats elements, or has only one part of each complex one.
    SNAPSHOT = enum.auto()  # Such as one element, which NumPy copies and PyTorch does not. A write is refused.
    COPY = enum.auto()
    DOUBTFUL = enum.auto()  # A copy, but only because the base is not in C order, which its owner may not know.


@dataclass(slots=True, eq=False)
class Link:
    """One op on the way from a base to a view."""

    op: Op
    settings: Settings
    before: Link | None

    def from_the_base(self) -> list[Link]:
        links = [self]
        while links[-1].before is not None:
            links.append(links[-1].before)
        return links[::-1]

    def taken_on(self, array: Array, prepared: Function = lambda settings: settings) -> Array:
        """What NumPy gives for all the links so far."""
        for link in self.from_the_base():
            forward = _AS_IN_NUMPY.get(link.op, getattr(link.op.forward, "function", link.op.forward))
            array = guard.call(forward, [array], prepared(link.settings))
        return array

    def gives_a_view_of(self, array: Array) -> bool:
        # For this question, any position will do in place of one that is a stand-in.
        result = self.taken_on(array, partial(tree.mapped, lambda value: getattr(value, "example", value)))
        return result is array or result.base is array

    def positions(self, base_shape: Shape) -> Array:
        """Follow the links on an array of flat indices, to find which elements of the base the view covers."""
        return self.taken_on(np.arange(math.prod(base_shape)).reshape(base_shape))


def _alias_of(link: Link, inherited: Alias, base: Array, source_shape: Shape, out: Array) -> Alias:
    """The tie between a base and `out`, given the tie of the view that the last link starts from."""
    if inherited is Alias.SNAPSHOT or not out.size or isinstance(base, np.generic):
        return Alias.COPY
    if isinstance(out, np.generic):
        return Alias.SNAPSHOT
    if link.op in (shape.broadcast_to, complex_parts.real, complex_parts.imag):
        return Alias.READ_ONLY
    if link.op is index.getitem:
        return Alias.COPY if index.has_arrays(link.settings["index"]) else inherited
    if link.op in _ALWAYS_VIEWS or (link.op is shape.reshape and _long_axes(source_shape) == _long_axes(out.shape)):
        return inherited

    # Whether a reshape copies depends on the order of the axes in memory. An empty array in that order will tell.
    is_in_c_order = base.ndim < 2 or base.flags.c_contiguous
    if is_in_c_order and link.before is None and link.op.built_in:
        return inherited
    if link.gives_a_view_of(np.empty_like(base, bool)):
        return inherited
    return Alias.DOUBTFUL if not is_in_c_order and link.gives_a_view_of(np.empty(base.shape, bool)) else Alias.COPY


def _long_axes(sizes: Shape) -> list[int]:
    return [size for size in sizes if size != 1]


_ALWAYS_VIEWS = (index.getitem, index.last_diagonal, shape.transpose, shape.flip)
# Our versions of these copy where that saves memory or time.
_AS_IN_NUMPY: dict[Op, Any] = {index.getitem: lambda x, index: x[index], shape.broadcast_to: np.broadcast_to}


class ParameterSnapshot(Tensor):
    """What `t.data` and `t.grad` give, and the base of the views of a parameter or a buffer.

    It does not follow its owner, so what was read stays as it was. A write goes on to the owner, if that is unchanged.
    """

    __slots__ = ("_attribute", "_owner")

    def __init__(self, owner: Any, values: Array, attribute: str | None) -> None:
        self._owner, self._attribute = owner, attribute
        self._storage, self._node = values, None if attribute else owner._node

    def _current(self) -> Array:
        return getattr(self._owner._node, "grad", None) if self._attribute == "grad" else self._owner._storage

    def _is_outdated(self) -> bool:
        return self._current() is not self._storage

    def _assign(self, new: Any) -> None:
        if self._is_outdated():
            raise GraphError(diagnose.OUTDATED_WRITE)
        if self._attribute:
            setattr(self._owner, self._attribute, new)
        else:
            self._owner._assign(new)
        self._storage, self._node = self._current(), None if self._attribute else self._owner._node


class Detached(Tensor):
    """A copy that could be mistaken for a view of its source. While the source exists, a write is refused."""

    __slots__ = ("_reason", "_source")

    def __init__(self, values: Array, node: Node | None, source: Tensor, reason: str) -> None:
        self._storage, self._node, self._source, self._reason = values, node, weakref.ref(source), reason

    def _assign(self, new: Any) -> None:
        if self._source() is not None and not hasattr(self, "_leaf"):
            raise GraphError(self._reason)
        super()._assign(new)


class View(Tensor):
    """Some of the elements of a base Tensor."""

    __slots__ = ("_alias", "_base", "_has_graph", "_last_node", "_last_values", "_link", "_seen", "_seen_node")

    def __init__(self, base: Tensor, link: Link, alias: Alias, values: Array, node: Node | None, has_graph: bool):
        self._base, self._link, self._alias, self._has_graph = base, link, alias, has_graph
        self._note(values, node)

    def _note(self, values: Array, node: Node | None) -> None:
        self._last_values, self._last_node, self._seen_node = values, node, self._base._node
        # One element never looks at its base again, and many of them must not keep many old versions of it.
        self._seen = None if self._alias is Alias.SNAPSHOT else self._base._storage

    def _catch_up(self) -> None:
        base = self._base
        if (self._seen is base._storage and self._seen_node is base._node) or self._alias is Alias.SNAPSHOT:
            return
        with grad_mode(self._has_graph):
            fresh = wrap(base._storage, base._node)
            for link in self._link.from_the_base():
                fresh = link.op(fresh, **link.settings)
                fresh = wrap(fresh._storage, fresh._node)
        self._note(fresh._storage, fresh._node if self._has_graph else self._last_node)

    @property
    def _storage(self) -> Array:
        self._catch_up()
        return self._last_values

    @_storage.setter
    def _storage(self, values: Array) -> None:
        self._last_values = values

    @property
    def _node(self) -> Node | None:
        self._catch_up()
        return self._last_node

    @_node.setter
    def _node(self, node: Node | None) -> None:
        """Only `requires_grad = True` comes here. A leaf has values of its own, so it leaves its base."""
        self._catch_up()
        self._last_node, self._has_graph, self._alias = node, False, Alias.SNAPSHOT

    def _assign(self, new: Any) -> None:
        base, link = self._base, self._link
        if hasattr(self, "_leaf"):
            return super()._assign(new)
        if self._alias is not Alias.WRITABLE:
            raise GraphError(diagnose.ONE_ELEMENT if self._alias is Alias.SNAPSHOT else diagnose.READ_ONLY)
        if grad_on.get() and not self._has_graph and base._node is not None and base._node.parents:
            raise GraphError(diagnose.UNRECORDED_VIEW)
        if link.op is index.getitem and link.before is None:
            base._assign(index.setitem(base, new, **link.settings))
        else:
            flat = index.setitem(wrap(base._storage, base._node).reshape(-1), new, index=(link.positions(base.shape),))
            base._assign(flat.reshape(base.shape))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A model's copy must not keep a view of the original's parameter."""
        base = self._base
        if type(base) is not ParameterSnapshot or self._node is None or self.is_leaf or base._is_outdated():
            return super().__deepcopy__(memo)
        twin = deepcopy(base._owner, memo)
        with grad_mode(True):
            for link in self._link.from_the_base():
                twin = link.op(twin, **link.settings)
        return twin

    def _is_outdated(self) -> bool:
        """Whether this stands for part of a parameter or a buffer, but has its values from before an update."""
        base = self._base
        return (
            type(base) is ParameterSnapshot
            and not base._attribute
            and base._is_outdated()
            and not hasattr(self, "_leaf")
        )


def result(op: Op, args: Sequence[Any], settings: Settings, out: Array, node: Node | None) -> Tensor:
    """The Tensor for an op that makes a view, or that was given one."""
    for arg in args:
        if type(arg) is View and arg._is_outdated():
            # Old values may be picked out and gathered, as for a plot, and then stay marked as old.
            if not op.views and op not in (assemble.stack, assemble.concatenate, shape.copy):
                raise GraphError(diagnose.OUTDATED_READ)
            return View(arg._base, arg._link, Alias.SNAPSHOT, out, node, has_graph=True)
    source = args[0]
    if not op.views or not isinstance(source, Tensor):
        return wrap(out, node)

    if type(source) is View and not hasattr(source, "_leaf"):
        base, before, inherited, has_graph = source._base, source._link, source._alias, source._has_graph
    else:
        base = source if is_result(source) else ParameterSnapshot(source, source._storage, None)
        before, inherited, has_graph = None, Alias.WRITABLE, True
    link = Link(op, settings, before)
    alias = _alias_of(link, inherited, base._storage, source.shape, out)
    if inherited is Alias.SNAPSHOT and type(base) is ParameterSnapshot:
        alias = Alias.SNAPSHOT
    if alias is Alias.COPY:
        return wrap(out, node)
    if alias is Alias.DOUBTFUL:
        return Detached(out, node, base_of(base), diagnose.DOUBTFUL_RESHAPE)
    return View(base, link, alias, out, node, has_graph and (grad_on.get() or base._node is None))


def detached(tensor: Tensor) -> Tensor:
    """In PyTorch, a write to `w.detach()` changes w. We do not want that for a parameter, nor to drop the write."""
    source: Any = tensor
    while type(source) in (View, ParameterSnapshot) and not hasattr(source, "_leaf"):
        source = source._base if type(source) is View else source._owner
    if is_result(source):
        return wrap(tensor._storage)
    return Detached(tensor._storage, None, source, diagnose.DETACHED_WRITE)


def base_of(tensor: Any) -> Any:
    """The Tensor that a write to this one changes."""
    base = tensor._base if type(tensor) is View else tensor
    return base._owner if type(base) is ParameterSnapshot and base._attribute != "grad" else base


def share_a_base(target: Any, value: Any) -> bool:
    return type(value) is View and value._alias is not Alias.SNAPSHOT and base_of(target) is base_of(value)


def is_result(tensor: Any) -> bool:
    """Whether a Tensor is mere data or the result of an op, as against a leaf, a Parameter or a Buffer."""
    return type(tensor) in (Tensor, View, Detached) and not hasattr(tensor, "_leaf")


def public_type(tensor: Any) -> Any:
    """To users, the classes in this file are all just Tensor."""
    return Tensor if type(tensor) in (View, ParameterSnapshot, Detached) else usual_type(tensor)


# Python's own errors name an object's class, and to users these are all just Tensors.
ParameterSnapshot.__name__ = Detached.__name__ = View.__name__ = "Tensor"
