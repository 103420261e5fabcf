"""The computation graph, and the backward pass over it.

Each recorded op leaves a `Node` that points at the nodes of its inputs. Nothing points the other way, so a
graph has no cycles and is freed as soon as its last Tensor is.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from heapq import heappop, heappush
from operator import attrgetter
from typing import Any

import numpy as np

from minigrad.arrays import Array, Shape, broadcasts_to
from minigrad.autograd import diagnose
from minigrad.ops.index import Piece, scatter_add
from minigrad.ops.op import Op, Settings, holds, plain
from minigrad.ops.reduce import sum_to_shape

# Backward frees saved arrays larger than this. Smaller ones stay, for drawing the graph afterwards.
SMALL = 16

# Counts down, so that a heap yields the newest node first.
_ranks = itertools.count(0, -1)


class Node:
    """One recorded call: `out = op(*inputs, **settings)`. A parent is None for a constant input."""

    __slots__ = ("grad", "inputs", "keeps_grad", "op", "out", "parents", "rank", "settings", "spent")

    def __init__(
        self, op: Op, parents: Sequence[Node | None], inputs: list[Array], settings: Settings, out: Array
    ) -> None:
        self.op = op
        self.parents = parents
        self.inputs = inputs
        self.settings = settings
        self.out = out
        self.rank = next(_ranks)
        self.keeps_grad = self.spent = False
        self.grad: Array = None

    def release(self, g: Array) -> None:
        """Replace each large saved array by its shape."""
        self.spent = True
        self.settings = {}
        if self.out.size > SMALL:
            self.out = self.out.shape
        elif not self.keeps_grad:
            self.grad = g
        inputs = self.inputs
        for position, value in enumerate(inputs):
            if type(value) is np.ndarray and value.size > SMALL:
                inputs[position] = value.shape


class Leaf(Node):
    """Where a graph starts: a Tensor that the user made with `requires_grad=True`."""

    __slots__ = ("applied", "stale")

    def __init__(self) -> None:
        self.parents = ()
        self.rank = next(_ranks)
        self.keeps_grad = True
        self.clear()

    def clear(self) -> None:
        self.grad = None
        self.applied = False  # An optimizer has stepped with this gradient.
        self.stale = False  # And more was added to it since: zero_grad was forgotten.


def backpropagate(
    seeds: Sequence[tuple[Node, Array]],
    targets: Collection[Node] | None = None,
    retain_graph: bool = False,
    as_tensor: Callable[[Array, Node | None], Array] | None = None,
) -> dict[Node, Array]:
    """Carry gradients from the seeds back to the targets, or to every node that keeps its gradient.

    A node is newer than its parents, so going from newest to oldest reaches each one exactly once, after all
    of its gradient has arrived. With `as_tensor`, the rules run on Tensors and so are recorded themselves.
    """
    results = [node.out for node, _ in seeds if node.parents]
    useful = None if targets is None else _leading_to(targets, [node for node, _ in seeds])
    waiting, found, selected = _Waiting(seeds), {}, False
    while waiting.queue:
        node, g = waiting.pop_newest()
        if node.keeps_grad if targets is None else node in targets:
            found[node] = g
        if not node.parents or (useful is not None and useful.isdisjoint(node.parents)):
            continue
        if node.spent:
            raise diagnose.spent_graph(node.op)
        inputs, out = node.inputs, node.out
        if as_tensor is not None:
            inputs, out = list(map(as_tensor, inputs, node.parents)), as_tensor(out, node)
        try:
            _apply_rules(node, (g, out, *inputs), useful, waiting)
        except Exception as error:
            error.add_note(diagnose.in_rule(node.op, error, on_tensors=as_tensor is not None))
            raise
        selected |= node.op.selects
        if not retain_graph:
            node.release(g)

    has_nan = selected and not all(holds(plain(g) == plain(g)) for g in found.values())
    if has_nan and all(holds(np.isfinite(value)) for value in results):
        raise diagnose.leaked_nan()
    return found


class _Waiting:
    """The nodes that some gradient has reached, and how much so far."""

    __slots__ = ("pieces", "queue", "sums")

    def __init__(self, seeds: Sequence[tuple[Node, Array]]) -> None:
        self.queue: list[tuple[int, Node]] = []
        self.sums: dict[Node, Array] = {}
        self.pieces: dict[Node, tuple[Shape, list[Piece]]] = {}
        for node, g in seeds:
            self.add(node, g)

    def add(self, node: Node, g: Array) -> None:
        if node not in self.sums:
            self.sums[node] = g
            heappush(self.queue, (node.rank, node))
        elif g is not None:
            so_far = self.sums[node]
            self.sums[node] = g if so_far is None else so_far + g  # Never in place: rules may share what they return.

    def add_piece(self, node: Node, piece: Piece, shape: Shape) -> None:
        self.pieces.setdefault(node, (shape, []))[1].append(piece)
        self.add(node, None)

    def pop_newest(self) -> tuple[Node, Array]:
        node = heappop(self.queue)[1]
        if node in self.pieces:
            shape, pieces = self.pieces.pop(node)
            indices = tuple([piece.index for piece in pieces])
            self.add(node, scatter_add(*[piece.values for piece in pieces], indices=indices, shape=shape))
        return node, self.sums.pop(node)


def _apply_rules(node: Node, arguments: tuple[Array, ...], useful: set[Node] | None, waiting: _Waiting) -> None:
    """Give each parent its share of the gradient. `arguments` is (g, out, *inputs)."""
    op = node.op
    joint = op.joint_rule and op.joint_rule(*arguments, **node.settings)
    for position, parent in enumerate(node.parents):
        if parent is None or (useful is not None and parent not in useful):
            continue
        if joint is not None:
            share = joint[position]
        elif position >= len(op.rules):
            raise diagnose.missing_rule(op, position)
        elif (rule := op.rules[position]) is None:
            continue
        else:
            share = rule(*arguments, **node.settings)
        value = arguments[2 + position]
        if type(share) is Piece:
            waiting.add_piece(parent, share, value.shape)
        elif getattr(share, "shape", None) == value.shape and share.dtype is value.dtype:
            waiting.add(parent, share)
        else:
            waiting.add(parent, _fitted(share, value, op, position))


def accumulate(found: dict[Node, Array]) -> None:
    """Add each gradient to its node's `.grad`."""
    given: set[int] = set()
    for node, g in found.items():
        if node.grad is not None:
            g = node.grad + g
            if type(node) is Leaf and node.applied:
                node.stale = True
        elif g.base is not None or id(g) in given:
            g = g.copy()  # Every leaf owns its gradient.
        given.add(id(g))
        node.grad = g


