"""The computation graph, and the backward pass over it.

Each recorded op leaves a `Node` that points at the nodes of its inputs. Nothing points the other way, so a
graph has no cycles and is freed as soon as its last Tensor is.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from heapq import heappop, heappush
from operator import attrgetter
from typing import Any

from minigrad.arrays import Array, Settings, Shape, broadcasts_to
from minigrad.autograd import diagnose
from minigrad.ops.index import Piece, scatter_add
from minigrad.ops.op import Op
from minigrad.ops.reduce import sum_to_shape
from minigrad.ops.stand_in import StandIn

# Each node takes the next rank. They count down, so that a heap gives the newest node first.
ranks = itertools.count(0, -1)


class Node:
    """One recorded call: `out = op(*inputs, **settings)`. A parent is None for an input that needs no gradient."""

    __slots__ = ("grad", "inputs", "is_freed", "keeps_grad", "op", "out", "parents", "rank", "settings")

    def __init__(
        self, op: Op, parents: Sequence[Node | None], inputs: list[Array], settings: Settings, out: Array
    ) -> None:
        self.op = op
        self.parents = parents
        self.inputs = inputs
        self.settings = settings
        self.out = out
        self.rank = next(ranks)
        self.keeps_grad = False  # True for a leaf, and after `retain_grad()`.
        self.is_freed = False  # True once a backward pass has let go of the inputs.
        self.grad: Array = None


def backpropagate(
    seeds: Iterable[tuple[Node, Array]],
    within: set[Node] | None = None,
    rejoin: Callable[[Array, Node | None], Array] | None = None,
) -> Iterator[tuple[Node, Array]]:
    """Yield each node that the seeds' gradients reach, with its whole gradient.

    A node is newer than its parents. So going from newest to oldest, we meet each one after all the nodes that
    used it have sent it their shares.

    within: send gradients to these nodes only.
    rejoin: makes Tensors of the saved arrays, so that the rules are recorded too, for a higher derivative.
    """
    waiting = _Waiting(seeds)
    while waiting.queue:
        node, g = waiting.pop_newest()
        yield node, g
        if not node.parents or (within is not None and within.isdisjoint(node.parents)):
            continue
        if node.is_freed:
            raise diagnose.freed_graph(node.op)
        inputs, out = node.inputs, node.out
        if rejoin is not None:
            inputs, out = list(map(rejoin, inputs, node.parents)), rejoin(out, node)
        try:
            _apply_rules(node, (g, out, *inputs), within, waiting)
        except Exception as error:
            error.add_note(diagnose.in_rule(node.op, error, on_tensors=rejoin is not None))
            raise


def _apply_rules(node: Node, arguments: tuple[Array, ...], within: set[Node] | None, waiting: _Waiting) -> None:
    """The chain rule: give each parent its share of the gradient. `arguments` is (g, out, *inputs)."""
    op, is_stand_in = node.op, isinstance(node.out, StandIn)  # Under vmap, a result stands for many examples.
    # An op with any number of inputs, such as concatenate, has one rule that gives all the shares at once.
    joint = op.joint_rule and op.joint_rule(*arguments, **node.settings)
    for position, parent in enumerate(node.parents):
        if parent is None or (within is not None and parent not in within):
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
        if is_stand_in:
            share = node.out.gathered(share, value)
        if type(share) is Piece:
            waiting.add_piece(parent, share, value.shape)
        elif getattr(share, "shape", None) == value.shape and share.dtype is value.dtype:
            waiting.add(parent, share)
        else:
            waiting.add(parent, _fitted(share, value, op, position))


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


class _Waiting:
    """The nodes that some gradient has reached, and how much of it has arrived so far."""

    __slots__ = ("pieces", "queue", "sums")

    def __init__(self, seeds: Iterable[tuple[Node, Array]]) -> None:
        self.queue: list[tuple[int, Node]] = []
        self.sums: dict[Node, Array] = {}
        self.pieces: dict[Node, tuple[Shape, list[Piece]]] = {}
        for node, g in seeds:
            self.add(node, g)

    def add(self, node: Node, g: Array) -> None:
        """`g` is None when only a piece has arrived, which still earns the node its place in the queue."""
        if node not in self.sums:
            self.sums[node] = g
            heappush(self.queue, (node.rank, node))
        elif g is not None:
            so_far = self.sums[node]
            self.sums[node] = g if so_far is None else so_far + g  # Not +=, as a rule may give two parents one array.

    def add_piece(self, node: Node, piece: Piece, shape: Shape) -> None:
        """The gradient of `x[i]` is zero outside `i`. Such pieces are kept apart, and then share one array of zeros."""
        self.pieces.setdefault(node, (shape, []))[1].append(piece)
        self.add(node, None)

    def pop_newest(self) -> tuple[Node, Array]:
        node = heappop(self.queue)[1]
        if node in self.pieces:
            shape, pieces = self.pieces.pop(node)
            indices = tuple([piece.index for piece in pieces])
            self.add(node, scatter_add(*[piece.values for piece in pieces], indices=indices, shape=shape))
        return node, self.sums.pop(node)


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


def between(targets: Collection[Node], roots: Iterable[Node]) -> set[Node]:
    """The nodes on the way from the roots back to the targets. A gradient sent anywhere else is wasted work."""
    on_the_way = set(targets)
    oldest = max(target.rank for target in targets)  # Ranks count down, so the oldest has the highest.
    for node in ancestry(roots, oldest):
        if not on_the_way.isdisjoint(node.parents):
            on_the_way.add(node)
    return on_the_way
