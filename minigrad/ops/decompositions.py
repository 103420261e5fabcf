"""Eigenvalues, singular values, QR, and the least-squares solutions that come from them."""

from collections import namedtuple
from typing import Any

import numpy as np

from minigrad.arrays import Array
from minigrad.errors import KinkError, SettingError, ShapeError, UnsupportedError
from minigrad.ops.elementwise import cast
from minigrad.ops.index import diagonal
from minigrad.ops.matrices import into_lower_triangle, solve_upper
from minigrad.ops.op import op
from minigrad.ops.operand import as_array, plain
from minigrad.ops.registry import implements
from minigrad.ops.stand_in import holds

EighResult = namedtuple("EighResult", ["eigenvalues", "eigenvectors"])
SVDResult = namedtuple("SVDResult", ["U", "S", "Vh"])
QRResult = namedtuple("QRResult", ["Q", "R"])


def _rounding(values: Array) -> Array:
    """How far rounding can move values that were computed together, along the last axis."""
    largest = np.maximum.reduce(abs(plain(values)), -1, keepdims=True, initial=0)
    return largest * (8 * values.shape[-1] ** 0.5 * float(np.finfo(values.dtype).eps))


def _inverse_gaps(values: Array, what: str) -> Array:
    """1 / (values[j] - values[i]) at (i, j), and 0 on the diagonal. The values are in order."""
    if not holds(abs(plain(values)[..., 1:] - plain(values)[..., :-1]) > _rounding(values)):
        raise KinkError(
            f"Some {what}s are repeated, so their vectors are not unique and no gradient can pass through the vectors. "
            "Nor can a second derivative of the values. Use only first derivatives of those, or make them distinct."
        )
    is_diagonal = np.eye(values.shape[-1], dtype=bool)
    return ~is_diagonal / (values[..., None, :] - values[..., None] + is_diagonal)


def _or_zeros(g: Array, out: Array) -> Array:
    return np.zeros(out.shape, out.dtype) if g is None else g


def _from_lower_triangle(a: Array) -> Array:
    return np.tril(a) + np.tril(a, -1).mT


@op
def eigh(a: Array) -> tuple[Array, ...]:
    return tuple(np.linalg.eigh(a))


def _eigh_rule(g: Any, out: Any, a: Array) -> Array:
    values, vectors = out
    turned = vectors * _or_zeros(g[0], values)[..., None, :]
    if g[1] is not None:
        turned = turned + vectors @ (_inverse_gaps(values, "eigenvalue") * (vectors.mT @ g[1]))
    return into_lower_triangle(turned @ vectors.mT)


eigh.defvjp(_eigh_rule)


@implements(np.linalg.eigh)
def _eigh(a: Array, UPLO: str = "L") -> EighResult:
    if UPLO.upper() not in ("L", "U"):
        raise SettingError(f'UPLO must be "L" or "U", but it is {UPLO!r}.')
    return EighResult(*eigh(a if UPLO.upper() == "L" else np.conjugate(a.mT)))


@implements(np.linalg.eigvalsh)
def _eigvalsh(a: Array, UPLO: str = "L") -> Array:
    return _eigh(a, UPLO).eigenvalues


@op
def svd(a: Array, *, full_matrices: bool) -> tuple[Array, ...]:
    """U, S and Vh, and apart from those the vectors that fill U and Vh out to squares."""
    (u, sizes, vh), count = np.linalg.svd(a, full_matrices), min(a.shape[-2:])
    return u[..., :count], sizes, vh[..., :count, :], u[..., count:], vh[..., count:, :]


def _filled_out(vectors: Array, rest: Array, axis: int) -> Array:
    return np.concatenate([vectors, rest], axis) if rest.shape[axis] else vectors


def _svd_rule(g: Any, out: Any, a: Array, *, full_matrices: bool) -> Array:
    if g[3] is not None or g[4] is not None:
        raise KinkError(
            "The vectors that fill out a full SVD are not unique, so they have no gradient. Pass full_matrices=False."
        )
    u, sizes, vh = out[:3]
    through_sizes = (u * _or_zeros(g[1], sizes)[..., None, :]) @ vh
    if g[0] is None and g[2] is None:
        return through_sizes
    if not holds(plain(sizes) > _rounding(sizes)):
        raise KinkError(
            "A singular value is 0, so its vectors are not unique and no gradient can pass through the vectors. "
            "Nor can a second derivative of the values. Use only first derivatives of those, or a matrix of full rank."
        )
    row, column = sizes[..., None, :], sizes[..., None]
    mixing = _inverse_gaps(sizes, "singular value") / (row + column)

    def through(u: Array, g_u: Array, vh: Array) -> Array:
        """The left vectors turn among themselves, and also leave the space that they span."""
        inside = u.mT @ g_u
        return (u @ (mixing * (inside - inside.mT) * row) + (g_u - u @ inside) / row) @ vh

    left = 0 if g[0] is None else through(u, g[0], vh)
    return through_sizes + left + (0 if g[2] is None else through(vh.mT, g[2].mT, u.mT).mT)


svd.defvjp(_svd_rule)


@implements(np.linalg.svd)
def _svd(a: Array, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False) -> Any:
    if hermitian:
        raise UnsupportedError("np.linalg.svd has no rule for hermitian=True. Leave that out, or use np.linalg.eigh.")
    if not compute_uv:
        return singular_values(a)
    u, sizes, vh, more_u, more_vh = svd(a, full_matrices=full_matrices)
    return SVDResult(_filled_out(u, more_u, -1), sizes, _filled_out(vh, more_vh, -2))


