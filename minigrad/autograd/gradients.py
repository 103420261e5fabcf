"""Gradients as return values, which can be differentiated again."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from minigrad.arrays import Array
from minigrad.autograd import diagnose
from minigrad.autograd.graph import Node, backpropagate
from minigrad.autograd.mode import grad_mode, recording_rules
from minigrad.autograd.tensor import Tensor, wrap
from minigrad.errors import GraphError, ShapeError
from minigrad.ops.op import op


def grad(
    outputs: Tensor | Iterable[Tensor],
    inputs: Tensor | Iterable[Tensor],
    grad_outputs: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
) -> tuple[Tensor, ...]:
    """The gradient of the outputs' sum with respect to each input. No `.grad` is touched.

    With `create_graph`, the results are recorded, so they can go into a loss or into `grad` again.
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

    retain = create_graph if retain_graph is None else retain_graph
    results = []
    for position, g in enumerate(gradients(outputs, inputs, seeds, retain, create_graph)):
        if g is None:
            raise GraphError(f"The outputs were not computed from input {position}. Leave it out of the call.")
        if create_graph and not g.requires_grad:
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
            starts.append((out._node, out._seed(seed) if create_graph else out._seed(seed)._data))
        targets = {x._node for x in inputs if x._node is not None}
        token = recording_rules.set(create_graph)
        try:
            found = backpropagate(starts, targets, retain, _rejoined if create_graph else None)
        finally:
            recording_rules.reset(token)
    return [_own_tensor(found[x._node]) if x._node in found else None for x in inputs]


def gradients_or_zeros(out: Tensor, inputs: Sequence[Tensor], seed: Any, create_graph: bool) -> list[Tensor]:
    """With zeros for what `out` does not depend on. The graph stays, as it may be the caller's."""
    found = gradients([out], inputs, [seed], True, create_graph) if out.requires_grad else [None] * len(inputs)
    return [np.zeros_like(x) if g is None else g for g, x in zip(found, inputs)]  # type: ignore[misc]


def _rejoined(value: Array, node: Node | None) -> Array:
    """A saved array as the Tensor that it was in the forward pass."""
    return wrap(value, node) if hasattr(value, "dtype") else value


def _own_tensor(g: Array) -> Tensor:
    return wrap(g._data, g._node) if isinstance(g, Tensor) else wrap(g)


def _shape(value: Any) -> Any:
    return getattr(value, "shape", None)


@op
def tie(g: Array, x: Array) -> Array:
    """`g`, as a function of `x`. A gradient that is constant then has the derivative 0, not an error."""
    return g


tie.defvjp(lambda upstream, out, g, x: upstream, lambda upstream, out, g, x: np.zeros_like(x))
