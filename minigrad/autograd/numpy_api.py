"""How a Tensor passes for an ndarray: its operators and methods, and the ways out to plain numbers."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import NDArray

from minigrad import advice
from minigrad.arrays import Array, Function, Settings, Shape, is_sparse, read_only
from minigrad.autograd import diagnose, dispatch
from minigrad.autograd.graph import Node
from minigrad.autograd.mode import grad_on, recording_rules
from minigrad.errors import GraphError, ShapeError, UnsupportedError
from minigrad.ops import complex_parts, elementwise, index, linalg
from minigrad.ops import shape as shape_ops
from minigrad.ops.op import Op
from minigrad.ops.operand import Operand
from minigrad.ops.queries import COMPARISONS
from minigrad.ops.registry import NUMPY_FUNCTIONS
from minigrad.ops.stand_in import StandIn

if TYPE_CHECKING:
    from minigrad.autograd.tensor import Tensor

_NO_SETTINGS: Settings = {}
_COMPARABLE = (Operand, StandIn, int, float, complex, list, tuple)


def _of_the_array(name: str) -> Any:
    return property(operator.attrgetter(f"_storage.{name}"))


def _operator(op: Op) -> Callable[[Any, Any], Tensor]:
    return lambda self, other: self.record(op, (self, other), _NO_SETTINGS)


def _reflected(op: Op) -> Callable[[Any, Any], Tensor]:
    return lambda self, other: self.record(op, (other, self), _NO_SETTINGS)


def _unary(op: Op) -> Callable[[Any], Tensor]:
    return lambda self: self.record(op, (self,), _NO_SETTINGS)


def _equality(op: Op) -> Callable[[Any, Any], Any]:
    """Comparing with None, text or another kind of object is left to Python, which says they differ."""

    def compare(self: Any, other: Any) -> Any:
        comparable = isinstance(other, _COMPARABLE) or hasattr(other, "__array__")
        return self.record(op, (self, other), _NO_SETTINGS) if comparable else NotImplemented

    return compare


def _method(function: Function) -> Callable[..., Tensor]:
    return lambda self, *args, **options: dispatch.function(function, NUMPY_FUNCTIONS[function], (self, *args), options)


class NumPyAPI(Operand):
    """The part of Tensor that mirrors ndarray."""

    __slots__ = ()
    __pandas_priority__ = 5000  # Above DataFrame's, so that `series * t` is a Tensor.

    _node: Node | None

    if TYPE_CHECKING:

        @staticmethod
        def record(op: Op, args: Sequence[Any], settings: Settings) -> Tensor: ...

    def _is_recorded(self) -> bool:
        return self._node is not None and grad_on.get()

    shape: Shape = _of_the_array("shape")
    ndim: int = _of_the_array("ndim")
    dtype: np.dtype[Any] = _of_the_array("dtype")

    @property
    def size(self) -> int:
        diagnose.check_for_a_call_of_size()
        return self._storage.size  # type: ignore[no-any-return]

    __add__ = _operator(elementwise.add)
    __sub__ = _operator(elementwise.subtract)
    __mul__ = _operator(elementwise.multiply)
    __truediv__ = _operator(elementwise.divide)
    __floordiv__ = _operator(elementwise.floor_divide)
    __mod__ = _operator(elementwise.remainder)
    __pow__ = _operator(elementwise.power)
    _times_dense = _operator(linalg.matmul)
    __radd__ = _reflected(elementwise.add)
    __rsub__ = _reflected(elementwise.subtract)
    __rmul__ = _reflected(elementwise.multiply)
    __rtruediv__ = _reflected(elementwise.divide)
    __rfloordiv__ = _reflected(elementwise.floor_divide)
    __rmod__ = _reflected(elementwise.remainder)
    __rpow__ = _reflected(elementwise.power)
    __rmatmul__ = _reflected(linalg.matmul)
    __neg__ = _unary(elementwise.negative)
    __pos__ = _unary(elementwise.positive)
    __abs__ = _unary(complex_parts.absolute)

    __lt__ = _operator(COMPARISONS[np.less])
    __le__ = _operator(COMPARISONS[np.less_equal])
    __gt__ = _operator(COMPARISONS[np.greater])
    __ge__ = _operator(COMPARISONS[np.greater_equal])
    __eq__ = _equality(COMPARISONS[np.equal])
    __ne__ = _equality(COMPARISONS[np.not_equal])
    __and__ = __rand__ = _operator(COMPARISONS[np.bitwise_and])
    __or__ = __ror__ = _operator(COMPARISONS[np.bitwise_or])
    __xor__ = __rxor__ = _operator(COMPARISONS[np.bitwise_xor])
    __invert__ = _unary(COMPARISONS[np.invert])

    exp = _unary(elementwise.exp)
    log = _unary(elementwise.log)
    sqrt = _unary(elementwise.sqrt)
    abs = _unary(complex_parts.absolute)
    tanh = _unary(elementwise.tanh)
    copy = _unary(shape_ops.copy)
    conj = conjugate = _unary(complex_parts.conjugate)
    maximum = _operator(elementwise.maximum)
    minimum = _operator(elementwise.minimum)

    sum, mean, prod, var, std = (_method(f) for f in (np.sum, np.mean, np.prod, np.var, np.std))
    max, min, cumsum, trace, dot = (_method(f) for f in (np.max, np.min, np.cumsum, np.trace, np.dot))
    ravel, squeeze, swapaxes, repeat = (_method(f) for f in (np.ravel, np.squeeze, np.swapaxes, np.repeat))
    take, diagonal, clip, round = (_method(f) for f in (np.take, np.diagonal, np.clip, np.round))
    argmax, argmin, argsort = (cast(Function, _method(f)) for f in (np.argmax, np.argmin, np.argsort))
    any, all, nonzero = (cast(Function, _method(f)) for f in (np.any, np.all, np.nonzero))

    cumprod = _method(np.cumprod)
    real: Tensor = cast(Any, property(_method(np.real)))
    imag: Tensor = cast(Any, property(_method(np.imag)))

    __round__ = _method(np.round)

    def astype(self, dtype: Any, *, copy: bool = True) -> Tensor:
        return NUMPY_FUNCTIONS[np.astype](self, dtype, copy=copy)  # type: ignore[no-any-return]

    def reshape(self, *shape: Any, order: str = "C") -> Tensor:
        return shape_ops.reshaped(self, shape[0] if len(shape) == 1 else shape, order)  # type: ignore[no-any-return]

    def transpose(self, *axes: Any) -> Tensor:
        if self.ndim == 2 and len(axes) == 2 and axes[0] in (0, -2):
            raise ShapeError(
                f"As in NumPy, transpose{axes} lists the new order of the axes, so it would change nothing. "
                f"To exchange them, as PyTorch's does, write t.swapaxes{axes} or t.mT."
            )
        return shape_ops.transposed(self, axes[0] if len(axes) == 1 else axes or None)  # type: ignore[no-any-return]

    def flatten(self, order: str = "C", **others: Any) -> Tensor:
        if others or not isinstance(order, str):
            raise UnsupportedError(
                "As in NumPy, flatten merges all axes. To keep the first, write x.reshape(len(x), -1)."
            )
        return self.ravel(order).copy()

    # The explicit ways out of the graph.

    def numpy(self) -> NDArray[Any]:
        """The values as a read-only ndarray, which later updates leave alone."""
        array: NDArray[Any] = read_only(np.asarray(self._read()))
        return array

    def item(self) -> Any:
        """The only value, as a Python number."""
        if self._storage.size != 1:
            raise ShapeError(f"item() needs one element, but this Tensor has shape {self.shape}. Use .numpy().")
        return self._read().item()

    def tolist(self) -> Any:
        """The values as nested Python lists. Like `item()`, this leaves the graph."""
        return self._read().tolist()

    def _read(self) -> Array:
        """In a rule that is being differentiated, even an explicit way out would give a wrong derivative."""
        return self._unrecorded("Reading its numbers in a rule") if recording_rules.get() else self._storage

    @property
    def T(self) -> Tensor:
        return self.record(shape_ops.transpose, (self,), {"axes": None})

    @property
    def mT(self) -> Tensor:
        return self.swapaxes(-1, -2)

    def __getitem__(self, key: Any) -> Tensor:
        parts = index.as_index(key)
        op = index.getitem if index.is_basic(parts) or not index.has_mask(parts) else index.masked
        return self.record(op, (self,), {"index": parts})

    def __len__(self) -> int:
        if not self._storage.ndim:
            raise TypeError("A 0-d Tensor has no length and cannot be iterated. Read it with .item().")
        return len(self._storage)

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool((self == value).any())

    def __matmul__(self, other: Any) -> Tensor:
        return linalg.times_sparse(self, other) if is_sparse(other) else self._times_dense(other)

    # Implicit conversions: refused while recording, since they would drop the graph without a word.

    def _unrecorded(self, action: str) -> Array:
        if self._is_recorded():
            raise diagnose.dropped_graph(action)
        return self._storage

    if not TYPE_CHECKING:  # Seeing this, a type checker would take `array @ tensor` for an ndarray.

        def __array__(self, dtype=None, copy=None):
            if self._is_recorded() and sys._getframe(1).f_globals.get("__name__", "").startswith("scipy.sparse"):
                raise GraphError("SciPy would cut this Tensor off from its graph. For a @ t, write (t.T @ a.T).T.")
            array = read_only(np.asarray(self._unrecorded("Conversion to an ndarray")))
            return np.array(array, dtype, copy=copy)

    def __float__(self) -> float:
        return float(self._unrecorded("Conversion to a float").item())

    def __int__(self) -> int:
        return int(self._unrecorded("Conversion to an int").item())

    def __index__(self) -> int:
        return operator.index(self._storage)

    def __bool__(self) -> bool:
        return bool(self._storage)

    def __format__(self, spec: str) -> str:
        if spec and self.size != 1:
            raise ShapeError(f"Only one number can be formatted, but this Tensor has shape {self.shape}.")
        return format(self._storage.item(), spec) if spec or not self.ndim else repr(self)

    def __repr__(self) -> str:
        name = "Tensor" if type(self).__module__.startswith("minigrad.autograd") else type(self).__name__
        parts = [np.array2string(np.asarray(self._storage), separator=", ", prefix=f"{name}(")]
        if self.dtype not in (np.float64, np.int64, np.bool_):
            parts.append(f"dtype={self.dtype}")
        if self._node is not None:
            parts.append(f"op={self._node.op.name}" if self._node.parents else "requires_grad=True")
        return f"{name}({', '.join(parts)})"

    # NumPy calls these when one of its functions is handed a Tensor.

    def __array_function__(self, function: Function, types: Any, args: Any, options: Settings) -> Any:
        return dispatch.function(function, NUMPY_FUNCTIONS.get(function), args, options)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **options: Any) -> Any:
        ours = NUMPY_FUNCTIONS.get(ufunc)
        if method == "__call__" and not options and type(ours) is Op:
            return self.record(ours, args, options)
        return dispatch.ufunc(ufunc, method, args, options)


advice.explain_missing_methods(NumPyAPI, "Tensor", advice.TENSOR_METHODS)
