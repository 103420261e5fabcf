"""NumPy's elementwise functions, on values in registers."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from minigrad.arrays import FLOATS, Function
from minigrad.compiler.native import elementary
from minigrad.compiler.native.code import BOOL, Value

_DOUBLE = np.dtype(float)


def _absolute(x: Value) -> Value:
    if x.dtype.kind == "f":
        return x.call("llvm.fabs")
    return (-x).where(x < 0, x) if x.dtype.kind == "i" else x


def _extreme(beats: Function) -> Function:
    """A NaN on either side wins."""
    return lambda a, b: a.where(a.differs(a), a.where(beats(a, b), b))


def _logical(function: Function) -> Function:
    return lambda *values: function(*[value.cast(BOOL) for value in values])


def _from_the_c_library(name: str) -> Function:
    return lambda x, *others: x.cast(_DOUBLE).call(name, *[each.cast(_DOUBLE) for each in others]).cast(x.dtype)


_FOR_ALL_TYPES: dict[Any, Function] = {
    None: lambda x: x,
    np.where: lambda condition, a, b: a.where(condition, b),
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.negative: operator.neg,
    np.positive: lambda x: x,
    np.absolute: _absolute,
    np.square: lambda x: x * x,
    np.maximum: _extreme(operator.gt),
    np.minimum: _extreme(operator.lt),
    np.equal: Value.equals,
    np.not_equal: Value.differs,
    np.less: operator.lt,
    np.less_equal: operator.le,
    np.greater: operator.gt,
    np.greater_equal: operator.ge,
    np.isnan: lambda x: x.differs(x),
    np.logical_and: _logical(operator.and_),
    np.logical_or: _logical(operator.or_),
    np.logical_not: _logical(operator.invert),
    np.bitwise_and: operator.and_,
    np.bitwise_or: operator.or_,
    np.bitwise_xor: operator.xor,
    np.invert: operator.invert,
}
_FOR_FLOATS: dict[Any, Function] = {
    np.divide: operator.truediv,
    np.reciprocal: lambda x: x.like(1) / x,
    np.sqrt: lambda x: x.call("llvm.sqrt"),
    np.floor: lambda x: x.call("llvm.floor"),
    np.ceil: lambda x: x.call("llvm.ceil"),
    np.sign: lambda x: x.like(1).where(x > 0, x.like(-1).where(x < 0, _absolute(x))),
    np.isfinite: lambda x: _absolute(x) < math.inf,
    np.isinf: lambda x: _absolute(x).equals(math.inf),
}
# These take dozens of instructions each.
LONG: dict[Any, Function] = {
    getattr(np, name): getattr(elementary, name)
    for name in ("exp", "expm1", "log", "log1p", "logaddexp", "sinh", "cosh", "tanh", "arcsinh", "arctanh")
}
# These take one number at a time, so on more than a few NumPy is quicker.
ONE_AT_A_TIME = {
    getattr(np, name): _from_the_c_library(name)
    for name in ("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "log2", "log10", "hypot", "pow")
}
_FEW = 128

FORMS = _FOR_ALL_TYPES | _FOR_FLOATS | LONG | ONE_AT_A_TIME


def is_worth_a_kernel(ufunc: np.ufunc, dtypes: Sequence[np.dtype[Any]], size: int) -> bool:
    """`dtypes` are those that NumPy casts the operands to."""
    if ufunc not in FORMS or len(set(dtypes)) > 1 or (ufunc in ONE_AT_A_TIME and size > _FEW):
        return False
    return dtypes[0] in FLOATS or (ufunc in _FOR_ALL_TYPES and dtypes[0].kind in "biu")


def identity(ufunc: np.ufunc, dtype: np.dtype[Any]) -> Any:
    """The value that changes nothing when a reduction takes it in."""
    if ufunc.identity is not None:
        return ufunc.identity
    low, high = (-math.inf, math.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return low if ufunc is np.maximum else high
