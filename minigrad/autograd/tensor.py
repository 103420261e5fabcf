"""Tensor: an array, and the node of the graph that produced it.

A Tensor's array is never written to. Every update puts a new array in its place, which is why whatever was
read or saved earlier stays as it was.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from minigrad.arrays import COMPLEX, FLOATS, Array, Settings, in_type
from minigrad.autograd import diagnose, saving, views
from minigrad.autograd.graph import Node, ancestry
from minigrad.autograd.leaves import Leaf, accumulate
from minigrad.autograd.mode import grad_on
from minigrad.autograd.mutation import Mutable
from minigrad.errors import GraphError, ShapeError
from minigrad.ops import guard, outputs
from minigrad.ops.op import Op
from minigrad.ops.operand import owned
from minigrad.ops.stand_in import all_finite


class Tensor(Mutable):
    """An array that records what is computed from it, so that `backward()` can find gradients.

    >>> x = Tensor([1.0, 2.0], requires_grad=True)
    >>> (x * x).sum().backward()
    >>> x.grad
    Tensor([2., 4.])
    """

    __slots__ = ("__weakref__", "_leaf", "_node", "_storage")

    _leaf: Leaf  # Kept while `requires_grad` is off, so that a graph from before still reaches this Tensor.

    def __init__(self, data: Any, requires_grad: bool = False, dtype: Any = None) -> None:
        if isinstance(data, Tensor) and data._is_recorded():
            raise diagnose.dropped_graph("Tensor(t)")
        self._storage = owned(data, dtype)
        self._node = None
        if requires_grad:
            self.requires_grad = True

    @staticmethod
    def record(op: Op, args: Sequence[Any], settings: Settings) -> Tensor:
        """The forward pass: run an op on the arrays inside its arguments, and leave a node if any needs a gradient."""
        values: list[Array] = []
        parents: list[Node | None] = []
        involves_views = op.views
        for arg in args:
            if isinstance(arg, Tensor):
                values.append(arg._storage)
                parents.append(arg._node)
                if type(arg) is views.View:
                    involves_views = True
            else:
                values.append(arg if arg.__class__ in saving.UNCHANGING else saving.constant(arg, args))
                parents.append(None)
        settings = settings and saving.copied(settings)

        try:
            out = op.forward(*values, **settings) if settings else op.forward(*values)
        except Exception as error:
            error.add_note(diagnose.in_forward(op, values))
            # This raises the error again, unless it only says that a stand-in array has no numbers to give.
            out = guard.recover(error, op.forward, values, settings)
        if type(out) is tuple:
            return outputs.unbundled(Tensor.record(outputs.Bundling(op, out), args, settings))  # type: ignore[return-value]
        if op.broadcasts and out.ndim == 2 and len(out) == out.shape[1]:
            diagnose.check_for_column_against_vector(op, values, out)

        node = None
        if any(parents) and grad_on.get() and _is_differentiable(op, values, out):
            node = Node(op, parents, values, settings, out)
            if not op.saves:
                saving.keep_only_shapes(node)
        if involves_views:
            return views.result(op, args, settings, out, node)
        result = object.__new__(Tensor)
        result._storage, result._node = out, node
        return result

    def backward(self, gradient: Any = None, retain_graph: bool = False) -> None:
        """Add ∂self/∂t to `t.grad` for every `t` with `requires_grad=True` that this was computed from."""
        root = self._node
        if root is None:
            raise diagnose.no_graph()
        seeds = [(root, self._seed(gradient)._storage)]
        if not all_finite(self._storage):
            raise diagnose.non_finite_loss(ancestry([root]), self._storage)

        found, passed = saving.backward_pass(seeds, retain_graph)
        accumulate(found, seeds)
        saving.free(passed)

    def _seed(self, gradient: Any) -> Tensor:
        """The gradient that a backward pass starts from: ∂self/∂self = 1, unless the caller gives another."""
        values = self._storage
        if values.dtype not in FLOATS:
            raise diagnose.complex_end("A backward pass must start from")
        if gradient is not None:
            seed = as_tensor(gradient, self.dtype)
            if seed.shape != self.shape:
                raise ShapeError(f"The gradient has shape {seed.shape}, but the Tensor has {self.shape}.")
            return seed
        if values.size != 1:
            raise ShapeError(
                f"A backward pass starts from one number, but this Tensor has shape {self.shape}. "
                "Reduce it with .sum() or .mean(), or pass a gradient of that shape."
            )
        one = values.dtype.type(1)
        return wrap(one.reshape(values.shape) if values.ndim else one)

    @property
    def requires_grad(self) -> bool:
        """Whether gradients flow to this Tensor. Set it to False to freeze a parameter."""
        return self._node is not None

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if wanted and self._node is None:
            if self.dtype not in FLOATS:
                raise diagnose.cannot_require_grad(self.dtype)
            self._node = self._leaf = getattr(self, "_leaf", None) or Leaf(self)
            self._leaf.clear()
        elif not wanted and self._node is not None:
            if self._node.parents:
                raise GraphError("This Tensor is the result of recorded ops. Use t.detach() to cut it off.")
            self._node = None

    @property
    def grad(self) -> Tensor | None:
        """The gradient that backward passes have added up here, or None."""
        node = self._node
        if node is not None and not node.keeps_grad:
            diagnose.warn_of_unkept_grad()
            return None
        return None if node is None or node.grad is None else views.ParameterSnapshot(self, node.grad, "grad")

    @grad.setter
    def grad(self, value: Any) -> None:
        self._set_grad(value)

    def retain_grad(self) -> None:
        """Keep this intermediate result's gradient in `.grad`, as leaves do."""
        if self._node is None:
            raise diagnose.no_graph()
        if self.dtype not in FLOATS:
            raise diagnose.complex_end("A gradient can only be kept for")
        if not self._node.keeps_grad:
            self._node.keeps_grad, self._node.grad = True, None

    def detach(self) -> Tensor:
        """The same values with no graph."""
        return views.detached(self)

    def __hash__(self) -> int:
        """By identity, so that a weight can be a key. Mere data must not be mistaken for its number that way."""
        if not (self.ndim or self.requires_grad or hasattr(self, "_leaf")) and views.public_type(self) is Tensor:
            raise diagnose.number_as_a_key()
        return object.__hash__(self)


def _is_differentiable(op: Op, values: list[Array], out: Array) -> bool:
    """Booleans and integers change only in jumps, so they need no gradient. What would get a wrong one is refused."""
    if op.complex and out.dtype in FLOATS:  # The usual case.
        return True
    if out.dtype not in FLOATS and out.dtype not in COMPLEX:
        if out.dtype.kind in "biu":
            return False
        raise diagnose.cannot_require_grad(out.dtype)
    for value in () if op.complex else (*values, out):
        if getattr(value, "dtype", None) in COMPLEX:
            raise diagnose.only_for_real_values(op)
    return True


def wrap(array: Array, node: Node | None = None) -> Tensor:
    """A Tensor around an array that nobody else will write to."""
    tensor = object.__new__(Tensor)
    tensor._storage = array
    tensor._node = node
    return tensor


def as_tensor(data: Any, dtype: Any = None) -> Tensor:
    """Any data as a Tensor of the given dtype. A Tensor keeps its graph."""
    if not isinstance(data, Tensor):
        return wrap(owned(data, dtype))
    return data if dtype is None or data._storage.dtype == dtype else in_type(data, dtype)