@implements(np.linalg.svdvals)
def singular_values(x: Array) -> Array:
    return svd(x, full_matrices=False)[1]


@op
def qr(a: Array, *, mode: Any) -> tuple[Array, ...]:
    """Q and R, and apart from those the columns that complete Q."""
    (q, r), count = np.linalg.qr(a, mode), min(a.shape[-2:])
    return q[..., :count], r, q[..., count:]


def _qr_rule(g: Any, out: Any, a: Array, *, mode: str) -> Array:
    if g[2] is not None:
        raise KinkError('The columns that complete Q are not unique, so they have no gradient. Pass mode="reduced".')
    count, q, g_q = min(a.shape[-2:]), out[0], _or_zeros(g[0], out[0])
    r, g_r = out[1][..., :count, :count], _or_zeros(g[1], out[1])[..., :count, :]
    if not holds(abs(diagonal(plain(r), 0, -2, -1)) > _rounding(r.mT)[..., 0]):  # Each beside its own column.
        raise KinkError("The columns of this matrix are not independent, so its QR is not unique and has no gradient.")
    # In a wide matrix, the first columns alone decide Q, and the rest of R is Q.T times the others.
    g_q = g_q + a[..., count:] @ g_r[..., count:].mT
    turned = g_q + q @ _from_lower_triangle(r @ g_r[..., :count].mT - g_q.mT @ q)
    return np.concatenate([solve_upper(r, turned.mT).mT, q @ g_r[..., count:]], -1)


qr.defvjp(_qr_rule)


@implements(np.linalg.qr)
def _qr(a: Array, mode: str = "reduced") -> Any:
    if mode not in ("reduced", "complete", "r"):
        raise UnsupportedError(f'np.linalg.qr has no rule for mode={mode!r}. Use "reduced", "complete" or "r".')
    q, r, more_q = qr(a, mode="reduced" if mode == "r" else mode)
    return r if mode == "r" else QRResult(_filled_out(q, more_q, -1), r)


@op
def pinv(a: Array, *, cutoff: float) -> Array:
    return np.linalg.pinv(a, cutoff)


def _pinv_rule(g: Array, out: Array, a: Array, *, cutoff: float) -> Array:
    """It holds while the rank stays the same, and if what the cutoff has dropped is only rounding."""
    if cutoff > (rounding := 10 * max(a.shape[-2:]) * np.finfo(out.dtype).eps):
        sizes = np.linalg.svdvals(plain(a))
        if not holds((sizes > cutoff * sizes[..., :1]) | (sizes <= rounding * sizes[..., :1])):
            raise UnsupportedError(
                "rcond drops a singular value that is not 0, and that has no rule. Use np.linalg.svd."
            )
    if a.shape[-2] < a.shape[-1]:  # The products below are in the order that suits a tall matrix.
        return _pinv_rule(g.mT, out.mT, a.mT, cutoff=0).mT
    p = out.mT
    outside_columns, outside_rows = g.mT - a @ (out @ g.mT), g.mT - g.mT @ (out @ a)
    return outside_columns @ (out @ p) + p @ (out @ outside_rows) - (p @ g) @ p


pinv.defvjp(_pinv_rule)


def _default_cutoff(a: Array) -> float:
    return max(a.shape[-2:], default=1) * float(np.finfo(a.dtype if a.dtype.kind in "fc" else float).eps)


@implements(np.linalg.pinv)
def _pinv(a: Array, rcond: float | None = None, hermitian: bool = False, *, rtol: float | None = 1e-15) -> Array:
    if hermitian:
        raise UnsupportedError("np.linalg.pinv has no rule for hermitian=True. Leave that out.")
    return pinv(a, cutoff=float(rcond if rcond is not None else _default_cutoff(a) if rtol is None else rtol))


@implements(np.linalg.lstsq)
def _lstsq(a: Array, b: Array, rcond: float | None = None) -> tuple[Array, ...]:
    """Unlike NumPy's, it takes stacks of matrices too."""
    a, b = as_array(a), as_array(b)
    if a.ndim < 2 or not b.ndim or b.shape[-min(b.ndim, 2)] != a.shape[-2]:
        raise ShapeError(f"lstsq needs a row of b for each row of a, but got shapes {a.shape} and {b.shape}.")
    dtype = np.result_type(a.dtype, b.dtype, 1.0)
    a, b = (cast(each, np.result_type(dtype, np.float64)) for each in (a, b))  # In float32, fits lose their rank.
    cutoff = _default_cutoff(a) if rcond is None else rcond if 0 < rcond < 1 else float(np.finfo(float).eps)
    columns, inverse, sizes = b if b.ndim > 1 else b[:, None], pinv(a, cutoff=cutoff), singular_values(a)
    x = inverse @ columns
    for _ in range(2):  # Each correction is 0 but for rounding, so it needs no gradient.
        x = x + plain(inverse) @ (plain(columns) - plain(a) @ plain(x))
    rank = np.sum(plain(sizes) > cutoff * plain(sizes)[..., :1], -1).astype(np.int32)
    errors, (rows, unknowns), real = a @ x - columns, a.shape[-2:], np.finfo(dtype).dtype
    residuals = cast(np.sum(np.real(errors * np.conjugate(errors)), -2), real)
    # As in NumPy, a fit of lower rank has no residuals. A stack keeps them unless every fit in it has lower rank.
    if rows <= unknowns or (not holds(rank == unknowns) and holds(rank < unknowns)):
        residuals = residuals[..., :0]
    return cast(x if b.ndim > 1 else x[..., 0], dtype), residuals, rank, cast(sizes, real)
