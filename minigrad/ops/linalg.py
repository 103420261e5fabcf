"""Matrix products."""

from typing import Any

import numpy as np
from numpy import ndarray

from minigrad.arrays import Array
from minigrad.errors import ShapeError
from minigrad.ops.op import op
from minigrad.ops.sums import total


def product(a: Array, b: Array) -> Array:
    """a @ b. For two plain matrices, `dot` starts sooner, and uses BLAS for outer products too: 5% of pinn's step."""
    if type(a) is not ndarray or type(b) is not ndarray or a.ndim != 2 or b.ndim != 2 or a.shape[1] != len(b):
        return a @ b
    # BLAS skips the product when a 1 × 1 factor is 0, which would turn 0 * NaN into 0.
    return a * b if a.size == 1 or b.size == 1 else a.dot(b)


@op(numpy=np.matmul, broadcasts=True, complex=True)
def matmul(a: Array, b: Array) -> Array:
    return product(a, b)


@op(complex=True)
def swapped(x: Array) -> Array:
    return x.mT


swapped.defvjp(lambda g, out, x: _transposed(g))


def _transposed(x: Array) -> Array:
    """`x.mT`. On a Tensor it is no view, as keeping track of those costs 5% of a step that takes second derivatives."""
    return x.mT if type(x) is ndarray else swapped(x)


def _matmul_left_rule(g: Array, out: Array, a: Array, b: Array) -> Array:
    if b.ndim == 1:
        return g[..., None] * b
    if a.ndim == 1:
        return (b @ g[..., None])[..., 0]
    return product(g, _transposed(b))


def _matmul_right_rule(g: Array, out: Array, a: Array, b: Array) -> Array:
    if a.ndim == 1:
        return g * a if b.ndim == 1 else a[:, None] * g[..., None, :]
    if b.ndim == 1:
        return g @ a if a.ndim == 2 else (g[..., None, :] @ a)[..., 0, :]
    if b.ndim == 2 < a.ndim:  # One product over the whole batch, rather than one each and a sum.
        return product(_transposed(as_rows(a)), as_rows(g))
    return product(_transposed(a), g)


matmul.defvjp(_matmul_left_rule, _matmul_right_rule)


def as_rows(x: Array) -> Array:
    """A matrix with the last axis of `x` as its columns."""
    if x.ndim == 2:
        return x
    return x.reshape(-1, x.shape[-1]) if x.size else x.reshape(int(np.prod(x.shape[:-1])), x.shape[-1])


@op(complex=True)
def linear(x: Array, weight: Array, bias: Array) -> Array:
    """x @ weight.T + bias. As one op, it gives a weight gradient that is laid out like the weight."""
    out = product(as_rows(x), weight.T)
    if bias is not None:
        out += bias
    return out if x.ndim == 2 else out.reshape((*x.shape[:-1], len(weight)))


linear.defvjp(
    lambda g, out, x, weight, bias: product(g, weight) if g.ndim == 2 else product(as_rows(g), weight).reshape(x.shape),
    lambda g, out, x, weight, bias: product(_transposed(as_rows(g)), as_rows(x)),
    lambda g, out, x, weight, bias: total(as_rows(g), 0),
)


@op(complex=True, saves=False)
def sparse_product(x: Array, *, matrix: Any) -> Array:
    """x @ matrix, for a constant sparse matrix of SciPy's."""
    x = np.asarray(x)
    return (matrix.T @ as_rows(x).T).T.reshape((*x.shape[:-1], matrix.shape[1]))


sparse_product.defvjp(lambda g, out, x, *, matrix: sparse_product(g, matrix=matrix.T))


def times_sparse(x: Array, matrix: Any) -> Array:
    if matrix.ndim != 2 or x.shape[-1:] != matrix.shape[:1]:
        raise ShapeError(
            f"t @ a needs a matrix with a row for each column of t, but they are {x.shape} and {matrix.shape}."
        )
    return sparse_product(x, matrix=matrix.tocsr(copy=True))  # The caller may change theirs before the backward pass.
