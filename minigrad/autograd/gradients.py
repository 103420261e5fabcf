"""Gradients as return values, which can be differentiated again."""

import contextlib
import functools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from minigrad import loans
from minigrad.arrays import Array
from minigrad.autograd import diagnose, journal, saving
from minigrad.autograd.graph import Node, ancestry, backpropagate, between
from minigrad.autograd.leaves import Leaf
from minigrad.autograd.mode import grad_mode, recording_rules
from minigrad.autograd.tensor import Tensor, wrap
from minigrad.autograd.views import View, is_result
from minigrad.errors import GraphError, ShapeError
from minigrad.ops.op import op
from minigrad.ops.operand import plain
from minigrad.ops.stand_in import holds, surely_has_no_nan, tracing


def grad(
    outputs: Tensor | Iterable[Tensor],
    inputs: Tensor | Iterable[Tensor],
    grad_outputs: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    *,
    allow_unused: bool = False,
) -> tuple[Tensor, ...]:
    """The gradient of the outputs' sum with respect to each input. No `.grad` is touched.

    With `create_graph`, the results are recorded, so they can go into a loss or into `grad` again.
    With `allow_unused`, an input that the outputs were not computed from gets None, and is no error.
    """
    if isinstance(outputs, Tensor):
        # One output's gradient may come bare, which can be a list too, or in a list of one.
        if not (isinstance(grad_outputs, (list, tuple)) and [*map(_shape, grad_outputs)] == [outputs.shape]):
            grad_outputs = [grad_outputs]
        outputs = [outputs]
    outputs = list(outputs)
    inputs = [inputs] if isinstance(inputs, Tensor) else list(inputs)
    seeds = [None] * len(outputs) if grad_outputs is None else list(grad_outputs)
    if len(seeds) != len(outputs):
        raise ShapeError(f"There are {len(outputs)} outputs but {len(seeds)} grad_outputs. Give one for each.")
    if not inputs or not all(isinstance(x, Tensor) and x.requires_grad for x in inputs):
        raise GraphError("Every input must be a Tensor made with requires_grad=True, or computed from one.")
    if any(x.dtype.kind == "c" for x in inputs):
        raise diagnose.complex_end("A gradient can only be taken by")

    retain = create_graph if retain_graph is None else retain_graph
    results: list[Any] = []
    for position, g in enumerate(gradients(outputs, inputs, seeds, retain, create_graph)):
        if g is None and not allow_unused:
            raise GraphError(f"The outputs were not computed from input {position}. Leave it out of the call.")
        if create_graph and g is not None and not g.requires_grad:
            with grad_mode(True):
                g = tie(g, inputs[position])
        results.append(g)
    return tuple(results)


def gradients(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], seeds: Sequence[Any], retain: bool, create_graph: bool
) -> list[Tensor | None]:
    """As `grad`, with None for an input that the outputs do not depend on."""
    with grad_mode(create_graph):
        starts = []
        for out, seed in zip(outputs, seeds):
            if out._node is None:
                raise diagnose.no_graph()
            starts.append((out._node, out._seed(seed) if create_graph else out._seed(seed)._storage))
        targets = {x._node for x in inputs if x._node is not None}
        within = between(targets, [node for node, _ in starts])
        token = recording_rules.set(create_graph)
        try:
            found, passed = saving.backward_pass(starts, retain, targets, within, rejoined if create_graph else None)
        finally:
            recording_rules.reset(token)
    if not all(surely_has_no_nan(plain(g)) for g in found.values()):
        starts = [(node, plain(seed)) for node, seed in starts]
        # A result that is not finite, and that was asked about, explains a NaN.
        is_unexplained = functools.reduce(operator.or_, [np.any(np.isnan(plain(g))) for g in found.values()])
        for out, (_, seed) in zip(outputs, starts):
            is_unexplained = is_unexplained & np.all(np.isfinite(seed) & (np.isfinite(plain(out)) | (seed == 0)))
        if not holds(~is_unexplained):
            raise diagnose.nan_gradient(backpropagate(starts, within))
    saving.free(passed)
    return [_own_tensor(found[x._node]) if x._node in found else None for x in inputs]


