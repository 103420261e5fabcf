"""Ops that work on each element alone."""

import functools
import math
import operator
from typing import Any

import numpy as np

from minigrad.arrays import FLOATS, Array, Function
from minigrad.errors import KinkError, ShapeError, UnsupportedError
from minigrad.ops.op import Op, op
from minigrad.ops.operand import as_operand, plain
from minigrad.ops.registry import implements, register
from minigrad.ops.stand_in import holds


def unregistered_ufunc_op(ufunc: np.ufunc, *rules: Function | None, complex: bool = False) -> Op:
    declared = op(broadcasts=ufunc.nin > 1, complex=complex)(ufunc)
    declared.forward, declared.built_in = ufunc, True
    declared.defvjp(*rules)
    return declared


def ufunc_op(ufunc: np.ufunc, *rules: Function | None, forward: Function | None = None, complex: bool = False) -> Op:
    """Our op for a ufunc. An operator as `forward` is ten times quicker than the ufunc on scalars."""
    declared = unregistered_ufunc_op(ufunc, *rules, complex=complex)
    declared.forward = forward or ufunc
    register(ufunc, declared)
    return declared


# For a function with a complex derivative, the real rule is right for complex values too.
analytic_op = functools.partial(ufunc_op, complex=True)


@op(complex=True)
def astype(x: Array, *, dtype: Any) -> Array:
    return x.astype(dtype)


astype.defvjp(lambda g, out, x, *, dtype: g)  # The engine gives each gradient its input's dtype.


def cast(x: Array, dtype: Any) -> Array:
    """`x` in the given dtype. Rules use it wherever NumPy would promote float32."""
    if type(x) in (int, float, bool, complex):
        return dtype.type(x)
    return x if x.dtype == dtype else x.astype(dtype)


@op(broadcasts=True, complex=True)
def keep(x: Array, mask: Array) -> Array:
    """`x` where `mask` is true and 0 elsewhere, even where `x` is infinite or NaN."""
    if x.size < 400 or x.dtype not in FLOATS:
        return np.where(mask, x, x.dtype.type(0))
    # Multiplying the bit patterns is as exact as np.where, and has no branch to mispredict: 7× on a large ReLU.
    return (x.view(f"i{x.itemsize}") * mask).view(x.dtype)


keep.defvjp(lambda g, out, x, mask: keep(g, mask), None)


@op
def sigmoid(x: Array) -> Array:
    """1 / (1 + exp(-x)), in a form that cannot overflow."""
    odds = np.exp(np.minimum(x, 40))  # By 40 the result has rounded to 1.
    return odds / (1 + odds)


sigmoid.defvjp(lambda g, out, x: g * out * (1 - out))


@op(complex=True)
def tanh_slope(g: Array, y: Array) -> Array:
    """The rule for y = tanh(x). As one op and not three, it saves 14% of a step that takes second derivatives."""
    return (1 - y * y) * g


@op(complex=True)
def tanh_bend(h: Array, g: Array, y: Array) -> Array:
    """The rule for `tanh_slope`'s y."""
    return h * g * y * -2


def _tanh_bend_rule(k: Array, out: Array, h: Array, g: Array, y: Array) -> tuple[Array, ...]:
    k = k * -2
    scaled = k * y
    return scaled * g, scaled * h, k * h * g


tanh_slope.defvjp(lambda h, out, g, y: tanh_slope(h, y), lambda h, out, g, y: tanh_bend(h, g, y))
tanh_bend.defvjp_joint(_tanh_bend_rule)


@op(complex=True)
def off_the_corner(x: Array, size: Array, *, name: str) -> Array:
    """`x` itself, for use in the rule of an op that has a corner where `size` is 0.

    That rule gives 0 at the corner, which is a fair choice. Differentiating the choice would give a wrong number.
    """
    return x


def _off_the_corner_rule(g: Array, out: Array, x: Array, size: Array, *, name: str) -> Array:
    if not holds(plain(size) != 0):
        raise KinkError(
            f"{name} has a corner at 0, so no second derivative passes through it there. If it is squared afterwards, "
            "write the square directly, as np.sum(r**2) or np.var(x). Otherwise keep its input away from 0."
        )
    return g


off_the_corner.defvjp(_off_the_corner_rule, None)


