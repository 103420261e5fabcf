"""How a Tensor passes for an ndarray: operators, methods, and NumPy's dispatch protocols."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from minigrad.arrays import Array, Shape, read_only
from minigrad.autograd import diagnose
from minigrad.autograd.mode import recording_rules
from minigrad.errors import ShapeError, UnsupportedError
from minigrad.ops import elementwise, index, linalg, reduce
from minigrad.ops import shape as shape_ops
from minigrad.ops.op import NUMPY_FUNCTIONS, Function, Op, Operand, Settings, as_array
from minigrad.ops.queries import COMPARISONS

if TYPE_CHECKING:
    from minigrad.autograd.tensor import Tensor

_NO_SETTINGS: Settings = {}
WRITERS = (np.copyto, np.fill_diagonal, np.place, np.put, np.putmask, np.put_along_axis)


def _operator(op: Op) -> Callable[[Any, Any], Tensor]:
    return lambda self, other: self._apply(op, (self, other), _NO_SETTINGS)


def _reflected(op: Op) -> Callable[[Any, Any], Tensor]:
    return lambda self, other: self._apply(op, (other, self), _NO_SETTINGS)


def _in_place(op: Op) -> Callable[[Any, Any], Any]:
    return lambda self, other: self._update(op, other)


def _unary(op: Op) -> Callable[[Any], Tensor]:
    return lambda self: self._apply(op, (self,), _NO_SETTINGS)


def _equality(op: Op) -> Callable[[Any, Any], Any]:
    """Comparing with None, text or another kind of object is left to Python, which says they differ."""

    def compare(self: Any, other: Any) -> Any:
        comparable = isinstance(other, Operand | int | float | list | tuple) or hasattr(other, "__array__")
        return self._apply(op, (self, other), _NO_SETTINGS) if comparable else NotImplemented

    return compare


def _method(function: Function) -> Callable[..., Tensor]:
    return lambda self, *args, **options: _dispatch(function, NUMPY_FUNCTIONS[function], (self, *args), options)


class NumPyAPI(Operand):
    """The part of Tensor that mirrors ndarray."""

    __slots__ = ()
    __pandas_priority__ = 5000  # Above DataFrame's, so that `series * t` is a Tensor.

    _data: Array

    def _apply(self, op: Op, args: Sequence[Any], settings: Settings) -> Tensor:
        raise NotImplementedError

    def _is_recorded(self) -> bool:
        raise NotImplementedError

    def _plain(self) -> Array:
        return self._data

    @property
    def shape(self) -> Shape:
        return self._data.shape  # type: ignore[no-any-return]

    @property
    def ndim(self) -> int:
        return self._data.ndim  # type: ignore[no-any-return]

    @property
    def size(self) -> int:
        return self._data.size  # type: ignore[no-any-return]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._data.dtype  # type: ignore[no-any-return]

    __add__ = _operator(elementwise.add)
    __sub__ = _operator(elementwise.subtract)
    __mul__ = _operator(elementwise.multiply)
    __truediv__ = _operator(elementwise.divide)
    __floordiv__ = _operator(elementwise.floor_divide)
    __mod__ = _operator(elementwise.remainder)
    __pow__ = _operator(elementwise.power)
    __matmul__ = _operator(linalg.matmul)
    __radd__ = _reflected(elementwise.add)
    __rsub__ = _reflected(elementwise.subtract)
    __rmul__ = _reflected(elementwise.multiply)
    __rtruediv__ = _reflected(elementwise.divide)
    __rfloordiv__ = _reflected(elementwise.floor_divide)
    __rmod__ = _reflected(elementwise.remainder)
    __rpow__ = _reflected(elementwise.power)
    __rmatmul__ = _reflected(linalg.matmul)
    __iadd__ = _in_place(elementwise.add)
    __isub__ = _in_place(elementwise.subtract)
    __imul__ = _in_place(elementwise.multiply)
    __itruediv__ = _in_place(elementwise.divide)
    __ifloordiv__ = _in_place(elementwise.floor_divide)
    __imod__ = _in_place(elementwise.remainder)
    __ipow__ = _in_place(elementwise.power)
    __imatmul__ = _in_place(linalg.matmul)
    __neg__ = _unary(elementwise.negative)
    __pos__ = _unary(elementwise.positive)
    __abs__ = _unary(elementwise.absolute)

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
    __hash__ = object.__hash__

    exp = _unary(elementwise.exp)
    log = _unary(elementwise.log)
    sqrt = _unary(elementwise.sqrt)
    abs = _unary(elementwise.absolute)
    tanh = _unary(elementwise.tanh)
    copy = _unary(shape_ops.copy)
    maximum = _operator(elementwise.maximum)
    minimum = _operator(elementwise.minimum)

    sum, mean, prod, var, std = (_method(f) for f in (np.sum, np.mean, np.prod, np.var, np.std))
    max, min, cumsum, trace, dot = (_method(f) for f in (np.max, np.min, np.cumsum, np.trace, np.dot))
    ravel, squeeze, swapaxes, repeat = (_method(f) for f in (np.ravel, np.squeeze, np.swapaxes, np.repeat))
    take, diagonal, clip, round = (_method(f) for f in (np.take, np.diagonal, np.clip, np.round))
    argmax, argmin, argsort = (cast(Function, _method(f)) for f in (np.argmax, np.argmin, np.argsort))
    any, all, nonzero = (cast(Function, _method(f)) for f in (np.any, np.all, np.nonzero))

    __round__ = _method(np.round)

    def astype(self, dtype: Any, *, copy: bool = True) -> Tensor:
        return NUMPY_FUNCTIONS[np.astype](self, dtype)  # type: ignore[no-any-return]

    def reshape(self, *shape: Any, order: str = "C") -> Tensor:
        return shape_ops.reshaped(self, shape[0] if len(shape) == 1 else shape, order)  # type: ignore[no-any-return]

    def transpose(self, *axes: Any) -> Tensor:
        return shape_ops.transposed(self, axes[0] if len(axes) == 1 else axes or None)  # type: ignore[no-any-return]

    def flatten(self, order: str = "C") -> Tensor:
        return self.ravel(order).copy()

    def sort(self, axis: int = -1, **options: Any) -> None:
        """Sort in place, as ndarray does. `np.sort(t)` returns a sorted copy."""
        self[...] = index.sort(self, axis, **options)  # type: ignore[index]

    def tolist(self) -> Any:
        """The values as nested Python lists. Like `item()`, this leaves the graph."""
        return self._read().tolist()

    def _read(self) -> Array:
        """In a rule that is being differentiated, even an explicit way out would give a wrong derivative."""
        return self._unrecorded("Reading its numbers in a rule") if recording_rules.get() else self._data

    @property
    def T(self) -> Tensor:
        return self._apply(shape_ops.transpose, (self,), {"axes": None})

    @property
    def mT(self) -> Tensor:
        return self.swapaxes(-1, -2)

    def __getitem__(self, key: Any) -> Tensor:
        op, parts = index.getitem, key if type(key) is tuple else (key,)
        if not index.is_basic(parts):
            parts = index.as_index(parts)
            op = index.masked if index.has_mask(parts) else op
        return self._apply(op, (self,), {"index": parts})

    def __len__(self) -> int:
        if not self._data.ndim:
            raise TypeError("A 0-d Tensor has no length and cannot be iterated. Read it with .item().")
        return len(self._data)

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool((self == value).any())

    # Implicit conversions: refused while recording, since they would drop the graph without a word.

    def _unrecorded(self, action: str) -> Array:
        if self._is_recorded():
            raise diagnose.dropped_graph(action)
        return self._data

    if not TYPE_CHECKING:  # Seeing this, a type checker would take `array @ tensor` for an ndarray.

        def __array__(self, dtype=None, copy=None):
            array = read_only(np.asarray(self._unrecorded("Conversion to an ndarray")))
            return np.array(array, dtype, copy=copy)

    def __float__(self) -> float:
        return float(self._unrecorded("Conversion to a float").item())

    def __int__(self) -> int:
        return int(self._unrecorded("Conversion to an int").item())

    def __index__(self) -> int:
        return operator.index(self._data)

    def __bool__(self) -> bool:
        return bool(self._data)

    def __format__(self, spec: str) -> str:
        if spec and self.size != 1:
            raise ShapeError(f"Only one number can be formatted, but this Tensor has shape {self.shape}.")
        return format(self._data.item(), spec) if spec or not self.ndim else repr(self)

    # NumPy calls these when one of its functions is handed a Tensor.

    def __array_function__(self, function: Function, types: Any, args: Any, options: Settings) -> Any:
        return _dispatch(function, NUMPY_FUNCTIONS.get(function), args, options)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **options: Any) -> Any:
        ours = NUMPY_FUNCTIONS.get(ufunc)
        if method == "__call__" and not options and type(ours) is Op:
            return self._apply(ours, args, options)
        if method == "reduce":
            return _dispatch(ufunc.reduce, reduce.REDUCTIONS.get(ufunc), args, {"axis": 0, **options})
        if method != "__call__":
            return _dispatch(getattr(ufunc, method), None, args, options)
        target = options.get("out", (None,))[0]
        if type(ours) is Op and len(options) == 1 and isinstance(target, NumPyAPI):
            return _assigned(target, ours(*args))
        if type(ours) is Op and options.keys() == {"dtype"}:
            return ours(*[shape_ops.in_dtype(as_array(arg), options["dtype"]) for arg in args])
        return _dispatch(ufunc, None if type(ours) is Op else ours, args, options)


def _instead(name: str, ours: str) -> property:
    def refuse(self: Any) -> None:
        raise AttributeError(f"A Tensor follows NumPy, so it has no .{name}. Write {ours}.")

    return property(refuse)


for _name_in_pytorch, _ours in {
    "view": "t.reshape(...)",
    "unsqueeze": "t[None] or np.expand_dims(t, axis)",
    "permute": "t.transpose(...)",
    "clone": "t.copy()",
    "numel": "t.size",
    "float": "t.astype(np.float32)",
    "to": "t.astype(dtype)",
    "cpu": "just t",
    "requires_grad_": "t.requires_grad = True",
}.items():
    setattr(NumPyAPI, _name_in_pytorch, _instead(_name_in_pytorch, _ours))


def _dispatch(function: Function, ours: Function | None, args: Any, options: Settings) -> Any:
    """Call our version of a NumPy function. Failing that call NumPy's, if that drops no graph."""
    if "out" in options and ((target := options["out"]) is None or isinstance(target, NumPyAPI)):
        result = _dispatch(function, ours, args, {name: value for name, value in options.items() if name != "out"})
        return result if target is None else _assigned(target, result)
    if function in WRITERS and isinstance(args[0], NumPyAPI) and not args[0]._is_recorded():
        scratch = np.array(args[0])
        function(scratch, *args[1:], **options)
        _assigned(args[0], scratch)
        return None
    reason, refusal = "has no gradient rule", None
    if ours is None and function in NUMPY_FUNCTIONS:
        reason += f" with {', '.join(options)}="
    if ours is not None:
        try:
            return ours(*args, **options)
        except UnsupportedError as error:
            refusal = error
        except TypeError as error:
            if not _rejects_arguments(error):
                raise
            reason = f"does not take these arguments on Tensors ({str(error).partition('() ')[2]})"

    def unwrapped(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(unwrapped, value))
        if not isinstance(value, NumPyAPI):
            return value
        if value._is_recorded():
            raise refusal or UnsupportedError(f"{_name(function)} {reason}. {_advice(options)}")
        return read_only(value._data)

    return function(*unwrapped(args), **{name: unwrapped(value) for name, value in options.items()})


def _assigned(target: Any, values: Any) -> Any:
    target[...] = values
    return target


def _rejects_arguments(error: TypeError) -> bool:
    return any(words in str(error) for words in ("unexpected keyword", "positional argument"))


def _name(function: Any) -> str:
    owner = getattr(function, "__self__", None)
    if isinstance(owner, np.ufunc):
        return f"{_name(owner)}.{function.__name__}"
    module = getattr(function, "__module__", None) or ("numpy" if hasattr(np, function.__name__) else "")
    return f"{module.replace('numpy', 'np')}.{function.__name__}".lstrip(".")


def _advice(options: Settings) -> str:
    if "out" in options:
        return "An ndarray cannot hold a graph: write `a = a + t`, not `a += t`, or start from np.zeros_like(t)."
    if "dim" in options or "keepdim" in options:
        return "As in NumPy, the keywords are axis= and keepdims=."
    return "Compose it from supported functions, write a rule with @mg.op, or pass t.detach() for no gradient."
