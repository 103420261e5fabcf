"""NumPy's elementwise functions, on values in registers.

exp, log and their kin are straight-line code on whole vectors, as the C library's take one number at a time.
"""

import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from minigrad.arrays import FLOATS, Function
from minigrad.compiler.native import machine
from minigrad.compiler.native.code import BOOL, Value

_LN2_HIGH = 0.693145751953125  # Few enough bits that a whole multiple of it is exact.
_LN2_LOW = 1.4286068203094172321e-6


def _bits(x: Value) -> Value:
    return x.view(np.dtype(f"i{x.dtype.itemsize}"))


def _polynomial(x: Value, coefficients: Iterable[float]) -> Value:
    """The coefficient of the highest power comes first."""
    total, *rest = map(x.like, coefficients)
    for coefficient in rest:
        total = total.times_plus(x, coefficient)
    return total


def _split(x: Value, low: float, high: float) -> tuple[Value, Value]:
    """(k, e^r - 1), where x = k ln 2 + r. With |r| at most 0.35, a short Taylor series is exact to rounding."""
    x = x.like(high).where(x > high, x)  # A NaN fails both comparisons, and so stays.
    x = x.like(low).where(x < low, x)
    shifter = x.like(1.5 * 2.0 ** np.finfo(x.dtype).nmant)  # Adding it leaves a whole number in the low bits.
    shifted = x.times_plus(1 / math.log(2), shifter)
    k = shifted - shifter
    r = k.times_plus(-_LN2_LOW, k.times_plus(-_LN2_HIGH, x))
    series = _polynomial(r, [1 / math.factorial(n) for n in range(7 if x.dtype.itemsize == 4 else 13, 1, -1)])
    return _bits(shifted) - _bits(shifter), series.times_plus(r * r, r)


def _power_of_two(k: Value, like: Value) -> Value:
    info = np.finfo(like.dtype)
    return ((k + (info.maxexp - 1)) << info.nmant).view(like.dtype)


def exp(x: Value) -> Value:
    limit = 0.9 * np.finfo(x.dtype).maxexp
    k, rest = _split(x, -limit, limit)
    half = k >> 1  # 2^k goes in as two factors, so that the result overflows and underflows where it should.
    first = _power_of_two(half, x)
    return rest.times_plus(first, first) * _power_of_two(k - half, x)


def expm1(x: Value) -> Value:
    k, rest = _split(x, -60, 0.9 * np.finfo(x.dtype).maxexp)
    half = k >> 1
    first = _power_of_two(half, x)
    result = rest.times_plus(first, first - _power_of_two(half - k, x)) * _power_of_two(k - half, x)
    return result.call("llvm.copysign", x)


def tanh(x: Value) -> Value:
    """m / (m + 2) for m = e^2x - 1, which keeps its digits near 0."""
    k, rest = _split(x + x, -40, 40)
    scale = _power_of_two(k, x)
    m = rest.times_plus(scale, scale - 1)
    return (m / (m + 2)).call("llvm.copysign", x)


def log(x: Value) -> Value:
    """x = 2^k (1 + f) with 1 + f near 1, and log(1 + f) = 2 (s + s³/3 + s⁵/5 + ...) for s = f / (2 + f)."""
    info = np.finfo(x.dtype)
    is_subnormal = x < info.tiny
    bits = _bits((x * 2.0**60).where(is_subnormal, x))
    exponent = (bits - _bits(x.like(0.5**0.5))) >> info.nmant
    f = (bits - (exponent << info.nmant)).view(x.dtype) - 1
    k = exponent.cast(np.dtype(np.int32)).cast(x.dtype) - x.like(60).where(is_subnormal, 0)
    s = f / (f + 2)
    series = _polynomial(s * s, [2 / n for n in range(9 if x.dtype.itemsize == 4 else 21, 1, -2)])
    small = s.times_plus(series.times_plus(s * s, -f), k * _LN2_LOW)  # This uses 2s = f - sf, as f is exact.
    result: Value = k.times_plus(_LN2_HIGH, f + small).where(x < math.inf, x)
    return result.where(x > 0, x.like(-math.inf).where(x.equals(0), math.nan))


def log1p(x: Value) -> Value:
    """The logarithm of 1 + x as it rounds, plus a correction for what the rounding dropped."""
    rounded = x + 1
    correction = (x - (rounded - 1)) / rounded
    result = log(rounded) + correction.where(correction.equals(correction), 0)
    return result.call("llvm.copysign", x)


