"""Tensor: an array, and the node of the graph that produced it.

A Tensor's array is never written to. Every update puts a new array in its place, which is why whatever was
read or saved earlier stays as it was.
"""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Sequence
from copy import deepcopy
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from minigrad.arrays import FLOATS, Array, read_only, to_array
from minigrad.autograd import diagnose, views
from minigrad.autograd.graph import Leaf, Node, accumulate, backpropagate
from minigrad.autograd.mode import no_grad, recording
from minigrad.autograd.numpy_api import NumPyAPI
from minigrad.errors import DTypeError, GraphError, ShapeError
from minigrad.ops import elementwise, index
from minigrad.ops.op import Op, Operand, Settings, holds, run_whole

# Types whose values cannot change, and so need no copy.
_AS_THEY_ARE = frozenset([float, int, bool, np.float32, np.float64, str, slice, type(None), type(Ellipsis)])
_ARITHMETIC = frozenset([elementwise.add, elementwise.subtract, elementwise.multiply, elementwise.divide])


class Tensor(NumPyAPI):
    """An array that records what is computed from it, so that `backward()` can find gradients.

    >>> x = Tensor([1.0, 2.0], requires_grad=True)
    >>> (x * x).sum().backward()
    >>> x.grad
    Tensor([2., 4.])
    """

    __slots__ = ("__weakref__", "_data", "_frozen", "_node", "_origin", "_views")

    _node: Node | None
    # These are set only where they apply, which keeps a new Tensor cheap.
    _origin: views.View | views.Attribute
    _views: list[weakref.ref[Tensor]]
    _frozen: Leaf

    def __init__(self, data: Any, requires_grad: bool = False, dtype: Any = None) -> None:
        if isinstance(data, Tensor) and data._is_recorded():
            raise diagnose.dropped_graph("Tensor(t)")
        self._data = _owned(data, dtype)
        self._node = None
        if requires_grad:
            self.requires_grad = True

    # Recording.

    def _apply(self, op: Op, args: Sequence[Any], settings: Settings) -> Tensor:
        """Run an op on the arrays inside its arguments, and record it if any of them needs a gradient."""
        values: list[Array] = []
        parents: list[Node | None] = []
        for arg in args:
            if isinstance(arg, Tensor):
                values.append(arg._data)
                parents.append(arg._node)
            else:
                values.append(arg if type(arg) in _AS_THEY_ARE else _owned(arg))
                parents.append(None)
        if settings and not _AS_THEY_ARE.issuperset(map(type, settings.values())):
            settings = {name: _snapshot(value) for name, value in settings.items()}
        try:
            out = op.forward(*values, **settings)
        except Exception as error:
            error.add_note(diagnose.in_forward(op, values))
            out = run_whole(error, op.forward, values, settings)
        if not op.built_in:
            out = _checked_output(op, out)

        result = object.__new__(Tensor)
        result._data = out
        result._node = None
        if any(parents) and recording.get():
            if out.dtype in FLOATS:
                result._node = Node(op, parents, values, settings, out)
                if out.ndim == 2 and op in _ARITHMETIC and len(out) == out.shape[1]:
                    diagnose.warn_of_outer_broadcast(op, *values)
            elif out.dtype.kind not in "biu":
                raise diagnose.cannot_require_grad(out.dtype)
        if op.views and isinstance(args[0], Tensor):
            result._origin = views.View(result, args[0], op, settings)
        return result

    def _is_recorded(self) -> bool:
        return self._node is not None and recording.get()

    @property
    def requires_grad(self) -> bool:
        """Whether gradients flow to this Tensor. Set it to False to freeze a parameter."""
        return self._node is not None

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if wanted and self._node is None:
            if self.dtype not in FLOATS:
                raise diagnose.cannot_require_grad(self.dtype)
            self._node = getattr(self, "_frozen", None) or Leaf()  # A graph made before freezing still reaches it.
            self._node.clear()
        elif not wanted and self._node is not None:
            if type(self._node) is not Leaf:
                raise GraphError("This Tensor is the result of recorded ops. Use t.detach() to cut it off.")
            self._frozen, self._node = self._node, None

    # Gradients.

    def backward(self, gradient: Any = None, retain_graph: bool = False) -> None:
        """Add ∂self/∂t to `t.grad` for every `t` with `requires_grad=True` that this was computed from."""
        if self._node is None:
            raise diagnose.no_graph()
        if not holds(np.isfinite(self._data)):
            raise diagnose.non_finite_loss(self._node, self._data)
        accumulate(backpropagate([(self._node, self._seed(gradient)._data)], None, retain_graph))

    def _seed(self, gradient: Any) -> Tensor:
        """The gradient that a backward pass starts from."""
        if gradient is not None:
            seed = as_tensor(gradient, self.dtype)
            if seed.shape != self.shape:
                raise ShapeError(f"The gradient has shape {seed.shape}, but the Tensor has {self.shape}.")
            return seed
        if self._data.size != 1:
            raise ShapeError(
                f"A backward pass starts from one number, but this Tensor has shape {self.shape}. "
                "Reduce it with .sum() or .mean(), or pass a gradient of that shape."
            )
        one = self._data.dtype.type(1)
        return wrap(one.reshape(self.shape) if self._data.ndim else one)

    @property
    def grad(self) -> Tensor | None:
        """The gradient that backward passes have added up here, or None."""
        node = self._node
        if node is not None and not node.keeps_grad:
            warnings.warn("Only leaves keep .grad. Call t.retain_grad() before backward().", stacklevel=2)
            return None
        if node is None or node.grad is None:
            return None
        view = wrap(node.grad)
        view._origin = views.Attribute(self, "grad")
        return view

    @grad.setter
    def grad(self, value: Any) -> None:
        node = self._node
        if node is None:
            if value is not None:
                raise GraphError("Only a Tensor with requires_grad=True has a .grad to set.")
            return
        node.grad = None if value is None else self._fitting(value, ".grad")
        # Rescaling a stale gradient, as clipping does, leaves it stale.
        if type(node) is Leaf and (value is None or not node.stale or not node.grad.any()):
            node.applied = node.stale = False

    def retain_grad(self) -> None:
        """Keep this intermediate result's gradient in `.grad`, as leaves do."""
        if self._node is None:
            raise diagnose.no_graph()
        if not self._node.keeps_grad:
            self._node.keeps_grad, self._node.grad = True, None

    # The explicit ways out of the graph.

    def detach(self) -> Tensor:
        """The same values with no graph."""
        return wrap(self._data)

    def numpy(self) -> NDArray[Any]:
        """The values as a read-only ndarray, which later updates leave alone."""
        array: NDArray[Any] = read_only(np.asarray(self._data))
        return array

    def item(self) -> Any:
        """The only value, as a Python number."""
        if self._data.size != 1:
            raise ShapeError(f"item() needs one element, but this Tensor has shape {self.shape}. Use .numpy().")
        return self._read().item()

    @property
    def data(self) -> Tensor:
        """The values with no graph. Unlike with `detach()`, writing to them updates this Tensor."""
        view = wrap(self._data)
        view._origin = views.Attribute(self, "data")
        return view

    @data.setter
    def data(self, value: Any) -> None:
        array = self._fitting(value, ".data")
        if hasattr(self, "_origin"):
            with no_grad():
                self._become(wrap(array))
        else:
            self._data = array

    def _fitting(self, value: Any, name: str) -> Array:
        array = _owned(value, self.dtype)
        if array.shape != self.shape:
            raise ShapeError(f"{name} must keep the shape {self.shape}, but the new value has {array.shape}.")
        return array

    # Updates.

    def _become(self, new: Tensor) -> None:
        """Assignment and the in-place operators all end here."""
        if type(self._node) is Leaf and recording.get():
            raise diagnose.changed_leaf()
        old = self._data
        if hasattr(self, "_origin"):
            self._origin.write(self, new)
        if self._data is old:
            views.replace(self, new._data, new._node if recording.get() else self._node)

    def _update(self, op: Op, other: Any) -> Self:
        """`self += other` and its kin."""
        new: Any = op(self, other)
        is_made_by_user = type(self) is not Tensor or type(self._node) is Leaf or hasattr(self, "_frozen")
        is_attribute = type(getattr(self, "_origin", None)) is views.Attribute
        if isinstance(self._data, np.generic) and not (is_made_by_user or is_attribute):
            return new  # type: ignore[no-any-return]  # As in NumPy, a scalar result is replaced, not changed.
        if new.shape != self.shape:
            raise ShapeError(f"An in-place update must keep the shape {self.shape}, but gives {new.shape}.")
        if not np.can_cast(new.dtype, self.dtype, "same_kind"):
            raise DTypeError(f"A {new.dtype} result does not fit in place in {self.dtype}. Write t = t + u.")
        self._become(as_tensor(new, self.dtype))
        return self

    def __setitem__(self, key: Any, value: Any) -> None:
        if self.dtype not in FLOATS and isinstance(value, Tensor) and value._is_recorded():
            raise diagnose.cannot_require_grad(self.dtype)
        self._become(index.setitem(self, value, index=index.as_index(key)))

    def zero_(self) -> Self:
        """Set every element to 0."""
        self._become(wrap(np.zeros(self.shape, self.dtype)))
        return self

    # Copies.

    def __copy__(self) -> Tensor:
        return self.copy()

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        """A leaf's copy is a new leaf. A result's copy stays in the graph, which is never changed."""
        if type(self._node) is Node:
            return wrap(self._data, self._node)
        twin = object.__new__(type(self))
        twin.__setstate__(deepcopy(self.__getstate__(), memo))
        return twin

    def __getstate__(self) -> tuple[Array, tuple[Array, bool, bool] | None]:
        leaf = self._node
        return self._data, (leaf.grad, leaf.applied, leaf.stale) if type(leaf) is Leaf else None

    def __setstate__(self, state: tuple[Array, tuple[Array, bool, bool] | None]) -> None:
        self._data, self._node = to_array(state[0]), None
        if state[1] is not None:
            self._node = leaf = Leaf()
            leaf.grad, leaf.applied, leaf.stale = state[1]

    def __repr__(self) -> str:
        name = type(self).__name__
        if isinstance(self._data, Operand):
            return f"{name}({self._data!r})"
        parts = [np.array2string(self.numpy(), separator=", ", prefix=f"{name}(")]
        if self.dtype not in (np.float64, np.int64, np.bool_):
            parts.append(f"dtype={self.dtype}")
        if self._node is not None:
            parts.append(f"op={self._node.op.name}" if self._node.parents else "requires_grad=True")
        return f"{name}({', '.join(parts)})"