add = analytic_op(np.add, lambda g, out, x, y: g, lambda g, out, x, y: g, forward=operator.add)
subtract = analytic_op(np.subtract, lambda g, out, x, y: g, lambda g, out, x, y: -g, forward=operator.sub)
multiply = analytic_op(np.multiply, lambda g, out, x, y: g * y, lambda g, out, x, y: g * x, forward=operator.mul)
# Dividing by y * y instead would underflow for a tiny y.
divide = analytic_op(
    np.divide, lambda g, out, x, y: g / y, lambda g, out, x, y: -(g * out / y), forward=operator.truediv
)
remainder = ufunc_op(np.remainder, lambda g, out, x, y: g, lambda g, out, x, y: -g * (x // y))
negative = analytic_op(np.negative, lambda g, out, x: -g, forward=operator.neg)
positive = analytic_op(np.positive, lambda g, out, x: g)
square = analytic_op(np.square, lambda g, out, x: g * x * 2)
sqrt = analytic_op(np.sqrt, lambda g, out, x: g / (2 * out))
reciprocal = analytic_op(np.reciprocal, lambda g, out, x: -(g * out * out))

exp = analytic_op(np.exp, lambda g, out, x: g * out)
exp2 = analytic_op(np.exp2, lambda g, out, x: g * out * math.log(2))
expm1 = analytic_op(np.expm1, lambda g, out, x: g * np.exp(x))
log = analytic_op(np.log, lambda g, out, x: g / x)
log1p = analytic_op(np.log1p, lambda g, out, x: g / (1 + x))
log2 = analytic_op(np.log2, lambda g, out, x: g / (x * math.log(2)))
log10 = analytic_op(np.log10, lambda g, out, x: g / (x * math.log(10)))

sin = analytic_op(np.sin, lambda g, out, x: g * np.cos(x))
cos = analytic_op(np.cos, lambda g, out, x: -(g * np.sin(x)))
tan = analytic_op(np.tan, lambda g, out, x: g * (1 + out * out))
arcsin = ufunc_op(np.arcsin, lambda g, out, x: g / np.sqrt((1 - x) * (1 + x)))
arccos = ufunc_op(np.arccos, lambda g, out, x: -(g / np.sqrt((1 - x) * (1 + x))))
arctan = ufunc_op(np.arctan, lambda g, out, x: g / (1 + x * x))
sinh = analytic_op(np.sinh, lambda g, out, x: g * np.cosh(x))
cosh = analytic_op(np.cosh, lambda g, out, x: g * np.sinh(x))
tanh = analytic_op(np.tanh, lambda g, out, x: tanh_slope(g, out))
arcsinh = ufunc_op(np.arcsinh, lambda g, out, x: g / np.cosh(out))
arccosh = ufunc_op(np.arccosh, lambda g, out, x: g / np.sinh(out))
arctanh = ufunc_op(np.arctanh, lambda g, out, x: g / ((1 - x) * (1 + x)))
deg2rad, radians = (ufunc_op(f, lambda g, out, x: np.deg2rad(g)) for f in (np.deg2rad, np.radians))
rad2deg, degrees = (ufunc_op(f, lambda g, out, x: np.rad2deg(g)) for f in (np.rad2deg, np.degrees))


def _flat(g: Array, out: Array, *inputs: Array, **settings: Any) -> Array:
    return np.zeros(g.shape, g.dtype)


sign, floor, ceil, trunc, rint = (ufunc_op(f, _flat) for f in (np.sign, np.floor, np.ceil, np.trunc, np.rint))
floor_divide = ufunc_op(np.floor_divide, _flat, _flat)


@op
def rounded(x: Array, *, decimals: int) -> Array:
    return x.round(decimals)


rounded.defvjp(_flat)


@implements(np.round, np.around)
def _round(a: Array, decimals: int = 0) -> Array:
    return rounded(a, decimals=decimals)


def one_for_zero(x: Array) -> Array:
    """`x` with 1 in place of 0: a safe divisor, for a numerator that is 0 there too."""
    return x + (plain(x) == 0)


def _power_base_rule(g: Array, out: Array, x: Array, y: Array) -> Array:
    if type(y) in (int, float):
        return g * 0 if y == 0 else g * y * (x if y == 2 else x ** (y - 1))
    y = cast(y, out.dtype)
    # x**0 is flat at x = 0, where the formula would give 0 * inf.
    return g * y * x ** (y - 1 + ((plain(x) == 0) & (plain(y) == 0)))


power = analytic_op(
    np.power,
    _power_base_rule,
    lambda g, out, x, y: g * out * np.log(one_for_zero(cast(x, out.dtype))),
    forward=operator.pow,
)


def direction(x: Array, size: Array, name: str) -> Array:
    """x / size, which is the slope of a length, and 0 at its corner."""
    return off_the_corner(x, size, name=name) / one_for_zero(size)


hypot = ufunc_op(
    np.hypot, lambda g, out, x, y: g * direction(x, out, "hypot"), lambda g, out, x, y: g * direction(y, out, "hypot")
)


def _arctan2_rule(g: Array, out: Array, y: Array, x: Array) -> tuple[Array, Array]:
    scale = one_for_zero(abs(plain(x)) + abs(plain(y)))  # Keeps the squares in range, and cancels out.
    x, y = x / scale, y / scale
    g = g / (one_for_zero(x * x + y * y) * scale)
    return g * x, -(g * y)


arctan2 = ufunc_op(np.arctan2)
arctan2.defvjp_joint(_arctan2_rule)


def _logaddexp_rule(g: Array, out: Array, x: Array, y: Array, log_of_base: float = 1.0) -> tuple[Array, Array]:
    defined = plain(out) != -np.inf  # Two impossible events share the gradient, rather than make it NaN.
    gap = (keep(cast(x, out.dtype), defined) - keep(cast(y, out.dtype), defined)) * log_of_base
    return g * sigmoid(gap), g * sigmoid(-gap)


logaddexp, logaddexp2 = ufunc_op(np.logaddexp), ufunc_op(np.logaddexp2)
logaddexp.defvjp_joint(_logaddexp_rule)
logaddexp2.defvjp_joint(lambda g, out, x, y: _logaddexp_rule(g, out, x, y, math.log(2)))


def _if_greater(g: Array, x: Array, y: Array) -> Array:
    """All of `g` where x > y, and half where they tie."""
    x, y = plain(x), plain(y)
    return keep(g, x >= y) / ((x == y) + np.int8(1))


maximum = ufunc_op(np.maximum)
minimum = ufunc_op(np.minimum)
maximum.defvjp(lambda g, out, x, y: _if_greater(g, x, y), lambda g, out, x, y: _if_greater(g, y, x))
minimum.defvjp(lambda g, out, x, y: _if_greater(g, y, x), lambda g, out, x, y: _if_greater(g, x, y))


def _if_chosen(g: Array, out: Array, x: Array, y: Array) -> Array:
    """All of `g` where the result is x, and half where it is both."""
    return keep(g, plain(x) == plain(out)) / ((plain(x) == plain(y)) + np.int8(1))


fmax, fmin = (ufunc_op(f, _if_chosen, lambda g, out, x, y: _if_chosen(g, out, y, x)) for f in (np.fmax, np.fmin))


@op(broadcasts=True)
def clip(x: Array, low: Array, high: Array) -> Array:
    return np.clip(x, low, high)


def _at_most(a: Array, b: Array) -> Array:
    """a <= b, where None is no bound."""
    return np.True_ if a is None or b is None else np.less_equal(plain(a), plain(b))


clip.defvjp(
    lambda g, out, x, low, high: keep(g, _at_most(low, x) & _at_most(x, high)),
    lambda g, out, x, low, high: keep(g, ~_at_most(low, x) & _at_most(low, high)),
    lambda g, out, x, low, high: keep(g, ~(_at_most(x, high) & _at_most(low, high))),
)


@implements(np.clip)
def _clip(a: Array, a_min: Array = None, a_max: Array = None, *, min: Array = None, max: Array = None) -> Array:
    return clip(a, min if a_min is None else a_min, max if a_max is None else a_max)


@op(broadcasts=True, selects=True, complex=True)
def where(condition: Array, x: Array, y: Array) -> Array:
    return np.where(condition, x, y)


where.defvjp(
    None,
    lambda g, out, condition, x, y: keep(g, condition),
    lambda g, out, condition, x, y: keep(g, np.logical_not(condition)),
)


@implements(np.where)
def _where(condition: Array, *branches: Array) -> Array:
    condition = plain(as_operand(condition))
    if not branches:
        return np.nonzero(condition)
    return where(cast(condition, np.dtype(bool)), *branches)


@implements(np.select)
def _select(condlist: Any, choicelist: Any, default: Array = 0) -> Array:
    if not len(condlist) or len(condlist) != len(choicelist):
        raise ShapeError(f"np.select needs a choice for each condition, but got {len(choicelist)} for {len(condlist)}.")
    for condition, choice in reversed(list(zip(condlist, choicelist))):
        default = _where(condition, as_operand(choice), as_operand(default))
    return default


@implements(np.astype)
def _astype(x: Array, dtype: Any, *, copy: bool = True) -> Array:
    if np.dtype(dtype).kind not in "biufc":
        raise UnsupportedError(f"A Tensor holds numbers, not {np.dtype(dtype)}. Convert t.numpy() instead.")
    return x if not copy and x.dtype == dtype else astype(x, dtype=dtype)
