"""Derivatives of functions: arrays in, arrays out. They nest, and go straight into SciPy."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from minigrad import tree
from minigrad.arrays import Function
from minigrad.autograd import Tensor, as_tensor
from minigrad.autograd.gradients import gradients_or_zeros, graph_of, uses_only_our_rules
from minigrad.autograd.mode import grad_mode
from minigrad.errors import DTypeError, SettingError, ShapeError, ignoring_errors
from minigrad.ops import holds, plain
from minigrad.transforms.batched import Level, expose, hide
from minigrad.transforms.calls import Call, as_output, as_outputs, is_branch, own_copies, transformed
from minigrad.transforms.products import Pushforward

Argnums: TypeAlias = int | Sequence[int]
Derivative: TypeAlias = Callable[[Any, Any, bool], Any]


# A Jacobian takes as many rows at once as keep each array of the backward pass within this many numbers.
_NUMBERS_AT_ONCE = 2**19


def value_and_grad(f: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """A function that returns the scalar `f(...)` and its gradient, as `minimize(jac=True)` wants.

    With `has_aux`, `f` returns (value, anything else), and this returns ((value, anything else), gradient).
    """
    return transformed(_differentiated, f, _frozen(argnums), _gradient, True, has_aux)


def grad(f: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """The gradient of a scalar function with respect to an argument, or a tuple of them for several.

    With `has_aux`, `f` returns (value, anything else), and this returns (gradient, anything else).

    >>> grad(lambda x: np.sum(x**2))([1.0, 2.0])
    array([2., 4.])
    """
    return transformed(_differentiated, f, _frozen(argnums), _gradient, False, has_aux)


def jacobian(f: Function, argnums: Argnums = 0) -> Function:
    """Every derivative of `f`, of shape `output.shape + input.shape`. For trees, a tree of trees of such blocks."""
    return transformed(_differentiated, f, _frozen(argnums), _jacobian, False, False)


def hessian(f: Function, argnums: Argnums = 0) -> Function:
    """Every second derivative of `f`. For several arguments, a tuple of tuples of blocks."""
    return transformed(_differentiated, jacobian(f, argnums), _frozen(argnums), _jacobians, False, False)


def _frozen(argnums: Argnums) -> Argnums:
    return argnums if isinstance(argnums, int) else tuple(argnums)


def _differentiated(
    f: Function,
    argnums: Argnums,
    derivative: Derivative,
    with_value: bool,
    has_aux: bool,
    /,
    *args: Any,
    **options: Any,
) -> Any:
    positions = (argnums,) if isinstance(argnums, int) else argnums
    if not positions or not all(-len(args) <= position < len(args) for position in positions):
        raise SettingError(f"argnums is {argnums}, but the call has {len(args)} positional arguments.")
    call = Call([args[position] for position in positions])
    with grad_mode(True):
        variables = {position % len(args): call.variables_for(args[position]) for position in positions}
        out = f(*[own_copies(variables[i]) if i in variables else arg for i, arg in enumerate(args)], **options)
        if has_aux and (not isinstance(out, tuple | list) or len(out) != 2):
            raise DTypeError("With has_aux=True, the function must return a pair: (value, anything else).")
        out, aux = out if has_aux else (out, None)
        out = as_output(out) if derivative is _gradient else out
        create_graph = call.needs_graph(tree.leaves(out, Tensor))
        chosen = tuple(variables[position % len(args)] for position in positions)
        result = derivative(out, chosen[0] if isinstance(argnums, int) else chosen, create_graph)
    if has_aux:
        return call.returned(((out, aux), result) if with_value else (result, aux))
    return call.returned((out, result) if with_value else result, create_graph)


def _gradient(out: Tensor, variables: Any, create_graph: bool) -> Any:
    if out.size != 1:
        raise ShapeError(
            f"grad needs a function that returns one number, but this one returned shape {out.shape}. "
            "Sum the result, or use mg.jacobian."
        )
    return tree.refilled(variables, gradients_or_zeros([out], tree.leaves(variables, Tensor), [None], create_graph))


def _jacobian(out: Any, variables: Any, create_graph: bool) -> Any:
    return _jacobians(as_outputs(out, _is_tree_of_outputs), variables, create_graph)


def _is_tree_of_outputs(value: Any) -> bool:
    """A list of Tensors is one output, stacked, as SciPy's solvers expect."""
    if type(value) is list:
        return any(isinstance(item, dict) for _, item in tree.walk(value, tree.branches))
    return is_branch(value)


