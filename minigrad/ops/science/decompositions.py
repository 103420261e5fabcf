"""Eigenvalues, singular values, QR, and the least-squares solutions that come from them."""

from collections import namedtuple
from typing import Any

import numpy as np

from minigrad.arrays import Array
from minigrad.errors import KinkError, SettingError, ShapeError, UnsupportedError
from minigrad.ops.elementwise import cast, keep, one_for_zero
from minigrad.ops.index import diagonal
from minigrad.ops.op import op
from minigrad.ops.operand import as_array, plain
from minigrad.ops.outputs import Outputs
from minigrad.ops.registry import implements
from minigrad.ops.science.matrices import into_lower_triangle, solve_upper
from minigrad.ops.stand_in import every_value, holds

EighResult = namedtuple("EighResult", ["eigenvalues", "eigenvectors"])
SVDResult = namedtuple("SVDResult", ["U", "S", "Vh"])
QRResult = namedtuple("QRResult", ["Q", "R"])

_PICK = "If you need only the others, index them straight from the result, as in vectors[:, -1]."


def _rounding(values: Array) -> Array:
    """How far rounding can move values that were computed together, along the last axis."""
    largest = np.maximum.reduce(abs(plain(values)), -1, keepdims=True, initial=0)
    return largest * (8 * values.shape[-1] ** 0.5 * float(np.finfo(values.dtype).eps))


def _inverse_gaps(values: Array, is_used: Array, what: str) -> Array:
    """1 / (values[j] - values[i]) at (i, j). It is 0 on the diagonal, and for a tie whose vectors are not used."""
    gaps, is_diagonal = values[..., None, :] - values[..., None], np.eye(values.shape[-1], dtype=bool)
    # A gap divides a difference that has lost digits. At a few hundred times the values' last digit, two are left.
    smallest = _rounding(values) + abs(plain(values)) * (512 * float(np.finfo(values.dtype).eps))
    is_apart = abs(plain(gaps)) > smallest[..., None, :]
    if not holds(is_apart | is_diagonal | ~is_used[..., None, :]):
        raise KinkError(
            f"Some {what}s are repeated, or too close for {values.dtype}, so their vectors are not unique. No gradient "
            f"can pass through those vectors, nor a second derivative through any. {_PICK}"
        )
    return is_apart / np.where(is_apart, gaps, 1)


@op
def eigh(a: Array, *, triangle: Any) -> tuple[Array, ...]:
    return tuple(np.linalg.eigh(a, triangle))


def _eigh_rule(g: Outputs, out: Any, a: Array, *, triangle: str) -> Array:
    values, vectors = out
    turned = vectors * g.parts[0][..., None, :] if 0 in g.parts else 0
    if 1 in g.parts:
        mixing = _inverse_gaps(values, np.any(g.used(1, vectors), -2), "eigenvalue")
        turned = turned + vectors @ (mixing * (vectors.mT @ g.parts[1]))
    lower = into_lower_triangle(turned @ vectors.mT)
    return lower if triangle == "L" else lower.mT


eigh.defvjp(_eigh_rule)


@implements(np.linalg.eigh)
def _eigh(a: Array, UPLO: str = "L") -> EighResult:
    if UPLO.upper() not in ("L", "U"):
        raise SettingError(f'UPLO must be "L" or "U", but it is {UPLO!r}.')
    return EighResult(*eigh(a, triangle=UPLO.upper()))


@implements(np.linalg.eigvalsh)
def _eigvalsh(a: Array, UPLO: str = "L") -> Array:
    return _eigh(a, UPLO).eigenvalues


@op
def svd(a: Array, *, full_matrices: bool) -> tuple[Array, ...]:
    return tuple(np.linalg.svd(a, full_matrices))


