"""Changing a Tensor: assignment, the in-place operators, and copies. Each write puts a new array in place."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from copy import deepcopy
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from minigrad.arrays import FLOATS, Array, to_array
from minigrad.autograd import diagnose, journal, tensor, views
from minigrad.autograd.leaves import FRESH, SPENT, STALE, Leaf
from minigrad.autograd.mode import grad_on, no_grad
from minigrad.autograd.numpy_api import NumPyAPI
from minigrad.errors import DTypeError, GraphError, ShapeError
from minigrad.ops import elementwise, index, linalg
from minigrad.ops.op import Op
from minigrad.ops.operand import owned
from minigrad.ops.queries import COMPARISONS
from minigrad.state import Stateful

if TYPE_CHECKING:
    from minigrad.autograd.tensor import Tensor


def _in_place(op: Op) -> Callable[[Any, Any], Any]:
    return lambda self, other: self._update(op, other)


class Mutable(NumPyAPI, Stateful):
    """The part of Tensor that writes."""

    __slots__ = ()

    state_attributes = ("_storage", "_node")

    def stateful_parts(self) -> Iterable[Stateful]:
        return [self._node] if type(self._node) is Leaf else []

    def _assign(self: Any, new: Any) -> None:
        """Every write ends here. `new` has this Tensor's shape and dtype."""
        if type(self._node) is Leaf and grad_on.get():
            raise diagnose.changed_leaf()
        journal.note_write(self)
        old, values = self._storage, new._storage
        # NumPy writes into the same memory, so an array keeps its order there, and a 0-d array stays an array.
        if (old.ndim > 1 and old.flags.c_contiguous != values.flags.c_contiguous) or isinstance(values, np.generic):
            values = index.setitem(old, values, index=(...,))
        self._storage, self._node = values, new._node if grad_on.get() else self._node

    @property
    def is_leaf(self) -> bool:
        """Whether this Tensor starts a graph, or is outside any, as against being a recorded result."""
        return self._node is None or not self._node.parents

    def _is_number(self) -> bool:
        """Whether NumPy would have a scalar here, which `+=` replaces and does not change."""
        return isinstance(self._storage, np.generic) and views.is_result(self)

    def _update(self, op: Op, other: Any) -> Any:
        """`self += other` and its kin."""
        new = op(self, other)
        if self._is_number():
            return new
        if new.shape != self.shape:
            raise ShapeError(f"An in-place update must keep the shape {self.shape}, but gives {new.shape}.")
        if not np.can_cast(new.dtype, self.dtype, "same_kind"):
            raise DTypeError(f"A {new.dtype} result does not fit in place in {self.dtype}. Write t = t + u.")
        self._assign(new if new.dtype == self.dtype else new.astype(self.dtype))
        return self

    __iadd__ = _in_place(elementwise.add)
    __isub__ = _in_place(elementwise.subtract)
    __imul__ = _in_place(elementwise.multiply)
    __itruediv__ = _in_place(elementwise.divide)
    __ifloordiv__ = _in_place(elementwise.floor_divide)
    __imod__ = _in_place(elementwise.remainder)
    __ipow__ = _in_place(elementwise.power)
    __imatmul__ = _in_place(linalg.matmul)
    __iand__ = _in_place(COMPARISONS[np.bitwise_and])
    __ior__ = _in_place(COMPARISONS[np.bitwise_or])
    __ixor__ = _in_place(COMPARISONS[np.bitwise_xor])

    def __setitem__(self, key: Any, value: Any) -> None:
        if isinstance(value, NumPyAPI):
            if self.dtype.kind != "c" and self.dtype not in FLOATS and value._is_recorded():
                raise diagnose.cannot_require_grad(self.dtype)
            if views.share_a_base(self, value):
                diagnose.check_for_shuffle()
        self._assign(index.setitem(self, value, index=index.as_index(key)))

    def zero_(self: Any) -> Any:
        """Set every element to 0."""
        self._assign(np.zeros_like(self))
        return self

    def sort(self, axis: int = -1, **options: Any) -> None:
        """Sort in place, as ndarray does. `np.sort(t)` returns a sorted copy."""
        self[...] = index.sort(self, axis, **options)

    # Writes that leave the graph alone.

    @property
    def data(self) -> Tensor:
        """The values with no graph. Unlike with `detach()`, writing to them updates this Tensor."""
        return views.ParameterSnapshot(self, self._storage, "data")

    @data.setter
    def data(self, value: Any) -> None:
        new = tensor.wrap(self._fitting(value, ".data"))
        with no_grad():
            self._assign(new)

    def _set_grad(self, value: Any) -> None:
        journal.refuse_stored_gradients()
        node = self._node
        if type(node) is Leaf:
            node.clear() if value is None else node.assign(self._fitting(value, ".grad"))
        elif node is not None:
            node.grad = None if value is None else self._fitting(value, ".grad")
        elif value is not None:
            raise GraphError("Only a Tensor with requires_grad=True has a .grad to set.")

    def _fitting(self, value: Any, name: str) -> Array:
        array = owned(value, self.dtype)
        if array.shape != self.shape:
            raise ShapeError(f"{name} must keep the shape {self.shape}, but the new value has {array.shape}.")
        return array

    def astype_(self, dtype: Any) -> Self:
        """Convert to another floating-point dtype in place, with any gradient, as `Module.astype` does."""
        if np.dtype(dtype) not in FLOATS:
            raise diagnose.cannot_require_grad(np.dtype(dtype))
        if views.is_result(self):
            raise GraphError("Only a parameter, a buffer or a leaf is converted in place. Write t = t.astype(dtype).")
        self._storage = self._storage.astype(dtype)
        if self._node is not None and self._node.grad is not None:
            self._node.grad = self._node.grad.astype(dtype)
        return self

    # Copies.

    def __copy__(self) -> Tensor:
        return self.copy()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A leaf's copy is a new leaf. A result's copy stays in the graph, which is never changed."""
        if not self.is_leaf:
            return tensor.wrap(self._storage, self._node)
        twin = memo[id(self)] = object.__new__(views.public_type(self))
        twin.__setstate__(deepcopy(self.__getstate__(), memo))
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        return object.__new__, (views.public_type(self),), self.__getstate__()

    def __getstate__(self) -> tuple[Any, ...]:
        """The values, then for a leaf (gradient, is it spent, is it stale), then any attributes of a subclass."""
        leaf = self._node
        gradient = (leaf.grad, leaf.status in (SPENT, STALE), leaf.status == STALE) if type(leaf) is Leaf else None
        return self._storage, gradient, getattr(self, "__dict__", {})

    def __setstate__(self: Any, state: tuple[Any, ...]) -> None:
        values, gradient, *attributes = state
        self._storage, self._node = to_array(values), None
        getattr(self, "__dict__", {}).update(*attributes)
        if gradient is not None:
            self.requires_grad = True
            self._set_grad(gradient[0])
            leaf: Any = self._node
            if leaf.status == FRESH:
                leaf.status = STALE if gradient[2] else SPENT if gradient[1] else FRESH