def wrap(array: Array, node: Node | None = None) -> Tensor:
    """A Tensor around an array that nobody else will write to."""
    tensor = object.__new__(Tensor)
    tensor._data = array
    tensor._node = node
    return tensor


def as_tensor(data: Any, dtype: Any = None) -> Tensor:
    """Data as a Tensor of the given dtype. A Tensor keeps its graph."""
    if not isinstance(data, Tensor):
        return wrap(_owned(data, dtype))
    if dtype is None or data._data.dtype == dtype:
        return data
    return data.astype(dtype)


def _owned(data: Any, dtype: Any = None) -> Array:
    """An array that the caller cannot change: their data copied, or a Tensor's storage as it is."""
    if isinstance(data, Operand):
        array = data._plain()
        return array if dtype is None or array.dtype == dtype else array.astype(dtype)
    return to_array(data, dtype)


def _snapshot(setting: Any) -> Any:
    """Settings are saved for backward too, so index arrays and lists are copied like any other."""
    kind = type(setting)
    if kind in _AS_THEY_ARE:
        return setting
    if kind is tuple and _AS_THEY_ARE.issuperset(map(type, setting)):
        return setting
    if kind is tuple or kind is list:
        return kind([item if type(item) in _AS_THEY_ARE else _snapshot(item) for item in setting])
    if isinstance(setting, Tensor):
        if setting._is_recorded():
            raise diagnose.dropped_graph("Passing it to an op by keyword, as a setting,")
        return read_only(setting._data)
    return setting.copy() if isinstance(setting, (np.ndarray, dict)) or hasattr(kind, "iloc") else setting


def _checked_output(op: Op, out: Any) -> Array:
    if isinstance(out, Tensor):
        raise diagnose.dropped_graph(f"{op.name} uses a Tensor that is not one of its inputs, and that")
    if isinstance(out, float | int):
        return np.asarray(out)[()]
    if not isinstance(out, np.ndarray | np.generic | Operand):
        raise diagnose.not_an_array(op, out)
    return out
