"""Leaves: where graphs start, and where gradients collect until an optimizer spends them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy import ndarray

from minigrad.arrays import Array
from minigrad.autograd import diagnose, journal
from minigrad.autograd.graph import Node, backpropagate, ranks
from minigrad.errors import GraphError, NonFiniteError
from minigrad.ops.stand_in import all_finite, has_no_nan, holds
from minigrad.state import Stateful

if TYPE_CHECKING:
    from minigrad.autograd.tensor import Tensor

# What has become of a leaf's gradient. Any other status is the message for a gradient that is not finite.
FRESH, SPENT, STALE = "fresh", "spent", "stale"


class Leaf(Node, Stateful):
    """The node of a Tensor that the user made with `requires_grad=True`."""

    __slots__ = ("status", "tensor")

    state_attributes = ("grad", "status")

    def __init__(self, tensor: Any) -> None:
        self.parents = ()
        self.rank = next(ranks)
        self.keeps_grad = True
        self.tensor: Callable[[], Tensor | None] | None = weakref.ref(tensor)  # None once a transform is done with it.
        self.clear()

    def clear(self) -> None:
        self.grad, self.status = None, FRESH

    def assign(self, g: Array) -> None:
        """Set the gradient by hand. Rescaling a stale one, as clipping does, leaves it stale."""
        if not all_finite(g):
            self.status = "A gradient that was set by hand is NaN or infinite."
        elif self.status != STALE or holds(g == 0):
            self.status = FRESH
        self.grad = g


def accumulate(found: dict[Node, Array], seeds: Sequence[tuple[Node, Array]]) -> None:
    """Add each gradient to its node's `.grad`. If one is NaN, raise, and add none."""
    journal.refuse_stored_gradients()
    totals, infinite, given = {}, [], set()
    for node, g in found.items():
        total = g if node.grad is None else node.grad + g
        if not all_finite(total):
            if not has_no_nan(g):
                raise diagnose.nan_gradient(backpropagate(seeds))
            infinite.append(node)
        if type(total) is not ndarray:
            total = _as_array(total)
        elif total.base is not None or id(total) in given:
            total = total.copy()  # Every leaf owns its gradient.
        totals[node] = total
        given.add(id(total))
    for node, total in totals.items():
        if type(node) is Leaf and node.status == SPENT:
            node.status = STALE
        node.grad = total
    if infinite:
        message = diagnose.infinite_gradient(backpropagate(seeds))
        for node in infinite:
            if type(node) is Leaf:
                node.status = message


def clear_gradients(tensors: Iterable[Tensor]) -> None:
    """Set each one's `.grad` to None."""
    journal.refuse_stored_gradients()
    for tensor in tensors:
        if type(node := tensor._node) is Leaf:
            node.grad, node.status = None, FRESH
        else:
            tensor.grad = None


def gradients_to_apply(params: Sequence[Tensor]) -> dict[int, Array]:
    """The gradients that there are, by position. It raises if a step with them would be wrong."""
    journal.refuse_stored_gradients()
    grads = {}
    for position, param in enumerate(params):
        leaf: Any = param._node
        if leaf is None or leaf.grad is None:
            continue
        if leaf.status == STALE:
            raise GraphError(
                "backward() added a new gradient onto one that step() had already applied. "
                "Call optimizer.zero_grad() before each step's backward()."
            )
        if leaf.status != FRESH and leaf.status != SPENT:
            raise NonFiniteError(f"{leaf.status} No weight was changed.")
        grads[position] = leaf.grad
    return grads


def apply_update(param: Tensor, values: Array) -> None:
    """Give a parameter the values of its next step, without copying them, and note that its gradient is spent."""
    leaf: Any = param._node
    dtype = param._storage.dtype
    if values.dtype is not dtype:
        values = values.astype(dtype)
    param._storage, leaf.status = values if values.ndim else _as_array(values), SPENT


def _as_array(values: Array) -> Array:
    """Arithmetic turns a 0-d array into a NumPy scalar, which has no views to write through."""
    return np.asarray(values) if type(values) in (np.float32, np.float64) else values