def _jacobians(outs: Any, variables: Any, create_graph: bool) -> Any:
    """For each leaf of the output, a tree of its derivatives by each variable."""
    flat = tree.leaves(variables, Tensor)
    blocks = [tree.refilled(variables, _blocks(out, flat, create_graph)) for out in tree.leaves(outs, Tensor)]
    return tree.refilled(outs, blocks)


def _blocks(out: Tensor, variables: list[Tensor], create_graph: bool) -> list[Tensor]:
    if not (out.size and out.requires_grad):
        return [Tensor(np.zeros(out.shape + x.shape, x.dtype)) for x in variables]
    largest = max(getattr(node.out, "size", 1) for node in graph_of(out) if node.parents)
    at_once = max(1, _NUMBERS_AT_ONCE // max(largest, sum(x.size for x in variables)))
    # Columns cost an extra pass, which pays only if it saves many rows.
    if out.size > 2 * sum(x.size for x in variables) and all(x.size for x in variables):
        if uses_only_our_rules(out):
            return _by_columns(out, variables, create_graph, at_once)
        # A user's rule may not run on Tensors, or not be linear in g. Rows need neither.
        with ignoring_errors():
            columns = _by_columns(out, variables, create_graph, at_once)
            if _agrees_with_a_backward_pass(columns, out, variables):
                return columns
    rows = _for_unit_arrays(lambda seed: gradients_or_zeros([out], variables, [seed], create_graph), out, at_once)
    return [each.reshape(out.shape + x.shape) for each, x in zip(rows, variables)]


def _by_columns(out: Tensor, variables: list[Tensor], create_graph: bool, at_once: int) -> list[Tensor]:
    push = Pushforward([out], variables)

    def columns(x: Tensor) -> Tensor:
        (found,) = _for_unit_arrays(
            lambda seed: push([seed if v is x else None for v in variables], create_graph), x, at_once
        )
        return as_tensor(found.reshape(x.size, -1).T, x.dtype).reshape(out.shape + x.shape)

    return list(map(columns, variables))


def _agrees_with_a_backward_pass(jacobians: list[Tensor], out: Tensor, variables: list[Tensor]) -> bool:
    v = np.cos(np.arange(out.size)).reshape(out.shape)
    for found, expected in zip(jacobians, gradients_or_zeros([out], variables, [v], create_graph=False)):
        terms = v.reshape(-1, 1) * plain(found).reshape(out.size, -1)
        error = abs(terms.sum(0) - plain(expected).reshape(-1))
        if not holds(error <= np.finfo(found.dtype).eps ** 0.5 * abs(terms).sum(0)):
            return False
    return True


def _for_unit_arrays(function: Callable[[Any], list[Tensor]], like: Tensor, at_once: int) -> list[Any]:
    """The function's results for each array of this shape that has a single 1, stacked."""
    if like.size == 1:  # As for the first half of a Hessian, whose second half then works on plain arrays.
        return [each[None] for each in function(np.ones(like.shape, like.dtype))]
    chunks = []
    for start in range(0, like.size, at_once):
        units = np.eye(min(at_once, like.size - start), like.size, start, like.dtype).reshape(-1, *like.shape)
        with Level(len(units)) as level:
            chunks.append([expose(each, level=level) for each in function(hide(units, level=level))])
    return [np.concatenate(parts) if len(parts) > 1 else parts[0] for parts in zip(*chunks)]
