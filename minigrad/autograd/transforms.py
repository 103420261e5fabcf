"""Derivatives of functions: arrays in, arrays out. They nest, and go straight into SciPy."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, TypeAlias

import numpy as np

from minigrad.arrays import FLOATS
from minigrad.autograd import diagnose
from minigrad.autograd.gradients import gradients_or_zeros
from minigrad.autograd.graph import Leaf, ancestry
from minigrad.autograd.mode import grad_mode, recording
from minigrad.autograd.tensor import Tensor, as_tensor, wrap
from minigrad.errors import DTypeError, SettingError, ShapeError
from minigrad.ops.assemble import stack
from minigrad.ops.op import Function, holds

Argnums: TypeAlias = int | Sequence[int]
Derivative: TypeAlias = Callable[[Tensor, list[Tensor], bool], list[Tensor]]

inside_transform: ContextVar[bool] = ContextVar("inside_transform", default=False)


def value_and_grad(f: Function, argnums: Argnums = 0) -> Function:
    """A function that returns the scalar `f(...)` and its gradient, as `minimize(jac=True)` wants."""
    return _transform(f, argnums, _gradient, with_value=True)


def grad(f: Function, argnums: Argnums = 0) -> Function:
    """The gradient of a scalar function with respect to an argument, or a tuple of them for several.

    >>> grad(lambda x: np.sum(x**2))([1.0, 2.0])
    array([2., 4.])
    """
    return _transform(f, argnums, _gradient)


def jacobian(f: Function, argnums: Argnums = 0) -> Function:
    """Every derivative of `f`, of shape `output.shape + input.shape`, in a pass per element of the smaller."""
    return _transform(f, argnums, _jacobian)


def hessian(f: Function, argnums: Argnums = 0) -> Function:
    """Every second derivative of `f`. For several arguments, a tuple of tuples of blocks."""
    if isinstance(argnums, int):
        return jacobian(jacobian(f, argnums), argnums)
    rows = [jacobian(jacobian(f, row), argnums) for row in argnums]
    return lambda *args, **options: tuple(row(*args, **options) for row in rows)


class _Transformed(functools.partial[Any]):
    """Unlike a closure, this can be pickled and sent to a worker process."""

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)


def _transform(f: Function, argnums: Argnums, derivative: Derivative, with_value: bool = False) -> Function:
    argnums = argnums if isinstance(argnums, int) else tuple(argnums)
    return functools.update_wrapper(_Transformed(_call, f, argnums, derivative, with_value), f, updated=())


def _call(
    f: Function, argnums: Argnums, derivative: Derivative, with_value: bool, /, *args: Any, **options: Any
) -> Any:
    positions = (argnums,) if isinstance(argnums, int) else argnums
    if not positions or not all(-len(args) <= position < len(args) for position in positions):
        raise SettingError(f"argnums is {argnums}, but the call has {len(args)} positional arguments.")
    # Whoever passed Tensors, or is differentiating this call, needs the result to stay in the graph.
    as_tensors = inside_transform.get() or any(isinstance(args[i], Tensor) for i in positions)
    as_tensors |= any(isinstance(a, Tensor) and a._is_recorded() for a in (*args, *options.values()))
    create_graph = as_tensors and recording.get()
    token = inside_transform.set(True)
    try:
        with grad_mode(True):
            variables = {position % len(args): _variable(args[position]) for position in positions}
            # Copies, so that `f` may assign into its arguments.
            arguments = [variables[i].copy() if i in variables else arg for i, arg in enumerate(args)]
            out = _as_output(f(*arguments, **options))
            results = derivative(out, [variables[i % len(args)] for i in positions], create_graph)
    finally:
        inside_transform.reset(token)

    def finished(t: Tensor) -> Any:
        if as_tensors:
            return t if create_graph else t.detach()
        return t._data.copy() if t.ndim else t._data[()]

    result = finished(results[0]) if isinstance(argnums, int) else tuple(map(finished, results))
    return (finished(out), result) if with_value else result


def _variable(value: Any) -> Tensor:
    """A node of its own for each transform, so that nested ones cannot mistake each other's variables."""
    tensor = _as_output(value)
    if tensor.dtype.kind in "biu":
        tensor = tensor.astype(np.float64)
    if tensor.dtype not in FLOATS:
        raise diagnose.cannot_require_grad(tensor.dtype)
    return tensor.copy() if tensor.requires_grad else wrap(tensor._data, Leaf())


def _as_output(value: Any) -> Tensor:
    if value is None:
        raise DTypeError("Expected a number or an array, but got None. Does the function lack a return?")
    if isinstance(value, dict):
        raise DTypeError("A transform works on arrays, not dicts. Use one argument per array, and argnums=(0, 1, ...).")
    if isinstance(value, list | tuple) and any(isinstance(item, Tensor | list | tuple) for item in value):
        return as_tensor(stack(*map(_as_output, value), axis=0))
    return as_tensor(value)


def _gradient(out: Tensor, variables: list[Tensor], create_graph: bool) -> list[Tensor]:
    if out.size != 1:
        raise ShapeError(
            f"grad needs a function that returns one number, but this one returned shape {out.shape}. "
            "Sum the result, or use mg.jacobian."
        )
    return gradients_or_zeros(out, variables, None, create_graph)


def _jacobian(out: Tensor, variables: list[Tensor], create_graph: bool) -> list[Tensor]:
    if 0 < sum(x.size for x in variables) < out.size and out._node is not None:
        if all(node.op.built_in for node in ancestry([out._node]) if node.parents):
            return _jacobian_by_columns(out, variables, create_graph)
        # A user's rule may not run on Tensors, or not be linear in g. Rows need neither.
        with contextlib.suppress(Exception):
            columns = _jacobian_by_columns(out, variables, create_graph)
            if _agrees_with_a_backward_pass(columns, out, variables):
                return columns
    rows = [gradients_or_zeros(out, variables, seed, create_graph) for seed in _unit_arrays(out)]
    return [_assembled([row[i] for row in rows], 0, out, x) for i, x in enumerate(variables)]


def _jacobian_by_columns(out: Tensor, variables: list[Tensor], create_graph: bool) -> list[Tensor]:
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
        terms = v.reshape(-1, 1) * found._data.reshape(out.size, -1)
        error = abs(terms.sum(0) - expected._data.reshape(-1))
        if not holds(error <= np.finfo(found.dtype).eps ** 0.5 * abs(terms).sum(0)):
            return False
    return True


def _unit_arrays(like: Tensor) -> Any:
    for position in range(like.size):
        unit = np.zeros(like.shape, like.dtype)
        unit.flat[position] = 1
        yield wrap(unit)


def _assembled(parts: list[Tensor], axis: int, out: Tensor, x: Tensor) -> Tensor:
    if not parts:
        return wrap(np.zeros(out.shape + x.shape, x.dtype))
    return as_tensor(stack(*parts, axis=axis), x.dtype).reshape(out.shape + x.shape)
