"""Square matrices: solving, inverses, determinants, powers and Cholesky's factor."""

import operator
from typing import Any, NamedTuple

import numpy as np

from minigrad.arrays import Array
from minigrad.errors import ShapeError
from minigrad.ops.elementwise import keep
from minigrad.ops.linalg import product
from minigrad.ops.op import op
from minigrad.ops.operand import as_array, plain
from minigrad.ops.reduce import product_of_others
from minigrad.ops.registry import implements


@op(broadcasts=True, complex=True)
def solve(a: Array, b: Array) -> Array:
    return np.linalg.solve(a, b)


def _solve_rule(g: Array, out: Array, a: Array, b: Array) -> tuple[Array, Array]:
    # Pivoting compares the rows of a.mT, which are the columns of `a`. So first take out their units.
    units = np.maximum.reduce(abs(plain(a)), -2, keepdims=True, initial=0).mT
    for_b = solve(a.mT / units, g / units)
    return product(-for_b, out.mT), for_b


solve.defvjp_joint(_solve_rule)


@implements(np.linalg.solve)
def _solve(a: Array, b: Array) -> Array:
    b = as_array(b)
    return solve(a, b[:, None])[..., 0] if b.ndim == 1 else solve(a, b)


@op(numpy=np.linalg.inv, complex=True)
def inv(a: Array) -> Array:
    return np.linalg.inv(a)


inv.defvjp(lambda g, out, a: -(out.mT @ g @ out.mT))


@op
def slogdet(a: Array) -> tuple[Array, ...]:
    return tuple(np.linalg.slogdet(a))


slogdet.defvjp(lambda g, out, a: g.parts[1][..., None, None] * inv(a).mT)  # The sign is detached, below.


class SlogdetResult(NamedTuple):
    sign: Any
    logabsdet: Any


@implements(np.linalg.slogdet)
def _slogdet(a: Array) -> SlogdetResult:
    sign, logarithm = slogdet(a)
    return SlogdetResult(sign.detach(), logarithm)


@op(numpy=np.linalg.det)
def det(a: Array) -> Array:
    return np.linalg.det(a)


@op
def cofactors(a: Array) -> Array:
    """The slope of the determinant. It is det(a) times the transposed inverse, where there is one."""
    a = np.asarray(a)
    with np.errstate(all="ignore"):
        determinant = np.linalg.det(a)[..., None, None]
        if np.all(abs(determinant) >= np.finfo(a.dtype).tiny) and np.isfinite(found := determinant * inv(a).mT).all():
            return found
    # An SVD is accurate only beside the largest element, so first bring each row and column to a size near 1.
    is_finite = np.isfinite(a).all((-2, -1), keepdims=True)
    a, exponents = np.where(is_finite, a, 0), 0
    for axis in (-1, -2):
        largest = abs(a).max(axis, keepdims=True)
        own = np.where(largest > 0, np.frexp(largest)[1], -10_000)  # A row of zeros makes all the others' cofactors 0.
        a, exponents = np.ldexp(a, -own), exponents + own.sum((-2, -1), keepdims=True) - own
    u, sizes, vh = np.linalg.svd(a)
    others = np.moveaxis(product_of_others(np.moveaxis(sizes, -1, 0)), 0, -1)
    scaled = np.sign(np.linalg.det(u @ vh))[..., None, None] * (u * others[..., None, :]) @ vh
    return np.where(is_finite, np.ldexp(scaled, exponents), np.nan)


def _cofactors_rule(g: Array, out: Array, a: Array) -> Array:
    """The determinant is linear in each row, so put each row of g in turn in place of that of `a`."""
    is_the_row = np.eye(a.shape[-1], dtype=bool)[:, :, None]
    changed = np.where(is_the_row, g[..., None, :, :], a[..., None, :, :])
    return np.sum(keep(cofactors(changed), ~is_the_row), -3)


det.defvjp(lambda g, out, a: g[..., None, None] * cofactors(a))
cofactors.defvjp(_cofactors_rule)


@implements(np.linalg.matrix_power)
def _matrix_power(a: Array, n: int) -> Array:
    """By repeated squaring."""
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise ShapeError(f"matrix_power takes square matrices, but got shape {a.shape}.")
    if (n := operator.index(n)) < 0:
        return _matrix_power(inv(a), -n)
    if n < 2:
        return a if n else np.where(np.eye(a.shape[-1], dtype=bool), a.dtype.type(1), keep(a, False))
    half = _matrix_power(a, n // 2)
    return half @ half @ a if n % 2 else half @ half


def into_lower_triangle(g: Array) -> Array:
    """NumPy reads a symmetric matrix from one triangle, so that is where its whole gradient goes."""
    return (g + g.mT) * _lower_half(g)


def _lower_half(like: Array) -> Array:
    return np.tri(like.shape[-1], dtype=like.dtype) - np.eye(like.shape[-1], dtype=like.dtype) / 2


def solve_upper(upper: Array, b: Array, halvings: int = 3) -> Array:
    """NumPy has no triangular solve. By halves, most of the work is in matrix products."""
    if (half := upper.shape[-1] // 2) < 16 or not halvings:
        return inv(upper) @ b
    last = solve_upper(upper[..., half:, half:], b[..., half:, :], halvings - 1)
    rest = b[..., :half, :] - upper[..., :half, half:] @ last
    return np.concatenate([solve_upper(upper[..., :half, :half], rest, halvings - 1), last], -2)


@op
def cholesky(a: Array) -> Array:
    return np.linalg.cholesky(a)


def _cholesky_rule(g: Array, out: Array, a: Array) -> Array:
    upper = out.mT
    return into_lower_triangle(solve_upper(upper, solve_upper(upper, (upper @ g) * _lower_half(out)).mT))


cholesky.defvjp(_cholesky_rule)


@implements(np.linalg.cholesky)
def _cholesky(a: Array, *, upper: bool = False) -> Array:
    return cholesky(a.mT).mT if upper else cholesky(a)
