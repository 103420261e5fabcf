"""Derivatives of functions: arrays in, arrays out. They nest, and go straight into SciPy."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from minigrad import tree
from minigrad.arrays import Function
from minigrad.autograd import Tensor, as_tensor
from minigrad.autograd.gradients import gradients_or_zeros, uses_only_our_rules
from minigrad.autograd.mode import grad_mode
from minigrad.errors import SettingError, ShapeError
from minigrad.ops import holds, plain
from minigrad.transforms.calls import Call, as_output, own_copies, transformed

Argnums: TypeAlias = int | Sequence[int]
Derivative: TypeAlias = Callable[[Any, Any, bool], Any]


def value_and_grad(f: Function, argnums: Argnums = 0) -> Function:
    """A function that returns the scalar `f(...)` and its gradient, as `minimize(jac=True)` wants."""
    return transformed(_differentiated, f, _frozen(argnums), _gradient, True)


def grad(f: Function, argnums: Argnums = 0) -> Function:
    """The gradient of a scalar function with respect to an argument, or a tuple of them for several.

    >>> grad(lambda x: np.sum(x**2))([1.0, 2.0])
    array([2., 4.])
    """
    return transformed(_differentiated, f, _frozen(argnums), _gradient, False)


def jacobian(f: Function, argnums: Argnums = 0) -> Function:
    """Every derivative of `f`, of shape `output.shape + input.shape`, in a pass per element of the smaller."""
    return transformed(_differentiated, f, _frozen(argnums), _jacobian, False)


def hessian(f: Function, argnums: Argnums = 0) -> Function:
    """Every second derivative of `f`. For several arguments, a tuple of tuples of blocks."""
    return transformed(_differentiated, jacobian(f, argnums), _frozen(argnums), _jacobians, False)


def _frozen(argnums: Argnums) -> Argnums:
    return argnums if isinstance(argnums, int) else tuple(argnums)


def _differentiated(
    f: Function, argnums: Argnums, derivative: Derivative, with_value: bool, /, *args: Any, **options: Any
) -> Any:
    positions = (argnums,) if isinstance(argnums, int) else argnums
    if not positions or not all(-len(args) <= position < len(args) for position in positions):
        raise SettingError(f"argnums is {argnums}, but the call has {len(args)} positional arguments.")
    call = Call([args[position] for position in positions])
    with grad_mode(True):
        variables = {position % len(args): call.variables_for(args[position]) for position in positions}
        out = f(*[own_copies(variables[i]) if i in variables else arg for i, arg in enumerate(args)], **options)
        out = as_output(out) if derivative is _gradient else out
        create_graph = call.needs_graph(tree.leaves(out, Tensor))
        chosen = tuple(variables[position % len(args)] for position in positions)
        result = derivative(out, chosen[0] if isinstance(argnums, int) else chosen, create_graph)
    return call.returned((out, result) if with_value else result, create_graph)


def _gradient(out: Tensor, variables: Any, create_graph: bool) -> Any:
    if out.size != 1:
        raise ShapeError(
            f"grad needs a function that returns one number, but this one returned shape {out.shape}. "
            "Sum the result, or use mg.jacobian."
        )
    return _like(variables, gradients_or_zeros(out, tree.leaves(variables, Tensor), None, create_graph))


def _like(variables: Any, derivatives: list[Tensor]) -> Any:
    """The derivatives, in the tree that the variables are in."""
    remaining = iter(derivatives)
    return tree.mapped(lambda leaf: leaf if leaf is None else next(remaining), variables)


def _jacobian(out: Any, variables: Any, create_graph: bool) -> Any:
    return _jacobians(as_output(out), variables, create_graph)


def _jacobians(outs: Any, variables: Any, create_graph: bool) -> Any:
    """For each leaf of the output, a tree of its derivatives by each variable."""
    flat = tree.leaves(variables, Tensor)
    return tree.mapped(lambda out: _like(variables, _blocks(as_output(out), flat, create_graph)), outs)


def _blocks(out: Tensor, variables: list[Tensor], create_graph: bool) -> list[Tensor]:
    if 0 < sum(x.size for x in variables) < out.size and out.requires_grad:
        if uses_only_our_rules(out):
            return _by_columns(out, variables, create_graph)
        # A user's rule may not run on Tensors, or not be linear in g. Rows need neither.
        with contextlib.suppress(Exception):
            columns = _by_columns(out, variables, create_graph)
            if _agrees_with_a_backward_pass(columns, out, variables):
                return columns
    rows = [gradients_or_zeros(out, variables, seed, create_graph) for seed in _unit_arrays(out)]
    return [_assembled([row[i] for row in rows], 0, out, x) for i, x in enumerate(variables)]


def _by_columns(out: Tensor, variables: list[Tensor], create_graph: bool) -> list[Tensor]:
    """The backward pass computes Jᵀv, which is linear in v. Differentiating that by v gives J's columns."""
    v = Tensor(np.ones(out.shape, out.dtype), requires_grad=True)
    with np.errstate(all="ignore"):  # Only the graph of this pass is used, not its values.
        pulled = gradients_or_zeros(out, variables, v, create_graph=True)
    return [
        _assembled([gradients_or_zeros(g, [v], seed, create_graph)[0] for seed in _unit_arrays(x)], -1, out, x)
        for g, x in zip(pulled, variables)
    ]


def _agrees_with_a_backward_pass(jacobians: list[Tensor], out: Tensor, variables: list[Tensor]) -> bool:
    v = np.cos(np.arange(out.size)).reshape(out.shape)
    for found, expected in zip(jacobians, gradients_or_zeros(out, variables, v, create_graph=False)):
        terms = v.reshape(-1, 1) * plain(found).reshape(out.size, -1)
        error = abs(terms.sum(0) - plain(expected).reshape(-1))
        if not holds(error <= np.finfo(found.dtype).eps ** 0.5 * abs(terms).sum(0)):
            return False
    return True


def _unit_arrays(like: Tensor) -> Any:
    for position in range(like.size):
        unit = np.zeros(like.shape, like.dtype)
        unit.flat[position] = 1
        yield unit


def _assembled(parts: list[Any], axis: int, out: Tensor, x: Tensor) -> Tensor:
    if not parts:
        return Tensor(np.zeros(out.shape + x.shape, x.dtype))
    return as_tensor(np.stack(parts, axis), x.dtype).reshape(out.shape + x.shape)
