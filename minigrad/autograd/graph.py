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
from typing import Any, TypeAlias

from minigrad.arrays import REAL_ARRAYS, Array, Settings, broadcasts_to
from minigrad.autograd import diagnose
from minigrad.ops.index import SparseGradient, SparseGradientSum
from minigrad.ops.op import Op
from minigrad.ops.outputs import output
from minigrad.ops.reduce import sum_to_shape
from minigrad.ops.stand_in import StandIn

# Each node takes the next rank. They count down, so that a heap gives the newest node first.
ranks = itertools.count(0, -1)

Rejoin: TypeAlias = Callable[[Array, "Node | None"], Array]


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
    rejoin: Rejoin | None = None,
) -> Iterator[tuple[Node, Array]]:
    """Yield each node that the seeds' gradients reach, with its whole gradient.

    A node is newer than its parents. So going from newest to oldest, we meet each one after all the nodes that
    used it have sent it their shares.

    within: send gradients to these nodes only.
    rejoin: makes Tensors of the saved arrays, so that the rules are recorded too, for a higher derivative.
    """
    arrived: dict[Node, Array] = {}  # The nodes that some gradient has reached, and how much of it so far.
    for node, g in seeds:
        arrived[node] = arrived[node] + g if node in arrived else g
    queue = sorted([(node.rank, node) for node in arrived])
    while queue:
        node = heappop(queue)[1]
        g = arrived.pop(node)
        if type(g) is SparseGradientSum:
            yield node, (whole := g.put_together())
            g = g if node.parents and node.op is output else whole  # That rule notes which elements were indexed.
        else:
            yield node, g
        if not node.parents or (within is not None and within.isdisjoint(node.parents)):
            continue
        if node.is_freed:
            raise diagnose.freed_graph(node.op)
        for parent, share in chain_rule(node, g, within, rejoin):
            if parent not in arrived:
                arrived[parent] = share
                heappush(queue, (parent.rank, parent))
            else:  # Not +=, as a rule may give two parents one array.
                arrived[parent] = (
                    share + arrived[parent] if type(share) is SparseGradientSum else arrived[parent] + share
                )


def chain_rule(node: Node, g: Array, within: set[Node] | None, rejoin: Rejoin | None) -> list[tuple[Node, Array]]:
    """Given the gradient of a node's output, each parent with its share of that gradient."""
    op, settings, inputs, out = node.op, node.settings, node.inputs, node.out
    if rejoin is not None:
        inputs, out = list(map(rejoin, inputs, node.parents)), rejoin(out, node)
    shares = []
    try:
        # An op with any number of inputs, such as concatenate, has one rule that gives all the shares at once.
        joint = op.joint_rule and op.joint_rule(g, out, *inputs, **settings)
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
                share = rule(g, out, *inputs, **settings) if settings else rule(g, out, *inputs)

            value = node.inputs[position]
            if type(node.out) not in REAL_ARRAYS and isinstance(node.out, StandIn):
                # An input that all of vmap's examples share gets the sum of their gradients.
                share = node.out.gathered(share, inputs[position])
            if getattr(share, "shape", None) != value.shape or share.dtype is not value.dtype:
                share = _unbroadcast(share, value, op, position)
            shares.append((parent, share))
    except Exception as error:
        error.add_note(diagnose.in_rule(op, error, on_tensors=rejoin is not None))
        raise
    return shares


def _unbroadcast(g: Any, value: Array, op: Op, position: int) -> Array:
    """Give a rule's result the shape and dtype of the input that it belongs to."""
    if type(g) is SparseGradient:
        return SparseGradientSum(g, value.shape)
    if type(g) in (int, float):
        g = value.dtype.type(g)
    if not hasattr(g, "dtype") or (g.dtype.kind == "c" and not op.complex):
        raise diagnose.not_a_gradient(op, position, g)
    if g.dtype.kind == "c" and value.dtype.kind != "c":
        g = g.real  # A real input cannot move in the imaginary direction.
    if g.shape != value.shape:
        if not (op.broadcasts and broadcasts_to(value.shape, g.shape)):
            raise diagnose.wrong_shape(op, position, g.shape, value.shape)
        g = sum_to_shape(g, value.shape)
    return g if g.dtype == value.dtype else g.astype(value.dtype)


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