def ancestry(roots: Iterable[Node], oldest: float = math.inf) -> list[Node]:
    """The roots and all that they were computed from, oldest first, going no further back than a rank."""
    seen = set(roots)
    unvisited = list(seen)
    while unvisited:
        for parent in unvisited.pop().parents:
            if parent is not None and parent not in seen and parent.rank <= oldest:
                seen.add(parent)
                unvisited.append(parent)
    return sorted(seen, key=attrgetter("rank"), reverse=True)


def _leading_to(targets: Collection[Node], roots: Iterable[Node]) -> set[Node]:
    """The targets and the nodes that depend on them. A gradient sent anywhere else is wasted work."""
    useful = set(targets)
    for node in ancestry(roots, oldest=max(target.rank for target in targets)):
        if not useful.isdisjoint(node.parents):
            useful.add(node)
    return useful


def _fitted(g: Any, value: Array, op: Op, position: int) -> Array:
    """Give a rule's result the shape and dtype of the input that it belongs to."""
    if type(g) in (int, float):
        g = value.dtype.type(g)
    if not hasattr(g, "dtype") or g.dtype.kind == "c":
        raise diagnose.not_a_gradient(op, position, g)
    if g.shape != value.shape:
        if not (op.broadcasts and broadcasts_to(value.shape, g.shape)):
            raise diagnose.wrong_shape(op, position, g.shape, value.shape)
        g = sum_to_shape(g, value.shape)
    return g if g.dtype == value.dtype else g.astype(value.dtype)