def sinh(x: Value) -> Value:
    """2 sinh(x / 2) cosh(x / 2), which overflows no sooner than the result does."""
    m = expm1(x.call("llvm.fabs") * 0.5)
    inverse = x.like(1) / (m + 1)
    return (m * (inverse + 1) * ((m + 1 + inverse) * 0.5)).call("llvm.copysign", x)


def cosh(x: Value) -> Value:
    root = exp(x.call("llvm.fabs") * 0.5)
    return (root * 0.5).times_plus(root, x.like(0.5) / (root * root))


def arcsinh(x: Value) -> Value:
    size = x.call("llvm.fabs")
    is_huge = size > 1e17  # There the square might overflow, and the result is log(2 |x|).
    rest = size * size / (size.times_plus(size, 1).call("llvm.sqrt") + 1)
    return (log1p(size.where(is_huge, size + rest)) + x.like(math.log(2)).where(is_huge, 0)).call("llvm.copysign", x)


def arctanh(x: Value) -> Value:
    size = x.call("llvm.fabs")
    return (log1p((size + size) / (x.like(1) - size)) * 0.5).call("llvm.copysign", x)


def logaddexp(x: Value, y: Value) -> Value:
    gap = (x - y).call("llvm.fabs").where(x.differs(y), 0)  # Two equal infinities have no gap.
    return x.where(x > y, y) + log1p(exp(-gap))


_DOUBLE = np.dtype(float)
_IN_LLVM = ("sqrt", "fabs", "floor", "ceil", "trunc", "rint")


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
    np.logical_xor: _logical(operator.xor),
    np.conjugate: lambda x: x,
    np.logical_not: _logical(operator.invert),
    np.bitwise_and: operator.and_,
    np.bitwise_or: operator.or_,
    np.bitwise_xor: operator.xor,
    np.invert: operator.invert,
}
_FOR_FLOATS: dict[Any, Function] = {
    np.divide: operator.truediv,
    np.reciprocal: lambda x: x.like(1) / x,
    **{getattr(np, name): operator.methodcaller("call", f"llvm.{name}") for name in _IN_LLVM},
    np.fmax: lambda a, b: a.where((a >= b) | b.differs(b), b),
    np.fmin: lambda a, b: a.where((a <= b) | b.differs(b), b),
    np.sign: lambda x: x.like(1).where(x > 0, x.like(-1).where(x < 0, _absolute(x))),
    np.isfinite: lambda x: _absolute(x) < math.inf,
    np.isinf: lambda x: _absolute(x).equals(math.inf),
}
# These take dozens of instructions each.
LONG: dict[Any, Function] = {
    getattr(np, each.__name__): each for each in (exp, expm1, log, log1p, logaddexp, sinh, cosh, tanh, arcsinh, arctanh)
}
# These take one number at a time, so on more than a few NumPy is quicker.
ONE_AT_A_TIME = {
    getattr(np, name): _from_the_c_library(name)
    for name in ("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "log2", "log10", "hypot", "pow")
}
_FEW = 128
_FOR_FLOATS |= _FOR_ALL_TYPES | LONG | ONE_AT_A_TIME
_ufunc_loop = functools.cache(machine.ufunc_loop)  # Kernels hold their addresses, so these must stay.


def our_form(function: Any, dtype: np.dtype[Any]) -> Any:
    """What writes the code for a function of operands of this dtype, or None if we have none."""
    return (_FOR_FLOATS if dtype in FLOATS else _FOR_ALL_TYPES).get(function)


def applied(function: Any, operands: Sequence[Value], count: int) -> Value:
    """A function of values, of which `count` lanes are in use. Any other ufunc runs the code that NumPy would."""
    if form := our_form(function, operands[-1].dtype):
        return form(*operands)  # type: ignore[no-any-return]
    loop: Any = _ufunc_loop(function, operands[-1].dtype)
    return operands[0].code.call_ufunc_loop(loop.addresses, loop.dtype, count, *operands)


def is_worth_a_kernel(ufunc: np.ufunc, dtypes: Sequence[np.dtype[Any]], size: int) -> bool:
    """`dtypes` are those that NumPy casts the operands to."""
    if len(set(dtypes)) > 1 or not (dtypes[0] in FLOATS or dtypes[0].kind in "biu"):
        return False
    if our_form(ufunc, dtypes[0]):
        return size <= _FEW or ufunc not in ONE_AT_A_TIME
    return size <= _FEW and _ufunc_loop(ufunc, dtypes[0]) is not None


def identity(ufunc: np.ufunc, dtype: np.dtype[Any]) -> Any:
    """The value that changes nothing when a reduction takes it in."""
    if ufunc.identity is not None:
        return ufunc.identity
    low, high = (-math.inf, math.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return low if ufunc is np.maximum else high
