"""Rules for the ufuncs of scipy.special. This file is imported only when one of them meets a Tensor."""

import math
from typing import Any

import numpy as np
from scipy import special

from minigrad.arrays import Array, Function
from minigrad.ops.elementwise import cast, unregistered_ufunc_op
from minigrad.ops.op import Op, op
from minigrad.ops.operand import plain

OPS: dict[Any, Op] = {}

_ERF_SLOPE, _ROOT_HALF = 2 / math.sqrt(math.pi), math.sqrt(0.5)


def _rules(ufunc: np.ufunc, *rules: Function) -> None:
    OPS[ufunc] = unregistered_ufunc_op(ufunc, *rules)


@op(broadcasts=True)
def polygamma(n: Array, x: Array) -> Array:
    """The nth derivative of psi, for n from 1 up."""
    return cast((-1.0) ** (n + 1) * special.gamma(n + 1.0) * special.zeta(n + 1.0, x), np.result_type(x.dtype, 1.0))


polygamma.defvjp(None, lambda g, out, n, x: g * polygamma(n + 1, x))


def _log_beta_slope(a: Array, b: Array, out: Array) -> Array:
    a, b = cast(a, np.dtype(float)), cast(b, np.dtype(float))  # For a large a, the two terms nearly cancel.
    return cast(special.psi(a) - special.psi(a + b), out.dtype)


_rules(special.gamma, lambda g, out, x: g * out * special.psi(x))
_rules(special.gammaln, lambda g, out, x: g * special.psi(x))
_rules(special.psi, lambda g, out, x: g * polygamma(1, x))
_rules(
    special.betaln,
    lambda g, out, a, b: g * _log_beta_slope(a, b, out),
    lambda g, out, a, b: g * _log_beta_slope(b, a, out),
)
_rules(
    special.beta,
    lambda g, out, a, b: g * out * _log_beta_slope(a, b, out),
    lambda g, out, a, b: g * out * _log_beta_slope(b, a, out),
)


@op
def hazard(x: Array) -> Array:
    """The normal density over its distribution function. Far to the left both underflow, but this does not."""
    return (_ERF_SLOPE * _ROOT_HALF) / special.erfcx(x * -_ROOT_HALF)


def _hazard_rule(g: Array, out: Array, x: Array) -> Array:
    """Far to the left x + out loses its digits. There it is the continued fraction 1 / (t + 2 / (t + ...)), t = -x."""
    is_far = plain(x) < -10
    fraction = t = np.where(is_far, -x, 10)
    for n in range(16, 1, -1):
        fraction = t + n / fraction
    return -g * out * np.where(is_far, 1 / fraction, x + out)


hazard.defvjp(_hazard_rule)

_rules(special.erf, lambda g, out, x: g * np.exp(-x * x) * _ERF_SLOPE)
_rules(special.erfc, lambda g, out, x: g * np.exp(-x * x) * -_ERF_SLOPE)
_rules(special.erfinv, lambda g, out, x: g * np.exp(out * out) / _ERF_SLOPE)
_rules(special.erfcinv, lambda g, out, x: g * np.exp(out * out) / -_ERF_SLOPE)
_rules(special.ndtr, lambda g, out, x: g * np.exp(x * x * -0.5) / math.sqrt(2 * math.pi))
_rules(special.log_ndtr, lambda g, out, x: g * hazard(x))
_rules(special.expit, lambda g, out, x: g * out * special.expit(-x))  # 1 - out would lose the right tail.
_rules(special.logit, lambda g, out, x: g / (x * (1 - x)))


def _over(x: Array, y: Array) -> Array:
    """x / y, where 0 / 0 is 0, as x log y is 0 all along x = 0."""
    return x / (y + ((plain(x) == 0) & (plain(y) == 0)))


_rules(special.xlogy, lambda g, out, x, y: g * np.log(cast(y, out.dtype)), lambda g, out, x, y: g * _over(x, y))
_rules(special.xlog1py, lambda g, out, x, y: g * np.log1p(cast(y, out.dtype)), lambda g, out, x, y: g * _over(x, 1 + y))


@op
def bessel(x: Array, *, order: int, is_modified: bool) -> Array:
    return cast((special.iv if is_modified else special.jv)(order, x), x.dtype)


def _bessel_rule(g: Array, out: Array, x: Array, *, order: int, is_modified: bool) -> Array:
    """This form has no division by x, and so holds at 0."""
    below, above = (bessel(x, order=order + step, is_modified=is_modified) for step in (-1, 1))
    return g * (below + above if is_modified else below - above) / 2


bessel.defvjp(_bessel_rule)

_rules(special.j0, lambda g, out, x: -g * special.j1(x))
_rules(special.i0, lambda g, out, x: g * special.i1(x))
_rules(special.j1, lambda g, out, x: _bessel_rule(g, out, x, order=1, is_modified=False))
_rules(special.i1, lambda g, out, x: _bessel_rule(g, out, x, order=1, is_modified=True))
