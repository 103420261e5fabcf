"""Leaves: where graphs start, and where gradients collect until an optimizer spends them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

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
    totals = {node: g if node.grad is None else node.grad + g for node, g in found.items()}
    infinite = [node for node, total in totals.items() if not all_finite(total)]
    if infinite and not all(has_no_nan(found[node]) for node in infinite):
        raise diagnose.nan_gradient(backpropagate(seeds))
    given: set[int] = set()
    for node, g in totals.items():
        if type(node) is Leaf and node.status == SPENT:
            node.status = STALE
        if type(g) is np.ndarray and (g.base is not None or id(g) in given):
            g = g.copy()  # Every leaf owns its gradient.
        given.add(id(g))
        node.grad = _as_array(g)
    if infinite:
        message = diagnose.infinite_gradient(backpropagate(seeds))
        for node in infinite:
            if type(node) is Leaf:
                node.status = message


def gradient_to_apply(param: Tensor) -> Array | None:
    """A parameter's gradient as an array, or None. It raises if a step with that gradient would be wrong."""
    journal.refuse_stored_gradients()
    leaf: Any = param._node
    if leaf is None or leaf.grad is None:
        return None
    if leaf.status == STALE:
        raise GraphError(
            "backward() added a new gradient onto one that step() had already applied. "
            "Call optimizer.zero_grad() before each step's backward()."
        )
    if leaf.status not in (FRESH, SPENT):
        raise NonFiniteError(f"{leaf.status} No weight was changed.")
    return leaf.grad


def apply_update(param: Tensor, values: Array) -> None:
    """Give a parameter the values of its next step, without copying them, and note that its gradient is spent."""
    leaf: Any = param._node
    param._storage, leaf.status = _as_array(values), SPENT


def _as_array(values: Array) -> Array:
    """Arithmetic turns a 0-d array into a NumPy scalar, which has no views to write through."""
    return np.asarray(values) if type(values) in (np.float32, np.float64) else values