def gradients_or_zeros(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], seeds: Sequence[Any], create_graph: bool
) -> list[Tensor]:
    """With zeros for what the outputs do not depend on. The graph stays, as it may be the caller's."""
    recorded = [position for position, out in enumerate(outputs) if out.requires_grad and inputs]
    outputs, seeds = [outputs[i] for i in recorded], [seeds[i] for i in recorded]
    found = gradients(outputs, inputs, seeds, True, create_graph) if recorded else [None] * len(inputs)
    return [np.zeros_like(x) if g is None else g for g, x in zip(found, inputs)]  # type: ignore[misc]


def depends_on_others(tensors: Iterable[Tensor], variables: Iterable[Tensor], start: int) -> bool:
    """Whether a gradient of these Tensors could reach anything but the variables, which are all newer than `start`.

    That is any older leaf, or a newer one whose Tensor still exists, such as a parameter that was made on first use.
    """
    unvisited = [tensor._node for tensor in tensors]
    seen = {each._node for each in variables if each.is_leaf}
    while unvisited:
        if (node := unvisited.pop()) is not None and node not in seen:
            if type(node) is Leaf and node.tensor and (node.rank > start or node.tensor() is not None):
                return True
            seen.add(node)
            unvisited += node.parents
    return False


def retire(variables: Iterable[Tensor]) -> None:
    """Nobody can ask for these leaves' gradients any more, even if a written Tensor still leads to them."""
    for variable in variables:
        if type(variable._node) is Leaf:
            variable._node.tensor = None


def node_of(tensor: Tensor) -> Node | None:
    return tensor._node


def separate(tensor: Tensor) -> Tensor:
    """As `tensor.copy()`, but with no new node where none is needed."""
    values, node = tensor._storage, tensor._node
    is_simple = type(values) is np.ndarray and values.flags.c_contiguous and type(node) is not Leaf
    return wrap(values, node) if is_simple and not (type(tensor) is View and tensor._is_outdated()) else tensor.copy()


def rebind(target: Tensor, source: Tensor) -> None:
    """Make a Tensor stand for another, graph and all, as when a Module is to compute with weights from outside."""
    target._storage, target._node = source._storage, source._node


@contextlib.contextmanager
def borrowed_values(pairs: Sequence[tuple[Tensor, Tensor]]) -> Iterator[None]:
    """Each target stands for its source for a while, in this thread alone, and then is as it was."""

    def rebind_all(pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
        for target, source in pairs:
            rebind(target, source)

    # Where the function is only being rehearsed, a write does not reach the real Tensor.
    shared = [target for target, _ in pairs if not is_result(target)] if tracing.get() is None else []
    with loans.borrowed(shared) as loan:
        loan.hide(shared)
        for target, _ in pairs:
            journal.note_write(target)
        before = [(target, wrap(target._storage, target._node)) for target, _ in pairs]
        loan.undo.append(lambda: rebind_all(before))
        rebind_all(pairs)
        yield


def graph_of(tensor: Tensor) -> list[Node]:
    """The nodes that a Tensor was computed from, oldest first and ending with its own."""
    return ancestry([tensor._node] if tensor._node else [])


def uses_only_our_rules(out: Tensor) -> bool:
    return all(node.op.built_in for node in graph_of(out) if node.parents)


def rejoined(value: Array, node: Node | None) -> Array:
    """A saved array as the Tensor that it was in the forward pass."""
    return wrap(value, node) if hasattr(value, "dtype") else value


def _own_tensor(g: Array) -> Tensor:
    return wrap(g._storage, g._node) if isinstance(g, Tensor) else wrap(g)


def _shape(value: Any) -> Any:
    return getattr(value, "shape", None)


@op(complex=True)
def tie(g: Array, x: Array) -> Array:
    """`g`, as a function of `x`. A gradient that is constant then has the derivative 0, not an error."""
    return g


tie.defvjp(lambda upstream, out, g, x: upstream, lambda upstream, out, g, x: np.zeros_like(x))