def _svd_rule(g: Outputs, out: Any, a: Array, *, full_matrices: bool) -> Array:
    count = min(a.shape[-2:])
    u, sizes, vh = out[0][..., :count], out[1], out[2][..., :count, :]
    total = (u * g.parts[1][..., None, :]) @ vh if 1 in g.parts else 0
    if g.parts.keys() == {1}:
        return total
    used_left, used_right = np.any(g.used(0, out[0]), -2), np.any(g.used(2, out[2]), -1)
    if not (holds(~used_left[..., count:]) and holds(~used_right[..., count:])):
        raise KinkError(
            "The vectors that fill out a full SVD are not unique, so they have no gradient. Pass full_matrices=False."
        )
    is_used, is_positive = used_left[..., :count] | used_right[..., :count], plain(sizes) > _rounding(sizes)
    if not holds(is_positive | ~is_used):
        raise KinkError(
            "A singular value is 0, so its vectors are not unique. No gradient can pass through those vectors, "
            f"nor a second derivative through any. {_PICK}"
        )
    row, column = sizes[..., None, :], sizes[..., None]
    mixing = _inverse_gaps(sizes, is_used, "singular value") * (row / one_for_zero(row + column))

    def through(u: Array, g_u: Array, vh: Array) -> Array:
        """The left vectors turn among themselves. If they do not span the whole space, they also leave their span."""
        inside = u.mT @ g_u
        turned = u @ (mixing * (inside - inside.mT))
        return (turned if u.shape[-2] == count else turned + (g_u - u @ inside) / one_for_zero(row)) @ vh

    total = total + through(u, g.parts[0][..., :count], vh) if 0 in g.parts else total
    return total + through(vh.mT, g.parts[2].mT[..., :count], u.mT).mT if 2 in g.parts else total


svd.defvjp(_svd_rule)


@implements(np.linalg.svd)
def _svd(a: Array, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False) -> Any:
    if hermitian:
        raise UnsupportedError("np.linalg.svd has no rule for hermitian=True. Leave that out, or use np.linalg.eigh.")
    if not compute_uv:
        return singular_values(a)
    return SVDResult(*svd(a, full_matrices=full_matrices))


@implements(np.linalg.svdvals)
def singular_values(x: Array) -> Array:
    return svd(x, full_matrices=False)[1]


@op
def qr(a: Array, *, mode: Any) -> tuple[Array, ...]:
    return tuple(np.linalg.qr(a, mode))


def _qr_rule(g: Outputs, out: Any, a: Array, *, mode: str) -> Array:
    count = min(a.shape[-2:])
    g_q, g_r = (g.parts.get(i, np.zeros(part.shape, part.dtype)) for i, part in enumerate(out))
    if not holds(~g.used(0, out[0])[..., count:]):
        raise KinkError('The columns that complete Q are not unique, so they have no gradient. Pass mode="reduced".')
    q, g_q, r, g_r = out[0][..., :count], g_q[..., :count], out[1][..., :count, :count], np.triu(g_r[..., :count, :])
    if not holds(abs(diagonal(plain(r), 0, -2, -1)) > _rounding(r.mT)[..., 0]):  # Each beside its own column.
        raise KinkError("The columns of this matrix are not independent, so its QR is not unique and has no gradient.")
    # In a wide matrix, the first columns alone decide Q, and the rest of R is Q.T times the others.
    g_q = g_q + a[..., count:] @ g_r[..., count:].mT
    inside = q.mT @ g_q
    change = inside - g_r[..., :count] @ r.mT
    turned = q @ np.tril(change - change.mT, -1)
    if q.shape[-2] > count:  # Otherwise this term is 0, and solving would magnify its rounding error.
        turned = turned + (g_q - q @ inside)
    return np.concatenate([solve_upper(r, turned.mT).mT + q @ g_r[..., :count], q @ g_r[..., count:]], -1)


qr.defvjp(_qr_rule)


@implements(np.linalg.qr)
def _qr(a: Array, mode: str = "reduced") -> Any:
    if mode not in ("reduced", "complete", "r"):
        raise UnsupportedError(f'np.linalg.qr has no rule for mode={mode!r}. Use "reduced", "complete" or "r".')
    q, r = qr(a, mode="reduced" if mode == "r" else mode)
    return r if mode == "r" else QRResult(q, r)


@op
def outside(x: Array, a: Array, inverse: Array, basis: Array) -> Array:
    """x - a @ inverse @ x: the part of x that the columns of `a` cannot reach. `basis` spans those columns.

    Written that way it would keep a rounding error where it should be 0, and later steps would magnify that.
    """
    spans_everything = np.sum(basis * basis, (-2, -1), keepdims=True) > x.shape[-2] - 0.5  # The sum is the rank.
    for _ in range(2):  # The second time removes what the rounding of the first has left inside the span.
        x = x - basis @ (basis.mT @ x)
    return keep(x, ~spans_everything)


def _outside_rule(g: Array, out: Array, x: Array, a: Array, inverse: Array, basis: Array) -> Array:
    """The inverse and the basis move only as `a` does, so this is their share too."""
    return -(outside(g, a, inverse, basis) @ (inverse @ x).mT + out @ (inverse @ g).mT)


