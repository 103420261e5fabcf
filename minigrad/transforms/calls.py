"""What every transform does around the user's function: arguments become variables, and results arrays or Tensors."""

from __future__ import annotations

import copy
import functools
import types
from collections.abc import Sequence
from typing import Any

import numpy as np

from minigrad import tree
from minigrad.arrays import FLOATS, Function
from minigrad.autograd import Tensor, as_tensor, diagnose, is_grad_enabled
from minigrad.autograd.gradients import depends_on_others, retire
from minigrad.autograd.graph import ranks
from minigrad.errors import DTypeError
from minigrad.ops import plain
from minigrad.ops.stand_in import StandIn, tracing


class _Transformed(functools.partial[Any]):
    """Unlike a closure, this can be pickled and sent to a worker process."""

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)


def transformed(call: Function, f: Function, *settings: Any) -> Function:
    """`call(f, *settings, ...)`, under the name of `f`."""
    if not callable(f):
        raise DTypeError(f"A transform takes a function, not {type(f).__name__}. Pass f, not f(x).")
    return functools.update_wrapper(_Transformed(call, f, *settings), f, updated=())


def is_branch(value: Any) -> bool:
    """A list or a plain tuple that holds only numbers, however nested, is one array and not a tree."""
    return tree.is_container(value) and not _is_numbers(value)


def _is_numbers(value: Any) -> bool:
    if type(value) in (list, tuple):
        return bool(value) and all(map(_is_numbers, value))
    return isinstance(value, int | float | np.number | np.bool_)


def as_data(value: Any) -> Tensor:
    """One array. A list may hold Tensors and stand-ins, which NumPy cannot convert but can stack."""
    if not (tree.is_container(value) and tree.leaves(value, StandIn | Tensor)):
        return as_tensor(value)
    parts: list[Any] = list(map(as_output, value))
    return as_tensor(np.stack(parts))


def variable(value: Any) -> Tensor:
    """A node of its own for each transform, so that nested ones cannot mistake each other's variables."""
    tensor: Any = as_data(value)
    if tensor.dtype.kind in "biu":
        tensor = tensor.astype(np.float64)
    if tensor.dtype not in FLOATS:
        raise diagnose.cannot_require_grad(tensor.dtype)
    return as_tensor(np.copy(tensor)) if tensor.requires_grad else Tensor(tensor, requires_grad=True)


def as_output(value: Any) -> Tensor:
    """One array from what a function returned. A list of numbers or Tensors is stacked."""
    if value is None:
        raise DTypeError("Expected a number or an array, but got None. Does the function lack a return?")
    if isinstance(value, dict):
        raise DTypeError("Expected a number or an array, but got a dict. To return more beside it, use has_aux=True.")
    return as_data(value)


def as_outputs(values: Any, is_tree: tree.Test) -> Any:
    """A tree of Tensors from what a function returned."""
    return as_output(values) if values is None else tree.converted(as_output, values, is_tree)


class Call:
    """One call of a transform. It knows which graphs outside the call a result must stay joined to."""

    def __init__(self, inputs: Any) -> None:
        self.start = next(ranks)
        self.is_recording = is_grad_enabled()
        self.was_given_tensors = bool(tree.leaves(inputs, Tensor, is_branch))
        self.variables: list[Tensor] = []

    def variables_for(self, value: Any) -> Any:
        """The tree of variables for one argument."""
        if (compiler := tracing.get()) is not None:
            compiler.note_differentiated([leaf for leaf in tree.leaves(value) if type(leaf) is float])
        made = tree.converted(variable, value, is_branch)
        self.variables += tree.leaves(made, Tensor)
        return made

    def continued(self, inputs: Any) -> Call:
        """A later call on the same variables, such as that of vjp's pullback."""
        later = copy.copy(self)
        later.is_recording = is_grad_enabled()
        later.was_given_tensors |= bool(tree.leaves(inputs, Tensor, is_branch))
        return later

    def needs_graph(self, tensors: Sequence[Tensor]) -> bool:
        """Whether these depend on a Tensor that the caller is recording, passed or captured."""
        return self.is_recording and depends_on_others(tensors, self.variables, self.start)

    def returned(self, results: Any, may_need_graph: bool = True) -> Any:
        """Tensors if the caller gave any or needs the graph, and otherwise arrays of their own."""
        retire(self.variables)
        if may_need_graph and self.needs_graph(tree.leaves(results, Tensor)):
            return results
        return tree.mapped(self._without_graph, results)

    def _without_graph(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if self.was_given_tensors:
            return Tensor(value.detach())
        return plain(value).copy() if value.ndim else plain(value)[()]


def own_copies(variables: Any) -> Any:
    """What the user's function gets, so that it may assign into its arguments."""
    return tree.converted(np.copy, variables)
