"""A Jacobian times a vector, from either side, without the Jacobian."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from minigrad import tree
from minigrad.arrays import FLOATS, Function
from minigrad.autograd import Tensor, as_tensor
from minigrad.autograd.gradients import gradients_or_zeros, retire, uses_only_our_rules
from minigrad.autograd.mode import grad_mode
from minigrad.errors import DTypeError, GraphError, ShapeError
from minigrad.ops import holds, plain
from minigrad.transforms.calls import Call, as_data, as_outputs, own_copies


def vjp(f: Function, *args: Any) -> tuple[Any, Function]:
    """`f(*args)`, and a function from a gradient of that result to a tuple of the gradients of the arguments.

    >>> out, pullback = vjp(np.square, [1.0, 2.0])
    >>> pullback([1.0, 10.0])
    (array([ 2., 40.]),)
    """
    call = Call(args)
    variables, out = _run(call, f, args)

    def pullback(g: Any) -> tuple[Any, ...]:
        later, outs, seeds = call.continued(g), tree.leaves(out, Tensor), _shaped_as(out, g, "The gradient")
        create_graph = later.needs_graph([*outs, *seeds])
        found = gradients_or_zeros(outs, call.variables, seeds, create_graph)
        return later.returned(tree.refilled(variables, found), create_graph)  # type: ignore[no-any-return]

    return call.returned(own_copies(out)), pullback


def jvp(f: Function, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    """`f(*primals)`, and how quickly it changes as the primals move along the tangents.

    >>> jvp(np.square, ([1.0, 2.0],), ([1.0, 10.0],))[1]
    array([ 2., 40.])
    """
    if not (isinstance(primals, tuple | list) and isinstance(tangents, tuple | list) and len(primals) == len(tangents)):
        raise DTypeError("jvp takes a tuple of arguments and a tuple of their tangents, as in jvp(f, (x,), (v,)).")
    call = Call((primals, tangents))
    variables, out = _run(call, f, primals)
    outs, directions = tree.leaves(out, Tensor), _shaped_as(variables, tangents, "tangents")
    create_graph = call.needs_graph([*outs, *directions])
    moved = Pushforward(outs, call.variables)(directions, create_graph)
    if not all(map(uses_only_our_rules, outs)):
        for scale in (1e-8, -1, 1e8):  # A rule that clips g is linear for small enough values.
            _check_against_a_backward_pass(outs, moved, call.variables, directions, scale)
    return call.returned((out, tree.refilled(out, moved)), create_graph)  # type: ignore[no-any-return]


class Pushforward:
    """The backward pass computes Jᵀv, which is linear in v. So its own backward pass, by v, multiplies by J."""

    def __init__(self, outs: Sequence[Tensor], variables: Sequence[Tensor]) -> None:
        self.vs = [Tensor(np.ones(out.shape, out.dtype if out.dtype in FLOATS else float), True) for out in outs]
        with np.errstate(all="ignore"):  # Only the graph of this pass is used, not its values.
            self.pulled = gradients_or_zeros(outs, variables, self.vs, create_graph=True)
        retire(self.vs)

    def __call__(self, directions: Sequence[Any], create_graph: bool) -> list[Tensor]:
        """A direction of None leaves its variable where it is."""
        pairs = [pair for pair in zip(self.pulled, directions) if pair[1] is not None]
        return gradients_or_zeros([g for g, _ in pairs], self.vs, [seed for _, seed in pairs], create_graph)


def _check_against_a_backward_pass(outs: Any, moved: Any, variables: Any, directions: Any, scale: float) -> None:
    """v · (J t) must equal (Jᵀv) · t for some other v."""
    vs = [scale * np.cos(np.arange(1, out.size + 1)).reshape(out.shape) for out in outs]
    pulled = gradients_or_zeros(outs, variables, vs, create_graph=False)
    terms = [plain(a) * plain(b) for a, b in zip(vs, moved)]
    terms += [-plain(a) * plain(b) for a, b in zip(pulled, directions)]
    rounding = max(np.finfo(each.dtype).eps for each in (*moved, *variables)) ** 0.5
    if not holds(~(abs(sum(np.sum(term) for term in terms)) > rounding * sum(np.sum(abs(term)) for term in terms))):
        raise GraphError("A rule here is not linear in g, as when it clips g, so there is no jvp. Use vjp or jacobian.")


def _run(call: Call, f: Function, args: Sequence[Any]) -> tuple[tuple[Any, ...], Any]:
    with grad_mode(True):
        variables = tuple(map(call.variables_for, args))
        return variables, as_outputs(f(*own_copies(variables)), tree.is_container)


def _shaped_as(model: Any, given: Any, name: str) -> list[Tensor]:
    """The leaves of `given`, which must have the structure and the shapes of `model`."""
    if model is None:
        return []
    if isinstance(model, Tensor):
        if given is None or isinstance(given, dict) or (tensor := as_data(given)).shape != model.shape:
            raise ShapeError(f"{name} must be an array of shape {model.shape}.")
        return [as_tensor(tensor, model.dtype) if model.dtype in FLOATS else tensor]
    wanted, parts = dict(tree.branches(model) or ()), dict(tree.branches(given) or ())
    if wanted.keys() != parts.keys():
        raise ShapeError(f"{name} must be a {type(model).__name__} with the parts {list(wanted)}.")
    return [leaf for key in wanted for leaf in _shaped_as(wanted[key], parts[key], f"{name}[{key!r}]")]
