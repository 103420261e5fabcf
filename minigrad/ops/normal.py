"""The standard normal distribution function, which exact GELU needs and NumPy lacks."""

import functools
import math

import numpy as np

from minigrad.arrays import Array
from minigrad.ops.op import op

# The tail beyond z is exp(-z²/2) times a smooth function of t = 1 / (z + _SHIFT). A polynomial of these
# degrees matches that function to the precision of each dtype, out to where the tail underflows.
_SHIFT = 4.0
_DEGREE_AND_REACH = {4: (9, 14.0), 8: (22, 37.0)}


@functools.cache
def _tail_polynomial(itemsize: int) -> tuple[float, float, list[float]]:
    """(offset, scale, coefficients): the polynomial is in u = offset + scale * t, highest power first."""
    degree, reach = _DEGREE_AND_REACH[itemsize]

    def scaled_tail(ts: Array) -> Array:
        halves = [(1 / t - _SHIFT) / math.sqrt(2) for t in ts]
        return np.array([math.erfc(h) * math.exp(h * h) / 2 for h in halves])

    fit = np.polynomial.Chebyshev.interpolate(scaled_tail, degree, [1 / (reach + _SHIFT), 1 / _SHIFT])
    offset, scale = fit.mapparms()
    return float(offset), float(scale), np.polynomial.chebyshev.cheb2poly(fit.coef)[::-1].tolist()


@op
def normal_cdf(x: Array) -> Array:
    """Φ(x), the probability that a standard normal variable is below x."""
    offset, scale, coefficients = _tail_polynomial(x.dtype.itemsize)
    z = np.minimum(abs(x), 40.0)
    u = scale / (z + _SHIFT) + offset
    tail = u * coefficients[0]
    for coefficient in coefficients[1:-1]:
        tail += coefficient
        tail *= u
    tail = (tail + coefficients[-1]) * np.exp(z * z * -0.5)
    return abs((x > 0) - tail)


normal_cdf.defvjp(lambda g, out, x: g * np.exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi)))
