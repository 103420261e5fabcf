"""Between complex and real values.

The gradient that reaches z = x + iy is ∂loss/∂x - i ∂loss/∂y. With that sign, a function that has a complex
derivative keeps its usual rule, g * f′(z), and a real input takes the real part of what it is sent.
"""

import math

import numpy as np

from minigrad.arrays import Array
from minigrad.ops.elementwise import direction, off_the_corner, one_for_zero, ufunc_op
from minigrad.ops.op import op
from minigrad.ops.registry import implements


@op(complex=True, views=True)
def real(z: Array) -> Array:
    return np.real(z)


@op(complex=True, views=True)
def imag(z: Array) -> Array:
    return np.imag(z)


real.defvjp(lambda g, out, z: g)
imag.defvjp(lambda g, out, z: g * -1j)
conjugate = ufunc_op(np.conjugate, lambda g, out, z: np.conjugate(g), complex=True)


@implements(np.real)
def _real(val: Array) -> Array:
    return real(val) if val.dtype.kind == "c" else val


@implements(np.imag)
def _imag(val: Array) -> Array:
    return imag(val)


def _absolute_rule(g: Array, out: Array, z: Array) -> Array:
    if z.dtype.kind == "c":
        return g * np.conjugate(direction(z, out, "abs"))
    return g * np.sign(off_the_corner(z, out, name="abs"))


absolute = ufunc_op(np.absolute, _absolute_rule, complex=True)
fabs = ufunc_op(np.fabs, _absolute_rule)


@op(complex=True)
def angle(z: Array) -> Array:
    return np.arctan2(np.imag(z), np.real(z))


# The angle is the imaginary part of log z. At 0 it jumps, and the gradient is 0, as for arctan2.
angle.defvjp(lambda g, out, z: g * -1j * (z != 0) / one_for_zero(z))


@implements(np.angle)
def _angle(z: Array, deg: bool = False) -> Array:
    return angle(z) * (180 / math.pi) if deg else angle(z)
