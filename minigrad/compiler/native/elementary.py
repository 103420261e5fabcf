"""exp and tanh as straight-line code that vectorises. numba's own call the C library once per element."""

import math
from typing import Any

import numpy as np
from llvmlite import ir

_LN2_HIGH = 0.693145751953125  # Few enough bits that a whole multiple of it is exact.
_LN2_LOW = 1.4286068203094172321e-6


def _fused(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return builder.fadd(builder.fmul(a, b, flags=["contract"]), c, flags=["contract"])


def _clamped(builder: Any, x: Any, limit: float) -> Any:
    """A NaN fails both comparisons, and so stays."""
    x = builder.select(builder.fcmp_ordered(">", x, x.type(limit)), x.type(limit), x)
    return builder.select(builder.fcmp_ordered("<", x, x.type(-limit)), x.type(-limit), x)


def _split(builder: Any, x: Any, info: Any) -> tuple[Any, Any]:
    """(k, e^r - 1), where x = k ln 2 + r. With |r| at most 0.35, a short Taylor series is exact to rounding."""
    real, whole = x.type, ir.IntType(info.bits)
    shifter = real(1.5 * 2.0**info.nmant)  # Adding this rounds to a whole number, and leaves it in the low bits.
    shifted = _fused(builder, x, real(1 / math.log(2)), shifter)
    k = builder.fsub(shifted, shifter)
    r = _fused(builder, k, real(-_LN2_LOW), _fused(builder, k, real(-_LN2_HIGH), x))
    series = real(0)
    for power in range(7 if info.bits == 32 else 13, 1, -1):
        series = _fused(builder, series, r, real(1 / math.factorial(power)))
    k = builder.sub(builder.bitcast(shifted, whole), builder.bitcast(shifter, whole))
    return k, _fused(builder, series, builder.fmul(r, r), r)


def _power_of_two(builder: Any, k: Any, real: Any, info: Any) -> Any:
    return builder.bitcast(builder.shl(builder.add(k, k.type(info.maxexp - 1)), k.type(info.nmant)), real)


def exp(builder: Any, x: Any, dtype: Any) -> Any:
    info = np.finfo(dtype)
    k, rest = _split(builder, _clamped(builder, x, 0.9 * info.maxexp), info)
    # In two factors, so that the result overflows and underflows where it should.
    half = builder.ashr(k, k.type(1))
    first, second = (_power_of_two(builder, each, x.type, info) for each in (half, builder.sub(k, half)))
    return builder.fmul(_fused(builder, rest, first, first), second)


def tanh(builder: Any, x: Any, dtype: Any) -> Any:
    """m / (m + 2) for m = e^2x - 1, which keeps its digits near 0."""
    info = np.finfo(dtype)
    k, rest = _split(builder, _clamped(builder, builder.fadd(x, x), 40.0), info)
    scale = _power_of_two(builder, k, x.type, info)
    m = _fused(builder, rest, scale, builder.fsub(scale, x.type(1)))
    return builder.fdiv(m, builder.fadd(m, x.type(2)))


FORMS: dict[Any, Any] = {np.exp: exp, np.tanh: tanh}
