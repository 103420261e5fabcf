"""Triangular solves and the matrix exponential. Each takes stacks of matrices too."""

from typing import Any

import numpy as np
import scipy.linalg

from minigrad.arrays import Array
from minigrad.errors import DataError, SettingError, ShapeError
from minigrad.ops import holds, keep, plain
from minigrad.ops.elementwise import one_for_zero
from minigrad.ops.op import op
from minigrad.ops.science.statistics import as_inexact
from minigrad.transforms import batch_rules

__all__ = ["cho_solve", "expm", "solve_triangular"]


@op(broadcasts=True, complex=True)
def triangular_solve(a: Array, b: Array, *, lower: bool, unit_diagonal: bool) -> Array:
    a, b = np.asarray(a), np.asarray(b)
    if a.ndim == b.ndim == 2 and b.size:  # SciPy's own wrapper takes longer than a small solve does.
        (solver,) = scipy.linalg.get_lapack_funcs(["trtrs"], (a, b))
        flips = a.flags.c_contiguous  # LAPACK wants columns side by side, and would otherwise copy the matrix.
        x, zero_at = solver(a.T if flips else a, b, lower != flips, flips, unit_diagonal)
        if zero_at:
            raise np.linalg.LinAlgError(f"The matrix is singular: its diagonal has a 0 in row {zero_at - 1}.")
        return x
    if not b.size:
        return np.zeros(np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) + b.shape[-2:], b.dtype)
    batch, options = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), {"lower": lower, "unit_diagonal": unit_diagonal}
    b = np.broadcast_to(b, batch + b.shape[-2:])
    if a.size == a.shape[-1] ** 2:  # One matrix for all, so one call with every column.
        columns = np.moveaxis(b, -2, 0)
        solved = triangular_solve(a.reshape(a.shape[-2:]), columns.reshape(len(columns), -1), **options)
        return np.moveaxis(solved.reshape(columns.shape), 0, -2)
    a = np.broadcast_to(a, batch + a.shape[-2:])
    return np.array([triangular_solve(a[i], b[i], **options) for i in np.ndindex(batch)], b.dtype).reshape(b.shape)


def _triangular_solve_rule(g: Array, out: Array, a: Array, b: Array, *, lower: bool, unit_diagonal: bool) -> Any:
    for_b = triangular_solve(a.mT, g, lower=not lower, unit_diagonal=unit_diagonal)
    is_read = np.tri(a.shape[-1], k=-unit_diagonal, dtype=bool)
    return keep(-for_b @ out.mT, is_read if lower else is_read.T), for_b


triangular_solve.defvjp_joint(_triangular_solve_rule)


def _require_square(a: Array) -> None:
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise ShapeError(f"Expected a square matrix, or a stack of them, but got shape {a.shape}.")


def solve_triangular(
    a: Array,
    b: Array,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Array:
    """Solve a @ x = b, reading only one triangle of `a`. Nothing is ever overwritten."""
    a, b = as_inexact(a, b)
    _require_square(a)
    if not b.ndim or b.shape[-min(b.ndim, 2)] != a.shape[-1]:
        raise ShapeError(f"b needs a row for each row of a, but their shapes are {b.shape} and {a.shape}.")
    if trans not in (0, 1, 2, "N", "T", "C"):
        raise SettingError(f'trans must be 0, 1, 2, "N", "T" or "C", but it is {trans!r}.')
    if check_finite and not (holds(np.isfinite(plain(a))) and holds(np.isfinite(plain(b)))):
        raise DataError("The matrix or the right-hand side has a NaN or an infinity in it.")
    if trans not in (0, "N"):
        a, lower = np.conjugate(a.mT) if trans in (2, "C") and a.dtype.kind == "c" else a.mT, not lower
    x = triangular_solve(a, b if b.ndim > 1 else b[:, None], lower=bool(lower), unit_diagonal=bool(unit_diagonal))
    return x if b.ndim > 1 else x[..., 0]


def cho_solve(c_and_lower: tuple[Array, Any], b: Array, overwrite_b: bool = False, check_finite: bool = True) -> Array:
    """Solve a @ x = b, given `(np.linalg.cholesky(a), True)`."""
    c, lower = c_and_lower
    if not isinstance(lower, int):  # SciPy's cho_factor gives an array, with a flag for each matrix of a stack.
        (c,) = as_inexact(c)
        _require_square(c)
        c, lower = np.where(np.expand_dims(lower, (-2, -1)), c, np.conjugate(c.mT)), True
    (b,) = as_inexact(b)
    columns = b[:, None] if b.ndim == 1 else b
    half = solve_triangular(c, columns, "N" if lower else "C", lower, check_finite=check_finite)
    x = solve_triangular(c, half, "C" if lower else "N", lower, check_finite=False)
    return x[..., 0] if b.ndim == 1 else x


@op(complex=True)
def matrix_exponential(a: Array) -> Array:
    a = np.asarray(a)
    gaps = abs(np.diff(a.diagonal(0, -2, -1)))
    if not np.any((gaps > 0) & (gaps < 0.01)):
        return scipy.linalg.expm(a)
    # SciPy's short cut for triangular matrices divides by these gaps. A block of its own makes any matrix look full.
    padded = np.pad(a, [(0, 0)] * (a.ndim - 2) + [(2, 0)] * 2)
    padded[..., 0, 1] = padded[..., 1, 0] = 1e-3
    return scipy.linalg.expm(padded)[..., 2:, 2:].copy()


def _matrix_exponential_rule(g: Array, out: Array, a: Array) -> Array:
    """exp([[A, G], [0, A]]) has the change in exp(A) along G as its corner. G is scaled, to cost no digits."""
    size, scale = a.shape[-1], one_for_zero(np.maximum.reduce(abs(plain(g)), (-2, -1), keepdims=True, initial=0))
    top, bottom = np.concatenate([a.mT, g / scale], -1), np.concatenate([np.zeros(a.shape, a.dtype), a.mT], -1)
    return matrix_exponential(np.concatenate([top, bottom], -2))[..., :size, size:] * scale


matrix_exponential.defvjp(_matrix_exponential_rule)


def expm(A: Array) -> Array:
    """The matrix exponential."""
    (a,) = as_inexact(A)
    _require_square(a)
    return matrix_exponential(a)


batch_rules.rule(triangular_solve.forward, matrix_exponential.forward)(batch_rules.on_matrices)