outside.defvjp(lambda g, out, x, *others: outside(g, *others), _outside_rule, None, None)


@op
def pinv(a: Array, u: Array, sizes: Array, vh: Array, *, cutoff: float) -> Array:
    """From the SVD of `a`, with zeros in place of the vectors that the cutoff drops."""
    return np.conjugate(vh.mT @ (u / one_for_zero(sizes)[..., None, :]).mT)


def _pinv_rule(g: Array, out: Array, a: Array, u: Array, sizes: Array, vh: Array, *, cutoff: float) -> Array:
    """It holds while the rank stays the same, and if what the cutoff has dropped is only rounding."""
    sizes, rounding = plain(sizes), 10 * max(a.shape[-2:]) * float(np.finfo(out.dtype).eps)
    if cutoff > rounding and not holds((sizes > cutoff * sizes[..., :1]) | (sizes <= rounding * sizes[..., :1])):
        raise UnsupportedError("rcond drops a singular value that is not 0, and that has no rule. Use np.linalg.svd.")
    outside_columns, outside_rows = outside(g.mT, a, out, u), outside(g, a.mT, out.mT, vh.mT).mT
    return outside_columns @ (out @ out.mT) + out.mT @ (out @ outside_rows - g @ out.mT)


pinv.defvjp(_pinv_rule, None, None, None)


def _inverse_and_sizes(a: Array, cutoff: float) -> tuple[Array, Array]:
    if a.ndim > 1 and a.shape[-2] < a.shape[-1]:  # The order of the rule's products suits a tall matrix.
        inverse, sizes = _inverse_and_sizes(a.mT, cutoff)
        return inverse.mT, sizes
    u, sizes, vh = svd(a, full_matrices=False)
    is_kept = plain(sizes) > cutoff * plain(sizes)[..., :1]
    u, vh = plain(u) * is_kept[..., None, :], plain(vh) * is_kept[..., None]
    return pinv(a, u, plain(sizes), vh, cutoff=cutoff), sizes


def _default_cutoff(a: Array) -> float:
    return max(a.shape[-2:], default=1) * float(np.finfo(a.dtype if a.dtype.kind in "fc" else float).eps)


@implements(np.linalg.pinv)
def _pinv(a: Array, rcond: float | None = None, hermitian: bool = False, *, rtol: float | None = 1e-15) -> Array:
    if hermitian:
        raise UnsupportedError("np.linalg.pinv has no rule for hermitian=True. Leave that out.")
    cutoff = rcond if rcond is not None else _default_cutoff(a) if rtol is None else rtol
    return _inverse_and_sizes(a, float(cutoff))[0]


@implements(np.linalg.lstsq)
def _lstsq(a: Array, b: Array, rcond: float | None = None) -> tuple[Array, ...]:
    """Unlike NumPy's, it takes stacks of matrices too."""
    a, b = as_array(a), as_array(b)
    if a.ndim < 2 or not b.ndim or b.shape[-min(b.ndim, 2)] != a.shape[-2]:
        raise ShapeError(f"lstsq needs a row of b for each row of a, but got shapes {a.shape} and {b.shape}.")
    dtype = np.result_type(a.dtype, b.dtype, 1.0)
    a, b = (cast(each, np.result_type(dtype, np.float64)) for each in (a, b))  # In float32, fits lose their rank.
    cutoff = _default_cutoff(a) if rcond is None else rcond if 0 < rcond < 1 else float(np.finfo(float).eps)
    columns, (inverse, sizes) = b if b.ndim > 1 else b[:, None], _inverse_and_sizes(a, cutoff)
    x = inverse @ columns
    for _ in range(2):  # Each correction is 0 but for rounding, so it needs no gradient.
        x = x + plain(inverse) @ (plain(columns) - plain(a) @ plain(x))
    rank = np.sum(plain(sizes) > cutoff * plain(sizes)[..., :1], -1).astype(np.int32)
    errors, (rows, unknowns), real = a @ x - columns, a.shape[-2:], np.finfo(dtype).dtype
    residuals = cast(np.sum(np.real(errors * np.conjugate(errors)), -2), real)
    # As in NumPy, a fit of lower rank has no residuals. A stack keeps them unless every fit in it has lower rank.
    if rows <= unknowns or (not holds(every_value(rank == unknowns)) and holds(every_value(rank < unknowns))):
        residuals = residuals[..., :0]
    return cast(x if b.ndim > 1 else x[..., 0], dtype), residuals, rank, cast(sizes, real)
