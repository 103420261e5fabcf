"""Keeping a view and its base in step, as NumPy does by sharing memory: `z[0][1] = v` changes `z`."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING

import numpy as np

from minigrad.arrays import Array
from minigrad.autograd import diagnose
from minigrad.autograd.graph import Leaf
from minigrad.autograd.mode import recording
from minigrad.errors import GraphError
from minigrad.ops import index, shape
from minigrad.ops.op import Op, Settings

if TYPE_CHECKING:
    from minigrad.autograd.tensor import Tensor


class View:
    """How a Tensor was cut from its base."""

    __slots__ = ("base", "op", "seen", "settings")

    def __init__(self, view: Tensor, base: Tensor, op: Op, settings: Settings) -> None:
        self.base, self.op, self.settings, self.seen = base, op, settings, base._data
        if type(base._node) is not Leaf:  # What was read from a parameter stays a snapshot.
            views = base._views = getattr(base, "_views", None) or []
            if len(views) >= 64 and len(views).bit_count() == 1:  # At each doubling, so that this stays linear.
                views[:] = [each for each in views if each() is not None]
            views.append(weakref.ref(view))

    def _is_real(self, view: Tensor) -> bool:
        """NumPy copies for an index array, and for a reshape that strides cannot express."""
        return bool(np.may_share_memory(view._data, self.seen))

    def write(self, view: Tensor, new: Tensor) -> None:
        if self.op is shape.broadcast_to:
            raise GraphError("A broadcast Tensor repeats its elements, so it is read-only. Assign into a .copy().")
        if not self._is_real(view):
            return
        if self.base._data is not self.seen:
            raise diagnose.stale_view()
        # The op, run on the elements' numbers, tells which of them the view shows.
        shown = self.op.forward(np.arange(self.seen.size).reshape(self.seen.shape), **self.settings)
        self.base._become(index.setitem(self.base.reshape(-1), new, index=(shown,)).reshape(self.seen.shape).copy())
        self._read_again(view)

    def follow(self, view: Tensor, old: Array) -> None:
        """The base has moved on from `old`."""
        if self.seen is old and (self.op is shape.broadcast_to or self._is_real(view)):
            self._read_again(view)

    def _read_again(self, view: Tensor) -> None:
        self.seen = self.base._data
        new = self.op(self.base.copy(), **self.settings)
        replace(view, new._data, new._node if recording.get() else view._node)


class Attribute:
    """What `t.data` or `t.grad` was read from."""

    __slots__ = ("name", "owner")

    def __init__(self, owner: Tensor, name: str) -> None:
        self.owner, self.name = owner, name

    def write(self, view: Tensor, new: Tensor) -> None:
        current = getattr(self.owner, self.name)
        if current is None or current._data is not view._data:
            raise diagnose.stale_view()
        setattr(self.owner, self.name, new)
        replace(view, getattr(self.owner, self.name)._data, None)


def replace(tensor: Tensor, data: Array, node: object) -> None:
    """Give a Tensor new contents, and let its views follow."""
    old, tensor._data, tensor._node = tensor._data, data, node  # type: ignore[assignment]
    for view in live_views(tensor):
        view._origin.follow(view, old)  # type: ignore[union-attr]


def live_views(tensor: Tensor) -> list[Tensor]:
    return [view for reference in getattr(tensor, "_views", ()) if (view := reference()) is not None]
